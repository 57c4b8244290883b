"""One tenant's segments, packs and snapshots as pages, sealed under its data key.

A copy is cut into parts, and its manifest is stored last. A copy whose manifest is listed is
therefore complete, and a restore ignores chunks that have no manifest.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache, partial

from tenure.copies import encoding, names
from tenure.copies.encoding import Header, PageRun, Part, seal, unseal
from tenure.copies.names import Kind, ObjectName
from tenure.copies.objects import TenantObjects
from tenure.copies.plan import Snapshot
from tenure.errors import CopyDamagedError, TenureError
from tenure.lease.rules import Position
from tenure.pages import Changes, Image, Progress, run_checksum

# Segments are read in order but several at once, so readers may be in two packs.
_CACHED_PACKS = 2
_MISMATCH = "the live ledger's checksum is not that of its commits, so the capture missed a change"


class ChecksumMismatchError(CopyDamagedError):
    """An image's pages do not give its checksum. `difference` is the XOR of the two."""

    def __init__(self, difference: int) -> None:
        super().__init__(_MISMATCH)
        self.difference = difference


class SealedSegment:
    """A segment's objects, each sealed once the one before it is stored (COPY-31)."""

    def __init__(self, seal_part: Callable[[int], tuple[str, bytes]], parts: int) -> None:
        self._seal_part = seal_part
        self.parts = parts
        self._current = 0, seal_part(0)

    def unsent(self) -> Iterator[tuple[str, bytes]]:
        """The name and bytes of each object that is not known to be stored, and of the manifest.

        COPY-4: a retry must send the same bytes, and sealing again would draw a new salt.
        """
        yield self._current[1]
        for number in range(self._current[0] + 1, self.parts):
            self._current = number, self._seal_part(number)
            yield self._current[1]

    def manifest(self) -> bytes:
        """Call this once all is stored."""
        return self._current[1][1]


class SealedObjects:
    """Seals and stores copies, and finds a segment whether or not it has been packed."""

    def __init__(self, objects: TenantObjects, data_key: bytes) -> None:
        self.objects = objects
        self._data_key = data_key
        self._cached_items = lru_cache(_CACHED_PACKS)(partial(_items_of, objects, data_key))

    # Writing.

    def seal_segment(
        self, position: Position, parent: Position, time_ms: int, changes: Changes
    ) -> SealedSegment:
        header = Header(parent, time_ms, changes.page_size, changes.page_count, changes.checksum)
        # A later commit may have shrunk the ledger, so leave out pages past its end.
        kept = [number for number in changes.pages if number <= changes.page_count]
        step = encoding.PART_BYTES // changes.page_size
        count = len(range(0, len(kept), step))

        def seal_part(number: int) -> tuple[str, bytes]:
            pages = kept[number * step : (number + 1) * step]
            runs = (encoding.run_of_page(changes, page) for page in pages)
            return self._seal(names.segment_name(position), header, number, count, runs)

        return SealedSegment(seal_part, count)

    def seal_pack(self, first: Position, segments: Sequence[bytes]) -> tuple[str, bytes]:
        """The name and bytes of a pack of these stored segments, which start at `first`."""
        positions = [Position(first.epoch, first.sequence + n) for n in range(len(segments))]
        parts = map(self._open, map(names.segment_name, positions), segments)
        content = encoding.encode_items([encoding.summarize(parts), *segments])
        name = names.pack_name(positions[-1], first.sequence)
        return name, seal(self._data_key, self.objects.prefix + name, content)

    def put_snapshot(
        self, snapshot: Snapshot, parent: Position, image: Image, progress: Progress
    ) -> None:
        """Seal and upload one part at a time. It raises if the image's checksum is wrong."""
        manifest, page_size = names.snapshot_name(*snapshot), image.page_size
        header = Header(parent, snapshot.time_ms, page_size, image.page_count, image.checksum)
        size = page_size * image.page_count
        offsets, unexplained = range(0, size, encoding.PART_BYTES), image.checksum
        sent: list[str] = []
        self.objects.send_to_archive(snapshot.position.epoch, manifest)
        try:
            for number, offset in enumerate(offsets):
                pages = image.read(min(encoding.PART_BYTES, size - offset), offset)
                run = PageRun(offset // page_size + 1, False, pages)
                unexplained ^= run_checksum(run.first_page, pages, page_size)
                name, data = self._seal(manifest, header, number, len(offsets), [run])
                # COPY-27: the segments that follow carry on from the wrong checksum, so they would
                # not fit this snapshot.
                if name == manifest and unexplained:
                    raise ChecksumMismatchError(unexplained)
                sent.append(name)
                self.objects.put(name, data)
                progress(offset + len(pages), size)
        except BaseException:
            # Delete the chunks of a failed upload, unless the manifest was sent. It may then be
            # stored in spite of the error, and a successor may restore from it.
            if manifest not in sent:
                with suppress(TenureError):
                    self.objects.delete(sent)
            raise

    def _seal(
        self, manifest: str, header: Header, number: int, count: int, runs: Iterable[PageRun]
    ) -> tuple[str, bytes]:
        """The name and sealed bytes of one of `count` parts. COPY-2: the manifest comes last."""
        name = manifest if number == count - 1 else names.chunk_name(manifest, number)
        content = encoding.encode_part(header, number, runs)
        return name, seal(self._data_key, self.objects.prefix + name, content)

    # Reading.

    def get_part(self, name: str) -> Part:
        return self._open(name, self.objects.get(name))

    def get_shortcut(self, copy: ObjectName) -> Part:
        """A merge's manifest, or a pack's summary. Reading a summary verifies the whole pack."""
        if copy.kind is Kind.MERGE:
            return self.get_part(copy.name)
        data = self.objects.get(copy.name)
        content = unseal(self._data_key, self.objects.prefix + copy.name, data)
        return encoding.decode_part(next(encoding.decode_items(content)), data)

    def get_segment(self, position: Position) -> Part:
        """The segment's manifest, from a pack if one holds it, or else from its own object."""
        name = names.segment_name(position)
        if pack := self.objects.packs.holding(position):
            try:
                return self._from_pack(pack, position)
            except CopyDamagedError:
                with suppress(CopyDamagedError):  # it may not have been deleted yet
                    return self.get_part(name)
                raise
        try:
            return self.get_part(name)
        except CopyDamagedError:
            if pack := self.objects.packed_meanwhile(position):
                return self._from_pack(pack, position)
            raise

    def _from_pack(self, pack: ObjectName, position: Position) -> Part:
        # The summary is item 0.
        data = self._cached_items(pack.name)[position.sequence - pack.parent.sequence]
        return self._open(names.segment_name(position), bytes(data))

    def _open(self, name: str, data: bytes) -> Part:
        return encoding.decode_part(unseal(self._data_key, self.objects.prefix + name, data), data)


def _items_of(objects: TenantObjects, data_key: bytes, pack: str) -> list[memoryview]:
    return list(encoding.decode_items(unseal(data_key, objects.prefix + pack, objects.get(pack))))
