"""The state of all replicas and both stores together, and everything that can happen next."""

from collections.abc import Iterator
from enum import Enum
from functools import cache
from typing import NamedTuple

from models.exploration.client import ERASE, MARKERS, OBSERVE
from models.exploration.invariants import erased_by, promises_of
from models.exploration.replica import NO_ANSWER, NumberedCall, ReplicaNode
from models.exploration.scenarios import Scenario
from models.exploration.stores import PortCall, StoreState


class GlobalState(NamedTuple):
    """One state of the search: both stores, each replica's node, and the calls in flight."""

    stores: StoreState
    nodes: tuple[ReplicaNode, ...]
    replies: frozenset[tuple[int, NumberedCall, object]]
    """Calls that were applied, whose answers are still on their way: (replica, call, answer)."""
    late: frozenset[tuple[int, NumberedCall]]
    """Writes that got no answer. Each may land at any time, or never."""
    faults_left: int
    model: int | None
    """The z3 model's state, as `Conformance` numbers it. None outside the model's scope."""


class MoveKind(Enum):
    """What happens to a call or an object in one move. The value is how a trace words it."""

    ANSWERED = "is applied and answered"
    APPLIED = "is applied"
    RETURNED = "is answered"
    FAILED = "gets no answer"
    FAILED_AGAIN = "gets no answer again"
    LANDED = "lands late"
    DAMAGED = "is damaged"


class Move(NamedTuple):
    """One transition between two states."""

    kind: MoveKind
    stores: StoreState
    """The stores after the move."""
    replica: int | None = None
    sent: NumberedCall | None = None
    answer: object = None


class MoveGenerator:
    """Lists the moves that are possible in a state, within a scenario's bounds."""

    def __init__(self, scenario: Scenario) -> None:
        self._scenario = scenario
        self._known: dict[StoreState, StoreState] = {}
        self._outcomes = cache(self._outcomes)
        self._damages = cache(self._damages)

    def all(self, state: GlobalState) -> Iterator[Move]:
        stores = state.stores
        on_their_way = {(index, sent): answer for index, sent, answer in state.replies}
        nodes, last = list(enumerate(state.nodes)), state.nodes[-1]
        if self._scenario.last_runs_alone and last.parent and last.waiting:
            nodes = nodes[-1:]
        for index, node in nodes:
            for sent in node.waiting:
                if on_their_way and (index, sent) in on_their_way:
                    yield Move(MoveKind.RETURNED, stores, index, sent, on_their_way[index, sent])
                else:
                    yield from self._of_call(state, index, sent)
        for index, sent in sorted(state.late):
            for after, answer in self._outcomes(stores, sent.request):
                yield Move(MoveKind.LANDED, after, index, sent, answer)
        if self._scenario.damage and not stores.damaged:
            yield from self._damages(stores)

    def without_fault(self, state: GlobalState, index: int, sent: NumberedCall) -> Move:
        """The move in which this call is applied and answered at once."""
        return next(self._of_call(state, index, sent))._replace(kind=MoveKind.ANSWERED)

    def _of_call(self, state: GlobalState, index: int, sent: NumberedCall) -> Iterator[Move]:
        stores, node, request = state.stores, state.nodes[index], sent.request
        if request.method in MARKERS:
            yield self._marker(state, index, sent)
            return
        # With one task waiting, nobody can tell how long its answer took after the store's step.
        kind = MoveKind.ANSWERED if len(node.waiting) == 1 else MoveKind.APPLIED
        for after, answer in self._outcomes(stores, request):
            yield Move(kind, after, index, sent, answer)
        if node.is_retry(request):
            yield Move(MoveKind.FAILED_AGAIN, stores, index, sent, NO_ANSWER)
        elif state.faults_left:
            yield Move(
                MoveKind.FAILED, self._intern(stores.excusing(request)), index, sent, NO_ANSWER
            )

    def _marker(self, state: GlobalState, index: int, sent: NumberedCall) -> Move:
        stores, answer = state.stores, None
        if sent.request.method == OBSERVE:
            answer = promises_of(state.nodes).made
        elif sent.request.method == ERASE:
            calls = [each.request for each in state.nodes[index].waiting]
            doomed = {(index, name) for name in erased_by(*sent.request.args, stores, calls)}
            stores = self._intern(stores._replace(to_erase=stores.to_erase | doomed))
        return Move(MoveKind.ANSWERED, stores, index, sent, answer)

    def _outcomes(self, stores: StoreState, request: PortCall) -> list[tuple[StoreState, object]]:
        return [(self._intern(after), answer) for after, answer in stores.outcomes(request)]

    def _damages(self, stores: StoreState) -> list[Move]:
        return [Move(MoveKind.DAMAGED, self._intern(after)) for after in stores.damages()]

    def _intern(self, stores: StoreState) -> StoreState:
        """Make equal values one object, which saves memory and speeds up comparisons."""
        return self._known.setdefault(stores, stores)
