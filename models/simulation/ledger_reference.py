"""What clients may rely on, in terms that owe nothing to the code under test.

A ledger's *state* is the labels of its writes, in order. A *grant* is one successful acquire,
numbered as they happen; it equals the epoch until the lease store is rolled back.
"""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

LedgerState = tuple[str, ...]


class SpecViolation(AssertionError):  # noqa: N818
    def __init__(self, requirement: str, text: str) -> None:
        super().__init__(f"{requirement}: {text}")
        self.requirement = requirement
        self.text = text


def demand(holds: object, requirement: str, text: str) -> None:
    if not holds:
        raise SpecViolation(requirement, text)


def show(state: LedgerState) -> str:
    return f"[{', '.join(state)}]"


class Write(NamedTuple):
    grant: float
    on: LedgerState
    clock: float


class Promise(NamedTuple):
    """Later owners start with `kept`, and hold nothing older than `grant` but `inherited`."""

    grant: int
    inherited: LedgerState
    kept: LedgerState


class LedgerReference:
    def __init__(self) -> None:
        self.writes: dict[str, Write] = {}
        self.restored: dict[int, LedgerState] = {}
        self.shown: dict[int, LedgerState] = {}
        self.promises: dict[int, Promise] = {}
        self.fresh_starts: dict[int, Promise] = {}
        """Forgets, imports, rollbacks and lossy recoveries that may have taken effect. Each ends
        the promises before it."""
        self.unnoticed: dict[int, Promise] = {}
        """LIMIT-3: by the grant that could not notice a deletion, what is left of a promise."""
        self.newest_writer = 0
        self.binding = True
        """LIMIT-5: whether an acknowledgement still promises anything."""
        self._seen: set[str] = set()
        self._refused: set[str] = set()

    def saw(self, grant: int, state: LedgerState) -> None:
        """A transaction has read `state`, provisionally."""
        self._check_real(state)
        shown = self.shown.get(grant, ())
        demand(extends(state, shown), "LEDGER-1", f"{show(state)} is read after {show(shown)}")
        if grant not in self.restored:
            self.restored[grant] = state
            self._check_restore(grant, self.promises.values())

    def wrote(self, label: str, grant: int, on: LedgerState, clock: float) -> None:
        self.writes[label] = Write(grant, on, clock)

    def refused(self, label: str) -> None:
        demand(label not in self._seen, "COPY-6", f"{label} is refused, but has been read")
        self._refused.add(label)

    def acknowledged(self, grant: int, state: LedgerState, clock: float, rpo: float) -> None:
        """A transaction has ended with `state`. Only writes younger than `rpo` may still go."""
        self.shown[grant] = max(self.shown.get(grant, ()), state, key=len)
        young = (w for w in map(self.writes.get, state) if w.grant == grant)
        kept = next((w.on for w in young if clock - w.clock < rpo), state)
        self._promise(Promise(grant, self.restored[grant], kept))
        if state != self.restored[grant]:
            self.newest_writer = max(self.newest_writer, grant)

    def handed_off(self, grant: int) -> None:
        if grant in self.shown:
            self._promise(Promise(grant, self.restored[grant], self.shown[grant]))

    def may_start_afresh(self, grant: int, state: LedgerState, inherited: LedgerState = ()) -> None:
        self.fresh_starts[grant] = Promise(grant, inherited, state)

    def started_afresh(self, grant: int, state: LedgerState, inherited: LedgerState = ()) -> None:
        self._promise(Promise(grant, inherited, state))
        self.newest_writer = max(self.newest_writer, grant)

    def check_fresh(self, grant: int, newest_writer: int, requirement: str) -> None:
        stale = self.binding and newest_writer > grant
        demand(not stale, requirement, f"owner {grant} answers after owner {newest_writer} wrote")

    def check_export(
        self, state: LedgerState, promises: Mapping[int, Promise], unnoticed: Promise | None
    ) -> None:
        """`promises` are those made before the export began."""
        self._check_real(state)
        for promise in promises.values():
            if promise.grant in self.promises:
                self._check_kept(promise, state, math.inf, unnoticed, "COPY-17", "an export has")

    def check_past(self, state: LedgerState, sent: tuple[int, LedgerState] | None) -> None:
        """`sent` is who sent that segment, and what they had promised by then."""
        self._check_real(state)
        grant, kept = sent or (math.inf, ())
        is_then = extends(state, kept) and all(self.writes[w].grant <= grant for w in state)
        demand(is_then, "OPS-2", f"a flush of owner {grant} is exported as {show(state)}")

    def check_undo(self, grant: int, state: LedgerState) -> None:
        """What would undo this grant's rollback is as good as what an open would have restored."""
        for promise in self.promises.values():
            if promise.grant < grant:
                self._check_kept(promise, state, grant, None, "OPS-6", "an undo would give")

    def void_through(self, grant: int) -> None:
        """LIMIT-4: this grant's forget is undone, and what it left may be any part of the past."""
        self.promises = {g: promise for g, promise in self.promises.items() if g > grant}

    def _promise(self, promise: Promise) -> None:
        earlier = self.promises.get(promise.grant)
        if self.binding and (not earlier or len(promise.kept) > len(earlier.kept)):
            self.promises[promise.grant] = promise
            # An acknowledgement may come after a successor has restored.
            for grant in self.restored:
                self._check_restore(grant, [promise])

    def _check_real(self, state: LedgerState) -> None:
        for index, label in enumerate(state):
            demand(label not in self._refused, "COPY-6", f"{label} was refused, but appears")
            made_so = self.writes[label].on == state[:index]
            demand(made_so, "COPY-8", f"{show(state)} mixes two histories")
        self._seen.update(state)

    def _check_restore(self, grant: int, promises: Iterable[Promise]) -> None:
        state = self.restored[grant]
        for promise in promises:
            if promise.grant < grant:
                self._check_kept(promise, state, grant, None, "COPY-3", f"owner {grant} restores")

    def _check_kept(
        self,
        promise: Promise,
        state: LedgerState,
        grant: float,
        unnoticed: Promise | None,
        requirement: str,
        subject: str,
    ) -> None:
        excuses = [p for g, p in self.fresh_starts.items() if promise.grant < g < grant]
        remains = [unnoticed, *(p for g, p in self.unnoticed.items() if g <= grant)]
        excuses += [p for p in remains if p and p.grant == promise.grant]
        if any(self._keeps(state, each) for each in (promise, *excuses)):
            return
        subject = f"{subject} {show(state)}, but owner {promise.grant}"
        demand(extends(state, promise.kept), requirement, f"{subject} showed {show(promise.kept)}")
        demand(promise.grant not in self.fresh_starts, "COPY-15", f"{subject} started afresh")
        raise SpecViolation("COPY-8", f"{subject} had gone on from {show(promise.inherited)}")

    def _keeps(self, state: LedgerState, promise: Promise) -> bool:
        older = tuple(label for label in state if self.writes[label].grant < promise.grant)
        return older == promise.inherited and extends(state, promise.kept)


def extends(state: LedgerState, prefix: LedgerState) -> bool:
    return state[: len(prefix)] == prefix
