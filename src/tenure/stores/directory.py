"""Copies as files in a folder. No lock is shared, so a frozen writer stalls nobody."""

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
from tenure.errors import StoreUnavailableError, UsageError

MAX_TRIES = 16
"""How often a put starts over because its draft was swept or its empty folder removed."""

# No part starts with a dot, so a name cannot climb out. None holds "_", so none is a draft's.
_PART = re.compile(r"[a-z0-9-][a-z0-9.-]*")
_DRAFTS = "_drafts"
_DRAFT_ID_BYTES = 16


class DirectoryCopyStore:
    """A put writes a draft, syncs it, and links it into place, which is atomic and conditional."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._drafts = root / _DRAFTS
        with self._translating_errors():
            disk.make_folders(root)
        with suppress(OSError):  # whoever may only read can still export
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
        # Also what was there already: whoever made it may have died before syncing it.
        for folder in (*folders, self._root):
            disk.sync(folder)
        return stored

    @contextmanager
    def _draft(self, data: bytes) -> Iterator[Path]:
        path = self._drafts / secrets.token_hex(_DRAFT_ID_BYTES)
        disk.make_folder(self._drafts)  # FILE-3: it is mostly empty, so a cleaner may take it
        try:
            with open(path, "xb") as file:
                disk.give_to_folder_owner(path)
                fcntl.flock(file, fcntl.LOCK_SH)  # tells a sweep that its writer is alive
                file.write(data)
                file.flush()
                disk.sync_open(file.fileno())
                yield path
        finally:
            path.unlink(missing_ok=True)

    def _remove_abandoned_drafts(self) -> None:
        """Remove the drafts of writers that died."""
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
        path = self._locate(name)
        with self._translating_errors(), suppress(FileNotFoundError, NotADirectoryError):
            path.unlink()
            disk.sync(path.parent)
        with suppress(OSError):  # at the first that is not empty
            for folder in self._folders_of(path):
                folder.rmdir()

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
            raise StoreUnavailableError(
                f"the store at {self._root} cannot be used: {error.strerror}"
            ) from error


def _walk(folder: Path, above: str, start: str = "") -> Iterator[str]:
    try:
        with os.scandir(folder) as scan:
            entries = [e for e in scan if e.name.startswith(start) and _PART.fullmatch(e.name)]
        # A successor builds on what it lists, even if the writer died before syncing its link.
        disk.sync(folder)
    except (FileNotFoundError, NotADirectoryError):
        return
    for entry in entries:
        if entry.is_dir():
            yield from _walk(folder / entry.name, f"{above}{entry.name}/")
        else:
            yield above + entry.name
