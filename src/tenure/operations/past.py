"""A tenant's past: which points can be restored, and which one a time or a position means."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from itertools import takewhile

from tenure.copies import names, plan, points
from tenure.copies.encoding import Base
from tenure.copies.names import ObjectName
from tenure.copies.objects import SealedObjects, TenantObjects
from tenure.copies.plan import Timeline
from tenure.copies.points import Stretch
from tenure.errors import CopyDamagedError, UsageError
from tenure.lease.rules import Position
from tenure.operations.desk import Desk
from tenure.operations.when import Point, time_text, to_time

MAX_PERIODS_TOLD = 5


@dataclass(frozen=True, slots=True)
class Period:
    """Every flush from `first` to `last` can be restored."""

    first: Point
    last: Point
    until: datetime | None
    """When a rollback, an import or a hole ended it. None if the tenant goes on from it."""
    epochs: tuple[tuple[Point, Point], ...]
    """The first and last flush of each epoch that wrote."""
    snapshots: tuple[Point, ...]


class RestorePoints:
    def __init__(
        self, replica: Desk, objects: TenantObjects, base: Base, listing: Iterable[ObjectName]
    ) -> None:
        self._replica = replica
        self._stretches = points.stretches(base.history, listing)
        self.sealed = SealedObjects(objects, base.data_key)

    def periods(self) -> tuple[Period, ...]:
        return tuple(map(self._period, self._stretches))

    def timeline_to(self, target: Position | int) -> Timeline:
        """The timeline that ends at a position, or at the last flush by a time."""
        for stretch in reversed(self._stretches):
            if isinstance(target, Position):
                if points.holds(stretch.timeline, target):
                    return points.cut(stretch.timeline, target)
            elif self._spans(stretch, target):
                return points.cut(stretch.timeline, self._position_at(stretch.timeline, target))
        told = "; ".join(map(self._describe, self._stretches[-MAX_PERIODS_TOLD:])) or "nothing"
        raise UsageError(f"that point is not in the tenant's history, which holds {told}")

    def point(self, timeline: Timeline, position: Position) -> Point:
        return Point(position, to_time(self._time_ms(timeline, position)))

    def end_of(self, timeline: Timeline) -> Point:
        return self.point(timeline, points.end(timeline))

    def _period(self, stretch: Stretch) -> Period:
        timeline = stretch.timeline

        def ends(span: plan.Span) -> tuple[Point, Point]:
            first, last = (self.point(timeline, Position(span.epoch, at)) for at in span[1:])
            return first, last

        snapshots = tuple(Point(at, to_time(time_ms)) for at, time_ms in timeline.snapshots)
        until_ms = self._until_ms(stretch)
        until = None if until_ms is None else to_time(until_ms)
        epochs = tuple(self._replica.pool.map(ends, timeline.spans))
        return Period(snapshots[0], self.end_of(timeline), until, epochs, snapshots)

    def _describe(self, stretch: Stretch) -> str:
        position, time_ms = stretch.timeline.snapshots[0]
        until_ms = self._until_ms(stretch)
        until = "now" if until_ms is None else time_text(to_time(until_ms))
        return (
            f"{Point(position, to_time(time_ms))} to {self.end_of(stretch.timeline)}, until {until}"
        )

    def _spans(self, stretch: Stretch, time_ms: int) -> bool:
        until_ms = self._until_ms(stretch)
        if until_ms is None:
            # The owner's clock may be ahead of this one.
            newest_ms = self._time_ms(stretch.timeline, points.end(stretch.timeline))
            until_ms = max(self._replica.runtime.wall_ms(), newest_ms)
        return stretch.timeline.snapshots[0].time_ms <= time_ms <= until_ms

    def _until_ms(self, stretch: Stretch) -> int | None:
        if stretch.hole:
            # Nobody knows when the missing segment was written.
            return self._time_ms(stretch.timeline, points.end(stretch.timeline))
        return stretch.left_ms

    def _position_at(self, timeline: Timeline, time_ms: int) -> Position:
        """OPS-3. Clocks can step back, so this scans where it might bisect."""
        *_, (reached, _) = takewhile(
            lambda snapshot: snapshot.time_ms <= time_ms, timeline.snapshots
        )
        following = plan.positions(plan.spans_after(timeline.spans, reached))
        for position, written_ms in self._replica.pool.map(self._dated, following):
            if written_ms > time_ms:
                break
            reached = position
        return reached

    def _time_ms(self, timeline: Timeline, position: Position) -> int:
        """Where the segment is gone or damaged, the snapshot at or before it stands in."""
        if points.has_segment(timeline, position):
            with suppress(CopyDamagedError):
                return self._dated(position)[1]
        snapshots = points.cut(timeline, position).snapshots
        return next(s.time_ms for s in snapshots if s.position == snapshots[-1].position)

    def _dated(self, segment: Position) -> tuple[Position, int]:
        return segment, self.sealed.get_part(names.segment_name(segment)).header.time_ms
