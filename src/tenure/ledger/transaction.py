"""One facade's use of the ledger, for as long as it has the turn. All its SQL passes here."""

import sqlite3
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol, TypeVar
from weakref import ref

from tenure.errors import FencedError, LimitError
from tenure.ledger.file import Ledger, is_out_of_room
from tenure.ledger.foreign_keys import ForeignKeySwitch
from tenure.ledger.functions import Definition
from tenure.ledger.rows import Rows
from tenure.ledger.session_state import SessionState
from tenure.ledger.statements import StatementKind
from tenure.pages import Changes

T = TypeVar("T")

ENDED = "this transaction has ended"

_FOLLOWED = StatementKind.FOREIGN_KEYS, StatementKind.SAVEPOINT, StatementKind.SAVEPOINT_END
_STOPPED_BY_US = sqlite3.SQLITE_INTERRUPT, sqlite3.SQLITE_AUTH
_SIGNAL_LOST = "a signal handler's exception stopped the statement, and sqlite3 dropped it"
_ROLLED_BACK = "SQLite has rolled this transaction back, so the rest of it is refused"


class TransactionHooks(Protocol):
    """What a transaction needs of the commit protocol, which lies above it in replica/commit.py."""

    def check_fence(self) -> None:
        """Raise `FencedError` unless the lease holds. It precedes every call but a rollback."""

    def append_to_log(self, changes: Changes) -> None:
        """Take the pages of the local commit."""

    def report_no_room(self, error: LimitError) -> None:
        """Hear that the ledger or its disk is full."""


class Transaction:
    """One SQLite transaction on the ledger, made while the tenant's transaction lock is held."""

    def __init__(self, ledger: Ledger, state: SessionState, hooks: TransactionHooks) -> None:
        self._ledger = ledger
        self._raw = ledger.raw
        self._state = state
        self._hooks = hooks
        # A WeakSet would do, but is slow to make and to walk.
        self._open_rows: set[ref[Rows]] = set()
        self._finished = False
        self._keys: ForeignKeySwitch | None = None
        self.begun = False
        self.wrote = False
        """Whether its commit may be stored. Once it is set, every failure is an unknown outcome."""
        self.failure: Exception | None = None
        """Why the rest of the transaction is refused, if it is."""
        with self._raw.lock:
            self._switch_state(ledger.switcher.enter)

    def begin(self) -> None:
        """The caller's own BEGIN."""
        self._guarded(self._begin).begun_by_caller = True

    def execute(self, sql: str, parameters: Any, kind: StatementKind) -> Rows:
        def run() -> Rows:
            # SQLite ignores that pragma inside a transaction, so it may come before the BEGIN.
            if kind is not StatementKind.FOREIGN_KEYS:
                self._begin().admit(kind)
            rows = Rows(self._raw.db.execute(sql, parameters))
            if kind in _FOLLOWED and self._keys:
                self._keys.follow(sql, kind)
            # A write's rows are read at once, so that its errors are raised here and not lost.
            if kind is StatementKind.RETURNING or rows.description is None:
                rows.keep_all()
            else:
                self._open_rows.add(ref(rows, self._open_rows.discard))
            return rows

        return self._guarded(run)

    def execute_many(self, sql: str, parameters: Iterable[Any]) -> Rows:
        def checked() -> Iterator[Any]:
            for each in parameters:
                self.check()
                yield each

        def run() -> Rows:
            self._begin().admit(StatementKind.OTHER)
            rows = Rows(self._raw.db.executemany(sql, checked()))
            rows.keep_all()
            return rows

        return self._guarded(run)

    def fetch(self, rows: Rows, count: int | None) -> list[Any]:
        return self._guarded(lambda: rows.take(count))

    def define(self, definition: Definition) -> None:
        self._guarded(lambda: definition.install(self._raw.db))

    def commit(self, keep: Callable[[Rows], None] | None = None) -> None:
        """Commit locally. If it fails and `failure` is not set, the transaction is still open.

        `keep` lets each open result outlive the transaction.
        """
        self._check_not_nested()
        if keep:
            self._guarded(lambda: self._for_open_rows(keep))
        self._guarded(self._commit)

    def vacuum(self) -> None:
        """It commits by itself, so nothing may have begun."""
        self._guarded(lambda: self._ledger.commit("VACUUM", self._take_pages))

    def rollback(self) -> None:
        with self._raw.lock:
            if self._finished:
                return
            self._check_not_nested()
            self.begun = False
            self.failure = None
            self._switch_state(self._undo)

    def finish(self) -> None:
        """Roll back what is not committed, and leave the connection to the next facade."""
        with self._raw.lock:
            if not self._finished:
                self.rollback()
                self._finished = True
                self._switch_state(self._ledger.switcher.leave)

    def is_running(self) -> bool:
        """Whether the caller is inside one of this transaction's statements."""
        with self._raw.lock:
            return self._raw.running > 0

    def interrupt(self) -> None:
        if not self._finished:
            self._raw.interrupted = True

    def check(self) -> None:
        """LEDGER-3. A refusal says that nothing was applied, so it holds for the rest too."""
        try:
            self._hooks.check_fence()
            if self._raw.stopped:
                raise self._ledger.stop_as_tampered()
        except FencedError as error:
            self.failure = error
            raise
        if self.failure is not None:
            raise self.failure

    def _guarded(self, step: Callable[[], T]) -> T:
        raw = self._raw
        with raw.lock:
            if self._finished:
                raise sqlite3.ProgrammingError(ENDED)
            # A collation is called during a VACUUM, while the authorizer lets everything through.
            if raw.is_internal:
                raise sqlite3.ProgrammingError("no statement can run inside a VACUUM or a commit")
            # Before the check, which a cancelled call must fail if it is to miss the interrupt.
            if not raw.running:
                raw.interrupted = False
            self.check()
            raw.db.text_factory = self._state.text_factory
            changes_before = raw.db.total_changes - self._state.total_changes
            raw.running += 1
            try:
                return step()
            except BaseException as error:
                self._explain(error)
                raise
            finally:
                raw.running -= 1
                raw.refusal = None
                self._state.total_changes = raw.db.total_changes - changes_before
                if raw.catcher.caught is not None:
                    raw.catcher.raise_caught()

    def _explain(self, error: BaseException) -> None:
        """Note whether the transaction is over, and raise a clearer error if there is one."""
        raw = self._raw
        # SQLite reports an interruption, or a user function that was refused, as its own error.
        is_refused = raw.stopped or isinstance(self.failure, FencedError)
        if is_refused and isinstance(error, sqlite3.Error | FencedError):
            self.check()
        if self.begun and not raw.db.in_transaction and not self.wrote:
            self.failure = self.failure or sqlite3.OperationalError(_ROLLED_BACK)
        if isinstance(error, sqlite3.Error) and is_out_of_room(error):
            self.failure = LimitError(
                f"the ledger would pass max_ledger_bytes, or its disk is full or failing: {error}"
            )
            self._hooks.report_no_room(self.failure)
            raise self.failure from error
        if isinstance(error, sqlite3.Error) and raw.refusal is not None:
            raise sqlite3.NotSupportedError(raw.refusal) from None
        # Only a signal that slipped past the catcher is left. What it raised is not guessed.
        if getattr(error, "sqlite_errorcode", None) in _STOPPED_BY_US and not raw.interrupted:
            raise sqlite3.OperationalError(_SIGNAL_LOST) from error

    def _begin(self) -> ForeignKeySwitch:
        if not (self.begun and self._keys):
            self._raw.execute_internal("BEGIN")
            self._keys = ForeignKeySwitch(self._raw)
            self.begun = True
        return self._keys

    def _for_open_rows(self, step: Callable[[Rows], None]) -> None:
        # A copy, because a user function may open more, or drop some.
        for reference in self._open_rows.copy():
            if rows := reference():
                step(rows)

    def _commit(self) -> None:
        self._finish_statements()
        if self.begun:
            self._ledger.commit("COMMIT", self._take_pages)
            self.begun = False

    def _take_pages(self, changes: Changes) -> None:
        # Set first: even if the append raises, the log may have taken the pages.
        self.wrote = True
        self._hooks.append_to_log(changes)

    def _undo(self, _: SessionState) -> None:
        self._finish_statements()
        if self._raw.db.in_transaction:
            self._raw.execute_internal("ROLLBACK")
        keys, self._keys = self._keys, None
        if keys:
            keys.end()

    def _finish_statements(self) -> None:
        if self._open_rows:
            self._for_open_rows(lambda rows: rows.cut_off(sqlite3.ProgrammingError(ENDED)))

    def _switch_state(self, step: Callable[[SessionState], None]) -> None:
        """A connection that cannot be put in order must not serve another facade."""
        if self._raw.stopped:
            return
        try:
            step(self._state)
        except BaseException as error:
            self._ledger.stop_as_tampered()
            if not isinstance(error, sqlite3.Error):
                raise

    def _check_not_nested(self) -> None:
        if self.is_running():
            raise sqlite3.ProgrammingError("a transaction cannot end inside its own statement")
