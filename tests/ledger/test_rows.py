import pytest

from tenure.ledger.rows import Rows

pytestmark = pytest.mark.spec("LEDGER-8")


def test_no_statement_gives_what_a_new_sqlite3_cursor_has():
    rows = Rows()

    assert (rows.description, rows.rowcount, rows.lastrowid, rows.take(None)) == (
        None,
        -1,
        None,
        [],
    )


def test_a_long_transaction_keeps_nothing_of_the_cursors_it_dropped(tenant):
    with tenant.transaction() as db:
        for _ in range(3):
            db.execute("select 1 union all select 2").fetchone()

        assert db._session.transaction.open_rows == {}
