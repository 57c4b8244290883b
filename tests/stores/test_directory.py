"""What the `file:` store must do beyond conformance: survive power cuts, crashes and full disks."""

import errno
import os
import signal
import subprocess
import sys

import pytest

from tenure.errors import StoreUnavailableError, UsageError
from tenure.stores.directory import MAX_TRIES, DirectoryCopyStore

pytestmark = pytest.mark.spec("COPY-1")

NAME = "acme/alice/e1/base"
FOLDERS = ["acme/alice/e1", "acme/alice", "acme", "."]


@pytest.fixture
def root(tmp_path):
    return tmp_path / "new" / "copies"


@pytest.fixture
def store(root):
    return DirectoryCopyStore(root)


def tree(root):
    return sorted(str(path.relative_to(root)) for path in root.rglob("*"))


@pytest.fixture
def synced(root, monkeypatch):
    """What is synced, in order: a folder's path, or a file's size and whether NAME is there."""
    seen = []

    def sync(descriptor):
        status = os.fstat(descriptor)
        for path in (*root.parents, root, *root.rglob("*")):
            if path.is_dir() and os.path.samestat(path.stat(), status):
                return seen.append(os.path.relpath(path, root))
        return seen.append((status.st_size, (root / NAME).exists()))

    monkeypatch.setattr("tenure.disk.sync_descriptor", sync)
    return seen


def test_a_new_store_is_private_and_synced_into_its_parents(root, synced):
    DirectoryCopyStore(root)

    assert synced == ["../..", ".."]
    assert root.stat().st_mode & 0o777 == 0o700


def test_a_put_syncs_the_bytes_before_the_name_appears_and_then_every_folder(store, synced):
    store.put_if_absent(NAME, b"12345")

    assert synced == [(5, False), *FOLDERS]


def test_what_a_put_or_a_listing_finds_is_synced_too(store, synced):
    store.put_if_absent(NAME, b"x")
    synced.clear()

    assert not store.put_if_absent(NAME, b"x")
    assert store.list("acme/alice/") == [NAME]

    assert synced[1:] == [*FOLDERS, "acme/alice", "acme/alice/e1"]


def test_a_delete_is_synced_and_takes_empty_folders_with_it(store, root, synced):
    store.put_if_absent(NAME, b"x")
    store.put_if_absent("acme/bob", b"x")
    synced.clear()

    store.delete(NAME)
    assert synced == ["acme/alice/e1"]
    assert tree(root) == ["_drafts", "acme", "acme/bob"]

    store.delete("acme/bob")
    assert tree(root) == ["_drafts"]


@pytest.mark.spec("STORE-27")
def test_a_delete_of_many_syncs_each_folder_once(store, root, synced):
    for name in ("a/1", "a/2", "a/kept", "b/1"):
        store.put_if_absent(name, b"x")
    synced.clear()

    store.delete_many(["a/missing", "a/1", "b/1", "c/missing", "a/kept/below", "a/2"])

    assert [each for each in synced if isinstance(each, str)] == ["a", "b"]
    assert tree(root) == ["_drafts", "a", "a/kept"]


@pytest.mark.parametrize("step", ["os.fsync", "os.mkdir", "os.link"])
def test_a_full_disk_leaves_no_file_and_work_resumes(store, root, monkeypatch, step):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    store.put_if_absent("older", b"whole")
    with monkeypatch.context() as patch:
        patch.setattr(step, full)
        with pytest.raises(StoreUnavailableError, match="No space left"):
            store.put_if_absent(NAME, b"x")

    assert [path.name for path in root.rglob("*") if path.is_file()] == ["older"]
    assert store.put_if_absent(NAME, b"x")
    assert store.get("older") == b"whole"


@pytest.mark.realtime
def test_the_draft_of_a_killed_writer_is_never_listed_and_is_swept(store, root):
    crash = (
        "import os, sys; from tenure.stores import open_copy_store;"
        "os.link = lambda *_: os.kill(os.getpid(), 9);"
        "open_copy_store('file:' + sys.argv[1]).put_if_absent('a', b'x')"
    )
    assert subprocess.run([sys.executable, "-c", crash, root]).returncode == -signal.SIGKILL
    assert len(tree(root / "_drafts")) == 1
    assert store.list("") == []

    DirectoryCopyStore(root)

    assert tree(root) == ["_drafts"]


def before_each_link(monkeypatch, action):
    link, links = os.link, []

    def hooked(draft, path):
        links.append(path)
        action(len(links), path)
        link(draft, path)

    monkeypatch.setattr(os, "link", hooked)
    return links


def test_a_sweep_spares_the_draft_of_a_live_writer(store, root, monkeypatch):
    links = before_each_link(monkeypatch, lambda *_: DirectoryCopyStore(root))

    assert store.put_if_absent(NAME, b"x")
    assert len(links) == 1


def test_a_put_starts_over_if_a_delete_removes_its_empty_folder(store, monkeypatch):
    before_each_link(monkeypatch, lambda count, _: count < MAX_TRIES and store.delete(NAME))

    assert store.put_if_absent(NAME, b"x")
    assert store.get(NAME) == b"x"


def test_a_put_does_not_start_over_for_ever(store, monkeypatch):
    links = before_each_link(monkeypatch, lambda _, path: path.parent.rmdir())

    with pytest.raises(StoreUnavailableError):
        store.put_if_absent(NAME, b"x")
    assert len(links) == MAX_TRIES


def test_a_store_whose_folder_is_gone_refuses_puts(store, root):
    root.rename(root.with_name("unmounted"))

    with pytest.raises(StoreUnavailableError):
        store.put_if_absent(NAME, b"x")
    assert not root.exists()


def test_a_listing_looks_only_under_its_prefix(store, root, monkeypatch):
    for name in (NAME, "acme/alice/e2/base", "acme/bob/e1/base", "other/alice/e1/base"):
        store.put_if_absent(name, b"x")
    (root / "acme/alice/e1/.DS_Store").touch()
    scandir, scanned = os.scandir, []
    monkeypatch.setattr(os, "scandir", lambda path: scanned.append(path) or scandir(path))

    assert store.list("acme/alice/e1") == [NAME]
    assert scanned == [root / "acme/alice", root / "acme/alice/e1"]


def test_a_folder_is_not_an_object_and_an_object_is_not_a_folder(store):
    store.put_if_absent(NAME, b"x")

    for name in ("acme/alice", f"{NAME}/below"):
        assert store.get(name) is None
        with pytest.raises(StoreUnavailableError):
            store.put_if_absent(name, b"x")
    assert store.list(f"{NAME}/") == []


@pytest.mark.spec("ID-4")
@pytest.mark.parametrize(
    "name", ["", "..", "../x", "a/../../x", "{outside}", "a//b", "a/", "_drafts/x", "a\0", "a\n"]
)
def test_a_name_cannot_leave_the_folder(store, tmp_path, name):
    name = name.format(outside=tmp_path / "x")
    before = tree(tmp_path)

    for call in (store.get, store.delete, lambda name: store.put_if_absent(name, b"x")):
        with pytest.raises(UsageError):
            call(name)
    with pytest.raises(UsageError):
        store.list(f"{name}/")
    assert tree(tmp_path) == before


def test_a_file_in_the_folders_place_is_a_named_error(tmp_path):
    (tmp_path / "copies").touch()

    with pytest.raises(StoreUnavailableError, match="copies cannot be used"):
        DirectoryCopyStore(tmp_path / "copies")


@pytest.mark.spec("FILE-3")
def test_a_cleaner_may_remove_the_empty_folder_of_drafts(store, root):
    (root / "_drafts").rmdir()

    assert store.put_if_absent(NAME, b"x")
    assert store.get(NAME) == b"x"
