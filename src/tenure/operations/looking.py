"""Looking back, with no lease: a tenant's history, a point in it, and the ledger at that point."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from tenure.copies.restore import restore
from tenure.ids import TenantKey
from tenure.operations.past import Period, RestorePoints
from tenure.operations.desk import Desk
from tenure.operations.sight import CopiesView, read_consistently
from tenure.operations.when import Point, When, parse
from tenure.pages import Progress

if TYPE_CHECKING:
    from tenure.router import Router


@dataclass(frozen=True, slots=True)
class History:
    periods: tuple[Period, ...]
    """Oldest first."""
    retain: float
    """In seconds, as the tenant's last owner recorded it."""


def history(router: Router, organization: str, tenant_id: str) -> History:
    """What can be restored of the tenant."""

    def read(view: CopiesView) -> History:
        base = view.existing().base
        past = RestorePoints(view.replica, view.objects, base, view.listing)
        return History(past.periods(), base.retain_ms / 1000)

    def stops_short(found: History) -> bool:
        return all(period.until for period in found.periods)

    return read_consistently(Desk(router), TenantKey(organization, tenant_id), read, stops_short)


def locate(router: Router, organization: str, tenant_id: str, when: When | None = None) -> Point:
    """The flush that `when` means; by default the newest."""
    replica = Desk(router)
    target = None if when is None else parse(when, replica.runtime.wall_ms())

    def read(view: CopiesView) -> Point:
        base = view.existing().base
        past = RestorePoints(replica, view.objects, base, view.listing)
        return past.end_of(base.history.timeline if target is None else past.timeline_to(target))

    return read_consistently(replica, TenantKey(organization, tenant_id), read)


def exporter_at(router: Router, when: When) -> Callable[[TenantKey, Path, Progress], None]:
    """OPS-2: a call that writes a ledger as of `when` to a path."""
    replica = Desk(router)
    target = parse(when, replica.runtime.wall_ms())

    def export(key: TenantKey, path: Path, progress: Progress) -> None:
        def read(view: CopiesView) -> None:
            past = RestorePoints(replica, view.objects, view.existing().base, view.listing)
            restore(
                past.sealed, past.timeline_to(target), path, replica.pool, progress, view.listing
            )

        read_consistently(replica, key, read)

    return export
