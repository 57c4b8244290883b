"""The simulation's own parts: it repeats itself, its scripts replay, and its excuses are narrow."""

import gc
import weakref

import pytest

from models.simulation import pinned, runs
from models.simulation.counterexamples import narrate
from models.simulation.final_checks import finish
from models.simulation.ledger_reference import LedgerReference, SpecViolation
from models.simulation.runs import RunStats, walk
from models.simulation.state_machine import run_machine
from models.simulation.system import Simulation
from mutation.guards.simulation import STORIES
from tenure import TenantLease


def test_a_seed_gives_the_same_calls_every_time(monkeypatch):
    traces = []
    monkeypatch.setattr(runs, "finish", lambda sim: traces.append(narrate(sim.observer.trace)))
    for seed in [*range(5), *range(5)]:
        walk(seed, RunStats())

    assert traces[:5] == traces[5:]
    assert traces[0] != traces[1]


def _walk_on():
    for seed in range(100):
        walk(seed, RunStats(), moves=4)


@pytest.mark.parametrize("search", [_walk_on, lambda: run_machine(0, 100, 8, RunStats())])
def test_a_failure_prints_a_short_story_that_replays(search, monkeypatch):
    monkeypatch.setattr(TenantLease, "confirm", lambda _: None)
    with pytest.raises(AssertionError) as failure:
        search()
    violation, _, source = str(failure.value).split("\n", 2)
    found = {"pinned": lambda script: script}
    exec(source, found)

    assert source.count("sim.") <= 10
    with Simulation() as sim, pytest.raises(SpecViolation) as again:  # noqa: PT012
        found["regression"](sim)
        finish(sim)
    assert str(again.value) == violation


def test_a_connection_whose_commit_failed_keeps_nothing_alive():
    with Simulation() as sim:
        sim.open("a")
        sim.cut("a", "copies")
        sim.write("a", via="connect")
        router = weakref.ref(sim.replicas["a"].router)
    del sim
    while gc.collect():
        pass

    assert router() is None


def test_every_broken_guard_has_a_pinned_story():
    assert set(STORIES.values()) <= set(pinned.PINNED)


@pytest.fixture
def reference():
    """Owner 1 has written w1 at time 0 and w2 at time 1, and acknowledged both at rpo=2."""
    reference = LedgerReference()
    reference.saw(1, ())
    reference.wrote("w1", 1, (), clock=0)
    reference.wrote("w2", 1, ("w1",), clock=1)
    reference.acknowledged(1, ("w1", "w2"), clock=2, rpo=2)
    return reference


def test_only_a_write_younger_than_rpo_may_be_lost(reference):
    reference.saw(3, ("w1",))
    with pytest.raises(SpecViolation, match="COPY-3"):
        reference.saw(2, ())


def test_what_one_restore_lacked_no_later_one_may_have(reference):
    reference.saw(2, ("w1",))
    reference.acknowledged(2, ("w1",), clock=0, rpo=0)
    with pytest.raises(SpecViolation, match="COPY-8"):
        reference.saw(3, ("w1", "w2"))


def test_a_forget_excuses_only_the_restores_after_it(reference):
    reference.may_start_afresh(3, ())
    reference.saw(4, ())
    with pytest.raises(SpecViolation, match="COPY-3"):
        reference.saw(2, ())


def test_a_write_may_appear_only_on_the_state_that_it_saw(reference):
    with pytest.raises(SpecViolation, match="mixes two histories"):
        reference.saw(2, ("w2",))
