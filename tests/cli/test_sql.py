import math
import os
import sqlite3

import pytest

from tenure import Router
from tenure.cli import sql as sql_module
from tenure.owners import this_machine
from tenure.stores.sqlite import SqliteCopyStore
from tests.cli.calls import OTHER, TENANT, failure, parse, seats, sql, status, tenure

pytestmark = pytest.mark.usefixtures("shop")


def test_a_table_for_each_statement_that_gives_rows():
    printed = sql("""
        select '東京' city, 7 as count, x'00ff' photo union all select 'Oslo, NO', 1200.5, null;
        insert into booking values ('12B');
        select seat from booking where 0""")

    assert printed.splitlines() == [
        "city      count   photo",
        "--------  ------  -------",
        "東京           7  x'00ff'",
        "Oslo, NO  1200.5  NULL",
        "",
        "seat",
        "----",
    ]


def test_json_is_valid_and_drops_no_value():
    query = """select x'00ff' a, 9e999 a, -9e999 "a:1", null a, cast(x'41ff' as text) b; select 1"""

    assert parse(sql(query, "--json")) == [
        {"a": {"base64": "AP8="}, "a:2": math.inf, "a:1": -math.inf, "a:3": None, "b": "A\\xff"},
        {"1": 1},
    ]
    assert parse(sql("delete from booking", "--json")) == []


@pytest.mark.spec("CLI-3")
def test_a_tenants_text_cannot_drive_the_terminal():
    text = "\x1b]0;title\x07\x9b2J\r\n\x7f\u202e"
    sql(f"""create table t ("{text}"); insert into t values ('{text}');
        create trigger g before delete on t begin select raise(abort, '{text}'); end""")

    table, listed = sql("select * from t"), sql("select * from t", "--json")
    refused = failure("sql", "acme", TENANT, "delete from t")

    escaped = r"\x1b]0;title\x07\x9b2J\r\n\x7f\u202e"
    assert table.splitlines()[::2] == [escaped, escaped]
    assert refused == f"tenure: {escaped}"
    assert listed.replace("\n", "").isprintable()
    assert parse(listed) == [{text: text}]


@pytest.mark.parametrize("dash", [[], ["-"]])
def test_sql_from_standard_input_with_its_own_begin_and_commit(dash):
    script = "\ufeffbegin;\r\ninsert into booking values ('12B');\r\ncommit; -- done"

    tenure("sql", "acme", TENANT, *dash, stdin=script)

    assert seats() == ["12A", "12B"]


def test_a_migration_may_turn_foreign_keys_off_first():
    sql("create table meal (seat references booking); insert into meal values ('12A')")
    assert "FOREIGN KEY" in failure("sql", "acme", TENANT, "delete from booking")

    sql("pragma foreign_keys = off; begin; delete from booking; commit")

    assert seats() == []


@pytest.mark.spec("LEDGER-11")
@pytest.mark.parametrize("wrapper", ["{}", "begin; {} commit;"])
def test_a_table_is_rebuilt_with_its_children_kept(wrapper):
    sql("create table meal (seat references booking on delete cascade)")
    sql("insert into meal values ('12A')")
    rebuild = """create table new (seat primary key); insert into new select seat from booking;
        drop table booking; alter table new rename to booking;"""

    sql(f"""pragma defer_foreign_keys = on; pragma foreign_keys = off; {wrapper.format(rebuild)}
        pragma foreign_keys = on; pragma defer_foreign_keys = off""")

    assert "12A" in tenure("sql", "acme", TENANT, "select * from meal").stdout


@pytest.mark.spec("LEDGER-11")
def test_foreign_keys_switched_after_a_write_refuse_the_script():
    script = """create table meal (seat references booking); insert into booking values ('12B');
        pragma foreign_keys = off; drop table booking"""

    assert "PRAGMA foreign_keys came after a write" in failure("sql", "acme", TENANT, script)
    assert seats() == ["12A"]


@pytest.mark.parametrize("second", ["insert into booking values ('12A')", "commit", "vacuum"])
def test_statements_are_one_transaction(second):
    script = f"insert into booking values ('12B') returning seat; {second}"

    assert "in statement 2; none was applied" in failure("sql", "acme", TENANT, script)
    assert seats() == ["12A"]


def test_nothing_is_printed_that_was_not_acknowledged(monkeypatch):
    put = SqliteCopyStore.put_if_absent

    def lose_segments(store, name, data):
        if "segment" in name:
            raise sqlite3.OperationalError("down")
        return put(store, name, data)

    monkeypatch.setattr(SqliteCopyStore, "put_if_absent", lose_segments)

    line = failure("sql", "acme", TENANT, "insert into booking values ('12B') returning seat")
    assert "acknowledged" in line


def test_a_lone_vacuum():
    sql("create table big as select zeroblob(100000); drop table big")
    free_pages = "select freelist_count > 0 as any from pragma_freelist_count"
    assert parse(sql(free_pages, "--json")) == [{"any": 1}]

    sql("vacuum;")

    assert parse(sql(free_pages, "--json")) == [{"any": 0}]


@pytest.mark.spec("CLI-3")
@pytest.mark.parametrize(
    "text",
    [
        "select 1",
        "select * from booking",
        "pragma user_version",
        "vacuum",
        "insert into booking values ('12A')",
        "drop table if exists booking",
        "create temp table t (a)",
        "create table t (a not null); insert into t values (null)",
        "savepoint s; create table t (a); rollback to s",
        "create table t (a); attach 'other.db' as other",
    ],
)
def test_sql_that_leaves_nothing_creates_no_tenant_and_no_store(tmp_path, text):
    line = failure("sql", "acme", OTHER, text)
    failure("sql", "acme", OTHER, text, "--store", "mistyped")

    assert "there is no tenant" in line or "was not created" in line
    assert [row["tenant"] for row in status()] == [TENANT]
    assert [path.name for path in tmp_path.iterdir()] == ["data"]


@pytest.mark.parametrize("text", ["create table t (a)", "pragma user_version = 3"])
def test_sql_that_writes_creates_the_tenant(text):
    tenure("sql", "acme", OTHER, text)

    assert [row["tenant"] for row in status()] == [TENANT, OTHER]


@pytest.mark.spec("CLI-8")
def test_a_held_lease_names_its_owner(store):
    with Router(store, address="http://10.0.0.5:8000") as router:
        router.open_tenant("acme", TENANT)
        [held] = status()

        line = failure("sql", "acme", TENANT, "select 1")

    where = f"process {os.getpid()} on {this_machine()}"
    assert held["where"] == f"{where}, which takes no calls"
    assert f"{where} at http://10.0.0.5:8000" in line
    assert "listen=" in line


@pytest.mark.realtime
@pytest.mark.parametrize("wait", [["--wait"], ["--wait", "5"]])
def test_waiting_outlasts_a_dead_owner(store, wait):
    with Router(store, ttl=0.5) as router:
        router.open_tenant("acme", TENANT).abandon()

        assert "12A" in sql("select * from booking", *wait)


@pytest.mark.parametrize("text", ["", " ; -- nothing", "begin; commit", b"\xff;", b"select 1\0;"])
def test_what_is_no_sql_is_a_wrong_call(text):
    assert "SQL" in failure("sql", "acme", TENANT, stdin=text, code=2)


def test_the_limits_on_sql_and_on_rows(monkeypatch):
    monkeypatch.setattr(sql_module, "MAX_SQL_BYTES", 100)
    monkeypatch.setattr(sql_module, "MAX_RESULT_BYTES", 1000)

    assert "over 100 bytes" in failure("sql", "acme", TENANT, stdin="delete from booking" * 10)
    assert "over 1,000" in failure(
        "sql", "acme", TENANT, "delete from booking; select zeroblob(999)"
    )
    assert seats() == ["12A"]


@pytest.mark.spec("FILE-2")
def test_a_rehearsal_removes_what_a_killed_one_left(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "tmp"))
    (tmp_path / "tmp" / "tenure-replica-killed").mkdir(parents=True)

    tenure("sql", "acme", OTHER, "create table t (x)")

    assert list((tmp_path / "tmp").iterdir()) == []
