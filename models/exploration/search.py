"""Breadth-first search of a scenario's states, so that the first violation has a shortest trace."""

import logging
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple
from unittest import mock

from models.exploration.client import MARKERS, RACE
from models.exploration.conformance import Conformance
from models.exploration.invariants import InvariantChecker
from models.exploration.moves import GlobalState, Move, MoveGenerator, MoveKind
from models.exploration.promises import Ended, EpochPromise, Written, show
from models.exploration.replica import ReplicaNode, ReplicaTree
from models.exploration.scenarios import Scenario
from models.exploration.stores import ARCHIVE, WRITES, LeaseHeld, PortCall, StoreState, parse
from tenure.lease.rules import LeaseRecord

MAX_STATES = 5_000_000

_MEMORY = Path("/dev/shm")
_REACH_THE_STORE = MoveKind.ANSWERED, MoveKind.APPLIED, MoveKind.LANDED
_FAILURES = MoveKind.FAILED, MoveKind.FAILED_AGAIN
_REACH_THE_REPLICA = MoveKind.ANSWERED, MoveKind.RETURNED, *_FAILURES


class SearchCounts(NamedTuple):
    """The size of one exploration."""

    states: int
    steps: int
    steps_in_model: int
    runs: int
    """How many times a real router was started."""


def explore(scenario: Scenario) -> SearchCounts:
    """Check every state. On a violation, raise an error whose note is the shortest trace to it."""
    with ExitStack() as stack:
        parent = _MEMORY if _MEMORY.is_dir() else None
        folder = Path(stack.enter_context(TemporaryDirectory(dir=parent)))
        stack.enter_context(mock.patch.object(logging.getLogger("tenure.events"), "disabled", True))
        for constant, value in scenario.constants.items():
            stack.enter_context(mock.patch(constant, value))
        made: list[ReplicaTree] = []

        def new_replica(name: str, script: str) -> ReplicaTree:
            replica = ReplicaTree(name, script, scenario.setup_of(name), folder)
            made.append(stack.enter_context(closing(replica)))
            return replica

        replicas = [new_replica(*each) for each in scenario.scripts.items()]
        counts = _Search(scenario, replicas, InvariantChecker(scenario, new_replica)).run()
        return SearchCounts(*counts, runs=sum(replica.runs for replica in made))


class _Search:
    """The search of one scenario. `_came_from` has every state visited, and the way to it."""

    def __init__(
        self, scenario: Scenario, replicas: list[ReplicaTree], invariants: InvariantChecker
    ) -> None:
        self._scenario = scenario
        self._replicas = replicas
        self._invariants = invariants
        self._moves = MoveGenerator(scenario)
        self._conformance = Conformance(scenario)
        self._came_from: dict[GlobalState, tuple[GlobalState, Move] | None] = {}

    def run(self) -> tuple[int, int, int]:
        queue = deque([self._start()])
        before_the_race = len(self._came_from) - 1
        steps = steps_in_model = 0
        while queue:
            state = queue.popleft()
            for move in self._moves.all(state):
                following, is_new = self._visit(state, move)
                steps += 1
                steps_in_model += following.model is not None
                if is_new:
                    queue.append(following)
            if len(self._came_from) > MAX_STATES:
                raise AssertionError(f"there are over {MAX_STATES:,} states; shorten the scripts")
        self._invariants.check_it_all_happened()
        return len(self._came_from) - before_the_race, steps, steps_in_model

    def _start(self) -> GlobalState:
        """Build the first state, by running each replica alone up to its `/`."""
        nodes, model = tuple(each.root for each in self._replicas), Conformance.START
        state = GlobalState(
            StoreState(), nodes, frozenset(), frozenset(), self._scenario.faults, model
        )
        for index, node in enumerate(nodes):
            state = state._replace(model=self._enter(state.model, index, node, state.stores))
        self._came_from[state] = None
        for index, replica in enumerate(self._replicas):
            is_early = "/" in replica.script
            while is_early:
                # The replica's background work ends first.
                sent = min(state.nodes[index].waiting, key=lambda s: s.request.method == RACE)
                state, _ = self._visit(state, self._moves.without_fault(state, index, sent))
                is_early = sent.request.method != RACE
        return state

    def _visit(self, state: GlobalState, move: Move) -> tuple[GlobalState, bool]:
        """The state after the move, and whether it is new."""
        following = None
        try:
            following = self._after(state, move)
            if following in self._came_from:
                return following, False
            self._invariants.check_state(following.stores, following.nodes)
        except Exception as error:
            error.add_note(format_trace(self._scenario, self._path(state, move, following)))
            raise
        self._came_from[following] = state, move
        return following, True

    def _after(self, state: GlobalState, move: Move) -> GlobalState:
        kind, stores, index, sent, answer = move
        _, nodes, replies, late, faults_left, model = state
        if kind in _REACH_THE_STORE:
            model = self._conformance.applied(model, index, sent.request, answer, stores)
        if kind in _REACH_THE_REPLICA:
            nodes = (*nodes[:index], self._child(state, move), *nodes[index + 1 :])
            model = self._enter(model, index, nodes[index], stores)
        if kind is MoveKind.APPLIED:
            replies |= {(index, sent, answer)}
        elif kind is MoveKind.RETURNED:
            replies -= {(index, sent, answer)}
        elif kind is MoveKind.LANDED:
            late -= {(index, sent)}
        elif kind is MoveKind.DAMAGED:
            model = None
        elif kind in _FAILURES:
            faults_left -= kind is MoveKind.FAILED
            if sent.request.method in WRITES:
                late |= {(index, sent)}
        return GlobalState(stores, nodes, replies, late, faults_left, model)

    def _enter(
        self, model: int | None, index: int, node: ReplicaNode, stores: StoreState
    ) -> int | None:
        self._invariants.check_step(index, node, stores)
        return self._conformance.entered(model, index, node)

    def _child(self, state: GlobalState, move: Move) -> ReplicaNode:
        replica, node = self._replicas[move.replica], state.nodes[move.replica]
        is_known = node.has_child(move.sent, move.answer)
        child = replica.child(node, move.sent, move.answer)
        if not is_known:
            # A fault that shows further on is met again when the search gets there.
            with suppress(Exception):
                self._run_ahead(state._replace(stores=move.stores), move.replica, child)
        return child

    def _run_ahead(self, state: GlobalState, index: int, node: ReplicaNode) -> None:
        """Extend the tree along one path while the router is here, which saves later replays."""
        while node.waiting:
            state = state._replace(nodes=(*state.nodes[:index], node, *state.nodes[index + 1 :]))
            move = self._moves.without_fault(state, index, node.waiting[0])
            node = self._replicas[index].child(node, move.sent, move.answer)
            state = state._replace(stores=move.stores)

    def _path(self, state: GlobalState, move: Move, following: GlobalState | None) -> list:
        """Each move from the start, with the state after it where that is known."""
        path = [(move, following)]
        while step := self._came_from[state]:
            path.append((step[1], state))
            state = step[0]
        return path[::-1]


def format_trace(scenario: Scenario, path: list[tuple[Move, GlobalState | None]]) -> str:
    """The scripts and the moves of a path, as numbered lines."""
    names = list(scenario.scripts)
    lines = [f"{name}: {script}" for name, script in scenario.scripts.items()]
    is_race = [bool(move.sent) and move.sent.request.method == RACE for move, _ in path]
    start = max((i + 1 for i, found in enumerate(is_race) if found), default=0)
    lines.append("The shortest trace, from the last `/` on:" if start else "The shortest trace:")
    for number, (move, state) in enumerate(path[start:], 1):
        if move.kind is MoveKind.DAMAGED:
            lines.append(f"{number:4}  {_name(move.stores.damaged[0])} is damaged")
            continue
        kind = "" if move.kind is MoveKind.ANSWERED else f" {move.kind.value}"
        call = f"{_call(move.sent.request)}{kind}{_answer(move)}"
        lines.append(f"{number:4}  {names[move.replica]}: {call}")
        if state and move.kind not in (MoveKind.APPLIED, MoveKind.LANDED):
            lines += (f"{'':11}{fact}" for fact in _facts(state.nodes[move.replica].events))
    return "\n".join(lines)


def _call(request: PortCall) -> str:
    method, args = request
    if method in MARKERS:
        return f"begins {args[0]}" if args else "begins to read"
    if method in ("put_if_absent", "get", "delete"):
        return f"{method.partition('_')[0]} {_name(args[0])}"
    if method == "list" and args[0].startswith(ARCHIVE):
        return "list the archive"
    return "read the row" if method == "read" else method.replace("_", " ")


def _name(name: str) -> str:
    copy = parse(name)
    where = "archived " * name.startswith(ARCHIVE)
    return f"{'chunk of ' * copy.is_chunk}{where}{copy.kind.name.lower()} {tuple(copy.position)}"


def _answer(move: Move) -> str:
    answer = move.answer
    if isinstance(answer, LeaseRecord):
        return f": epoch {answer.epoch}"
    if move.sent.request.method == "list" and isinstance(answer, tuple):
        return f": {', '.join(map(_name, answer)) or 'nothing'}"
    is_refused = isinstance(answer, LeaseHeld) or answer is False or answer == (False,)
    return ": refused" if is_refused else ""


def _facts(events: tuple) -> Iterator[str]:
    for event in events:
        if isinstance(event, Written):
            yield f"writes {event.label}"
        elif isinstance(event, EpochPromise):
            yield f"promises {show(event.rows)}"
        elif isinstance(event, Ended):
            yield f"{event.verb} " + (
                f"raises {event.error.__name__}" if event.error else "returns"
            )
