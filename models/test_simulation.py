"""The quick run of the whole system. docs/simulation.md says how to run it for longer."""

import functools

import pytest

from models.simulation.coverage import BATCH_GOALS, FAULT_GOALS, OPERATOR_GOALS
from models.simulation.final_checks import finish
from models.simulation.operator_moves import OperatorMoves
from models.simulation.pinned import PINNED
from models.simulation.runs import RunStats, walk
from models.simulation.state_machine import run_machine
from models.simulation.system import Simulation
from mutation.guards import reads
from mutation.guards.simulation import GUARDS, STORIES

WALKS = 120
MOST_WALKS = 600
OPERATOR_WALKS = 20
MOST_OPERATOR_WALKS = 200


def _pinned(script: str):
    """A script vouches only for the requirements of the guards without which it goes wrong."""
    ids = [g.requirement for g in (*GUARDS, *reads.GUARDS) if STORIES.get(g.name) == script]
    return pytest.param(script, marks=[pytest.mark.spec(each) for each in ids])


def test_the_machine_breaks_no_promise():
    run_machine(0, examples=20, moves=16, stats=RunStats())


@functools.cache
def _walks() -> RunStats:
    """Any change to the code changes the walks, so take more if a coverage goal is missing."""
    stats = RunStats()
    while stats.runs < WALKS or (
        stats.runs < MOST_WALKS and set(FAULT_GOALS) - set(stats.coverage)
    ):
        walk(stats.runs, stats)
    return stats


# The walks catch a broken guard of each of these,
@pytest.mark.spec(*sorted({guard.requirement for guard in GUARDS} - {"COPY-22"}))
# and the reference model has a demand of its own for each of these.
@pytest.mark.spec("COPY-2", "COPY-11", "COPY-17", "LEDGER-1")
@pytest.mark.spec("READ-1", "READ-2", "READ-3", "READ-6", "TIME-1", "TIME-2", "TIME-3")
@pytest.mark.timeout(600)
def test_seeded_walks_break_no_promise():
    assert _walks().abstracted_calls > _walks().store_calls / 5


@pytest.mark.timeout(600)
def test_seeded_walks_reach_every_landmark():
    assert set(_walks().coverage) - {*OPERATOR_GOALS, *BATCH_GOALS} == set(FAULT_GOALS)


@pytest.mark.spec(*(f"OPS-{number}" for number in (2, 4, 5, 6, 8, 9, 11, 12, 17)), "COPY-25")
def test_walks_with_operators_break_no_promise():
    stats, wanted = RunStats(), set(OPERATOR_GOALS)
    while stats.runs < OPERATOR_WALKS or (
        stats.runs < MOST_OPERATOR_WALKS and wanted - set(stats.coverage)
    ):
        walk(f"operators-{stats.runs}", stats, kind=OperatorMoves)

    assert wanted <= set(stats.coverage)


@pytest.mark.parametrize("script", [_pinned(script) for script in PINNED])
def test_a_pinned_story_breaks_no_promise(script):
    with Simulation() as sim:
        PINNED[script](sim)
        finish(sim)
