"""Faults at every step of a remote transaction and of a requested handoff (docs/simulation.md)."""

import pytest

from models.simulation.links import FAULTS, SCENES, try_each_point

_QUICK = {
    "a transaction": FAULTS,
    "a transaction on one machine": ["the owner is killed"],
    "a read": ["the owner is killed", "the owner freezes"],
    "a read of an unflushed commit": ["the owner is killed"],
    "a rollback after an unflushed commit": ["the owner is killed"],
    "a requested handoff": ["the owner is killed"],
}
CASES = [
    pytest.param(scene, fault, marks=() if fault in _QUICK.get(scene, ()) else pytest.mark.slow)
    for scene in SCENES
    for fault in FAULTS
]


@pytest.mark.spec("REMOTE-2", "REMOTE-3", "REMOTE-4", "REMOTE-6", "MOVE-1", "DEAD-3")
@pytest.mark.parametrize(("scene", "fault"), CASES)
def test_no_fault_at_any_step_breaks_a_promise(scene, fault):
    outcomes = try_each_point(scene, fault)

    assert outcomes
    if scene.startswith("a transaction") and fault != "the caller is killed":
        assert outcomes.keys() == {"acknowledged", "refused", "unknown"}
