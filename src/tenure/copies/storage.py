"""Finding out what the copy store holds of a tenant, and whether it fits the lease row."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from tenure.copies import encoding, names, plan
from tenure.copies.encoding import Base
from tenure.copies.names import ObjectName
from tenure.copies.objects import TenantObjects
from tenure.errors import CopyDamagedError, StoreMismatchError
from tenure.lease.rules import LeaseRecord, Position


class StoredHistory(NamedTuple):
    epoch: int
    base: Base
    """That epoch's base, with its timeline continued to the newest segment listed."""


def base_epoch(
    objects: TenantObjects, listing: Sequence[ObjectName], lease: LeaseRecord, own_epoch: int
) -> int | None:
    """The epoch to continue, unless the listing shows that the lease store is behind."""
    if stray := plan.out_of_place(listing, lease, own_epoch):
        raise StoreMismatchError(
            f"{objects.prefix}{stray.name} is newer than the lease store knows of: that store was"
            " replaced or rolled back; use the one that these copies belong to, or run"
            " `tenure recover`"
        )
    return plan.base_to_continue(listing, lease.floor)


def find_history(
    objects: TenantObjects,
    listing: Sequence[ObjectName],
    lease: LeaseRecord,
    own_epoch: int,
    store_id: str,
    keys: Sequence[bytes],
) -> StoredHistory | None:
    """The history to continue, or None if this tenant has none."""
    epoch = base_epoch(objects, listing, lease, own_epoch)
    head = plan.head_of(listing, epoch)
    if plan.falls_short(head, lease):
        raise CopyDamagedError(
            f"the copies under {objects.prefix} end at {tuple(head)}, but {tuple(lease.watermark)}"
            " was stored; check that this is the right copy store, restore it from a backup,"
            " or run `tenure recover`"
        )
    if epoch is None:
        return None
    name = names.base_name(epoch)
    found = encoding.decode_base(objects.get(name), objects.prefix + name, store_id, keys)
    timeline = plan.continued(found.history.timeline, listing, head)
    return StoredHistory(epoch, found._replace(history=found.history._replace(timeline=timeline)))


def with_own_flushes(row: LeaseRecord, flushed: Position) -> LeaseRecord:
    """COPY-25: an owner knows how far the copies must reach, before its renewal reports it."""
    is_own = flushed.epoch == row.watermark.epoch
    return replace(row, watermark=max(row.watermark, flushed)) if is_own else row
