"""The lease store and the copy store together: what they hold of a tenant, and whether it agrees.

Each store is a check on the other. The lease row's *watermark* says how far the copies must reach,
which exposes a copy store that has lost objects. A copy from an epoch that the row does not know
of exposes a lease store that was replaced or rolled back.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, cast

from tenure.calls import call_store_retrying
from tenure.copies import encoding, names, plan
from tenure.copies.encoding import Base
from tenure.copies.garbage import Collector
from tenure.copies.names import Kind, ObjectName
from tenure.copies.objects import TenantObjects
from tenure.copies.plan import Span, Timeline
from tenure.copies.restore import Restored, restore
from tenure.copies.sealed import SealedObjects
from tenure.copies.store import CopyStore
from tenure.errors import (
    BusyError,
    CopyDamagedError,
    StoreMismatchError,
    TenantExistsError,
    UnknownTenantError,
)
from tenure.ids import TenantKey
from tenure.lease.rules import ORIGIN, LeaseRecord, Position, exists
from tenure.lease.store import LeaseStore
from tenure.pages import Progress
from tenure.runtime import Runtime
from tenure.waiting import Pool

MAX_READ_TRIES = 10

_FETCHES = 8
# What an owner stores as it packs.
_OF_PACKING = Kind.PACK, Kind.NOTICE, Kind.MARKER


class StoredHistory(NamedTuple):
    """A tenant's history as the copy store has it."""

    epoch: int
    """The newest epoch that has a base."""
    base: Base
    """That base, with its timeline continued to the newest segment listed."""


class Storage:
    """The stores, the wrapping keys (newest first), and the threads that fetch and delete."""

    def __init__(
        self,
        leases: LeaseStore,
        copies: CopyStore,
        archive: CopyStore | None,
        keys: Sequence[bytes],
        runtime: Runtime,
    ) -> None:
        self.leases = leases
        self.copies = copies
        self.archive = archive
        self.keys = keys
        self.runtime = runtime
        self.fetches = Pool(runtime, _FETCHES)
        self.collector = Collector(runtime)
        self.last_store_id = ""
        """What `store_id` last gave, for a caller that need not ask again."""

    def read_row(self, key: TenantKey) -> LeaseRecord:
        return call_store_retrying(self.leases.read, key.name)

    def store_id(self) -> str:
        """The lease store's id. Every base names it, so that a swapped store is noticed."""
        self.last_store_id = call_store_retrying(self.leases.identity)
        return self.last_store_id

    def objects(self, key: TenantKey) -> TenantObjects:
        return TenantObjects(self.copies, key, self.archive)

    def find_history(
        self, objects: TenantObjects, listing: list[ObjectName], row: LeaseRecord, own_epoch: int
    ) -> StoredHistory | None:
        """The history that `own_epoch` would continue, or None if the tenant has none."""
        store_id = self.store_id()
        epoch = newest_base(objects, listing, row, own_epoch)
        head = plan.head_of(listing, epoch)
        if plan.ends_before_watermark(head, row):
            raise CopyDamagedError(
                f"the copies under {objects.prefix} end at {tuple(head)}, but"
                f" {tuple(row.watermark)} was stored; check that this is the right copy store,"
                " restore it from a backup, or run `tenure recover`"
            )
        if epoch is None:
            return None
        name = names.base_name(epoch)
        base = encoding.decode_base(objects.get(name), objects.prefix + name, store_id, self.keys)
        history = base.history._replace(
            timeline=plan.continued(base.history.timeline, listing, head)
        )
        return StoredHistory(epoch, base._replace(history=history))

    def restore(
        self,
        sealed: SealedObjects,
        timeline: Timeline,
        listing: Sequence[ObjectName],
        path: Path,
        progress: Progress,
    ) -> Restored:
        return restore(sealed, timeline, path, self.fetches, progress, listing)

    def close(self) -> None:
        self.collector.close()
        self.fetches.close()


class CopiesView:
    """A tenant's row and listing as seen with no lease, so an owner may be changing both.

    `flushed` is how far this replica itself has stored the tenant. `Replica.read_consistently`
    uses the last two methods to decide whether what was read through a view can be trusted.
    """

    def __init__(
        self, storage: Storage, key: TenantKey, flushed: Position, must_exist: bool
    ) -> None:
        self.storage = storage
        self.key = key
        self.objects = storage.objects(key)
        self.row = with_own_flushes(storage.read_row(key), flushed)
        if must_exist:
            require_existing(key, self.row)
        # Listed after the row was read, so that it reaches at least to the row's watermark.
        self.listing = self._list_twice()
        self.objects.may_be_packed_meanwhile = True

    def _list_twice(self) -> list[ObjectName]:
        """COPY-30: a listing that has not missed both a new pack and the segments in it."""
        listing = self.objects.listing()
        for _ in range(MAX_READ_TRIES):
            later = self.objects.listing()
            new = [c for c in {*later} - {*listing} if not (c.is_chunk or c.kind is Kind.SEGMENT)]
            # A busy owner stores a pack every second, so starting over for each might never end.
            if all(copy.kind in _OF_PACKING for copy in new):
                return listing + new
            listing = later
        raise keeps_changing_error()

    def add_strays(self) -> None:
        """OPS-18: add what lies in the archive, if the markers that would lead there are lost."""
        if not any(copy.kind is Kind.MARKER for copy in self.listing):
            self.objects.lists_strays = True
            is_archived = self.objects.is_only_archived
            self.listing += [copy for copy in self.objects.listing() if is_archived(copy.name)]

    def find_history(self) -> StoredHistory | None:
        """What the next open would find. It raises what that open would raise."""
        return self.storage.find_history(self.objects, self.listing, self.row, self.row.epoch + 1)

    def existing(self) -> StoredHistory:
        """The same, for a tenant that must exist."""
        found = self.find_history()
        require_existing(self.key, self.row)
        # With a watermark and no base, `find_history` has raised already.
        return cast(StoredHistory, found)

    def restore(self, found: StoredHistory, path: Path, progress: Progress) -> Restored:
        """Write the newest ledger of that history to `path`."""
        sealed, history = SealedObjects(self.objects, found.base.data_key), found.base.history
        return self.storage.restore(sealed, history.timeline, self.listing, path, progress)

    def is_same_epoch(self) -> bool:
        """Whether no open, import or forget has begun or ended since the row was read."""
        now, then = self.storage.read_row(self.key), self.row
        is_same_lease = (now.epoch, now.floor) == (then.epoch, then.floor)
        return is_same_lease and now.watermark.epoch == then.watermark.epoch

    def is_unchanged(self) -> bool:
        """Whether nothing has happened since the listing, but packing and commits past its end."""
        newest = max((copy.position for copy in self.listing), default=ORIGIN)
        then, now = set(self.listing), set(self.objects.listing())

        def is_packing(copy: ObjectName) -> bool:
            if copy.kind is Kind.SEGMENT:
                return bool(self.objects.packs.holding(copy.position))
            return copy.kind in _OF_PACKING and copy in now

        changed = (copy for copy in then ^ now if not is_packing(copy))
        kinds = Kind.BASE, Kind.SNAPSHOT
        has_moved = any(copy.position <= newest or copy.kind in kinds for copy in changed)
        # The listing may have skipped what was stored while it ran, and packed since.
        gaps = plan.holes([Span(newest.epoch, 1, newest.sequence)], then)
        has_moved |= any(map(self.objects.packs.holding, gaps))
        return not has_moved and self.is_same_epoch()


def keeps_changing_error() -> BusyError:
    return BusyError(f"the tenant changed under {MAX_READ_TRIES} readings in a row; try again")


def newest_base(
    objects: TenantObjects, listing: Sequence[ObjectName], row: LeaseRecord, own_epoch: int
) -> int | None:
    """The epoch to continue. Raises if the listing shows that the lease store is behind."""
    if stray := plan.unexpected_object(listing, row, own_epoch):
        raise StoreMismatchError(
            f"{objects.prefix}{stray.name} is newer than the lease store knows of: that store was"
            " replaced or rolled back; use the one that these copies belong to, or run"
            " `tenure recover`"
        )
    return plan.base_to_continue(listing, row.floor)


def with_own_flushes(row: LeaseRecord, flushed: Position) -> LeaseRecord:
    """COPY-25: an owner knows how far the copies must reach before its next renewal reports it."""
    is_own = flushed.epoch == row.watermark.epoch
    return replace(row, watermark=max(row.watermark, flushed)) if is_own else row


def require_existing(key: TenantKey, row: LeaseRecord) -> None:
    if not exists(row):
        raise UnknownTenantError(f"there is no tenant {key.name}; check the ids and the store")


def require_absent(key: TenantKey, row: LeaseRecord) -> None:
    if exists(row):
        raise TenantExistsError(
            f"{key.name} already has a ledger; to replace it, pass replace=True or --replace"
        )
