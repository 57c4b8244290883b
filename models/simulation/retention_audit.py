"""The audit of `retain`: export every point that is still promised, and check its contents."""

import functools
from datetime import datetime
from pathlib import Path

from models.defaults import ACME, KEY
from models.simulation import workload
from models.simulation.ledger_reference import (
    LedgerReference,
    LedgerState,
    SpecViolation,
    demand,
    extends,
    show,
)
from models.simulation.observer import TenantObserver
from models.simulation.replica import NEW_KEY
from models.simulation.stores import TenantStores
from models.world import START_MS, VirtualRuntime, World
from tenure import CopyStore, LeaseStore, Router, TenureError, operations
from tenure.copies.names import Kind
from tenure.copies.points import position_text, to_time
from tenure.lease.rules import Position, exists

_MILLISECOND = 0.001


class RetentionAuditor:
    """Exports through a router of its own, which no fault of the network reaches."""

    def __init__(
        self, world: World, folder: Path, leases: LeaseStore, copies: CopyStore, archive: CopyStore
    ) -> None:
        self._world = world
        self._path = folder / "audit.db"
        settings = {"key": [KEY, NEW_KEY], "workdir": folder / "audit", "retain": None}
        settings |= {"copies": copies, "archive": archive, "runtime": VirtualRuntime(world)}
        self._start = functools.partial(Router, leases, **settings)
        self._router: Router | None = None

    def close(self) -> None:
        if self._router:
            self._router.close()

    def audit(
        self, stores: TenantStores, reference: LedgerReference, observer: TenantObserver
    ) -> None:
        owed = observer.retention.owed()
        if not owed or not exists(stores.row()):
            return
        self._router = self._router or self._start()
        try:
            self._check_positions(owed, stores, observer)
            self._check_times(owed, stores, reference, observer)
        except TenureError as error:
            raise SpecViolation("OPS-2", f"an audit raises {type(error).__name__}") from error

    def _check_positions(
        self, owed: list[Position], stores: TenantStores, observer: TenantObserver
    ) -> None:
        history = operations.history(self._router, ACME, stores.tenant_id)
        offered = offered_points(history)
        for point in owed:
            demand(point in offered, "COPY-13", f"{position_text(point)} is gone within retain")
            observer.retention.check_export(point, self._export(stores, point))
        listing = stores.listing()
        loose = {copy.position for copy in listing if copy.kind is not Kind.PACK}
        packs = (copy for copy in listing if copy.kind is Kind.PACK)
        if any(pack.parent < at < pack.position for pack in packs for at in {*owed} - loose):
            observer.coverage.add("a point is exported from inside a pack")
        if any(period.until and period.last.position in owed for period in history.periods):
            observer.coverage.add("a point of an abandoned branch is exported")
        if len(owed) > 1 and min(observer.retention.sent_at) < offered[0]:
            observer.coverage.add("a point is exported after a prune of older ones")

    def _check_times(
        self,
        owed: list[Position],
        stores: TenantStores,
        reference: LedgerReference,
        observer: TenantObserver,
    ) -> None:
        """Export each point by the last instant before it was replaced (OPS-3).

        The result must have that flush, and nothing written after that instant.
        """
        retention = observer.retention
        for point in owed if retention.has_true_dates else ():
            time = min(retention.replaced_at(point) - _MILLISECOND, self._world.now)
            if point.sequence and time >= retention.sent_at[point] and time > retention.horizon:
                state = self._export(stores, to_time(START_MS + round(time * 1000)))
                is_then = all(reference.writes[label].clock <= time for label in state)
                text = f"the ledger of {time:g} s is exported as {show(state)}"
                demand(is_then and extends(state, retention.states[point]), "OPS-3", text)
                observer.coverage.add("a point is exported by its time")

    def _export(self, stores: TenantStores, at: Position | datetime) -> LedgerState:
        self._router.export(ACME, stores.tenant_id, self._path, at=at, replace=True)
        return workload.read_file(self._path)


def offered_points(history: operations.History) -> list[Position]:
    """Every position that a history offers for an export or a rollback."""
    found = set()
    for period in history.periods:
        found |= {snapshot.position for snapshot in period.snapshots}
        for first, last in period.epochs:
            epoch, sequence = first.position
            found |= {Position(epoch, at) for at in range(sequence, last.position.sequence + 1)}
    return sorted(found)
