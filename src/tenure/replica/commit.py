"""The commit protocol: how one transaction goes from its start to its acknowledgement (COPY-3).

With the default `rpo=0`, a transaction is acknowledged only when no later owner of the tenant can
miss it. It takes these steps, and `Commit` below has them in this order:

1. Admit. Check the fence, and count the transaction as in flight, so that a handoff waits for it.
2. Lock. Wait for the tenant's transaction lock, and check the fence again.
3. Work. The caller runs its statements, and each one checks the fence first.
4. Commit locally. Check the fence, commit to the SQLite file, and append the new pages to the log.
5. Unlock. The next transaction runs while this one waits for the stores.
6. Flush. Upload the log's next segment, and then confirm the lease (copies/log.py).
7. Acknowledge. Check the fence a last time, and return to the caller.

The *fence* is the deadline, on this replica's own clock, after which it stops trusting its lease.
To *confirm* is to read the lease row and find this owner and epoch in it. A write is durable
because of step 6 and the order of an open (epoch.py), and not because of the fence. If the row
still names this owner after the upload, then any successor acquires the lease later, lists the
copies later still, and so finds the segment, whatever the clocks do.

A transaction that only read, or that rolled back, waits for step 6 if it could see an earlier
commit that is not flushed yet (COPY-5). With `rpo` above 0, step 6 runs in the background, and a
transaction waits for it only once the oldest unflushed commit is `rpo` old. `strict=True` waits
whatever `rpo` is, and also makes a read confirm the lease.

Three drivers call these steps. They differ in how they wait, and in who asks for the commit:
`TransactionBlock` here, `ConnectionSession` in ledger/session.py for `connect()`, and
`AsyncCommitQueue` in aio.py.
"""

from tenure.calls import as_tenure_error
from tenure.errors import (
    FencedError,
    LimitError,
    OutcomeUnknownError,
    StoreUnavailableError,
    TenureError,
)
from tenure.ledger.connection import Connection
from tenure.ledger.session import BlockSession
from tenure.ledger.session_state import SessionState
from tenure.ledger.transaction import Transaction
from tenure.pages import Changes
from tenure.replica.handle import Handle
from tenure.runtime import Signal


class Commit:
    """One transaction's way through the protocol, whether it writes, only reads or rolls back."""

    def __init__(self, handle: Handle, strict: bool) -> None:
        """Step 1. The transaction is in flight from now until `conclude` or `discard`."""
        handle.admit()
        self._handle = handle
        self._strict = strict
        self._settings = handle.services.settings
        self._is_in_flight = True
        self._has_lock = False
        self._is_cancelled = False
        self._transaction: Transaction | None = None
        self._session: BlockSession | None = None
        # What `unlock` notes for the steps after it.
        self._wrote = False
        self._newest_segment_seen = 0
        self._earlier_failure: TenureError | None = None
        self._must_confirm = False

    # Step 2: lock.

    def begin(
        self, state: SessionState, timeout: float | None = None, wake: Signal | None = None
    ) -> Transaction:
        """Wait for the lock, by default for `busy_timeout`, or until `wake` is set."""
        lock, log = self._handle.transaction_lock, self._handle.log
        try:
            if not self._has_lock:
                # COPY-6: retry a failed flush first, so that unknown outcomes do not pile up.
                if log.failure and log.is_overdue(self._settings.rpo):
                    log.flush_all()
                lock.acquire(self._settings.busy_timeout if timeout is None else timeout, wake)
                self._has_lock = True
            self.check_fence()
            lock.set_owner()
            self._transaction = Transaction(self._handle.ledger, state, self)
        except BaseException:
            self.discard()
            raise
        return self._transaction

    def begin_block(self, timeout: float | None = None, wake: Signal | None = None) -> Connection:
        """`begin`, with a guarded connection that lasts for this one transaction."""
        state = SessionState()
        transaction = self.begin(state, timeout, wake)
        self._session = BlockSession(state, self._handle.lease.check, transaction)
        return Connection(self._session)

    def try_lock(self) -> bool:
        """Take the lock if that needs no wait. `begin` then does not block."""
        handle = self._handle
        self._has_lock = not handle.log.failure and handle.transaction_lock.try_acquire()
        return self._has_lock

    # Step 3: work. The ledger calls these as it runs the caller's statements.

    def check_fence(self) -> None:
        self._handle.lease.check()
        if self._is_cancelled:
            raise FencedError("the call was cancelled")

    def report_no_room(self, error: LimitError) -> None:
        self._handle.emit("flush_failed", error)

    # Step 4: commit locally.

    def commit_locally(self) -> None:
        """Commit a block's work. A long-lived connection commits its own `Transaction`."""
        if self._transaction:
            self._transaction.commit()

    def append_to_log(self, changes: Changes) -> None:
        """The ledger calls this right after SQLite's commit, with the pages that it wrote."""
        self._handle.log.append(changes)
        if self._settings.rpo:
            self._handle.background_flush.request()

    # Step 5: unlock.

    def unlock(self) -> None:
        """Roll back whatever is not committed, and release the lock. It is safe to repeat."""
        self._handle.services.fork_guard.check()
        transaction, self._transaction = self._transaction, None
        had_lock, self._has_lock = self._has_lock, False
        try:
            if transaction is not None:
                if self._session is not None:
                    self._session.detach()
                self._wrote = transaction.wrote
                self._newest_segment_seen = self._handle.log.committed
                self._earlier_failure = self._handle.log.failure
                # A strict read needs its own confirm: the flush that it waits for may have
                # confirmed before the read began. A write's flush confirms after its commit.
                self._must_confirm = self._strict and not self._wrote
                transaction.finish()
        finally:
            if had_lock:
                self._handle.transaction_lock.release()

    # Steps 6 and 7: flush, and acknowledge.

    def must_flush(self) -> bool:
        log = self._handle.log
        is_unflushed = self._newest_segment_seen > log.flushed
        return is_unflushed and (self._strict or log.is_overdue(self._settings.rpo))

    def must_wait(self) -> bool:
        """Whether `wait_durable` would call a store."""
        return self.must_flush() or self._must_confirm

    def wait_durable(self, *, acknowledge: bool) -> None:
        """Wait until all that the transaction could see is flushed, unless `rpo` excuses that."""
        try:
            if self.must_flush():
                self._handle.log.flush(self._newest_segment_seen, self._earlier_failure)
            if self._must_confirm:
                self._handle.confirm()
            if acknowledge:
                self._handle.lease.check()
        except TenureError as error:
            if acknowledge or self._wrote:
                raise
            # The rollback itself has succeeded, and a FencedError would say that it was refused.
            raise StoreUnavailableError(
                f"nothing was applied, and what was read may not last: {error}"
            ) from error

    def end(self, error: BaseException | None, *, acknowledge: bool) -> None:
        """Steps 5 to 7 on this thread. `error` is what cut the work short, if anything did."""
        try:
            self.unlock()
            self.wait_durable(acknowledge=acknowledge)
        except BaseException as failure:
            self.conclude(error, failure)
        else:
            self.conclude(error, None)

    def conclude(self, error: BaseException | None, failure: BaseException | None) -> None:
        """Stop being in flight, given the work's `error` and the `failure` of the last steps.

        The caller gets the first of these that there is. If that is `error`, the driver raises it.

        1. An interrupt or a cancellation.
        2. `OutcomeUnknownError`, for any other exception after a local commit.
        3. `error`, if it is a `FencedError`.
        4. `failure`. It hides the work's own exception, which may quote rows that are not durable.
        5. `error`.
        """
        self._leave()
        if failure is not None:
            is_interrupt = not isinstance(error, Exception | None)
            quotes_no_rows = is_interrupt or isinstance(error, FencedError)
            may_be_hidden = isinstance(failure, Exception if self._wrote else TenureError)
            if not (quotes_no_rows and may_be_hidden):
                self._raise_if_written(failure)
                raise failure
        self._raise_if_written(error)

    def _raise_if_written(self, error: BaseException | None) -> None:
        """COPY-24: after a local commit, no error may suggest that nothing was applied."""
        if self._wrote and isinstance(error, Exception) and type(error) is not OutcomeUnknownError:
            raise OutcomeUnknownError(
                "the commit was not acknowledged, and survives whole or not at all:"
                f" {as_tenure_error(error)}"
            ) from error

    def _leave(self) -> None:
        was_in_flight, self._is_in_flight = self._is_in_flight, False
        if was_in_flight:
            self._handle.leave()

    # Ways out that acknowledge nothing.

    def discard(self) -> None:
        """Roll back with no wait for a flush. Only for a transaction whose reads reach nobody."""
        self.unlock()
        self._leave()

    def cancel(self) -> None:
        """From any thread: stop the running statement, and refuse later ones and the commit."""
        self._is_cancelled = True
        if (transaction := self._transaction) is not None:
            transaction.interrupt()


class TransactionBlock:
    """The blocking driver, behind `with tenant.transaction()` and `tenant.run`."""

    def __init__(self, handle: Handle, strict: bool) -> None:
        self._handle = handle
        self._strict = strict

    def __enter__(self) -> Connection:
        commit = Commit(self._handle, self._strict)
        db = commit.begin_block()
        self._commit = commit
        return db

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None:
            try:
                self._commit.commit_locally()
            except BaseException as refusal:
                self._commit.end(refusal, acknowledge=False)
                raise
        self._commit.end(error, acknowledge=error is None)
