"""The session of `transaction()` and `run`."""

import sqlite3
from collections.abc import Callable

from tenure.ledger.rows import Rows
from tenure.ledger.scope import Scope
from tenure.ledger.session import VACUUM_ALONE, Session
from tenure.ledger.statements import Kind
from tenure.ledger.transaction import Transaction

_SAVE = "SAVEPOINT tenure_with"
_UNDO = "ROLLBACK TO tenure_with"
_KEEP = "RELEASE tenure_with"
_IN_BLOCK = "this block is one transaction, which commits when the block ends"


class BlockSession(Session):
    """Its maker begins and ends the one transaction."""

    def __init__(self, scope: Scope, prove: Callable[[], None], transaction: Transaction) -> None:
        super().__init__(scope, prove)
        self.transaction = transaction

    def detach(self) -> None:
        self.transaction = None
        self._closed = True

    def commit(self) -> None:
        self.check()
        raise sqlite3.ProgrammingError(_IN_BLOCK)

    def rollback(self) -> None:
        if self.transaction:
            self.transaction.rollback()

    def close(self) -> None:
        # Closing discards work in sqlite3, and a block that did so must not be acknowledged.
        if self.transaction:
            self.transaction.failure = sqlite3.ProgrammingError(
                "the connection was closed inside its block, so nothing was committed"
            )

    def enter(self) -> None:
        self.execute(_SAVE, ())

    def exit(self, *, failed: bool) -> None:
        transaction = self.transaction
        # If the transaction is over, so is the savepoint.
        if transaction and transaction.begun and not transaction.failure:
            if failed:
                self.execute(_UNDO, ())
            self.execute(_KEEP, ())

    def _begin(self) -> None:
        self.commit()

    def _vacuum(self) -> None:
        raise sqlite3.OperationalError(VACUUM_ALONE)

    def _statement(self, call: Callable[[Transaction], Rows], kind: Kind) -> Rows:
        return self._within(call)
