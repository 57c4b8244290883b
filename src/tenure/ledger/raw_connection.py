"""The one real connection to a ledger, on which tenure's SQL and the tenant's are kept apart."""

import secrets
import sqlite3
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tenure.forking import ForkSafeConnection
from tenure.ledger import authorizer
from tenure.ledger.callbacks import STEPS_BETWEEN_CHECKS, ExceptionCatcher
from tenure.runtime import Runtime

# The statement cache is keyed by text, and a hit skips the authorizer. With this mark a tenant's
# SQL can never hit a statement that was prepared for tenure.
_OWN = f" -- {secrets.token_hex(8)}"


class RawConnection:
    """Use `db` only with `lock` held: closing it under a running statement would crash."""

    def __init__(self, path: Path, runtime: Runtime) -> None:
        self.db = ForkSafeConnection(path, isolation_level=None, check_same_thread=False)
        self.lock = runtime.lock()
        self.running = 0
        """How many of the tenant's calls are under way. A user function can nest them."""
        self.stopped = False
        self.interrupted = False
        self.refusal: str | None = None
        self.has_state = False
        """Whether a tenant's statement may have left a pragma or a temporary object behind."""
        self.is_internal = False
        """Whether tenure's own SQL is running."""
        self.keyed_tables: set[str] = set()
        """While `PRAGMA foreign_keys` waits: the tables on either side of a foreign key."""
        self.catcher = ExceptionCatcher()
        self.db.set_authorizer(self.catcher.wrap(self._authorize))
        # Unlike interrupt(), a flag is not missed by a statement that is about to start.
        self.db.set_progress_handler(self.catcher.wrap(self._must_halt), STEPS_BETWEEN_CHECKS)

    def execute_internal(self, sql: str, parameters: Sequence[object] = ()) -> list[Any]:
        """Run tenure's own SQL, which the authorizer lets through."""
        self.is_internal = True
        try:
            return self.db.execute(sql + _OWN, parameters).fetchall()
        finally:
            self.is_internal = False
            if self.catcher.caught is not None:
                self.catcher.raise_caught()

    def close(self) -> None:
        with self.lock:
            # From inside a user function it is left to the garbage collector.
            if not self.running:
                self.db.close()

    def _authorize(
        self, action: int, first: str | None, second: str | None, database: str | None, _: object
    ) -> int:
        if self.is_internal:
            return sqlite3.SQLITE_OK
        reason = authorizer.refusal(action, first, second)
        if self.keyed_tables:
            reason = reason or authorizer.late_pragma(action, first, second, self.keyed_tables)
        if reason:
            self.refusal = reason
            return sqlite3.SQLITE_DENY
        if authorizer.leaves_state(action, first, database):
            self.has_state = True
        return sqlite3.SQLITE_OK

    def _must_halt(self) -> bool:
        return self.stopped or (self.interrupted and not self.is_internal)
