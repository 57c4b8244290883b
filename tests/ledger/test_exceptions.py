"""An exception from outside, by a signal or for want of memory, in a statement or a commit."""

import _thread
import gc
import operator
import signal
import sqlite3
from contextlib import closing, suppress
from functools import partial

import pytest

from tenure import OutcomeUnknownError, TenantClosedError
from tenure.forking import ForkSafeConnection
from tenure.ledger import authorizer, file
from tenure.ledger.callbacks import ExceptionCatcher
from tenure.ledger.statements import StatementKind
from tenure.replica.commit import Commit
from tests.fleet import descriptors
from tests.interrupts import as_handler
from tests.ledger.helpers import (
    LONG,
    LONG_READ,
    OopsError,
    add,
    after,
    bare_transaction,
    ledger_of,
    one,
    throw,
    xs,
)

pytestmark = pytest.mark.spec("LEDGER-12")

# It is C, so the handler waits for the next Python code, as it does after a real signal.
SEND_SIGNAL = partial(_thread.interrupt_main, signal.SIGUSR1)


@pytest.fixture(params=[TimeoutError, SystemExit, KeyboardInterrupt])
def raised(request):
    """What the handler of the signal raises."""
    error = request.param()
    error.__cause__ = OopsError()
    before = signal.signal(signal.SIGUSR1, throw(error))
    yield error
    signal.signal(signal.SIGUSR1, before)


def test_a_signal_stops_a_long_query_and_its_exception_reaches_the_caller(db, raised):
    reached = []
    db.create_function("send", 0, SEND_SIGNAL)
    db.create_function("reach", 1, reached.append)
    for _ in range(2):
        with pytest.raises(type(raised)) as caught:
            db.execute(LONG_READ.format("coalesce(send(), 1)").replace("count(*)", "reach(max(i))"))
        assert caught.value is raised
        assert isinstance(raised.__cause__, OopsError)
    assert not reached
    assert one(db, LONG_READ.format(1)) == 100_000


def test_a_signal_that_waits_when_a_callback_is_entered_is_kept(raised):
    catcher = ExceptionCatcher()
    steps = [SEND_SIGNAL, catcher.wrap(lambda: sqlite3.SQLITE_OK)]
    assert list(map(operator.call, steps)) == [None, sqlite3.SQLITE_DENY]
    with pytest.raises(type(raised)):
        catcher.raise_caught()
    assert catcher.caught is None


def test_what_is_raised_inside_the_authorizer_reaches_the_caller(db, monkeypatch):
    xs(db)
    monkeypatch.setattr(authorizer, "refusal", throw(OopsError))
    with pytest.raises(OopsError):
        db.execute("select 1")


def test_what_is_raised_during_tenure_s_own_sql_reaches_the_caller(tenant):
    raw = ledger_of(tenant).raw
    raw.db.set_progress_handler(raw.catcher.wrap(throw(OopsError)), 1)
    with pytest.raises(OopsError):
        raw.execute_internal("select 1")
    raw.db.set_progress_handler(None, 0)


def test_tenure_s_own_sql_works_again_within_the_same_call(tenant):
    raw = ledger_of(tenant).raw

    def fail_and_go_on(sql):
        raw.catcher.caught = OopsError()
        with pytest.raises(OopsError):
            raw.execute_internal(sql)
        return raw.execute_internal(sql)

    assert tenant.run(lambda db: db._session.transaction.guarded(fail_and_go_on, "select 7")) == [
        (7,)
    ]


def test_a_collations_exception_reaches_the_caller_and_a_query_fails_alone(db):
    db.create_collation("bad", throw(OopsError))
    add(db, 4)
    with pytest.raises(OopsError):
        db.execute(LONG.format(1, "select max(cast(i as text) collate bad) from n"))
    db.commit()
    assert xs(db) == [1, 2, 3, 4]


def test_a_write_whose_collation_raised_never_commits(tenant):
    def work(db):
        db.create_collation("bad", throw(OopsError))
        db.executescript("create table u (x); insert into u values ('a'), ('b')")
        with pytest.raises(OopsError):
            db.execute("create index out_of_order on u (x collate bad)")

    with pytest.raises(sqlite3.OperationalError, match="cut a write short"):
        tenant.run(work)
    assert tenant.run(lambda db: db.execute("pragma table_info(u)").fetchall()) == []


@pytest.mark.parametrize("inner", ["the tenant's", "tenure's own"])
def test_sql_in_a_user_function_does_not_hide_that_a_collation_raised(tenant, inner):
    raw = ledger_of(tenant).raw

    def work(db):
        def run_inner_sql():
            with suppress(OopsError):
                if inner == "tenure's own":
                    db._session.transaction.guarded(raw.execute_internal, "select 1")
                else:
                    db.execute("select 1")

        db.create_collation("bad", throw(OopsError))
        db.create_function("inner_sql", 0, run_inner_sql)
        db.executescript("create table u (x collate bad unique); insert into u values ('a')")
        with pytest.raises(OopsError):
            db.execute("insert into u values ('b') returning inner_sql()")

    with pytest.raises(sqlite3.OperationalError, match="cut a write short"):
        tenant.run(work)


def test_a_write_of_text_that_its_collation_cannot_be_given_never_commits(tenant):
    def work(db):
        db.create_collation("own", operator.gt)
        db.executescript("create table u (x collate own); create index i on u (x)")
        db.execute("insert into u values ('a')")
        with pytest.raises(UnicodeDecodeError):
            db.execute("insert into u values (cast(x'ff' as text))")

    with pytest.raises(sqlite3.OperationalError, match="cut a write short"):
        tenant.run(work)


@pytest.mark.spec("STALL-3")
def test_a_connection_left_to_the_collector_is_closed_with_no_python_code(
    tmp_path, no_finalizers, raised
):
    before, left = descriptors(), [ForkSafeConnection(tmp_path / "left.db")]
    with pytest.raises(type(raised)):  # noqa: PT012
        list(map(operator.call, [SEND_SIGNAL, left.clear, gc.collect]))
        descriptors()
    assert descriptors() == before


@pytest.mark.filterwarnings("error")
def test_a_connection_that_could_not_be_opened_is_collected_quietly(tmp_path):
    with pytest.raises(sqlite3.OperationalError):
        ForkSafeConnection(tmp_path / "no" / "such.db")
    gc.collect(1)


def test_a_query_that_an_interrupt_cut_short_fails_alone(db, monkeypatch):
    add(db, 4)
    with monkeypatch.context() as patch, pytest.raises(TimeoutError):  # noqa: PT012
        patch.setattr("tenure.ledger.transaction._EXECUTE", as_handler(TimeoutError()))
        db.execute("select 1")
    db.commit()
    assert xs(db) == [1, 2, 3, 4]


def test_a_write_that_an_interrupt_cut_short_never_commits(db):
    add(db, 4)
    with pytest.raises(TimeoutError):
        db.executemany("insert into t values (?)", map(as_handler(TimeoutError()), [0]))
    with pytest.raises(sqlite3.OperationalError, match="cut a write short"):
        db.commit()
    db.rollback()
    assert xs(db) == [1, 2, 3]


def test_an_exception_that_sqlite3_dropped_is_not_guessed(tenant, db):
    ledger_of(tenant).raw.db.set_progress_handler(throw(SystemExit), 1000)
    with pytest.raises(sqlite3.OperationalError, match="sqlite3 dropped it"):
        db.execute(LONG_READ.format(1))


@pytest.mark.parametrize("error", [MemoryError, KeyboardInterrupt])
@pytest.mark.parametrize("where", ["the commit", "the capture", "both"])
def test_a_commit_that_is_not_captured_is_never_read_or_stored(
    fleet, tenant, monkeypatch, where, error
):
    with monkeypatch.context() as patch:
        if where != "the capture":
            after(patch, "COMMIT", throw(error))
        if where != "the commit":
            patch.setattr(file, "read_frames", throw(error))
        with pytest.raises(error):
            tenant.run(lambda db: add(db, 4))
    with pytest.raises(TenantClosedError):
        xs(tenant.connect())
    assert fleet.take_over().run(xs) == [1, 2, 3]


def test_a_failure_before_the_commit_leaves_the_tenant_open(tenant, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(file.Ledger, "_check_files", throw(MemoryError))
        with pytest.raises(MemoryError):
            tenant.run(lambda db: add(db, 4))
    assert tenant.run(xs) == [1, 2, 3]


def test_a_commit_that_the_log_may_have_taken_counts_as_written(tenant):
    transaction = bare_transaction(tenant, append_to_log=throw(MemoryError))
    transaction.execute("delete from t", (), StatementKind.OTHER)
    with pytest.raises(MemoryError):
        transaction.commit()
    assert transaction.wrote
    with pytest.raises(TenantClosedError):
        xs(tenant.connect())


@pytest.mark.parametrize("error", [MemoryError(), KeyboardInterrupt()])
@pytest.mark.parametrize(
    ("autocommit", "script"),
    [(False, "delete from t; commit"), (True, "delete from t"), (True, "vacuum")],
)
def test_a_connection_tells_the_protocol_what_failed_after_the_commit(
    tenant, monkeypatch, error, autocommit, script
):
    told, real_end = [], Commit.end

    def end(commit, error, *, acknowledge):
        told.append((error, acknowledge))
        real_end(commit, None, acknowledge=False)
        raise OutcomeUnknownError

    monkeypatch.setattr(Commit, "end", end)
    monkeypatch.setattr(file, "CHECKPOINT_BYTES", 0)
    after(monkeypatch, "PASSIVE", throw(error))
    with closing(tenant.connect(autocommit=autocommit)) as db:
        with pytest.raises(OutcomeUnknownError):
            db.executescript(script)
        assert (told, db.in_transaction) == ([(error, False)], False)


def test_a_read_starts_no_checkpoint(tenant, monkeypatch):
    monkeypatch.setattr(file, "CHECKPOINT_BYTES", 0)
    monkeypatch.setattr(file.Ledger, "_checkpoint", throw(OopsError))
    assert tenant.run(xs) == [1, 2, 3]
