"""Reads each commit's pages from SQLite's write-ahead log (WAL), and notices outside changes.

The WAL is a header followed by *frames*, each of which holds one page. A commit appends a frame for
each page that it changed, and its last frame also gives the ledger's new size in pages. Every frame
repeats the header's *salt*, a number that changes whenever SQLite starts the WAL over.

`WatchedFile` remembers a file's inode, size and modification time as tenure last left it. For the
WAL, that size is also how far it has been read, so the frames past it are the new commit. A
difference at any other time means that something else changed the file (LEDGER-2, LIMIT-13).
"""

import io
import os
import struct
from pathlib import Path
from typing import NamedTuple

from tenure.calls import raise_if_interrupt

# https://sqlite.org/fileformat.html#the_write_ahead_log. Checksums are skipped: they cost ten
# times the commit, and these frames were written a moment ago by this very process.
_HEADER = struct.Struct(">8xI4x8s8x")  # page size, salt
_FRAME = struct.Struct(">II8s8x")  # page number, page count if it ends a commit, salt
_FRAMES_PER_READ = 64
_READ_WRITE = "r+b"


class TamperedError(Exception):
    """A live ledger's file is not as tenure left it."""


class FileStamp(NamedTuple):
    """The facts about a file by which a change to it is noticed."""

    inode: int
    size: int
    modified_ns: int


class WalCommit(NamedTuple):
    """One commit, as read from the WAL."""

    pages: dict[int, bytes]
    page_count: int
    offsets: dict[int, int]
    """Where in the WAL each of its pages lies."""


class WatchedFile:
    """The main file or the WAL, with `known`, its stamp when tenure last accounted for all of it.

    It must stay open as long as SQLite's connection does. Under POSIX, closing any descriptor of a
    file drops all the process's locks on that file, including SQLite's.
    """

    def __init__(self, path: Path) -> None:
        self._path = os.fspath(path)
        self._file = io.FileIO(path, _READ_WRITE)
        self.known = FileStamp(*self._stat())

    def current_stamp(self) -> FileStamp:
        """Return the current stamp. The file may have changed, but must not have been replaced."""
        stamp = FileStamp(*self._stat())
        if stamp.inode != self.known.inode:
            raise TamperedError
        return stamp

    def check(self) -> None:
        """Raise unless the file is exactly as `known` says."""
        if self._stat() != self.known:
            raise TamperedError

    def has_grown(self) -> bool:
        """Whether the size differs from `known`. It costs a tenth of `check`."""
        try:
            return self._file.seek(0, os.SEEK_END) != self.known.size
        except (OSError, ValueError) as error:
            raise_if_interrupt(error)
            return True  # it was closed, so leave it to a full check to say so

    def read(self, length: int, offset: int) -> bytes:
        try:
            data = os.pread(self._file.fileno(), length, offset)
        except (OSError, ValueError) as error:
            raise_if_interrupt(error)
            raise TamperedError from None
        if len(data) != length:
            raise TamperedError
        return data

    def truncate_to_known(self) -> None:
        """Truncate the file to its known size."""
        self._file.truncate(self.known.size)
        self.known = self.current_stamp()

    def close(self) -> None:
        self._file.close()

    def _stat(self) -> tuple[int, int, int]:
        try:
            found = os.stat(self._path)
        except OSError as error:
            raise_if_interrupt(error)
            raise TamperedError from None
        return found.st_ino, found.st_size, found.st_mtime_ns


def read_frames(wal: WatchedFile, end: int) -> WalCommit | None:
    """The commit that lies between the WAL's known size and `end` (LEDGER-1).

    Returns None unless those bytes are whole frames, and the last of them ends a commit.
    """
    start = max(wal.known.size, _HEADER.size)
    if end <= start:
        return None
    page_size, salt = _HEADER.unpack(wal.read(_HEADER.size, 0))
    frame_size = _FRAME.size + page_size
    if (end - start) % frame_size:
        return None
    pages, offsets = {}, {}
    for offset in range(start, end, frame_size):
        frame = wal.read(frame_size, offset)
        number, page_count, frame_salt = _FRAME.unpack_from(frame)
        if frame_salt != salt:
            raise TamperedError
        pages[number] = frame[_FRAME.size :]
        offsets[number] = offset + _FRAME.size
    return WalCommit(pages, page_count, offsets) if page_count else None


def find_pages(wal: WatchedFile, end: int, page_size: int) -> dict[int, int]:
    """Where the newest version of each page lies in the WAL, up to `end`.

    COPY-27: this shares nothing with `read_frames`, so that a snapshot can check the capture.
    """
    frame_size = _FRAME.size + page_size
    found = {}
    for start in range(_HEADER.size, end, frame_size * _FRAMES_PER_READ):
        frames = wal.read(min(frame_size * _FRAMES_PER_READ, end - start), start)
        for offset in range(0, len(frames), frame_size):
            found[_FRAME.unpack_from(frames, offset)[0]] = start + offset + _FRAME.size
    return found
