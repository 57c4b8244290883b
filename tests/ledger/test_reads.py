"""Reads: one unchanging view on a reader, beside the writer."""

import gc
import os
import sqlite3
from contextlib import closing
from unittest.mock import Mock

import pytest

from models.defaults import BOB
from tenure import BusyError, FencedError, LimitError, TenantClosedError, TimeLimitError
from tenure.ledger import cursor, file, raw_connection
from tenure.ledger.file import DESCRIPTORS_PER_LEDGER, Ledger
from tenure.ledger.readers import DESCRIPTORS_PER_READER, MAX_READERS, READER_IDLE_S
from tenure.ledger.transaction import ReadTransaction
from tenure.replica import services
from tests.fleet import descriptors, sleep_in_a_user_function
from tests.ledger.helpers import (
    LONG_READ,
    add,
    after,
    bare_transaction,
    files,
    instead_of,
    ledger_of,
    one,
    pages,
    throw,
    xs,
)

COUNT = (
    "with recursive n(i) as (select 1 union all select i + 1 from n where i < {}) select {} from n"
)


@pytest.fixture(autouse=True)
def _no_collections():
    """Collecting an earlier test's garbage could close descriptors while these are counted."""
    gc.disable()
    yield
    gc.enable()


@pytest.fixture
def reader(tenant):
    db = tenant.connect(read_only=True)
    yield db
    db.close()


def open_reads(tenant, count):
    connections = [tenant.connect(read_only=True) for _ in range(count)]
    for db in connections:
        xs(db)
    return connections


def fail_to_write(db):
    with pytest.raises(sqlite3.OperationalError, match="readonly"):
        db.execute("insert or rollback into t values (1)")


def close_all(connections):
    for db in connections:
        db.close()


@pytest.mark.spec("READ-1")
@pytest.mark.parametrize(
    "meanwhile",
    [
        lambda db: None,
        lambda db: db.rollback(),
        lambda db: db.execute("savepoint s").execute("release s"),
        lambda db: db.execute("savepoint s").execute("rollback"),
        lambda db: db.create_function("lower", 1, str),
        lambda db: (db.execute("savepoint s"), db.create_collation("c", min), db.rollback()),
        fail_to_write,
    ],
)
def test_a_read_keeps_the_view_that_it_began_with(tenant, auto, meanwhile, monkeypatch):
    monkeypatch.setattr(file, "CHECKPOINT_BYTES", 0)

    def work(db):
        add(auto, 4)
        meanwhile(db)
        auto.executescript("alter table t rename to u; vacuum")
        return xs(db)

    assert tenant.read(work) == [1, 2, 3]
    assert tenant.read(lambda db: one(db, "select count(*) from u")) == 4


@pytest.mark.spec("READ-1")
def test_a_read_does_not_see_or_wait_for_an_open_transaction(tenant, db):
    add(db, 4)
    assert tenant.read(xs) == [1, 2, 3]
    db.commit()
    assert tenant.read(xs) == [1, 2, 3, 4]


@pytest.mark.spec("READ-1")
@pytest.mark.parametrize(
    "script",
    [
        "insert into t values (4)",
        "create table u (x)",
        "create temp table u (x)",
        "pragma user_version = 1",
        "pragma query_only = off; create temp table u (x)",
        "vacuum",
    ],
)
def test_a_write_in_a_read_is_sqlites_own_error(tenant, script):
    before = pages(tenant)
    with closing(tenant.connect(read_only=True, autocommit=True)) as db:
        with pytest.raises(sqlite3.OperationalError, match="readonly database") as raised:
            db.executescript(script)
        assert raised.value.sqlite_errorcode == sqlite3.SQLITE_READONLY
        assert (xs(db), one(db, "PRAGMA QUERY_ONLY")) == ([1, 2, 3], 1)
    assert pages(tenant) == before


@pytest.mark.spec("READ-1", "LEDGER-6")
def test_a_reader_is_read_only_and_guarded_whatever_its_pragmas_say(tenant, reader):
    with pytest.raises(sqlite3.NotSupportedError, match="ATTACH"):
        reader.execute("attach ':memory:' as other")
    [opened] = ledger_of(tenant).readers._open.values()
    opened.raw.execute_internal("pragma query_only = off")
    with pytest.raises(sqlite3.OperationalError, match="readonly database"):
        add(reader, 4)


@pytest.mark.spec("READ-2")
def test_each_transaction_of_a_read_only_connection_is_a_new_read(tenant, reader, auto):
    half_read = reader.execute("select x from t")
    add(auto, 4)
    assert xs(reader) == [1, 2, 3]
    with pytest.raises(sqlite3.OperationalError, match="within a transaction"):
        reader.execute("begin")
    reader.commit()
    assert (xs(reader), half_read.fetchall()) == ([1, 2, 3, 4], [(1,), (2,), (3,)])
    reader.rollback()
    reader.executescript("pragma foreign_keys = on; begin")
    add(auto, 5)
    assert xs(reader) == [1, 2, 3, 4]
    reader.executescript("commit; begin")
    with pytest.raises(sqlite3.OperationalError, match="within a transaction"):
        reader.execute("begin")


@pytest.mark.spec("READ-2")
def test_a_half_read_cursor_keeps_no_old_view_for_the_next_read(tenant, auto):
    half_read = tenant.read(lambda db: (db.execute("savepoint s"), db.execute("select x from t")))
    add(auto, 4)
    assert tenant.read(xs) == [1, 2, 3, 4]
    with pytest.raises(sqlite3.ProgrammingError):
        half_read[1].fetchone()


@pytest.mark.spec("READ-2")
@pytest.mark.parametrize("holder", ["a traceback", "the garbage collector"])
def test_a_statement_that_lost_its_cursor_keeps_no_old_view(tenant, auto, holder):
    def work(db):
        with closing(db.execute("select cast(x'ff' as text) from t")) as rows:
            if holder == "the garbage collector":
                return rows._rows.cursor, rows._rows, setattr(rows._rows, "cursor", None)
            with pytest.raises(sqlite3.OperationalError, match="decode") as raised:
                rows.fetchone()
            return raised

    kept = tenant.read(work)
    add(auto, 4)
    assert tenant.read(xs) == [1, 2, 3, 4], kept


@pytest.mark.spec("READ-2")
def test_a_pragma_in_a_read_sees_the_newest_schema(tenant, auto):
    tenant.read(xs)
    auto.execute("create index late on t (x)")
    assert tenant.read(lambda db: db.execute("pragma index_info(late)").fetchall()) == [(0, 0, "x")]


@pytest.mark.spec("LEDGER-5")
def test_a_read_cannot_end_inside_its_own_statement(reader):
    def finish():
        with pytest.raises(sqlite3.ProgrammingError, match="its own statement"):
            reader.commit()
        return 7

    reader.create_function("finish", 0, finish)
    assert one(reader, "select finish()") == 7


@pytest.mark.spec("LEDGER-7")
def test_a_reads_functions_and_pragmas_do_not_reach_the_next(tenant, reader):
    reader.create_function("mine", 0, lambda: 7)
    reader.execute("pragma reverse_unordered_selects = on")
    reader.commit()

    with pytest.raises(sqlite3.OperationalError, match="no such function"):
        tenant.read(lambda db: db.execute("select mine()"))
    assert tenant.read(lambda db: one(db, "pragma reverse_unordered_selects")) == 0
    assert (one(reader, "select mine()"), one(reader, "pragma reverse_unordered_selects")) == (7, 1)


@pytest.mark.parametrize("foreign_keys", [False, True])
def test_a_reader_has_the_routers_settings(fleet, foreign_keys):
    tenant = fleet.replica(foreign_keys=foreign_keys).open()
    assert tenant.read(lambda db: one(db, "pragma foreign_keys")) == foreign_keys


@pytest.mark.spec("READ-2", "LEDGER-3")
def test_the_end_of_the_handle_interrupts_a_read(tenant):
    def work(db):
        db.create_function("stop", 0, lambda: tenant.abandon() or 1)
        db.execute(LONG_READ.format("stop()"))
        pytest.fail("the query ran on")

    with pytest.raises(TenantClosedError):
        tenant.read(work)


@pytest.mark.spec("READ-2", "LEDGER-5")
def test_a_read_that_was_fenced_or_stopped_returns_nothing(replica, tenant):
    def fenced_for_a_moment(db):
        replica.runtime.skew += 100
        with pytest.raises(FencedError):
            xs(db)
        replica.runtime.skew -= 100

    with pytest.raises(FencedError):
        tenant.read(fenced_for_a_moment)
    with pytest.raises(TenantClosedError):
        tenant.read(lambda db: ledger_of(tenant).stop())


# The pending mark.


@pytest.mark.spec("READ-3")
def test_a_read_waits_for_the_capture_of_a_commit_that_it_sees(fleet, tenant, monkeypatch):
    reads = []

    def read_beside():
        reads.append(fleet.start(tenant.read, xs))
        assert not reads[0].done

    after(monkeypatch, "COMMIT", read_beside)
    tenant.run(lambda db: add(db, 4))
    assert reads[0].result() == [1, 2, 3, 4]


@pytest.mark.spec("READ-1")
def test_a_read_does_not_wait_for_a_commit_that_has_written_nothing_yet(
    fleet, tenant, auto, monkeypatch
):
    def read_first(vacuum):
        assert fleet.start(tenant.read, xs).done
        return vacuum()

    instead_of(monkeypatch, "VACUUM", read_first)
    auto.execute("vacuum")


@pytest.mark.spec("READ-3")
def test_a_read_is_refused_if_a_commit_stays_in_doubt(tenant, monkeypatch):
    ledger = ledger_of(tenant)
    after(monkeypatch, "COMMIT", throw(KeyboardInterrupt))
    with monkeypatch.context() as patch:
        patch.setattr(Ledger, "stop_as_untrusted", throw(KeyboardInterrupt))  # a second Ctrl-C
        with pytest.raises(KeyboardInterrupt):
            tenant.run(lambda db: add(db, 4))
    assert not ledger.is_stopped()
    with pytest.raises(TenantClosedError):
        tenant.read(lambda db: pytest.fail("it was let in"))


# Readers.


@pytest.mark.spec("READ-4")
def test_readers_are_opened_on_demand_up_to_a_limit_and_closed_when_idle(fleet, tenant):
    before = descriptors()
    tenant.read(xs)
    tenant.read(xs)
    assert descriptors() == before + DESCRIPTORS_PER_READER
    reads = open_reads(tenant, MAX_READERS)
    assert descriptors() == before + MAX_READERS * DESCRIPTORS_PER_READER

    with pytest.raises(BusyError, match="readers did not come within busy_timeout"):
        tenant.read(xs)
    assert fleet.world.now == 30
    waiting = fleet.start(tenant.read, xs)
    close_all(reads[:-1])
    assert waiting.result() == [1, 2, 3]

    fleet.sleep(READER_IDLE_S)
    tenant.read(xs)
    tenant.read(xs)
    assert descriptors() == before + MAX_READERS * DESCRIPTORS_PER_READER
    fleet.sleep(1)
    # Two are open. Of each of the others, SQLite keeps one descriptor for the next reader.
    assert descriptors() == before + MAX_READERS + 2
    assert xs(reads[-1]) == [1, 2, 3]
    close_all([reads[-1], *open_reads(tenant, MAX_READERS - 1)])
    assert descriptors() == before + MAX_READERS * DESCRIPTORS_PER_READER


@pytest.mark.spec("READ-4")
def test_readers_past_the_first_share_a_budget_and_give_it_back(fleet, monkeypatch):
    monkeypatch.setattr(services, "spare_readers", lambda: 2)
    replica = fleet.replica(busy_timeout=0, migrations=["create table t (x)"])
    before = descriptors()
    greedy, other = replica.open(), replica.open(BOB)
    close_all(open_reads(greedy, 3))

    [only] = open_reads(other, 1)
    with pytest.raises(BusyError):
        other.read(xs)
    assert descriptors() == before + 2 * DESCRIPTORS_PER_LEDGER + 2 * DESCRIPTORS_PER_READER

    greedy.release()
    close_all([only, *open_reads(other, 2)])
    other.release()
    assert descriptors() == before


def test_a_ledger_with_no_budget_has_one_reader(replica, tmp_path):
    with closing(Ledger(tmp_path / "odd?name#%20", replica.runtime, 1 << 20, True)) as ledger:
        assert [ledger.readers.acquire(owner, 0, None) for owner in "ab"] == [1, 0]
        (wake := replica.runtime.signal()).set()
        assert (ledger.readers.acquire("c", 9, wake), replica.runtime.monotonic()) == (0, 0)
        assert ledger.readers.reader(1).raw.execute_internal("select 7") == [(7,)]


@pytest.mark.spec("READ-4")
def test_a_reader_that_cannot_be_opened_fails_only_its_read(tenant, monkeypatch):
    instead_of(monkeypatch, "query_only", throw(sqlite3.OperationalError("unable to open")))
    before = descriptors()
    with pytest.raises(LimitError, match=r"ulimit -n.*unable to open") as kept:
        tenant.read(xs)
    assert descriptors() <= before + 1, kept
    assert tenant.read(xs) == [1, 2, 3]


@pytest.mark.parametrize("fails", [False, True])
def test_a_reader_that_opens_as_the_handle_ends_is_closed(replica, monkeypatch, fails):
    before = descriptors()
    tenant = replica.open()
    after(monkeypatch, "trusted_schema", tenant.abandon)
    if fails:
        after(monkeypatch, "query_only", lambda: (tenant.abandon(), throw(sqlite3.Error)()))
    with pytest.raises(TenantClosedError):
        tenant.read(lambda db: db.execute("select 1"))
    assert descriptors() == before


# The WAL.


@pytest.mark.spec("READ-5")
def test_a_checkpoint_waits_until_no_read_is_under_way(fleet, tenant, reader, auto, monkeypatch):
    monkeypatch.setattr(file, "CHECKPOINT_BYTES", 0)
    wal = files(fleet)[1]
    xs(reader)
    add(auto, 4)
    assert wal.stat().st_size > 0
    reader.commit()
    add(auto, 5)
    assert wal.stat().st_size == 0
    assert xs(reader) == [1, 2, 3, 4, 5]


@pytest.mark.spec("READ-5", "TIME-1")
def test_a_read_queues_during_a_checkpoint(fleet, tenant, auto, monkeypatch):
    monkeypatch.setattr(file, "CHECKPOINT_BYTES", 0)
    reads = []

    def read_beside():
        reads.extend(fleet.start(tenant.read, xs, timeout=limit) for limit in (1, 3))
        sleep_in_a_user_function(fleet, 2)
        assert (type(reads[0].error), reads[1].done) == (TimeLimitError, False)

    after(monkeypatch, "PASSIVE", read_beside)
    add(auto, 4)
    assert reads[1].result() == [1, 2, 3, 4]


@pytest.mark.spec("READ-5", "LIMIT-46")
def test_the_wal_is_full_only_past_its_bound_and_with_no_snapshot(fleet, tenant, monkeypatch):
    ledger, size = ledger_of(tenant), files(fleet)[1].stat().st_size
    monkeypatch.setattr(file, "MAX_WAL_BYTES", size)
    assert not ledger.is_wal_full()
    monkeypatch.setattr(file, "MAX_WAL_BYTES", size - 1)
    assert ledger.is_wal_full()
    ledger.pin()
    ledger.empty_wal()
    assert (ledger.is_wal_full(), files(fleet)[1].stat().st_size) == (False, size)


@pytest.mark.spec("READ-6")
def test_an_image_is_read_through_the_wal_wherever_its_pages_lie(tenant, reader, auto):
    ledger = ledger_of(tenant)
    add(auto, os.urandom(20_000))
    ledger.empty_wal()
    xs(reader)
    for change in "insert into t values (randomblob(40000))", "delete from t where x > 9", "vacuum":
        auto.execute(change)
        image, expected = ledger.pin(), pages(tenant)
        add(auto, os.urandom(9))
        size = image.page_size
        assert image.read(size * image.page_count, 0) == expected
        assert b"".join(image.read(size, size * n) for n in range(image.page_count)) == expected
        ledger.unpin()


def test_a_page_that_was_never_written_is_zeros(tenant):
    image = ledger_of(tenant).pin()
    assert image.read(4096, 4096 * image.page_count) == bytes(4096)


# Long loops.


def counted(db, rows):
    """A cursor over `rows` numbers, and the list of those that SQLite has computed."""
    computed = []
    db.create_function("note", 1, lambda i: computed.append(i) or i)
    return db.execute(COUNT.format(rows, "note(i)")), computed


@pytest.fixture
def short_batches(monkeypatch):
    monkeypatch.setattr(ReadTransaction, "reads_ahead_after", 3)
    monkeypatch.setattr(cursor, "ROWS_AHEAD", 4)


@pytest.mark.spec("LEDGER-8")
@pytest.mark.usefixtures("short_batches")
def test_only_a_reads_long_loop_is_read_ahead(reader, db):
    for connection, ahead in (reader, [1, 1, 5, 4, 3, 2, 1, 5]), (db, [1] * 8):
        rows, computed = counted(connection, 20)
        assert [len(computed) - i for (i,) in (rows.fetchone() for _ in ahead)] == ahead


@pytest.mark.spec("LEDGER-8")
@pytest.mark.usefixtures("short_batches")
@pytest.mark.parametrize("total", [3, 6, 7, 8, 20])
@pytest.mark.parametrize("step", [1, 2, 5, 0])
def test_rows_that_were_read_ahead_come_once_and_in_order(reader, total, step):
    reader.row_factory = lambda _, row: row[0]
    rows = reader.execute(COUNT.format(total, "i"))
    found = [next(rows) for _ in range(3)] + rows.fetchmany(step)
    found += filter(None, [rows.fetchone()])
    reader.commit()
    assert [*found, *rows] == list(range(1, total + 1))


@pytest.mark.spec("LEDGER-8")
@pytest.mark.usefixtures("short_batches")
def test_an_error_in_a_row_that_was_read_ahead_comes_in_its_place(reader, db):
    found = [], []
    for connection, rows in zip((reader, db), found, strict=True):
        with pytest.raises(sqlite3.OperationalError, match="overflow"):
            rows.extend(connection.execute(COUNT.format(9, "iif(i < 7, i, abs(i << 63))")))
    assert found[0] == found[1] == [(i,) for i in range(1, 6)]


@pytest.mark.usefixtures("short_batches")
def test_rows_that_were_read_ahead_count_among_those_kept_across_a_commit(reader, monkeypatch):
    monkeypatch.setattr("tenure.ledger.rows.MAX_KEPT_ROWS", 6)
    rows, found = reader.execute(COUNT.format(20, "i")), []
    for _ in range(3):
        next(rows)
    reader.commit()
    with pytest.raises(LimitError):
        found.extend(rows)
    assert len(found) == 6


@pytest.mark.spec("LEDGER-3")
@pytest.mark.usefixtures("short_batches")
def test_each_row_that_was_read_ahead_is_fenced(replica, reader):
    rows, closed = (reader.execute(COUNT.format(20, "i")) for _ in range(2))
    for _ in range(4):
        next(rows), next(closed)
    closed.close()
    with pytest.raises(sqlite3.ProgrammingError, match="closed"):
        next(closed)
    replica.runtime.skew += 100
    with pytest.raises(FencedError):
        next(rows)
    replica.runtime.skew -= 100


# Time limits, as the ledger meets them.


@pytest.mark.spec("TIME-2")
@pytest.mark.parametrize("call", ["run", "read"])
@pytest.mark.parametrize("rows", [1, 9])
def test_a_refusal_stops_even_a_statement_of_few_and_slow_steps(tenant, call, rows):
    reason, computed = BusyError("enough"), []

    def work(db):
        def slow(i):
            computed.append(i)
            db._session.transaction.refuse(reason)
            db._session.transaction.refuse(BusyError("only the first reason counts"))

        db.create_function("slow", 1, slow)
        with pytest.raises(BusyError, match="enough"):
            db.execute(COUNT.format(rows, "count(slow(i))")).fetchall()
        db.rollback()

    with pytest.raises(BusyError, match="enough"):
        getattr(tenant, call)(work)
    assert (computed, getattr(tenant, call)(xs)) == ([1], [1, 2, 3])


@pytest.mark.spec("TIME-2", "READ-2")
@pytest.mark.parametrize("call", ["run", "read"])
@pytest.mark.parametrize("tries", [3, 4], ids=["in time", "too late"])
def test_a_refused_transaction_outwaits_a_statement_that_is_being_dropped(
    tenant, call, tries, monkeypatch
):
    """As when the work drops a cursor on its thread while another thread rolls back."""
    monkeypatch.setattr(raw_connection, "_INTERRUPT_TRIES", 3)

    def work(db):
        transaction = db._session.transaction
        raw, real = transaction._raw, transaction._raw.execute_internal
        being_dropped = [raw.db.execute("select x from t")] * tries

        def execute_internal(*statement):
            try:
                return real(*statement)
            except sqlite3.OperationalError:
                being_dropped.pop()
                raise

        db.create_function("stop", 0, lambda: transaction.refuse(BusyError()))
        monkeypatch.setattr(raw, "execute_internal", execute_internal)
        if call == "read":
            return transaction.refuse(BusyError())
        return db.execute("select stop() from t").fetchall()

    with pytest.raises(BusyError):
        getattr(tenant, call)(work)
    assert ledger_of(tenant).is_stopped() == (tries == 4)


@pytest.mark.spec("TIME-2")
def test_a_refusal_leaves_no_interrupt_for_the_next_read(tenant, monkeypatch):
    monkeypatch.setattr(raw_connection, "STEPS_BETWEEN_CHECKS", 1)
    with pytest.raises(BusyError):
        tenant.read(lambda db: db._session.transaction.refuse(BusyError()))
    assert tenant.read(xs) == [1, 2, 3]


@pytest.mark.spec("TIME-2")
@pytest.mark.parametrize("but", [None, "has_functions", "running", "is_internal", "stopped"])
def test_sqlites_own_interrupt_is_only_for_a_running_statement_with_functions(tenant, but):
    transaction, raw, interrupts = bare_transaction(tenant), ledger_of(tenant).raw, []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(raw.db, "interrupt", lambda: interrupts.append(1))
        patch.setattr(raw, "shared_definitions", {} if but == "has_functions" else {"f": None})
        for name, usual in ("running", True), ("is_internal", False), ("stopped", False):
            patch.setattr(raw, name, usual != (name == but))
        transaction.refuse(BusyError())
    assert len(interrupts) == (but is None)


@pytest.mark.spec("TIME-2")
def test_a_late_refusal_touches_nobody_else(fleet, tenant):
    late = tenant.run(lambda db: db._session.transaction)

    def beside_a_statement():
        late.refuse(BusyError())
        calls = (late.finish, late.is_running, lambda: late.guarded(list, ()))
        assert [fleet.start(call).done for call in calls] == [True] * 3
        return 1

    with tenant.transaction() as db:
        db.create_function("meddle", 0, beside_a_statement)
        assert one(db, LONG_READ.format("meddle()")) == 100_000


# Memory.


@pytest.mark.spec("STALL-4")
@pytest.mark.parametrize("call", ["run", "read"])
def test_a_large_sort_spills_to_disk(tenant, call):
    def work(db):
        xs(db)
        before = descriptors()
        rows = db.execute(COUNT.format(40, "zeroblob(100000) || i") + " order by -i limit 99")
        return descriptors() - before, rows

    tenant.run(lambda db: db.execute("create temp table dropped (x)"))
    assert getattr(tenant, call)(work)[0] > 0


@pytest.mark.spec("STALL-4", "LEDGER-1")
def test_a_large_temporary_table_spills_and_a_large_transaction_does_not(fleet, db):
    rows = COUNT.format(40, "randomblob(100000)")
    db.executescript("create temp table big (x); commit; pragma recursive_triggers = on")
    before, wal_size = descriptors(), files(fleet)[1].stat().st_size
    db.executescript(f"insert into big {rows}; insert into t {rows}")
    assert descriptors() > before
    assert files(fleet)[1].stat().st_size == wal_size


def test_a_new_ledger_asks_for_uris_and_has_nothing_pending(replica, monkeypatch):
    """Some builds of SQLite take a URI unasked, and others would take it for a file's name."""
    connect = Mock(wraps=raw_connection.CatchingConnection)
    monkeypatch.setattr(raw_connection, "CatchingConnection", connect)

    assert not ledger_of(replica.open()).is_pending
    assert connect.call_args.kwargs["uri"]
