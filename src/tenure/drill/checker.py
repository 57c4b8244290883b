"""The protocol's invariants, as pure functions of a drill's history (DRILL-5).

One event counts as before another only if the drill heard of the first before it sent the second. A
slow pipe or a frozen replica can therefore hide a violation, but never invent one.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from enum import StrEnum
from itertools import accumulate
from typing import NamedTuple

from tenure.drill.history import CallKind, CallOutcome, CallRecord, DrillHistory, LedgerTail

_TRANSACTIONS = CallKind.WRITE, CallKind.READ, CallKind.STRICT_READ


class ViolationKind(StrEnum):
    """The ways in which a history can break an invariant."""

    LOST = "lost"
    SHOWN_LOST = "shown and lost"
    REFUSED_APPEARS = "refused but applied"
    STRAY = "stray"
    TORN = "torn"
    STALE = "stale"
    TWO_OWNERS = "two owners"
    TWO_WRITERS = "two writers"
    ALARM = "alarm"


class DrillViolation(NamedTuple):
    """One broken invariant. The names of the fields are keys in the output of `--json`."""

    breach: ViolationKind
    tenant: int | None
    at: float | None
    text: str


def check(history: DrillHistory) -> list[DrillViolation]:
    invariants = (
        _nothing_unexplained_happens,
        _nothing_acknowledged_or_shown_is_lost,
        _nothing_refused_appears,
        _only_what_was_sent_appears,
        _writes_are_whole_or_absent,
        _writes_and_strict_reads_are_fresh,
        _an_epoch_has_one_owner,
        _there_are_never_two_writers,
    )
    return [violation for invariant in invariants for violation in invariant(history)]


def _nothing_unexplained_happens(history: DrillHistory) -> Iterator[DrillViolation]:
    for alarm in history.alarms:
        yield DrillViolation(ViolationKind.ALARM, alarm.tenant, alarm.at, alarm.text)


def _nothing_acknowledged_or_shown_is_lost(history: DrillHistory) -> Iterator[DrillViolation]:
    kept = _kept_writes(history)
    for done in history.select(CallOutcome.ACKNOWLEDGED, *_TRANSACTIONS):
        if done.tenant not in kept:
            # This tenant's ledger could not be read, which counts as an outage (DRILL-6).
            continue
        if done.kind is CallKind.WRITE and done.number not in kept[done.tenant]:
            yield _violation(ViolationKind.LOST, done, "was acknowledged, and is not in the ledger")
        elif not _begins_with(history.ledgers[done.tenant].entries, done.tail):
            text = "showed a past that the ledger does not have"
            yield _violation(ViolationKind.SHOWN_LOST, done, text)


def _nothing_refused_appears(history: DrillHistory) -> Iterator[DrillViolation]:
    kept = _kept_writes(history)
    for write in history.select(CallOutcome.REFUSED, CallKind.WRITE):
        if write.number in kept.get(write.tenant, ()):
            text = "was refused, and is in the ledger"
            yield _violation(ViolationKind.REFUSED_APPEARS, write, text)


def _only_what_was_sent_appears(history: DrillHistory) -> Iterator[DrillViolation]:
    sent = Counter((op.tenant, op.number) for op in history.calls if op.kind is CallKind.WRITE)
    found = Counter((t, n) for t, ledger in history.ledgers.items() for n in ledger.entries)
    for tenant, number in found - sent:
        text = f"write {number} is in the ledger more often than it was sent there"
        yield DrillViolation(ViolationKind.STRAY, tenant, None, text)


def _writes_are_whole_or_absent(history: DrillHistory) -> Iterator[DrillViolation]:
    for tenant, ledger in history.ledgers.items():
        for number in sorted(ledger.twins.symmetric_difference(ledger.entries)):
            text = f"half of write {number} is in the ledger"
            yield DrillViolation(ViolationKind.TORN, tenant, None, text)


def _writes_and_strict_reads_are_fresh(history: DrillHistory) -> Iterator[DrillViolation]:
    """Plain reads are not checked, because under a frozen clock they may be stale (LIMIT-1)."""
    shown = history.select(CallOutcome.ACKNOWLEDGED, *_TRANSACTIONS)
    longest = _highest_before((done.tenant, done.ended_at, done.tail.length) for done in shown)
    for done in history.select(CallOutcome.ACKNOWLEDGED, CallKind.WRITE, CallKind.STRICT_READ):
        # A write's tail includes the write itself, which it did not find there.
        found = done.tail.length - (done.kind is CallKind.WRITE)
        if found < (known := longest(done.tenant, done.sent_at)):
            text = f"found {found} writes after {known} had been shown"
            yield _violation(ViolationKind.STALE, done, text)


def _an_epoch_has_one_owner(history: DrillHistory) -> Iterator[DrillViolation]:
    owners: dict[tuple[int, int], int] = {}
    for grant in history.grants:
        if (grant.tenant, grant.epoch) in owners:
            text = f"epoch {grant.epoch} was granted again, to replica {grant.replica}"
            yield DrillViolation(ViolationKind.TWO_OWNERS, grant.tenant, grant.observed_at, text)
        owners[grant.tenant, grant.epoch] = grant.replica
    granted = {(grant.tenant, grant.epoch, grant.replica) for grant in history.grants}
    for done in history.select_local(*_TRANSACTIONS):
        if (done.tenant, done.epoch, done.replica) not in granted:
            text = "was served without a grant of that epoch"
            yield _violation(ViolationKind.TWO_OWNERS, done, text)


def _there_are_never_two_writers(history: DrillHistory) -> Iterator[DrillViolation]:
    newest = _highest_before((each.tenant, each.observed_at, each.epoch) for each in history.grants)
    for write in history.select_local(CallKind.WRITE):
        if write.epoch < (epoch := newest(write.tenant, write.sent_at)):
            text = f"was acknowledged, though sent after epoch {epoch} was granted"
            yield _violation(ViolationKind.TWO_WRITERS, write, text)


def _kept_writes(history: DrillHistory) -> dict[int, set[int]]:
    return {tenant: set(ledger.entries) for tenant, ledger in history.ledgers.items()}


def _begins_with(entries: tuple[int, ...], tail: LedgerTail) -> bool:
    """Return whether the final ledger continues the one that a transaction saw."""
    return not tail.length or entries[tail.length - 1 : tail.length] == (tail.last_write,)


def _highest_before(marks: Iterable[tuple[int, float, int]]) -> Callable[[int, float], int]:
    """Index (tenant, time, value) marks, to look up a tenant's highest value before a time.

    The look-up gives 0 if there is no earlier mark.
    """
    times: dict[int, list[float]] = {}
    values: dict[int, list[int]] = {}
    for tenant, at, value in sorted(marks):
        times.setdefault(tenant, []).append(at)
        values.setdefault(tenant, [0]).append(value)
    highest = {tenant: list(accumulate(each, max)) for tenant, each in values.items()}
    return lambda tenant, at: highest.get(tenant, [0])[bisect_left(times.get(tenant, []), at)]


def _violation(breach: ViolationKind, call: CallRecord, text: str) -> DrillViolation:
    who = f"by replica {call.replica} in epoch {call.epoch}"
    if call.is_remote:
        who = f"through replica {call.replica}"
    text = f"{call.kind} {call.number} {who} {text}"
    return DrillViolation(breach, call.tenant, call.ended_at, text)
