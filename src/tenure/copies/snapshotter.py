"""Storing one epoch's snapshots and merges, and deleting the copies that are no longer needed.

A snapshot keeps restores short, and lets old segments be deleted. One is due when the log has
outgrown the ledger, or when the ledger has changed and `snapshot_interval` has passed.
replica/snapshots.py schedules the work, and calls this file for one piece of it at a time.

Copies are deleted at two moments:

- An open *sweeps* once its base is stored and its lease renewed. It deletes the objects of earlier
  epochs that the base does not name (COPY-14).
- An owner *prunes* after a snapshot. It confirms its lease, drops from its history what neither a
  fallback nor `retain` needs, and deletes that (COPY-13).

Both are safe even if the owner is deposed halfway. The renewal or the confirm proves that any
successor acquires the lease later, and so finds the base or the snapshot that made the deleted
copies needless.
"""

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
"""A log up to this size restores quickly, so it does not count as outgrowing a small ledger."""

MAX_LOG_EPOCHS = 32
"""`MIN_LOG_BYTES` is waived for a log that spans this many epochs, as each slows a restore."""

SWEEP_S = 1.0
"""The time limit of a sweep, which delays the open. A later sweep or prune deletes the rest."""

# A prune lists all of the tenant's objects, which is costly. So it waits until it can drop at least
# one snapshot for every this many that it keeps.
_PRUNE_RATIO = 8


class Snapshotter:
    """Stores an owner's snapshots and merges, and tracks the history that says what to delete.

    `sealed_base` is this epoch's base as it was stored, kept for healing. `previous_base` is the
    epoch whose base it continues, which is never deleted.
    """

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
        # The log's `logged_bytes` at the newest snapshot. That count starts at 0 in each epoch, so
        # this starts below 0 to take in the segments that earlier epochs left.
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
        # `abs`, so that a snapshot dated far ahead by a wrong clock does not put off the next.
        age_ms = abs(self._runtime.wall_ms() - self._snapshot_ms)
        outgrown = uncovered > max(ledger_bytes, self._least_log_bytes)
        return outgrown or (uncovered > 0 and age_ms >= interval * 1000)

    def store(self, boundary: SegmentBoundary, image: Image) -> None:
        """Store a snapshot at `boundary`, whose segments must have been flushed."""
        snapshot = Snapshot(boundary.position, self._next_attempt_ms())
        self.sealed.put_snapshot(snapshot, boundary.tip, image, no_progress)
        # The history comes first, so that after an interrupt the snapshot is in it or is still due.
        timeline = self._history.timeline
        timeline = timeline._replace(snapshots=(*timeline.snapshots, snapshot))
        self._history = self._history._replace(timeline=timeline)
        self.backlog = Backlog(boundary.tip)
        self._covered_bytes = boundary.logged_bytes
        self._least_log_bytes = MIN_LOG_BYTES
        self._snapshot_ms = self._runtime.wall_ms()

    def merge(self, boundary: SegmentBoundary, image: Image) -> None:
        """COPY-21: store a merge that ends at `boundary`, whose segments must have been flushed."""
        run = self.backlog.next_merge()
        self.sealed.put_merge(boundary.position, self._next_attempt_ms(), run, image)
        self.backlog.add_merge(run, boundary.position)

    def heal_base(self) -> None:
        """COPY-25: if this epoch's base is changed or gone, put the original bytes back."""
        objects, name = self.sealed.objects, base_name(self._lease.epoch)
        with suppress(CopyDamagedError):
            if objects.get(name) == self._sealed_base:
                return
        # A successor may have deleted the base on purpose, to erase the data key that it holds.
        self._lease.confirm()
        objects.delete([name])
        objects.put(name, self._sealed_base)

    def _next_attempt_ms(self) -> int:
        """The time to put in the name of the next snapshot or merge."""
        # COPY-2: no two attempts may share a name, so the time rises even if the clock does not.
        self._attempt_ms = max(self._runtime.wall_ms(), self._attempt_ms + 1)
        return self._attempt_ms

    def prune(self, retain_ms: int | None = None) -> None:
        """Delete what is no longer needed. `retain_ms` overrides `retain` for this one prune."""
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
        """COPY-14: delete earlier epochs' garbage. A failure only wastes space, and is ignored."""
        doomed, now = self._garbage(listing), self._runtime.monotonic
        deadline = now() + SWEEP_S
        with suppress(TenureError):
            self.sealed.objects.delete(takewhile(lambda _: now() < deadline, doomed))

    def _garbage(self, listing: list[ObjectName]) -> list[str]:
        doomed = plan.garbage(listing, self._history, self._lease.epoch, self._previous_base)
        return [copy.name for copy in doomed]
