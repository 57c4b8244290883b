"""DRILL-4: what the drill saw. Times are seconds on its own clock, which no fault touches."""

from dataclasses import dataclass, field
from enum import Enum, StrEnum
from typing import NamedTuple


class CallKind(StrEnum):
    OPEN = "open"
    WRITE = "write"
    READ = "read"
    STRICT_READ = "strict read"
    RELEASE = "release"


class CallOutcome(Enum):
    ACKNOWLEDGED = "acknowledged"
    REFUSED = "refused"
    UNKNOWN = "unknown"


class FaultKind(StrEnum):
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
    """The end of a ledger as a transaction left it. A write is sent once, so it names its past."""

    length: int = 0
    last_write: int = 0


@dataclass(frozen=True, slots=True, kw_only=True)
class CallRecord:
    number: int
    kind: CallKind
    tenant: int
    replica: int
    sent_at: float
    ended_at: float
    outcome: CallOutcome
    epoch: int
    tail: LedgerTail


class ObservedGrant(NamedTuple):
    """The lease store made it at some time before `heard_at`."""

    tenant: int
    epoch: int
    replica: int
    observed_at: float


class Fault(NamedTuple):
    kind: FaultKind
    replica: int
    began_at: float
    ended_at: float
    held: tuple[ObservedGrant, ...]
    """The victim's leases when it began."""
    stalled: bool = False


class Alarm(NamedTuple):
    """DRILL-6: something that no fault explains."""

    at: float
    tenant: int | None
    text: str


class LedgerRows(NamedTuple):
    """A tenant as restored at the end. Every write puts its number in both tables."""

    entries: tuple[int, ...] = ()
    twins: frozenset[int] = frozenset()


@dataclass(slots=True)
class DrillHistory:
    calls: list[CallRecord] = field(default_factory=list)
    grants: list[ObservedGrant] = field(default_factory=list)
    released: set[tuple[int, int]] = field(default_factory=set)
    """Each tenant and epoch whose owner asked the store to free the lease."""
    faults: list[Fault] = field(default_factory=list)
    alarms: list[Alarm] = field(default_factory=list)
    ledgers: dict[int, LedgerRows] = field(default_factory=dict)
    outage: str | None = None
    """Why the drill ended early, if service did not resume. A slow machine can cause that."""

    def select(self, outcome: CallOutcome, *kinds: CallKind) -> list[CallRecord]:
        return [each for each in self.calls if each.outcome is outcome and each.kind in kinds]

    def writes_by_epoch(self) -> dict[tuple[int, int], list[CallRecord]]:
        """The acknowledged writes of each tenant and epoch that has any, in that order."""
        writes_by_epoch: dict[tuple[int, int], list[CallRecord]] = {}
        for write in self.select(CallOutcome.ACKNOWLEDGED, CallKind.WRITE):
            writes_by_epoch.setdefault((write.tenant, write.epoch), []).append(write)
        return dict(sorted(writes_by_epoch.items()))

    def restores(self) -> dict[tuple[int, int], tuple[float, float]]:
        """For each tenant and epoch that was opened, from its grant to the end of that open."""
        granted = {(grant.tenant, grant.epoch): grant.observed_at for grant in self.grants}
        spans: dict[tuple[int, int], tuple[float, float]] = {}
        for opened in self.select(CallOutcome.ACKNOWLEDGED, CallKind.OPEN):
            tenant_epoch = opened.tenant, opened.epoch
            spans.setdefault(tenant_epoch, (granted[tenant_epoch], opened.ended_at))
        return spans
