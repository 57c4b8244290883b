"""One transaction at an open tenant: the commit protocol, for blocking and async callers alike."""

from contextlib import suppress

from tenure.calls import as_tenure_error
from tenure.errors import (
    FencedError,
    OutcomeUnknownError,
    StoreUnavailableError,
    TenureError,
)
from tenure.ledger.connection import Connection
from tenure.ledger.session import BlockSession
from tenure.ledger.session_state import SessionState
from tenure.ledger.transaction import Transaction
from tenure.replica.handle import Handle
from tenure.runtime import Signal


class Commit:
    """COPY-3: fence, work, fence, local commit, flush, fence, acknowledge.

    It is in flight from when it is made until `dismiss`, which `end` and a failed `begin` call.
    """

    def __init__(self, handle: Handle, strict: bool) -> None:
        handle.admit()
        self._handle = handle
        self._strict = strict
        self._settings = handle.services.settings
        self._admitted = True
        self._transaction: Transaction | None = None
        self._session: BlockSession | None = None
        self._seen = 0
        self._earlier_failure: TenureError | None = None
        self._must_confirm = False
        self._wrote = False
        self._cancelled = False

    def begin(self, state: SessionState) -> Transaction:
        self.wait_for_turn(self._settings.busy_timeout)
        return self._start(state)

    def wait_for_turn(self, timeout: float, wake: Signal | None = None) -> None:
        log = self._handle.log
        try:
            # COPY-6: unknown outcomes do not pile up.
            if log.failure and log.is_overdue(self._settings.rpo):
                log.flush_all()
            self._handle.door.take_turn(timeout, wake)
        except BaseException:
            self.dismiss()
            raise

    def try_take_turn(self) -> bool:
        """Whether the turn could be had with no wait."""
        return not self._handle.log.failure and self._handle.door.try_take_turn()

    def start_block(self) -> Connection:
        """Call it with the turn taken."""
        state = SessionState()
        self._session = BlockSession(state, self._handle.lease.check, self._start(state))
        return Connection(self._session)

    def _start(self, state: SessionState) -> Transaction:
        door = self._handle.door
        try:
            self._prove()
            door.claim_turn()
            self._transaction = Transaction(self._handle.ledger, state, self._prove)
        except BaseException:
            door.give_turn()
            self.dismiss()
            raise
        return self._transaction

    def commit(self) -> None:
        """Commit a block locally."""
        if self._transaction:
            self._transaction.commit()

    def leave(self) -> None:
        """Roll back what is not committed, and let the next transaction run while this settles."""
        self._handle.services.fork_guard.check()
        transaction, self._transaction = self._transaction, None
        if transaction is None:
            return
        if self._session is not None:
            self._session.detach()
        try:
            self._wrote = transaction.wrote
            self._seen = self._handle.log.committed
            self._earlier_failure = self._handle.log.failure
            # A write's flush confirms after its commit. One that a read waits for may not.
            self._must_confirm = self._strict and not self._wrote
            transaction.finish()
        finally:
            self._handle.door.give_turn()

    def must_flush(self) -> bool:
        log = self._handle.log
        return self._seen > log.flushed and (self._strict or log.is_overdue(self._settings.rpo))

    def must_wait(self) -> bool:
        """Whether `settle` would call a store."""
        return self.must_flush() or self._must_confirm

    def settle(self, *, committed: bool) -> None:
        """COPY-5: return once all that the transaction could see is flushed."""
        try:
            if self.must_flush():
                self._handle.log.flush(self._seen, self._earlier_failure)
            if self._must_confirm:
                self._handle.confirm()
            if committed:
                self._handle.lease.check()
        except TenureError as error:
            if committed or self._wrote:
                raise
            # Not a FencedError: a rollback is never fenced.
            raise StoreUnavailableError(
                f"nothing was applied, and what was read may not last: {error}"
            ) from error

    def raise_if_written(self, error: BaseException) -> None:
        """COPY-24: after a local commit, no failure may pass for one that applied nothing."""
        if self._wrote and isinstance(error, Exception) and type(error) is not OutcomeUnknownError:
            raise OutcomeUnknownError(
                "the commit was not acknowledged, and survives whole or not at all:"
                f" {as_tenure_error(error)}"
            ) from error

    def dismiss(self) -> None:
        admitted, self._admitted = self._admitted, False
        if admitted:
            self._handle.door.dismiss()

    def end(self, *, committed: bool) -> None:
        try:
            self.leave()
            self.settle(committed=committed)
        except Exception as error:
            self.raise_if_written(error)
            raise
        finally:
            self.dismiss()

    def fail(self, error: BaseException) -> None:
        """End after `error`. It may tell of rows, so it stands only if those are flushed."""
        with suppress(*outranked_by(error)):
            self.end(committed=False)
        self.raise_if_written(error)

    def cancel(self) -> None:
        """From any thread: refuse every later statement and the commit."""
        self._cancelled = True
        if (transaction := self._transaction) is not None:
            transaction.interrupt()

    def _prove(self) -> None:
        self._handle.lease.check()
        if self._cancelled:
            raise FencedError("the call was cancelled")


class Block:
    """A commit as a `with` block."""

    def __init__(self, handle: Handle, strict: bool) -> None:
        self._handle = handle
        self._strict = strict

    def __enter__(self) -> Connection:
        commit = Commit(self._handle, self._strict)
        commit.wait_for_turn(self._handle.services.settings.busy_timeout)
        db = commit.start_block()
        self._commit = commit
        return db

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None:
            return self._commit.fail(error)
        try:
            self._commit.commit()
        except BaseException as refusal:
            self._commit.fail(refusal)
            raise
        return self._commit.end(committed=True)


def outranked_by(error: BaseException) -> tuple[type[Exception], ...]:
    """Failures to settle that must not hide `error`. A refusal or an interrupt tells of no row."""
    is_telling = isinstance(error, Exception) and not isinstance(error, FencedError)
    return () if is_telling else (TenureError,)
