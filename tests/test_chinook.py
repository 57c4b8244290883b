"""The main job on real input: Luis Rocha's Chinook music store, which lies outside the checkout."""

import sqlite3
import subprocess
import sys
from contextlib import closing, contextmanager
from itertools import islice
from pathlib import Path

import pytest

CHINOOK = Path(__file__).parents[2] / "shared" / "data" / "chinook"
DATABASE = CHINOOK / "Chinook_Sqlite.sqlite"
SCRIPT = CHINOOK / "Chinook_Sqlite.sql"
TENANT = "t-" + "c" * 32

pytestmark = [
    pytest.mark.realtime,
    pytest.mark.skipif(
        not (DATABASE.exists() and SCRIPT.exists()),
        reason="needs Chinook 1.4.5's two SQLite files in ../shared/data/chinook",
    ),
]

REPLICA = """
import sys, tenure

def sell(db):
    invoice = db.execute(
        "insert into Invoice (CustomerId, InvoiceDate, Total) values (1, datetime(), 1.98)"
    ).lastrowid
    db.executemany(
        "insert into InvoiceLine (InvoiceId, TrackId, UnitPrice, Quantity) values (?, ?, 0.99, 1)",
        [(invoice, 1), (invoice, 2)],
    )
    return invoice

with tenure.Router(sys.argv[1], ttl=1.5) as router:
    tenant = router.open_tenant("acme", sys.argv[2], wait=30, create=False)
    while True:
        print(tenant.run(sell), flush=True)
"""


def tenure(verb, store, file):
    call = [sys.executable, "-m", "tenure", verb, "acme", TENANT, file, "--store", store]
    subprocess.run(call, check=True)


@contextmanager
def replica(store):
    """Sells until the block ends, and is then killed with SIGKILL."""
    call = [sys.executable, "-c", REPLICA, store, TENANT]
    with subprocess.Popen(call, stdout=subprocess.PIPE) as process:
        try:
            yield process
        finally:
            process.kill()


def invoices(process, count=None):
    return [int(line) for line in islice(process.stdout, count)]


def open_read_only(path):
    return closing(sqlite3.connect(f"{path.as_uri()}?immutable=1", uri=True))


def rows_of(db):
    tables = db.execute("select name from sqlite_master where type = 'table'").fetchall()
    return {(table, row) for (table,) in tables for row in db.execute(f"select * from {table}")}


@pytest.mark.spec("CLI-1", "COPY-3", "COPY-17")
@pytest.mark.parametrize("source", [DATABASE, pytest.param(SCRIPT, marks=pytest.mark.slow)])
def test_a_killed_owner_loses_no_row_and_no_acknowledged_invoice(tmp_path, source):
    store, exported = tmp_path / "data", tmp_path / "exported.sqlite"
    tenure("import", store, source)

    with replica(store) as first:
        before = invoices(first, 200)
        first.kill()
        before += invoices(first)
    with replica(store) as second:
        after = invoices(second, 50)
        tenure("export", store, exported)

    assert len(before) >= 200
    assert len(after) == 50
    # Had the last invoices been lost, the second owner would have given their numbers out again.
    assert min(after) > max(before)
    with open_read_only(DATABASE) as original, open_read_only(exported) as db:
        assert len(rows_of(original)) == 15_607
        assert rows_of(original) <= rows_of(db)
        lines = dict(
            db.execute("""
                select InvoiceId, count(TrackId)
                from Invoice left join InvoiceLine using (InvoiceId)
                where InvoiceId > 412 group by InvoiceId""")
        )
        assert {*before, *after} <= set(lines)
        assert set(lines.values()) == {2}
        assert db.execute("pragma integrity_check").fetchall() == [("ok",)]
