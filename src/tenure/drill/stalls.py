"""DRILL-3: telling that a frozen replica holds an embedded store's file lock (LIMIT-6)."""

import fcntl
from pathlib import Path
from urllib.parse import unquote

from tenure.stores.urls import embedded_folder

LOOK_EVERY_S = 0.025
LOOKS = 12


def lock_files(store: str, copies: str) -> list[Path]:
    files = []
    for location, name in (store, "leases.db"), (copies, "copies.db"):
        scheme, _, path = location.partition(":")
        if folder := embedded_folder(location):
            files.append(folder / f"{name}.lock")
        elif scheme.lower() == "sqlite":
            files.append(Path(f"{unquote(path)}.lock").expanduser())
    return files


class LockWatch:
    """A running process keeps the lock for a moment only, so it is seldom found taken twice."""

    def __init__(self, files: list[Path]) -> None:
        self._found_taken = dict.fromkeys(files, 0)

    def is_stalled(self) -> bool:
        """Look once more."""
        for file, times in self._found_taken.items():
            self._found_taken[file] = times + 1 if _is_taken(file) else 0
        return any(times >= LOOKS for times in self._found_taken.values())


def _is_taken(file: Path) -> bool:
    with file.open("rb") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False
