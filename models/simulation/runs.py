"""Whole runs: a seeded walk, the replay of a script, and a failure cut down to a short story."""

import os
import random
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from models.simulation.fault_moves import FAULT_WEIGHTS, Moves
from models.simulation.final_checks import finish
from models.simulation.ledger_reference import Violation
from models.simulation.operator_moves import (
    OPERATOR_WEIGHTS,
    RECOVERY_WEIGHTS,
    RETENTION_WEIGHTS,
    Ageing,
    Operating,
    Recovering,
)
from models.simulation.race_moves import (
    BATCH_WEIGHTS,
    RACE_WEIGHTS,
    RPO_WEIGHTS,
    Batching,
    Lagging,
    Racing,
)
from models.simulation.system import Line, Simulation

MOVES = 10
MOST_REPLAYS = 600

_STORY = """{}
To replay it, add this to models/simulation/pinned.py:

@pinned
def story(sim):
    {}
"""
_WEIGHTS = {
    Moves: FAULT_WEIGHTS,
    Operating: OPERATOR_WEIGHTS,
    Racing: RACE_WEIGHTS,
    Lagging: RPO_WEIGHTS,
    Batching: BATCH_WEIGHTS,
    Ageing: RETENTION_WEIGHTS,
    Recovering: RECOVERY_WEIGHTS,
}
FAMILIES = {
    kind: [move for move, weight in weights.items() for _ in range(weight)]
    for kind, weights in _WEIGHTS.items()
}
"""Each kind of walk, with the moves that it draws from."""


@dataclass
class Tally:
    runs: int = 0
    steps: int = 0
    switches: int = 0
    store_calls: int = 0
    abstracted_calls: int = 0
    landmarks: Counter[str] = field(default_factory=Counter)

    def add(self, sim: Simulation) -> None:
        self.runs += 1
        self.steps += len(sim.script)
        self.switches += sim.scheduler.switches
        for tenant, subject in sim.subjects.items():
            trace = subject.witness.trace
            sent = [call.phase == "sent" and call.store != "client" for call in trace]
            self.store_calls += sum(sent)
            self.abstracted_calls += sum(sent[: sim.abstracted.get(tenant)])
            self.landmarks.update(subject.witness.landmarks)


def walk(seed: int | str, tally: Tally, moves: int = MOVES, kind: type[Moves] = Moves) -> None:
    """One run that depends on the seed alone, and not on a version of Python or hypothesis."""
    pick = partial(_pick, random.Random(seed))
    with run(tally) as sim:
        player = kind(sim, pick)
        for _ in range(moves):
            pick(FAMILIES[kind])(player)


@contextmanager
def run(tally: Tally) -> Iterator[Simulation]:
    """The block's steps and then the ending. A violation is raised as its story."""
    try:
        with Simulation() as sim:
            yield sim
            finish(sim)
    except Violation as violation:
        raise AssertionError(tell(sim.script, violation)) from violation
    tally.add(sim)


def _pick(chance: random.Random, options: Sequence[Any]) -> Any:
    # Python promises the same numbers in every version for `random()` only.
    return options[int(chance.random() * len(options))]


def replay(script: Sequence[Line]) -> Violation | None:
    try:
        with Simulation() as sim:
            for line in script:
                getattr(sim, line.step)(*line.args, **line.options)
            finish(sim)
    except Violation as violation:
        return violation
    return None


def shrink(script: list[Line], violation: Violation) -> tuple[list[Line], Violation]:
    """Drop steps and options for as long as the same requirement is broken."""
    replays = 0

    def adopt(candidate: list[Line]) -> bool:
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
            line = script[index]
            fewer = {name: value for name, value in line.options.items() if name != option}
            adopt([*script[:index], line._replace(options=fewer), *script[index + 1 :]])
    return script, violation


def tell(script: list[Line], violation: Violation) -> str:
    if not os.environ.get("TENURE_MUTATION"):  # there, nobody reads the story
        script, violation = shrink(script, violation)
    return _STORY.format(violation, "\n    ".join(map(str, script)) or "pass")
