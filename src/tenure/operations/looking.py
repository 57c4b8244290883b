"""`history` and `locate`: what can be restored of a tenant. They take no lease."""

from dataclasses import dataclass

from tenure.copies.points import RestorePoints, When, parse_when
from tenure.copies.storage import CopiesView
from tenure.ids import TenantKey
from tenure.operations.past import Period, period_of
from tenure.operations.when import Point, last_point
from tenure.router import Router, replica_of


@dataclass(frozen=True, slots=True)
class History:
    """The periods of a tenant's past that an export or a rollback can go back to."""

    periods: tuple[Period, ...]
    """Oldest first."""
    retain: float
    """In seconds, as the tenant's last owner recorded it."""


def history(router: Router, organization: str, tenant_id: str) -> History:
    """What can be restored of the tenant."""
    replica, key = replica_of(router), TenantKey(organization, tenant_id)

    def read(view: CopiesView) -> History:
        base = view.existing().base
        points = RestorePoints(view.storage, view.objects, base, view.listing)
        periods = (period_of(points, each, view.storage.fetches) for each in points.ranges)
        return History(tuple(periods), base.retain_ms / 1000)

    def lacks_the_present(found: History) -> bool:
        return all(period.until for period in found.periods)

    return replica.read_consistently(key, read, lacks_the_present)


def locate(router: Router, organization: str, tenant_id: str, when: When | None = None) -> Point:
    """The flush that `when` means; by default the newest."""
    replica = replica_of(router)
    target = None if when is None else parse_when(when, replica.runtime.wall_ms())

    def read(view: CopiesView) -> Point:
        base = view.existing().base
        points = RestorePoints(view.storage, view.objects, base, view.listing)
        timeline = base.history.timeline if target is None else points.timeline_to(target)
        return last_point(points, timeline)

    return replica.read_consistently(TenantKey(organization, tenant_id), read)
