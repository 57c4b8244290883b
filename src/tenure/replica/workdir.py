"""Local files: the private folder for live ledgers, and the files of an import or an export.

Ledgers lie here unencrypted, so a folder is private, and is removed once its maker dies (ROUTE-13).
Its leases are then released too (dead_owners.py).
"""

import fcntl
import os
import shutil
import sqlite3
import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

from tenure.calls import raise_if_interrupt, suppress_failure
from tenure.disk import make_folders, sync
from tenure.errors import LimitError, TenantClosedError, UsageError
from tenure.forking import ForkSafeConnection, LockDescriptor
from tenure.ids import TenantKey
from tenure.lease.rules import Holder
from tenure.lease.terms import MAX_TTL_S
from tenure.ledger.file import leave_wal_mode
from tenure.ledger.wal import TamperedError
from tenure.pages import Image, file_checksum
from tenure.replica.dead_owners import LeaseNote, folder_identity, read_notes, write_note
from tenure.runtime import Runtime

_PREFIX = "tenure-replica-"
_OPEN_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_TRIES = 5
_SIZES = "SELECT * FROM pragma_page_size, pragma_page_count"
_COMPANIONS = ("-wal", "-shm", "-journal")
_SCRATCH_PREFIX = ".tenure-export-"
_PRIVATE = 0o600


class Workdir:
    """One replica's private folder inside `parent`.

    A process keeps its folder locked for as long as it lives. So a folder that can be locked has
    lost its maker, and anybody may remove it.
    """

    def __init__(self, parent: Path, runtime: Runtime, prefix: str = _PREFIX) -> None:
        self._parent = parent
        self._prefix = prefix
        self._lock = runtime.lock()
        self._wall_ms = runtime.wall_ms
        self._is_open = True
        self._with_notes: set[LockDescriptor] = set()
        try:
            self._path, self._descriptor = self._claim()
        except OSError as error:
            raise_if_interrupt(error)
            raise UsageError(
                f"nothing can be written in {parent}, as a workdir or an export needs:"
                f" {error.strerror}"
            ) from error
        self.has_found_notes = self.remove_dead_folders()

    def _claim(self) -> tuple[Path, LockDescriptor]:
        make_folders(self._parent)
        for _ in range(_TRIES):
            path = Path(tempfile.mkdtemp(prefix=self._prefix, dir=self._parent))
            # Another replica may take it for a dead one's in the moment before it is locked.
            if (descriptor := _lock(path, fcntl.LOCK_EX)) is not None:
                return path, descriptor
        raise UsageError(f"no folder in {self._parent} can be locked; put workdir on a local disk")

    def new_folder(self, key: TenantKey | str) -> Path:
        """A folder that was never used: a stale WAL beside a restored file would show old rows.

        It is named after its tenant, or after a text if it belongs to none.
        """
        prefix = key if isinstance(key, str) else key.stem
        with self._lock:
            if not self._is_open:
                raise TenantClosedError("this router is closed; make a new one")
            # FILE-3: something has removed our folder. One that now has its name may be a
            # stranger's, so make a new one.
            if not self._descriptor.is_at(self._path):
                stale = self._descriptor
                self._path, self._descriptor = self._claim()
                # DEAD-2: if it was moved, a free lock would pass for our death. If it was deleted,
                # a copy that is put back could be given its inode.
                if stale not in self._with_notes:
                    stale.close()
            return Path(tempfile.mkdtemp(prefix=prefix, dir=self._path))

    def note_lease(self, folder: Path, store_id: str, key: TenantKey, holder: Holder) -> None:
        """DEAD-1. `folder` is from `new_folder`, and the note goes when that is removed."""
        with self._lock:
            self._with_notes.add(self._descriptor)
            identity = folder_identity(self._descriptor.fileno()) if self._is_open else None
        write_note(folder, LeaseNote(store_id, key.name, *holder, identity))

    @contextmanager
    def scratch(self, key: TenantKey | str) -> Iterator[Path]:
        """A path for one file, which is removed after the block."""
        with local_file_errors():
            folder = self.new_folder(key)
            try:
                yield folder / "scratch.db"
            finally:
                remove(folder)

    def remove_dead_folders(self, release: Callable[[LeaseNote], bool] | None = None) -> bool:
        """Remove dead replicas' ledgers, and then each note for which `release` returns True.

        Returns whether any note is left.
        """
        are_notes_left = False

        def clear(path: Path, identity: str | None) -> None:
            nonlocal are_notes_left
            notes = read_notes(path, identity)
            self._remove_all_but(path, notes)
            for file, note in notes.copy().items():
                if release and (release(note) or self._has_run_out(file)):
                    remove(file.parent)
                    del notes[file]
            if notes:
                are_notes_left = True
            else:
                remove(path)

        self._for_dead_folders(clear)
        return are_notes_left

    def find_dead_notes(self, key: TenantKey) -> list[LeaseNote] | None:
        """Dead replicas' notes of this tenant, or None if there is no dead replica's folder."""
        found: list[dict[Path, LeaseNote]] = []
        self._for_dead_folders(lambda path, its: found.append(read_notes(path, its, key.stem)))
        return [note for notes in found for note in notes.values()] if found else None

    def _for_dead_folders(self, visit: Callable[[Path, str | None], None]) -> None:
        for path in self._parent.glob(f"{self._prefix}*"):
            # Shared, so that a replica which clears a folder does not make it look alive.
            if (descriptor := _lock(path, fcntl.LOCK_SH)) is not None:
                with closing(descriptor), suppress_failure(FileNotFoundError):  # another was first
                    visit(path, folder_identity(descriptor.fileno()))

    def _remove_all_but(self, path: Path, notes: dict[Path, LeaseNote]) -> None:
        now_s = self._wall_ms() / 1000
        for note in notes:
            for ledger in set(note.parent.glob("*")) - {note}:
                remove(ledger)
                with suppress_failure(OSError):
                    os.utime(note, (now_s, now_s))  # its owner was dead by this time
        for folder in set(path.glob("*")) - {note.parent for note in notes}:
            remove(folder)

    def _has_run_out(self, note: Path) -> bool:
        """Another store's note is kept for its replicas, for as long as any lease lasts."""
        with suppress_failure(OSError):
            return self._wall_ms() / 1000 - note.stat().st_mtime > MAX_TTL_S
        return True

    def close(self) -> None:
        with self._lock:
            self._is_open = False
        remove(self._path)
        for descriptor in self._descriptor, *self._with_notes:
            descriptor.close()


@contextmanager
def local_file_errors() -> Iterator[None]:
    """Report a failure to write a local file as a `LimitError`: the disk is most likely full."""
    try:
        yield
    except (OSError, sqlite3.Error, TamperedError) as error:
        raise_if_interrupt(error)
        raise LimitError(
            f"a local file cannot be written; free space or descriptors: {error}"
        ) from error


def remove(folder: Path) -> None:
    """Delete what can be deleted. `ignore_errors` would also drop a handler's `TimeoutError`."""
    shutil.rmtree(folder, onerror=lambda _call, _path, info: raise_if_interrupt(info[1]))


def _lock(path: Path, mode: int) -> LockDescriptor | None:
    """Lock the folder, unless a live process has it locked or it is another user's."""
    with suppress_failure(OSError):
        descriptor = LockDescriptor(path, _OPEN_FOLDER)
        with suppress_failure(OSError):
            fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
            if path.stat().st_uid == os.geteuid():
                return descriptor
        descriptor.close()
    return None


@contextmanager
def open_image(path: Path) -> Iterator[Image]:
    """The pages of a database file that no connection has open."""
    with closing(ForkSafeConnection(path)) as db:
        [(page_size, page_count)] = db.execute(_SIZES)
    with path.open("rb") as file:
        checksum = file_checksum(file.fileno(), page_size, page_count)
        yield Image(partial(os.pread, file.fileno()), page_size, page_count, checksum)


def write_export(
    key: TenantKey, target: Path, replace: bool, runtime: Runtime, build: Callable[[Path], None]
) -> None:
    """COPY-17: have `build` make the file beside `target`, and put it there only when whole."""
    _check_target(target, replace)
    # FILE-2: making a workdir there also removes what a killed export has left behind.
    beside = Workdir(target.parent, runtime, _SCRATCH_PREFIX)
    with closing(beside), beside.scratch(key) as path:
        build(path)
        leave_wal_mode(path)
        path.chmod(_PRIVATE)
        sync(path)
        _check_target(target, replace)
        path.replace(target)
        sync(target.parent)


def _check_target(target: Path, replace: bool) -> None:
    if not os.path.isdir(target.parent):
        raise UsageError(f"nothing can be written in {target.parent}: it is not a folder")
    if os.path.lexists(target):
        if not os.path.isfile(target):
            raise UsageError(f"{target} is not a regular file; name a file to export to")
        if not replace:
            raise UsageError(f"{target} exists; to replace it, pass replace=True or --replace")
    for suffix in _COMPANIONS:
        # SQLite would apply that leftover journal to the new file, and corrupt it.
        if os.path.lexists(f"{target}{suffix}"):
            raise UsageError(f"{target}{suffix} shows a database in use there; export elsewhere")
