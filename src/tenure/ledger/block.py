"""The session of `transaction()` and `run`."""

import sqlite3
from collections.abc import Callable

from tenure.ledger.foreign_keys import WITH_SAVEPOINT
from tenure.ledger.rows import Rows
from tenure.ledger.scope import SessionState
from tenure.ledger.session import VACUUM_ALONE, Session
from tenure.ledger.transaction import Transaction

_SAVE = f"SAVEPOINT {WITH_SAVEPOINT}"
_UNDO = f"ROLLBACK TO {WITH_SAVEPOINT}"
_KEEP = f"RELEASE {WITH_SAVEPOINT}"
_IN_BLOCK = "this block is one transaction, which commits when the block ends"
_CLOSED_EARLY = "the connection was closed inside its block, so nothing was committed"


class BlockSession(Session):
    """Its maker begins and ends the one transaction."""

    def __init__(
        self, scope: SessionState, prove: Callable[[], None], transaction: Transaction
    ) -> None:
        super().__init__(scope, prove)
        self.transaction = transaction
        self._savepoints = 0

    def detach(self) -> None:
        self.transaction = None
        self.scope.closed = True

    def commit(self) -> None:
        self.check()
        raise sqlite3.ProgrammingError(_IN_BLOCK)

    def rollback(self) -> None:
        if self.transaction:
            self.transaction.rollback()
        self._savepoints = 0

    def close(self) -> None:
        # Closing discards work in sqlite3, and a block that did so must not be acknowledged.
        if self.transaction:
            self.transaction.failure = sqlite3.ProgrammingError(_CLOSED_EARLY)
        self.detach()

    def enter(self) -> None:
        self.execute(_SAVE, ())
        self._savepoints += 1

    def exit(self, *, failed: bool) -> None:
        if not self._savepoints:
            # A rollback took the savepoint, so all that is left was done inside the `with`.
            return self.rollback() if failed else self.check()
        self._savepoints -= 1
        try:
            if failed:
                self.execute(_UNDO, ())
            self.execute(_KEEP, ())
        except Exception:
            # A transaction that cannot commit needs no undoing, and the first error says more.
            if not (failed and self._is_doomed()):
                raise

    def _is_doomed(self) -> bool:
        return not self.transaction or self.transaction.failure is not None

    def _begin(self) -> None:
        self.commit()

    def _vacuum(self) -> None:
        raise sqlite3.OperationalError(VACUUM_ALONE)

    def _statement(self, call: Callable[[Transaction], Rows]) -> Rows:
        return self._within(call)
