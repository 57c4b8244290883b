"""The protocol's promises, for any number of steps and epochs, and each guard's counterexample."""

import pytest

from models.induction import prove_invariants
from models.protocol import ProtocolModel
from models.protocol_invariants import ProtocolInvariants
from models.protocol_removals import REMOVALS
from models.removal import Edit, cases, counterexample, edited
from models.search import replay, tour


@pytest.mark.spec("COPY-3", "COPY-8", "COPY-13", "COPY-14", "COPY-15", "COPY-21", "COPY-29")
def test_no_write_is_lost_nothing_needed_is_deleted_and_nothing_forgotten_returns():
    prove_invariants(ProtocolInvariants)


def test_the_proof_fails_if_a_listing_may_miss_the_last_segment():
    edit = Edit(
        ProtocolModel, "_is_head", "listed or sequence <= head", "listed or sequence <= head + 1"
    )
    with edited(edit), pytest.raises(AssertionError, match="acknowledged_write can be false"):
        prove_invariants(ProtocolInvariants, only="restore")


def test_the_promises_hold_even_if_a_snapshot_comes_before_the_renewal():
    """Safety does not need that guard. There only has to be a restored ledger to copy."""
    edit = Edit(ProtocolModel, "take_snapshot", "== SERVING", "!= NEW")
    with edited(edit):
        prove_invariants(ProtocolInvariants, only="take_snapshot")


def test_the_promises_are_about_states_that_can_be_reached():
    world = ProtocolInvariants()
    moves = tour(ProtocolInvariants)
    replay(world, moves[:-4])
    assert world.is_candidate(2)
    assert world.acknowledged[1] == world.inherited[2, 1] == 1
    assert world.snapshot_deleted[1]
    assert world.older[2] > 0


@pytest.mark.parametrize("removal", cases(REMOVALS))
def test_without_its_guard_a_run_breaks_a_promise(removal):
    counterexample(removal)
