import os
import shutil
import sqlite3
import subprocess
import threading
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tenure.importing.scanner import read_statements
from tenure.ledger.statements import split

pytestmark = pytest.mark.spec("CLI-1")

SCRIPT = """-- a shop; 'of sorts
create table t (name text);
/* two; "rows */
insert into t values ('Zoë; -- 東京 🎵'), ('two
lines');
"""

SHOP = """
create table t (id integer primary key autoincrement, "na;me" text, photo blob, price real);
create table log (entry);
create trigger logged after insert on t begin
    insert into log values (case when new.price > 1 then 'dear; end;' else 'cheap' end);
    select 1; -- end;
end;
create view cheap as select * from t where price < 1;
create index by_price on t (price);
insert into t values (1, 'a' || char(13, 10, 27) || '\\n''', x'00ff', 0.5), (9, null, null, 9e999);
delete from t where id = 9;
create virtual table words using fts5 (body);
insert into words values ('one writer at a time');
analyze;
"""


def names(db):
    return [name for (name,) in db.execute("select name from t")]


@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16le", "utf-16be", "utf-32le", "utf-32be"])
def test_a_script_as_editors_save_it(build, encoding, newline, mark):
    saved = (mark + SCRIPT.replace("\n", newline)).encode(encoding)

    assert names(build(saved)) == ["Zoë; -- 東京 🎵", f"two{newline}lines"]


@pytest.mark.parametrize("end", ["", "\n", " -- done", ";;\n\n", "; -- done", ";/**/", ";\r\n\x1a"])
def test_how_a_script_may_end(build, end):
    assert names(build(f"create table t (name); insert into t values ('a'){end}")) == ["a"]


def test_files_that_were_joined_each_with_its_mark(build):
    assert names(build("\ufeffcreate table t (name);\n\ufeffinsert into t values ('a');")) == ["a"]


def shell(path, command):
    if not shutil.which("sqlite3"):
        pytest.skip("needs the sqlite3 shell")
    return subprocess.run(["sqlite3", path, command], capture_output=True, check=True).stdout


@pytest.mark.realtime
def test_the_shells_dump_gives_the_same_database(tmp_path, build, connect):
    original = connect(tmp_path / "shop.db")
    original.executescript(SHOP)

    ledger = build(shell(tmp_path / "shop.db", ".dump"))

    for table in ("t", "log", "cheap", "sqlite_sequence", "words('writer')"):
        query = f"select * from {table}"
        assert ledger.execute(query).fetchall() == original.execute(query).fetchall() != []


@pytest.mark.realtime
def test_the_shells_schema_listing_names_sqlites_own_tables(tmp_path, build, connect):
    connect(tmp_path / "shop.db").executescript(
        "create table t (id integer primary key autoincrement, name unique); analyze"
    )

    assert names(build(shell(tmp_path / "shop.db", ".schema"))) == []


def test_a_dump_from_another_build_or_with_a_leftover_sequence(build):
    ledger = build(r"""PRAGMA foreign_keys=OFF;
        BEGIN TRANSACTION;
        CREATE TABLE t (name);
        INSERT INTO t VALUES(unistr('a\u000d\u000a\\u0041\0042\+01F3B5\U0001F3B5'));
        INSERT INTO sqlite_stat4 VALUES('t','i','1','0','0',X'020801');
        DELETE FROM sqlite_sequence;
        COMMIT;""")

    assert names(ledger) == ["a\r\n\\u0041B🎵🎵"]


def test_the_dump_of_an_empty_database(build):
    ledger = build("PRAGMA foreign_keys=OFF;\nBEGIN TRANSACTION;\nCOMMIT;\n")

    assert ledger.execute("pragma page_count").fetchone() == (1,)


def test_a_scripts_transactions_and_settings_mean_what_they_say(build):
    ledger = build("""
        pragma encoding = 'UTF-16be'; pragma page_size = 1024; pragma auto_vacuum = full;
        pragma journal_mode = off; pragma user_version = 7; pragma foreign_keys = on;
        create table t (name primary key, parent references t on delete cascade);
        insert into t values ('kept', null), ('parent', null), ('child', 'parent');
        begin; delete from t; rollback;
        delete from t where name = 'parent';
        select cast(x'ff' as text), * from pragma_table_info('t');
        vacuum;""")

    assert names(ledger) == ["kept"]
    settings = "pragma_encoding, pragma_page_size, pragma_auto_vacuum, pragma_user_version"
    assert ledger.execute(f"select * from {settings}").fetchone() == ("UTF-16be", 1024, 1, 7)


@pytest.mark.parametrize(
    "script",
    [
        "create table t (name, serial text default 'x serial', note /* int auto_increment */);",
        "create table t (name default 'a\xa0b', [it\u2019s] /* \u201c */);",
        "PRAGMA foreign_keys=OFF; CREATE TABLE t (id SERIAL PRIMARY KEY, name);",
    ],
)
def test_sqlite_that_only_resembles_a_mistake(build, script):
    assert names(build(script)) == []


@pytest.mark.realtime
@pytest.mark.parametrize("as_database", [False, True])
def test_a_pipe(tmp_path, build, connect, as_database):
    connect(tmp_path / "shop.db").executescript(SCRIPT)
    data = (tmp_path / "shop.db").read_bytes() if as_database else SCRIPT.encode()
    os.mkfifo(tmp_path / "pipe")
    threading.Thread(target=(tmp_path / "pipe").write_bytes, args=[data], daemon=True).start()

    assert len(names(build(tmp_path / "pipe"))) == 2


FRAGMENTS = [
    *["select 1", ";", " ", "\n", "\r\n", " - ", " / ", "*", "end", "'a;''--'", '"/*;"', "[;']"],
    *["`;`", "-- ;'\n", "/* ;' **/", "create trigger g begin ", "; end;"],
]


@given(st.lists(st.sampled_from(FRAGMENTS), max_size=30), st.integers(1, 9))
def test_statements_end_where_sqlite_says_however_the_text_arrives(fragments, size):
    text = "".join(fragments)
    pieces = [text[at : at + size] for at in range(0, len(text), size)]

    found = [statement.comments + statement.sql for statement in read_statements(pieces)]

    expected = [""]
    for character in text + "\n":
        expected[-1] += character
        if character == ";" and sqlite3.complete_statement(expected[-1]):
            expected.append("")
    assert found == list(split(text + "\n")) == expected


def test_a_long_statement_is_not_scanned_again_for_each_piece_or_semicolon(monkeypatch):
    scanned = []
    is_complete = sqlite3.complete_statement
    monkeypatch.setattr(
        sqlite3, "complete_statement", lambda sql: scanned.append(len(sql)) or is_complete(sql)
    )
    pieces = ["create trigger g after insert on t begin", *[" select ';';"] * 20_000, " end;"]

    trigger, _ = read_statements(pieces)

    assert sum(scanned) < 2 * len(trigger.sql)


def test_memory_does_not_grow_with_the_script(tmp_path, build):
    script = tmp_path / "big.sql"
    script.write_text("create table t (name);" + f"insert into t values ('{'x' * 4000}');" * 2000)
    peaks = []

    for _ in range(2):  # one of Python's own tables may grow during a run, but not during both
        reports = []
        tracemalloc.start()
        try:
            build(script, progress=lambda *report, reports=reports: reports.append(report))
            peaks.append(tracemalloc.get_traced_memory()[1])
        finally:
            tracemalloc.stop()

    size = script.stat().st_size
    assert min(peaks) < size / 8
    assert reports == sorted(reports)
    assert (reports[0], reports[-1]) == ((0, size), (size, size))
