"""The invariants: what must hold in every explored state, and at every step."""

import math
from collections.abc import Callable
from functools import cache, lru_cache

from models.exploration.client import ERASERS
from models.exploration.promises import (
    Ended,
    InvariantViolation,
    LedgerRead,
    PromiseChecker,
    RowLabels,
)
from models.exploration.replica import NumberedCall, ReplicaNode, ReplicaTree
from models.exploration.scenarios import OLD_KEY, Scenario
from models.exploration.stores import PortCall, StoreState, parse
from tenure import (
    CopyDamagedError,
    FencedError,
    LeaseHeldError,
    OutcomeUnknownError,
    StoreMismatchError,
    StoreUnavailableError,
)
from tenure.copies.encoding import key_id
from tenure.copies.names import Kind

# What a lost lease or a failed call may lead to. Any other error needs a reason.
_USUAL_ERRORS = FencedError, LeaseHeldError, OutcomeUnknownError, StoreUnavailableError


def promises_of(nodes: tuple[ReplicaNode, ...]) -> PromiseChecker:
    return _promises(tuple(node.facts for node in nodes))


@lru_cache(4096)
def _promises(facts: tuple[frozenset, ...]) -> PromiseChecker:
    return PromiseChecker(frozenset().union(*facts))


def erased_by(verb: str, stores: StoreState, in_flight: list[PortCall]) -> frozenset[str]:
    """The objects that must be gone once this verb succeeds (COPY-13, COPY-15, OPS-11, OPS-12)."""
    # A compact waits for its own replica's uploads, so it answers for those too.
    own = {call.args for call in in_flight if (verb, call.method) == ("compact", "put_if_absent")}

    def must_go(name: str, data: bytes) -> bool:
        is_base = parse(name).kind is Kind.BASE
        if verb == "rekey":
            return is_base and key_id(OLD_KEY).encode() in data
        return verb == "forget" or not is_base

    return frozenset(name for name, data in stores.objects | own if must_go(name, data))


class InvariantChecker:
    """Checks the states and steps of one scenario, and remembers which verbs have succeeded.

    It judges the stores by letting a *newcomer*, a fresh real router, open the tenant from them.
    """

    def __init__(self, scenario: Scenario, new_replica: Callable[[str, str], ReplicaTree]) -> None:
        self._scenario = scenario
        self._opener = new_replica("newcomer", "open")
        self._recoverer = new_replica("newcomer", "recover open") if scenario.damage else None
        self._succeeded: set[tuple[int, int]] = set()
        self._stored: set[str] = set()
        self._newcomer_reads = cache(self._newcomer_reads)
        self._check_ledger = cache(self._check_ledger)
        self._endings = cache(self._endings)
        self._put_back = cache(self._put_back)

    def check_state(self, stores: StoreState, nodes: tuple[ReplicaNode, ...]) -> None:
        """Check that a newcomer would read all that was promised, if every replica stopped here."""
        rows = self._newcomer_reads(stores)
        base_is_lost = stores.damaged_kind() is Kind.BASE
        self._check_ledger(rows, tuple([node.facts for node in nodes]), base_is_lost)

    def check_step(self, index: int, node: ReplicaNode, stores: StoreState) -> None:
        """Check the puts and the outcomes of a replica that has just reached this node."""
        for name in self._put_back(node):
            if not stores.damaged or stores.damaged[0] != name:
                raise InvariantViolation(
                    f"COPY-25: {parse(name).name} is put back, but was never damaged"
                )
        for _, verb, error in self._endings(index, node):
            if error is None and verb in ERASERS:
                left = [name for name, _ in stores.objects if (index, name) in stores.to_erase]
                if left:
                    raise InvariantViolation(f"{verb} succeeds, but leaves {parse(min(left)).name}")
            if error and not issubclass(error, self._allowed_errors(stores)):
                raise InvariantViolation(f"{verb} fails with {error.__name__}, for no reason")

    def check_it_all_happened(self) -> None:
        """Check that every verb succeeded somewhere, and that the wanted kind of copy was stored.

        Otherwise the scenario would pass without showing anything about them.
        """
        wanted = self._scenario.must_store
        if wanted and not any(wanted(parse(name)) for name in self._stored):
            raise InvariantViolation("no state has the kind of copy that the scenario is about")
        for index, (name, script) in enumerate(self._scenario.scripts.items()):
            for number, word in enumerate(script.split()):
                if not word.endswith(("/", "!")) and (index, number) not in self._succeeded:
                    raise InvariantViolation(f"{name}'s {word} succeeds in no state")

    def _allowed_errors(self, stores: StoreState) -> tuple[type[Exception], ...]:
        allowed = *_USUAL_ERRORS, *self._scenario.refusals
        if stores.damaged:
            allowed += (CopyDamagedError,)
        if stores.damaged and self._scenario.faults:
            # COPY-11: a retry takes its own first put, damaged since, for another's object.
            allowed += (StoreMismatchError,)
        return allowed

    def _endings(self, index: int, node: ReplicaNode) -> list[Ended]:
        if _puts([node]) and len(dict(sent := _puts(node.history()))) < len(sent):
            raise InvariantViolation("COPY-2: two contents are sent under one name")
        endings = [event for event in node.events if isinstance(event, Ended)]
        self._succeeded |= {(index, each.number) for each in endings if each.error is None}
        return endings

    def _put_back(self, node: ReplicaNode) -> list[str]:
        """The bases that it sends now, although it has heard before that they were stored."""
        bases = [put for put in _puts([node]) if parse(put[0]).kind is Kind.BASE]
        steps = (each.step for each in node.history() if each.step) if bases else ()
        stored = {sent.request.args for sent, answer in steps if answer is True}
        return [name for name, data in bases if (name, data) in stored]

    def _check_ledger(self, rows: RowLabels | None, facts: tuple, base_is_lost: bool) -> None:
        promises = _promises(facts)
        promises.check_reads(base_is_lost)
        if rows is not None:
            promises.check(rows, math.inf, "a newcomer", base_is_lost)

    def _newcomer_reads(self, stores: StoreState) -> RowLabels | None:
        """The rows that a newcomer reads, or None if both its open and `recover` rightly refuse."""
        self._stored.update(name for name, _ in stores.objects)
        rows, error = _run_alone(self._opener, stores)
        if error is CopyDamagedError and _may_refuse(stores):
            rows, error = _run_alone(self._recoverer, stores)
            if error is CopyDamagedError:
                return None
        if error:
            raise InvariantViolation(f"COPY-3: a newcomer is refused with {error.__name__}")
        return rows


def _puts(nodes: list[ReplicaNode]) -> set[tuple[str, bytes]]:
    calls = (
        event.request for node in nodes for event in node.events if isinstance(event, NumberedCall)
    )
    return {call.args for call in calls if call.method == "put_if_absent"}


def _run_alone(
    replica: ReplicaTree, stores: StoreState
) -> tuple[RowLabels | None, type[Exception] | None]:
    """Run a script with no fault and no rival. Returns what it reads, and its first error."""
    node = replica.root
    while node.waiting:
        sent = node.waiting[0]
        stores, answer = stores.outcomes(sent.request)[0]
        node = replica.child(node, sent, answer)
    rows = (fact.rows for fact in node.facts if isinstance(fact, LedgerRead))
    endings = sorted(fact for fact in node.facts if isinstance(fact, Ended))
    return next(rows, None), next((each.error for each in endings if each.error), None)


def _may_refuse(stores: StoreState) -> bool:
    """Whether the damage may make an open fail (COPY-9, COPY-10, COPY-21).

    Only damage to the newest base may, or to a segment that a restore could need.
    """
    if not stores.damaged:
        return False
    damaged, stored = parse(stores.damaged[0]), [parse(name) for name, _ in stores.objects]
    newest = max((copy.position.epoch for copy in stored if copy.kind is Kind.BASE), default=0)
    if damaged.kind is Kind.BASE:
        # COPY-25: an owner deletes its damaged base before it puts it back.
        is_bad = stores.damaged in stores.objects or damaged not in stored
        return is_bad and damaged.position.epoch >= newest
    snapshots = (copy.position for copy in stored if copy.kind is Kind.SNAPSHOT)
    is_covered = any(at.epoch == newest and at >= damaged.position for at in snapshots)
    return damaged.kind is Kind.SEGMENT and stores.damaged in stores.objects and not is_covered
