"""One tenant's objects as bytes, in the copy store and the archive. This needs no key.

`TenantObjects` adds the tenant's prefix to each name, and tries a read or a put again if no answer
came. A put is safe to repeat because an owner never writes two different contents under one name
(COPY-2): if the name is taken by the same bytes, it succeeded.
"""

from collections.abc import Iterable, Iterator, Sequence

from tenure.calls import call_store, call_store_retrying
from tenure.copies import names
from tenure.copies.archive import claim, has_claim, require_archive, require_claim
from tenure.copies.encoding import MAGIC, damaged
from tenure.copies.names import Kind, ObjectName
from tenure.copies.plan import PackIndex
from tenure.copies.store import MAX_OBJECT_BYTES, CopyStore
from tenure.errors import LimitError, StoreMismatchError, StoreUnavailableError
from tenure.ids import TenantKey
from tenure.lease.rules import Position


class TenantObjects:
    """Names are relative to the tenant's prefix, to keep tenants apart.

    It learns from each listing which objects lie in the archive, and which segments in packs.
    """

    def __init__(self, store: CopyStore, key: TenantKey, archive: CopyStore | None = None) -> None:
        self._store = store
        self._archive = archive
        self.prefix = key.prefix
        self.packs = PackIndex(())
        self.may_be_packed_meanwhile = False
        """Set by a reader with no lease (COPY-30)."""
        self.lists_strays = False
        """Whether to list the archive with no marker too, for a late upload or a lost marker."""
        self._archived: dict[str, CopyStore] = {}
        """The archive, by the name of each manifest that was listed or put there."""
        self._in_both: set[str] = set()
        """As after a move that has made the old copy store the archive."""
        self._archive_ids: set[str] = set()
        """Those that its markers name. There is at most one."""
        self._claimed_id: str | None = None

    def listing(self) -> list[ObjectName]:
        """COPY-29: the copy store comes first, because segments move from there to the archive."""
        found, archive = self._list(self._store), self._archive
        if wanted := {names.archive_id_in(copy) for copy in found if copy.kind is Kind.MARKER}:
            archive = require_archive(archive, wanted, self.prefix)
            self._archive_ids = wanted
        if archive is not None and (wanted or self._may_have_strays(archive)):
            archived = self._list(archive)
            # Added to, because other threads may list at the same time, and end in any order.
            self._archived |= {names.manifest_of(copy.name): archive for copy in archived}
            self._in_both = {copy.name for copy in {*found} & {*archived}}
            found = list({*found, *archived})
        self.packs = PackIndex(found)
        return found

    def _may_have_strays(self, archive: CopyStore) -> bool:
        return self.lists_strays and has_claim(archive, self._store)

    def _list(self, store: CopyStore) -> list[ObjectName]:
        found = call_store_retrying(lambda: list(store.list(self.prefix)))
        return [copy for name in found if (copy := names.parse(name.removeprefix(self.prefix)))]

    def packed_meanwhile(self, segment: Position) -> ObjectName | None:
        """COPY-30: the pack that has replaced a segment since the listing, if there can be one."""
        pack = PackIndex(self.listing() if self.may_be_packed_meanwhile else ()).holding(segment)
        if not pack:  # it is really lost, which fails the reading, so do not list again for each
            self.may_be_packed_meanwhile = False
        return pack

    def _store_of(self, name: str) -> CopyStore:
        return self._archived.get(names.manifest_of(name), self._store)

    def is_only_archived(self, name: str) -> bool:
        return names.manifest_of(name) in self._archived and name not in self._in_both

    def by_store(self, wanted: Sequence[str]) -> Iterator[tuple[CopyStore, list[str]]]:
        """For a deletion: each store, with the whole names of those objects that lie in it."""
        yield self._store, [self.prefix + n for n in wanted if not self.is_only_archived(n)]
        archived = [self.prefix + n for n in wanted if names.manifest_of(n) in self._archived]
        if self._archive is not None and archived:
            require_claim(self._archive, self._store)
            yield self._archive, archived

    def get(self, name: str) -> bytes:
        """The object's bytes. Raises `CopyDamagedError` if it is missing."""
        data = call_store_retrying(self._store_of(name).get, self.prefix + name)
        if data is None:
            raise damaged(self.prefix + name, "is missing")
        return data

    def send_to_archive(self, epoch: int, manifest: str) -> None:
        """Have this pack or snapshot put in the archive, if there is one."""
        if (archive := self._archive) is not None:
            # Each time, or an archive that was swapped or unmounted would swallow the object.
            if self._archive_ids:
                require_archive(archive, self._archive_ids, self.prefix)
            archive_id = self._claimed_id = self._claimed_id or claim(archive, self._store)
            self._archive_ids = {archive_id}
            self.put_notice(epoch)
            # COPY-29: the marker comes first, so that whoever must find the object looks there.
            self._ensure(names.marker_name(epoch, archive_id), archive_id.encode())
            self._archived[manifest] = archive

    def put_notice(self, epoch: int) -> None:
        """COPY-20: call this before the epoch stores what a reader of format 1 cannot see."""
        self._ensure(names.notice_name(epoch), MAGIC)

    def _ensure(self, name: str, data: bytes) -> None:
        """Put an object of which only the name matters. Each time, since it may have been lost."""
        call_store_retrying(self._store.put_if_absent, self.prefix + name, data)

    def note_deleted(self, deleted: Iterable[ObjectName]) -> None:
        """So that an owner's memory does not grow with its packs."""
        for copy in deleted:
            self._archived.pop(copy.name, None)

    def put(self, name: str, data: bytes) -> None:
        store, whole = self._store_of(name), self.prefix + name
        if len(data) > MAX_OBJECT_BYTES:
            raise LimitError(f"{whole} would be over {MAX_OBJECT_BYTES} bytes; lower retain")
        # COPY-4: if the name is taken, an earlier try whose reply was lost may have stored it.
        if not call_store_retrying(store.put_if_absent, whole, data):
            _require_same_bytes(store, whole, data)

    def delete(self, doomed: Sequence[str]) -> None:
        """For a few objects. garbage.py deletes many."""
        for store, whole in self.by_store(doomed):
            delete_each(store, whole)


def delete_each(store: CopyStore, whole_names: Iterable[str]) -> None:
    for name in whole_names:
        call_store(store.delete, name)


def _require_same_bytes(store: CopyStore, whole: str, data: bytes) -> None:
    """Raise unless the object that already has this name holds exactly `data`."""
    found = call_store_retrying(store.get, whole)
    if found is None:
        # A successor's sweep can delete it, so this is no sign of a second lease store.
        raise StoreUnavailableError(f"{whole} was deleted while it was stored; try again")
    if found != data:
        raise StoreMismatchError(
            f"another writer has stored {whole}; all replicas must share one lease store"
        )
