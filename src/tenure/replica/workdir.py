"""ROUTE-13: private folders for ledgers in clear, and the sweeping of those whose maker died."""

import fcntl
import os
import shutil
import sqlite3
import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

from tenure.disk import make_folders, sync
from tenure.errors import LimitError, TenantClosedError, UsageError
from tenure.forking import LockDescriptor
from tenure.ids import TenantKey
from tenure.ledger.file import make_plain
from tenure.pages import Image
from tenure.runtime import Runtime

_PREFIX = "tenure-replica-"
_OPEN_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_TRIES = 5


class Workdir:
    """Its maker locks the folder for as long as it lives, so an unlocked one is a dead one's."""

    def __init__(self, parent: Path, runtime: Runtime, prefix: str = _PREFIX) -> None:
        self._parent = parent
        self._prefix = prefix
        self._lock = runtime.lock()
        self._is_open = True
        try:
            self._path, self._descriptor = self._claim()
        except OSError as error:
            raise UsageError(
                f"nothing can be written in {parent}, as a workdir or an export needs:"
                f" {error.strerror}"
            ) from error
        self.sweep()

    def _claim(self) -> tuple[Path, LockDescriptor]:
        make_folders(self._parent)
        for _ in range(_TRIES):
            path = Path(tempfile.mkdtemp(prefix=self._prefix, dir=self._parent))
            # Another replica's sweep may take it in the moment before it is locked.
            if (descriptor := _lock(path)) is not None:
                return path, descriptor
        raise UsageError(f"no folder in {self._parent} can be locked; put workdir on a local disk")

    def new_folder(self, key: TenantKey) -> Path:
        """Never used before: a stale WAL beside a restored file would show its old rows."""
        with self._lock:
            if not self._is_open:
                raise TenantClosedError("this router is closed; make a new one")
            # FILE-3. Another folder under the same name may be a stranger's.
            if not self._descriptor.is_at(self._path):
                stale = self._descriptor
                self._path, self._descriptor = self._claim()
                stale.close()
            return Path(tempfile.mkdtemp(prefix=key.stem, dir=self._path))

    @contextmanager
    def scratch(self, key: TenantKey) -> Iterator[Path]:
        """A path for one ledger, which is removed after the block."""
        try:
            folder = self.new_folder(key)
            try:
                yield folder / "scratch.db"
            finally:
                remove(folder)
        except (OSError, sqlite3.Error) as error:
            raise no_room(error) from error

    def sweep(self) -> None:
        for path in self._parent.glob(f"{self._prefix}*"):
            if (descriptor := _lock(path)) is not None:
                remove(path)
                descriptor.close()

    def close(self) -> None:
        with self._lock:
            self._is_open = False
        remove(self._path)
        self._descriptor.close()


def no_room(error: Exception) -> LimitError:
    return LimitError(f"a local file cannot be written; free space or descriptors: {error}")


def remove(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)


def _lock(path: Path) -> LockDescriptor | None:
    with suppress(OSError):
        descriptor = LockDescriptor(path, _OPEN_FOLDER)
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if path.stat().st_uid == os.geteuid():
                return descriptor
        descriptor.close()
    return None


T = TypeVar("T")

_READ = "rb"
_SIZES = "SELECT * FROM pragma_page_size, pragma_page_count"
_COMPANIONS = ("-wal", "-shm", "-journal")
_SCRATCH_PREFIX = ".tenure-export-"
_PRIVATE = 0o600


def with_image(path: Path, use: Callable[[Image], T]) -> T:
    """Call `use` on the pages of a closed database file."""
    with closing(sqlite3.connect(path)) as db:
        [(page_size, page_count)] = db.execute(_SIZES)
    with path.open(_READ) as file:
        return use(Image(partial(os.pread, file.fileno()), page_size, page_count))


def write_export(
    key: TenantKey, target: Path, replace: bool, runtime: Runtime, build: Callable[[Path], None]
) -> None:
    """COPY-17: have `build` make the file beside `target`, and put it there only when whole."""
    _check_target(target, replace)
    # FILE-2: as a workdir, it sweeps what a killed export has left here.
    beside = Workdir(target.parent, runtime, _SCRATCH_PREFIX)
    with closing(beside), beside.scratch(key) as path:
        build(path)
        make_plain(path)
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
        # SQLite would apply it to the new file.
        if os.path.lexists(f"{target}{suffix}"):
            raise UsageError(f"{target}{suffix} shows a database in use there; export elsewhere")
