"""The reference model of one tenant's ledger: what clients were told, and so may rely on.

It shares no code with tenure. A ledger's *state* is the labels of its writes, in order. A *grant*
is one successful acquire. Grants are numbered as they happen, so a grant's number equals its epoch
until the lease store is rewound.
"""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

LedgerState = tuple[str, ...]


class SpecViolation(AssertionError):  # noqa: N818
    """The simulated system has broken the requirement of spec/ with this id."""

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
    """One write: the grant that made it, the state that it was made on, and its owner's time."""

    grant: float
    on: LedgerState
    clock: float


class Promise(NamedTuple):
    """What the owner of `grant` has promised about every later ledger.

    That ledger starts with `kept`, and its writes from earlier grants are exactly `inherited`.
    """

    grant: int
    inherited: LedgerState
    kept: LedgerState


class LedgerReference:
    """Hears of every read, write and acknowledgement, and raises if one breaks a promise."""

    def __init__(self) -> None:
        self.writes: dict[str, Write] = {}
        self.restored: dict[int, LedgerState] = {}
        """By grant, the state that its owner read first."""
        self.shown: dict[int, LedgerState] = {}
        """By grant, the longest state that its owner has acknowledged."""
        self.promises: dict[int, Promise] = {}
        self.fresh_starts: dict[int, Promise] = {}
        """By grant, the forgets, imports, rollbacks and lossy recoveries that may have taken
        effect. Each of them ends the promises made before it."""
        self.unnoticed: dict[int, Promise] = {}
        """By a grant that could not notice deleted copies, what is left of a promise (LIMIT-3)."""
        self.newest_writer = 0
        self.binding = True
        """False once a rewound lease store has voided later acknowledgements (LIMIT-5)."""
        self._seen: set[str] = set()
        self._refused: set[str] = set()

    def saw(self, grant: int, state: LedgerState, shown_before: LedgerState | None = None) -> None:
        """A transaction or a read has found `state`, but has not yet been acknowledged.

        Commits go on beside a read, so it owes only what its owner had `shown_before` it began.
        """
        self._check_real(state)
        requirement, shown = "READ-2", shown_before
        if shown is None:
            requirement, shown = "LEDGER-1", self.shown.get(grant, ())
        demand(extends(state, shown), requirement, f"{show(state)} is read after {show(shown)}")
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
        """A handoff has ended, which promises all that the owner has shown, whatever `rpo` is."""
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
        """Check that an export keeps `promises`, which are those made before it began."""
        self._check_real(state)
        for promise in promises.values():
            if promise.grant in self.promises:
                self._check_kept(promise, state, math.inf, unnoticed, "COPY-17", "an export has")

    def check_past(self, state: LedgerState, sent: tuple[int, LedgerState] | None) -> None:
        """Check an export of an earlier point.

        `sent` is the grant that sent the point's segment, and what it had promised by then.
        """
        self._check_real(state)
        grant, kept = sent or (math.inf, ())
        is_then = extends(state, kept) and all(self.writes[w].grant <= grant for w in state)
        demand(is_then, "OPS-2", f"a flush of owner {grant} is exported as {show(state)}")

    def check_undo(self, grant: int, state: LedgerState) -> None:
        """Check that the undo point of this grant's rollback keeps every earlier promise."""
        for promise in self.promises.values():
            if promise.grant < grant:
                self._check_kept(promise, state, grant, None, "OPS-6", "an undo would give")

    def void_through(self, grant: int) -> None:
        """Drop the promises up to this grant, whose forget a rewound store has undone (LIMIT-4)."""
        self.promises = {g: promise for g, promise in self.promises.items() if g > grant}

    def _promise(self, promise: Promise) -> None:
        earlier = self.promises.get(promise.grant)
        if self.binding and (not earlier or len(promise.kept) > len(earlier.kept)):
            self.promises[promise.grant] = promise
            # An acknowledgement may come after a successor has restored.
            for grant in self.restored:
                self._check_restore(grant, [promise])

    def _check_real(self, state: LedgerState) -> None:
        """Check that some owner really had this state, and that no write in it was refused."""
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
        """Check that `state`, as `grant` sees it, keeps the promise or one that has replaced it."""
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
