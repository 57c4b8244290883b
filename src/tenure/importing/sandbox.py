"""A connection on which untrusted SQL can fill one file, and reach nothing else (CLI-2)."""

import re
import sqlite3
from functools import lru_cache
from typing import Self

from tenure.errors import LimitError
from tenure.importing.database import pragma, primary_code
from tenure.importing.scanner import ScriptStatement, error_at
from tenure.ledger.callbacks import CatchingConnection
from tenure.runtime import Runtime

STATEMENT_TIMEOUT_S = 600.0

_STEPS_PER_TIMEOUT_CHECK = 100_000
_PATH_PRAGMAS = frozenset({"temp_store_directory", "data_store_directory", "lock_proxy_file"})
# Only these pragmas take an argument. Setting any other is skipped, because it would tune either
# this short-lived connection or the whole process.
_ALLOWED_PRAGMAS = re.compile(
    """application_id | auto_vacuum | case_sensitive_like | defer_foreign_keys | encoding
    | foreign_keys | ignore_check_constraints | incremental_vacuum | legacy_alter_table
    | page_size | recursive_triggers | user_version | writable_schema | quick_check
    | (table|index|foreign_key)_(x?info|list|check)""",
    re.VERBOSE,
)
_NATIVE_FUNCTIONS = frozenset({"load_extension", "fts3_tokenizer"})


class Sandbox:
    """Runs statements with limits on the file's size, on their time, and on what they may do.

    `sqlite3` drops an exception that a signal handler raises inside one of its callbacks. The
    sandbox keeps it, and raises it when its `with` block ends (LEDGER-12).
    """

    def __init__(self, db: CatchingConnection, max_bytes: int) -> None:
        self._db = db
        self._max_bytes = max_bytes
        self._runtime = Runtime()
        self._verb = ""
        self._deadline: float | None = None
        self._refused: str | None = None
        db.text_factory = bytes  # rows are thrown away, and need not be UTF-8
        db.executescript("PRAGMA synchronous = OFF; PRAGMA locking_mode = EXCLUSIVE")
        db.set_progress_handler(db.catcher.wrap(self._is_overdue), _STEPS_PER_TIMEOUT_CHECK)
        self._set_limits()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._db.catcher.raise_caught()

    def run(self, statement: ScriptStatement) -> None:
        """Run one statement. Raise SQLite's error, or the sandbox's own if that stopped it."""
        self._verb = statement.sql[: len("VACUUM")].upper()
        self._deadline = None
        try:
            for _ in self._db.execute(statement.sql):
                pass
        except sqlite3.Error as error:
            raise self._error_for(statement, error) from None
        if self._verb in ("PRAGMA", "VACUUM"):
            self._set_limits()  # the limit counts pages, and their size may have changed

    def _set_limits(self) -> None:
        self._db.set_authorizer(None)
        for schema in ("main", "temp"):
            pages = max(1, self._max_bytes // pragma(self._db, f"{schema}.page_size"))
            pragma(self._db, f"{schema}.max_page_count = {pages}")
        # Cached for speed. Only a VACUUM gets answers that differ, and a new cache follows it.
        self._db.set_authorizer(lru_cache(self._db.catcher.wrap(self._authorize)))

    def _authorize(self, action: int, first: str | None, second: str | None, *_: object) -> int:
        # A plain VACUUM attaches '', a nameless temporary file.
        if action == sqlite3.SQLITE_ATTACH and (self._verb, first) != ("VACUUM", ""):
            return self._refuse("ATTACH or VACUUM INTO")
        if action == sqlite3.SQLITE_FUNCTION and second in _NATIVE_FUNCTIONS:
            return self._refuse(f"{second}()")
        if action == sqlite3.SQLITE_PRAGMA:
            name = str(first).lower()
            if name in _PATH_PRAGMAS:
                return self._refuse(f"PRAGMA {name}")
            if second is not None and not _ALLOWED_PRAGMAS.fullmatch(name):
                return sqlite3.SQLITE_IGNORE
        return sqlite3.SQLITE_OK

    def _refuse(self, what: str) -> int:
        self._refused = what
        return sqlite3.SQLITE_DENY

    def _is_overdue(self) -> bool:
        """SQLite calls this during a long statement. The first call starts the time limit."""
        if self._deadline is None:
            self._deadline = self._runtime.monotonic() + STATEMENT_TIMEOUT_S
        return self._runtime.monotonic() > self._deadline

    def _error_for(self, statement: ScriptStatement, error: sqlite3.Error) -> Exception:
        """The error to raise: one that names the limit or rule that was hit, or else `error`."""
        code = primary_code(error)
        if self._refused:
            cause = f"a script may not reach other files, as {self._refused} would"
            return error_at(statement.line, cause)
        if code == sqlite3.SQLITE_FULL:
            # SQLite uses this code both for the page limit and for a full disk.
            return LimitError(
                f"at line {statement.line} the ledger would be over {self._max_bytes:,} bytes,"
                " or the disk is full; raise max_ledger_bytes, or make room"
            )
        if code == sqlite3.SQLITE_INTERRUPT and self._is_overdue():
            return LimitError(
                f"the statement at line {statement.line} ran for over {STATEMENT_TIMEOUT_S:g} s"
            )
        return error
