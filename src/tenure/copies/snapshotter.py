"""One epoch's snapshots and merges, and the pruning that follows them."""

from contextlib import suppress
from itertools import takewhile

from tenure.copies import plan
from tenure.copies.encoding import Base
from tenure.copies.log import SegmentBoundary
from tenure.copies.merges import Backlog
from tenure.copies.names import ObjectName, base_name
from tenure.copies.objects import SealedObjects
from tenure.copies.plan import Snapshot
from tenure.errors import CopyDamagedError, TenureError
from tenure.lease.holder import TenantLease
from tenure.pages import Image, no_progress
from tenure.runtime import Runtime

MIN_LOG_BYTES = 4 << 20
"""A log below this restores quickly, however small the ledger."""

MAX_LOG_EPOCHS = 32
"""But not if it spans this many, as each costs a restore more than its pages do."""

SWEEP_S = 1.0
"""An open serves nobody while it sweeps, so it leaves the rest to the next open or prune."""

# A prune lists everything, so it waits until it can drop one part in this many.
_PRUNE_RATIO = 8


class Snapshotter:
    """Knows this owner's own history, which alone decides what may be deleted."""

    def __init__(
        self,
        sealed: SealedObjects,
        lease: TenantLease,
        runtime: Runtime,
        base: Base,
        sealed_base: bytes,
        previous_base: int | None,
        backlog: Backlog,
    ) -> None:
        self.sealed = sealed
        self._lease = lease
        self._runtime = runtime
        self._sealed_base = sealed_base
        self._history = base.history
        self._retain_ms = base.retain_ms
        self._previous_base = previous_base
        self._covered_bytes = -backlog.replayed_bytes
        self.backlog = backlog
        self._attempt_ms = base.time_ms
        newest = base.history.timeline.snapshots[-1]
        self._snapshot_ms = newest.time_ms
        epochs = len([*plan.spans_after(base.history.timeline.spans, newest.position)])
        self._least_log_bytes = MIN_LOG_BYTES if epochs < MAX_LOG_EPOCHS else 0

    def is_due(self, logged_bytes: int, ledger_bytes: int, interval: float) -> bool:
        """ROUTE-8: the log has outgrown the ledger, or holds a change and the interval is up."""
        uncovered = logged_bytes - self._covered_bytes
        # One dated far ahead, by a wrong clock, must not put the next one off until then.
        age_ms = abs(self._runtime.wall_ms() - self._snapshot_ms)
        outgrown = uncovered > max(ledger_bytes, self._least_log_bytes)
        return outgrown or (uncovered > 0 and age_ms >= interval * 1000)

    def store(self, cut: SegmentBoundary, image: Image) -> None:
        """Store a snapshot at `cut`, whose segments must have been flushed."""
        snapshot = Snapshot(cut.position, self._next_attempt())
        self.sealed.put_snapshot(snapshot, cut.tip, image, no_progress)
        self._covered_bytes = cut.logged_bytes
        self._least_log_bytes = MIN_LOG_BYTES
        self._snapshot_ms = self._runtime.wall_ms()
        self.backlog = Backlog(cut.tip)
        timeline = self._history.timeline
        timeline = timeline._replace(snapshots=(*timeline.snapshots, snapshot))
        self._history = self._history._replace(timeline=timeline)

    def merge(self, cut: SegmentBoundary, image: Image) -> None:
        """COPY-21: store a merge that ends at `cut`, whose segments must have been flushed."""
        run = self.backlog.next_merge()
        self.sealed.put_merge(cut.position, self._next_attempt(), run, image)
        self.backlog.add_merge(run, cut.position)

    def heal_base(self) -> None:
        """COPY-25: put back the very bytes that were stored, if they are changed or gone."""
        objects, name = self.sealed.objects, base_name(self._lease.epoch)
        with suppress(CopyDamagedError):
            if objects.get(name) == self._sealed_base:
                return
        # A successor may have deleted it on purpose, and the data key with it.
        self._lease.confirm()
        objects.delete([name])
        objects.put(name, self._sealed_base)

    def _next_attempt(self) -> int:
        # The time names the attempt, so it must rise even if the clock does not.
        self._attempt_ms = max(self._runtime.wall_ms(), self._attempt_ms + 1)
        return self._attempt_ms

    def prune(self, retain_ms: int | None = None) -> None:
        """With `retain_ms`, keep that much history this once, and not the usual."""
        # COPY-13: whoever acquires after this confirm lists the new snapshot.
        self._lease.confirm()
        retain_ms = self._retain_ms if retain_ms is None else retain_ms
        kept = plan.trimmed(self._history, self._runtime.wall_ms(), retain_ms)
        count = len(kept.timeline.snapshots)
        dropped = len(self._history.timeline.snapshots) - count
        if dropped * _PRUNE_RATIO >= count or kept.branches != self._history.branches:
            self._history = kept
            self.sealed.objects.delete(self._garbage(self.sealed.objects.listing()))

    def sweep(self, listing: list[ObjectName]) -> None:
        """COPY-14. What is left over costs only room, so it does not fail the open."""
        doomed, now = self._garbage(listing), self._runtime.monotonic
        deadline = now() + SWEEP_S
        with suppress(TenureError):
            self.sealed.objects.delete(takewhile(lambda _: now() < deadline, doomed))

    def _garbage(self, listing: list[ObjectName]) -> list[str]:
        doomed = plan.garbage(listing, self._history, self._lease.epoch, self._previous_base)
        return [copy.name for copy in doomed]
