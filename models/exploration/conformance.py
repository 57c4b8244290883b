"""Checks that each explored step is a step of the model that z3 proves things about."""

from collections.abc import Iterable, Iterator
from functools import cache

from models.abstraction import Interpretation, follow
from models.exploration.client import MARKERS
from models.exploration.promises import EpochPromise, LedgerRead, OutsideModel, Written
from models.exploration.replica import NO_ANSWER, NumberedCall, ReplicaNode
from models.exploration.scenarios import KEY, OLD_KEY, Scenario
from models.exploration.stores import ARCHIVE, COPY_METHODS, LeaseHeld, PortCall, StoreState
from models.traces import TraceEvent


class Conformance:
    """Follows the proved model along each path of the search.

    One trace may have several interpretations in the model, so a model state is a list of those.
    Each distinct list gets a number, which is all that a search state needs to hold. None stands
    for a path that has left the model's scope.
    """

    START = 0

    def __init__(self, scenario: Scenario) -> None:
        self._names = list(scenario.scripts)
        self._interpretations = [[Interpretation(keys=(KEY, OLD_KEY))]]
        self._numbers: dict[tuple, int] = {}
        self.applied = cache(self.applied)
        self.entered = cache(self.entered)
        self._after = cache(self._after)

    def applied(
        self, model: int | None, index: int, request: PortCall, answer: object, stores: StoreState
    ) -> int | None:
        """The model's state once a store has applied the call."""
        if model is None or request.method in MARKERS or isinstance(answer, LeaseHeld):
            return model
        model = self._after(model, self._call(index, request, answer, "applied"))
        for interpretation in self._interpretations[model]:
            interpretation.require_row(stores.row)
        return model

    def entered(self, model: int | None, index: int, node: ReplicaNode) -> int | None:
        """The model's state once the replica has had an answer, and acted on it."""
        if model is None or OutsideModel() in node.facts:
            return None
        for call in self._calls(index, node):
            model = self._after(model, call)
        return model

    def _calls(self, index: int, node: ReplicaNode) -> Iterator[TraceEvent]:
        if node.step and node.step[1] != NO_ANSWER:
            yield self._call(index, node.step[0].request, node.step[1], "returned")
        written = {fact.label: fact for fact in node.facts if isinstance(fact, Written)}
        for event in node.events:
            if isinstance(event, NumberedCall):
                yield self._call(index, event.request, None, "sent")
            elif isinstance(event, Written):
                yield from self._acknowledge(index, [event], "sent")
            elif isinstance(event, LedgerRead) and event.epoch:
                yield TraceEvent(
                    self._names[index], "client", "serve", (event.epoch,), None, "returned"
                )
            elif isinstance(event, EpochPromise):
                own = (written[row] for row in event.rows if row in written)
                now = (each for each in own if each.position.epoch == event.epoch)
                yield from self._acknowledge(index, now, "returned")

    def _call(self, index: int, request: PortCall, answer: object, phase: str) -> TraceEvent:
        store, (method, args) = "leases", request
        if method in COPY_METHODS:
            store = "archive" if args[0].startswith(ARCHIVE) else "copies"
            args = args[0].removeprefix(ARCHIVE), *args[1:]
        if method == "list":
            args, answer = args[:1], answer and tuple(n.removeprefix(ARCHIVE) for n in answer)
        return TraceEvent(self._names[index], store, method, args, answer, phase)

    def _acknowledge(
        self, index: int, writes: Iterable[Written], phase: str
    ) -> Iterator[TraceEvent]:
        for write in writes:
            args = write.position.epoch, write.label
            yield TraceEvent(self._names[index], "client", "acknowledge", args, None, phase)

    def _after(self, model: int, call: TraceEvent) -> int:
        if not Interpretation.is_relevant(call):
            return model
        interpretations = follow(
            [interpretation.copy() for interpretation in self._interpretations[model]], call
        )
        key = tuple(interpretation.value() for interpretation in interpretations)
        if key not in self._numbers:
            self._numbers[key] = len(self._interpretations)
            self._interpretations.append(interpretations)
        return self._numbers[key]
