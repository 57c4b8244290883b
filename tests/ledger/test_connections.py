"""`connect()`: a connection that outlives its transactions."""

import sqlite3
import weakref
from contextlib import suppress

import pytest

from models.defaults import FENCE
from tenure import BusyError, FencedError, LimitError, OutcomeUnknownError, StoreUnavailableError
from tenure.ledger import rows
from tenure.replica.commit import Commit
from tests.ledger.helpers import OopsError, add, lose_the_transaction, one, xs

pytestmark = pytest.mark.spec("LEDGER-5")

ALL = "select x from t order by x"


def test_a_commit_returns_once_it_is_stored(fleet, db):
    add(db, 4)
    db.commit()
    add(db, 5)
    assert fleet.take_over().run(xs) == [1, 2, 3, 4]


@pytest.mark.parametrize("first", ["select 1", "begin", "create table u (y)", "savepoint a"])
def test_any_statement_takes_the_lock_until_the_transaction_ends(tenant, db, first):
    db.execute(first)
    with pytest.raises(BusyError):
        tenant.run(xs)
    db.rollback()
    assert tenant.run(lambda db: one(db, "select count(*) from sqlite_master")) == 2


def test_closing_rolls_back(tenant, db):
    add(db, 4)
    db.close()
    assert tenant.run(xs) == [1, 2, 3]


def test_a_close_from_inside_a_statement_is_refused_and_closes_nothing(db):
    def close():
        with pytest.raises(sqlite3.ProgrammingError):
            db.close()

    db.create_function("close", 0, close)
    add(db, 4)
    db.execute("select close()").fetchall()
    db.commit()
    assert xs(db) == [1, 2, 3, 4]


@pytest.mark.parametrize("end", ["commit", "rollback"])
def test_once_sqlite_rolls_back_the_rest_is_refused_and_others_go_on(tenant, db, end):
    add(db, 4)
    lose_the_transaction(db)
    tenant.run(lambda other: add(other, 5))
    assert db.in_transaction
    with pytest.raises(sqlite3.OperationalError, match="rolled"):
        add(db, 6)
    if end == "commit":
        with pytest.raises(sqlite3.OperationalError, match="rolled"):
            db.commit()
    else:
        db.rollback()
    assert not db.in_transaction
    assert xs(db) == [1, 2, 3, 5]


@pytest.mark.spec("COPY-5")
def test_an_error_that_tells_of_rows_waits_until_they_are_stored(fleet, replica, tenant, db):
    hold = replica.copies.hold("put_if_absent")
    fleet.start(tenant.run, lambda other: add(other, 4))
    clash = fleet.start(db.execute, "insert or rollback into t values (4)")
    replica.copies.down = True
    hold.release()
    with pytest.raises(StoreUnavailableError):
        clash.result()


@pytest.mark.spec("COPY-3")
@pytest.mark.parametrize("autocommit", [False, True])
def test_a_commit_that_outlasts_the_fence_is_not_acknowledged(replica, tenant, autocommit):
    db = tenant.connect(autocommit=autocommit)
    replica.leases.on("read", lambda: setattr(replica.runtime, "skew", FENCE), after=True)
    with pytest.raises(OutcomeUnknownError):
        (add(db, 4), db.commit())


@pytest.mark.spec("COPY-24")
def test_a_fence_just_after_the_acknowledgement_does_not_refuse_it(replica, db, monkeypatch):
    end = Commit.end

    def end_and_fence(commit, error, **how):
        end(commit, error, **how)
        replica.runtime.skew = FENCE

    add(db, 4)
    monkeypatch.setattr(Commit, "end", end_and_fence)
    db.commit()
    with pytest.raises(FencedError):
        add(db, 5)


@pytest.mark.spec("COPY-5")
def test_a_read_is_not_reported_as_a_write_that_may_be_lost(replica, tenant):
    db = tenant.connect(strict=True, autocommit=True)
    replica.leases.down = True
    for sql in ALL, "insert or ignore into t values (1)", "pragma foreign_keys":
        with pytest.raises(StoreUnavailableError):
            db.execute(sql)


@pytest.mark.spec("COPY-6")
@pytest.mark.parametrize("sql", ["vacuum", "create table u (y)"])
def test_a_write_that_is_not_stored_has_an_unknown_outcome(replica, auto, sql):
    replica.copies.down = True
    with pytest.raises(OutcomeUnknownError):
        auto.execute(sql)


def test_a_rollback_cuts_off_a_half_read_cursor(db):
    half, whole, exact = (db.execute(ALL) for _ in range(3))
    assert (half.fetchone(), len(whole.fetchall()), len(exact.fetchmany(4))) == ((1,), 3, 3)
    db.rollback()
    for fetch in half.fetchone, half.fetchall:
        with pytest.raises(sqlite3.ProgrammingError, match="has ended"):
            fetch()
    assert whole.fetchone() is exact.fetchone() is None


def test_rows_kept_across_a_commit_are_those_of_their_transaction(tenant, db):
    cursor = db.execute(ALL)
    cursor.fetchone()
    db.commit()
    tenant.run(lambda other: other.execute("drop table t"))
    db.rollback()
    assert cursor.fetchall() == [(2,), (3,)]


def test_only_so_many_rows_are_kept_across_a_commit(db, monkeypatch):
    monkeypatch.setattr(rows, "MAX_KEPT_ROWS", 2)
    over, within = db.execute(ALL), db.execute(f"{ALL} limit 2")
    db.commit()
    assert within.fetchall() == over.fetchmany(2) == [(1,), (2,)]
    with pytest.raises(LimitError, match="fetch them before"):
        over.fetchone()


def test_rows_are_read_only_as_they_are_fetched(db):
    seen = []
    db.create_function("see", 1, seen.append)
    db.execute("select see(x) from t").fetchone()
    assert 3 not in seen


def test_an_unreferenced_connection_releases_the_lock_without_a_wait(fleet, replica, tenant):
    replica.copies.hold("put_if_absent")
    writer = fleet.start(tenant.run, lambda other: add(other, 4))
    add(tenant.connect(), 5)
    assert not writer.done
    assert fleet.world.now == 0
    with pytest.raises(sqlite3.IntegrityError):
        add(other := tenant.connect(), 4)
    assert xs(other) == [1, 2, 3, 4]
    tenant.abandon()
    with suppress(StoreUnavailableError):
        other.close()


@pytest.mark.spec("ROUTE-9")
@pytest.mark.parametrize("end", ["closed twice", "used after its close", "dropped"])
def test_a_tenant_is_idle_once_its_connection_is_gone(fleet, end):
    tenant = fleet.replica(idle_timeout=1).open()
    db = tenant.connect()
    db.execute("select 1")
    if end == "dropped":
        del db
    elif end == "closed twice":
        db.close()
        db.close()
    else:
        cursor = db.cursor()
        db.close()
        with pytest.raises(sqlite3.ProgrammingError):
            cursor.execute("select 1")
    fleet.sleep(5)
    with pytest.raises(FencedError):
        tenant.connect()


def test_a_closed_connection_is_not_kept_alive_by_its_functions(tenant):
    db = tenant.connect()
    db.create_function("rollback", 0, db.rollback)
    db.close()
    gone = weakref.ref(db)
    del db
    assert gone() is None


class TestAutocommit:
    def test_each_statement_is_stored_before_it_returns(self, fleet, auto):
        add(auto, 4)
        auto.executemany("insert into t values (?)", [(5,), (6,)])
        auto.executescript("insert into t values (7); insert into t values (8)")
        returned = auto.execute("insert into t values (9), (10) returning x")
        assert (auto.in_transaction, auto.autocommit, auto.isolation_level) == (False, True, None)
        assert fleet.take_over().run(xs) == list(range(1, 11))
        assert returned.fetchall() == [(9,), (10,)]

    def test_a_half_read_cursor_holds_nobody_up(self, tenant, auto, monkeypatch):
        monkeypatch.setattr(rows, "MAX_KEPT_ROWS", 1)
        cursor = auto.execute(ALL)
        tenant.run(lambda other: other.execute("drop table t"))
        assert cursor.fetchall() == [(1,), (2,), (3,)]

    def test_a_statement_that_fails_leaves_nothing(self, tenant, auto):
        with pytest.raises(sqlite3.IntegrityError):
            auto.executemany("insert into t values (?)", [(4,), (1,)])
        lose_the_transaction(auto)
        assert not auto.in_transaction
        assert tenant.run(xs) == xs(auto) == [1, 2, 3]

    def test_begin_opens_a_transaction(self, auto):
        auto.executescript("begin; insert into t values (4); savepoint a; release a; commit;")
        with suppress(OopsError), auto:
            auto.execute("begin")
            add(auto, 5)
            raise OopsError
        assert xs(auto) == [1, 2, 3, 4]

    def test_the_rest_of_an_ended_transaction_does_not_commit_by_itself(self, tenant, auto):
        auto.execute("begin")
        lose_the_transaction(auto)
        for sql in "insert into t values (4)", "savepoint a":
            with pytest.raises(sqlite3.OperationalError, match="rolled"):
                auto.execute(sql)
        assert tenant.run(xs) == [1, 2, 3]

    def test_a_savepoint_needs_a_begin(self, auto):
        with pytest.raises(sqlite3.NotSupportedError):
            auto.execute("savepoint a")

    def test_vacuum_needs_autocommit_and_no_transaction(self, db, auto):
        auto.execute("vacuum")
        auto.execute("begin")
        for connection in db, auto:
            with pytest.raises(sqlite3.OperationalError, match="autocommit=True"):
                connection.execute("vacuum")


@pytest.mark.spec("COPY-5")
def test_a_failed_confirm_hides_sqlites_own_rollback_but_not_a_fence(replica, tenant):
    lost, fenced = tenant.connect(strict=True), tenant.connect(strict=True)
    replica.leases.down = True
    with pytest.raises(StoreUnavailableError, match=r"^nothing was applied"):
        lost.execute("insert or rollback into t values (1)")

    add(fenced, 4)
    replica.runtime.skew = FENCE
    with pytest.raises(FencedError):
        add(fenced, 5)
