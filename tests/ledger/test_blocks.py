"""`transaction()` and `run`: one transaction, which the block alone commits."""

import sqlite3
from contextlib import ExitStack, suppress

import pytest

from tenure.ledger.statements import StatementKind
from tests.ledger.helpers import (
    FOREIGN_KEY,
    LONG_READ,
    LONG_WRITE,
    OopsError,
    add,
    bare_transaction,
    lose_the_transaction,
    one,
    xs,
)

pytestmark = pytest.mark.spec("LEDGER-5")


def fail_after(tenant, work):
    with suppress(OopsError), tenant.transaction() as db:
        work(db)
        raise OopsError


def test_scripts_savepoints_and_withs_stay_inside_the_transaction(tenant):
    def work(db):
        db.execute("savepoint first")
        add(db, 4)
        db.execute("release first")
        db.executescript("insert into t values (5); create table u (y);")
        with db:
            add(db, 6)

    fail_after(tenant, work)
    assert tenant.run(xs) == [1, 2, 3]


def test_a_block_cannot_begin_commit_or_vacuum(tenant):
    def work(db):
        add(db, 4)
        for call in db.commit, lambda: db.execute("begin"), lambda: db.executescript("commit;"):
            with pytest.raises(sqlite3.ProgrammingError, match="one transaction"):
                call()
        with pytest.raises(sqlite3.OperationalError, match="autocommit=True"):
            db.execute("vacuum")
        assert (db.in_transaction, db.autocommit) == (True, False)

    fail_after(tenant, work)
    assert tenant.run(xs) == [1, 2, 3]


def test_the_connection_ends_with_its_block(tenant):
    with tenant.transaction() as db:
        unread = db.execute("select x from t")
        returned = db.execute("delete from t where x = 1 returning x")
    with tenant.transaction() as other:
        add(other, 4)
        for call in db.cursor, unread.fetchone, returned.fetchone, lambda: add(db, 5):
            with pytest.raises(sqlite3.ProgrammingError, match="block has ended"):
                call()
        assert not db.in_transaction
        db.rollback()
        db.interrupt()
        db.close()
    assert tenant.run(xs) == [2, 3, 4]


def test_a_call_that_raced_with_the_end_of_its_block_leaves_the_next_alone(tenant):
    late = bare_transaction(tenant)
    late.finish()
    with tenant.transaction() as db:
        db.create_function("meddle", 0, lambda: late.interrupt() or 1)
        db.execute(LONG_WRITE.format("meddle()"))
        with pytest.raises(sqlite3.ProgrammingError, match="has ended"):
            late.execute("delete from t", (), StatementKind.OTHER)
        late.rollback()
    assert tenant.run(xs) == [1, 2, 3, 100_000]


def test_a_call_that_comes_just_after_the_commit_is_not_applied(tenant):
    late = bare_transaction(tenant)
    late.begin()
    late.commit()
    late.execute("delete from t", (), StatementKind.OTHER)
    late.finish()
    assert tenant.run(xs) == [1, 2, 3]


def test_a_rollback_starts_the_block_over(tenant):
    def work(db):
        add(db, 4)
        lose_the_transaction(db)
        db.rollback()
        add(db, 5)

    fail_after(tenant, work)
    assert tenant.run(xs) == [1, 2, 3]
    tenant.run(work)
    assert tenant.run(xs) == [1, 2, 3, 5]


def test_a_block_that_closed_its_connection_is_not_acknowledged(tenant):
    def work(db):
        add(db, 4)
        with suppress(OopsError), db:
            db.close()
            raise OopsError
        db.rollback()

    with pytest.raises(sqlite3.ProgrammingError, match="nothing was committed"):
        tenant.run(work)
    assert tenant.run(xs) == [1, 2, 3]


def test_withs_nest(tenant):
    with tenant.transaction() as db:
        add(db, 4)
        with suppress(OopsError), db:
            add(db, 5)
            with db:
                add(db, 6)
            raise OopsError
        with db:
            with suppress(OopsError), db:
                add(db, 7)
                raise OopsError
            add(db, 8)
    assert tenant.run(xs) == [1, 2, 3, 4, 8]


@pytest.mark.parametrize("fails", [False, True])
def test_a_with_outlives_a_rollback(tenant, fails):
    with tenant.transaction() as db, suppress(OopsError), db:
        add(db, 4)
        db.rollback()
        with db:
            add(db, 5)
        if fails:
            raise OopsError
    assert tenant.run(xs) == ([1, 2, 3] if fails else [1, 2, 3, 5])


def test_an_exit_needs_no_enter_as_in_sqlite3(tenant):
    with tenant.transaction() as db, ExitStack() as stack:
        add(stack.push(db), 4)
    assert tenant.run(xs) == [1, 2, 3, 4]


def test_a_with_that_cannot_be_undone_says_so(tenant):
    def work(db):
        db.execute("savepoint outer")
        with db:
            db.execute("release outer")
            raise OopsError

    with pytest.raises(sqlite3.OperationalError, match="no such savepoint"):
        tenant.run(work)


def test_once_sqlite_rolls_back_the_rest_is_refused(tenant):
    def work(db):
        add(db, 4)
        with pytest.raises(sqlite3.OperationalError, match="rolled"), db:
            lose_the_transaction(db)
        with pytest.raises(sqlite3.OperationalError, match="rolled"):
            add(db, 5)

    with pytest.raises(sqlite3.OperationalError, match="rolled"):
        tenant.run(work)
    assert tenant.run(xs) == [1, 2, 3]


def test_the_error_that_ended_the_transaction_leaves_a_with(tenant):
    with pytest.raises(sqlite3.IntegrityError), tenant.transaction() as db, db:
        db.execute("insert or rollback into t values (1)")


def test_a_failed_statement_leaves_the_transaction_open(tenant):
    with tenant.transaction() as db:
        with suppress(sqlite3.OperationalError):
            db.execute("pragma foreign_keys = oops oops")
        add(db, 4)
        with suppress(sqlite3.IntegrityError):
            add(db, 4)
    assert tenant.run(xs) == [1, 2, 3, 4]


def test_a_commit_that_fails_rolls_back(fleet, tenant):
    tenant.run(lambda db: db.executescript(FOREIGN_KEY))
    with pytest.raises(sqlite3.IntegrityError):
        tenant.run(lambda db: (add(db, 4), db.execute("insert into child values (1)")))
    tenant.run(lambda db: add(db, 5))
    assert fleet.take_over().run(xs) == [1, 2, 3, 5]


@pytest.mark.parametrize("end", [lambda tenant, work: tenant.run(work), fail_after])
def test_open_statements_end_with_the_transaction(tenant, end):
    held = []

    def work(db):
        held.append(db.execute("select x from t"))
        with pytest.raises(sqlite3.OperationalError) as failure:
            db.execute("update t set x = x returning cast(x'ff' as text)")
        held.append(failure)

    end(tenant, work)
    tenant.snapshot()
    tenant.run(lambda db: db.execute("drop table t"))


def test_rows_that_a_write_returns_need_not_be_read(tenant):
    with tenant.transaction() as db, db:
        cursor = db.execute("insert into t values (4), (5) returning x")
        assert cursor.rowcount == 2
    assert tenant.run(xs) == [1, 2, 3, 4, 5]


def test_an_interrupted_write_ends_the_transaction(tenant):
    def work(db):
        add(db, 4)
        db.create_function("stop", 0, lambda: db.interrupt() or one(db, "select 1"))
        with pytest.raises(sqlite3.OperationalError, match="interrupted"):
            db.execute(LONG_WRITE.format("stop()"))

    with pytest.raises(sqlite3.OperationalError, match="rolled"):
        tenant.run(work)
    assert tenant.run(xs) == [1, 2, 3]


def test_an_interrupt_between_statements_does_nothing(tenant):
    with tenant.transaction() as db:
        db.interrupt()
        assert one(db, LONG_READ.format(1)) == 100_000


def test_a_second_local_commit_does_nothing(tenant):
    transaction = bare_transaction(tenant)
    transaction.begin()
    transaction.commit()
    transaction.commit()
    transaction.finish()
    assert tenant.run(xs) == [1, 2, 3]


def test_an_error_after_a_rollback_is_not_taken_for_sqlites_own_rollback(tenant):
    with tenant.transaction() as db:
        add(db, 4)
        db.rollback()
        with pytest.raises(sqlite3.OperationalError, match="syntax"):
            db.execute("pragma foreign_keys = = 1")
        assert xs(db) == [1, 2, 3]


def test_a_function_cannot_use_the_cursor_that_runs_it(db):
    def meddle():
        with pytest.raises(sqlite3.ProgrammingError, match="inside its own statement"):
            cursor.execute("select 2")
        return 1

    cursor = db.cursor()
    db.create_function("meddle", 0, meddle)
    assert cursor.execute("select meddle()").fetchall() == [(1,)]


def test_a_cursor_that_a_rollback_cut_off_says_so(tenant):
    with tenant.transaction() as db:
        rows = db.execute("select x from t")
        db.rollback()
        with pytest.raises(sqlite3.ProgrammingError, match="transaction has ended"):
            rows.fetchall()
