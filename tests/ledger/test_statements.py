import sys

import pytest

from tenure.ledger.statements import StatementKind, kind_of, quoted, split

pytestmark = pytest.mark.spec("LEDGER-5")

KINDS = {
    StatementKind.EMPTY: ["", " ;\n;", "-- commit", "/* commit", "\ufeff"],
    StatementKind.BEGIN: ["begin", "BEGIN IMMEDIATE TRANSACTION;", "/**/begin/**/deferred -- now"],
    StatementKind.COMMIT: ["commit", "End Transaction", ";commit transaction [a b] ;;"],
    StatementKind.ROLLBACK: ["rollback", "rollback transaction a"],
    StatementKind.SAVEPOINT: ["savepoint a", 'SAVEPOINT"a"'],
    StatementKind.SAVEPOINT_END: ["rollback to a", "rollback transaction to a", "release a"],
    StatementKind.VACUUM: ["vacuum", "vacuum main;"],
    StatementKind.VACUUM_UNSUPPORTED: ["vacuum into 'a'", "vacuum temp"],
    StatementKind.FOREIGN_KEYS: ["pragma foreign_keys=0", 'PRAGMA main . "foreign_keys"'],
    StatementKind.READ: [
        *("pragma foreign_key_check", "select 'returning'", "pragma user_version"),
        *("explain commit", "values (1)", "with a as (select 1) select * from a"),
    ],
    StatementKind.RETURNING: [
        "delete from t\nreturning x",
        "with a as (select 1) delete from t returning 1",
    ],
    StatementKind.OTHER: [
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


def test_a_quoted_name_has_its_own_quotes_doubled():
    assert quoted('a "b"') == '"a ""b"""'
