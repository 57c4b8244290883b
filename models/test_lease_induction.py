"""The leases' invariants, for any number of steps and replicas, and each guard's counterexample."""

import pytest

from models import lease_fence, lease_row
from models.induction import prove_invariants
from models.lease_fence import FenceModel
from models.lease_row import RowModel
from models.removal import Edit, cases, counterexample, edited
from models.search import find_run, replay, tour
from tenure.lease import rules


@pytest.mark.spec("LEASE-7")
def test_epochs_floor_and_watermark_only_rise_and_an_epoch_has_one_owner():
    prove_invariants(RowModel)
    tour(RowModel)


@pytest.mark.spec("HOLD-2", "DEAD-3")
def test_at_most_one_holder_is_inside_its_fence():
    prove_invariants(FenceModel)

    world = FenceModel()
    replay(world, tour(FenceModel)[:-2])  # until it dies
    assert world.held.epoch == world.row.epoch > 1
    assert rules.is_inside_fence(world.now, world.held.deadline)


@pytest.mark.parametrize("removal", cases([*lease_row.REMOVALS, *lease_fence.REMOVALS]))
def test_without_its_guard_a_run_breaks_an_invariant(removal):
    counterexample(removal)


@pytest.mark.spec("HOLD-2")
@pytest.mark.parametrize("loosened", ["True", "self.now_ms - since.at_ms <= self.ttl_ms"])
def test_the_assumption_about_clocks_is_needed_to_the_millisecond(loosened):
    edit = Edit(
        FenceModel, "_clocks_agree", "self.now_ms - since.at_ms <= self.ttl_ms - 1", loosened
    )
    with edited(edit):
        assert find_run(FenceModel, FenceModel.nobody_comes_after_a_holder_inside_its_fence)
