"""The hypothesis state machine: each rule is a move, and hypothesis makes every choice in it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from hypothesis import Phase, Verbosity, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

from models.hypothesis_settings import quick
from models.simulation.fault_moves import Moves
from models.simulation.final_checks import finish
from models.simulation.ledger_reference import Violation
from models.simulation.operator_moves import Operating
from models.simulation.runs import Tally, tell
from models.simulation.system import Simulation


def _rule(move: Callable[[Moves], None]):
    def play(self: "Machine", data: st.DataObject) -> None:
        with self.drawing(data):
            move(self.moves)

    play.__name__ = move.__name__
    return rule(data=st.data())(play)


class Machine(RuleBasedStateMachine):
    """The invariants are checked after every step of a move, by the simulation itself."""

    work = _rule(Moves.work)
    call = _rule(Moves.call)
    interrupt = _rule(Moves.interrupt)
    overlap = _rule(Moves.overlap)
    haunt = _rule(Moves.haunt)
    stall = _rule(Moves.stall)
    race_a_prune = _rule(Moves.race_a_prune)
    race_a_forget = _rule(Moves.race_a_forget)
    time_out = _rule(Moves.time_out)
    take_over = _rule(Moves.take_over)
    nudge = _rule(Moves.nudge)
    wait = _rule(Moves.wait)
    fault = _rule(Moves.fault)
    calm = _rule(Moves.calm)
    harm = _rule(Moves.harm)
    operate = _rule(Operating.operate)
    roll_back_beside_a_prune = _rule(Operating.roll_back_beside_a_prune)
    mend_harm = _rule(Operating.mend_harm)

    def __init__(self, tally: Tally) -> None:
        super().__init__()
        self.sim = Simulation()
        self._tally = tally
        self._can_finish = False

    @initialize(data=st.data())
    def choose_faults(self, data: st.DataObject) -> None:
        with self.drawing(data):
            self.moves = Operating(self.sim, self._pick)

    def teardown(self) -> None:
        with self.sim:
            if self._can_finish:
                finish(self.sim)
                self._tally.add(self.sim)

    @contextmanager
    def drawing(self, data: st.DataObject) -> Iterator[None]:
        self._data, self._can_finish = data, False
        yield
        self._can_finish = True

    def _pick(self, options: Sequence[Any]) -> Any:
        return options[self._data.draw(st.sampled_from(range(len(options))))]


def run_machine(start: int | str, examples: int, moves: int, tally: Tally) -> None:
    """Run the machine from the seed `start`."""
    latest: list[Machine] = []

    @seed(start)
    def make() -> Machine:
        latest[:] = [Machine(tally)]
        return latest[0]

    # A script shrinks faster than the choices behind it, and needs no hypothesis to replay.
    plain = {
        "phases": [Phase.generate],
        "verbosity": Verbosity.quiet,
        "report_multiple_bugs": False,
    }
    chosen = quick(max_examples=examples, stateful_step_count=moves, **plain)
    try:
        run_state_machine_as_test(make, settings=settings(chosen, derandomize=False))
    except Violation as violation:
        raise AssertionError(tell(latest[0].sim.script, violation)) from violation
