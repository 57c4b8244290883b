"""The calls that an application makes on a router, and the checks on their outcomes.

Each call runs as a task of its own, so that it can be held or preempted while others go on.
"""

import itertools
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path

from greenlet import getcurrent

from models.defaults import ACME, ALICE
from models.simulation import workload
from models.simulation.event_loop import VirtualEventLoop
from models.simulation.ledger_reference import (
    LedgerReference,
    SpecViolation,
    demand,
    show,
)
from models.simulation.observer import ClientCall, TenantObserver
from models.simulation.replica import SimulatedReplica
from models.simulation.stores import TenantStores
from models.simulation.transactions import CallOptions, ClientTransaction
from models.world import VirtualTask, World
from tenure import (
    CopyDamagedError,
    LeaseLostError,
    OutcomeUnknownError,
    StoreMismatchError,
    Tenant,
    TenantClosedError,
    TenureError,
)


class Clients:
    """Makes one tenant's calls on any replica, and reports each outcome to the reference models.

    `start` runs a call. The other public methods are calls that can be passed to it.
    """

    def __init__(
        self,
        world: World,
        loop: VirtualEventLoop,
        folder: Path,
        stores: TenantStores,
        reference: LedgerReference,
        observer: TenantObserver,
    ) -> None:
        self._world = world
        self._loop = loop
        self._ids = ACME, stores.tenant_id
        self._folder = folder
        self._stores = stores
        self._reference = reference
        self._observer = observer
        self._coverage = observer.coverage
        self._numbers = itertools.count(1)
        self._checked_errors: set[TenureError] = set()
        self.unknown: set[str] = set()
        """The labels of the writes that ended in `OutcomeUnknownError`."""
        self.clock_broken_through = 0
        """The lease store's clock has broken ASSUME-3 for the grants up to this one."""
        self.may_end_reads = False
        """Whether a full WAL or a compaction may have given cause to end a read (READ-5)."""

    def start(
        self, replica: SimulatedReplica, verb: str, call: Callable[..., object], *args, strict=False
    ) -> VirtualTask:
        """Run `call` as a new task, whose result is the call's or the `TenureError` it raised."""
        observer = self._observer
        operation = ClientCall(
            verb, replica, observer.tenant_of(replica), observer.rows[-1].floor, strict
        )

        def run() -> object:
            replica.process.wait_while_paused()
            self._observer.operations[getcurrent()] = operation
            try:
                return self._call_and_check(operation, call, args)
            except SpecViolation as violation:
                self._observer.violations.append(violation)
            except Exception as error:
                self._world.crashes.append(error)
            finally:
                del self._observer.operations[getcurrent()]
                self._coverage.call_ended(replica.name, verb)

        return VirtualTask(self._world, run)

    def _call_and_check(
        self, operation: ClientCall, call: Callable[..., object], args: tuple
    ) -> object:
        replica, verb = operation.replica, operation.verb
        self._observer.record_client_event(
            replica, verb, ("strict",) if operation.strict else (), "sent"
        )
        try:
            outcome = call(operation, *args)
        except TenureError as error:
            if not replica.has_crashed:
                self._observer.record_client_event(replica, verb, (), "failed", error)
                self._check_refusal(operation, error)
            return error
        if not replica.has_crashed:
            self._observer.record_client_event(replica, verb, (), "returned", outcome)
        return outcome

    def _check_refusal(self, operation: ClientCall, error: TenureError) -> None:
        """Record a failed call, and check that harm explains a damaged or mismatched store."""
        if isinstance(error, LeaseLostError | TenantClosedError):
            operation.replica_tenant.is_serving = False
        if isinstance(error, OutcomeUnknownError):
            self.unknown.add(operation.label)
        elif operation.label:
            self._reference.refused(operation.label)
        # Concurrent opens share one attempt and its error. Check only the first, which made it.
        if (
            isinstance(error, CopyDamagedError | StoreMismatchError)
            and error not in self._checked_errors
        ):
            self._checked_errors.add(error)
            kind = type(error).__name__
            excused = self._stores.excuses(error, operation.floor, operation.fell_short)
            demand(excused, "COPY-12", f"{operation.verb} raises {kind}, and no harm explains it")
            if operation.verb == "open":
                self._coverage.add(f"an open is refused: {kind}")
            if isinstance(error, CopyDamagedError):
                demand(not operation.changed_copies, "COPY-12", "a refused call changed a copy")

    def open(self, operation: ClientCall, wait: float) -> None:
        """Open the tenant. If that gives a new handle, the earlier one must have ended."""
        replica_tenant = operation.replica_tenant
        earlier = replica_tenant.tenant
        replica_tenant.tenant = tenant = operation.replica.router.open_tenant(*self._ids, wait=wait)
        replica_tenant.is_serving = True
        if earlier and earlier is not tenant:
            replica_tenant.former = earlier
            with suppress(TenureError):
                earlier.run(lambda _: None)
                raise SpecViolation(
                    "ROUTE-1", f"epoch {earlier.epoch} serves beside {tenant.epoch}"
                )

    def evict(self, operation: ClientCall) -> None:
        """Open an unrelated tenant, which evicts this one at `max_open=1`."""
        replica = operation.replica
        replica.router.open_tenant(f"of-{replica.name}", ALICE)

    def transact(self, operation: ClientCall, tenant: Tenant, options: CallOptions) -> None:
        """Run a read or a write, and check all that its outcome promises."""
        grant, newest = operation.replica_tenant.grants[tenant.epoch], self._reference.newest_writer
        ClientTransaction(
            operation,
            tenant,
            options,
            self._reference,
            self._observer,
            new_label=lambda: f"w{next(self._numbers)}",
            may_end_reads=lambda: self.may_end_reads,
        ).run(self._loop, lambda: self._check_freshness(operation, grant, newest, options.raises))

    def _check_freshness(
        self, operation: ClientCall, grant: int, newest: int, raised: bool
    ) -> None:
        """Check that a later owner had not already written, where the spec promises that.

        `newest` is the newest grant that had written when the transaction began.
        """
        reference = self._reference
        if operation.strict:
            reference.check_fresh(grant, newest, "COPY-5")
        elif not operation.replica.was_slow and grant > self.clock_broken_through:
            # A rollback is not fenced, so it proves the lease only as of its start. And a reply
            # that is preempted on its way can be overtaken by a whole handoff.
            is_as_of_start = raised or operation.replica.process.scheduler.is_on
            newest = newest if is_as_of_start else reference.newest_writer
            reference.check_fresh(grant, newest, "HOLD-2")
        elif newest > grant and operation.verb == "read":
            self._coverage.add("LIMIT-1: a plain read is stale")

    def vacuum(self, operation: ClientCall, tenant: Tenant) -> None:
        with closing(tenant.connect(autocommit=True)) as db:
            db.execute("vacuum")

    def release(self, operation: ClientCall, tenant: Tenant) -> None:
        tenant.release()
        if not operation.replica.has_crashed:
            self._observer.handed_off(operation.replica_tenant.grants[tenant.epoch], tenant.epoch)

    def forget(self, operation: ClientCall) -> None:
        """Forget the tenant, and check that the objects stored before are gone (COPY-15)."""
        replica = operation.replica
        before = set(self._stores.listing())
        replica.router.forget(*self._ids)
        if replica.has_crashed or not self._reference.binding:
            return
        if operation.grant:
            self._reference.started_afresh(operation.grant, ())
        left = before.intersection(self._stores.listing())
        # A put that was sent twice may land again.
        left = [copy.name for copy in left if not self._observer.deletions[copy.name]]
        demand(not left, "COPY-15", f"forget leaves {sorted(left)}")

    def import_ledger(self, operation: ClientCall, replace: bool) -> str:
        operation.label = label = f"i{next(self._numbers)}"
        operation.replaces = replace
        path = self._folder / f"{label}.db"
        workload.make_file(path, label)
        operation.replica.router.import_ledger(*self._ids, path, replace=replace)
        if not operation.replica.has_crashed:
            if any(promise.kept for promise in self._reference.promises.values()):
                self._coverage.add("an import replaces a ledger")
            self._reference.started_afresh(operation.grant, (label,))
        return show((label,))

    def export(self, operation: ClientCall) -> str:
        path = self._folder / f"export-{next(self._numbers)}.db"
        promises = dict(self._reference.promises)
        operation.replica.router.export(*self._ids, path)
        state = workload.read_file(path)
        self._reference.check_export(state, promises, operation.unnoticed)
        return show(state)
