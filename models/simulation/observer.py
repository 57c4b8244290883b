"""Watches one tenant's store calls and events, and tells the reference models what they show.

Clients see only outcomes. What was stored, confirmed or granted, and when, is learnt here.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from greenlet import greenlet

from models.simulation.coverage import Coverage
from models.simulation.holder_reference import HolderReference
from models.simulation.ledger_reference import (
    LedgerReference,
    LedgerState,
    Promise,
    SpecViolation,
    demand,
)
from models.simulation.network import StoreRequest, parse
from models.simulation.replica import ReplicaTenant, SimulatedReplica
from models.simulation.retention_reference import RetentionReference
from models.simulation.stores import TenantStores, end_of
from models.traces import TraceEvent
from tenure import Event
from tenure.copies.names import Kind, ObjectName
from tenure.lease.rules import LeaseRecord, Position

_CONTINUE = "open", "rekey", "recover"
"""The calls that go on from the stored history, and do not replace it."""


@dataclass(eq=False)
class ClientCall:
    """One call by a client or an operator, and what its store calls have shown so far."""

    verb: str
    replica: SimulatedReplica
    replica_tenant: ReplicaTenant
    floor: int
    """The row's floor when the call began."""
    strict: bool
    grant: int = 0
    """The grant that the call has acquired, or 0."""
    epoch: int = 0
    row: LeaseRecord = field(default_factory=LeaseRecord)
    """The lease row as of its latest acquire or read."""
    unnoticed: Promise | None = None
    """What is left of a promise, if copies were deleted and its listing could not show that."""
    listing: list[ObjectName] = field(default_factory=list)
    """Its latest listing of the copy store."""
    fell_short: bool = False
    """Whether its listing ended before the watermark."""
    changed_copies: bool = False
    label: str = ""
    """The label of the write or import that it makes."""
    is_on_a_reader: bool = False
    is_at_work: bool = False
    """Whether it is inside the application's own code."""
    replaces: bool = False
    on_base: Callable[[StoreRequest], None] | None = None
    """Called when it sends a base."""


class TenantObserver:
    """Keeps one tenant's trace, feeds its reference models, and collects their violations."""

    def __init__(
        self,
        stores: TenantStores,
        reference: LedgerReference,
        retention: RetentionReference,
        replicas: dict[str, SimulatedReplica],
    ) -> None:
        self._stores = stores
        self._reference = reference
        self._replicas = replicas
        self.retention = retention
        self.holders = HolderReference(stores)
        self.operations: dict[greenlet, ClientCall] = {}
        """The calls under way, by the task that runs each."""
        self.trace: list[TraceEvent] = []
        self.violations: list[Exception] = []
        """Raised after the step. Inside a store call, a router would take one for an outage."""
        self.coverage = Coverage()
        self.grants = 0
        self.rows = [LeaseRecord()]
        """Every state that the tenant's row has had."""
        self.forgets: dict[int, int] = {}
        """The epoch of each grant that raised the floor."""
        self.handoffs: set[int] = set()
        """The grants that were given up gracefully."""
        self.parents: dict[int, int] = {}
        """By epoch, the newest base that its opener listed."""
        self.opens: set[int] = set()
        """The epochs in `parents` that are plain opens, and so go on from that base."""
        self.deletions: Counter[str] = Counter()
        """By object name, how many deletes have been applied."""
        self.background_failures = 0
        """How many `snapshot_failed` events there were. Failed deletes show only as those."""
        self._contents: dict[tuple[int, str], bytes] = {}
        self.kept_before: dict[Position, tuple[int, LedgerState]] = {}
        """By segment, the grant that sent it and what that grant had promised by then."""

    def tenant_of(self, replica: SimulatedReplica) -> ReplicaTenant:
        return replica.tenants[self._stores.tenant_id]

    def observe(self, request: StoreRequest, phase: str) -> None:
        """Take note of one phase of a store call."""
        replica = self._replicas[request.replica]
        try:
            self._follow(request, phase, self.tenant_of(replica).grants)
            self.holders.observe(request, phase, replica)
            self.retention.observe(request, phase, replica, self.rows[-1])
            if self.retention.has_read_a_difference:
                self.coverage.add("a segment holds a difference")
        except Exception as error:
            self.violations.append(error)

    def _follow(self, request: StoreRequest, phase: str, grants: dict[int, int]) -> None:
        self.trace.append(
            TraceEvent(
                request.replica, request.store, request.method, request.args, request.result, phase
            )
        )
        operation = self.operations.get(request.task)
        if phase == "sent" and request.method == "put_if_absent":
            self._put_sent(request, grants)
            if request.what == "put base" and operation and operation.on_base:
                operation.on_base(request)
        if phase == "sent" and operation and (operation.verb, request.what) == ("compact", "list"):
            self.retention.give_up(retain=0)
        if phase == "returned" and request.method == "acquire":
            self._acquire_returned(request, operation)
        if phase == "applied":
            if request.store == "leases":
                self._lease_applied(request, operation, grants)
            elif operation:
                self._copy_applied(request, operation)
            if request.method == "delete":
                self.deletions[request.copy.name] += 1
                # An owner deletes its damaged base to put it back (COPY-25), and the put may fail.
                copy, newest = request.copy, max(grants, default=0)
                is_own_base = copy.kind is Kind.BASE and copy.position.epoch == newest
                if is_own_base and copy in self._stores.damaged:
                    self._stores.deleted.add(copy)
            verb = operation.verb if operation else ""
            self.coverage.follow(request, verb, self.rows[-1])

    def lineage(self, epoch: int) -> set[int]:
        """This epoch, and those that it really went on from."""
        return {epoch, *self.lineage(self.parents[epoch])} if epoch in self.parents else {epoch}

    def record_client_event(
        self, replica: SimulatedReplica, method: str, args: tuple, phase: str, result=None
    ) -> None:
        self.trace.append(TraceEvent(replica.name, "client", method, args, result, phase))

    def note(self, party: str, text: str, *subject: object) -> None:
        """Add a fault to the trace, so that a diagram can show it."""
        self.trace.append(TraceEvent(party, "client", "note", (text, *subject), None, "applied"))

    def on_event(self, replica: SimulatedReplica, event: Event) -> None:
        """Take note of a router's event, and check what the end of a handle promises."""
        if event.skipped:
            self.coverage.add("a restore falls back to an older snapshot")
        self.background_failures += event.kind == "snapshot_failed"
        if event.kind == "checksum_mismatch":
            self.violations.append(SpecViolation("COPY-27", "the capture has missed a change"))
        if event.kind not in ("released", "release_failed", "lost"):
            return
        replica_tenant = self.tenant_of(replica)
        replica_tenant.is_serving = False
        try:
            self.holders.ended(event, replica.router.owner)
            if event.kind != "lost":
                self.handoffs.add(replica_tenant.grants[event.epoch])
                self.handed_off(replica_tenant.grants[event.epoch], event.epoch)
            if event.kind == "released":
                shown = self._reference.shown.get(replica_tenant.grants[event.epoch], ())
                self.check_reported(event.epoch, shown)
        except SpecViolation as violation:
            self.violations.append(violation)

    def handed_off(self, grant: int, epoch: int) -> None:
        if grant in self._reference.shown:
            self._reference.handed_off(grant)
            self.check_durable(grant, epoch, "ROUTE-4")

    def check_durable(self, grant: int, epoch: int, requirement: str) -> None:
        """A crash at this instant must lose nothing that this owner has promised."""
        if promise := self._reference.promises.get(grant):
            self.retention.check_stored(epoch, promise.kept, requirement)
            self.retention.check_within(
                self.holders.confirmed(epoch), promise.kept, "COPY-3", "confirmed"
            )

    def check_reported(self, epoch: int, state: LedgerState) -> None:
        """Check that the watermark covers `state`, so that its loss would be noticed."""
        row = self.rows[-1]
        if row.epoch == epoch == row.watermark.epoch:
            self.retention.check_within(row.watermark, state, "COPY-10", "reported")

    def _put_sent(self, request: StoreRequest, grants: dict[int, int]) -> None:
        copy, data = request.copy, request.args[1]
        grant = grants.get(copy.position.epoch)
        demand(grant, "COPY-2", f"{copy.name} is in another's epoch")
        is_same = self._contents.setdefault((grant, copy.name), data) == data
        demand(is_same, "COPY-2", f"{copy.name} is sent with two contents")
        if request.what == "put segment":
            promise = self._reference.promises.get(grant)
            kept = promise.kept if promise else self._reference.restored.get(grant, ())
            self.kept_before.setdefault(copy.position, (grant, kept))

    def _lease_applied(
        self, request: StoreRequest, operation: ClientCall | None, grants: dict[int, int]
    ) -> None:
        row = self.rows[-1] if request.method == "read" else self._stores.row()
        if row != self.rows[-1]:
            self.rows.append(row)
        if operation and request.method in ("acquire", "read"):
            operation.row = row
        if request.method == "acquire" and isinstance(request.result, LeaseRecord):
            self.grants += 1
            grants[row.epoch] = self.grants
        if request.method == "mark_forgotten" and request.result:
            self.forgets[grants[row.epoch]] = row.epoch
            self._reference.may_start_afresh(grants[row.epoch], ())

    def _acquire_returned(self, request: StoreRequest, operation: ClientCall) -> None:
        if not isinstance(request.result, LeaseRecord):
            return
        operation.grant = grant = operation.replica_tenant.grants[request.result.epoch]
        operation.epoch = request.result.epoch
        operation.changed_copies = False  # what came before was a handoff
        if operation.verb == "import":
            self._stores.only_snapshots.add(request.result.epoch)
            self._reference.wrote(operation.label, grant, (), 0)
            if operation.replaces:
                self._reference.may_start_afresh(grant, (operation.label,))

    def _copy_applied(self, request: StoreRequest, operation: ClientCall) -> None:
        if request.method in ("put_if_absent", "delete"):
            operation.changed_copies = True
        if request.method != "list":
            return
        listing = list(map(parse, request.result))
        if request.store == "archive":
            self._listed(operation.listing + listing, operation)
        else:
            operation.listing = listing
            if not any(copy.kind is Kind.MARKER for copy in listing):
                self._listed(listing, operation)

    def _listed(self, listing: list[ObjectName], operation: ClientCall) -> None:
        if operation.grant and not operation.changed_copies:
            bases = [copy.position.epoch for copy in listing if copy.kind is Kind.BASE]
            self.parents[operation.epoch] = max(
                (e for e in bases if e < operation.epoch), default=0
            )
            if operation.verb == "open":
                self.opens.add(operation.epoch)
        if self._stores.deleted:
            end = end_of(listing, operation.verb == "recover")
            operation.fell_short = end < operation.row.watermark
            is_blind = not operation.fell_short and self._stores.was_deleted_past(end)
            operation.unnoticed = self._remains(end) if is_blind else None
            # The epoch's own owner knows how far it wrote, so it does notice (COPY-25).
            operation.fell_short |= is_blind and end.epoch in operation.replica_tenant.grants
            if operation.unnoticed and operation.grant and operation.verb in _CONTINUE:
                self._reference.unnoticed[operation.grant] = operation.unnoticed
                self.coverage.add("LIMIT-3: last copies are deleted unnoticed")

    def _remains(self, end: Position) -> Promise | None:
        """What had been promised before the first segment past `end` was sent."""
        grant, kept = self.kept_before.get(Position(end.epoch, end.sequence + 1), (0, ()))
        return Promise(grant, self._reference.restored.get(grant, ()), kept) if grant else None
