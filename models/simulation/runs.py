"""Whole runs: a seeded random walk, the replay of a script, and the shrinking of a failure."""

import os
import random
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from models.simulation.fault_moves import FAULT_WEIGHTS, FaultMoves
from models.simulation.final_checks import finish
from models.simulation.ledger_reference import SpecViolation
from models.simulation.operator_moves import (
    OPERATOR_WEIGHTS,
    RECOVERY_WEIGHTS,
    RETENTION_WEIGHTS,
    OperatorMoves,
    RecoveryMoves,
    RetentionMoves,
)
from models.simulation.race_moves import (
    BATCH_WEIGHTS,
    RACE_WEIGHTS,
    RPO_WEIGHTS,
    BatchMoves,
    RaceMoves,
    RpoMoves,
)
from models.simulation.system import ScriptStep, Simulation

MOVES = 10
MOST_REPLAYS = 600

_FAILURE_REPORT = """{}
To replay it, add this to models/simulation/pinned.py:

@pinned
def regression(sim):
    {}
"""
_WEIGHTS = {
    FaultMoves: FAULT_WEIGHTS,
    OperatorMoves: OPERATOR_WEIGHTS,
    RaceMoves: RACE_WEIGHTS,
    RpoMoves: RPO_WEIGHTS,
    BatchMoves: BATCH_WEIGHTS,
    RetentionMoves: RETENTION_WEIGHTS,
    RecoveryMoves: RECOVERY_WEIGHTS,
}
FAMILIES = {
    kind: [move for move, weight in weights.items() for _ in range(weight)]
    for kind, weights in _WEIGHTS.items()
}
"""For each family of moves, the list that a walk draws from. A move repeats by its weight."""


@dataclass
class RunStats:
    """Totals over many runs, and how often they reached each coverage goal."""

    runs: int = 0
    steps: int = 0
    switches: int = 0
    store_calls: int = 0
    abstracted_calls: int = 0
    """The store calls that were also checked against the proved model."""
    coverage: Counter[str] = field(default_factory=Counter)

    def add(self, sim: Simulation) -> None:
        self.runs += 1
        self.steps += len(sim.script)
        self.switches += sim.scheduler.switches
        for tenant, simulated in sim.tenants.items():
            trace = simulated.observer.trace
            sent = [call.phase == "sent" and call.store != "client" for call in trace]
            self.store_calls += sum(sent)
            self.abstracted_calls += sum(sent[: sim.left_model_at.get(tenant)])
            self.coverage.update(simulated.observer.coverage)


def walk(
    seed: int | str, stats: RunStats, moves: int = MOVES, kind: type[FaultMoves] = FaultMoves
) -> None:
    """Make random moves of one family.

    The run depends on the seed alone, and not on the version of Python or hypothesis.
    """
    pick = partial(_pick, random.Random(seed))
    with run(stats) as sim:
        family = kind(sim, pick)
        for _ in range(moves):
            pick(FAMILIES[kind])(family)


@contextmanager
def run(stats: RunStats) -> Iterator[Simulation]:
    """Give the block a new simulation, and end it with the final checks.

    A violation is raised as an `AssertionError` that holds the shrunk script.
    """
    try:
        with Simulation() as sim:
            yield sim
            finish(sim)
    except SpecViolation as violation:
        raise AssertionError(format_failure(sim.script, violation)) from violation
    stats.add(sim)


def _pick(chance: random.Random, options: Sequence[Any]) -> Any:
    # Python promises the same numbers in every version for `random()` only.
    return options[int(chance.random() * len(options))]


def replay(script: Sequence[ScriptStep]) -> SpecViolation | None:
    try:
        with Simulation() as sim:
            for step in script:
                getattr(sim, step.name)(*step.args, **step.options)
            finish(sim)
    except SpecViolation as violation:
        return violation
    return None


def shrink(
    script: list[ScriptStep], violation: SpecViolation
) -> tuple[list[ScriptStep], SpecViolation]:
    """Drop steps and options for as long as the same requirement is broken."""
    replays = 0

    def adopt(candidate: list[ScriptStep]) -> bool:
        nonlocal script, violation, replays
        if (replays := replays + 1) > MOST_REPLAYS:
            return False
        found = replay(candidate)
        if same := bool(found and found.requirement == violation.requirement):
            script, violation = candidate, found
        return same

    before = None
    while script != before:
        before = script
        for size in 16, 4, 2, 1:
            for start in reversed(range(0, len(script), max(1, size // 2))):
                if start < len(script):
                    adopt(script[:start] + script[start + size :])
    for index in range(len(script)):
        for option in script[index].options:
            step = script[index]
            fewer = {name: value for name, value in step.options.items() if name != option}
            adopt([*script[:index], step._replace(options=fewer), *script[index + 1 :]])
    return script, violation


def format_failure(script: list[ScriptStep], violation: SpecViolation) -> str:
    """Shrink a failing script, and print it as Python that can be pinned."""
    if not os.environ.get("TENURE_MUTATION"):  # mutation testing needs only the verdict
        script, violation = shrink(script, violation)
    return _FAILURE_REPORT.format(violation, "\n    ".join(map(str, script)) or "pass")
