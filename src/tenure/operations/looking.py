"""Looking back, with no lease: a tenant's history, a point in it, and the ledger at that point."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from tenure.copies.restore import restore
from tenure.ids import TenantKey
from tenure.operations.desk import Desk
from tenure.operations.past import Past, Period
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

    def read(sight: CopiesView) -> History:
        base = sight.existing().base
        past = Past(sight.desk, sight.shelf, base, sight.listing)
        return History(past.periods(), base.retain_ms / 1000)

    def stops_short(found: History) -> bool:
        return all(period.until for period in found.periods)

    return read_consistently(Desk(router), TenantKey(organization, tenant_id), read, stops_short)


def locate(router: Router, organization: str, tenant_id: str, when: When | None = None) -> Point:
    """The flush that `when` means; by default the newest."""
    desk = Desk(router)
    target = None if when is None else parse(when, desk.runtime.wall_ms())

    def read(sight: CopiesView) -> Point:
        base = sight.existing().base
        past = Past(desk, sight.shelf, base, sight.listing)
        return past.end_of(base.history.line if target is None else past.line_to(target))

    return read_consistently(desk, TenantKey(organization, tenant_id), read)


def exporter_at(router: Router, when: When) -> Callable[[TenantKey, Path, Progress], None]:
    """OPS-2: a call that writes a ledger as of `when` to a path."""
    desk = Desk(router)
    target = parse(when, desk.runtime.wall_ms())

    def export(key: TenantKey, path: Path, progress: Progress) -> None:
        def read(sight: CopiesView) -> None:
            past = Past(desk, sight.shelf, sight.existing().base, sight.listing)
            restore(past.archive, past.line_to(target), path, desk.pool, progress, sight.listing)

        read_consistently(desk, key, read)

    return export
