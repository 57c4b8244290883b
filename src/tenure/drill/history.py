"""The record of what the drill saw (DRILL-4).

Times are in seconds on the clock of the drill's own process, which no fault touches.
"""

from dataclasses import dataclass, field
from enum import Enum, StrEnum
from typing import NamedTuple


class CallKind(StrEnum):
    """What a client can ask a replica to do with a tenant."""

    OPEN = "open"
    WRITE = "write"
    READ = "read"
    STRICT_READ = "strict read"
    RELEASE = "release"


class CallOutcome(Enum):
    """How a call ended. A refused call was not applied, and an unknown one may have been."""

    ACKNOWLEDGED = "acknowledged"
    REFUSED = "refused"
    UNKNOWN = "unknown"


class FaultKind(StrEnum):
    """The faults that the drill injects. Their order here decides what a seed means."""

    KILL = "kill"
    KILL_OPENER = "kill opener"
    FREEZE = "freeze"
    FREEZE_WITH_CLOCK = "freeze with clock"
    CUT_LEASES = "cut leases"
    CUT_COPIES = "cut copies"
    DELAY_CALLS = "delay calls"
    DROP_REPLIES = "drop replies"
    SLOW_CLOCK = "slow clock"
    FAST_CLOCK = "fast clock"
    HANDOFF = "handoff"


class LedgerTail(NamedTuple):
    """The number of writes in a ledger, and the last of them, as a transaction saw it.

    Each write is sent only once, so the last one identifies all that came before it.
    """

    length: int = 0
    last_write: int = 0


@dataclass(frozen=True, slots=True, kw_only=True)
class CallRecord:
    """One finished call. Its number is unique, and is also the value that a write inserts."""

    number: int
    kind: CallKind
    tenant: int
    replica: int
    sent_at: float
    ended_at: float
    outcome: CallOutcome
    epoch: int
    tail: LedgerTail
    is_remote: bool = False
    """Whether it went through the `TenantRef` of a replica that was not the owner (DRILL-15).

    Such a call does not learn in which epoch it ran.
    """


class ObservedGrant(NamedTuple):
    """A lease that the store granted at some time before `observed_at`."""

    tenant: int
    epoch: int
    replica: int
    observed_at: float


class Fault(NamedTuple):
    """One fault that was injected into a replica."""

    kind: FaultKind
    replica: int
    began_at: float
    ended_at: float
    held: tuple[ObservedGrant, ...]
    """The leases that the replica held when the fault began."""
    stalled: bool = False
    """Whether a freeze was cut short because the replica held a store's file lock."""


class Alarm(NamedTuple):
    """Something that no fault explains, such as a replica that ends by itself (DRILL-6)."""

    at: float
    tenant: int | None
    text: str


class LedgerRows(NamedTuple):
    """A ledger's two tables, as restored at the end. Every write puts its number in both."""

    entries: tuple[int, ...] = ()
    twins: frozenset[int] = frozenset()


@dataclass(slots=True)
class DrillHistory:
    """Everything that one drill recorded."""

    calls: list[CallRecord] = field(default_factory=list)
    grants: list[ObservedGrant] = field(default_factory=list)
    released: set[tuple[int, int]] = field(default_factory=set)
    """Each tenant and epoch whose owner asked the store to free the lease."""
    packs_stored: set[str] = field(default_factory=set)
    packs_read: set[str] = field(default_factory=set)
    faults: list[Fault] = field(default_factory=list)
    alarms: list[Alarm] = field(default_factory=list)
    ledgers: dict[int, LedgerRows] = field(default_factory=dict)
    outage: str | None = None
    """Why the drill ended early, if service did not resume. A slow machine can cause that."""

    def select(self, outcome: CallOutcome, *kinds: CallKind) -> list[CallRecord]:
        return [each for each in self.calls if each.outcome is outcome and each.kind in kinds]

    def select_local(self, *kinds: CallKind) -> list[CallRecord]:
        """Return the acknowledged calls whose epoch is known."""
        calls = self.select(CallOutcome.ACKNOWLEDGED, *kinds)
        return [each for each in calls if not each.is_remote]

    def writes_by_epoch(self) -> dict[tuple[int, int], list[CallRecord]]:
        """Return the acknowledged writes, grouped and sorted by (tenant, epoch)."""
        writes_by_epoch: dict[tuple[int, int], list[CallRecord]] = {}
        for write in self.select_local(CallKind.WRITE):
            writes_by_epoch.setdefault((write.tenant, write.epoch), []).append(write)
        return dict(sorted(writes_by_epoch.items()))

    def restores(self) -> dict[tuple[int, int], tuple[float, float]]:
        """Return, for each (tenant, epoch) that was opened, when it was granted and opened."""
        granted = {(grant.tenant, grant.epoch): grant.observed_at for grant in self.grants}
        spans: dict[tuple[int, int], tuple[float, float]] = {}
        for opened in self.select(CallOutcome.ACKNOWLEDGED, CallKind.OPEN):
            tenant_epoch = opened.tenant, opened.epoch
            spans.setdefault(tenant_epoch, (granted[tenant_epoch], opened.ended_at))
        return spans
