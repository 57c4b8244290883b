"""Reading and writing one tenant's objects in the copy store, in two layers.

`TenantObjects` moves bytes, and needs no key. It adds the tenant's prefix to each name, and tries a
read or a put again if no answer came. A put is safe to repeat because an owner never writes two
different contents under one name (COPY-2): if the name is taken by the same bytes, it succeeded.

`SealedObjects` moves pages. It cuts a copy into parts, seals each under the tenant's data key, and
stores the manifest last. A copy whose manifest is listed is therefore complete, and a restore
ignores chunks that have no manifest.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress

from tenure.calls import call_store, call_store_retrying
from tenure.copies import encoding, names
from tenure.copies.encoding import Header, Part, damaged, seal, unseal
from tenure.copies.merges import SegmentRun
from tenure.copies.plan import Snapshot
from tenure.copies.store import MAX_OBJECT_BYTES, CopyStore
from tenure.errors import LimitError, StoreMismatchError, StoreUnavailableError, TenureError
from tenure.ids import TenantKey
from tenure.lease.rules import Position
from tenure.pages import Changes, Image, Progress, no_progress


class TenantObjects:
    """One tenant's objects as bytes. Names are relative to its prefix, to keep tenants apart."""

    def __init__(self, store: CopyStore, key: TenantKey) -> None:
        self._store = store
        self.prefix = key.prefix

    def listing(self) -> list[names.ObjectName]:
        found = call_store_retrying(lambda: list(self._store.list(self.prefix)))
        return [copy for name in found if (copy := names.parse(name.removeprefix(self.prefix)))]

    def get(self, name: str) -> bytes:
        """The object's bytes. Raises `CopyDamagedError` if it is missing."""
        data = call_store_retrying(self._store.get, self.prefix + name)
        if data is None:
            raise damaged(self.prefix + name, "is missing")
        return data

    def put(self, name: str, data: bytes) -> None:
        whole = self.prefix + name
        if len(data) > MAX_OBJECT_BYTES:
            raise LimitError(f"{whole} would be over {MAX_OBJECT_BYTES} bytes; lower retain")
        # COPY-4: if the name is taken, an earlier try whose reply was lost may have stored it.
        if not call_store_retrying(self._store.put_if_absent, whole, data):
            self._require_same_bytes(whole, data)

    def _require_same_bytes(self, whole: str, data: bytes) -> None:
        """Raise unless the object that already has this name holds exactly `data`."""
        found = call_store_retrying(self._store.get, whole)
        if found is None:
            # A successor's sweep can delete it, so this is no sign of a second lease store.
            raise StoreUnavailableError(f"{whole} was deleted while it was stored; try again")
        if found != data:
            raise StoreMismatchError(
                f"another writer has stored {whole}; all replicas must share one lease store"
            )

    def delete(self, doomed: Iterable[str]) -> None:
        for name in doomed:
            call_store(self._store.delete, self.prefix + name)


class SealedObjects:
    """One tenant's segments, merges and snapshots, sealed under its data key."""

    def __init__(self, objects: TenantObjects, data_key: bytes) -> None:
        self.objects = objects
        self._data_key = data_key

    def seal_segment(
        self, position: Position, parent: Position, time_ms: int, changes: Changes
    ) -> list[tuple[str, bytes]]:
        """The name and bytes of each of the segment's objects, in the order to store them."""
        header = Header(parent, time_ms, changes.page_size, changes.page_count)
        bodies = encoding.bodies_of_changes(changes)
        return list(self._seal(names.segment_name(position), header, len(bodies), bodies))

    def put_snapshot(
        self, snapshot: Snapshot, parent: Position, image: Image, progress: Progress
    ) -> None:
        manifest = names.snapshot_name(*snapshot)
        header = Header(parent, snapshot.time_ms, image.page_size, image.page_count)
        self._put(manifest, header, encoding.bodies_of_image(image), progress)

    def put_merge(self, position: Position, time_ms: int, run: SegmentRun, image: Image) -> None:
        manifest = names.merge_name(position, time_ms, run.parent)
        header = Header(run.parent, time_ms, image.page_size, image.page_count)
        self._put(manifest, header, encoding.bodies_of_pages(image, run.pages), no_progress)

    def _put(
        self, manifest: str, header: Header, bodies: tuple[int, Iterator[bytes]], progress: Progress
    ) -> None:
        """Seal and upload one part at a time. `bodies` is the count of parts, and their bodies."""
        size = header.page_size * header.page_count
        sent: list[str] = []
        try:
            for name, data in self._seal(manifest, header, *bodies):
                sent.append(name)
                self.objects.put(name, data)
                progress(min(len(sent) * encoding.PART_BYTES, size), size)
        except BaseException:
            # Delete the chunks of a failed upload, unless the manifest was sent. It may then be
            # stored in spite of the error, and a successor may restore from it.
            if manifest not in sent:
                with suppress(TenureError):
                    self.objects.delete(sent)
            raise

    def get_part(self, name: str) -> Part:
        return encoding.decode_part(
            unseal(self._data_key, self.objects.prefix + name, self.objects.get(name))
        )

    def _seal(
        self, manifest: str, header: Header, count: int, bodies: Iterable[bytes]
    ) -> Iterator[tuple[str, bytes]]:
        """Each part's name and sealed bytes. COPY-2: the manifest comes last."""
        for number, body in enumerate(bodies):
            name = manifest if number == count - 1 else names.chunk_name(manifest, number)
            content = encoding.encode_part(header, number, body)
            yield name, seal(self._data_key, self.objects.prefix + name, content)
