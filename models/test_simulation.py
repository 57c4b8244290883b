"""The quick run of the whole system. docs/simulation.md says how to run it for longer."""

import functools

import pytest

from models.simulation import operators
from models.simulation.coverage import LANDMARKS
from models.simulation.final_checks import finish
from models.simulation.operator_moves import Operating
from models.simulation.pinned import PINNED
from models.simulation.runs import Tally, walk
from models.simulation.state_machine import run_machine
from models.simulation.system import Simulation
from mutation.guards.simulation import GUARDS, STORIES

WALKS = 120
MOST_WALKS = 600
OPERATOR_WALKS = 20
MOST_OPERATOR_WALKS = 200


def _pinned(story: str):
    """A story vouches only for the requirements of the guards without which it goes wrong."""
    ids = [guard.requirement for guard in GUARDS if STORIES[guard.name] == story]
    return pytest.param(story, marks=[pytest.mark.spec(each) for each in ids])


def test_the_machine_breaks_no_promise():
    run_machine(0, examples=20, moves=16, tally=Tally())


@functools.cache
def _walks() -> Tally:
    """Any change to the code changes the walks, so take more if a landmark is still missing."""
    tally = Tally()
    while tally.runs < WALKS or (tally.runs < MOST_WALKS and set(LANDMARKS) - set(tally.landmarks)):
        walk(tally.runs, tally)
    return tally


# The walks catch a broken guard of each of these,
@pytest.mark.spec(*sorted({guard.requirement for guard in GUARDS} - {"COPY-22"}))
# and the reference model has a demand of its own for each of these.
@pytest.mark.spec("COPY-2", "COPY-11", "COPY-17", "LEDGER-1")
@pytest.mark.timeout(600)
def test_seeded_walks_break_no_promise():
    assert _walks().abstracted_calls > _walks().store_calls / 5


@pytest.mark.timeout(600)
def test_seeded_walks_reach_every_landmark():
    assert set(_walks().landmarks) - set(operators.LANDMARKS) == set(LANDMARKS)


@pytest.mark.spec(*(f"OPS-{number}" for number in (2, 4, 5, 6, 8, 9, 11, 12, 17)), "COPY-25")
def test_walks_with_operators_break_no_promise():
    tally, wanted = Tally(), set(operators.LANDMARKS)
    while tally.runs < OPERATOR_WALKS or (
        tally.runs < MOST_OPERATOR_WALKS and wanted - set(tally.landmarks)
    ):
        walk(f"operators-{tally.runs}", tally, kind=Operating)

    assert wanted <= set(tally.landmarks)


@pytest.mark.parametrize("story", [_pinned(story) for story in PINNED])
def test_a_pinned_story_breaks_no_promise(story):
    with Simulation() as sim:
        PINNED[story](sim)
        finish(sim)
