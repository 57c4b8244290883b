"""The embedded stores give space back, and can do so on a full disk."""

import errno
import os
import shutil
import sqlite3
import subprocess
import sys
import tarfile
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest

from tenure.errors import StoreUnavailableError
from tenure.stores import reserve, sqlite
from tenure.stores.reserve import MAX_RESERVE_BYTES, STEP_BYTES, Reserve
from tenure.stores.sqlite import MAX_UNRESERVED_BYTES, SqliteCopyStore, SqliteLeaseStore
from tenure.testing import ManualRuntime

TESTS = Path(__file__).parent.parent
LARGE = bytes(100_000)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "copies.db"


@pytest.fixture
def clock():
    return ManualRuntime()


@pytest.fixture
def store(path, clock):
    with closing(SqliteCopyStore(path, clock)) as store:
        yield store


@pytest.fixture
def disk(monkeypatch):
    """What the stores are told of the free space."""
    usage = SimpleNamespace(free=MAX_RESERVE_BYTES)
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: folder.is_dir() and usage)
    return usage


def size(path, suffix=""):
    return os.path.getsize(f"{path}{suffix}")


def fill(store, names):
    store.put_all([(name, LARGE) for name in names])


def ask(path, sql):
    with closing(sqlite3.connect(path)) as db:
        return db.execute(sql).fetchone()[0]


def no_space(*_):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.mark.spec("FILE-6", "STORE-27")
def test_the_file_and_its_reserve_shrink_at_once_and_the_wal_keeps_its_length(store, path, disk):
    fill(store, "abcd")
    store.delete("missing")
    assert (size(path) // len(LARGE), size(path, ".reserve")) == (4, 5 * STEP_BYTES)

    store.delete_many(["a", "missing", "b", "c"])

    assert (size(path) // len(LARGE), size(path, ".reserve")) == (1, 2 * STEP_BYTES)
    assert size(path, "-wal") > 4 * len(LARGE)
    assert (store.list(""), store.get("d")) == (["d"], LARGE)


@pytest.mark.spec("FILE-6")
def test_a_large_delete_takes_several_transactions_and_gives_way(store, clock, monkeypatch):
    monkeypatch.setattr(sqlite, "MAX_DELETE_BYTES", 2)
    store.put_all([("a", b"x"), ("b", b"x"), ("c", b"large"), ("d", b"x"), ("e", b"")])
    left = []
    monkeypatch.setattr(clock, "sleep", lambda s: left.append(("".join(store.list("")), s)))

    store.delete_many([*"abcde"])

    assert (left, store.list("")) == ([("cde", 0.001), ("de", 0.001)], [])


@pytest.mark.spec("FILE-6")
def test_a_released_file_is_rebuilt_once_that_is_quick_and_fits(path, clock, disk, monkeypatch):
    with tarfile.open(TESTS / "released/0.1.0/folder.tar.gz") as archive:
        [member] = [each for each in archive if each.name.endswith("copies.db")]
        path.write_bytes(archive.extractfile(member).read())
    with closing(SqliteCopyStore(path, clock)) as store:
        released = {name: store.get(name) for name in store.list("")}
        fill(store, "abc")
        monkeypatch.setattr(sqlite, "MAX_REBUILD_BYTES", 0)
        store.delete_many([*"abc"])
        before = size(path)
        used = before - 4096 * ask(path, "PRAGMA freelist_count")

        for limit, disk.free in (used - 1, 2 * used), (used, 2 * used - 1), (used, 2 * used):
            assert size(path) == before
            monkeypatch.setattr(sqlite, "MAX_REBUILD_BYTES", limit)
            store.delete("a")

        assert (size(path) < before - 2 * len(LARGE), size(path, "-wal")) == (True, 0)
        assert {name: store.get(name) for name in store.list("")} == released
        monkeypatch.setattr(sqlite, "MAX_REBUILD_BYTES", disk.free)
        disk.free *= 2
        rebuilds = ask(path, "PRAGMA schema_version")
        store.delete_many([*released])
        assert (size(path), ask(path, "PRAGMA schema_version")) == (6 * 4096, rebuilds)


@pytest.mark.spec("FILE-6")
def test_a_new_file_needs_no_rebuild_and_opening_it_again_writes_nothing(store, path, clock):
    assert ask(path, "PRAGMA auto_vacuum") == 1
    before = size(path, "-wal")

    SqliteCopyStore(path, clock).close()

    assert size(path, "-wal") == before


@pytest.mark.parametrize("statement", ["_CHECKPOINT", "_COUNT_PAGES"])
def test_a_failure_to_tidy_up_fails_no_delete(store, monkeypatch, statement):
    monkeypatch.setattr(sqlite, statement, "SELECT no_such_column")
    store.put_if_absent("a", b"x")

    store.delete("a")

    assert store.get("a") is None


@pytest.mark.spec("FILE-7")
def test_a_reserve_is_private_takes_real_space_and_has_a_limit(path, monkeypatch):
    monkeypatch.setattr(reserve, "MAX_RESERVE_BYTES", 4 * STEP_BYTES)
    file, written = Path(f"{path}.reserve"), []
    monkeypatch.setattr(reserve, "bytes", lambda n: written.append(n) or bytes(n), raising=False)

    for store_bytes, steps in (0, 2), (STEP_BYTES - 1, 2), (STEP_BYTES, 3), (1 << 40, 4), (0, 2):
        Reserve(path).fit(store_bytes)
        assert size(file) == steps * STEP_BYTES

    assert written == [STEP_BYTES] * 4
    assert file.stat().st_mode & 0o777 == 0o600


@pytest.mark.spec("FILE-7")
def test_a_reserve_is_fitted_to_the_file_and_to_what_is_being_put(store, path, monkeypatch):
    asked = []
    monkeypatch.setattr(Reserve, "fit", lambda _, store_bytes: asked.append(store_bytes))

    store.delete("a")
    store.put_if_absent("a", LARGE)

    assert asked == [size(path), size(path) + len("a") + len(LARGE)]


@pytest.mark.spec("FILE-5")
def test_a_link_in_place_of_the_reserve_is_not_followed(path, tmp_path):
    (other := tmp_path / "other").write_text("kept")
    Path(f"{path}.reserve").symlink_to(other)

    with pytest.raises(OSError, match="symbolic link"):
        Reserve(path).fit(0)
    assert other.read_text() == "kept"


@pytest.mark.spec("FILE-7")
def test_puts_stop_while_the_reserve_cannot_be_made_whole(store, path, monkeypatch):
    store.put_if_absent("a", LARGE)
    assert size(path, ".reserve") == 2 * STEP_BYTES
    store.put_if_absent("b", LARGE)
    assert size(path, ".reserve") == 3 * STEP_BYTES
    monkeypatch.setattr(Reserve, "fit", no_space)

    assert store.put_if_absent("c", bytes(MAX_UNRESERVED_BYTES - 1))
    for name in "de":
        with pytest.raises(StoreUnavailableError, match="No space left"):
            store.put_if_absent(name, b"")
    store.delete("a")
    assert store.list("") == ["b", "c"]


@pytest.mark.spec("FILE-7")
def test_the_reserve_is_lent_only_in_need_and_comes_back_even_after_an_error(path, clock, disk):
    file, seen = Path(f"{path}.reserve"), []

    def refuse(*_):
        seen.append((file.exists(), size(path) > 4096))  # it has grown only if it was checkpointed
        raise KeyError

    with closing(SqliteLeaseStore(path, clock)) as leases:
        for disk.free in MAX_RESERVE_BYTES, MAX_RESERVE_BYTES - 1:
            with pytest.raises(KeyError):
                leases.transact([], refuse)

    assert (seen, size(file)) == ([(True, False), (False, True)], 2 * STEP_BYTES)


@pytest.mark.spec("FILE-7")
def test_on_a_full_disk_a_delete_empties_the_wal_too(path, clock, disk):
    disk.free = 0
    with closing(SqliteCopyStore(path, clock)) as store:
        fill(store, "ab")

        store.delete("a")

        assert (size(path) // len(LARGE), size(path, "-wal")) == (1, 0)


@pytest.mark.spec("FILE-7")
@pytest.mark.slow
@pytest.mark.parametrize("filler", ["the tenant", "another file"])
@pytest.mark.parametrize("router", ["running", "new"])
def test_forget_clears_a_disk_that_is_really_full(tmp_path, filler, router):
    mount = 'mount -t tmpfs -o size=64m tmpfs "$0" && exec "$@"'
    on_small_disk = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, tmp_path / "disk"]
    (tmp_path / "disk").mkdir()
    if not shutil.which("unshare") or subprocess.run([*on_small_disk, "true"]).returncode:
        pytest.skip("this user cannot mount a small file system")

    script = [sys.executable, TESTS / "stores/full_disk.py", tmp_path, filler, router]
    done = subprocess.run([*on_small_disk, *script], capture_output=True, text=True, timeout=60)

    assert done.returncode == 0, done.stderr


@pytest.mark.spec("FILE-6")
def test_tidying_waits_for_no_outside_reader(store, path, disk):
    fill(store, "ab")
    disk.free, writer, asked = 0, store._file._writer, []
    with closing(sqlite3.connect(path, isolation_level=None)) as backup:
        backup.executescript("begin; select * from tenure_copy")
        writer.set_trace_callback(asked.append)

        store.delete("a")

    before = [asked[n - 1].strip() for n, sql in enumerate(asked) if "wal_checkpoint" in sql]
    assert before == ["PRAGMA busy_timeout = 0;"] * 2
    assert writer.execute("PRAGMA busy_timeout").fetchall() == [(10_000,)]
