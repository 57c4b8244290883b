"""A store's file that can only be read. tests/processes/test_owners.py has real permissions."""

import os
import shutil
import sqlite3
from contextlib import closing
from unittest.mock import Mock

import pytest

from tenure import Runtime, StoreMismatchError, StoreUnavailableError, UsageError
from tenure.stores import sqlite
from tenure.stores.sqlite import SqliteFile, open_file
from tests.stores.waits import in_thread

pytestmark = pytest.mark.spec("FILE-4")

SCHEMA = "CREATE TABLE item (value)", "INSERT INTO item VALUES (1)"
ITEMS = "SELECT value FROM item"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "live" / "store.db"


@pytest.fixture
def live(path):
    with closing(SqliteFile(path, "item", SCHEMA, Runtime())) as file:
        yield file


@pytest.fixture
def view(monkeypatch):
    monkeypatch.setattr(sqlite, "is_writable", lambda path: not path)
    return lambda path: closing(open_file(path, "item", SCHEMA, Runtime()))


def add(file, value):
    file.write(lambda db: db.execute("INSERT INTO item VALUES (?)", (value,)))


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("taken", ["at rest", "in use"])
def test_a_backup_is_read_whole_and_left_as_it_is(live, path, view, tmp_path, taken):
    add(live, 2)
    if taken == "at rest":
        live.close()
    backup = tmp_path / "a backup?"
    shutil.copytree(path.parent, backup, ignore=shutil.ignore_patterns("*-shm"))
    before, descriptors = contents(backup), len(os.listdir("/dev/fd"))

    with view(backup / path.name) as file:
        assert file.identity == live.identity
        assert in_thread(lambda: file.read(f"{ITEMS} WHERE value > ?", [1])).result() == [(2,)]
        with pytest.raises(StoreUnavailableError, match=r"store.db.*: this user can only read it$"):
            add(file, 3)

    assert contents(backup) == before
    assert len(os.listdir("/dev/fd")) == descriptors


def test_a_view_of_a_live_store_is_never_stale(live, path, view):
    with view(path) as file:
        first = file._db
        assert file.read(ITEMS, ()) == [(1,)]
        assert file._db is first
        add(live, 2)
        assert file.read(ITEMS, ()) == [(1,), (2,)]
        live.close()
        assert file.read(ITEMS, ()) == [(1,), (2,)]


def test_a_read_during_which_the_store_changed_does_not_count(live, path, view):
    class Writing:
        def __conform__(self, _protocol):
            add(live, 2)
            return 0

    changed = r"store.db cannot be used: it is read-only here, and changed while it was read$"
    with view(path) as file, pytest.raises(StoreUnavailableError, match=changed):
        file.read("SELECT ?", [Writing()])


def test_what_is_no_store_of_this_format_is_refused(live, path, view, tmp_path):
    live.write(lambda db: db.execute("UPDATE tenure_meta SET value = '2' WHERE name = 'format'"))
    with pytest.raises(StoreMismatchError, match="format '2'"):
        view(path)

    sqlite3.connect(tmp_path / "other.db").close()
    with pytest.raises(StoreUnavailableError, match=r"other.db cannot be used: no such table"):
        view(tmp_path / "other.db")


def test_a_file_in_a_folder_that_can_be_written_is_opened_with_locks(live, path, monkeypatch):
    monkeypatch.setattr(sqlite, "is_writable", lambda each: each.is_dir())

    with closing(open_file(path, "item", SCHEMA, Runtime())) as file:
        assert isinstance(file, SqliteFile)


def test_it_asks_for_uris_which_not_every_sqlite_takes_unasked(live, path, view, monkeypatch):
    spy = Mock(wraps=sqlite.ForkSafeConnection)
    monkeypatch.setattr(sqlite, "ForkSafeConnection", spy)

    with view(path):
        assert spy.call_args.kwargs["uri"] is True


def test_a_forked_child_is_refused(live, path, view, monkeypatch):
    with view(path) as file, monkeypatch.context() as patch:
        patch.setattr(os, "getpid", lambda: -1)
        with pytest.raises(UsageError, match="fork"):
            file.read(ITEMS, ())
