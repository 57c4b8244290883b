"""ROUTE-8: when an open tenant stores snapshots and merges, one at a time, beside its commits."""

import math
from collections.abc import Callable
from contextlib import suppress

from tenure.calls import as_tenure_error
from tenure.copies.log import Log, SegmentBoundary
from tenure.copies.plan import KEPT_SNAPSHOTS
from tenure.copies.snapshotter import Snapshotter
from tenure.errors import BusyError, TenureError
from tenure.ledger.file import Ledger
from tenure.pages import Image
from tenure.replica.door import Door
from tenure.replica.services import Services
from tenure.waiting import STORE_WAIT_S, CoalescingTask, FairLock

RETRY_S = 5.0


class SnapshotScheduler:
    def __init__(
        self,
        services: Services,
        door: Door,
        ledger: Ledger,
        log: Log,
        snapshotter: Snapshotter,
        report: Callable[[TenureError | None], None],
    ) -> None:
        self._settings = services.settings
        self._runtime = services.runtime
        self._door = door
        self._ledger = ledger
        self._log = log
        self._snapshotter = snapshotter
        self._report = report
        self._turn = FairLock(self._runtime)
        self._chore = CoalescingTask(self._runtime, services.snapshots, self._catch_up_if_free)
        self._retry_at = -math.inf
        self._is_damaged = False

    def take(self, retain_ms: int | None = None) -> None:
        """Take a snapshot now, after any that is under way."""
        self._in_turn(lambda: self._snapshot(retain_ms))

    def note_damage(self) -> None:
        """COPY-25: the live ledger may be the only whole one, until it has healed the copies."""
        self._is_damaged = True

    def heal(self) -> None:
        """Return once no damage that is known of is left."""
        if self._is_damaged and not self._ledger.engine.stopped:
            self._in_turn(self._heal)

    def _in_turn(self, work: Callable[[], None]) -> None:
        self._door.refuse_own_wait()
        if not self._turn.acquire(STORE_WAIT_S):
            raise BusyError("an earlier snapshot of this tenant is still under way; try again")
        try:
            self._attempt(work)
        finally:
            self._turn.release()

    def tend(self) -> None:
        if self._due():
            self._chore.request()

    def finish(self) -> None:
        """Wait for one under way, store what is due, and keep the turn so that nothing follows."""
        if self._turn.acquire(STORE_WAIT_S):
            self._catch_up()

    def _catch_up_if_free(self) -> None:
        if self._turn.try_acquire():
            try:
                self._catch_up()
            finally:
                self._turn.release()

    def _catch_up(self) -> None:
        if work := self._due():
            with suppress(TenureError):  # the log holds every write without it
                self._attempt(work)

    def _due(self) -> Callable[[], None] | None:
        if self._ledger.engine.stopped or self._runtime.monotonic() < self._retry_at:
            return None
        if self._is_damaged:
            return self._heal
        log, interval = self._log, self._settings.snapshot_interval
        if self._snapshotter.is_due(log.logged_bytes, self._ledger.size_bytes, interval):
            return self._snapshot
        # A merge ends at a segment of its own epoch, and one new segment is enough for that.
        if log.uncut_segments and self._snapshotter.backlog.is_due(log.uncut_segments):
            return self._merge
        return None

    def _attempt(self, work: Callable[[], None]) -> None:
        try:
            work()
        except Exception as cause:
            error = as_tenure_error(cause)
            pause = min(RETRY_S, self._settings.snapshot_interval)
            self._retry_at = self._runtime.monotonic() + pause
            self._report(error)
            raise error  # noqa: B904 (it may be the cause itself)

    def _snapshot(self, retain_ms: int | None = None) -> None:
        self._store(self._snapshotter.store)
        self._snapshotter.prune(retain_ms)
        self._report(None)

    def _heal(self) -> None:
        self._snapshotter.heal_base()
        for _ in range(KEPT_SNAPSHOTS):
            self._store(self._snapshotter.store)
        self._is_damaged = False
        self._report(None)

    def _merge(self) -> None:
        self._store(self._snapshotter.merge)

    def _store(self, store: Callable[[SegmentBoundary, Image], None]) -> None:
        self._door.take_turn(self._settings.busy_timeout)
        try:
            image = self._ledger.pin()
            cut = self._log.cut()
        finally:
            self._door.give_turn()
        try:
            self._snapshotter.backlog.add_segments(cut.segments, cut.pages)
            self._log.flush(cut.position.sequence, self._log.failure)
            store(cut, image)
        finally:
            self._ledger.unpin()
