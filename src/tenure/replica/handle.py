"""One open tenant: its states, and the handoff that gives it to the next owner (ROUTE-4).

An open (epoch.py) makes a handle, which starts out serving and never comes back once it has ended:

                 release, eviction,
                 drain or tampering
      SERVING ───────────────────────▶ HANDING_OFF
         │    ◀───────────────────────      │
         │     the wait or flush failed     │ the lease was released,
         │                                  │ lost or abandoned
         └────────────▶ ENDED ◀─────────────┘
      the lease was lost or abandoned

A handoff frees the lease so that the next owner can start at once, with every commit:

1. Refuse new work.
2. Wait for the work in flight, for at most `drain_timeout`.
3. Flush the log, and heal the copies if they are known to be damaged.
4. Store a snapshot if one is due, and pack the last segments, so that the next open is quick.
5. Release the lease.
6. End: close the ledger and delete its local files.

If step 2 or 3 fails, this replica may hold the only whole ledger, so it keeps the lease and serves
again. A ledger that has stopped cannot serve, so its handle ends, unless the log still holds
acknowledged commits: then the handoff is tried again. A failure in step 4 is only reported. One in
step 5 ends the handle and is raised. A lost lease and `abandon` go straight to step 6 (ROUTE-5).

Whoever takes step 1 may be interrupted before the other steps (STALL-3). So the next open, or else
`start_due_work`, takes up any handoff that nobody runs.

A serving handle may still refuse work for a while: if renewals are late, the lease's fence fails
until one succeeds. That is a matter of time and not a state, so every call checks the fence anew.
"""

from collections.abc import Callable, Hashable
from contextlib import suppress
from enum import Enum, auto
from functools import partial
from pathlib import Path
from types import MethodType

from tenure.calls import as_tenure_error
from tenure.copies.archive import WrongArchiveError
from tenure.copies.log import Log
from tenure.copies.snapshotter import Snapshotter
from tenure.errors import (
    BusyError,
    FencedError,
    LeaseLostError,
    StoreMismatchError,
    TenantClosedError,
    TenureError,
)
from tenure.events import EventKind
from tenure.ids import TenantKey
from tenure.lease.holder import TenantLease, is_inside_fence
from tenure.lease.rules import Position
from tenure.ledger.file import Ledger
from tenure.ledger.session import ConnectionSession
from tenure.replica.dropped import DropWatch
from tenure.replica.services import Services
from tenure.replica.snapshots import SnapshotScheduler
from tenure.replica.transaction_lock import TransactionLock
from tenure.replica.workdir import remove
from tenure.runtime import Signal
from tenure.waiting import CoalescingTask, Once, with_cleanup

MAX_IN_FLIGHT = 10_000

# Keys in the pool of handoffs. Tenants with the same need share a few threads (STALL-1).
_RELEASES, _SNAPSHOTS, _ENDINGS = "releases", "snapshots", "endings"


class HandleState(Enum):
    """Where a handle is in its life. Only `Handle._move_to` changes it."""

    SERVING = auto()
    HANDING_OFF = auto()
    ENDED = auto()


SERVING, HANDING_OFF, ENDED = HandleState
TRANSITIONS = {SERVING: (HANDING_OFF, ENDED), HANDING_OFF: (SERVING, ENDED), ENDED: ()}


class _NotQuickError(BusyError):
    """An optional handoff has given up. That is no fault, so it is not reported."""


class Handle:
    """All that a replica has of one tenant in one epoch: the lease, the live ledger and the log.

    `tip` is the last segment that the restored ledger holds. `on_end` takes the handle out of the
    replica's table of open tenants.
    """

    def __init__(
        self,
        services: Services,
        key: TenantKey,
        lease: TenantLease,
        ledger: Ledger,
        folder: Path,
        snapshotter: Snapshotter,
        tip: Position,
        on_end: Callable[["Handle"], None],
    ) -> None:
        runtime = services.runtime
        self.services = services
        self.key = key
        self.lease = lease
        self.ledger = ledger
        self.check_fence = lease.check
        self.is_inside_fence: Callable[[], bool] = MethodType(is_inside_fence, lease)
        self.transaction_lock = TransactionLock(runtime)
        self.dropped = DropWatch(services.dropped)
        reports = partial(self._on_copying, "flush_failed"), services.events.flushed
        self.log = Log(snapshotter.sealed, snapshotter.packer, lease, runtime, tip, *reports)
        self.background_flush = CoalescingTask(runtime, services.flushes, self.log.flush_all, self)
        self.snapshots = SnapshotScheduler(
            services, ledger, self.log, snapshotter, self._on_copying
        )
        self.state = SERVING
        self.opened_at = self.last_used = runtime.monotonic()
        self.is_given_out = False
        """Whether `open_tenant` has returned it. Unlike a `TenantRef`, that fails after a move."""
        self._mutex = runtime.lock()
        self._in_flight: set[object] = set()
        self._users: set[object] = set()
        self._handoff: Once[None] | None = None
        self._queued: Once[None] | None = None
        self._drained: Signal | None = None
        self._ended_by: object = None
        self._folder = folder
        self._on_end = on_end
        ledger.on_untrusted = self._on_untrusted

    def _move_to(self, state: HandleState) -> None:
        """Change state if that is allowed. Hold the mutex."""
        if state in TRANSITIONS[self.state]:
            self.state = state

    # Serving.

    def admit(self, work: object) -> None:
        """Count `work` as in flight until `leave`, or refuse it."""
        self.check_fence()
        with self._mutex:
            if self.state is not SERVING:
                raise TenantClosedError("the tenant is being handed off; open it again")
            if len(self._in_flight) >= MAX_IN_FLIGHT:
                raise BusyError(f"{MAX_IN_FLIGHT:,} transactions already wait for this tenant")
            self._in_flight.add(work)

    def leave(self, work: object) -> None:
        """It is safe to repeat, and for work that was never admitted."""
        # No mutex is needed: a handoff sets `_drained` first, and only then looks for work.
        self._mark_used()
        self._in_flight.discard(work)
        if (drained := self._drained) and not self._in_flight:
            drained.set()

    def run_in_flight(self, call: Callable[[], None]) -> None:
        """Make a call that is no transaction, but that a handoff must wait for."""
        work = object()

        def admitted() -> None:
            self.admit(work)
            call()

        with_cleanup(admitted, partial(self.leave, work))

    def add_user(self, user: object) -> None:
        """An open connection prevents eviction. A handoff waits only for its open transaction."""
        with self._mutex:
            self._users.add(user)

    def remove_user(self, user: object) -> None:
        with self._mutex:
            self._users.discard(user)
            self._mark_used()

    def users(self) -> set[object]:
        return self._users.copy()

    def abort_connections(self, reason: TenureError) -> None:
        """At exit, nobody may be left to end a connection's transaction (STALL-5)."""
        for user in self.users():
            if isinstance(user, ConnectionSession):
                user.abort(reason)

    def _mark_used(self) -> None:
        self.last_used = self.services.runtime.monotonic()

    def confirm(self) -> None:
        """Confirm the lease with the store, and end the handle if it is lost."""
        try:
            self.lease.confirm()
        except LeaseLostError as error:
            self._end("lost", error)
            raise

    def is_usable(self) -> bool:
        """Whether an open can reuse this handle now. Asking counts as a use, and never waits."""
        self._mark_used()
        try:
            self.lease.check()
        except FencedError:
            return False
        return self.state is SERVING

    def wait_until_usable_or_ended(self) -> None:
        """Wait for the handoff, if there is one. Otherwise the fence has passed, so renew."""
        if handoff := self._unfinished_handoff():
            self.transaction_lock.refuse_own_wait()
            try:
                self.finish_handoff(handoff)
            except TenureError:
                if self.state is HANDING_OFF:
                    raise
            return
        try:
            self.lease.renew()
        except LeaseLostError as error:
            self._end("lost", error)
        except TenantClosedError:
            self._end()

    def start_due_work(self) -> None:
        """Start a retry of a failed flush, a snapshot or an eviction, if due. It never waits."""
        self.dropped.discard()
        self.ledger.readers.close_idle(self.services.runtime.monotonic())
        if self.log.failure:
            self.background_flush.request()
        self.snapshots.start_if_due()
        idle_for = self.services.runtime.monotonic() - self.last_used
        if idle_for >= self.services.settings.idle_timeout:
            self.start_eviction()
        self._hand_off_in_background()

    # Handing off.

    def release(self, deadline: float | None = None) -> None:
        """Hand off on this thread, or wait for the handoff that is already under way."""
        try:
            self.finish_handoff(self.start_release(deadline))
        except _NotQuickError:
            self.release(deadline)  # the one under way was less patient than this caller

    def release_if_quick(self, limit_s: float) -> bool:
        """MOVE-5: hand off, unless the work in flight takes longer than this. Returns which."""
        deadline = self.services.runtime.monotonic() + limit_s
        with suppress(BusyError):
            self.finish_handoff(self._start_handoff(deadline, is_optional=True))
            return True
        return False

    def release_or_abandon(self, deadline: float | None = None) -> None:
        """For a close or a forget: the handle ends, and a failed handoff still raises."""
        try:
            self.release(deadline)
        except BusyError:
            # Work that will not end is no reason to lose what was acknowledged before it.
            with suppress(TenureError):
                self.log.flush_all()
            raise
        finally:
            self.abandon()

    def start_release(self, deadline: float | None) -> Once[None]:
        """Step 1. The wait in step 2 ends at `deadline`, by default `drain_timeout` from now."""
        self.services.fork_guard.check()
        self.dropped.discard()
        self.transaction_lock.refuse_own_wait()
        return self._start_handoff(deadline)

    def start_eviction(self) -> Once[None] | None:
        """If nobody is using the tenant, start a handoff, and return it for the caller to run."""
        self.dropped.discard()
        with self._mutex:
            is_idle = self.state is SERVING and not (self._in_flight or self._users)
            return self._start_handoff() if is_idle else None

    def finish_handoff(self, handoff: Once[None]) -> None:
        """Steps 2 to 6, on this thread unless another has begun them."""
        try:
            handoff.run()
            handoff.result(self.services.settings.handoff_wait())
        except BaseException:
            # An interrupt may have ended it before its own `try`.
            if self.state is HANDING_OFF and handoff.ends_within(0):
                self._cancel_handoff(handoff)
            raise

    def handoff_key(self) -> Hashable:
        """Its handoff's key in the pool. One that may wait for this tenant's work has its own."""
        if self._in_flight or self.log.flushed < self.log.committed:
            return self
        return _SNAPSHOTS if self.snapshots.has_work() else _RELEASES

    def is_free_to_go(self) -> bool:
        """Whether a handoff would only have to release the lease."""
        return self.handoff_key() == _RELEASES

    def _start_handoff(
        self, deadline: float | None = None, is_optional: bool = False
    ) -> Once[None]:
        """Step 1. Returns the other steps, which all who ask for this handoff share."""
        runtime = self.services.runtime
        if deadline is None:
            deadline = runtime.monotonic() + self.services.settings.drain_timeout
        with self._mutex:
            if not self._handoff:
                self._move_to(HANDING_OFF)
                self._drained = drained = runtime.signal()
                if not self._in_flight:
                    drained.set()
                self._handoff = Once(
                    runtime, partial(self._hand_off, drained, deadline, is_optional)
                )
            return self._handoff

    def _unfinished_handoff(self) -> Once[None] | None:
        """The handoff that has been started, or a new one if the handle cannot serve again."""
        with self._mutex:
            is_untrusted = self.ledger.is_stopped() and self.is_inside_fence()
            return self._start_handoff() if self.state is HANDING_OFF or is_untrusted else None

    def _hand_off_in_background(self) -> None:
        """Queue the unfinished handoff, if there is one. This never waits."""
        if (handoff := self._unfinished_handoff()) and handoff is not self._queued:
            self.services.handoffs.submit(handoff.run, self.handoff_key())
            self._queued = handoff

    def _hand_off(self, drained: Signal, deadline: float, is_optional: bool) -> None:
        """Steps 2 to 6. The handle may have ended before this, or may end at any time during it."""
        settings = self.services.settings
        try:
            time_left = deadline - self.services.runtime.monotonic()
            if self.state is not ENDED and not drained.wait(time_left):
                if is_optional:
                    raise _NotQuickError
                late = BusyError("work was still in flight after drain_timeout; the tenant is kept")
                self.emit("drain_timeout", late)
                raise late
            # With `rpo`, an ended handle may have taken acknowledged writes with it. The flush
            # of its closed log then raises, which is how the caller learns of the loss.
            if self.state is not ENDED or settings.rpo:
                self.log.flush_all()
            self.snapshots.heal()
        except BaseException:
            self._cancel_handoff(self._handoff)
            raise
        if self.state is ENDED:
            return
        try:
            self.snapshots.finish()
            self.lease.release()
            self._end("released")
        except BaseException as error:
            self._end("release_failed", as_tenure_error(error))
            raise

    def _cancel_handoff(self, handoff: Once[None] | None) -> None:
        """Serve again after `handoff` has failed, if the ledger can. It is safe to repeat."""
        with self._mutex:
            if self._handoff is not handoff:
                return
            # Under the mutex, so that a ledger which stops after this starts a handoff of its own.
            is_stopped = self.ledger.is_stopped()
            if not is_stopped:
                self._move_to(SERVING)
            self._handoff = self._drained = None
            self._mark_used()
        may_lose_commits = self.services.settings.rpo and self.log.flushed < self.log.committed
        if is_stopped and not may_lose_commits:
            self._end()

    # Ending.

    def abandon(self) -> None:
        """End at once, with no flush and no release."""
        self._end()

    def _end(self, kind: EventKind | None = None, error: TenureError | None = None) -> None:
        """Step 6. Any thread may call it at any time. Only the first call emits and cleans up."""
        caller = object()
        try:
            self._end_as(caller, kind, error)
        except BaseException:
            self._end_as(caller, None, None)  # STALL-3
            raise

    def _end_as(self, caller: object, kind: EventKind | None, error: TenureError | None) -> None:
        """`_end`, in steps that the same `caller` can repeat."""
        # Stop acknowledging, uploading and committing before the tenant can be opened again.
        self.lease.abandon()
        self.log.close()
        self.ledger.stop()
        with self._mutex:
            self._move_to(ENDED)
            self._ended_by = self._ended_by or caller
        # After the move, so that an open which adds this handle now either sees it or is undone.
        self.services.renewer.unwatch(self.lease)
        self._on_end(self)
        if self._ended_by is not caller:
            return
        self.transaction_lock.close()
        self.ledger.readers.permits.close()
        if drained := self._drained:
            drained.set()
        if kind:
            self.emit(kind, error)
        remove(self._folder)
        self.ledger.close()

    # What the renewer, the ledger, the log and the snapshots report.

    def on_renewal(self, failure: TenureError | None) -> None:
        """Called after each round, on the renewer's thread, which must never wait."""
        try:
            self.lease.check()
        except LeaseLostError as error:
            self.ledger.stop()
            # Closing the ledger waits for a statement that is stuck in a user function.
            key = self if self._in_flight else _ENDINGS
            self.services.handoffs.submit(partial(self._end, "lost", error), key)
        except TenantClosedError:
            pass
        except FencedError as error:
            self.emit("renew_failed", failure or error)
        else:
            self.emit("renew_failed" if failure else "renewed", failure)

    def _on_untrusted(self) -> None:
        """The live ledger cannot be trusted, but its log can: flush that, and free the lease."""
        self._start_handoff()
        self._hand_off_in_background()

    def _on_copying(self, kind: EventKind, error: TenureError | None) -> None:
        """Report how a flush, a snapshot or a pack went, and end if it shows another owner."""
        self.emit(kind, error)
        is_deposed = isinstance(error, LeaseLostError | StoreMismatchError)
        if is_deposed and not isinstance(error, WrongArchiveError):
            self._end("lost", error)

    def emit(self, kind: EventKind, error: TenureError | None) -> None:
        self.services.events.emit(kind, self.key, self.lease.epoch, error)
