"""Which segments to merge, and which merges a restore can use (COPY-21). There is no I/O here.

A restore makes a request for each segment, which is slow if there are many small ones. So after
`MIN_SEGMENTS` segments the owner stores a *merge*, with the newest version of each page that they
wrote. The segments stay stored, and a merge is only a shortcut past them.

Merges form levels, as in an LSM tree: where a level would get its `FAN_IN`th merge, one merge of
the next level is stored, which spans them all. So a page is uploaded once more for each level, and
a restore fetches fewer than `FAN_IN` merges of each.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from tenure.copies import names
from tenure.copies.names import Kind, ObjectName
from tenure.copies.plan import Span
from tenure.lease.rules import Position

MIN_SEGMENTS = 128
FAN_IN = 8


class RestoreStep(NamedTuple):
    """One segment or merge that a restore applies, and how many segments it stands for."""

    position: Position
    name: str
    segments: int
    is_merge: bool


class SegmentRun(NamedTuple):
    """Consecutive segments after `parent`: how many, and the numbers of the pages they wrote."""

    parent: Position
    segments: int
    pages: set[int]


def restore_steps(
    spans: Sequence[Span], tip: Position, listing: Iterable[ObjectName]
) -> Iterator[RestoreStep]:
    """The copies to apply after `tip` to cover `spans`, taking the longest merge at each step."""
    last = {span.epoch: span.last for span in spans}

    def is_usable(copy: ObjectName) -> bool:
        # A deposed owner's merge can end past the history that its successor's base names.
        epoch, sequence = copy.position
        return epoch in last and sequence <= last[epoch] and copy.parent < copy.position

    merges = (copy for copy in listing if copy.kind is Kind.MERGE and not copy.is_chunk)
    # Of the merges that start at one parent, the longest is sorted last, and so is kept.
    longest = {merge.parent: merge for merge in sorted(filter(is_usable, merges))}
    rest = deque(spans)
    while rest:
        merge = longest.get(tip)
        tip = merge.position if merge else Position(rest[0].epoch, rest[0].first)
        name = merge.name if merge else names.segment_name(tip)
        yield RestoreStep(tip, name, _take_through(rest, tip), is_merge=merge is not None)


def _take_through(spans: deque[Span], end: Position) -> int:
    """Remove the segments up to `end`, and return how many those were."""
    count = 0
    while (span := spans.popleft()).epoch != end.epoch:
        count += span.last - span.first + 1
    if end.sequence < span.last:
        spans.appendleft(span._replace(first=end.sequence + 1))
    return count + end.sequence - span.first + 1


class Backlog:
    """What a restore would apply after the newest snapshot: merges, then a tail of segments."""

    def __init__(self, tip: Position) -> None:
        self._merged: list[SegmentRun] = []
        self._tail = SegmentRun(tip, 0, set())
        self.replayed_bytes = 0
        """About how many bytes of segments the open found after the snapshot that it restored."""

    def is_due(self, more_segments: int) -> bool:
        """Whether the tail, with this many more segments, is long enough to merge."""
        return self._tail.segments + more_segments >= MIN_SEGMENTS

    def add_segments(self, count: int, pages: set[int]) -> None:
        self._tail.pages.update(pages)
        self._tail = self._tail._replace(segments=self._tail.segments + count)

    def add_replayed(self, step: RestoreStep, pages: set[int], page_size: int) -> None:
        """Record a segment or a merge that the restore has applied."""
        # A merge's segments are still stored, and each holds at least one page, so count that.
        self.replayed_bytes += max(len(pages), step.segments) * page_size
        self.add_segments(step.segments, pages)
        if step.is_merge:
            self.add_merge(self._tail, step.position)

    def next_merge(self) -> SegmentRun:
        """What to merge next: the tail, and the earlier merges of each level that it fills up."""
        run, earlier = self._tail, list(self._merged)
        while True:
            peers = []
            while earlier and _level(earlier[-1]) <= _level(run):
                peers.append(earlier.pop())
            if len(peers) + 1 < FAN_IN:
                return run
            segments = run.segments + sum(peer.segments for peer in peers)
            run = SegmentRun(
                peers[-1].parent, segments, run.pages.union(*(peer.pages for peer in peers))
            )

    def add_merge(self, run: SegmentRun, position: Position) -> None:
        """Record a merge that ends at `position`. It replaces the tail and the merges it spans."""
        self._merged = [*(each for each in self._merged if each.parent < run.parent), run]
        self._tail = SegmentRun(position, 0, set())


def _level(run: SegmentRun) -> int:
    """The run's level, given as the number of segments at which the next level begins."""
    reach = MIN_SEGMENTS
    while run.segments >= reach:
        reach *= FAN_IN
    return reach
