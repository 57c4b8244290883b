"""The invariants: what must hold in every explored state, and at every step."""

import math
from collections.abc import Callable
from functools import cache, lru_cache

from models.abstraction import held_by
from models.exploration.client import ERASE, ERASERS
from models.exploration.promises import (
    Ended,
    InvariantViolation,
    LedgerRead,
    PromiseChecker,
    RowLabels,
)
from models.exploration.replica import NO_ANSWER, NumberedCall, ReplicaNode, ReplicaTree
from models.exploration.scenarios import OLD_KEY, Scenario
from models.exploration.stores import ARCHIVE, PREFIX, PortCall, StoreState, parse
from tenure import (
    CopyDamagedError,
    FencedError,
    LeaseHeldError,
    OutcomeUnknownError,
    StoreMismatchError,
    StoreUnavailableError,
)
from tenure.copies.encoding import key_id
from tenure.copies.names import Kind, ObjectName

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
        is_own_marker = parse(name)[:2] == (Kind.MARKER, (stores.row.epoch, 0))
        return verb == "forget" or not (is_base or is_own_marker)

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
        self._erased_packs = cache(_erased_packs)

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
        for name in self._erased_packs(node):
            if name in dict(stores.objects) or any(name in s.request.args for s in node.waiting):
                raise InvariantViolation(f"COPY-21: {parse(name).name} outlasts an erasure")
        if stores.damaged_kind() is Kind.PACK:
            _check_segments_are_kept(node, stores)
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
        for name, *_ in _sent([node], "delete"):
            if parse(name).kind is Kind.MARKER:
                _check_marker_goes_last(parse(name), node)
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
    return _sent(nodes, "put_if_absent")


def _sent(nodes: list[ReplicaNode], method: str) -> set[tuple]:
    calls = (
        event.request for node in nodes for event in node.events if isinstance(event, NumberedCall)
    )
    return {call.args for call in calls if call.method == method}


def _answers(node: ReplicaNode, method: str) -> list[tuple[str, object]]:
    """The name and the answer of each such call that the replica has heard back from."""
    steps = (each.step for each in node.history() if each.step)
    return [(s.request.args[0], answer) for s, answer in steps if s.request.method == method]


def _erased_packs(node: ReplicaNode) -> set[str]:
    """The replica's own packs that hold a segment from before its finished compact or forget.

    An upload that got no answer may still land, and is left out (OPS-L8).
    """
    done = {f.verb for f in node.facts if isinstance(f, Ended) and not f.error}
    if not (done := done & {"compact", "forget"}):
        return set()
    segments, erased, packs = set(), set(), set()
    events = (event for each in node.history() for event in each.events)
    for method, args in (event.request for event in events if isinstance(event, NumberedCall)):
        if method == ERASE and args[0] in done:
            erased |= segments
        elif method == "put_if_absent" and (copy := parse(args[0])).kind is Kind.SEGMENT:
            segments.add(copy.position)
        elif method == "put_if_absent" and copy.kind is Kind.PACK:
            packs.add(args[0])
    packs -= {name for name, answer in _answers(node, "put_if_absent") if answer == NO_ANSWER}
    return {name for name in packs if erased.intersection(held_by(parse(name)))}


def _check_marker_goes_last(marker: ObjectName, node: ReplicaNode) -> None:
    """COPY-29: the replica must have deleted all of that epoch in its latest archive listing."""
    listings = {prefix: found for prefix, found in _answers(node, "list") if found != NO_ANSWER}
    seen = set(listings.get(ARCHIVE + PREFIX, ()))
    gone = {name for name, answer in _answers(node, "delete") if answer != NO_ANSWER}
    for name in sorted(seen - gone):
        if parse(name).position.epoch == marker.position.epoch:
            raise InvariantViolation(f"COPY-29: a marker is deleted before {parse(name).name}")


def _check_segments_are_kept(node: ReplicaNode, stores: StoreState) -> None:
    """COPY-21: only one who has had the damaged pack whole may delete its segments for it."""
    name, damaged = stores.damaged
    for copy in (parse(doomed) for (doomed,) in _sent([node], "delete")):
        if copy.kind is not Kind.SEGMENT or copy.position not in held_by(parse(name)):
            continue
        read = {data for each, data in _answers(node, "get") if each == name}
        if read == {damaged} and not _is_covered(copy, stores):
            raise InvariantViolation(f"COPY-21: {copy.name} is deleted for a damaged pack")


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

    Only damage to the newest base may, or to the last copy of a segment that a restore could
    need.
    """
    if not stores.damaged:
        return False
    damaged, stored = parse(stores.damaged[0]), [parse(name) for name, _ in stores.objects]
    newest = max((copy.position.epoch for copy in stored if copy.kind is Kind.BASE), default=0)
    if damaged.kind is Kind.BASE:
        # COPY-25: an owner deletes its damaged base before it puts it back.
        is_bad = stores.damaged in stores.objects or damaged not in stored
        return is_bad and damaged.position.epoch >= newest
    log = Kind.SEGMENT, Kind.PACK
    if damaged.kind not in log or stores.damaged not in stores.objects:
        return False
    whole = {at for copy in stored if copy.kind in log and copy != damaged for at in held_by(copy)}
    return not whole.issuperset(held_by(damaged)) and not _is_covered(damaged, stores)


def _is_covered(copy: ObjectName, stores: StoreState) -> bool:
    """Whether a snapshot of the newest epoch holds this segment or pack."""
    stored = [parse(name) for name, _ in stores.objects]
    newest = max((each.position.epoch for each in stored if each.kind is Kind.BASE), default=0)
    snapshots = (each.position for each in stored if each.kind is Kind.SNAPSHOT)
    return any(at.epoch == newest and at >= copy.position for at in snapshots)
