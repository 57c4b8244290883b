"""Building a ledger's file from a line of copies."""

from collections.abc import Iterator
from pathlib import Path
from typing import IO, NamedTuple

from tenure.copies import names
from tenure.copies.parts import Part
from tenure.copies.plan import Line, Snapshot, positions, spans_after
from tenure.copies.sealing import damaged
from tenure.copies.shelf import Archive
from tenure.errors import CopyDamagedError
from tenure.lease.rules import ORIGIN, Position
from tenure.pages import Progress
from tenure.waiting import Pool


class Restored(NamedTuple):
    tip: Position
    """The last segment that the file holds."""
    replayed_bytes: int
    skipped: tuple[Snapshot, ...]


def restore(archive: Archive, line: Line, path: Path, pool: Pool, progress: Progress) -> Restored:
    """Write the line's newest state to `path`, falling back past damaged snapshots."""
    with path.open("wb") as file:
        writer = _Writer(archive, file, pool, progress)
        skipped: list[Snapshot] = []
        for snapshot in reversed(line.snapshots):
            try:
                tip = writer.start_from(snapshot)
            except CopyDamagedError:
                if snapshot == line.snapshots[0]:
                    raise
                skipped.append(snapshot)
            else:
                break
        return Restored(*writer.replay(line, snapshot.position, tip), tuple(skipped))


class _Writer:
    def __init__(self, archive: Archive, file: IO[bytes], pool: Pool, progress: Progress) -> None:
        self._archive = archive
        self._file = file
        self._pool = pool
        self._progress = progress

    def start_from(self, snapshot: Snapshot) -> Position:
        """Make the file this snapshot. Returns the last segment that it holds."""
        self._file.truncate(0)
        if snapshot.position == ORIGIN:
            return ORIGIN
        name = names.snapshot_name(*snapshot)
        manifest = self._archive.get_part(name)
        size = manifest.header.page_size * manifest.header.page_count
        for _ in self._apply(name, manifest):
            self._progress(self._file.tell(), size)
        return manifest.header.parent

    def replay(self, line: Line, start: Position, tip: Position) -> tuple[Position, int]:
        """Apply the segments after `start`. Returns the last, and their size."""

        def fetch(position: Position) -> tuple[Position, Part]:
            return position, self._archive.get_part(names.segment_name(position))

        spans = list(spans_after(line.spans, start))
        total = sum(span.last - span.first + 1 for span in spans)
        replayed = 0
        fetched = self._pool.map(fetch, positions(spans))
        for done, (position, manifest) in enumerate(fetched, 1):
            name = names.segment_name(position)
            if manifest.header.parent != tip:
                raise damaged(self._archive.shelf.prefix + name, "belongs to another history")
            replayed += sum(self._apply(name, manifest))
            tip = position
            # The sizes of segments not yet fetched are taken to be like those so far.
            self._progress(replayed, replayed * total // done)
        return tip, replayed

    def _apply(self, name: str, manifest: Part) -> Iterator[int]:
        """Write one copy's pages, giving the size of each part when it is done."""
        chunks = (names.chunk_name(name, number) for number in range(manifest.number))
        for chunk in self._pool.map(self._archive.get_part, chunks):
            if chunk.header != manifest.header:
                raise damaged(self._archive.shelf.prefix + name, "has another attempt's chunk")
            yield self._write(chunk)
        yield self._write(manifest)
        self._file.truncate(manifest.header.page_size * manifest.header.page_count)

    def _write(self, part: Part) -> int:
        for first_page, pages in part.runs:
            self._file.seek((first_page - 1) * part.header.page_size)
            self._file.write(pages)
        return sum(len(pages) for _, pages in part.runs)
