"""Reading each commit's pages from the write-ahead log, and noticing anybody else's hand."""

import io
import os
import struct
from pathlib import Path
from typing import NamedTuple

from tenure.pages import Changes

# https://sqlite.org/fileformat.html#the_write_ahead_log. Checksums are skipped: they cost ten
# times the commit, and these frames were written a moment ago by this very process.
_HEADER = struct.Struct(">8xI4x8s8x")  # page size, salt
_FRAME = struct.Struct(">II8s8x")  # page number, page count if it ends a commit, salt
_READ_WRITE = "r+b"


class TamperedError(Exception):
    """A live ledger's file is not as tenure left it."""


class FileStamp(NamedTuple):
    inode: int
    size: int
    modified_ns: int


class WatchedFile:
    """A file of SQLite's, with its state when tenure last accounted for all of it.

    It stays open as long as the connection: closing any descriptor drops SQLite's lock.
    """

    def __init__(self, path: Path) -> None:
        self._path = os.fspath(path)
        self._file = io.FileIO(path, _READ_WRITE)
        self.known = FileStamp(*self._stat())

    def look(self) -> FileStamp:
        """Its state now, which must be that of the same file."""
        stamp = FileStamp(*self._stat())
        if stamp.inode != self.known.inode:
            raise TamperedError
        return stamp

    def check(self) -> None:
        if self._stat() != self.known:
            raise TamperedError

    def read(self, length: int, offset: int) -> bytes:
        try:
            data = os.pread(self._file.fileno(), length, offset)
        except (OSError, ValueError):
            raise TamperedError from None
        if len(data) != length:
            raise TamperedError
        return data

    def cut_back(self) -> None:
        """Drop what lies past the known end."""
        self._file.truncate(self.known.size)
        self.known = self.look()

    def close(self) -> None:
        self._file.close()

    def _stat(self) -> tuple[int, int, int]:
        try:
            found = os.stat(self._path)
        except OSError:
            raise TamperedError from None
        return found.st_ino, found.st_size, found.st_mtime_ns


def read_frames(wal: WatchedFile, end: int) -> Changes | None:
    """LEDGER-1: the commit between the known end and `end`; None if its last frame is not there."""
    start = max(wal.known.size, _HEADER.size)
    if end <= start:
        return None
    page_size, salt = _HEADER.unpack(wal.read(_HEADER.size, 0))
    frame_size = _FRAME.size + page_size
    if (end - start) % frame_size:
        return None
    pages = {}
    for offset in range(start, end, frame_size):
        frame = wal.read(frame_size, offset)
        number, page_count, frame_salt = _FRAME.unpack_from(frame)
        if frame_salt != salt:
            raise TamperedError
        pages[number] = frame[_FRAME.size :]
    return Changes(pages, page_size, page_count) if page_count else None
