"""Which parts of a history can be restored, as pure functions of it and of a listing."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from tenure.copies import plan
from tenure.copies.names import Kind, ObjectName
from tenure.copies.plan import HistoryTree, Snapshot, Span, Timeline
from tenure.lease.rules import ORIGIN, Position


class Stretch(NamedTuple):
    """A part of a timeline of which every manifest is listed."""

    timeline: Timeline
    left_ms: int | None
    """None for the timeline that the tenant goes on from."""
    hole: Position | None
    """The missing segment that ends it early."""


def stretches(history: HistoryTree, listing: Iterable[ObjectName]) -> list[Stretch]:
    """OPS-1: oldest first."""
    manifests = [copy for copy in listing if not copy.is_chunk]
    segments = {copy.position for copy in manifests if copy.kind is Kind.SEGMENT}
    snapshots = {Snapshot(c.position, c.time_ms) for c in manifests if c.kind is Kind.SNAPSHOT}

    def split(timeline: Timeline, left_ms: int | None) -> Iterator[Stretch]:
        ahead = [s for s in timeline.snapshots if s in snapshots or s.position == ORIGIN]
        for hole in (at for at in plan.positions(timeline.spans) if at not in segments):
            if not ahead:
                return
            if ahead[0].position < hole:
                part = cut(plan.timeline_from(ahead, timeline.spans), before(hole))
                ahead = ahead[len(part.snapshots) :]
                # The origin has no object to prune, so it is gone when its first segment is.
                if end(part) != ORIGIN:
                    yield Stretch(part, left_ms, hole)
        if ahead:
            yield Stretch(plan.timeline_from(ahead, timeline.spans), left_ms, None)

    return [part for each in (*history.branches, (history.timeline, None)) for part in split(*each)]


def before(segment: Position) -> Position:
    """A bound that leaves out this segment, and nothing earlier."""
    return Position(segment.epoch, segment.sequence - 1)


def end(timeline: Timeline) -> Position:
    """The position of the timeline's newest state."""
    segments = (Position(span.epoch, span.last) for span in timeline.spans)
    return max([timeline.snapshots[-1].position, *segments])


def has_segment(timeline: Timeline, at: Position) -> bool:
    return any(s.epoch == at.epoch and s.first <= at.sequence <= s.last for s in timeline.spans)


def holds(timeline: Timeline, at: Position) -> bool:
    return has_segment(timeline, at) or any(
        snapshot.position == at for snapshot in timeline.snapshots
    )


def cut(timeline: Timeline, at: Position) -> Timeline:
    """The timeline with nothing past this position."""
    snapshots = (snapshot for snapshot in timeline.snapshots if snapshot.position <= at)
    return Timeline(tuple(snapshots), spans_through(timeline.spans, at))


def spans_through(spans: Iterable[Span], at: Position) -> tuple[Span, ...]:
    return tuple(
        span._replace(last=min(span.last, at.sequence)) if span.epoch == at.epoch else span
        for span in spans
        if Position(span.epoch, span.first) <= at
    )
