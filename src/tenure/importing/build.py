"""An import's three steps: find out what the source is, fill the target from it, check that."""

import errno
import os
import sqlite3
import stat
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from tenure.calls import raise_if_interrupt
from tenure.errors import InvalidSourceError, LimitError
from tenure.importing.database import (
    connect,
    copy_bytes,
    copy_database,
    is_database,
    primary_code,
    too_big,
)
from tenure.importing.integrity import OR_SETUP_DIFFERS, is_sound
from tenure.importing.script import run_script
from tenure.ledger.setup import ConnectionSetup, Setup
from tenure.pages import Progress

# A piped script may be this many times larger than the ledger that it makes: a dump writes each
# byte of a blob as two characters, and UTF-16 writes each character as two bytes.
PIPED_BYTES_PER_LEDGER_BYTE = 4

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
# SQLite reports a quota or a limit on file size as a failed write.
_SQLITE_NO_ROOM = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_WRITE)


def build_ledger(
    source: Path,
    target: Path,
    *,
    max_bytes: int,
    progress: Progress,
    setup: Setup | None = None,
    extensions: Sequence[str | os.PathLike[str]] = (),
) -> None:
    """Make a whole, checked and closed SQLite file in WAL mode at `target` (CLI-1, CLI-2).

    `target` is a new name in a private folder, which the caller removes whatever happens.
    `progress(done, total)` counts bytes of the source.
    """
    code = ConnectionSetup(setup, extensions)
    try:
        with TemporaryDirectory(dir=target.parent) as scratch:
            _fill(source, target, Path(scratch), max_bytes, progress, code)
        _finish(source, target, max_bytes, code)
    except InvalidSourceError as error:
        raise InvalidSourceError(f"cannot import {source}: {error}") from None
    except UnicodeDecodeError:
        # Python raises this in place of an error of SQLite's that quotes damaged bytes.
        raise InvalidSourceError(f"cannot import {source}: it is damaged") from None
    except OSError as error:
        raise_if_interrupt(error)
        if error.errno in _NO_ROOM:
            raise _no_room(target) from error
        raise InvalidSourceError(f"cannot import {source}: {error.strerror}") from error
    except sqlite3.Error as error:
        # SQLite's message can quote a row, so `from None` keeps it out of the traceback.
        if getattr(error, "sqlite_errorcode", None) in _SQLITE_NO_ROOM:
            raise _no_room(target) from None
        raise InvalidSourceError(f"cannot import {source}: {_failure(error)}") from None


def _fill(
    source: Path,
    target: Path,
    scratch: Path,
    max_bytes: int,
    progress: Progress,
    code: ConnectionSetup,
) -> None:
    mode = source.stat().st_mode
    if stat.S_ISFIFO(mode):
        # A pipe can be read only once, and SQLite cannot open it, so save it to a file first.
        copy_bytes(source, scratch / "piped", max_bytes * PIPED_BYTES_PER_LEDGER_BYTE)
        source = scratch / "piped"
    elif not stat.S_ISREG(mode):
        raise InvalidSourceError("it is neither a file nor a pipe")
    if is_database(source):
        copy_database(source, target, scratch, max_bytes, progress)
    else:
        run_script(source, target, max_bytes, progress, code)


def _finish(source: Path, target: Path, max_bytes: int, code: ConnectionSetup) -> None:
    """Check the target's integrity and size, and put it in WAL mode."""
    # A dump may insert rows straight into the schema table, and only a new connection parses those.
    with connect(target) as db:
        code.apply(db)
        if not is_sound(db, str(source)):
            raise InvalidSourceError(
                "it is damaged; PRAGMA integrity_check says where,"
                " and sqlite3's .recover may save the rows"
                + (OR_SETUP_DIFFERS if code.setup else "")
            )
        # This also writes the first page of a database that has none.
        db.execute("PRAGMA journal_mode = WAL").fetchall()
    if target.stat().st_size > max_bytes:
        raise too_big(max_bytes)


def _failure(error: sqlite3.Error) -> str:
    if primary_code(error) in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
        return f"it is damaged, or needs a newer SQLite than {sqlite3.sqlite_version}"
    return f"SQLite cannot read it ({getattr(error, 'sqlite_errorname', type(error).__name__)})"


def _no_room(target: Path) -> LimitError:
    return LimitError(f"the disk that holds {target.parent} is full; make room and import again")
