"""Points in a tenant's past: how one is named, which can be restored, and the timeline to each.

A user names a point by its position, by a time or by an age. The base says which segments and
snapshots belong to the history, and the listing says which of them are still there.
"""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from itertools import takewhile
from typing import NamedTuple

from tenure.copies import plan
from tenure.copies.encoding import Base
from tenure.copies.names import Kind, ObjectName
from tenure.copies.objects import TenantObjects
from tenure.copies.plan import HistoryTree, Snapshot, Span, Timeline
from tenure.copies.sealed import SealedObjects
from tenure.copies.storage import Storage
from tenure.errors import CopyDamagedError, UsageError
from tenure.lease.rules import ORIGIN, Position

When = str | tuple[int, int] | datetime | timedelta
"""A position, a time with its zone, an age, or the text of one of these."""

MAX_CHARS = 64
MAX_RANGES_IN_ERROR = 5

_POSITION = re.compile(r"(\d+):(\d+)", re.ASCII)
_AGE_PART = re.compile(r"(\d+(?:\.\d+)?)([smhd])", re.ASCII)
_AGE = re.compile(f"(?:{_AGE_PART.pattern})+", re.ASCII)
_UNIT_S = {"s": 1, "m": 60, "h": 3600, "d": 86_400}
_1970 = datetime(1970, 1, 1, tzinfo=UTC)
_MILLISECOND = timedelta(milliseconds=1)


# Naming a point.


def parse_when(when: When, now_ms: int) -> Position | int:
    """The position that `when` names, or else its time in milliseconds since 1970."""
    match _from_text(when) if isinstance(when, str) else when:
        case (int(epoch), int(sequence)):
            return Position(epoch, sequence)
        case timedelta() as age:
            return now_ms - age // _MILLISECOND
        case datetime() as time if time.utcoffset() is not None:
            return (time - _1970) // _MILLISECOND
        case datetime():
            # A guess would be hours off on a server that is not in the operator's zone.
            raise UsageError("the time needs its zone, such as Z or +02:00 at its end")
    raise UsageError(
        "a point is a position such as 3:17, a time such as 2031-05-04T09:30+02:00,"
        " or an age such as 15m or 1h30m"
    )


def _from_text(text: str) -> When | None:
    if len(text) > MAX_CHARS:
        return None
    if found := _POSITION.fullmatch(text):
        return int(found[1]), int(found[2])
    with suppress(ValueError, OverflowError):
        if _AGE.fullmatch(text):
            parts = _AGE_PART.findall(text)
            return timedelta(seconds=sum(float(count) * _UNIT_S[unit] for count, unit in parts))
        return datetime.fromisoformat(text)
    return None


def to_time(time_ms: int) -> datetime:
    return _1970 + time_ms * _MILLISECOND


def position_text(position: Position) -> str:
    return f"{position.epoch}:{position.sequence}"


def time_text(time: datetime) -> str:
    """The time in UTC, to the millisecond, so that a user can pass it back as a point."""
    return time.astimezone(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def point_text(position: Position, time: datetime) -> str:
    return f"{position_text(position)} ({time_text(time)})"


# Which points can be restored. These are pure functions of a history and a listing.


class RestorableRange(NamedTuple):
    """A part of a timeline with no copy missing from the listing. Users see it as a *period*."""

    timeline: Timeline
    left_ms: int | None
    """When its timeline became a branch. None for the current timeline."""
    hole: Position | None
    """The missing segment that ends it before its timeline ends, if there is one."""


def restorable_ranges(history: HistoryTree, listing: Iterable[ObjectName]) -> list[RestorableRange]:
    """OPS-1: the ranges of all branches and of the current timeline, oldest first."""
    manifests = [copy for copy in listing if not copy.is_chunk]
    snapshots = {Snapshot(c.position, c.time_ms) for c in manifests if c.kind is Kind.SNAPSHOT}

    def split(timeline: Timeline, left_ms: int | None) -> Iterator[RestorableRange]:
        """End a range at each missing segment. The next starts at the next listed snapshot."""
        ahead = [s for s in timeline.snapshots if s in snapshots or s.position == ORIGIN]
        for hole in plan.holes(timeline.spans, manifests):
            if not ahead:
                return
            if ahead[0].position < hole:
                part = cut(plan.timeline_from(ahead, timeline.spans), before(hole))
                ahead = ahead[len(part.snapshots) :]
                # The empty ledger has no object. If its first segment is gone, it was pruned.
                if end(part) != ORIGIN:
                    yield RestorableRange(part, left_ms, hole)
        if ahead:
            yield RestorableRange(plan.timeline_from(ahead, timeline.spans), left_ms, None)

    return [part for each in (*history.branches, (history.timeline, None)) for part in split(*each)]


def before(segment: Position) -> Position:
    """The position to cut at, to leave out this segment and keep everything earlier."""
    return Position(segment.epoch, segment.sequence - 1)


def end(timeline: Timeline) -> Position:
    """The position of the timeline's newest state."""
    segments = (Position(span.epoch, span.last) for span in timeline.spans)
    return max([timeline.snapshots[-1].position, *segments])


def has_segment(timeline: Timeline, at: Position) -> bool:
    return any(s.epoch == at.epoch and s.first <= at.sequence <= s.last for s in timeline.spans)


def holds(timeline: Timeline, at: Position) -> bool:
    """Whether the timeline has a segment or a snapshot at this position."""
    return has_segment(timeline, at) or any(
        snapshot.position == at for snapshot in timeline.snapshots
    )


def cut(timeline: Timeline, at: Position) -> Timeline:
    """The timeline with nothing past this position."""
    snapshots = (snapshot for snapshot in timeline.snapshots if snapshot.position <= at)
    return Timeline(tuple(snapshots), spans_through(timeline.spans, at))


def spans_through(spans: Iterable[Span], at: Position) -> tuple[Span, ...]:
    """The spans with no segment past this position."""
    return tuple(
        span._replace(last=min(span.last, at.sequence)) if span.epoch == at.epoch else span
        for span in spans
        if Position(span.epoch, span.first) <= at
    )


class RestorePoints:
    """One tenant's restorable points. It downloads segments where it needs their dates."""

    def __init__(
        self, storage: Storage, objects: TenantObjects, base: Base, listing: Iterable[ObjectName]
    ) -> None:
        self._storage = storage
        self.ranges = restorable_ranges(base.history, listing)
        self.sealed = SealedObjects(objects, base.data_key)

    def timeline_to(self, target: Position | int) -> Timeline:
        """The timeline that ends at a position, or at the last flush by a time in milliseconds."""
        for each in reversed(self.ranges):
            if isinstance(target, Position):
                if holds(each.timeline, target):
                    return cut(each.timeline, target)
            elif self._covers(each, target):
                return cut(each.timeline, self._position_at(each.timeline, target))
        held = "; ".join(map(self._describe, self.ranges[-MAX_RANGES_IN_ERROR:])) or "nothing"
        raise UsageError(f"that point is not in the tenant's history, which holds {held}")

    def time_ms(self, timeline: Timeline, position: Position) -> int:
        """When a position was written. With no readable segment, the previous snapshot's time."""
        if has_segment(timeline, position):
            with suppress(CopyDamagedError):
                return self._dated(position)[1]
        snapshots = cut(timeline, position).snapshots
        return next(s.time_ms for s in snapshots if s.position == snapshots[-1].position)

    def until_ms(self, restorable: RestorableRange) -> int | None:
        """The last time for which the range can restore the ledger. None if that is the present."""
        if restorable.hole:
            # Nobody knows when the missing segment was written, so stop at the one before it.
            return self.time_ms(restorable.timeline, end(restorable.timeline))
        return restorable.left_ms

    def _covers(self, restorable: RestorableRange, time_ms: int) -> bool:
        timeline, until_ms = restorable.timeline, self.until_ms(restorable)
        if until_ms is None:
            # The owner's clock may be ahead of this one.
            newest_ms = self.time_ms(timeline, end(timeline))
            until_ms = max(self._storage.runtime.wall_ms(), newest_ms)
        return timeline.snapshots[0].time_ms <= time_ms <= until_ms

    def _position_at(self, timeline: Timeline, time_ms: int) -> Position:
        """OPS-3: the last flush by that time. Clocks can step back, so a bisection would not do."""
        *_, (reached, _) = takewhile(lambda each: each.time_ms <= time_ms, timeline.snapshots)
        following = plan.positions(plan.spans_after(timeline.spans, reached))
        for position, written_ms in self._storage.fetches.map(self._dated, following):
            if written_ms > time_ms:
                break
            reached = position
        return reached

    def _dated(self, segment: Position) -> tuple[Position, int]:
        """Download a segment's manifest, and return the segment with its time."""
        return segment, self.sealed.get_segment(segment).header.time_ms

    def _describe(self, restorable: RestorableRange) -> str:
        timeline, until_ms = restorable.timeline, self.until_ms(restorable)
        (first, first_ms), last = timeline.snapshots[0], end(timeline)
        until = "now" if until_ms is None else time_text(to_time(until_ms))
        to = point_text(last, to_time(self.time_ms(timeline, last)))
        return f"{point_text(first, to_time(first_ms))} to {to}, until {until}"
