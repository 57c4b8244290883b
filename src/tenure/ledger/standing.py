"""The session of `connect()`."""

import sqlite3
from collections.abc import Callable
from typing import Protocol, TypeVar

from tenure.ledger.rows import Rows
from tenure.ledger.scope import SessionState
from tenure.ledger.session import VACUUM_ALONE, Session
from tenure.ledger.transaction import Transaction

T = TypeVar("T")


class Commit(Protocol):
    """One transaction's stay at a tenant, from its turn to its acknowledgement."""

    def begin(self, scope: SessionState) -> Transaction:
        """Wait for the turn."""

    def end(self, *, committed: bool) -> None:
        """Give up the turn, then wait until all that the transaction could see is flushed."""

    def leave(self) -> None:
        """Give up the turn."""

    def dismiss(self) -> None:
        """Stop counting as work in flight."""

    def fail(self, error: BaseException) -> None:
        """`end`, for a transaction that `error` has cut short."""


class StandingSession(Session):
    """It outlives its transactions, each of which is a visit of its own."""

    def __init__(
        self,
        prove: Callable[[], None],
        new_visit: Callable[[], Commit],
        on_close: Callable[[], None],
        autocommit: bool,
    ) -> None:
        super().__init__(SessionState(), prove)
        self.autocommit = autocommit
        self._new_visit = new_visit
        self._on_close = on_close
        self._visit: Commit | None = None
        self._failure: Exception | None = None
        self._unacknowledged: BaseException | None = None

    def check(self) -> None:
        super().check()
        if self._failure is not None:
            raise self._failure

    def in_transaction(self) -> bool:
        return super().in_transaction() or self._failure is not None

    def commit(self) -> None:
        if self._unacknowledged is not None:
            raise self._unacknowledged
        was_open = self.in_transaction()
        try:
            self.check()
            if self.transaction:
                self._commit_by(lambda t: t.commit(Rows.keep_some))
        except BaseException as error:
            # A retry would find nothing left to commit, and must not pass for an acknowledgement.
            if was_open and not self.transaction:
                self._unacknowledged = error
            raise
        finally:
            self._failure = None

    def rollback(self) -> None:
        self._failure = self._unacknowledged = None
        if self.transaction:
            self.transaction.rollback()
        self._end(committed=False)

    def close(self) -> None:
        if self.transaction:
            self.transaction.finish()
        if not self.scope.closed:
            self.scope.closed = True
            self.scope.definitions.clear()  # they may refer to the connection, and keep it alive
            self._on_close()
        self.rollback()

    def discard(self) -> None:
        """Close without a wait, for a connection that nobody refers to any more."""
        if visit := self._detach():
            visit.leave()
            visit.dismiss()
        self.close()

    def enter(self) -> None:
        self.check()

    def exit(self, *, failed: bool) -> None:
        try:
            if not failed:
                self.commit()
        finally:
            self.rollback()

    def _begin(self) -> None:
        self.check()
        if self.transaction and self.transaction.begun:
            raise sqlite3.OperationalError("cannot start a transaction within a transaction")
        self._start()
        self._within(Transaction.begin)

    def _vacuum(self) -> None:
        self.check()
        if self.transaction or not self.autocommit:
            raise sqlite3.OperationalError(VACUUM_ALONE)
        self._alone(Transaction.vacuum)

    def _statement(self, call: Callable[[Transaction], Rows]) -> Rows:
        if self.transaction or not self.autocommit:
            self._start()
            return self._within(call)

        def run(transaction: Transaction) -> Rows:
            rows = call(transaction)
            transaction.commit(Rows.keep_all)
            return rows

        return self._alone(run)

    def _alone(self, call: Callable[[Transaction], T]) -> T:
        """One statement as a transaction. Its rows are given out only once it is acknowledged."""
        self._start()
        try:
            return self._commit_by(call)
        except BaseException:
            self.rollback()
            raise

    def _commit_by(self, call: Callable[[Transaction], T]) -> T:
        """Make a call that commits, and wait for the acknowledgement."""
        try:
            result = self._within(call)
            self._end(committed=True)
        except BaseException as error:
            # LEDGER-12: it is too late for a rollback, and the visit says what is known.
            if self.transaction and self.transaction.wrote and (visit := self._detach()):
                visit.fail(error)
            raise
        return result

    def _start(self) -> None:
        if not self.transaction:
            self.check()
            visit = self._new_visit()
            self.transaction = visit.begin(self.scope)
            self._visit = visit
            self._unacknowledged = None

    def _within(self, call: Callable[[Transaction], T]) -> T:
        transaction = self.transaction
        try:
            return super()._within(call)
        finally:
            # The rest is refused until a rollback, but other facades need not wait for that.
            if transaction and transaction.failure and not transaction.is_running():
                self._failure = transaction.failure
                if visit := self._detach():
                    visit.fail(transaction.failure)

    def _end(self, *, committed: bool) -> None:
        visit = self._detach()
        if visit is not None:
            visit.end(committed=committed)

    def _detach(self) -> Commit | None:
        visit, self._visit, self.transaction = self._visit, None, None
        return visit
