import sys

import pytest

from tenure.ledger.statements import Kind, kind_of, split

pytestmark = pytest.mark.spec("LEDGER-5")

KINDS = {
    Kind.EMPTY: ["", " ;\n;", "-- commit", "/* commit", "\ufeff"],
    Kind.BEGIN: ["begin", "BEGIN IMMEDIATE TRANSACTION;", "/**/begin/**/deferred -- now"],
    Kind.COMMIT: ["commit", "End Transaction", ";commit transaction [a b] ;;"],
    Kind.ROLLBACK: ["rollback", "rollback transaction a"],
    Kind.SAVEPOINT: ["savepoint a", 'SAVEPOINT"a"'],
    Kind.SAVEPOINT_END: ["rollback to a", "rollback transaction to a", "release a"],
    Kind.VACUUM: ["vacuum", "vacuum main;"],
    Kind.VACUUM_ELSEWHERE: ["vacuum into 'a'", "vacuum temp"],
    Kind.FOREIGN_KEYS: ["pragma foreign_keys=0", 'PRAGMA main . "foreign_keys"'],
    Kind.READ: [
        *("pragma foreign_key_check", "select 'returning'", "pragma user_version"),
        *("explain commit", "values (1)", "with a as (select 1) select * from a"),
    ],
    Kind.RETURNING: [
        "delete from t\nreturning x",
        "with a as (select 1) delete from t returning 1",
    ],
    Kind.OTHER: [
        *(
            "commit; select 1",
            "commits",
            "endless",
            "with a as (select 1) delete from t",
            "pragma optimize",
        ),
        *("pragma user_version = 1", "pragma main.application_id(1)", "pragma incremental_vacuum"),
    ],
}


def test_kinds():
    for kind, statements in KINDS.items():
        for sql in statements:
            assert kind_of(sql) is kind, sql
            assert kind_of(" " * 5000 + sql) is kind, sql


def test_a_long_statement_is_not_kept_in_memory():
    sql = "select 1" + " " * 100_000
    before = sys.getrefcount(sql)
    kind_of(sql)
    assert sys.getrefcount(sql) == before


def test_a_script_splits_only_where_a_statement_ends():
    statements = [
        "select ';', \";\", `;`, [;] -- ;\n/* ; */;",
        " create trigger a after insert on t begin select 1; select 2; end;",
        " -- a remark\n select 'it''s;';",
        ";",
        " select 'open;",
    ]
    assert list(split("".join(statements))) == statements
    assert list(split("\ufeff" + statements[1])) == ["\ufeff" + statements[1], ""]
    assert list(split("select 1;")) == ["select 1;", ""]
