"""Rollback: a new epoch that goes on from an earlier point."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from tenure.copies import points
from tenure.copies.names import ObjectName
from tenure.copies.plan import Timeline
from tenure.copies.restore import restore
from tenure.copies.vault import Grant, require_existing
from tenure.errors import CopyDamagedError
from tenure.ids import TenantKey
from tenure.lease.rules import Position
from tenure.operations.afresh import start_afresh
from tenure.operations.looking import locate
from tenure.operations.past import RestorePoints
from tenure.operations.desk import Desk
from tenure.operations.when import Point, When
from tenure.pages import Progress, watching

if TYPE_CHECKING:
    from tenure.router import Router


@dataclass(frozen=True, slots=True)
class Rollback:
    to: Point
    undo: Position | None
    """Roll back to this to undo it. None if `retain` is 0."""


def rollback(
    router: Router,
    organization: str,
    tenant_id: str,
    to: When,
    *,
    wait: float = 0,
    progress: Progress | None = None,
) -> Rollback:
    """Make the ledger what it was at `to`. What came after is kept for `retain`."""
    replica, key = Desk(router), TenantKey(organization, tenant_id)
    # First, so that a wrong point disturbs no owner, and an age does not slide during the wait.
    point = locate(router, organization, tenant_id, to)

    def work(grant: Grant) -> Rollback:
        require_existing(key, grant.record)
        opening = replica.prepare(grant)
        _, sealed, listing, start, _ = opening

        def timeline_in(listed: list[ObjectName]) -> Timeline:
            return RestorePoints(replica, sealed.objects, start, listed).timeline_to(point.position)

        with replica.scratch(key) as path:
            try:
                restore(sealed, timeline_in(listing), path, replica.pool, watch, listing)
            except CopyDamagedError:
                # It is no damage if a successor, or a deposed owner's late prune, took the point.
                grant.lease.confirm()
                timeline_in(sealed.objects.listing())
                raise
            start_afresh(replica, opening, path, watch)
        return Rollback(point, points.end(start.history.timeline) if start.retain_ms else None)

    with watching(progress) as watch:
        return replica.alone(key, wait, lambda: replica.under_lease(key, work))
