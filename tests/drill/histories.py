"""Scripted histories, for the tests of the checker and the report."""

from tenure.drill.history import (
    CallKind,
    CallOutcome,
    CallRecord,
    DrillHistory,
    Fault,
    LedgerRows,
    LedgerTail,
    ObservedGrant,
)


class HistoryBuilder:
    """Builds a history. Each step takes a second after the last, unless it is given times."""

    def __init__(self):
        self.history = DrillHistory()
        self.now = 0.0

    def grant(self, replica, epoch, *, tenant=1, restore_s=1):
        self.now += 1
        grant = ObservedGrant(tenant, epoch, replica, self.now)
        self.history.grants.append(grant)
        self.call(CallKind.OPEN, replica, epoch, tenant=tenant, ended_at=self.now + restore_s)
        return grant

    def write(self, replica, epoch, position, **rest):
        number = len(self.history.calls) + 1
        return self.call(CallKind.WRITE, replica, epoch, LedgerTail(position, number), **rest)

    def call(
        self, kind, replica, epoch, tail=(), *, tenant=1, outcome=CallOutcome.ACKNOWLEDGED, **at
    ):
        times = {"sent_at": self.now + 0.5, "ended_at": self.now + 1} | at
        self.now = max(self.now, times["ended_at"])
        number = len(self.history.calls) + 1
        who = {"tenant": tenant, "replica": replica, "epoch": epoch}
        self.history.calls.append(
            CallRecord(
                number=number, kind=kind, outcome=outcome, tail=LedgerTail(*tail), **who, **times
            )
        )
        return number

    def fault(self, kind, *held, stalled=False):
        self.history.faults.append(
            Fault(kind, held[0].replica, self.now, self.now + 1, held, stalled)
        )

    def ends_with(self, *entries, tenant=1, twins=None):
        twins = frozenset(entries if twins is None else twins)
        self.history.ledgers[tenant] = LedgerRows(entries, twins)
        return self.history
