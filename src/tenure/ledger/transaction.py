"""One guarded connection's use of the ledger, for as long as it holds the transaction lock.

A `Transaction` installs the connection's session state when it is made, sends BEGIN at the first
statement, and takes the state off again in `finish`. All the tenant's SQL passes through
`_guarded`, which checks the fence first (LEDGER-3) and makes SQLite's errors clearer afterwards.

An ordinary SQL error fails only its statement. But after a refusal by the fence, a full disk or a
rollback by SQLite itself, the work so far cannot be committed. `failure` is then set, and every
later statement is refused until a rollback, so that half of the work never commits (LEDGER-5).

Two locks are involved. The transaction lock, which the caller holds throughout, keeps other
transactions out. `RawConnection.lock` is held for one call at a time, so that another thread cannot
roll back or close under a running statement. It is reentrant, because a user function may run SQL
of its own.
"""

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

# The kinds of statement that `ForeignKeySwitch` must hear of.
_FOLLOWED = StatementKind.FOREIGN_KEYS, StatementKind.SAVEPOINT, StatementKind.SAVEPOINT_END
# SQLite's codes for a statement that the progress handler or the authorizer stopped.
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
        """Report that the ledger or its disk is full."""


class Transaction:
    """One SQLite transaction on the ledger, made while the tenant's transaction lock is held."""

    def __init__(self, ledger: Ledger, state: SessionState, hooks: TransactionHooks) -> None:
        self._ledger = ledger
        self._raw = ledger.raw
        self._state = state
        self._hooks = hooks
        # The results that may still be open in SQLite. The references are weak, so that dropping a
        # cursor ends its statement. A WeakSet would do, but is slow to make and to walk.
        self._open_rows: set[ref[Rows]] = set()
        self._finished = False
        self._keys: ForeignKeySwitch | None = None
        self.begun = False
        """Whether BEGIN was sent to SQLite, and no commit or rollback of tenure's has followed."""
        self.wrote = False
        """Whether the log may hold its commit. From then on, any failure is an unknown outcome."""
        self.failure: Exception | None = None
        """Why the rest of the transaction is refused, if it is."""
        with self._raw.lock:
            self._switch_state(ledger.switcher.enter)

    def begin(self) -> None:
        """Run a BEGIN that the caller wrote, as opposed to the one that tenure sends by itself."""
        self._guarded(self._begin).begun_by_caller = True

    def execute(self, sql: str, parameters: Any, kind: StatementKind) -> Rows:
        def run() -> Rows:
            # SQLite ignores `PRAGMA foreign_keys` in a transaction, so do not begin one for it.
            if kind is not StatementKind.FOREIGN_KEYS:
                self._begin().before_statement(kind)
            rows = Rows(self._raw.db.execute(sql, parameters))
            if kind in _FOLLOWED and self._keys:
                self._keys.after_statement(sql, kind)
            # A write's rows are read at once, so that its errors are raised here and not lost.
            if kind is StatementKind.RETURNING or rows.description is None:
                rows.buffer_all()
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
            self._begin().before_statement(StatementKind.OTHER)
            rows = Rows(self._raw.db.executemany(sql, checked()))
            rows.buffer_all()
            return rows

        return self._guarded(run)

    def fetch(self, rows: Rows, count: int | None) -> list[Any]:
        return self._guarded(lambda: rows.take(count))

    def define(self, definition: Definition) -> None:
        self._guarded(lambda: definition.install(self._raw.db))

    def commit(self, keep: Callable[[Rows], None] | None = None) -> None:
        """Commit locally. If it fails and `failure` is not set, the transaction is still open.

        `keep` is called on each open result, to save its rows. Without it they are cut off.
        """
        self._check_not_nested()
        if keep:
            self._guarded(lambda: self._for_open_rows(keep))
        self._guarded(self._commit)

    def vacuum(self) -> None:
        """Run VACUUM and capture its pages. It commits by itself, so BEGIN must not precede it."""
        self._guarded(lambda: self._ledger.commit("VACUUM", self._take_pages))

    def rollback(self) -> None:
        """Undo the work and clear `failure`. A later statement begins anew, under the same lock."""
        with self._raw.lock:
            if self._finished:
                return
            self._check_not_nested()
            self.begun = False
            self.failure = None
            self._switch_state(self._undo)

    def finish(self) -> None:
        """Roll back what is not committed, and take the session state off the raw connection."""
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
        """Raise if the fence has passed, the ledger has stopped or the transaction has failed.

        A `FencedError` tells the caller that nothing was applied. So it is kept in `failure`, and
        refuses the rest of the transaction even if the lease is renewed meanwhile (LEDGER-5).
        """
        try:
            self._hooks.check_fence()
            if self._raw.stopped:
                raise self._ledger.stop_as_untrusted()
        except FencedError as error:
            self.failure = error
            raise
        if self.failure is not None:
            raise self.failure

    def _guarded(self, step: Callable[[], T]) -> T:
        """Run `step` on the raw connection, under its lock and after checking the fence."""
        raw = self._raw
        with raw.lock:
            if self._finished:
                raise sqlite3.ProgrammingError(ENDED)
            # A VACUUM calls the tenant's collations while the authorizer lets everything through,
            # so SQL sent from inside one would escape the rules.
            if raw.is_internal:
                raise sqlite3.ProgrammingError("no statement can run inside a VACUUM or a commit")
            # Clear an old interrupt before the check, not after it. A cancellation then either came
            # early enough to fail the check, or leaves its interrupt for the statement.
            if not raw.running:
                raw.interrupted = False
            self.check()
            raw.db.text_factory = self._state.text_factory
            # SQLite counts the changes of all guarded connections together. Count only this one's.
            changes_before = raw.db.total_changes - self._state.total_changes
            raw.running += 1
            try:
                return step()
            except BaseException as error:
                self._translate_error(error)
                raise
            finally:
                raw.running -= 1
                raw.refusal = None
                self._state.total_changes = raw.db.total_changes - changes_before
                if raw.catcher.caught is not None:
                    raw.catcher.raise_caught()

    def _translate_error(self, error: BaseException) -> None:
        """Note whether the transaction is over, and raise a clearer error if there is one."""
        raw = self._raw
        # If the ledger stopped, or the fence refused a user function's SQL, SQLite reports only a
        # generic error. `check` raises the real cause.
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
        # A callback stopped the statement, but nobody interrupted or refused it. So a signal
        # handler raised in the callback. If the catcher has that exception, `_guarded` raises it in
        # place of this one. Otherwise `sqlite3` dropped it, and it is not guessed (LIMIT-18).
        if getattr(error, "sqlite_errorcode", None) in _STOPPED_BY_US and not raw.interrupted:
            raise sqlite3.OperationalError(_SIGNAL_LOST) from error

    def _begin(self) -> ForeignKeySwitch:
        """Send BEGIN unless that is done, and return the transaction's `ForeignKeySwitch`."""
        if not (self.begun and self._keys):
            self._raw.execute_internal("BEGIN")
            self._keys = ForeignKeySwitch(self._raw)
            self.begun = True
        return self._keys

    def _for_open_rows(self, step: Callable[[Rows], None]) -> None:
        # Walk a copy, because a step may run a user function that opens or drops results.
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
        """Roll back in SQLite. It takes the unused state only to fit `_switch_state`."""
        self._finish_statements()
        if self._raw.db.in_transaction:
            self._raw.execute_internal("ROLLBACK")
        keys, self._keys = self._keys, None
        if keys:
            keys.end()

    def _finish_statements(self) -> None:
        """Cut off every open result, so that no statement outlives the transaction."""
        if self._open_rows:
            self._for_open_rows(lambda rows: rows.cut_off(sqlite3.ProgrammingError(ENDED)))

    def _switch_state(self, step: Callable[[SessionState], None]) -> None:
        """Run a step that sets up or cleans up the raw connection, and stop the ledger if it fails.

        Otherwise one guarded connection's state or uncommitted work could reach the next.
        """
        if self._raw.stopped:
            return
        try:
            step(self._state)
        except BaseException as error:
            self._ledger.stop_as_untrusted()
            if not isinstance(error, sqlite3.Error):
                raise

    def _check_not_nested(self) -> None:
        if self.is_running():
            raise sqlite3.ProgrammingError("a transaction cannot end inside its own statement")
