"""One open tenant, from its restore to its end: snapshots, handoff, abandonment and loss."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from tenure.calls import as_tenure_error
from tenure.copies.log import Log
from tenure.copies.vault import Grant, Opened
from tenure.errors import (
    BusyError,
    FencedError,
    LeaseLostError,
    LimitError,
    StoreMismatchError,
    TenantClosedError,
    TenureError,
)
from tenure.events import EventKind
from tenure.ledger.file import Ledger
from tenure.pages import Changes
from tenure.replica.door import Door
from tenure.replica.services import Services
from tenure.replica.snapshots import SnapshotScheduler
from tenure.replica.workdir import remove
from tenure.runtime import Signal
from tenure.waiting import CoalescingTask, Once


class Handle:
    def __init__(
        self,
        services: Services,
        grant: Grant,
        opened: Opened,
        ledger: Ledger,
        folder: Path,
        on_end: Callable[["Handle"], None],
    ) -> None:
        runtime = services.runtime
        self.services = services
        self.key = grant.key
        self.lease = grant.lease
        self.ledger = ledger
        self.door = Door(runtime)
        reports = self._flush_failed, services.events.flushed
        self.log = Log(opened.sealed, grant.lease, runtime, opened.tip, *reports)
        self.snapshots = SnapshotScheduler(
            services, self.door, ledger, self.log, opened.snapshotter, self._snapshot_ended
        )
        self.handoff: Once[None] | None = None
        self._background_flush = CoalescingTask(runtime, services.flushes, self.log.flush_all)
        self._folder = folder
        self._on_end = on_end
        self._ended = False
        ledger.observer = self

    def admit(self) -> None:
        self.lease.check()
        self.door.admit()

    def confirm(self) -> None:
        try:
            self.lease.confirm()
        except LeaseLostError as error:
            self._end("lost", error)
            raise

    def is_usable(self) -> bool:
        """Whether an open can reuse this handle as it is. It never waits."""
        self.door.touch()
        try:
            self.lease.check()
        except FencedError:
            return False
        return self.handoff is None

    def settle(self) -> None:
        """Wait until a handle that is not usable either is again, or has ended."""
        if handoff := self.handoff:
            self.door.refuse_own_wait()
            handoff.run()
            handoff.wait()
            return
        try:
            self.lease.renew()
        except LeaseLostError as error:
            self._end("lost", error)
        except TenantClosedError:
            self._end()

    def tend(self) -> None:
        """Start whatever has fallen due. It never waits."""
        if self.log.failure:
            self._background_flush.request()
        self.snapshots.tend()
        idle_for = self.services.runtime.monotonic() - self.door.last_used
        if idle_for >= self.services.settings.idle_timeout:
            self._in_background(self.start_eviction())

    def release(self) -> None:
        """ROUTE-4."""
        self.services.fork_guard.check()
        self.door.refuse_own_wait()
        handoff = self._start_handoff()
        handoff.run()
        handoff.result(self.services.settings.handoff_wait())

    def start_eviction(self) -> Once[None] | None:
        """A handoff for the caller to run, if the tenant is idle."""
        with self.door.lock:
            return self._start_handoff() if self.door.is_idle() else None

    def retire(self) -> None:
        """Hand off, or else abandon and say why."""
        try:
            self.release()
        except BusyError:
            # Work that will not end is no reason to lose what was acknowledged before it.
            with suppress(TenureError):
                self.log.flush_all()
            raise
        finally:
            self.abandon()

    def abandon(self) -> None:
        """ROUTE-5."""
        self._end()

    # What the ledger, the log, the snapshots and the renewer report.

    def committed(self, changes: Changes) -> None:
        self.log.append(changes)
        if self.services.settings.rpo:
            self._background_flush.request()

    def ran_out_of_room(self, error: LimitError) -> None:
        self._emit("flush_failed", error)

    def tampered(self) -> None:
        self._in_background(self._start_handoff())

    def renewed(self, failure: TenureError | None) -> None:
        try:
            self.lease.check()
        except LeaseLostError as error:
            self.ledger.stop()
            self._in_background(Once(self.services.runtime, partial(self._end, "lost", error)))
        except TenantClosedError:
            pass
        except FencedError as error:
            self._emit("renew_failed", failure or error)
        else:
            self._emit("renew_failed" if failure else "renewed", failure)

    def _flush_failed(self, error: TenureError) -> None:
        self._emit("flush_failed", error)
        self._end_if_deposed(error)

    def _snapshot_ended(self, error: TenureError | None) -> None:
        self._emit("snapshot_failed" if error else "snapshot", error)
        self._end_if_deposed(error)

    def _end_if_deposed(self, error: TenureError | None) -> None:
        if isinstance(error, LeaseLostError | StoreMismatchError):
            self._end("lost", error)

    # The steps of a handoff and of the end.

    def _start_handoff(self) -> Once[None]:
        with self.door.lock:
            if not self.handoff:
                emptied = self.door.shut()
                self.handoff = Once(self.services.runtime, lambda: self._hand_off(emptied))
            return self.handoff

    def _hand_off(self, emptied: Signal) -> None:
        try:
            if not self._ended:
                self._drain(emptied)
            # Once ended this raises, if acknowledged writes went with the handle.
            if not self._ended or self.services.settings.rpo:
                self.log.flush_all()
            self.snapshots.heal()
        except BaseException:
            self._resume()
            raise
        if self._ended:
            return
        try:
            self.snapshots.finish()
            self.lease.release()
        except BaseException as error:
            self._end("release_failed", as_tenure_error(error))
            raise
        self._end("released")

    def _drain(self, emptied: Signal) -> None:
        if not emptied.wait(self.services.settings.drain_timeout):
            error = BusyError("work was still in flight after drain_timeout; the tenant is kept")
            self._emit("drain_timeout", error)
            raise error

    def _resume(self) -> None:
        if self.ledger.engine.stopped:
            self._end()  # there is nothing left to serve from
        with self.door.lock:
            self.handoff = None
            self.door.reopen()
            self.door.touch()

    def _end(self, kind: EventKind | None = None, error: TenureError | None = None) -> None:
        self.lease.abandon()
        self.log.close()
        self.ledger.stop()
        self.services.renewer.unwatch(self.lease)
        with self.door.lock:
            was_ended, self._ended = self._ended, True
        self._on_end(self)
        if was_ended:
            return
        self.door.wake_everybody()
        if kind:
            self._emit(kind, error)
        remove(self._folder)
        self.ledger.close()

    def _in_background(self, job: Once[None] | None) -> None:
        if job:
            self.services.handoffs.submit(job.run)

    def _emit(self, kind: EventKind, error: TenureError | None) -> None:
        self.services.events.emit(kind, self.key, self.lease.epoch, error)
