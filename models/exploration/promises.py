"""The facts that scripts report, and the check that every ledger read agrees with them.

A ledger is represented by the labels of its rows, in the order written. Nothing here depends on how
tenure works.
"""

import math
from typing import NamedTuple

from tenure.lease.rules import ORIGIN, Position

RowLabels = tuple[str, ...]


class InvariantViolation(AssertionError):  # noqa: N818
    """The shipped code has broken a requirement of spec/."""


class Written(NamedTuple):
    """A row was inserted. It may never be acknowledged."""

    label: str
    position: Position
    ledger: RowLabels


class Refused(NamedTuple):
    """The caller heard that this row was not applied."""

    label: str


class EpochPromise(NamedTuple):
    """Every later ledger starts with these rows, and has no other from before this epoch."""

    epoch: int
    rows: RowLabels


class LedgerRead(NamedTuple):
    """A ledger that somebody was shown. `epoch` is 0 for an export."""

    epoch: int
    rows: RowLabels
    must_keep: frozenset[EpochPromise] = frozenset()
    """All that was promised before it began. For a plain read, only what its own owner showed."""


class Replacement(NamedTuple):
    """A forget, import, rollback or accepted recovery has sent a write, so it may take effect."""

    epoch: int
    to: Position
    """It gives the ledger as of this position."""
    through: tuple[float, float] = (math.inf, 0)
    """It may drop no acknowledged row past this one."""


class Settled(NamedTuple):
    """The caller heard whether the replacement in this epoch was made."""

    epoch: int
    took_effect: bool


class Forgotten(NamedTuple):
    """The forget in this epoch has succeeded. Not even a rollback may bring an older row back."""

    epoch: int


class OutsideModel(NamedTuple):
    """An operator's verb has made a write that the z3 model has no step for."""


class ChecksumMismatch(NamedTuple):
    """An owner has found that its ledger is not what its commits add up to."""

    requirement: str = "COPY-27"


class Ended(NamedTuple):
    """A step of a script is over."""

    number: int
    verb: str
    error: type[Exception] | None


class PromiseChecker:
    """Works out from a set of facts what has been promised, and checks ledgers against that."""

    def __init__(self, facts: frozenset) -> None:
        def of(kind):
            return sorted(fact for fact in facts if type(fact) is kind)

        if of(ChecksumMismatch):
            raise InvariantViolation("COPY-27: a snapshot finds that the capture missed a change")
        self._written = {fact.label: fact for fact in of(Written)}
        self._refused = {fact.label for fact in of(Refused)}
        self._reads = of(LedgerRead)
        possible = (each for each in of(Replacement) if Settled(each.epoch, False) not in facts)
        self._replacements = {
            each: EpochPromise(each.epoch, self._at(each.to)) for each in possible
        }
        certain = (new for new in self._replacements.values() if Settled(new.epoch, True) in facts)
        self._floors = [each.epoch for each in of(Forgotten)]
        self.made = frozenset({*of(EpochPromise), *certain})
        """Every promise so far, including those of replacements that surely took effect."""

    def check_reads(self, base_is_lost: bool) -> None:
        for read in self._reads:
            who = f"owner {read.epoch}" if read.epoch else "an export"
            self.check(read.rows, read.epoch, who, base_is_lost)
            for promise in sorted(read.must_keep):
                self._check_kept(promise, read.rows, math.inf, f"COPY-5: {who}", base_is_lost)

    def check(self, rows: RowLabels, epoch: float, who: str, base_is_lost: bool) -> None:
        """Raise unless the owner of `epoch` may find these rows."""
        if refused := self._refused.intersection(rows):
            raise InvariantViolation(
                f"COPY-6: {who} reads {show(rows)}, but {min(refused)} was refused"
            )
        if rows and (rows[-1] not in self._written or self._written[rows[-1]].ledger != rows):
            raise InvariantViolation(f"COPY-8: {who} reads {show(rows)}, which no owner ever had")
        floor = max((each for each in self._floors if each < epoch), default=0)
        if rows and self._written[rows[0]].position.epoch < floor:
            raise InvariantViolation(f"COPY-15: {who} reads {show(rows)}, which was forgotten")
        for promise in sorted(self.made):
            if promise.epoch < epoch:
                self._check_kept(promise, rows, epoch, f"COPY-3: {who}", base_is_lost)

    def _check_kept(
        self, promise: EpochPromise, rows: RowLabels, epoch: float, subject: str, base_is_lost: bool
    ) -> None:
        """Check that the rows keep the promise, or a later replacement that may have ended it."""
        end = self._written[promise.rows[-1]].position if promise.rows else ORIGIN
        excuses = [
            new
            for replacement, new in self._replacements.items()
            if promise.epoch < new.epoch < epoch and end <= replacement.through
        ]
        if not any(self._keeps(rows, each, base_is_lost) for each in (promise, *excuses)):
            raise InvariantViolation(
                f"{subject} reads {show(rows)}, but epoch {promise.epoch} promised"
                f" {show(promise.rows)}"
            )

    def _keeps(self, rows: RowLabels, promise: EpochPromise, base_is_lost: bool) -> bool:
        count = len(promise.rows)
        # OPS-L10: without an epoch's base, a commit of unknown outcome before it may appear.
        is_excused = base_is_lost and promise not in self._replacements.values()
        older = (self._written[label].position.epoch < promise.epoch for label in rows[count:])
        return rows[:count] == promise.rows and (is_excused or not any(older))

    def _at(self, position: Position) -> RowLabels:
        """The ledger as of a position: that epoch's last write by then, or else what it found."""
        own = [w for w in self._written.values() if w.position.epoch == position.epoch]
        ledgers = [w.ledger for w in own if w.position <= position]
        found = [read.rows for read in self._reads if read.epoch == position.epoch > 0]
        return max(ledgers, key=len, default=min(found, key=len, default=()))


def show(rows: RowLabels) -> str:
    return f"[{', '.join(rows)}]"
