"""ROUTE-13: a replica's private folder of live ledgers, and the sweeping of dead replicas'."""

import fcntl
import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from tenure.errors import UsageError
from tenure.forking import LockDescriptor
from tenure.ids import TenantKey

_PREFIX = "tenure-replica-"
_PRIVATE = 0o700
_OPEN_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_TRIES = 5


class Workdir:
    """A replica locks its folder for as long as it lives, so an unlocked one is a dead one's."""

    def __init__(self, parent: Path) -> None:
        self._parent = parent
        try:
            parent.mkdir(_PRIVATE, parents=True, exist_ok=True)
            self._path, self._descriptor = self._claim()
        except OSError as error:
            raise UsageError(f"the workdir {parent} cannot be used: {error.strerror}") from error
        self.sweep()

    def _claim(self) -> tuple[Path, LockDescriptor]:
        for _ in range(_TRIES):
            path = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=self._parent))
            # Another replica's sweep may take it in the moment before it is locked.
            if (descriptor := _lock(path)) is not None:
                return path, descriptor
        raise UsageError(f"no folder in {self._parent} can be locked; put workdir on a local disk")

    def new_folder(self, key: TenantKey) -> Path:
        """Never used before: a stale WAL beside a restored file would show its old rows."""
        return Path(tempfile.mkdtemp(prefix=key.stem, dir=self._path))

    def sweep(self) -> None:
        for path in self._parent.glob(f"{_PREFIX}*"):
            if (descriptor := _lock(path)) is not None:
                remove(path)
                descriptor.close()

    def close(self) -> None:
        remove(self._path)
        self._descriptor.close()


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
