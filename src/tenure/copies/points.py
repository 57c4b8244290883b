"""Which parts of a history can be restored, as pure functions of it and of a listing."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from tenure.copies import plan
from tenure.copies.names import Kind, ObjectName
from tenure.copies.plan import HistoryTree, Snapshot, Span, Timeline
from tenure.lease.rules import ORIGIN, Position


class Stretch(NamedTuple):
    """A part of a line of which every manifest is listed."""

    line: Timeline
    left_ms: int | None
    """None for the line that the tenant goes on from."""
    hole: Position | None
    """The missing segment that ends it early."""


def stretches(history: HistoryTree, listing: Iterable[ObjectName]) -> list[Stretch]:
    """OPS-1: oldest first."""
    manifests = [copy for copy in listing if not copy.is_chunk]
    segments = {copy.position for copy in manifests if copy.kind is Kind.SEGMENT}
    snapshots = {Snapshot(c.position, c.time_ms) for c in manifests if c.kind is Kind.SNAPSHOT}

    def split(line: Timeline, left_ms: int | None) -> Iterator[Stretch]:
        ahead = [s for s in line.snapshots if s in snapshots or s.position == ORIGIN]
        for hole in (at for at in plan.positions(line.spans) if at not in segments):
            if not ahead:
                return
            if ahead[0].position < hole:
                part = cut(plan.line_from(ahead, line.spans), before(hole))
                ahead = ahead[len(part.snapshots) :]
                # The origin has no object to prune, so it is gone when its first segment is.
                if end(part) != ORIGIN:
                    yield Stretch(part, left_ms, hole)
        if ahead:
            yield Stretch(plan.line_from(ahead, line.spans), left_ms, None)

    return [part for each in (*history.branches, (history.line, None)) for part in split(*each)]


def before(segment: Position) -> Position:
    """A bound that leaves out this segment, and nothing earlier."""
    return Position(segment.epoch, segment.sequence - 1)


def end(line: Timeline) -> Position:
    """The position of the line's newest state."""
    segments = (Position(span.epoch, span.last) for span in line.spans)
    return max([line.snapshots[-1].position, *segments])


def has_segment(line: Timeline, at: Position) -> bool:
    return any(s.epoch == at.epoch and s.first <= at.sequence <= s.last for s in line.spans)


def holds(line: Timeline, at: Position) -> bool:
    return has_segment(line, at) or any(snapshot.position == at for snapshot in line.snapshots)


def cut(line: Timeline, at: Position) -> Timeline:
    """The line with nothing past this position."""
    snapshots = (snapshot for snapshot in line.snapshots if snapshot.position <= at)
    return Timeline(tuple(snapshots), spans_through(line.spans, at))


def spans_through(spans: Iterable[Span], at: Position) -> tuple[Span, ...]:
    return tuple(
        span._replace(last=min(span.last, at.sequence)) if span.epoch == at.epoch else span
        for span in spans
        if Position(span.epoch, span.first) <= at
    )
