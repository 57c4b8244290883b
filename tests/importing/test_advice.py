"""A refusal's cause is the true one, and following its advice gives the right rows."""

import pytest

pytestmark = pytest.mark.spec("CLI-4")

TABLE = "create table t (id integer primary key, charset text unique);\n"
VIRTUAL = {
    "fts5": "create virtual table note using fts5 (body)",
    "fts4": "create virtual table note using fts4 (body)",
    "an odd name": """create virtual table "it's ""a"" note" using fts5 (body)""",
    "rtree": 'create virtual table "my ""box""" using rtree (id, low, high)',
    "with a table of the application's": """create table "note_content" (body);
        create index by_body on note_content (body);
        create virtual table note using fts4 (body, content=note_content)""",
    "with a table that it does not make": """create table 'note_stat'(own);
        create virtual table note using fts5 (body)""",
}


def schema_of(db):
    return [sql for (sql,) in db.execute("select sql from sqlite_master where sql not null")]


def test_one_odd_value_in_a_dump_is_no_reason_to_convert_it(tmp_path, build, connect, refusal):
    dump = "BEGIN TRANSACTION;\nCREATE TABLE t(a);\nINSERT INTO t VALUES('Zoë');\n".encode()
    dump += b"INSERT INTO t VALUES('caf\xe9');\nCOMMIT;\n"
    connect(tmp_path / "shop.db").executescript(
        "create table t (a); insert into t values ('Zoë'), (cast(x'636166e9' as text))"
    )

    told = refusal(dump)

    assert told.startswith("line 4: unknown encoding, as this is not UTF-8; if the file is a dump")
    assert "import the database file, which keeps them, or correct that value alone" in told
    assert "iconv" not in told
    values = "select cast(a as blob) from t"
    kept, corrected = build(tmp_path / "shop.db"), build(dump.replace(b"\xe9", "é".encode()))
    assert kept.execute(values).fetchall() == [("Zoë".encode(),), (b"caf\xe9",)]
    assert corrected.execute(values).fetchall() == [("Zoë".encode(),), ("café".encode(),)]


@pytest.mark.parametrize("vacuum", ["", "vacuum"], ids=["after", "before"])
@pytest.mark.parametrize("script", VIRTUAL.values(), ids=VIRTUAL)
def test_a_schema_may_list_shadow_tables(build, connect, script, vacuum):
    original = connect(":memory:")
    original.executescript(f"{script}; {vacuum}")

    ledger = build(";\n".join(schema_of(original)))

    assert sorted(schema_of(ledger)) == sorted(schema_of(original))


def test_the_virtual_table_of_such_a_schema_works(build, connect):
    original = connect(":memory:")
    original.executescript(f"{VIRTUAL['fts5']}; vacuum")

    ledger = build(";\n".join([*schema_of(original), "insert into note values ('one writer')"]))

    assert ledger.execute("select * from note('writer')").fetchall() == [("one writer",)]


def test_a_shadow_table_with_rows_is_never_dropped(refusal):
    filled = "CREATE TABLE 'note_content'(id, c0); insert into note_content values (1, 'a');\n"

    assert refusal(filled + VIRTUAL["fts5"]).startswith(
        'line 2: this virtual table makes the table "note_content" for itself, but the script has'
    )


def test_what_the_shell_recovers_from_a_damaged_file_is_taken(build, refusal):
    recovered = ".dbconfig defensive off\nBEGIN;\ncreate table t as select 1;\nCOMMIT;\n"

    assert build(recovered).execute("select * from t").fetchall() == [(1,)]
    assert refusal(recovered + recovered).startswith("line 5: a dot-command")


@pytest.mark.parametrize(
    ("sql", "cause"),
    [
        ("CREATE TABLE 'a_data'(x); CREATE TABLE 'a_data'(y);", "table 'a_data' already exists"),
        (f"{VIRTUAL['fts5']}; create table note_data (x);", "table note_data already exists"),
        (f"{VIRTUAL['fts5']}; {VIRTUAL['fts5']};", "table note already exists"),
        (TABLE, "table t already exists"),
        ("insert into t (charset) values ('a'), ('a');", "UNIQUE constraint failed: t.charset"),
        (
            "create unique index i on t (id % 2); insert into t (id) values (1), (3);",
            "UNIQUE constraint failed: index 'i'",
        ),
        ("create index t on t (id);", "there is already a table named t"),
        ("insert into t values (1, -Inf);", "Inf is how some dumps spell infinity; write 9e999"),
        ("create virtual table v using own (a);", "SQLite has no module own; if it is the"),
        ("create virtual table v using fts4 (tokenize=own);", "SQLite has no tokenizer own; if"),
        (
            "pragma writable_schema = on; insert into sqlite_master values"
            f" ('table', 'note', 'note', 0, '{VIRTUAL['fts5']}'); insert into note values ('a');",
            "it uses a virtual table that the script only wrote into the schema",
        ),
        ("create table u (a primary key, b primary key);", 'table "u" has more than one primary'),
        ("create table u (a text primary key autoincrement);", "AUTOINCREMENT is only allowed"),
        ("create table u (a) without rowid;", "PRIMARY KEY missing on table u"),
        ("create table u (a default (b));", "default value of column [a] is not constant"),
        ("create table u (a, foreign key (b) references t);", 'unknown column "b" in foreign key'),
        ("create table u (a, b as (a)); update u set b = 1;", "cannot UPDATE generated column"),
        ("create view v as select 1; delete from v;", "cannot modify v because it is a view"),
        ("alter table t add u unique;", "Cannot add a UNIQUE column"),
        ("delete from sqlite_master;", "table sqlite_master may not be modified"),
        ("select json_extract('[]', 'a');", "the statement failed (SQLITE_ERROR), and SQLite's"),
    ],
)
def test_the_true_cause_is_named(refusal, sql, cause):
    assert refusal(TABLE + sql).startswith(f"line 2: {cause}")
