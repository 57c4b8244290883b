import bz2
import gzip
import lzma
import random
import resource
import signal
import traceback
from pathlib import Path

import pytest

from tenure.errors import InvalidSourceError, LimitError
from tenure.importing import sandbox, scanner

pytestmark = pytest.mark.spec("CLI-2")

TABLE = "create table t (id integer primary key, name text unique check (name != ''));\n"
DUMP = """PRAGMA foreign_keys=OFF;
BEGIN TRANSACTION;
CREATE TABLE t (name, photo);
INSERT INTO t VALUES('Zoë',X'00ff');
/* a comment */
CREATE TRIGGER g AFTER INSERT ON t BEGIN SELECT 1; END;
COMMIT"""
ENDLESS = "with recursive n(i) as (select 1 union all select i + 1 from n)"


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "it is empty"),
        (b"\xef\xbb\xbf -- nothing\n;", "it holds no SQL statement"),
        (gzip.compress(b"x", mtime=0), "it is compressed with gzip"),
        (bz2.compress(b"x"), "it is compressed with bzip2"),
        (lzma.compress(b"x"), "it is compressed with xz"),
        (b"PK\3\4\x14\0", "it is a zip archive"),
        (b"PGDMP\1\x0e", "it is a PostgreSQL archive"),
        (random.Random(1).randbytes(4096), "it is binary or encrypted"),
        (b"\0\xd8" + random.Random(1).randbytes(4096), "it is binary or encrypted"),
        (b"\0\0" + random.Random(1).randbytes(4096), "it is binary or encrypted"),
        (TABLE.encode() + bytes(100), "line 2: a NUL byte"),
        (f"{TABLE}\nselect 'Zoë';".encode("cp1252"), "line 3: unknown encoding"),
        (b"-- padding\n" * 20_000 + b"\xe9;", "line 20001: unknown encoding"),
        (f"{TABLE}\ud800x".encode("utf-16", "surrogatepass"), "line 2: unknown encoding"),
        (
            ("\ufeff" + "-- padding\n" * 4000 + "\ud800x").encode("utf-16be", "surrogatepass"),
            "line 4001: unknown encoding, as this is not UTF-16;",
        ),
        (TABLE.encode("utf-16")[:-1], "line 1: the file ends inside a character"),
        (f"{TABLE}-- old Mac\rdrop table t;\r", "line 2: a comment ends in a lone CR"),
        (f"{TABLE}\n.mode csv\n.import t.csv t\n", "line 3: a dot-command"),
        (f"{TABLE}.import 'it''s\n", "line 2: a dot-command"),
        ("create table t (\nid\xa0integer);", "line 2: U+00A0 outside quotes"),
        (f"{TABLE}insert into t values (1, \u2018a\u2019);", "line 2: U+2018 outside quotes"),
        (f"{TABLE}\x1b[1mselect 1;", "line 2: U+001B outside quotes"),
        ("id,name\n1,a\n", "line 1: a syntax error"),
        (f"{TABLE}insert into t values\n(1, 'a'),\n(2 'b'),\n(3, 'c');", "line 4: a syntax error"),
        (f"{TABLE}insert into t values (1, 'it\\'s'), (2, 'it\\'s');", "perhaps from \\'"),
        (f"{TABLE}-- why\r\n\r\ninsert into u values (1);", "line 4: no such table: u"),
        (TABLE + TABLE, "line 2: table t already exists"),
        (f"{TABLE}insert into t values (1, 'a'), (2, 'a');", "UNIQUE constraint failed: t.name"),
        (f"{TABLE}create index i on t (name collate own);", "line 2: SQLite has no collation own"),
        (f"{TABLE}select own(1);", "line 2: SQLite has no function own"),
        (f"{TABLE}/* cut", "line 2: the file is truncated"),
        (f"{TABLE}insert into t values\n(1, 'cut\n", "line 2: the file ends inside the statement"),
        (DUMP.replace("COMMIT", "ROLLBACK; -- due to errors\n"), "line 7: the file ends in ROLL"),
        (DUMP.removesuffix("COMMIT"), "the transaction begun in line 2 has no COMMIT"),
        (f"{TABLE}pragma writable_schema = on; update sqlite_master set sql = '?';", "damaged"),
    ],
    ids=lambda value: value[-40:] if isinstance(value, str) else "bytes",
)
def test_the_cause_and_the_line_are_named(refusal, data, cause):
    assert cause in refusal(data)


def test_a_dump_cut_anywhere_is_called_truncated(refusal):
    data = DUMP.encode()

    for length in range(1, len(data)):
        assert "truncated" in refusal(data[:length]), data[:length]


@pytest.mark.parametrize(
    ("dialect", "line", "script"),
    [
        ("MySQL", 2, "-- MySQL dump\n/*!40101 SET NAMES utf8 */;\n"),
        ("MySQL", 3, "CREATE TABLE `t` (\n`id` int\n) ENGINE=InnoDB;"),
        ("MySQL", 1, "CREATE TABLE t (id INT AUTO_INCREMENT PRIMARY KEY);"),
        ("MySQL", 2, f"{TABLE}LOCK TABLES `t` WRITE;"),
        ("MySQL", 1, "DROP DATABASE IF EXISTS `shop`;"),
        ("MySQL", 1, "# a comment\nselect 1;"),
        ("PostgreSQL", 3, "--\n\nSET statement_timeout = 0;"),
        ("PostgreSQL", 1, "\\connect shop\nselect 1;"),
        ("PostgreSQL", 1, "CREATE TABLE public.t (id integer);"),
        ("PostgreSQL", 1, 'CREATE TABLE t ("id" bigserial PRIMARY KEY);'),
        ("PostgreSQL", 2, f"{TABLE}COPY t (id, name) FROM stdin;\n1\ta\n\\.\n"),
        ("PostgreSQL", 2, f"{TABLE}insert into t values (1, 'a'::text);"),
        ("SQL Server", 1, "USE [shop]\r\nGO\r\n"),
        ("SQL Server", 2, "CREATE TABLE t (id int);\r\nGO\r\n"),
        ("SQL Server", 1, "CREATE TABLE t ([id] [int] IDENTITY(1,1) NOT NULL);"),
        ("SQL Server", 2, f"{TABLE}INSERT INTO t VALUES (1, N'a');"),
        ("a database server", 1, "CREATE DATABASE shop;"),
    ],
)
def test_another_dialect_is_named(refusal, dialect, line, script):
    assert refusal(script).startswith(f"line {line}: this looks like SQL for {dialect};")


@pytest.mark.spec("ROUTE-12")
@pytest.mark.parametrize(
    "sql",
    [
        "insert into t values (1 '{}');",
        "insert into t values (1, '{}",
        "insert into t values (1, x'{}');",
        "insert into t values (1, {});",
        "insert into t values (1, 'it's {}');",
        "insert into t values ('{}', 1);",
        "select json_extract('[]', '{}');",
        "create table u (a check (a != '{0}')); insert into u values ('{0}');",
        "create trigger g after insert on t begin select raise(abort, 'no such table: {}'); end;"
        " insert into t values (1, 'a');",
        "create virtual table f using fts5 (a); select * from f where f match '{}: a';",
    ],
)
def test_no_error_quotes_a_row(build, sql):
    row = "hunter2"
    with pytest.raises(InvalidSourceError, match="line 2") as caught:
        build(TABLE + sql.format(row))

    assert row not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize(
    "sql",
    [
        "attach '{}/other.db' as other",
        "attach '{}' || '/other.db' as other",
        "attach 'file:{}/other.db?mode=rwc' as other",
        "attach '' as nameless",
        "vacuum; attach '' as nameless",
        "vacuum into '{}/other.db'",
        "pragma temp_store_directory = '{}'",
        "pragma main.\"TEMP_STORE_DIRECTORY\"('{}')",
        "select LOAD_EXTENSION('{}/other')",
    ],
)
def test_a_script_reaches_no_other_file(tmp_path, refusal, sql):
    elsewhere = tmp_path / "elsewhere"
    elsewhere.mkdir()

    message = refusal(f"{TABLE}{sql.format(elsewhere)};")

    assert message.startswith("line 2: a script may not reach other files")
    assert list(elsewhere.iterdir()) == []


def test_a_script_changes_no_setting_of_the_process(build):
    ledger = build(f"{TABLE}pragma soft_heap_limit = 1000000000;")

    assert ledger.execute("pragma soft_heap_limit").fetchone() == (0,)


def test_what_is_no_file(tmp_path, refusal):
    assert refusal(tmp_path / "missing") == "No such file or directory"
    assert refusal(tmp_path) == refusal(Path("/dev/null")) == "it is neither a file nor a pipe"


@pytest.mark.parametrize(
    "start",
    [
        "create table t (a);",
        "create temp table t (a);",
        "pragma max_page_count = 1000000; create table t (a);",
        "create table t (a); pragma page_size = 65536; vacuum;",
    ],
)
def test_a_script_is_stopped_at_the_limit_on_size(build, start):
    with pytest.raises(LimitError, match="at line 2 the ledger would be over 1,000,000 bytes"):
        build(f"{start}\ninsert into t values (zeroblob(2000000));", max_bytes=1_000_000)


def test_a_statement_has_a_limit_on_length(build, monkeypatch):
    monkeypatch.setattr(scanner, "MAX_STATEMENT_CHARS", 100_000)

    with pytest.raises(LimitError, match="over 100,000 characters"):
        build(f"{TABLE}insert into t values (1, '{'x' * 300_000}');")


@pytest.mark.realtime
def test_a_statement_has_a_limit_on_time(build, monkeypatch):
    monkeypatch.setattr(sandbox, "STATEMENT_TIMEOUT_S", 0.05)

    with pytest.raises(LimitError, match=r"line 2 ran for over 0\.05 s"):
        build(f"{TABLE}{ENDLESS} select count(*) from n;")


@pytest.mark.realtime
@pytest.mark.parametrize(
    "script",
    [f"{ENDLESS} select count(*) from n;", f"{TABLE}{'select abs(id) from t;' * 100_000}"],
    ids=["one long statement", "many short ones"],
)
@pytest.mark.parametrize("raised", [KeyboardInterrupt, SystemExit])
@pytest.mark.spec("LEDGER-12")
def test_a_signal_is_not_taken_for_a_fault_of_the_script(build, script, raised):
    def handler(*_):
        raise raised

    def press_soon(done, _total):
        if not done:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0.01)

    previous = signal.signal(signal.SIGVTALRM, handler)
    try:
        for _ in range(10):
            with pytest.raises(raised):
                build(script, progress=press_soon)
    finally:
        signal.signal(signal.SIGVTALRM, previous)


@pytest.mark.spec("LEDGER-9")
@pytest.mark.parametrize("as_database", [False, True])
def test_no_room_on_the_disk(tmp_path, build, connect, as_database):
    script = "create table t as select zeroblob(40000000);"
    connect(tmp_path / "big.db").executescript(f"pragma synchronous = off; {script}")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    resource.setrlimit(resource.RLIMIT_FSIZE, (30_000_000, limits[1]))
    try:
        with pytest.raises(LimitError, match="is full"):
            build(tmp_path / "big.db" if as_database else script)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
