"""Anybody else's hand on a live ledger's files ends the handle, and never leaves a hole."""

import os
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from functools import partial, wraps

import pytest

from tenure import LimitError, TenantClosedError
from tenure.ledger import file
from tenure.ledger.readers import READER_IDLE_S
from tenure.ledger.wal import TamperedError
from tests.ledger.helpers import (
    add,
    after,
    files,
    instead_of,
    ledger_of,
    one,
    throw,
    xs,
)

pytestmark = pytest.mark.spec("LEDGER-2")

FRAME = 24 + 4096
MAIN, WAL = 0, 1


def keeping_the_time(change):
    @wraps(change)
    def tamper(path):
        before = path.stat()
        change(path)
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))

    return tamper


def overwrite(path, data, offset):
    with path.open("r+b") as opened:
        opened.seek(offset, os.SEEK_END if offset < 0 else os.SEEK_SET)
        opened.write(data)


def remove(path):
    path.unlink()


@keeping_the_time
def replace(path):
    shutil.copy(path, path.with_name("copy")).replace(path)


@keeping_the_time
def cut(path):
    os.truncate(path, path.stat().st_size - 1)


def touch(path):
    os.utime(path, ns=(0, 1))


def empty(path):
    os.truncate(path, 0)


def unsalt(path):
    overwrite(path, bytes(8), -FRAME + 8)


def unmark(path):
    overwrite(path, bytes(4), -FRAME + 4)


def assert_ends_with_nothing_lost(fleet, replica, tenant, expected=(1, 2, 3)):
    with pytest.raises(TenantClosedError):
        tenant.run(lambda db: add(db, 9))
    assert "released" in fleet.heard(replica)
    assert replica.open().run(xs) == list(expected)


@pytest.mark.parametrize("tamper", [remove, replace, cut, touch])
@pytest.mark.parametrize("which", [MAIN, WAL], ids=["main", "wal"])
def test_between_commits(fleet, replica, tenant, which, tamper):
    tamper(files(fleet)[which])
    assert_ends_with_nothing_lost(fleet, replica, tenant)


def test_a_transaction_that_writes_nothing_leaves_the_check_to_the_next_write(
    fleet, replica, tenant
):
    touch(files(fleet)[WAL])
    assert tenant.run(xs) == tenant.read(xs) == [1, 2, 3]
    assert_ends_with_nothing_lost(fleet, replica, tenant)


@pytest.mark.parametrize("tamper", [remove, replace])
@pytest.mark.parametrize("which", [MAIN, WAL], ids=["main", "wal"])
def test_no_reader_is_opened_on_another_file(fleet, replica, tenant, which, tamper):
    tamper(files(fleet)[which])
    with pytest.raises(TenantClosedError):
        tenant.read(xs)
    assert_ends_with_nothing_lost(fleet, replica, tenant)


@pytest.mark.parametrize("tamper", [remove, replace, cut, empty, unsalt, unmark])
def test_between_a_commit_and_its_capture(fleet, replica, tenant, monkeypatch, tamper):
    after(monkeypatch, "COMMIT", lambda: tamper(files(fleet)[WAL]))
    assert_ends_with_nothing_lost(fleet, replica, tenant)


def test_a_touch_during_an_empty_commit_is_not_taken_for_a_commit(fleet, tenant, monkeypatch):
    after(monkeypatch, "COMMIT", lambda: touch(files(fleet)[WAL]))
    with pytest.raises(TenantClosedError):
        tenant.run(lambda db: db.execute("delete from t where 0"))


def test_a_commit_that_took_effect_and_then_raised(fleet, replica, tenant, monkeypatch):
    after(monkeypatch, "COMMIT", throw(sqlite3.OperationalError))
    assert_ends_with_nothing_lost(fleet, replica, tenant)


def test_a_commit_that_cannot_be_read_back(fleet, replica, tenant, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(os, "pread", throw(OSError))
        with pytest.raises(TenantClosedError):
            tenant.run(lambda db: add(db, 4))
    assert_ends_with_nothing_lost(fleet, replica, tenant)


def test_before_a_snapshot(fleet, replica, tenant):
    touch(files(fleet)[MAIN])
    with pytest.raises(TenantClosedError):
        tenant.snapshot()
    assert "released" in fleet.heard(replica)


@pytest.mark.parametrize("tamper", [cut, touch])
@pytest.mark.parametrize("which", [MAIN, WAL], ids=["main", "wal"])
def test_while_a_snapshot_is_read(fleet, tenant, which, tamper):
    image = ledger_of(tenant).pin()
    tamper(files(fleet)[which])
    with pytest.raises(TenantClosedError):
        image.read(image.page_size * image.page_count, 0)


def test_a_short_read_is_no_page(tenant):
    wal = ledger_of(tenant)._wal
    with pytest.raises(TamperedError):
        wal.read(2, wal.known.size - 1)


@pytest.mark.parametrize("tamper", [replace, cut])
def test_during_a_checkpoint(fleet, tenant, monkeypatch, tamper):
    after(monkeypatch, "PASSIVE", lambda: tamper(files(fleet)[MAIN]))
    with pytest.raises(TenantClosedError):
        ledger_of(tenant).empty_wal()


def test_a_wal_that_stays_full_stops_the_ledger(tenant, monkeypatch):
    instead_of(monkeypatch, "TRUNCATE", lambda run: None)
    with pytest.raises(TenantClosedError):
        ledger_of(tenant).empty_wal()


def test_a_wal_that_cannot_be_emptied_is_never_read_again(fleet, replica, tenant, monkeypatch):
    instead_of(monkeypatch, "TRUNCATE", throw(sqlite3.OperationalError))
    with pytest.raises(LimitError):
        ledger_of(tenant).empty_wal()
    # SQLite writes this from the WAL's start, and past its old end.
    with pytest.raises(TenantClosedError):
        tenant.run(lambda db: add(db, bytes(40_000)))
    assert_ends_with_nothing_lost(fleet, replica, tenant)


def test_a_captured_commit_stands_whatever_its_checkpoint_finds(
    fleet, replica, tenant, monkeypatch
):
    monkeypatch.setattr(file, "CHECKPOINT_BYTES", 0)
    after(monkeypatch, "COMMIT", lambda: touch(files(fleet)[MAIN]))
    tenant.run(lambda db: add(db, 4))
    assert_ends_with_nothing_lost(fleet, replica, tenant, [1, 2, 3, 4])


@pytest.mark.parametrize("sql", ["pragma wal_checkpoint(truncate)", "insert into t values (8)"])
def test_a_connection_of_this_process_that_writes_is_noticed(fleet, replica, tenant, sql):
    with closing(sqlite3.connect(files(fleet)[MAIN], isolation_level=None)) as outsider:
        outsider.execute(sql)
    with pytest.raises(TenantClosedError):
        tenant.run(xs)
    assert_ends_with_nothing_lost(fleet, replica, tenant)


def secretly_write(tenant, db):
    """As an extension's function can: a SELECT changes the schema, which counts as no change."""
    raw = ledger_of(tenant).raw.db
    db.create_function("write", 0, lambda: raw.execute("pragma user_version = 7") and 0)
    db.execute("select write()").fetchall()


@pytest.mark.spec("LEDGER-1")
def test_a_query_that_writes_after_all_is_captured(fleet, tenant):
    tenant.run(partial(secretly_write, tenant))
    assert fleet.take_over().run(lambda db: one(db, "pragma user_version")) == 7


def test_a_query_that_writes_after_all_checks_the_main_file(fleet, tenant):
    touch(files(fleet)[MAIN])
    with pytest.raises(TenantClosedError):
        tenant.run(partial(secretly_write, tenant))


@pytest.mark.realtime
def test_a_reader_that_gets_in_once_the_lock_is_dropped(fleet, replica, tenant):
    def read_from_outside():
        code = "import sqlite3, sys; db = sqlite3.connect(sys.argv[1], 0)"
        code += "; db.execute('select * from t').fetchall(); db.close()"
        command = [sys.executable, "-S", "-c", code, files(fleet)[MAIN]]
        return subprocess.run(command, capture_output=True).returncode == 0

    tenant.snapshot()
    tenant.run(lambda db: add(db, 4))
    assert not read_from_outside()
    assert tenant.read(xs) == [1, 2, 3, 4]
    fleet.sleep(2 * READER_IDLE_S)
    assert not read_from_outside(), "closing a reader must leave the lock in place"
    files(fleet)[MAIN].read_bytes()  # closing any descriptor drops the process's lock
    assert read_from_outside()
    assert_ends_with_nothing_lost(fleet, replica, tenant, [1, 2, 3, 4])


def test_a_closed_wal_counts_as_changed(tenant):
    tenant.abandon()
    assert ledger_of(tenant)._wal.has_grown()
