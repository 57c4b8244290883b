"""The file under both embedded stores: its settings, its locks and its failures."""

import fcntl
import os
import re
import sqlite3
from contextlib import closing

import pytest

from tenure.errors import StoreMismatchError, StoreUnavailableError, UsageError
from tenure.stores.sqlite import LOCK_TIMEOUT_S, SqliteFile
from tests.stores.waits import LIMIT_S, WatchedRuntime, in_thread

SCHEMA = "CREATE TABLE item (value)", "INSERT INTO item VALUES ('first')"
ITEMS = "SELECT value FROM item"


class Clock(WatchedRuntime):
    """Each pause takes a quarter of the lock's timeout, and no wait is patient."""

    def __init__(self):
        super().__init__()
        self.patient = False
        self.pauses = []
        self.after_pause = lambda: None

    def monotonic(self):
        return 100 + len(self.pauses) * LOCK_TIMEOUT_S / 4

    def sleep(self, seconds):
        self.pauses.append(seconds)
        self.after_pause()


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a" / "b" / "store.db"


@pytest.fixture
def reopen(path, clock):
    return lambda: SqliteFile(path, "item", SCHEMA, clock)


@pytest.fixture
def file(reopen):
    with closing(reopen()) as file:
        yield file


@pytest.fixture
def outsider(file, path):
    """The lock file, as another process would have it open."""
    with open(f"{path}.lock") as lock:
        yield lock


def add(value):
    return lambda db: db.execute("INSERT INTO item VALUES (?)", (value,)).rowcount


def is_free(lock):
    try:
        fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    fcntl.flock(lock, fcntl.LOCK_UN)
    return True


def descriptors_under(folder):
    """How many of this process's descriptors are files in `folder`."""
    inodes = {(s.st_dev, s.st_ino) for s in (path.stat() for path in folder.iterdir())}
    found = 0
    for number in os.listdir("/dev/fd"):
        try:
            status = os.fstat(int(number))
        except OSError:
            continue
        found += (status.st_dev, status.st_ino) in inodes
    return found


@pytest.mark.spec("LEASE-9")
def test_the_schema_and_the_id_are_made_once(file, reopen):
    assert file.write(add("second")) == 1

    with closing(reopen()) as again:
        assert again.read(ITEMS, ()) == [("first",), ("second",)]
        assert again.identity == file.identity
    assert re.fullmatch("[0-9a-f]{32}", file.identity)
    assert file.read("SELECT value FROM tenure_meta WHERE name = ?", ["id"]) == [(file.identity,)]


def test_another_table_can_share_the_file(file, path, clock):
    with closing(SqliteFile(path, "other", ["CREATE TABLE other (x)"], clock)) as other:
        assert (other.identity, other.read("SELECT * FROM other", ())) == (file.identity, [])


def test_the_folder_and_the_lock_are_private(file, path):
    assert path.parent.stat().st_mode & 0o777 == 0o700
    assert os.stat(f"{path}.lock").st_mode & 0o777 == 0o600


def test_writes_are_durable_and_wipe_what_they_delete(file):
    def settings(db):
        names = "journal_mode", "synchronous", "fullfsync", "secure_delete", "busy_timeout"
        return db.isolation_level, *(db.execute(f"PRAGMA {name}").fetchone()[0] for name in names)

    assert file.write(settings) == (None, "wal", 2, 1, 1, 1000 * LOCK_TIMEOUT_S)


def test_a_write_is_all_or_nothing_and_a_read_sees_only_commits(file, outsider):
    def fail_halfway(db):
        add("half")(db)
        assert in_thread(file.read, ITEMS, ()).result(LIMIT_S) == [("first",)]
        assert not is_free(outsider)
        raise KeyError

    with pytest.raises(KeyError):
        file.write(fail_halfway)

    assert is_free(outsider)
    assert in_thread(file.write, add("whole")).result(LIMIT_S) == 1
    assert file.read(ITEMS, ()) == [("first",), ("whole",)]


def test_a_write_waits_for_another_process_to_unlock(file, outsider, clock):
    fcntl.flock(outsider, fcntl.LOCK_SH)
    clock.after_pause = lambda: len(clock.pauses) == 3 and fcntl.flock(outsider, fcntl.LOCK_UN)

    assert file.write(add("late")) == 1
    assert clock.pauses == [0.0005] * 3


def test_a_process_frozen_in_the_lock_fails_writes_in_time_but_not_reads(
    file, outsider, clock, path
):
    fcntl.flock(outsider, fcntl.LOCK_EX)

    with pytest.raises(StoreUnavailableError) as caught:
        file.write(add("never"))

    assert str(caught.value) == (
        f"{path} has been locked for 10 s; resume or end the process that is frozen in it"
    )
    assert len(clock.pauses) == 4
    assert file.read(ITEMS, ()) == [("first",)]


def test_a_write_under_way_keeps_other_writes_and_closing_out(file, clock, outsider):
    def work(db):
        for intruder, timeout in [(lambda: file.write(add("x")), 10), (file.close, 20)]:
            with pytest.raises(StoreUnavailableError, match="has been locked"):
                intruder()
            assert clock.next_timeout() == timeout
        assert not is_free(outsider)
        return add("own")(db)

    file.write(work)

    assert file.read(ITEMS, ()) == [("first",), ("own",)]


def test_sqlites_errors_name_the_store_and_the_cause(file, path):
    for call in (lambda: file.read("SELECT x", ()), lambda: file.write(lambda db: db.execute("x"))):
        with pytest.raises(StoreUnavailableError) as caught:
            call()
        assert isinstance(caught.value.__cause__, sqlite3.Error)
        assert str(caught.value) == f"the store at {path} cannot be used: {caught.value.__cause__}"


def test_closing_frees_every_descriptor_and_later_calls_are_refused(file, path):
    assert descriptors_under(path.parent) > 0

    file.close()

    assert descriptors_under(path.parent) == 0
    for call in (lambda: file.read(ITEMS, ()), lambda: file.write(add("x"))):
        with pytest.raises(StoreUnavailableError, match="closed"):
            call()


@pytest.mark.spec("COPY-20")
def test_a_newer_format_is_refused_and_nothing_stays_open(file, path, reopen):
    file.write(lambda db: db.execute("UPDATE tenure_meta SET value = '2' WHERE name = 'format'"))
    file.close()

    with pytest.raises(StoreMismatchError, match="format '2'"):
        reopen()
    assert descriptors_under(path.parent) == 0


@pytest.mark.parametrize(
    ("obstacle", "cause"),
    [("file", "file is not a database"), ("folder", "unable to open"), ("parent", "File exists")],
)
def test_something_else_in_its_place_is_a_named_error(path, reopen, obstacle, cause):
    path.parent.parent.mkdir()
    if obstacle == "parent":
        path.parent.touch()
    else:
        path.parent.mkdir()
        path.mkdir() if obstacle == "folder" else path.write_text("not a database" * 100)

    with pytest.raises(StoreUnavailableError, match=f"store.db cannot be used: .*{cause}"):
        reopen()


@pytest.mark.spec("ROUTE-11")
def test_another_process_is_refused(file, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(os, "getpid", lambda: 0)
        for call in (lambda: file.read(ITEMS, ()), lambda: file.write(add("x")), file.close):
            with pytest.raises(UsageError, match="fork"):
                call()

    assert file.read(ITEMS, ()) == [("first",)]


@pytest.mark.spec("FILE-3")
def test_a_lock_file_that_a_cleaner_removed_is_made_again_and_heeded(file, path, reopen):
    os.unlink(f"{path}.lock")
    reopen().close()
    before = len(os.listdir("/dev/fd"))

    with open(f"{path}.lock") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        with pytest.raises(StoreUnavailableError, match="has been locked"):
            file.write(lambda db: None)

    assert len(os.listdir("/dev/fd")) == before


def test_the_lock_file_is_private_and_the_store_is_as_sqlite_would_make_it(file, path, tmp_path):
    with closing(sqlite3.connect(tmp_path / "plain.db")):
        assert path.stat().st_mode == (tmp_path / "plain.db").stat().st_mode
    assert os.stat(f"{path}.lock").st_mode & 0o777 == 0o600
