"""OPS-4: reading a tenant's copies with no lease, while an owner may be at work."""

from collections.abc import Callable
from typing import TypeVar, cast

from tenure.copies.names import Kind
from tenure.copies.storage import StoredHistory, find_history, with_own_flushes
from tenure.copies.vault import MAX_EXPORT_TRIES, life, require_existing
from tenure.errors import BusyError, CopyDamagedError, StoreMismatchError, UsageError
from tenure.ids import TenantKey
from tenure.lease.rules import ORIGIN
from tenure.operations.desk import Desk

T = TypeVar("T")


class CopiesView:
    """The row, and then the listing."""

    def __init__(self, replica: Desk, key: TenantKey) -> None:
        self.replica = replica
        self.key = key
        self.objects = replica.objects(key)
        self.row = with_own_flushes(replica.row(key), replica.flushed(key))
        self.listing = self.objects.listing()

    def find_history(self) -> StoredHistory | None:
        """What the next open would find, or raise."""
        next_epoch, replica = self.row.epoch + 1, self.replica
        return find_history(
            self.objects, self.listing, self.row, next_epoch, replica.store_id(), replica.keys
        )

    def existing(self) -> StoredHistory:
        found = self.find_history()
        require_existing(self.key, self.row)
        return cast(StoredHistory, found)  # with no base, the find_history would have fallen short

    def is_same_life(self) -> bool:
        return life(self.replica.row(self.key)) == life(self.row)

    def still_stands(self) -> bool:
        """Whether nothing has happened since, but for commits past its end."""
        newest = max((copy.position for copy in self.listing), default=ORIGIN)
        changed = set(self.listing).symmetric_difference(self.objects.listing())
        landmarks = Kind.BASE, Kind.SNAPSHOT
        moved = any(copy.position <= newest or copy.kind in landmarks for copy in changed)
        return not moved and self.is_same_life()


def read_consistently(
    replica: Desk,
    key: TenantKey,
    read: Callable[[CopiesView], T],
    is_bad_news: Callable[[T], object] = lambda _: False,
    needs_healing: Callable[[], bool] = lambda: True,
) -> T:
    """`read`'s outcome. A prune or a handoff looks like damage, so bad news is checked for one.

    Bad news that stands is passed on to the tenant's handle, if this router has one (COPY-25).
    """
    for _ in range(MAX_EXPORT_TRIES):
        view = CopiesView(replica, key)
        try:
            result = read(view)
        except (CopyDamagedError, StoreMismatchError, UsageError) as error:
            if view.still_stands():
                if isinstance(error, CopyDamagedError):
                    replica.note_damage(key)
                raise
        else:
            is_bad = is_bad_news(result)
            if view.still_stands() if is_bad else view.is_same_life():
                if is_bad and needs_healing():
                    replica.note_damage(key)
                return result
    raise BusyError(f"the tenant changed under {MAX_EXPORT_TRIES} readings in a row; try again")
