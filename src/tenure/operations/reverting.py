"""`rollback`: a new epoch that goes on from an earlier point (OPS-5)."""

from dataclasses import dataclass

from tenure.copies import points
from tenure.copies.names import ObjectName
from tenure.copies.plan import Timeline
from tenure.copies.points import RestorePoints, When
from tenure.copies.storage import require_existing
from tenure.errors import CopyDamagedError
from tenure.ids import TenantKey
from tenure.lease.rules import Position
from tenure.operations.looking import locate
from tenure.operations.when import Point
from tenure.pages import Progress, user_progress
from tenure.router import Router, peers_of, replica_of


@dataclass(frozen=True, slots=True)
class Rollback:
    """What a rollback did."""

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
    request_handoff: bool = False,
    progress: Progress | None = None,
) -> Rollback:
    """Make the ledger what it was at `to`. What came after is kept for `retain`."""
    replica, key = replica_of(router), TenantKey(organization, tenant_id)
    # Located first, so that a wrong point disturbs no owner, and an age is counted from now and
    # not from the end of the wait.
    point, storage = locate(router, organization, tenant_id, to), replica.storage

    def roll_back() -> Rollback:
        with replica.new_epoch(key) as epoch:
            require_existing(key, epoch.row)
            start = epoch.find_history()
            listing, base, _, sealed = start

            def timeline_in(listed: list[ObjectName]) -> Timeline:
                past = RestorePoints(storage, epoch.objects, base, listed)
                return past.timeline_to(point.position)

            with replica.scratch(key) as path:
                try:
                    storage.restore(sealed, timeline_in(listing), listing, path, report)
                except CopyDamagedError:
                    # A successor, or a deposed owner's late prune, may have deleted the point.
                    # That is no damage, and one of these two calls then raises the true cause.
                    epoch.lease.confirm()
                    timeline_in(epoch.objects.listing())
                    raise
                epoch.restart_from_file(start, path, report)
        return Rollback(point, points.end(base.history.timeline) if base.retain_ms else None)

    with user_progress(progress) as report:
        return replica.run_alone(key, wait, roll_back, peers_of(router).asker(key, request_handoff))
