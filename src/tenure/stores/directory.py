"""The `file:` copy store, which keeps each copy as a file in a folder.

Writers share no lock, so a frozen writer stalls nobody.
"""

from __future__ import annotations

import builtins
import fcntl
import os
import re
import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from tenure import disk
from tenure.calls import raise_if_interrupt, suppress_failure
from tenure.errors import StoreUnavailableError, UsageError

MAX_TRIES = 16
"""How often a put is tried. Another process may remove its draft or its empty folder under it."""

# One component of a name. It cannot start with a dot, so a name cannot leave the root by "..".
# It cannot hold "_", so a name cannot reach the folder of drafts.
_PART = re.compile(r"[a-z0-9-][a-z0-9.-]*")


class DirectoryCopyStore:
    """A put writes and syncs a temporary file, the *draft*, and then hard-links it into place.

    A link is atomic, and fails if the name is taken, which is what `put_if_absent` needs.
    """

    def __init__(self, root: Path) -> None:
        self._root = root
        self._drafts = root / "_drafts"
        with self._translating_errors():
            disk.make_folders(root)
        # A user who may only read the store must still be able to export.
        with suppress_failure(OSError):
            disk.make_folder(self._drafts)
            self._remove_abandoned_drafts()

    def put_if_absent(self, name: str, data: bytes) -> bool:
        path = self._locate(name)
        with self._translating_errors():
            for _ in range(MAX_TRIES - 1):
                with suppress(FileNotFoundError):
                    return self._put(path, data)
            return self._put(path, data)

    def _put(self, path: Path, data: bytes) -> bool:
        folders = self._folders_of(path)
        with self._draft(data) as draft:
            for folder in reversed(folders):
                disk.make_folder(folder)
            try:
                os.link(draft, path)
                stored = True
            except FileExistsError:
                if path.is_dir():
                    raise
                stored = False
        # Sync even if the file was there already: its writer may have died before syncing it.
        for folder in (*folders, self._root):
            disk.sync(folder)
        return stored

    @contextmanager
    def _draft(self, data: bytes) -> Iterator[Path]:
        """Write `data` durably to a temporary file, which is removed when the block ends."""
        path = self._drafts / secrets.token_hex(16)
        # The folder is usually empty, so a cleaner of old files may have removed it (FILE-3).
        disk.make_folder(self._drafts)
        try:
            with open(path, "xb") as file:
                disk.give_to_folder_owner(path)
                fcntl.flock(file, fcntl.LOCK_SH)  # shows other processes that the writer is alive
                file.write(data)
                file.flush()
                disk.sync_descriptor(file.fileno())
                yield path
        finally:
            path.unlink(missing_ok=True)

    def _remove_abandoned_drafts(self) -> None:
        """A draft that nobody has locked was left by a writer that died."""
        for path in self._drafts.iterdir():
            with suppress(BlockingIOError, FileNotFoundError), open(path, "r+b") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                path.unlink()

    def get(self, name: str) -> bytes | None:
        path = self._locate(name)
        with (
            self._translating_errors(),
            suppress(FileNotFoundError, NotADirectoryError, IsADirectoryError),
        ):
            return path.read_bytes()
        return None

    def list(self, prefix: str) -> builtins.list[str]:
        above, slash, start = prefix.rpartition("/")
        with self._translating_errors():
            return [*_walk(self._locate(above) if slash else self._root, above + slash, start)]

    def delete(self, name: str) -> None:
        self.delete_many([name])

    def delete_many(self, names: Sequence[str]) -> None:
        by_folder: dict[Path, builtins.list[Path]] = {}
        for path in map(self._locate, names):
            by_folder.setdefault(path.parent, []).append(path)
        for folder, paths in by_folder.items():
            self._delete_from(folder, paths)

    def _delete_from(self, folder: Path, paths: Sequence[Path]) -> None:
        with self._translating_errors(), suppress(FileNotFoundError, NotADirectoryError):
            for path in paths:
                path.unlink(missing_ok=True)
            disk.sync(folder)
        # Remove the folders that this leaves empty. The first that is not empty ends the loop.
        with suppress_failure(OSError):
            for each in self._folders_of(paths[0]):
                each.rmdir()

    def close(self) -> None:
        """Nothing is held between calls."""

    def _locate(self, name: str) -> Path:
        if not all(map(_PART.fullmatch, name.split("/"))):
            raise UsageError("a copy's name is a path of a-z, 0-9, '-' and '.', with no dot first")
        return self._root / name

    def _folders_of(self, path: Path) -> Sequence[Path]:
        """The folders between `path` and the root, innermost first."""
        return path.parents[: len(path.parts) - len(self._root.parts) - 1]

    @contextmanager
    def _translating_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise_if_interrupt(error)
            raise StoreUnavailableError(
                f"the store at {self._root} cannot be used: {error.strerror}"
            ) from error


def _walk(folder: Path, above: str, start: str = "") -> Iterator[str]:
    """Yield the names under the entries of `folder` that begin with `start`, after `above`."""
    try:
        with os.scandir(folder) as scan:
            entries = [e for e in scan if e.name.startswith(start) and _PART.fullmatch(e.name)]
        # A new owner builds on what it lists, so make the entries durable: their writer may have
        # died before it synced them.
        disk.sync(folder)
    except (FileNotFoundError, NotADirectoryError):
        return
    for entry in entries:
        if entry.is_dir():
            yield from _walk(folder / entry.name, f"{above}{entry.name}/")
        else:
            yield above + entry.name
