"""Building a ledger's file from a timeline of copies.

A restore writes pages into a plain file, without SQLite:

1. Write the newest snapshot. If it is damaged, fall back to the one before it (COPY-9). That loses
   nothing, because the timeline has every segment since its oldest snapshot.
2. Apply each later segment in order: write its pages, and cut the file to its page count. Where a
   shortcut spans a run of segments, apply that instead (steps.py).
3. Check the file against the last copy's checksum (COPY-27).

Each segment and shortcut names its parent, the segment that it follows, and is refused unless the
file stands exactly there. So copies of different histories are never mixed, and a difference is
applied only once.

Downloads run ahead on a pool, by a bounded number of parts, so the ledger is never held in memory.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, NamedTuple

from tenure.copies import names
from tenure.copies.encoding import Header, Part, damaged, xor
from tenure.copies.names import Kind, ObjectName
from tenure.copies.plan import Snapshot, Span, Timeline, spans_after
from tenure.copies.sealed import SealedObjects
from tenure.copies.steps import FETCH_COST, RestoreStep, restore_steps
from tenure.errors import CopyDamagedError
from tenure.lease.rules import ORIGIN, Position
from tenure.pages import Progress, file_checksum
from tenure.waiting import Pool


class Restored(NamedTuple):
    """What a restore found on its way, which the new epoch needs to know."""

    tip: Position
    """The last segment that the file holds."""
    log_cost: int
    """What the copies after the snapshot cost to restore (ROUTE-8)."""
    checksum: int
    skipped: tuple[Snapshot, ...]
    """The damaged snapshots that it fell back past."""


def restore(
    sealed: SealedObjects,
    timeline: Timeline,
    path: Path,
    pool: Pool,
    progress: Progress,
    listing: Sequence[ObjectName] = (),
) -> Restored:
    """Write the timeline's newest state to `path`, falling back past damaged snapshots.

    `listing` serves only to find shortcuts. Without it, every segment is applied.
    """
    with path.open("w+b") as file:
        writer = _Writer(sealed, file, pool, progress)
        skipped: list[Snapshot] = []
        for snapshot in reversed(timeline.snapshots):
            try:
                tip = writer.start_from(snapshot)
            except CopyDamagedError:
                if snapshot == timeline.snapshots[0]:
                    raise
                skipped.append(snapshot)
            else:
                break
        spans = list(spans_after(timeline.spans, snapshot.position))
        try:
            replayed = writer.replay(spans, tip, listing)
        except CopyDamagedError:
            if not any(copy.kind in (Kind.PACK, Kind.MERGE) for copy in listing):
                raise
            # The damage may be in a shortcut, so start over and use only the segments.
            replayed = writer.replay(spans, writer.start_from(snapshot), ())
        return Restored(*replayed, tuple(skipped))


class _Writer:
    """Downloads copies, and writes their pages into one file."""

    def __init__(
        self, sealed: SealedObjects, file: IO[bytes], pool: Pool, progress: Progress
    ) -> None:
        self._sealed = sealed
        self._file = file
        self._pool = pool
        self._progress = progress
        self._last: tuple[str, Header] | None = None
        """The name and header of the copy that was applied last."""

    def start_from(self, snapshot: Snapshot) -> Position:
        """Replace the file's content with a snapshot. Returns the last segment that it holds."""
        # Truncate only if something was written. ext4 writes a file out as it is closed if it was
        # ever truncated to nothing, and that is slow.
        if self._file.tell():
            self._file.truncate(0)
        if snapshot.position == ORIGIN:
            return ORIGIN
        name = names.snapshot_name(*snapshot)
        manifest = self._sealed.get_part(name)
        size = manifest.header.page_size * manifest.header.page_count
        for _ in self._apply(name, manifest):
            self._progress(self._file.tell(), size)
        return manifest.header.parent

    def replay(
        self, spans: Sequence[Span], tip: Position, listing: Sequence[ObjectName]
    ) -> tuple[Position, int, int]:
        """Apply these segments to a file that stands at `tip`. Returns most of `Restored`."""

        def fetch(step: RestoreStep) -> tuple[RestoreStep, str, Part]:
            if step.shortcut:
                return step, step.shortcut.name, self._sealed.get_shortcut(step.shortcut)
            return step, names.segment_name(step.position), self._sealed.get_segment(step.position)

        cost = applied = done = 0
        total = sum(span.last - span.first + 1 for span in spans)
        for step, name, manifest in self._pool.map(fetch, restore_steps(spans, tip, listing)):
            if manifest.header.parent != tip:
                raise damaged(self._sealed.objects.prefix + name, "belongs to another history")
            for part in self._apply(name, manifest):
                applied += sum(len(run.data) for run in part.runs)
                cost += FETCH_COST + part.stored_bytes
            tip, done = step.position, done + step.segments
            # The total is an estimate: the remaining segments are assumed to be of average size.
            self._progress(applied, applied * total // done)
        return tip, cost + applied, self._checked_checksum()

    def _checked_checksum(self) -> int:
        """COPY-27: the file's checksum, which must be that of the last copy, if that has one."""
        if not self._last:
            return 0
        name, header = self._last
        self._file.flush()
        checksum = file_checksum(self._file.fileno(), header.page_size, header.page_count)
        if header.checksum not in (None, checksum):
            raise damaged(self._sealed.objects.prefix + name, "has another ledger's checksum")
        return checksum

    def _apply(self, name: str, manifest: Part) -> Iterator[Part]:
        """Write one copy's chunks and then its manifest, and yield each part once it is written."""
        chunks = (names.chunk_name(name, number) for number in range(manifest.number))
        for chunk in self._pool.map(self._sealed.get_part, chunks):
            if chunk.header != manifest.header:
                raise damaged(self._sealed.objects.prefix + name, "has another attempt's chunk")
            yield self._write(chunk)
        yield self._write(manifest)
        self._file.truncate(manifest.header.page_size * manifest.header.page_count)
        self._last = name, manifest.header

    def _write(self, part: Part) -> Part:
        for first_page, is_difference, data in part.runs:
            offset, pages = (first_page - 1) * part.header.page_size, data
            if is_difference:
                self._file.seek(offset)
                pages = xor(data, self._file.read(len(data)))
            self._file.seek(offset)
            self._file.write(pages)
        return part
