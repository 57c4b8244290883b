"""Releasing the leases of an owner that has provably died on this machine (DEAD-1 to DEAD-3).

A replica keeps its work folder locked for as long as it lives, frozen or not (workdir.py). Beside
each live ledger it writes a `LeaseNote`. Whoever gets the folder's lock has outlived its maker, and
may release for it as the owner itself would have. The lease rules see an ordinary release.

A copy of a folder has a free lock too, and so has a folder on a disk that another machine shares.
So a note counts only in the very folder in which it was written, and only until the next boot.
"""

import json
import os
from functools import cache
from pathlib import Path
from typing import NamedTuple

from tenure.calls import call_store, suppress_failure
from tenure.copies.storage import Storage
from tenure.lease.rules import ORIGIN, Holder

NOTE_FILE = "lease.json"

_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


class LeaseNote(NamedTuple):
    """One lease that a replica holds, and the locked folder that stands for that replica's life."""

    store_id: str
    name: str
    owner: str
    epoch: int
    folder: str | None
    """From `folder_identity`."""


def folder_identity(descriptor: int) -> str | None:
    """What no other folder has, on any machine. None on a system that has no boot id."""
    status = os.fstat(descriptor)
    return (boot := _boot_id()) and f"{boot} {status.st_dev} {status.st_ino}"


@cache
def _boot_id() -> str | None:
    with suppress_failure(OSError):
        return _BOOT_ID.read_text().strip()
    return None


def write_note(ledger_folder: Path, note: LeaseNote) -> None:
    """It needs no fsync, as it means nothing after a reboot."""
    (ledger_folder / NOTE_FILE).write_text(json.dumps(note))


def read_notes(folder: Path, identity: str | None, stem: str = "") -> dict[Path, LeaseNote]:
    """The notes that were written in this very folder, by their files. `stem` picks a tenant's."""
    notes = {}
    for path in folder.glob(f"{stem}*/{NOTE_FILE}"):
        with suppress_failure(OSError, ValueError, TypeError):  # its writer died before the end
            note = LeaseNote(*json.loads(path.read_bytes()))
            if identity is not None and note.folder == identity:
                notes[path] = note
    return notes


class DeadOwnerRelease:
    """One look for dead owners, on behalf of one lease store. Call it with each note."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._store_id: str | None = None

    def __call__(self, note: LeaseNote) -> bool:
        """Release the lease. Returns False if it is another store's, whose replicas must do so."""
        self._store_id = self._store_id or self._storage.store_id()
        if note.store_id != self._store_id:
            return False
        call_store(self._storage.leases.release, note.name, Holder(note.owner, note.epoch), ORIGIN)
        return True
