"""Disk space that an embedded store sets aside, so that a full disk can be cleared (FILE-7).

A delete needs space before it frees any: SQLite first writes every page that it wipes or moves to
the WAL. And `forget` must change a lease before it may delete. So beside each store lies its
*reserve*, a file of zeros. On a disk that is nearly full, those writes borrow the reserve's space
and then put back what they can. Puts never borrow, and stop if the reserve cannot be made whole.

The caller holds the store's write lock, so no put can take the space while it is on loan.
"""

import os
import shutil
from pathlib import Path

from tenure.copies.store import MAX_OBJECT_BYTES
from tenure.disk import make_file

MAX_RESERVE_BYTES = 2 * MAX_OBJECT_BYTES
STEP_BYTES = 128 << 10
"""The reserve changes by whole steps, so that few writes have to change it."""

_MODE = 0o600


class Reserve:
    """The reserve of the store at `store_path`."""

    def __init__(self, store_path: Path) -> None:
        self._path = Path(f"{store_path}.reserve")

    def free_bytes(self) -> int:
        """The space that is left on the disk."""
        return shutil.disk_usage(self._path.parent).free

    def is_needed(self) -> bool:
        return self.free_bytes() < MAX_RESERVE_BYTES

    def release(self) -> None:
        self._path.unlink(missing_ok=True)

    def fit(self, store_bytes: int) -> None:
        """Grow or shrink to suit a store of this size. Raises if the disk has too little space."""
        # No transaction writes more pages than the store has, so a small store needs little.
        # The spare step is for the WAL's index, and for what is put before the next call.
        wanted = min((store_bytes // STEP_BYTES + 2) * STEP_BYTES, MAX_RESERVE_BYTES)
        if self._size_bytes() != wanted:
            make_file(self._path, _MODE)
            with open(self._path, "ab", opener=_open_no_link) as file:
                # Growing by `truncate` would leave a hole, which takes no space.
                file.writelines(bytes(STEP_BYTES) for _ in range(file.tell(), wanted, STEP_BYTES))
                file.truncate(wanted)

    def _size_bytes(self) -> int | None:
        try:
            return self._path.stat().st_size
        except FileNotFoundError:
            return None


def _open_no_link(path: str, flags: int) -> int:
    """A command under `sudo` must not be led by a symbolic link to overwrite another file."""
    return os.open(path, flags | os.O_NOFOLLOW)
