"""Gathering an owner's flushed segments into packs (COPY-21).

Each flush stores an object, and a day of them would make every listing and restore slow. So the
owner keeps its small segments in memory, in *runs*, and replaces each run by one object:

1. Store the pack.
2. Confirm the lease. Any successor then acquires it later, and so lists the pack.
3. Delete the segments, in the background (garbage.py).

A run ends at a snapshot, so that a prune can drop its pack whole.
"""

from collections import deque
from contextlib import suppress

from tenure.copies import names
from tenure.copies.names import Kind, ObjectName
from tenure.copies.sealed import SealedObjects, SealedSegment
from tenure.copies.steps import FETCH_COST
from tenure.lease.holder import TenantLease
from tenure.lease.rules import Position
from tenure.pages import Changes
from tenure.runtime import Runtime

PACK_SEGMENTS = 256
"""A run this long is packed as soon as may be. This bounds what a takeover has to fetch."""
MIN_SEGMENTS = 16
"""A run that has ended is packed if it is this long."""
MAX_SEGMENT_BYTES = 128 << 10
# A run ends once it has passed either of these, which keeps its pack within 8 MiB.
MAX_STORED_BYTES = 2 << 20
MAX_PAGE_BYTES = 4 << 20
MAX_RUNS = 8
"""While packs cannot be stored, older runs than these are forgotten, and stay as they are."""


class SegmentRun:
    """Consecutive segments as they were stored, and the numbers of the pages that they changed."""

    first = 0

    def __init__(self) -> None:
        self.segments: list[bytes] = []
        self.stored_bytes = 0
        self.pages: set[int] = set()
        self.pack: tuple[str, bytes] | None = None


class Packer:
    """Packs one epoch's segments, and counts what a restore pays for them (ROUTE-8).

    `cost` is that of the log since the newest snapshot, which may have begun in earlier epochs.
    """

    def __init__(
        self, sealed: SealedObjects, lease: TenantLease, runtime: Runtime, cost: int
    ) -> None:
        self._sealed = sealed
        self._lease = lease
        self._lock = runtime.lock()
        self._ended: deque[SegmentRun] = deque(maxlen=MAX_RUNS)
        self._run = SegmentRun()
        self._added = self._cut_at = 0
        self.cost = cost
        self._cost_past_cut = 0

    def add(self, sequence: int, changes: Changes, segment: SealedSegment) -> None:
        """Take note of a flushed segment. It is safe to repeat."""
        with self._lock:
            if sequence <= self._added:
                return
            self._added, data = sequence, segment.manifest()
            is_small = segment.parts == 1 and len(data) <= MAX_SEGMENT_BYTES
            if not (is_small and self._continues(sequence, changes.page_size)):
                self._end_run()
                self._run.first = sequence
            run = self._run
            # A restore fetches a run as one object, and applies each of its pages once.
            fetches = 0 if run.segments else segment.parts
            pages = set(changes.pages) - run.pages
            cost = fetches * FETCH_COST + len(data) + len(pages) * changes.page_size
            self.cost += cost
            if sequence > self._cut_at:
                self._cost_past_cut += cost
            if is_small:
                run.pages |= pages
                run.stored_bytes += len(data)
                run.segments.append(data)

    def _continues(self, sequence: int, page_size: int) -> bool:
        """Whether this segment may join the current run."""
        run = self._run
        return (
            sequence == run.first + len(run.segments)
            and not run.first <= self._cut_at < sequence
            and run.stored_bytes < MAX_STORED_BYTES
            and len(run.pages) * page_size < MAX_PAGE_BYTES
        )

    def _end_run(self) -> None:
        run, self._run = self._run, SegmentRun()
        if len(run.segments) >= MIN_SEGMENTS:
            self._ended.append(run)

    def cut(self, sequence: int) -> None:
        """A snapshot is about to be taken at this segment, and no later one exists yet."""
        with self._lock:
            if self._added == self._cut_at < sequence:
                # `add` has yet to see the segment after the last cut, and would now miss that cut.
                self._end_run()
            self._cut_at, self._cost_past_cut = sequence, 0

    def cover(self) -> None:
        """The snapshot at the last `cut` is stored."""
        with self._lock:
            self.cost = self._cost_past_cut

    def discard_through(self, snapshot: Position) -> None:
        """Never pack what this snapshot covers, since a prune has deleted that."""

        def is_kept(run: SegmentRun) -> bool:
            return (self._lease.epoch, run.first) > snapshot

        with self._lock:
            self._ended = deque(filter(is_kept, self._ended), MAX_RUNS)
            if not is_kept(self._run):
                self._run = SegmentRun()

    def is_due(self, is_last_chance: bool) -> bool:
        return bool(self._ended) or self._is_long_enough(is_last_chance)

    def _is_long_enough(self, is_last_chance: bool) -> bool:
        return len(self._run.segments) >= (MIN_SEGMENTS if is_last_chance else PACK_SEGMENTS)

    def take_runs(self, is_last_chance: bool) -> list[SegmentRun]:
        """The runs to `store` now, oldest first."""
        with self._lock:
            if self._is_long_enough(is_last_chance):
                self._end_run()
            return list(self._ended)

    def store(self, run: SegmentRun) -> list[ObjectName]:
        """Steps 1 and 2. Returns the segments, which may then be deleted at any time."""
        epoch, objects = self._lease.epoch, self._sealed.objects
        # COPY-2: a retry must send the same bytes, and sealing again would draw a new salt.
        run.pack = run.pack or self._sealed.seal_pack(Position(epoch, run.first), run.segments)
        name, data = run.pack
        objects.put_notice(epoch)
        objects.send_to_archive(epoch, name)
        objects.put(name, data)
        self._lease.confirm()
        with self._lock, suppress(ValueError):  # newer runs may have pushed it out
            self._ended.remove(run)
        positions = (Position(epoch, run.first + n) for n in range(len(run.segments)))
        return [ObjectName(Kind.SEGMENT, at, names.segment_name(at), 0, False) for at in positions]
