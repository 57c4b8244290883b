"""From commits to pages, and from the WAL to the main file."""

import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from models.defaults import ACME, ALICE, BOB
from tenure import TenantClosedError, UsageError
from tenure.ledger import file
from tenure.ledger.changes import ChangeTracker
from tenure.ledger.file import DESCRIPTORS_PER_LEDGER, Ledger, leave_wal_mode
from tenure.ledger.wal import TamperedError, WalCommit
from tenure.pages import page_checksum, run_checksum
from tests.fleet import descriptors
from tests.ledger.helpers import add, after, files, ledger_of, one, pages, xs

pytestmark = pytest.mark.spec("LEDGER-1")

BLOBS = """
    with recursive n(i) as (select 1 union all select i + 1 from n where i < ?)
    insert into blobs select zeroblob(?) from n"""


def add_blobs(db, count, size):
    db.execute("create table if not exists blobs (data)")
    db.execute(BLOBS, (count, size))


def assert_restores(fleet, tenant):
    live = pages(tenant)
    tenant.abandon()
    restored = fleet.take_over()
    assert pages(restored) == live
    assert restored.run(lambda db: one(db, "pragma integrity_check")) == "ok"
    return restored


def test_a_ledger_that_shrinks_is_restored_at_its_new_size(fleet, tenant, auto):
    add_blobs(auto, 2000, 100)
    tenant.snapshot()
    before = one(auto, "pragma page_count")
    auto.executescript("delete from blobs; vacuum; insert into t values (4)")
    count = one(auto, "pragma page_count")
    assert assert_restores(fleet, tenant).run(xs) == [1, 2, 3, 4]
    assert files(fleet)[0].stat().st_size == count * 4096 < before * 4096


@pytest.mark.parametrize("undo", ["rollback", "rollback to big"])
def test_a_transaction_too_big_for_the_cache_leaves_no_frame_behind(fleet, tenant, db, undo):
    ledger_of(tenant).raw.execute_internal("PRAGMA cache_size = 2")
    db.execute("savepoint big")
    add_blobs(db, 50, 4000)
    db.execute(undo)
    add(db, 4)
    db.commit()
    assert len(pages(tenant)) == 3 * 4096
    assert assert_restores(fleet, tenant).run(xs) == [1, 2, 3, 4]


def test_only_a_commit_that_writes_pages_is_stored(fleet, auto):
    before = fleet.objects()
    auto.executescript("insert or ignore into t values (1); create temp table u (y)")
    assert fleet.objects() == before
    auto.execute("create table v (y)")  # which total_changes does not count
    assert len(fleet.objects()) == len(before) + 1


@pytest.mark.parametrize("page_size", [512, 65536])
def test_any_page_size(fleet, replica, tmp_path, page_size):
    with closing(sqlite3.connect(tmp_path / "source")) as source:
        source.executescript(f"""
            pragma page_size = {page_size}; pragma auto_vacuum = full; create table t (x)""")
    replica.import_ledger(ACME, ALICE, tmp_path / "source")
    tenant = replica.open()
    tenant.run(lambda db: add_blobs(db, 3, 70_000))
    tenant.snapshot()
    tenant.run(lambda db: db.execute("delete from blobs where rowid < 3"))
    assert_restores(fleet, tenant)


def test_a_new_ledger_takes_a_snapshot_before_any_commit(fleet, replica):
    tenant = replica.open()
    tenant.snapshot()
    assert_restores(fleet, tenant)


def test_the_wal_is_emptied_once_it_is_long(fleet, tenant, auto, monkeypatch):
    wal = files(fleet)[1]
    frame = 24 + 4096
    monkeypatch.setattr(file, "CHECKPOINT_BYTES", wal.stat().st_size + frame)
    auto.execute("pragma user_version = 1")
    assert wal.stat().st_size == file.CHECKPOINT_BYTES
    auto.execute("pragma user_version = 2")
    assert wal.stat().st_size == 0
    add(auto, 4)
    assert assert_restores(fleet, tenant).run(xs) == [1, 2, 3, 4]


@pytest.mark.slow
def test_sqlite_does_not_checkpoint_by_itself(fleet, tenant, auto):
    add_blobs(auto, 1100, 4000)
    add(auto, 4)
    assert_restores(fleet, tenant)


def test_an_image_stands_still_while_commits_go_on(fleet, tenant, auto, monkeypatch):
    monkeypatch.setattr(file, "CHECKPOINT_BYTES", 0)
    ledger, before = ledger_of(tenant), pages(tenant)
    image = ledger.pin()
    add_blobs(auto, 5, 4000)
    assert image.read(image.page_size * image.page_count, 0) == before
    assert image.read(4096, 4096) == before[4096:8192]
    ledger.unpin()
    add(auto, 4)
    assert files(fleet)[1].stat().st_size == 0


@pytest.mark.parametrize("end", [Ledger.stop, Ledger.close])
def test_a_ledger_that_has_ended_gives_no_image(tenant, end):
    ledger = ledger_of(tenant)
    image = ledger.pin()
    end(ledger)
    for call in ledger.pin, lambda: image.read(1, 0), lambda: ledger.commit("VACUUM", list):
        with pytest.raises(TenantClosedError):
            call()


def test_a_ledger_needs_only_a_taker_of_its_pages(replica, tmp_path, monkeypatch):
    monkeypatch.setattr(file, "CHECKPOINT_BYTES", 0)
    path, commits = tmp_path / "ledger", []
    with closing(Ledger(path, replica.runtime, 1 << 20, True)) as ledger:
        ledger.commit("PRAGMA user_version = 1", commits.append)
        page = path.read_bytes()
        assert commits == [({1: page}, 4096, 1, page_checksum(page, 1), {})]


@pytest.fixture
def bare(replica, tmp_path):
    """A function that commits SQL to a ledger, checks the checksum, and gives the changes."""
    with closing(Ledger(tmp_path / "ledger", replica.runtime, 1 << 22, True)) as ledger:

        def commit(*statements):
            taken = []
            for sql in "BEGIN", *statements:
                ledger.raw.execute_internal(sql)
            ledger.commit("COMMIT", taken.append)
            read, size, count, checksum = ledger.pin()
            assert taken[0].checksum == checksum == run_checksum(1, read(size * count, 0), size)
            return taken[0]

        yield commit


@pytest.mark.spec("COPY-26", "COPY-27")
def test_a_small_commit_says_what_its_pages_replaced(bare):
    first = bare("create table t (x)")
    second = bare("insert into t values (zeroblob(5000))")

    assert (first.previous, second.previous) == ({}, first.pages)
    assert sorted(second.pages) == [1, 2, 3]


@pytest.mark.spec("COPY-26", "COPY-31")
@pytest.mark.parametrize(("rows", "kept"), [(64, 64), (65, 0)])
def test_a_large_one_does_not(bare, rows, kept):
    bare("create table t (x)", *["insert into t values (zeroblob(4000))"] * rows)

    assert len(bare("update t set x = randomblob(4000)").previous) == kept


@pytest.mark.spec("COPY-27")
def test_pages_that_sqlite_adds_and_never_writes_are_captured(tenant):
    """A ledger meets one at 1 GiB, where SQLite keeps a page for its locks."""
    read = ledger_of(tenant)._read_page
    tracker = ChangeTracker(0, b"", read)

    changes = tracker.follow(WalCommit({1: read(1), 3: b"x" * 4096}, 4, {}), 1, read)

    assert changes.pages == {1: read(1), 2: read(2), 3: b"x" * 4096, 4: bytes(4096)}
    whole = b"".join(page for _, page in sorted(changes.pages.items()))
    assert changes.checksum == run_checksum(1, whole, 4096)
    ledger_of(tenant).empty_wal()
    assert read(4) == bytes(4096)


@pytest.mark.spec("COPY-26")
def test_an_epochs_first_commit_holds_page_1_whole_even_if_it_leaves_it_alone(tenant):
    read = ledger_of(tenant)._read_page

    changes = ChangeTracker(0, b"", read).follow(WalCommit({2: b"x" * 4096}, 2, {}), 2, read)

    assert (changes.pages[1], changes.previous) == (read(1), {2: read(2)})


@pytest.mark.spec("COPY-26")
def test_a_fallback_past_a_snapshot_of_the_file_as_sqlite_opened_it_restores_exactly(
    fleet, replica
):
    """A new ledger has no pages, until the open writes page 1."""
    replica.open().snapshot()
    replica.open().release()
    tenant = replica.open()
    tenant.run(lambda db: add_blobs(db, 1, 1))
    [snapshot] = [name for name in fleet.copies.objects if "snapshot" in name]
    del fleet.copies.objects[snapshot]

    assert_restores(fleet, tenant)


@pytest.mark.spec("COPY-27")
def test_a_correction_also_finds_the_pages_in_the_wal_anew(fleet, tenant, auto):
    add_blobs(auto, 70, 4000)
    ledger = ledger_of(tenant)
    offsets, checksum = ledger._wal_offsets, ledger.pin().checksum
    ledger._wal_offsets = {}

    ledger.correct_checksum(5)

    assert (ledger._wal_offsets, ledger.pin().checksum) == (offsets, checksum ^ 5)
    ledger.close()
    ledger.correct_checksum(5)


@pytest.mark.spec("COPY-31")
def test_only_a_vacuum_may_spill(fleet, tenant, auto, monkeypatch):
    raw, seen = ledger_of(tenant).raw, []
    raw.execute_internal("PRAGMA cache_size = 2")
    add_blobs(auto, 50, 4000)
    after(monkeypatch, "VACUUM", lambda: seen.extend(raw.execute_internal("PRAGMA cache_spill")))

    auto.execute("vacuum")

    assert (seen, raw.execute_internal("PRAGMA cache_spill")) == ([(2,)], [(2**31 - 1,)])
    assert_restores(fleet, tenant)


def test_a_deleted_row_is_gone_from_the_pages(tenant, auto):
    add(auto, "a marker " * 1000)
    auto.execute("delete from t")
    assert b"a marker" not in pages(tenant)


def test_a_plain_file_needs_no_wal(tenant, tmp_path):
    path = tmp_path / "plain"
    path.write_bytes(pages(tenant))
    leave_wal_mode(path)
    with closing(sqlite3.connect(path)) as db:
        assert (one(db, "pragma journal_mode"), xs(db)) == ("delete", [1, 2, 3])


def test_a_ledger_gives_its_descriptors_back(replica, tenant):
    before = descriptors()
    other = replica.open(BOB)
    half_read = other.run(lambda db: db.execute("select 1 union select 2"))
    assert before < descriptors() <= before + DESCRIPTORS_PER_LEDGER
    other.release()
    assert (descriptors(), half_read.rowcount) == (before, -1)


def test_a_ledger_that_cannot_be_opened_keeps_no_descriptor(replica, tmp_path, monkeypatch):
    before = descriptors()
    monkeypatch.setattr(file, "_WRITER_SETUP", file._WRITER_SETUP[:1])  # so that there is no WAL
    with pytest.raises((OSError, TamperedError)) as failure:
        Ledger(tmp_path / "ledger", replica.runtime, 1 << 20, True)
    assert descriptors() == before, failure


def test_an_old_sqlite_is_refused(replica, monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 34, 1))
    with pytest.raises(UsageError, match="too old"):
        replica.open()
    monkeypatch.setattr(sqlite3, "sqlite_version_info", file.OLDEST_SQLITE)
    replica.open()


def test_any_thread_may_use_a_connection(db):
    add(db, 4)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(xs, db).result() == [1, 2, 3, 4]


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_a_ledger_grows_past_the_page_that_sqlite_reserves_at_1_gib(fleet, tenant):
    def grow(tenant, mebibytes):
        for _ in range(mebibytes // 20):
            tenant.run(lambda db: add_blobs(db, 20, 1 << 20))

    def restore(tenant):
        tenant.abandon()
        restored = fleet.take_over()
        assert restored.run(lambda db: one(db, "pragma integrity_check")) == "ok"
        return restored, restored.run(lambda db: one(db, "select count(*) from blobs"))

    grow(tenant, 1000)
    tenant, count = restore(tenant)
    assert count == 1000
    grow(tenant, 40)
    tenant, count = restore(tenant)  # that page lies among the segments
    tenant.snapshot()
    tenant, count = restore(tenant)  # and now in a snapshot
    assert count == 1040
    assert files(fleet)[0].stat().st_size > 1 << 30


def test_a_ledger_that_no_handle_watches_yet_can_stop_too(replica, tmp_path):
    with closing(Ledger(tmp_path / "ledger", replica.runtime, 1 << 20, True)) as ledger:
        (tmp_path / "ledger-wal").unlink()
        with pytest.raises(TenantClosedError):
            ledger.pin()
