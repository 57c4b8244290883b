"""OPS-4: reading a tenant's copies with no lease, while an owner may be at work."""

from collections.abc import Callable
from typing import TypeVar, cast

from tenure.copies.names import Kind
from tenure.copies.storage import StoredHistory, survey, with_own_flushes
from tenure.copies.vault import MAX_EXPORT_TRIES, life, require_existing
from tenure.errors import BusyError, CopyDamagedError, StoreMismatchError, UsageError
from tenure.ids import TenantKey
from tenure.lease.rules import ORIGIN
from tenure.operations.desk import Desk

T = TypeVar("T")


class CopiesView:
    """The row, and then the listing."""

    def __init__(self, desk: Desk, key: TenantKey) -> None:
        self.desk = desk
        self.key = key
        self.shelf = desk.shelf(key)
        self.row = with_own_flushes(desk.row(key), desk.flushed(key))
        self.listing = self.shelf.listing()

    def survey(self) -> StoredHistory | None:
        """What the next open would find, or raise."""
        next_epoch, desk = self.row.epoch + 1, self.desk
        return survey(self.shelf, self.listing, self.row, next_epoch, desk.store_id(), desk.keys)

    def existing(self) -> StoredHistory:
        found = self.survey()
        require_existing(self.key, self.row)
        return cast(StoredHistory, found)  # with no base, the survey would have fallen short

    def is_same_life(self) -> bool:
        return life(self.desk.row(self.key)) == life(self.row)

    def still_stands(self) -> bool:
        """Whether nothing has happened since, but for commits past its end."""
        newest = max((copy.position for copy in self.listing), default=ORIGIN)
        changed = set(self.listing).symmetric_difference(self.shelf.listing())
        landmarks = Kind.BASE, Kind.SNAPSHOT
        moved = any(copy.position <= newest or copy.kind in landmarks for copy in changed)
        return not moved and self.is_same_life()


def read_consistently(
    desk: Desk,
    key: TenantKey,
    read: Callable[[CopiesView], T],
    is_bad_news: Callable[[T], object] = lambda _: False,
    needs_healing: Callable[[], bool] = lambda: True,
) -> T:
    """`read`'s outcome. A prune or a handoff looks like damage, so bad news is checked for one.

    Bad news that stands is passed on to the tenant's handle, if this router has one (COPY-25).
    """
    for _ in range(MAX_EXPORT_TRIES):
        sight = CopiesView(desk, key)
        try:
            result = read(sight)
        except (CopyDamagedError, StoreMismatchError, UsageError) as error:
            if sight.still_stands():
                if isinstance(error, CopyDamagedError):
                    desk.note_damage(key)
                raise
        else:
            is_bad = is_bad_news(result)
            if sight.still_stands() if is_bad else sight.is_same_life():
                if is_bad and needs_healing():
                    desk.note_damage(key)
                return result
    raise BusyError(f"the tenant changed under {MAX_EXPORT_TRIES} readings in a row; try again")
