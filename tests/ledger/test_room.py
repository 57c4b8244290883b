"""A full disk and `max_ledger_bytes`: nothing is applied, and work resumes when there is room."""

import resource
import sqlite3
from contextlib import contextmanager

import pytest

from tenure import LimitError
from tenure.ledger import file
from tests.ledger.helpers import add, files, one, pages, xs

pytestmark = pytest.mark.spec("LEDGER-9")

FRAME = 24 + 4096
BIG = bytes(50_000)


@contextmanager
def no_file_past(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def assert_resumes(fleet, tenant, expected):
    tenant.run(lambda db: add(db, 4))
    tenant.snapshot()
    assert sorted(files(fleet)[0].parent.iterdir()) == list(files(fleet))
    live = pages(tenant)
    restored = fleet.take_over()
    assert (restored.run(xs), pages(restored)) == (expected, live)


@pytest.mark.parametrize("room", [0, 10, 32, 32 + FRAME, FRAME])
@pytest.mark.parametrize("wal_is_empty", [False, True])
def test_the_disk_fills_during_a_commit(fleet, replica, tenant, room, wal_is_empty):
    if wal_is_empty:
        tenant.snapshot()
    wal = files(fleet)[1]
    size = wal.stat().st_size
    fleet.heard(replica)
    with pytest.raises(LimitError) as failure, no_file_past(size + room):
        tenant.run(lambda db: add(db, BIG))
    assert wal.stat().st_size == size
    fleet.world.settle()
    [event] = replica.events
    assert event.kind == "flush_failed"
    assert str(failure.value) in event.error
    assert_resumes(fleet, tenant, [1, 2, 3, 4])


def test_the_disk_fills_during_a_vacuum(fleet, tenant, auto):
    with pytest.raises(LimitError), no_file_past(files(fleet)[1].stat().st_size + FRAME):
        auto.execute("vacuum")
    assert_resumes(fleet, tenant, [1, 2, 3, 4])


def test_the_disk_fills_during_a_checkpoint_that_cannot_be_put_off(fleet, tenant, monkeypatch):
    tenant.run(lambda db: add(db, BIG))
    monkeypatch.setattr(file, "MAX_WAL_BYTES", 0)
    with pytest.raises(LimitError, match="checkpointed"), no_file_past(20_000):
        tenant.run(lambda db: add(db, 5))
    assert_resumes(fleet, tenant, [1, 2, 3, 4, BIG])


def test_a_commit_stands_if_the_disk_fills_during_its_checkpoint(fleet, tenant, monkeypatch):
    monkeypatch.setattr(file, "CHECKPOINT_BYTES", 0)
    tenant.run(lambda db: add(db, BIG))
    main, wal = files(fleet)
    with no_file_past(main.stat().st_size + 4096):
        tenant.run(lambda db: add(db, BIG[:9000]))
    assert wal.stat().st_size
    assert_resumes(fleet, tenant, [1, 2, 3, 4, BIG[:9000], BIG])


def test_a_ledger_stops_at_max_ledger_bytes(fleet, tenant):
    tenant = fleet.take_over(max_ledger_bytes=(1 << 20) + 100)
    db = tenant.connect()
    assert one(db, "pragma max_page_count") == 256
    add(db, 5)
    for sql in "insert into t values (zeroblob(600000)), (6)", "select 1", "commit":
        with pytest.raises(LimitError, match="max_ledger_bytes"):
            db.execute(sql)
    tenant.run(lambda db: add(db, 4))
    assert xs(db) == [1, 2, 3, 4]


def test_a_value_too_big_for_sqlite_stays_its_error(db):
    with pytest.raises(sqlite3.DataError):
        db.execute("select zeroblob(3000000000)")
