"""Every decision about copies, as pure functions: what to restore, what to keep, what to delete.

The first part compares numbers only, and z3 runs it symbolically. The second applies it to lists.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from tenure.copies.names import Kind, ObjectName
from tenure.lease.rules import ORIGIN, LeaseRecord, Position, exists

KEPT_SNAPSHOTS = 2
"""The newest, and one to fall back to."""

# A merge lives as long as its last segment.
_LOG = Kind.SEGMENT, Kind.MERGE


def is_forgotten(epoch: int, floor: int) -> bool:
    """COPY-15: nothing at or below the floor is restored, and forget deletes nothing above it."""
    return epoch <= floor


def is_covered(segment: Position, snapshot: Position) -> bool:
    """COPY-13: a restore from this snapshot does not need this segment."""
    return segment <= snapshot


def is_earlier(epoch: int, own_epoch: int) -> bool:
    """COPY-11, COPY-14: all that an opener may find, and all that it may sweep."""
    return epoch < own_epoch


def is_unreported(segment_epoch: int, lease: LeaseRecord) -> bool:
    """COPY-11: an owner reports its epoch before its first segment, so the row is behind."""
    return segment_epoch > lease.floor and segment_epoch > lease.watermark.epoch


def falls_short(head: Position, lease: LeaseRecord) -> bool:
    """COPY-10: an owner has reported more than the copies hold."""
    return exists(lease) and head < lease.watermark


def is_past_retention(time_ms: int, now_ms: int, retain_ms: int) -> bool:
    """A time in the future counts as now, so that `retain=0` keeps nothing whatever the clocks."""
    return max(now_ms - time_ms, 0) >= retain_ms


class Snapshot(NamedTuple):
    """At `ORIGIN` it is the empty ledger, and has no object."""

    position: Position
    time_ms: int


class Span(NamedTuple):
    """The segments `first` to `last` of one epoch."""

    epoch: int
    first: int
    last: int


class Timeline(NamedTuple):
    """An unbroken history: snapshots, and every segment since the oldest. Both oldest first."""

    snapshots: tuple[Snapshot, ...]
    spans: tuple[Span, ...] = ()


class Branch(NamedTuple):
    """A timeline that a replace or a rollback left."""

    timeline: Timeline
    left_ms: int


class HistoryTree(NamedTuple):
    timeline: Timeline
    branches: tuple[Branch, ...] = ()


def base_to_continue(listing: Iterable[ObjectName], floor: int) -> int | None:
    """COPY-8: the highest epoch above the floor that has a base."""
    epochs = (copy.position.epoch for copy in listing if copy.kind is Kind.BASE)
    return max((epoch for epoch in epochs if not is_forgotten(epoch, floor)), default=None)


def out_of_place(
    listing: Iterable[ObjectName], lease: LeaseRecord, own_epoch: int
) -> ObjectName | None:
    """COPY-11: an object that cannot exist if this lease store has seen every owner."""
    for copy in listing:
        if not is_earlier(copy.position.epoch, own_epoch):
            return copy
        if copy.kind is Kind.SEGMENT and is_unreported(copy.position.epoch, lease):
            return copy
    return None


def head_of(listing: Iterable[ObjectName], epoch: int | None) -> Position:
    """How far an epoch got. A listing made during uploads may have holes; its highest counts."""
    whole = (c.position for c in listing if c.position.epoch == epoch and not c.is_chunk)
    return max(whole, default=ORIGIN)


def continued(timeline: Timeline, listing: Sequence[ObjectName], head: Position) -> Timeline:
    """A base's timeline, with what its own epoch has added, and without what it has pruned."""
    whole = [copy for copy in listing if not copy.is_chunk]
    listed = {Snapshot(c.position, c.time_ms) for c in whole if c.kind is Kind.SNAPSHOT}
    added = {snapshot for snapshot in listed if snapshot.position.epoch == head.epoch}
    snapshots = sorted({*timeline.snapshots, *added})
    spans = (
        (*timeline.spans, Span(head.epoch, 1, head.sequence)) if head.sequence else timeline.spans
    )

    def survives(snapshot: Snapshot) -> bool:
        if snapshot.position == ORIGIN:
            first = next(positions(spans), None)
            return any(c.kind is Kind.SEGMENT and c.position == first for c in whole)
        return snapshot in listed

    # The newest are never pruned. If one is missing, the restore must find that out.
    older = filter(survives, snapshots[:-KEPT_SNAPSHOTS])
    return timeline_from((*older, *snapshots[-KEPT_SNAPSHOTS:]), spans)


def timeline_from(snapshots: Sequence[Snapshot], spans: Iterable[Span]) -> Timeline:
    """The timeline of these snapshots, with the segments that its oldest does not cover."""
    return Timeline(tuple(snapshots), tuple(spans_after(spans, snapshots[0].position)))


def positions(spans: Iterable[Span]) -> Iterator[Position]:
    for span in spans:
        for sequence in range(span.first, span.last + 1):
            yield Position(span.epoch, sequence)


def spans_after(spans: Iterable[Span], snapshot: Position) -> Iterator[Span]:
    """What a restore from this snapshot applies, in order."""
    for span in spans:
        if not is_covered(Position(span.epoch, span.last), snapshot):
            cut = is_covered(Position(span.epoch, span.first), snapshot)
            yield span._replace(first=snapshot.sequence + 1) if cut else span


def trimmed(history: HistoryTree, now_ms: int, retain_ms: int) -> HistoryTree:
    """COPY-13: without what neither a fallback nor `retain` needs."""
    snapshots = history.timeline.snapshots
    # A snapshot serves the time up to the next one.
    kept = snapshots
    for index, following in enumerate(snapshots[1 : 1 - KEPT_SNAPSHOTS], 1):
        if is_past_retention(following.time_ms, now_ms, retain_ms):
            kept = snapshots[index:]
        elif following.time_ms <= now_ms:  # a date still to come is a wrong clock's: look past it
            break
    branches = (b for b in history.branches if not is_past_retention(b.left_ms, now_ms, retain_ms))
    return HistoryTree(timeline_from(kept, history.timeline.spans), tuple(branches))


def garbage(
    listing: Iterable[ObjectName], history: HistoryTree, own_epoch: int, previous_base: int | None
) -> list[ObjectName]:
    """COPY-13, COPY-14: what the owner of this history may delete, in the order to do so."""
    timelines = [history.timeline, *(branch.timeline for branch in history.branches)]
    snapshots = {snapshot for timeline in timelines for snapshot in timeline.snapshots}
    spans: dict[int, list[Span]] = {}
    for timeline in timelines:
        for span in timeline.spans:
            spans.setdefault(span.epoch, []).append(span)
    oldest = history.timeline.snapshots[0]

    def is_named(copy: ObjectName) -> bool:
        epoch, sequence = copy.position
        if copy.kind in _LOG:
            return any(span.first <= sequence <= span.last for span in spans.get(epoch, ()))
        if copy.kind is Kind.SNAPSHOT:
            return Snapshot(copy.position, copy.time_ms) in snapshots
        return copy.kind is Kind.UNKNOWN or epoch == previous_base

    def is_superseded(copy: ObjectName) -> bool:
        if copy.kind in _LOG:
            return is_covered(copy.position, oldest.position)
        return copy.kind is Kind.SNAPSHOT and Snapshot(copy.position, copy.time_ms) < oldest

    def is_garbage(copy: ObjectName) -> bool:
        if is_earlier(copy.position.epoch, own_epoch):
            return not is_named(copy)
        # A higher epoch lies past every snapshot of this history, so it is never superseded.
        return is_superseded(copy)

    return sorted(filter(is_garbage, listing))


def forgotten(listing: Iterable[ObjectName], floor: int) -> list[ObjectName]:
    """COPY-15: what forget deletes. Bases go first, and the data key with them."""
    return sorted(copy for copy in listing if is_forgotten(copy.position.epoch, floor))
