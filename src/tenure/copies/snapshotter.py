"""Storing one epoch's snapshots, and deciding which copies are no longer needed.

A snapshot keeps restores short, and lets old segments be deleted. One is due when the log would
cost more to restore than the ledger, or when the ledger has changed and `snapshot_interval` has
passed. replica/snapshots.py schedules the work, and calls this file for one piece of it at a time.

Copies become garbage at two moments, and garbage.py deletes them:

- An open *sweeps* once its base is stored and its lease renewed. It deletes the objects of earlier
  epochs that the base does not name (COPY-14).
- An owner *prunes* after a snapshot. It confirms its lease, drops from its history what neither a
  fallback nor `retain` needs, and deletes that (COPY-13).

Both are safe even if the owner is deposed halfway. The renewal or the confirm proves that any
successor acquires the lease later, and so finds the base or the snapshot that made the deleted
copies needless.
"""

from contextlib import suppress

from tenure.copies import plan
from tenure.copies.encoding import Base
from tenure.copies.log import SegmentBoundary
from tenure.copies.names import ObjectName, base_name
from tenure.copies.packs import Packer
from tenure.copies.plan import Snapshot
from tenure.copies.sealed import SealedObjects
from tenure.errors import CopyDamagedError
from tenure.lease.holder import TenantLease
from tenure.pages import Image, no_progress
from tenure.runtime import Runtime

MIN_LOG_COST = 4 << 20
"""A log that costs up to this restores quickly, however small the ledger is."""

# A prune lists all of the tenant's objects, which is costly. So it waits until it can drop at least
# one snapshot for every this many that it keeps.
_PRUNE_RATIO = 8


class Snapshotter:
    """Stores an owner's snapshots, and tracks the history that says what to delete.

    `sealed_base` is this epoch's base as it was stored, kept for healing. `previous_base` is the
    epoch whose base it continues, which is never deleted. `log_cost` is what the restore paid
    after its snapshot.
    """

    def __init__(
        self,
        sealed: SealedObjects,
        lease: TenantLease,
        runtime: Runtime,
        base: Base,
        sealed_base: bytes,
        previous_base: int | None,
        log_cost: int,
    ) -> None:
        self.sealed = sealed
        self._lease = lease
        self._runtime = runtime
        self._sealed_base = sealed_base
        self._history = base.history
        self._retain_ms = base.retain_ms
        self._previous_base = previous_base
        self.packer = Packer(sealed, lease, runtime, log_cost)
        self._attempt_ms = base.time_ms
        self._snapshot_ms = base.history.timeline.snapshots[-1].time_ms

    def is_due(self, ledger_bytes: int, interval: float) -> bool:
        """ROUTE-8: the log has outgrown the ledger, or holds a change and the interval is up."""
        cost = self.packer.cost
        # `abs`, so that a snapshot dated far ahead by a wrong clock does not put off the next.
        age_ms = abs(self._runtime.wall_ms() - self._snapshot_ms)
        return cost > max(ledger_bytes, MIN_LOG_COST) or (cost > 0 and age_ms >= interval * 1000)

    def store(self, boundary: SegmentBoundary, image: Image) -> None:
        """Store a snapshot at `boundary`, whose segments must have been flushed."""
        snapshot = Snapshot(boundary.position, self._next_attempt_ms())
        self.sealed.put_snapshot(snapshot, boundary.tip, image, no_progress)
        # The history comes first, so that after an interrupt the snapshot is in it or is still due.
        timeline = self._history.timeline
        timeline = timeline._replace(snapshots=(*timeline.snapshots, snapshot))
        self._history = self._history._replace(timeline=timeline)
        self.packer.cover()
        self._snapshot_ms = self._runtime.wall_ms()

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
        """The time to put in the name of the next snapshot."""
        # COPY-2: no two attempts may share a name, so the time rises even if the clock does not.
        self._attempt_ms = max(self._runtime.wall_ms(), self._attempt_ms + 1)
        return self._attempt_ms

    def prune(self, retain_ms: int | None = None) -> list[ObjectName]:
        """Drop what is no longer needed, and return it. `retain_ms` overrides `retain` for now."""
        # COPY-13: whoever acquires after this confirm lists the new snapshot.
        self._lease.confirm()
        retain_ms = self._retain_ms if retain_ms is None else retain_ms
        kept = plan.trimmed(self._history, self._runtime.wall_ms(), retain_ms)
        count = len(kept.timeline.snapshots)
        dropped = len(self._history.timeline.snapshots) - count
        if dropped * _PRUNE_RATIO < count and kept.branches == self._history.branches:
            return []
        self.packer.discard_through(kept.timeline.snapshots[0].position)
        self._history = kept
        return self.garbage(self.sealed.objects.listing())

    def garbage(self, listing: list[ObjectName]) -> list[ObjectName]:
        return plan.garbage(listing, self._history, self._lease.epoch, self._previous_base)
