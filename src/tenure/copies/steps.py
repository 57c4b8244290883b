"""Which objects a restore fetches after its snapshot, and what they cost. There is no I/O here.

A restore makes a request for each segment, which is slow if there are many. So it takes a
*shortcut* where it can: a pack's summary (COPY-21), or a merge, which format 1 had for this.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from tenure.copies.names import Kind, ObjectName
from tenure.copies.plan import Span
from tenure.lease.rules import Position

FETCH_COST = 128 << 10
"""A request for an object takes about as long as restoring this many bytes does (ROUTE-8)."""


class RestoreStep(NamedTuple):
    """One segment or shortcut that a restore applies, and how many segments it stands for."""

    position: Position
    segments: int
    shortcut: ObjectName | None


def restore_steps(
    spans: Sequence[Span], tip: Position, listing: Iterable[ObjectName]
) -> Iterator[RestoreStep]:
    """The copies to apply after `tip` to cover `spans`, with the longest shortcut at each step."""
    last = {span.epoch: span.last for span in spans}

    def is_usable(copy: ObjectName) -> bool:
        # One can end past the history, if that stops at an earlier point or its owner was deposed.
        epoch, sequence = copy.position
        return epoch in last and sequence <= last[epoch] and copy.parent < copy.position

    shortcuts = (c for c in listing if c.kind in (Kind.PACK, Kind.MERGE) and not c.is_chunk)
    # Of those that start at one parent, the longest is sorted last, and so is kept.
    longest = {copy.parent: copy for copy in sorted(filter(is_usable, shortcuts))}
    rest = deque(spans)
    while rest:
        epoch, first, _ = rest[0]
        # A merge may start in an earlier epoch. A pack is named within its own.
        shortcut = longest.get(tip) or longest.get(Position(epoch, first - 1))
        tip = shortcut.position if shortcut else Position(epoch, first)
        yield RestoreStep(tip, _take_through(rest, tip), shortcut)


def _take_through(spans: deque[Span], end: Position) -> int:
    """Remove the segments up to `end`, and return how many those were."""
    count = 0
    while (span := spans.popleft()).epoch != end.epoch:
        count += span.last - span.first + 1
    if end.sequence < span.last:
        spans.appendleft(span._replace(first=end.sequence + 1))
    return count + end.sequence - span.first + 1
