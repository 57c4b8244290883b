import re
import sqlite3
import struct
from contextlib import closing

import pytest

from models import format_reader
from models.defaults import KEY
from tenure import operations
from tenure.replica.compact import compact
from tests.copies.support import PREFIX, flip, serve, write
from tests.fleet import pack_early, seats
from tests.operations.support import IDS, problems

pytestmark = pytest.mark.spec("OPS-12")

SECRET = "zanzibarquux"
TABLES = {
    "plain": "create table note (body text unique)",
    "fts5": "create virtual table note using FTS5 (body)",
    "fts4": 'create virtual table note using "fts4" (body)',
}


def holders(fleet, secret=None):
    """The objects, and the segments in packs, that hold the secret once decrypted."""
    objects = fleet.copies.objects
    data_key = format_reader.newest_line(objects, PREFIX, KEY)[0].data_key
    sealed = {name: data for name, data in objects.items() if not re.search("base|merge-9", name)}
    for pack in [name for name in sealed if "/pack-" in name]:
        sealed |= format_reader.read_pack(objects, pack, data_key)[1]
    secret = secret or SECRET.encode()
    return [n for n, data in sealed.items() if secret in format_reader.unseal(data_key, n, data)]


def sql(tenant, text, *values):
    return tenant.run(lambda db: db.execute(text, values).fetchall())


@pytest.mark.parametrize("kind", TABLES)
@pytest.mark.parametrize("rpo", [0, 5])
def test_no_stored_object_holds_a_deleted_row(fleet, monkeypatch, kind, rpo):
    pack_early(monkeypatch, 2)
    replica = fleet.replica(rpo=rpo)
    tenant = replica.open()
    sql(tenant, TABLES[kind])
    sql(tenant, "insert into note values (?), ('kept')", SECRET)
    tenant.snapshot()
    operations.rollback(replica, *IDS, "0s")
    tenant = replica.open()
    sql(tenant, "delete from note where body = ?", SECRET)
    assert holders(fleet)

    tenant.compact()

    assert holders(fleet) == []
    # A difference could hide the secret from that search, so none may be left.
    fleet.sleep(1)
    assert not [name for name in fleet.objects() if "segment" in name or "pack" in name]
    assert not any(SECRET.encode() in f.read_bytes() for f in fleet.workdir.rglob("ledger.db*"))
    assert sql(tenant, "select body from note") == [("kept",)]
    assert problems(replica) == ()


def test_what_an_imported_file_had_in_its_free_pages_goes_too(fleet, replica, tmp_path):
    with closing(sqlite3.connect(tmp_path / "in.db", isolation_level=None)) as db:
        db.execute("pragma secure_delete = off")
        db.execute('create virtual table "odd""name" using fts5 (body)')
        db.execute("create virtual table place using rtree (id, x0, x1)")
        db.execute("create table note as select ? as body", (SECRET * 1000,))
        db.execute("delete from note")
        db.execute("create table place_idx (a)")
        db.execute("pragma writable_schema = on")  # as a build of SQLite that samples rows would
        db.execute("create table sqlite_stat4 (tbl, idx, neq, nlt, ndlt, sample)")
        db.execute("insert into sqlite_stat4 (tbl, sample) values ('note', ?)", (SECRET,))
    replica.import_ledger(*IDS, tmp_path / "in.db")
    assert holders(fleet)

    replica.open().compact()

    assert holders(fleet) == []


def test_commits_go_on_meanwhile_and_there_is_still_a_fallback(fleet, replica, tenant):
    write(tenant, "1A")
    replica.copies.on("put_if_absent", lambda: write(tenant, "2B"), naming="snapshot")

    tenant.compact()
    flip(fleet, "1/snapshot-3")

    assert tenant.run(seats) == ["1A", "2B"]
    tenant.release()
    assert serve(fleet) == ["1A", "2B"]


def test_an_index_of_another_tables_rows_is_optimized_and_not_filled(fleet, tenant):
    sql(tenant, "create table post as select 'not indexed' as body")
    sql(tenant, "create virtual table note using fts5 (body, content = post)")
    sql(tenant, "insert into note (rowid, body) values (7, ?)", SECRET)
    sql(tenant, "insert into note (note, rowid, body) values ('delete', 7, ?)", SECRET)

    tenant.compact()

    assert holders(fleet) == []
    assert sql(tenant, "select rowid from note('indexed')") == []


@pytest.mark.parametrize("more", ["", ", y0, y1, +label"])
@pytest.mark.parametrize("kept", [1, 300])
def test_an_r_tree_keeps_no_deleted_coordinates(fleet, tenant, more, kept):
    insert = "insert into place (id, x0, x1) values (?, ?, ?)"
    rows = [(number, number, number + 1) for number in range(kept)]
    gone = 1 << 40, 1052.5, 1052.75
    sql(tenant, f"create virtual table place using rtree (id, x0, x1{more})")
    tenant.run(lambda db: db.executemany(insert, [*rows, gone]).rowcount)
    sql(tenant, "delete from place where id = ?", gone[0])
    assert holders(fleet, struct.pack(">qff", *gone))

    tenant.compact()

    assert holders(fleet, struct.pack(">qff", *gone)) == []
    assert sql(tenant, "select id, x0, x1 from place where x0 >= 0 order by id") == rows
    assert sql(tenant, "select rtreecheck('place')") == [("ok",)]


def test_an_r_trees_node_is_zero_past_its_last_cell(tenant):
    sql(tenant, "create virtual table place using rtree (id, x0, x1)")
    sql(tenant, "insert into place values (1, 1, 2), (-1, 3, 4)")
    sql(tenant, "delete from place where id = -1")

    tenant.compact()

    [(node,)] = sql(tenant, "select data from place_node")
    assert node.rstrip(b"\0") == struct.pack(">hhqff", 0, 1, 1, 1, 2).rstrip(b"\0")


def test_each_step_is_announced(tenant):
    steps = []
    with closing(tenant.connect(autocommit=True)) as db:
        compact(tenant._handle, db, steps.append)

    assert steps == [
        "clearing indexes",
        "rewriting the ledger",
        "storing the first snapshot",
        "storing the second snapshot, and deleting the history",
    ]
