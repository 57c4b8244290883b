"""Finding the newest ledger that can still be restored from copies that an open refuses."""

import hashlib
from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from tenure.copies import plan, points
from tenure.copies.names import ObjectName
from tenure.copies.objects import TenantObjects
from tenure.copies.plan import Timeline
from tenure.copies.points import RestorePoints
from tenure.copies.sealed import SealedObjects
from tenure.copies.storage import Storage
from tenure.errors import CopyDamagedError
from tenure.lease.rules import ORIGIN, LeaseRecord, Position, exists
from tenure.operations.lineage import NO_RECORD, Lineage, lineages
from tenure.operations.when import Point, last_point
from tenure.pages import Progress


class Salvaged(NamedTuple):
    """What can be saved of one possible history, and the newest flush that it loses, if any."""

    lineage: Lineage | None
    saved: Point | None
    lost_through: Position | None


class Salvage:
    """Tries each history that the tenant may have had. It writes to `path`, and changes no copy."""

    def __init__(
        self,
        storage: Storage,
        objects: TenantObjects,
        listing: Sequence[ObjectName],
        row: LeaseRecord,
        path: Path,
        progress: Progress,
    ) -> None:
        listing = [c for c in listing if not plan.is_forgotten(c.position.epoch, row.floor)]
        self._storage = storage
        self._objects = objects
        self._listing = listing
        self._row = row
        self._path = path
        self._progress = progress
        self.lineages = lineages(storage, objects, listing, row)

    def outcomes(self) -> list[Salvaged]:
        """One for each distinct ledger and loss. If there is only one, its ledger is at `path`."""
        by_content = {}
        possible: Sequence[Lineage | None] = self.lineages
        for salvaged in map(self.restore, possible or [None]):
            with self._path.open("rb") as file:
                content = hashlib.file_digest(file, "sha256").digest()
            by_content[content, salvaged.lost_through] = salvaged
        return list(by_content.values())

    def restore(self, lineage: Lineage | None) -> Salvaged:
        """Write the newest ledger that this history still gives, or else an empty one."""
        listing, row = self._listing, self._row
        reported = row.watermark if exists(row) else ORIGIN
        if lineage and lineage.epochs[0] != NO_RECORD:
            past = RestorePoints(self._storage, self._objects, lineage.found.base, listing)
            whole, newest = lineage.history.timeline, lineage.epochs[-1]
            if timeline := _restore_most(whole, partial(self._build, past.sealed)):
                head = plan.head_of(listing, newest)
                is_all = timeline == whole and not plan.ends_before_watermark(head, row)
                known = max(head, reported)
                return Salvaged(lineage, last_point(past, timeline), None if is_all else known)
        self._path.write_bytes(b"")
        return Salvaged(lineage, None, max([reported, *(copy.position for copy in listing)]))

    def _build(self, sealed: SealedObjects, timeline: Timeline) -> None:
        self._storage.restore(sealed, timeline, self._listing, self._path, self._progress)


def _restore_most(timeline: Timeline, build: Callable[[Timeline], object]) -> Timeline | None:
    """Restore the timeline up to its first bad segment, and return the part restored."""

    def fails(at: Position) -> bool:
        try:
            build(points.cut(timeline, at))
        except CopyDamagedError:
            return True
        return False

    if not fails(points.end(timeline)):
        return timeline
    for start, _ in reversed(timeline.snapshots):
        if not fails(start):
            # Only a restore shows a wrong checksum, so the segment is found by bisection.
            positions = [start, *plan.positions(plan.spans_after(timeline.spans, start))]
            reached = positions[bisect_left(positions, True, key=fails) - 1]
            most = points.cut(timeline, reached)
            build(most)
            return most
    return None
