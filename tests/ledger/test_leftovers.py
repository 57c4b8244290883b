"""What a statement or a transaction that has ended must not do to those after it."""

import sqlite3

import pytest

from tenure import BusyError
from tests.ledger.helpers import LONG_READ, add, one, xs


@pytest.mark.spec("LEDGER-5")
def test_the_traceback_of_a_failed_write_keeps_no_statement_open(tenant):
    with tenant.transaction() as db:
        with pytest.raises(sqlite3.OperationalError, match="UTF-8") as kept:
            db.execute("update t set x = x returning cast(x'ff' as text)")
        with db:  # SQLite opens no savepoint beside an unfinished write
            add(db, 4)

    assert tenant.run(xs) == [1, 2, 3, 4], kept


@pytest.mark.spec("TIME-2")
def test_a_late_refusal_of_work_with_functions_interrupts_nobody(tenant):
    with tenant.transaction() as db:
        db.create_function("mine", 0, int)
        late = db._session.transaction

    with tenant.transaction() as db:
        db.create_function("refuse", 0, lambda: late.refuse(BusyError()) or 1)
        assert one(db, LONG_READ.format("refuse()")) == 100_000
