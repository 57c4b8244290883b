import os
import shutil
import sqlite3
import subprocess
import sys
import tempfile
import threading
from contextlib import closing, contextmanager
from pathlib import Path

import pytest

from tenure.errors import BusyError, LimitError
from tenure.importing import build_ledger, database

pytestmark = pytest.mark.spec("CLI-1")

ROWS = [(number, f"Zoë {number} 東京 " * 20) for number in range(200)]
NOBODY = 65534


def make(path, settings=""):
    with closing(sqlite3.connect(path)) as db:
        db.executescript(f"pragma synchronous = off; {settings};")
        db.execute("create table t (id integer primary key, name text unique)")
        db.executemany("insert into t values (?, ?)", ROWS)
        db.commit()
    return path


def rows(db):
    return db.execute("select * from t order by id").fetchall()


def contents(folder):
    """The -shm is left out: it is a cache that every reader writes."""
    return {p.name: p.read_bytes() for p in folder.iterdir() if not p.name.endswith("-shm")}


@pytest.fixture
def source(tmp_path):
    (tmp_path / "home").mkdir()
    return tmp_path / "home" / "shop.db"


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("page_size", size) for size in (512, 1024, 8192, 65536)],
        *[("encoding", name) for name in ("UTF-16le", "UTF-16be")],
        *[("auto_vacuum", mode) for mode in (1, 2)],
        ("user_version", 17),
        ("application_id", 0x0F055112),
    ],
)
def test_the_files_settings_are_kept(source, build, name, value):
    ledger = build(make(source, f"pragma {name} = '{value}'"))

    assert rows(ledger) == ROWS
    assert ledger.execute(f"pragma {name}").fetchone() == (value,)


@pytest.mark.parametrize("mode", ["delete", "truncate", "persist", "off", "wal"])
def test_any_journal_mode_imports_and_the_folder_stays_as_it_was(source, build, mode):
    make(source, f"pragma journal_mode = {mode}")
    before = contents(source.parent), sorted(source.parent.iterdir())

    assert rows(build(source)) == ROWS
    assert (contents(source.parent), sorted(source.parent.iterdir())) == before


@pytest.mark.parametrize("name", ["a b?mode=rwc#x%41.db", "file:ü.db", ":memory:", "\udcff.sql"])
def test_odd_characters_in_the_path_mean_nothing(source, build, name):
    assert rows(build(make(source).rename(source.with_name(name)))) == ROWS


def test_commits_in_the_wal_count_and_an_open_transaction_does_not(source, build, connect):
    live = connect(make(source, "pragma journal_mode = wal"))
    live.execute("insert into t values (200, 'committed')")
    live.executescript("begin; insert into t values (201, 'not yet')")
    link = source.parent.parent / "link.db"
    link.symlink_to(source)

    assert rows(build(link)) == [*ROWS, (200, "committed")]


def crashed(source, connect, journal_mode):
    """The files as a crash would leave them: one more commit, and half of another."""
    live = connect(make(source.parent.parent / "live.db", f"pragma journal_mode = {journal_mode}"))
    live.execute("insert into t values (200, 'committed')")
    live.executescript("pragma cache_size = 1; begin; update t set name = 'half' || name")
    for path in source.parent.parent.glob("live.db*"):
        shutil.copy(path, source.with_name(path.name.replace("live", "shop")))


@pytest.mark.parametrize("journal_mode", ["delete", "wal"])
def test_a_crash_is_recovered_from_on_a_copy(source, build, connect, journal_mode):
    crashed(source, connect, journal_mode)
    before = contents(source.parent)
    assert b"half" in b"".join(before.values())

    assert rows(build(source)) == [*ROWS, (200, "committed")]
    assert contents(source.parent) == before


def test_a_file_that_changes_while_it_is_copied_with_no_lock_is_copied_again(
    source, build, connect, monkeypatch
):
    crashed(source, connect, "delete")
    copy_bytes = database.copy_bytes

    def copy_and_let_the_owner_recover(*arguments):
        copy_bytes(*arguments)
        rows(connect(source))

    monkeypatch.setattr(database, "copy_bytes", copy_and_let_the_owner_recover)

    assert rows(build(source)) == [*ROWS, (200, "committed")]


@contextmanager
def unprivileged():
    """Root may write anywhere."""
    user = os.geteuid()
    os.seteuid(user or NOBODY)
    try:
        yield
    finally:
        os.seteuid(user)


@pytest.mark.parametrize("journal_mode", ["delete", "wal"])
def test_a_read_only_folder(connect, journal_mode):
    with unprivileged(), tempfile.TemporaryDirectory(dir="/tmp") as top:
        source, target = Path(top, "home", "shop.db"), Path(top, "ledger.db")
        source.parent.mkdir()
        make(source, f"pragma journal_mode = {journal_mode}").chmod(0o400)
        source.parent.chmod(0o500)

        build_ledger(source, target, max_bytes=1 << 30, progress=lambda *_: None)

        assert rows(connect(target)) == ROWS


@pytest.mark.realtime
def test_the_callers_own_lock_on_the_file_survives(source, build, connect):
    connect(make(source)).execute("begin immediate")
    build(source)

    write = "import sqlite3, sys; sqlite3.connect(sys.argv[1], timeout=0).execute('delete from t')"
    other = subprocess.run([sys.executable, "-c", write, source], capture_output=True, text=True)
    assert "database is locked" in other.stderr


WRITER = """
import sqlite3, sys
db = sqlite3.connect(sys.argv[1], timeout=60, isolation_level=None)
db.execute("pragma synchronous = off")
while True:
    db.executescript("begin immediate; update first set n = n + 1; update last set n = n + 1; end")
    if db.total_changes == 2:
        print(flush=True)
"""


@pytest.mark.realtime
@pytest.mark.parametrize("journal_mode", ["delete", "wal"])
def test_a_constant_writer_neither_tears_nor_stalls_the_copy(source, build, connect, journal_mode):
    connect(source).executescript(f"""
        pragma journal_mode = {journal_mode};
        create table first as select 0 n;
        create table filler as select zeroblob(8000000);
        create table last as select 0 n;""")
    with subprocess.Popen([sys.executable, "-c", WRITER, source], stdout=subprocess.PIPE) as writer:
        try:
            writer.stdout.readline()
            copies = [build(source) for _ in range(3)]
            assert writer.poll() is None
        finally:
            writer.kill()

    for ledger in copies:
        first, last = ledger.execute("select first.n, last.n from first, last").fetchone()
        assert first == last > 0


@pytest.mark.realtime
def test_a_lock_is_waited_for_but_not_for_ever(source, build, monkeypatch):
    with closing(sqlite3.connect(make(source), check_same_thread=False)) as holder:
        holder.execute("begin exclusive")
        with monkeypatch.context() as patch:
            patch.setattr(database, "LOCK_TIMEOUT_S", 0.05)
            with pytest.raises(BusyError, match=r"locked for 0\.05 s"):
                build(source)

        threading.Timer(0.05, holder.rollback).start()
        assert rows(build(source)) == ROWS


def make_with_own_code(path):
    with closing(sqlite3.connect(make(path))) as db:
        db.create_collation("backwards", lambda a, b: (a < b) - (a > b))
        db.create_function("mirror", 1, lambda text: text[::-1], deterministic=True)
        db.executescript("""
            create table own (
                name text collate backwards primary key check (mirror(name) != ''),
                mirrored text not null as (mirror(name))
            ) without rowid;
            create index by_mirror on own (mirror(name));
            insert into own select name from t;
            create virtual table words using fts5 (body);
            pragma writable_schema = on;
            update sqlite_master set sql = replace(sql, '(body', '(body, tokenize = own');
            insert into sqlite_master values
                ('table', 'v', 'v', 0, 'CREATE VIRTUAL TABLE v USING own_module (a)');""")
    return path


def test_a_schema_that_needs_the_applications_own_code(source, build):
    ledger = build(make_with_own_code(source))
    ledger.create_collation("backwards", lambda a, b: (a < b) - (a > b))

    names = [name for (name,) in ledger.execute("select name from own order by name")]
    assert names == sorted((name for _, name in ROWS), reverse=True)


@pytest.mark.spec("CLI-2")
@pytest.mark.parametrize("tree", ["t", "sqlite_autoindex_t_1", "own", "by_mirror"])
def test_a_wiped_page_is_noticed_with_or_without_that_code(source, refusal, connect, tree):
    find = "select rootpage from sqlite_master where name = ?"
    (page,) = connect(make_with_own_code(source)).execute(find, (tree,)).fetchone()
    with source.open("r+b") as file:
        file.seek((page - 1) * 4096)
        file.write(bytes(4096))

    assert refusal(source).startswith("it is damaged")


@pytest.mark.spec("CLI-2")
@pytest.mark.parametrize("maker", [make, make_with_own_code])
def test_an_index_that_disagrees_with_its_table_is_noticed(source, refusal, maker):
    source.write_bytes(maker(source).read_bytes().replace(b" 123 ", b" 321 ", 1))

    assert refusal(source).startswith("it is damaged")


@pytest.mark.spec("CLI-2")
@pytest.mark.parametrize("damaged", [b"CREATE TABLX", b"CREATE TABL\xff"])
def test_a_damaged_schema(source, refusal, damaged):
    source.write_bytes(make(source).read_bytes().replace(b"CREATE TABLE", damaged))

    assert refusal(source).startswith("it is damaged")


@pytest.mark.spec("CLI-2")
@pytest.mark.parametrize("journal_mode", ["delete", "wal"])
@pytest.mark.parametrize("length", [15, 50, 100, 4096, 10_000, -4096, -1])
def test_a_truncated_file(source, refusal, connect, journal_mode, length):
    with closing(sqlite3.connect(make(source, f"pragma journal_mode = {journal_mode}"))) as db:
        # The last page ends a blob, so that the loss of its tail breaks no structure.
        db.execute("create table last as select randomblob(20000)")
    source.write_bytes(source.read_bytes()[:length])

    assert "truncated" in refusal(source)


def test_the_limit_on_size_is_exact(source, build):
    size = make(source).stat().st_size

    assert rows(build(source, max_bytes=size)) == ROWS
    with pytest.raises(LimitError, match="max_ledger_bytes"):
        build(source, max_bytes=size - 1, progress=lambda *_: pytest.fail("the copy began"))


def test_progress_rises_from_nothing_to_the_whole(source, build, connect):
    connect(source).execute("create table t as select zeroblob(3000000)")
    size = source.stat().st_size
    reports = []

    build(source, progress=lambda *report: reports.append(report))

    assert reports == [(0, size), (1 << 20, size), (2 << 20, size), (size, size)]
