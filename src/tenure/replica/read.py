"""A read: how it runs beside the writer, and still shows nothing that could be lost (READ-3).

A read takes the steps of a commit (commit.py), with two differences. It takes one of the ledger's
readers in place of the transaction lock. And since commits go on beside it, it cannot ask the log
at its end what it has seen. It asks as it starts, in this order:

1. Fix the view. Every write that was acknowledged by now is in it (READ-2).
2. Wait for the capture of a commit that is pending, as the view may already hold it.
3. Note the log's newest segment. The read ends only once that segment is flushed.

Any other order would let a commit into the view that the noted segment does not hold.
"""

from tenure.ledger.session_state import SessionState
from tenure.ledger.transaction import ReadTransaction, Transaction
from tenure.replica.commit import Commit
from tenure.runtime import Signal


class Read(Commit):
    """One read's way through the protocol."""

    waits_for = "one of the tenant's readers"

    def try_lock(self) -> int:
        if not self.handle.ledger.is_pending:  # or `_start` might wait
            self._permit = self.handle.ledger.readers.permits.try_acquire(self)
        return self._permit

    def _wait_for_lock(self, patience: float, wake: Signal | None) -> int:
        self.handle.dropped.discard()
        return self.handle.ledger.readers.acquire(self, min(patience, self.time_left()), wake)

    def _new_transaction(self, state: SessionState) -> Transaction:
        ledger = self.handle.ledger
        return ReadTransaction(ledger, ledger.readers.reader(self._permit), state, self)

    def _start(self, transaction: Transaction) -> None:
        transaction.start()
        self._wait_for_capture()
        self._newest_segment_seen = self.handle.log.committed

    def _wait_for_capture(self) -> None:
        if self.handle.ledger.may_show_pending_commit():
            self.call_within_deadline(self.handle.ledger.wait_for_capture)

    def take_ownership(self) -> None:
        """No transaction waits for a read, so its caller need not be known."""

    def _note_what_it_saw(self) -> None:
        self._earlier_failure = self.handle.log.failure

    def _release(self) -> None:
        self.handle.ledger.readers.permits.release(self)
