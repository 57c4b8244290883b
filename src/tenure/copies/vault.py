"""The protocols that begin and end a tenant's epochs: open, import, export and forget."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, TypeVar

from tenure.calls import ask
from tenure.copies import base, names, plan
from tenure.copies.base import Base
from tenure.copies.keeper import Keeper
from tenure.copies.names import Listed
from tenure.copies.plan import Branch, History, Line, Snapshot
from tenure.copies.restore import Restored, restore
from tenure.copies.sealing import new_data_key
from tenure.copies.shelf import Archive, Shelf
from tenure.copies.store import CopyStore
from tenure.copies.survey import Found, base_epoch, survey
from tenure.errors import (
    BusyError,
    CopyDamagedError,
    OutcomeUnknownError,
    StoreMismatchError,
    TenureError,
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
    archive: Archive
    keeper: Keeper
    tip: Position
    skipped: tuple[str, ...]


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
        shelf = Shelf(self._copies, grant.key)
        listing = shelf.listing()
        found = _confirmed(grant, lambda: self._survey(shelf, listing, grant))
        start = self._start(found)
        archive = Archive(shelf, start.data_key)
        line = start.history.line
        restored = _confirmed(grant, lambda: restore(archive, line, path, self._pool, no_progress))
        image = mount()
        skipped = tuple(shelf.prefix + names.snapshot_name(*s) for s in restored.skipped)
        if skipped:
            # COPY-9: back to two good snapshots before the history is pinned.
            own = Snapshot(Position(grant.lease.epoch, 0), start.time_ms)
            archive.put_snapshot(own, restored.tip, image(), no_progress)
            good = [snapshot for snapshot in line.snapshots if snapshot not in restored.skipped]
            line = line._replace(snapshots=(*good, own))
            restored = Restored(restored.tip, 0, restored.skipped)
        history = start.history._replace(line=line)
        keeper = self._begin(grant, archive, start, history, found, restored.replayed_bytes)
        keeper.sweep(listing)
        return Opened(archive, keeper, restored.tip, skipped)

    def replace(self, grant: Grant, image: Image, progress: Progress) -> None:
        """COPY-18: an open that starts from `image`, in a line of its own."""
        shelf = Shelf(self._copies, grant.key)
        listing = shelf.listing()
        found = _confirmed(grant, lambda: self._survey(shelf, listing, grant))
        start = self._start(found)
        archive = Archive(shelf, start.data_key)
        own = Snapshot(Position(grant.lease.epoch, 0), start.time_ms)
        archive.put_snapshot(own, ORIGIN, image, progress)
        left = [Branch(start.history.line, start.time_ms)] if found else []
        history = History(Line((own,)), (*start.history.branches, *left))
        try:
            keeper = self._begin(grant, archive, start, history, found, 0)
        except TenureError as error:
            raise OutcomeUnknownError(
                f"the import took effect whole or not at all; look, or run it again: {error}"
            ) from error
        keeper.sweep(listing)

    def forget(self, grant: Grant) -> None:
        """COPY-15."""
        shelf = Shelf(self._copies, grant.key)

        def check_stores_match() -> None:
            epoch = base_epoch(shelf, shelf.listing(), grant.record, grant.lease.epoch)
            if epoch is not None:
                name = names.base_name(epoch)
                # Damage must not stand in the way of erasure.
                with suppress(CopyDamagedError):
                    base.check_header(shelf.get(name), shelf.prefix + name, self._store_id())

        _confirmed(grant, check_stores_match)
        grant.lease.mark_forgotten()
        shelf.delete(copy.name for copy in plan.forgotten(shelf.listing(), grant.lease.epoch))

    def export(self, key: TenantKey, path: Path, progress: Progress) -> None:
        """COPY-17: restore to `path` with no lease, while an owner may be at work."""
        shelf = Shelf(self._copies, key)
        for _ in range(MAX_EXPORT_TRIES):
            path.unlink(missing_ok=True)
            row = ask(self._leases.read, key.name)
            require_existing(key, row)
            listing = shelf.listing()
            try:
                found = survey(shelf, listing, row, row.epoch + 1, self._store_id(), self._keys)
                start = self._start(found)
                archive = Archive(shelf, start.data_key)
                restore(archive, start.history.line, path, self._pool, progress)
            except (CopyDamagedError, StoreMismatchError):
                if _landmarks(listing) == _landmarks(shelf.listing()) and self._stands(key, row):
                    raise
            else:
                if self._stands(key, row):
                    return
        raise BusyError(f"the tenant changed under {MAX_EXPORT_TRIES} exports in a row; try again")

    def is_empty(self, key: TenantKey) -> bool:
        return not Shelf(self._copies, key).listing()

    def close(self) -> None:
        self._pool.close()

    def _stands(self, key: TenantKey, row: LeaseRecord) -> bool:
        now = ask(self._leases.read, key.name)
        same_life = now.epoch == row.epoch and now.floor == row.floor
        return same_life and now.watermark.epoch == row.watermark.epoch

    def _store_id(self) -> str:
        return ask(self._leases.identity)

    def _survey(self, shelf: Shelf, listing: list[Listed], grant: Grant) -> Found | None:
        return survey(shelf, listing, grant.record, grant.lease.epoch, self._store_id(), self._keys)

    def _start(self, found: Found | None) -> Base:
        """What a new epoch starts from: the history found, or a new life."""
        now_ms = self._runtime.wall_ms()
        empty = History(Line((Snapshot(ORIGIN, now_ms),)))
        old = found.base if found else Base(new_data_key(), empty, now_ms, _DEFAULT_RETAIN_MS)
        retain_ms = old.retain_ms if self._retain_ms is None else self._retain_ms
        return old._replace(time_ms=now_ms, retain_ms=retain_ms)

    def _begin(
        self,
        grant: Grant,
        archive: Archive,
        start: Base,
        history: History,
        found: Found | None,
        replayed_bytes: int,
    ) -> Keeper:
        own = start._replace(history=plan.trimmed(history, start.time_ms, start.retain_ms))
        shelf, name = archive.shelf, names.base_name(grant.lease.epoch)
        shelf.put(name, base.encode(own, shelf.prefix + name, self._store_id(), self._keys[0]))
        # The renewal proves that every successor will list this base.
        grant.lease.report_stored(0)
        grant.lease.renew()
        previous = found.epoch if found else None
        return Keeper(archive, grant.lease, self._runtime, own, previous, replayed_bytes)


def require_existing(key: TenantKey, row: LeaseRecord) -> None:
    if not exists(row):
        raise UnknownTenantError(f"there is no tenant {key.name}; check the ids and the store")


def _confirmed(grant: Grant, step: Callable[[], T]) -> T:
    """COPY-12: a deposed opener sees damage and mismatch where there is none."""
    try:
        return step()
    except (CopyDamagedError, StoreMismatchError):
        grant.lease.confirm()
        raise


def _landmarks(listing: list[Listed]) -> set[str]:
    """What changes when an owner snapshots, prunes or sweeps, but not as it commits."""
    return {copy.name for copy in listing if copy.kind is not names.Kind.SEGMENT}
