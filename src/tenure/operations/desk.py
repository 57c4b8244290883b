"""What operations use of a router. Only this file and its base reach into one."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from tenure.calls import call_store_retrying
from tenure.copies.encoding import Base
from tenure.copies.merges import Backlog
from tenure.copies.objects import TenantObjects
from tenure.copies.plan import HistoryTree
from tenure.copies.storage import StoredHistory
from tenure.copies.vault import Grant, Opening
from tenure.ids import TenantKey
from tenure.inside import Inside
from tenure.lease.rules import ORIGIN, LeaseRecord

if TYPE_CHECKING:
    from tenure.router import Router

T = TypeVar("T")


class Desk(Inside):
    def __init__(self, router: Router) -> None:
        router._check_open()
        super().__init__(router)
        self._router = router
        self._vault = router._vault
        self.leases = router._leases
        self.copies = router._vault._copies
        self.pool = router._vault._pool
        self.flushed = router._registry.flushed
        self.note_damage = router._registry.note_damage
        self.scratch = router._workdir.scratch
        self.events = router._services.events

    def row(self, key: TenantKey) -> LeaseRecord:
        return call_store_retrying(self.leases.read, key.name)

    def store_id(self) -> str:
        return call_store_retrying(self.leases.identity)

    def objects(self, key: TenantKey) -> TenantObjects:
        return TenantObjects(self.copies, key)

    def alone(self, key: TenantKey, wait: float, work: Callable[[], T]) -> T:
        """Hand off the router's own handle, and try `work` until no other owner is in its way."""
        return self._router._alone(key, wait, work)

    def under_lease(self, key: TenantKey, work: Callable[[Grant], T]) -> T:
        """Do `work` in a new epoch. Call it within `alone`."""
        opener = self._router._opener
        grant = opener._acquire(key)
        try:
            result = work(grant)
        except BaseException as error:
            opener._give_back(grant, error)
            raise
        opener._give_back(grant, None)
        return result

    def prepare(self, grant: Grant) -> Opening:
        """The first half of an open: list, and find the history to continue."""
        return self._vault._prepare(grant)

    def start(self, found: StoredHistory | None) -> Base:
        """What a new epoch starts from, dated now."""
        return self._vault._start(found)

    def begin(self, opening: Opening, history: HistoryTree) -> None:
        """The second half: store the base, renew and sweep."""
        self._vault._begin(opening, history, Backlog(ORIGIN))
