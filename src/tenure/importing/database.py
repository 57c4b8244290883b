"""Opens SQLite files, and makes a consistent copy of one that others may be writing.

On POSIX, closing any descriptor of a file drops all of the process's locks on that file, and the
caller may have the source open. SQLite knows how to avoid that. So only SQLite opens the source,
unless SQLite cannot read it.
"""

import sqlite3
import struct
from contextlib import closing
from pathlib import Path

from tenure.errors import BusyError, InvalidSourceError, LimitError
from tenure.ledger.callbacks import CatchingConnection
from tenure.pages import Progress
from tenure.runtime import Runtime

CHUNK_BYTES = 1 << 20
LOCK_TIMEOUT_S = 30.0

# SQLite's own wait backs off to 100 ms, and so misses the gaps between a busy writer's commits.
_POLL_S = 0.0005
_JOURNAL_SUFFIXES = ("-wal", "-journal")
_HEADER_SIZES = struct.Struct(">16xH10xI")  # the header's page size and page count
_LOCKED = (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_PROTOCOL)
_NEEDS_TO_WRITE = (sqlite3.SQLITE_READONLY, sqlite3.SQLITE_CANTOPEN)


def is_database(source: Path) -> bool:
    # SQLite takes a file of no bytes, or one, for an empty database.
    if source.stat().st_size < _HEADER_SIZES.size:
        return False
    try:
        with connect(source, "mode=ro&immutable=1") as db:
            pragma(db, "schema_version")
    except sqlite3.Error as error:
        return primary_code(error) not in (sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_CANTOPEN)
    return True


def copy_database(
    source: Path, target: Path, scratch: Path, max_bytes: int, progress: Progress
) -> None:
    """Copy every page as of one commit, waiting for a writer for up to `LOCK_TIMEOUT_S`."""
    source = source.resolve()  # the journals lie beside the file, not beside a link to it
    runtime = Runtime()
    deadline = runtime.monotonic() + LOCK_TIMEOUT_S
    while not _try_copy(source, target, scratch, max_bytes, progress):
        if runtime.monotonic() >= deadline:
            raise BusyError(
                f"{source} has been locked for {LOCK_TIMEOUT_S:g} s;"
                " end the transaction or the program that holds it, and import again"
            )
        runtime.sleep(_POLL_S)


def _try_copy(
    source: Path, target: Path, scratch: Path, max_bytes: int, progress: Progress
) -> bool:
    """Make one attempt at the copy. Return False if a writer was in the way."""
    # A read-only connection would leave behind the -wal and -shm that it made. One that may
    # write removes them, but would also apply a journal that it found, and so change the source.
    has_journal = any(_beside(source, suffix).exists() for suffix in _JOURNAL_SUFFIXES)
    try:
        _back_up(source, "mode=ro" if has_journal else "mode=rw", target, max_bytes, progress)
    except sqlite3.Error as error:
        if primary_code(error) in _LOCKED:
            return False
        if primary_code(error) not in _NEEDS_TO_WRITE:
            raise
        # SQLite must write before it can read a file with a hot journal, or one in WAL mode in a
        # read-only folder. Let it do that on a copy.
        if not _copy_without_lock(source, scratch / "copy", max_bytes):
            return False
        _back_up(scratch / "copy", "mode=rw", target, max_bytes, progress)
    return True


def _back_up(source: Path, mode: str, target: Path, max_bytes: int, progress: Progress) -> None:
    """Copy the pages with SQLite's backup API, and refuse a source that is truncated."""
    with connect(source, mode) as db:
        # One read transaction spans all steps. Without it, each commit restarts the backup.
        db.execute("BEGIN")
        try:
            page_count = pragma(db, "page_count")
        except sqlite3.Error as error:
            if primary_code(error) == sqlite3.SQLITE_CORRUPT:
                _check_length(source, _size_in_header(source))
            raise
        page_bytes = pragma(db, "page_size")
        total = page_count * page_bytes
        if total > max_bytes:
            raise too_big(max_bytes)
        length = source.stat().st_size
        progress(0, total)
        with connect(target) as copy:
            copy.executescript("PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF")
            db.backup(
                copy,
                pages=CHUNK_BYTES // page_bytes,
                progress=lambda _status, left, _all: progress(total - left * page_bytes, total),
            )
        # If the file ends inside a page, SQLite pads that page with zeros, and the integrity check
        # may not notice. A length that has changed since only means that a checkpoint was writing.
        if length % page_bytes and source.stat().st_size == length:
            _check_length(source, total)


def _size_in_header(source: Path) -> int:
    """The file's length according to its header, in which a page size of 1 means 65,536."""
    with source.open("rb") as file:
        page_bytes, page_count = _HEADER_SIZES.unpack(file.read(_HEADER_SIZES.size))
    return int((65536 if page_bytes == 1 else page_bytes) * page_count)


def _check_length(source: Path, promised: int) -> None:
    length = source.stat().st_size
    if length < promised:
        raise InvalidSourceError(
            f"it is truncated, to {length:,} of {promised:,} bytes; copy it again"
        )


def _copy_without_lock(source: Path, copy: Path, max_bytes: int) -> bool:
    """Copy the bytes of the file and its journals. Return False if any changed meanwhile."""
    before = _versions(source)
    for suffix in ("", *_JOURNAL_SUFFIXES):
        _beside(copy, suffix).unlink(missing_ok=True)
        try:
            copy_bytes(_beside(source, suffix), _beside(copy, suffix), max_bytes)
        except FileNotFoundError:
            if not suffix:
                raise
    return _versions(source) == before


def _versions(source: Path) -> list[tuple[int, int, int] | None]:
    """The inode, size and time of change of the file and of each journal, or None if absent."""

    def version(path: Path) -> tuple[int, int, int] | None:
        try:
            found = path.stat()
        except FileNotFoundError:
            return None
        return found.st_ino, found.st_size, found.st_mtime_ns

    return [version(_beside(source, suffix)) for suffix in ("", *_JOURNAL_SUFFIXES)]


def _beside(path: Path, suffix: str) -> Path:
    return path.with_name(path.name + suffix)


def connect(path: Path, options: str = "mode=rwc") -> closing[CatchingConnection]:
    """A connection that closes with its block, and neither waits for locks nor sends a BEGIN."""
    uri = f"{path.absolute().as_uri()}?{options}"
    # Nearly every statement of a script is new, and a cache would keep the big ones in memory.
    return closing(
        CatchingConnection(uri, uri=True, timeout=0, isolation_level=None, cached_statements=0)
    )


def pragma(db: sqlite3.Connection, name: str) -> int:
    return int(db.execute(f"PRAGMA {name}").fetchone()[0])


def primary_code(error: sqlite3.Error) -> int:
    """SQLite's primary result code, or SQLITE_ERROR for an error that Python itself raised."""
    return getattr(error, "sqlite_errorcode", sqlite3.SQLITE_ERROR) & 0xFF


def copy_bytes(source: Path, target: Path, max_bytes: int) -> None:
    with source.open("rb") as reader, target.open("wb") as writer:
        while chunk := reader.read(CHUNK_BYTES):
            if writer.tell() + len(chunk) > max_bytes:
                raise LimitError(f"{source} is over {max_bytes:,} bytes; raise max_ledger_bytes")
            writer.write(chunk)


def too_big(max_bytes: int) -> LimitError:
    return LimitError(f"the ledger would be over {max_bytes:,} bytes; raise max_ledger_bytes")
