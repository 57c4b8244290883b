"""Every decision about copies, as pure functions: what to restore, what to keep, what to delete.

A tenant's history is a *timeline*: some snapshots, and every segment since the oldest of them. An
epoch's base records the timeline as that epoch found it, and is never updated. So a reader takes
the newest base, and adds what the listing shows of that base's own epoch (`continued`).

Deleting takes two steps. `trimmed` drops from a history what is no longer needed, and `garbage`
picks the listed objects that the trimmed history can do without. An owner judges by its own history
alone, and never picks an object of a later epoch, because it may have been deposed without knowing
it.
"""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from tenure.copies.names import Kind, ObjectName
from tenure.lease.rules import ORIGIN, LeaseRecord, Position, exists

KEPT_SNAPSHOTS = 2
"""A timeline keeps at least this many: the newest, and one to fall back to if that is damaged."""

# The kinds that make up the log.
_LOG = Kind.SEGMENT, Kind.PACK, Kind.MERGE
# Those of them that hold the segments themselves.
_HOLDERS = Kind.SEGMENT, Kind.PACK
# A stage of deletion that sorts after the merges' chunks, and so just before the packs.
_FIRST_SEGMENTS = Kind.MERGE, True


# Rules that only compare numbers. The z3 models run this very code on symbolic values.


def is_forgotten(epoch: int, floor: int) -> bool:
    """COPY-15: nothing at or below the floor is restored, and forget deletes nothing above it."""
    return epoch <= floor


def is_covered(segment: Position, snapshot: Position) -> bool:
    """COPY-13: whether the snapshot holds this segment, so that a restore from it skips it."""
    return segment <= snapshot


def is_earlier(epoch: int, own_epoch: int) -> bool:
    """COPY-11, COPY-14: an opener expects to find, and may sweep, only earlier epochs' objects."""
    return epoch < own_epoch


def is_unreported(segment_epoch: int, lease: LeaseRecord) -> bool:
    """COPY-11: whether a segment lies in an epoch that the row's watermark has not reached.

    An owner reports its epoch before it stores a segment, so such a row must be out of date.
    """
    return segment_epoch > lease.floor and segment_epoch > lease.watermark.epoch


def ends_before_watermark(head: Position, lease: LeaseRecord) -> bool:
    """COPY-10: whether the copies, which end at `head`, lack what an owner reported as stored."""
    return exists(lease) and head < lease.watermark


def is_past_retention(time_ms: int, now_ms: int, retain_ms: int) -> bool:
    """Whether `time_ms` is at least `retain_ms` ago.

    A time in the future counts as now, so that `retain=0` keeps nothing whatever the clocks say.
    """
    return max(now_ms - time_ms, 0) >= retain_ms


# Histories, and the rules applied to histories and listings.


class Snapshot(NamedTuple):
    """Identifies one snapshot. The one at `ORIGIN` is the empty ledger, and has no object."""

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
    """A timeline that an import, a rollback or a recovery left behind at the time `left_ms`."""

    timeline: Timeline
    left_ms: int


class HistoryTree(NamedTuple):
    """A tenant's current timeline, and the branches that are still kept, oldest first."""

    timeline: Timeline
    branches: tuple[Branch, ...] = ()


class PackIndex:
    """Finds the listed pack that holds a segment."""

    def __init__(self, listing: Iterable[ObjectName]) -> None:
        self._packs = sorted(copy for copy in listing if copy.kind is Kind.PACK)

    def holding(self, segment: Position) -> ObjectName | None:
        index = bisect_left(self._packs, segment, key=lambda pack: pack.position)
        is_held = index < len(self._packs) and self._packs[index].parent < segment
        return self._packs[index] if is_held else None


def span_of(copy: ObjectName) -> Span:
    """The segments that an object of the log holds. A merge counts as its last one."""
    epoch, last = copy.position
    return Span(epoch, copy.parent.sequence + 1 if copy.kind is Kind.PACK else last, last)


def base_to_continue(listing: Iterable[ObjectName], floor: int) -> int | None:
    """COPY-8: the highest epoch above the floor that has a base."""
    epochs = (copy.position.epoch for copy in listing if copy.kind is Kind.BASE)
    return max((epoch for epoch in epochs if not is_forgotten(epoch, floor)), default=None)


def unexpected_object(
    listing: Iterable[ObjectName], lease: LeaseRecord, own_epoch: int
) -> ObjectName | None:
    """COPY-11: an object that cannot exist if this lease store has seen every owner."""
    for copy in listing:
        if not is_earlier(copy.position.epoch, own_epoch):
            return copy
        if copy.kind in _LOG and is_unreported(copy.position.epoch, lease):
            return copy
    return None


def head_of(listing: Iterable[ObjectName], epoch: int | None) -> Position:
    """The highest position that an epoch has stored, or `ORIGIN` if it has stored nothing.

    A listing made during uploads may skip a segment. Segments are stored in order, so all below the
    highest one count, whether they are listed or not.
    """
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
            # The empty ledger has no object, so it counts as pruned once the first segment is.
            first = next(positions(spans), None)
            return any(span_of(c)[:2] == first for c in whole if c.kind in _HOLDERS)
        return snapshot in listed

    # The two newest are never pruned. If one is missing, that is damage, so it stays in the
    # timeline for the restore to find.
    older = filter(survives, snapshots[:-KEPT_SNAPSHOTS])
    return timeline_from((*older, *snapshots[-KEPT_SNAPSHOTS:]), spans)


def timeline_from(snapshots: Sequence[Snapshot], spans: Iterable[Span]) -> Timeline:
    """The timeline of these snapshots, with the segments that its oldest does not cover."""
    return Timeline(tuple(snapshots), tuple(spans_after(spans, snapshots[0].position)))


def positions(spans: Iterable[Span]) -> Iterator[Position]:
    """The position of each segment in these spans."""
    for span in spans:
        for sequence in range(span.first, span.last + 1):
            yield Position(span.epoch, sequence)


def holes(spans: Iterable[Span], listing: Iterable[ObjectName]) -> Iterator[Position]:
    """The segments of `spans` that the listing has neither by themselves nor in a pack."""
    stored = sorted(span_of(c) for c in listing if c.kind in _HOLDERS and not c.is_chunk)
    by_epoch = {epoch: list(group) for epoch, group in groupby(stored, lambda span: span.epoch)}
    for epoch, wanted, last in spans:
        for each in by_epoch.get(epoch, ()):
            yield from positions([Span(epoch, wanted, min(each.first - 1, last))])
            wanted = max(wanted, each.last + 1)
        yield from positions([Span(epoch, wanted, last)])


def spans_after(spans: Iterable[Span], snapshot: Position) -> Iterator[Span]:
    """The segments that a restore from this snapshot applies, in order."""
    for span in spans:
        if not is_covered(Position(span.epoch, span.last), snapshot):
            cut = is_covered(Position(span.epoch, span.first), snapshot)
            yield span._replace(first=snapshot.sequence + 1) if cut else span


def trimmed(history: HistoryTree, now_ms: int, retain_ms: int) -> HistoryTree:
    """COPY-13: the history without what neither a fallback nor `retain` needs."""
    snapshots = history.timeline.snapshots
    # A snapshot is needed to restore any time before the following one, so it is dropped only when
    # the following one is past retention. The search stops at the first that is not.
    kept = snapshots
    for index, following in enumerate(snapshots[1 : 1 - KEPT_SNAPSHOTS], 1):
        if is_past_retention(following.time_ms, now_ms, retain_ms):
            kept = snapshots[index:]
        elif following.time_ms <= now_ms:  # a future date comes from a wrong clock: keep looking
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
        """Whether to keep an object of an earlier epoch."""
        epoch, first, last = span_of(copy)
        if copy.kind in _LOG:
            return any(span.first <= last and first <= span.last for span in spans.get(epoch, ()))
        if copy.kind is Kind.MARKER:
            return epoch in spans or any(each.position.epoch == epoch for each in snapshots)
        if copy.kind is Kind.SNAPSHOT:
            return Snapshot(copy.position, copy.time_ms) in snapshots
        # An unknown object may be a newer version's. The previous base is kept as a spare, with
        # its notice.
        return copy.kind is Kind.UNKNOWN or epoch == previous_base

    def is_superseded(copy: ObjectName) -> bool:
        """Whether the oldest snapshot that is kept makes this object needless."""
        if copy.kind in _LOG:
            return is_covered(copy.position, oldest.position)
        return copy.kind is Kind.SNAPSHOT and Snapshot(copy.position, copy.time_ms) < oldest

    def is_garbage(copy: ObjectName) -> bool:
        if is_earlier(copy.position.epoch, own_epoch):
            return not is_named(copy)
        # This deletes only from the owner's own epoch. A later epoch's objects lie past every
        # snapshot of this history, so they are never superseded.
        return is_superseded(copy)

    return sorted(filter(is_garbage, listing))


def forgotten(listing: Iterable[ObjectName], floor: int) -> list[ObjectName]:
    """COPY-15: what a forget deletes."""
    return sorted(copy for copy in listing if is_forgotten(copy.position.epoch, floor))


def in_stages(doomed: Iterable[ObjectName]) -> Iterator[list[str]]:
    """COPY-28: the names in stages. A stage may go in any order, once all before it are gone."""

    def stage(copy: ObjectName) -> tuple[object, ...]:
        # `continued` offers the empty ledger until its first segment is gone. So each object that
        # may hold that one goes alone, oldest first, and before the rest of the log.
        if copy.kind in _HOLDERS and not copy.is_chunk and span_of(copy).first == 1:
            return *_FIRST_SEGMENTS, copy.position.epoch
        return copy.kind, copy.is_chunk

    for _, copies in groupby(sorted(sorted(doomed), key=stage), stage):
        yield [copy.name for copy in copies]
