"""Guarded connections share one real connection, and must not notice."""

import sqlite3
from contextlib import closing

import pytest

from tenure import TenantClosedError
from tenure.ledger.authorizer import SESSION_PRAGMAS
from tests.ledger.helpers import OopsError, add, instead_of, one, throw, xs
from tests.ledger.test_like_sqlite3 import Total

pytestmark = pytest.mark.spec("LEDGER-7")


def assert_unknown(tenant, sql):
    with pytest.raises(sqlite3.OperationalError, match=r"no such|wrong number"):
        tenant.run(lambda db: db.execute(sql))


def test_factories_and_counts_stay_with_their_connection(tenant, auto):
    auto.row_factory, auto.text_factory = sqlite3.Row, bytes
    add(auto, 4)
    with tenant.transaction() as db:
        assert (db.execute("select 'a'").fetchone(), db.total_changes) == (("a",), 0)
        db.execute("delete from t")
    assert (auto.execute("select 'a' as a").fetchone()["a"], auto.total_changes) == (b"a", 1)


def test_functions_stay_with_their_connection(tenant, auto):
    auto.create_function("é", 0, lambda: 1)
    auto.create_function("É", 0, lambda: 2)
    auto.create_function("É", 1, lambda x: 3)
    for name in "whole", "entire":
        auto.create_aggregate(name, 1, Total)
    auto.create_window_function("moving", 1, Total)
    for name in "same", "alike":
        auto.create_collation(name, lambda a, b: 0)
    expected = {
        "é()": 1,
        "É()": 2,
        "É(0)": 3,
        "whole(4)": 4,
        "entire(4)": 4,
        "moving(5) over ()": 5,
        "'a' = 'b' collate same": 1,
        "'a' = 'b' collate alike": 1,
    }
    for expression, value in expected.items():
        assert one(auto, f"select {expression}") == value
        assert_unknown(tenant, f"select {expression}")
        assert one(auto, f"select {expression}") == value


def test_a_block_s_function_ends_with_it(tenant):
    with tenant.transaction() as db:
        db.create_function("f", 0, lambda: 1)
        assert one(db, "select f()") == 1
    assert_unknown(tenant, "select f()")


def test_a_function_can_be_taken_away(auto):
    auto.create_function("f", 1, abs)
    auto.create_aggregate("g", 1, Total)
    auto.create_function("F", 1, None)
    auto.create_aggregate("G", 1, None)
    for sql in "select f(1)", "select g(1)":
        with pytest.raises(sqlite3.OperationalError, match=r"no such|wrong number"):
            auto.execute(sql)


def test_others_keep_a_built_in_function_that_one_replaces(tenant, auto):
    for name, narg in ("LOWER", 1), ("substr", 3):
        auto.create_function(name, narg, lambda *_: "mine")
    sql = "select lower('AÉ') || substr('abc', 2, 1)"
    assert one(auto, sql) == "minemine"
    with tenant.transaction() as db:
        assert one(db, sql) == "aÉb"
        db.execute("create index i on t (lower(x))")
    auto.create_function("lower", 1, None)
    assert one(auto, sql) == "aÉmine"


def test_what_could_not_be_given_back_cannot_be_replaced(db):
    for name in "Sum", "max", "last_insert_rowid", "json_array":
        with pytest.raises(sqlite3.NotSupportedError, match=name):
            db.create_function(name, 1, abs)
    with pytest.raises(sqlite3.NotSupportedError):
        db.create_aggregate("Lower", 1, Total)
    for name in "BINARY", "nocase", "rtrim":
        with pytest.raises(sqlite3.NotSupportedError):
            db.create_collation(name, max)


def test_a_definition_that_sqlite3_rejects_is_forgotten(auto):
    with pytest.raises(sqlite3.Error):
        auto.create_aggregate("f", -5, Total)
    assert xs(auto) == [1, 2, 3]


def test_pragmas_stay_with_their_connection(tenant):
    def settings(db):
        return {name: one(db, f"pragma {name}") for name in SESSION_PRAGMAS}

    usual = tenant.run(settings)
    for name in SESSION_PRAGMAS:
        with closing(tenant.connect(autocommit=True)) as db:
            db.execute(f"pragma {name.upper()} = {int(not usual[name])}")
            assert one(db, f"pragma {name}") != usual[name]
            db.execute("select 1")
            assert tenant.run(lambda other, name=name: one(other, f"pragma {name}")) == usual[name]


def test_a_pragma_is_taken_back_each_time(tenant):
    for _ in range(2):
        tenant.run(lambda db: db.execute("pragma query_only = on"))
    tenant.run(lambda db: add(db, 4))


def test_deferred_foreign_keys_end_with_the_transaction(tenant):
    tenant.run(lambda db: db.execute("pragma defer_foreign_keys = on"))
    assert tenant.run(lambda db: one(db, "pragma defer_foreign_keys")) == 0


def test_a_temporary_table_shadows_the_real_one_only_for_its_maker(fleet, tenant, auto):
    auto.execute("create temp table t (x)")
    add(auto, "mine")
    tenant.run(lambda db: add(db, 4))
    assert xs(auto) == ["mine"]
    assert fleet.take_over().run(xs) == [1, 2, 3, 4]


def test_two_connections_have_temporary_objects_of_one_name(tenant, db, auto):
    for number, connection in enumerate([db, auto]):
        connection.text_factory = bytes
        connection.executescript(f"""
            create temp table log (id integer primary key autoincrement, line);
            create index temp.lines on log (line);
            create temp view lately as select line from log;
            create temp trigger logs after insert on t begin
                insert into log (line) values (new.x * {number + 1});
            end;
        """)
        connection.commit()
    tenant.run(lambda other: add(other, 4))
    assert_unknown(tenant, "select * from lately")
    add(auto, 5)
    add(db, 6)
    assert one(db, "select * from lately") == 6
    db.close()
    assert one(auto, "select * from lately") == 10


def test_a_block_s_temporary_table_ends_with_it(tenant):
    for _ in range(2):
        tenant.run(lambda db: db.execute("create temp table scratch (x)"))
    assert_unknown(tenant, "select * from scratch")


def test_the_memory_of_temporary_tables_is_given_back(tenant, db, auto):
    def fill(db):
        db.execute("create temp table scratch as select zeroblob(100000)")
        return one(db, "pragma temp.page_count")

    auto.execute("pragma query_only = on")
    first = fill(db)
    db.commit()
    db.close()
    assert tenant.run(fill) == tenant.run(fill) == first


@pytest.mark.spec("LIMIT-12")
def test_last_insert_rowid_is_shared_but_a_cursor_s_lastrowid_is_not(tenant, auto):
    cursor = add(auto, 4)
    tenant.run(lambda db: add(db, 5))
    assert (cursor.lastrowid, one(auto, "select last_insert_rowid()")) == (4, 5)


def test_statements_stay_prepared_between_plain_transactions(tenant, monkeypatch):
    tenant.run(lambda db: db.execute("pragma query_only"))
    instead_of(monkeypatch, "writable_schema", throw(OopsError))
    tenant.run(lambda db: db.execute("create table query_only (x)").execute("pragma page_size"))


@pytest.mark.parametrize("error", [sqlite3.OperationalError, OopsError])
def test_a_connection_that_cannot_be_put_in_order_serves_nobody(
    fleet, tenant, db, monkeypatch, error
):
    instead_of(monkeypatch, "DELETE FROM sqlite_temp_master", throw(error))
    db.execute("create temp table t (x)")
    waiting = fleet.start(xs, tenant.connect())
    if error is OopsError:
        with pytest.raises(OopsError):
            db.commit()
    else:
        db.commit()
    with pytest.raises(TenantClosedError):
        waiting.result()
