"""What both kinds of source need of files: connecting, copying, and saying that there's no room."""

import sqlite3
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from tenure.errors import LimitError

Progress = Callable[[int, int], None]

CHUNK_BYTES = 1 << 20


def connect(path: Path, options: str = "mode=rwc") -> closing[sqlite3.Connection]:
    """A connection that closes with its block, and neither waits for locks nor sends a BEGIN."""
    uri = f"{path.absolute().as_uri()}?{options}"
    # Nearly every statement of a script is new, and a cache would keep the big ones in memory.
    return closing(
        sqlite3.connect(uri, uri=True, timeout=0, isolation_level=None, cached_statements=0)
    )


def pragma(db: sqlite3.Connection, name: str) -> int:
    return int(db.execute(f"PRAGMA {name}").fetchone()[0])


def code_of(error: sqlite3.Error) -> int:
    """SQLite's primary result code. An error that Python itself raised has none."""
    return getattr(error, "sqlite_errorcode", sqlite3.SQLITE_ERROR) & 0xFF


def copy_bytes(source: Path, target: Path, max_bytes: int) -> None:
    with source.open("rb") as reader, target.open("wb") as writer:
        while chunk := reader.read(CHUNK_BYTES):
            if writer.tell() + len(chunk) > max_bytes:
                raise LimitError(f"{source} is over {max_bytes:,} bytes; raise max_ledger_bytes")
            writer.write(chunk)


def too_big(max_bytes: int) -> LimitError:
    return LimitError(f"the ledger would be over {max_bytes:,} bytes; raise max_ledger_bytes")
