"""The hypothesis state machine: each rule is a move, and hypothesis makes every choice in it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from hypothesis import Phase, Verbosity, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

from models.hypothesis_settings import quick
from models.simulation.fault_moves import FaultMoves
from models.simulation.final_checks import finish
from models.simulation.ledger_reference import SpecViolation
from models.simulation.operator_moves import OperatorMoves
from models.simulation.runs import RunStats, format_failure
from models.simulation.system import Simulation


def _rule(move: Callable[[FaultMoves], None]):
    def play(self: "SimulationMachine", data: st.DataObject) -> None:
        with self.drawing(data):
            move(self.moves)

    play.__name__ = move.__name__
    return rule(data=st.data())(play)


class SimulationMachine(RuleBasedStateMachine):
    """It has no `@invariant`, because the simulation checks itself after every step."""

    work = _rule(FaultMoves.work)
    call = _rule(FaultMoves.call)
    interrupt = _rule(FaultMoves.interrupt)
    overlap = _rule(FaultMoves.overlap)
    continue_when_deposed = _rule(FaultMoves.continue_when_deposed)
    stall = _rule(FaultMoves.stall)
    pause_a_read = _rule(FaultMoves.pause_a_read)
    outlast_a_time_limit = _rule(FaultMoves.outlast_a_time_limit)
    race_a_prune = _rule(FaultMoves.race_a_prune)
    race_a_forget = _rule(FaultMoves.race_a_forget)
    time_out = _rule(FaultMoves.time_out)
    take_over = _rule(FaultMoves.take_over)
    resolve_pending_call = _rule(FaultMoves.resolve_pending_call)
    wait = _rule(FaultMoves.wait)
    fault = _rule(FaultMoves.fault)
    stop_faults = _rule(FaultMoves.stop_faults)
    harm = _rule(FaultMoves.harm)
    operate = _rule(OperatorMoves.operate)
    roll_back_beside_a_prune = _rule(OperatorMoves.roll_back_beside_a_prune)
    harm_and_recover = _rule(OperatorMoves.harm_and_recover)

    def __init__(self, stats: RunStats) -> None:
        super().__init__()
        self.sim = Simulation()
        self._stats = stats
        self._can_finish = False

    @initialize(data=st.data())
    def choose_faults(self, data: st.DataObject) -> None:
        with self.drawing(data):
            self.moves = OperatorMoves(self.sim, self._pick)

    def teardown(self) -> None:
        with self.sim:
            if self._can_finish:
                finish(self.sim)
                self._stats.add(self.sim)

    @contextmanager
    def drawing(self, data: st.DataObject) -> Iterator[None]:
        """Draw the block's choices from `data`. If it raises, the final checks are skipped."""
        self._data, self._can_finish = data, False
        yield
        self._can_finish = True

    def _pick(self, options: Sequence[Any]) -> Any:
        return options[self._data.draw(st.sampled_from(range(len(options))))]


def run_machine(start: int | str, examples: int, moves: int, stats: RunStats) -> None:
    """Run the machine from the seed `start`."""
    latest: list[SimulationMachine] = []

    @seed(start)
    def make() -> SimulationMachine:
        latest[:] = [SimulationMachine(stats)]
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
    except SpecViolation as violation:
        raise AssertionError(format_failure(latest[0].sim.script, violation)) from violation
