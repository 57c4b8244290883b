"""A period of a tenant's past that can be restored, as `history` reports it.

`Period` is public, so it keeps this module: a pickle of one names it.
"""

from dataclasses import dataclass
from datetime import datetime

from tenure.copies.plan import Span
from tenure.copies.points import RestorableRange, RestorePoints, to_time
from tenure.lease.rules import Position
from tenure.operations.when import Point, last_point, point_at
from tenure.waiting import Pool


@dataclass(frozen=True, slots=True)
class Period:
    """Every flush from `first` to `last` can be restored."""

    first: Point
    last: Point
    until: datetime | None
    """When a rollback, an import or a missing segment ended it. None for the current period."""
    epochs: tuple[tuple[Point, Point], ...]
    """The first and last flush of each epoch that wrote."""
    snapshots: tuple[Point, ...]


def period_of(points: RestorePoints, restorable: RestorableRange, fetches: Pool) -> Period:
    timeline = restorable.timeline

    def ends(span: Span) -> tuple[Point, Point]:
        first, last = (point_at(points, timeline, Position(span.epoch, at)) for at in span[1:])
        return first, last

    snapshots = tuple(Point(at, to_time(time_ms)) for at, time_ms in timeline.snapshots)
    until_ms = points.until_ms(restorable)
    until = None if until_ms is None else to_time(until_ms)
    epochs = tuple(fetches.map(ends, timeline.spans))
    return Period(snapshots[0], last_point(points, timeline), until, epochs, snapshots)
