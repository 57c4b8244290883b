"""DRILL-10: a history in numbers."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import median
from typing import NamedTuple

from tenure.drill.checker import Breach, Violation
from tenure.drill.history import FaultKind, History, Kind, Outcome

ALLOWANCE = 1.1
"""A failover is on time if, its restore apart, it takes no more than this many terms."""

_KILLS = FaultKind.KILL, FaultKind.KILL_OPENER


class Failover(NamedTuple):
    total_s: float
    """From a kill to the next owner's first acknowledged write."""
    restore_s: float
    """The part of it from that owner's grant to the end of its open."""


@dataclass(frozen=True, slots=True)
class FailoverTimes:
    count: int
    on_time: int
    median_s: float
    max_s: float
    median_restore_s: float
    max_without_restore_s: float


@dataclass(frozen=True, slots=True, kw_only=True)
class Figures:
    acknowledged: int
    lost: int
    unknown: int
    unknown_kept: int
    refused: int
    reads: int
    takeovers: int
    handoffs: int
    stalls: int
    faults: dict[str, int]
    failover: FailoverTimes | None


def summarize(history: History, violations: Sequence[Violation], ttl: float) -> Figures:
    unknown = history.select(Outcome.UNKNOWN, Kind.WRITE)
    kept = {number for ledger in history.ledgers.values() for number in ledger.entries}
    takeovers, handoffs = count_changes_of_owner(history)
    return Figures(
        acknowledged=len(history.select(Outcome.ACKNOWLEDGED, Kind.WRITE)),
        lost=sum(violation.breach is Breach.LOST for violation in violations),
        unknown=len(unknown),
        unknown_kept=sum(write.number in kept for write in unknown),
        refused=len(history.select(Outcome.REFUSED, Kind.WRITE)),
        reads=len(history.select(Outcome.ACKNOWLEDGED, Kind.READ, Kind.STRICT_READ)),
        takeovers=takeovers,
        handoffs=handoffs,
        stalls=sum(fault.stalled for fault in history.faults),
        faults=dict(Counter(sorted(fault.kind.value for fault in history.faults))),
        failover=_times(_failovers(history), ttl),
    )


def count_changes_of_owner(history: History) -> tuple[int, int]:
    """Takeovers and handoffs. Both replicas must have acknowledged a write for one to count."""
    was_released = [
        (old.tenant, old.epoch) in history.released
        for old, new in pairwise(writes[0] for writes in history.terms().values())
        if old.tenant == new.tenant and old.replica != new.replica
    ]
    return was_released.count(False), was_released.count(True)


def _failovers(history: History) -> list[Failover]:
    terms, restores = history.terms(), history.restores()
    found = []
    for kill in (fault for fault in history.faults if fault.kind in _KILLS):
        for lease in kill.held:
            later = (term for term in terms if term[0] == lease.tenant and term[1] > lease.epoch)
            if term := next(later, None):
                granted_at, opened_at = restores[term]
                total_s = terms[term][0].ended_at - kill.began_at
                found.append(Failover(total_s, opened_at - granted_at))
    return found


def _times(failovers: Sequence[Failover], ttl: float) -> FailoverTimes | None:
    if not failovers:
        return None
    without_restore = [each.total_s - each.restore_s for each in failovers]
    return FailoverTimes(
        count=len(failovers),
        on_time=sum(seconds <= ALLOWANCE * ttl for seconds in without_restore),
        median_s=round(median(each.total_s for each in failovers), 3),
        max_s=round(max(each.total_s for each in failovers), 3),
        median_restore_s=round(median(each.restore_s for each in failovers), 3),
        max_without_restore_s=round(max(without_restore), 3),
    )
