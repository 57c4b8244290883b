"""The protocols that begin and end a tenant's epochs: open, import, export and forget."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, TypeVar

from tenure.calls import as_tenure_error, call_store_retrying
from tenure.copies import encoding, names, plan
from tenure.copies.encoding import Base, new_data_key
from tenure.copies.merges import Backlog
from tenure.copies.names import ObjectName
from tenure.copies.objects import SealedObjects, TenantObjects
from tenure.copies.plan import Branch, HistoryTree, Snapshot, Timeline
from tenure.copies.restore import restore
from tenure.copies.snapshotter import Snapshotter
from tenure.copies.storage import StoredHistory, base_epoch, find_history, with_own_flushes
from tenure.copies.store import CopyStore
from tenure.errors import (
    BusyError,
    CopyDamagedError,
    OutcomeUnknownError,
    StoreMismatchError,
    UnknownTenantError,
)
from tenure.ids import TenantKey
from tenure.lease.holder import TenantLease
from tenure.lease.rules import ORIGIN, LeaseRecord, Position, exists
from tenure.lease.store import LeaseStore
from tenure.pages import Image, Progress, no_progress
from tenure.runtime import Runtime
from tenure.waiting import Pool

T = TypeVar("T")

DEFAULT_RETAIN_S = 86_400
MAX_EXPORT_TRIES = 10

_DEFAULT_RETAIN_MS = DEFAULT_RETAIN_S * 1000
_FETCHES = 8


class Grant(NamedTuple):
    """A lease just acquired, and its row at that moment."""

    key: TenantKey
    lease: TenantLease
    record: LeaseRecord


class Opened(NamedTuple):
    sealed: SealedObjects
    snapshotter: Snapshotter
    tip: Position
    skipped: tuple[str, ...]


class Opening(NamedTuple):
    """An epoch that has no base yet."""

    grant: Grant
    sealed: SealedObjects
    listing: list[ObjectName]
    start: Base
    previous_base: int | None

    def put_snapshot(self, tip: Position, image: Image, progress: Progress) -> Snapshot:
        snapshot = Snapshot(Position(self.grant.lease.epoch, 0), self.start.time_ms)
        self.sealed.put_snapshot(snapshot, tip, image, progress)
        return snapshot


class Vault:
    """Both stores and the wrapping keys. With `retain_ms=None` each tenant keeps its own."""

    def __init__(
        self,
        leases: LeaseStore,
        copies: CopyStore,
        keys: Sequence[bytes],
        retain_ms: int | None,
        runtime: Runtime,
    ) -> None:
        self._leases = leases
        self._copies = copies
        self._keys = keys
        self._retain_ms = retain_ms
        self._runtime = runtime
        self._pool = Pool(runtime, _FETCHES)

    def open(self, grant: Grant, path: Path, mount: Callable[[], Callable[[], Image]]) -> Opened:
        """COPY-8. Restores to `path`, then calls `mount`, which gives a way to read the result."""
        opening = self._prepare(grant)
        sealed, (timeline, branches) = opening.sealed, opening.start.history
        tip, backlog, skipped = confirmed(
            grant, lambda: restore(sealed, timeline, path, self._pool, no_progress, opening.listing)
        )
        image = mount()
        if skipped:
            # COPY-12: if a forget or a compact took that snapshot, the rows must not be put back.
            grant.lease.confirm()
            # COPY-9: back to two good snapshots before the history is pinned.
            own = opening.put_snapshot(tip, image(), no_progress)
            good = [snapshot for snapshot in timeline.snapshots if snapshot not in skipped]
            timeline, backlog = Timeline((*good, own), timeline.spans), Backlog(tip)
        snapshotter = self._begin(opening, HistoryTree(timeline, branches), backlog)
        told = tuple(sealed.objects.prefix + names.snapshot_name(*s) for s in skipped)
        return Opened(sealed, snapshotter, tip, told)

    def replace(self, grant: Grant, image: Image, progress: Progress) -> None:
        """COPY-18: an open that starts from `image`, in a timeline of its own."""
        opening = self._prepare(grant)
        timeline, branches = opening.start.history
        if opening.previous_base:
            branches += (Branch(timeline, opening.start.time_ms),)
        own = opening.put_snapshot(ORIGIN, image, progress)
        try:
            self._begin(opening, HistoryTree(Timeline((own,)), branches), Backlog(ORIGIN))
        except Exception as error:
            raise OutcomeUnknownError(
                "the import took effect whole or not at all; look, or run it again:"
                f" {as_tenure_error(error)}"
            ) from error

    def forget(self, grant: Grant) -> None:
        """COPY-15."""
        objects = TenantObjects(self._copies, grant.key)

        def check_stores_match() -> None:
            epoch = base_epoch(objects, objects.listing(), grant.record, grant.lease.epoch)
            if epoch is not None:
                name = names.base_name(epoch)
                # Damage must not stand in the way of erasure.
                with suppress(CopyDamagedError):
                    encoding.check_header(
                        objects.get(name), objects.prefix + name, self._store_id()
                    )

        confirmed(grant, check_stores_match)
        try:
            grant.lease.mark_forgotten()
            objects.delete(
                copy.name for copy in plan.forgotten(objects.listing(), grant.lease.epoch)
            )
        except Exception as error:
            raise OutcomeUnknownError(
                "the tenant may be forgotten, with copies left over; forget it again:"
                f" {as_tenure_error(error)}"
            ) from error

    def export(self, key: TenantKey, path: Path, progress: Progress, flushed: Position) -> None:
        """COPY-17: restore to `path` with no lease, while an owner may be at work.

        `flushed` is how far this replica itself has stored the tenant.
        """
        for _ in range(MAX_EXPORT_TRIES):
            if self._try_export(key, path, progress, flushed):
                return
        raise BusyError(f"the tenant changed under {MAX_EXPORT_TRIES} exports in a row; try again")

    def is_empty(self, key: TenantKey) -> bool:
        return not TenantObjects(self._copies, key).listing()

    def close(self) -> None:
        self._pool.close()

    def _try_export(
        self, key: TenantKey, path: Path, progress: Progress, flushed: Position
    ) -> bool:
        """False if an owner's work may have made the outcome wrong."""
        row = with_own_flushes(call_store_retrying(self._leases.read, key.name), flushed)
        require_existing(key, row)
        objects = TenantObjects(self._copies, key)
        listing = objects.listing()

        def same_life() -> bool:
            return life(call_store_retrying(self._leases.read, key.name)) == life(row)

        def same_objects() -> bool:
            return _landmarks(objects.listing()) == _landmarks(listing)

        try:
            start = self._start(self._find_history(objects, listing, row, row.epoch + 1))
            sealed = SealedObjects(objects, start.data_key)
            restored = restore(sealed, start.history.timeline, path, self._pool, progress, listing)
        except (CopyDamagedError, StoreMismatchError):
            if same_objects() and same_life():
                raise
            return False
        # A listing that a prune overtook is found out by a fetch, but the origin needs none.
        return (restored.tip != ORIGIN or same_objects()) and same_life()

    def _store_id(self) -> str:
        return call_store_retrying(self._leases.identity)

    def _find_history(
        self, objects: TenantObjects, listing: list[ObjectName], row: LeaseRecord, own_epoch: int
    ) -> StoredHistory | None:
        return find_history(objects, listing, row, own_epoch, self._store_id(), self._keys)

    def _prepare(self, grant: Grant) -> Opening:
        objects = TenantObjects(self._copies, grant.key)
        listing = objects.listing()
        found = confirmed(
            grant, lambda: self._find_history(objects, listing, grant.record, grant.lease.epoch)
        )
        start = self._start(found)
        sealed = SealedObjects(objects, start.data_key)
        return Opening(grant, sealed, listing, start, found.epoch if found else None)

    def _start(self, found: StoredHistory | None) -> Base:
        """What a new epoch starts from: the history found, or a new life."""
        now_ms = self._runtime.wall_ms()
        if found:
            start = found.base._replace(time_ms=now_ms)
        else:
            empty = HistoryTree(Timeline((Snapshot(ORIGIN, now_ms),)))
            start = Base(new_data_key(), empty, now_ms, _DEFAULT_RETAIN_MS)
        return start if self._retain_ms is None else start._replace(retain_ms=self._retain_ms)

    def _begin(self, opening: Opening, history: HistoryTree, backlog: Backlog) -> Snapshotter:
        """Store the base, renew, and sweep."""
        grant, sealed, listing, start, previous_base = opening
        own = start._replace(history=plan.trimmed(history, start.time_ms, start.retain_ms))
        objects, name = sealed.objects, names.base_name(grant.lease.epoch)
        sealed = encoding.encode_base(own, objects.prefix + name, self._store_id(), self._keys[0])
        snapshotter = Snapshotter(
            sealed, grant.lease, self._runtime, own, sealed, previous_base, backlog
        )
        objects.put(name, sealed)
        # The renewal proves that every successor will list this base.
        grant.lease.report_stored(0)
        grant.lease.renew()
        snapshotter.sweep(listing)
        return snapshotter


def require_existing(key: TenantKey, row: LeaseRecord) -> None:
    if not exists(row):
        raise UnknownTenantError(f"there is no tenant {key.name}; check the ids and the store")


def confirmed(grant: Grant, step: Callable[[], T]) -> T:
    """COPY-12: a deposed opener sees damage and mismatch where there is none."""
    try:
        return step()
    except (CopyDamagedError, StoreMismatchError):
        grant.lease.confirm()
        raise


def life(row: LeaseRecord) -> tuple[int, int, int]:
    """What changes at an open, an import or a forget."""
    return row.epoch, row.floor, row.watermark.epoch


def _landmarks(listing: list[ObjectName]) -> set[str]:
    """What changes when an owner snapshots, prunes or sweeps, but not as it commits."""
    return {copy.name for copy in listing if copy.kind is not names.Kind.SEGMENT}
