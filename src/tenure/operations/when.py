"""A point in a tenant's past, as the operations report it. copies/points.py finds such points.

`Point` is public, so it keeps this module: a pickle of one names it.
"""

from dataclasses import dataclass
from datetime import datetime

from tenure.copies.plan import Timeline
from tenure.copies.points import RestorePoints, end, point_text, to_time
from tenure.lease.rules import Position


@dataclass(frozen=True, slots=True)
class Point:
    """A flush or a snapshot, dated by its owner's clock."""

    position: Position
    time: datetime

    def __str__(self) -> str:
        return point_text(self.position, self.time)


def point_at(points: RestorePoints, timeline: Timeline, position: Position) -> Point:
    return Point(position, to_time(points.time_ms(timeline, position)))


def last_point(points: RestorePoints, timeline: Timeline) -> Point:
    return point_at(points, timeline, end(timeline))
