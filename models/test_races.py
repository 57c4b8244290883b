"""Races inside one replica, and what `rpo`, `retain` and branches promise (docs/simulation.md)."""

from itertools import permutations
from typing import NamedTuple

import pytest

from models.simulation.coverage import BATCH_GOALS, DIAGNOSIS_GOALS, RACE_GOALS, RETENTION_GOALS
from models.simulation.fault_moves import FaultMoves
from models.simulation.operator_moves import RecoveryMoves, RetentionMoves
from models.simulation.race_moves import BatchMoves, RaceMoves, RpoMoves
from models.simulation.race_pairs import QUICK, SLOW, try_batch_order, try_each_stop
from models.simulation.runs import RunStats, walk
from models.simulation.system import TENANTS

_LONG = 2
"""The long run takes this many times as many walks, from other seeds."""
_EXTRA_WALKS = 60
"""Any change to the code changes the walks, so up to this many more may look for a missing goal."""


class Walks(NamedTuple):
    kind: type[FaultMoves]
    count: int
    moves: int
    goals: tuple[str, ...]


WALKS = {
    "races": Walks(RaceMoves, 12, 6, RACE_GOALS),
    "rpo": Walks(RpoMoves, 16, 4, ("LIMIT-2: an acknowledged write is lost within rpo",)),
    "batches": Walks(BatchMoves, 4, 4, ("an async call is cancelled",)),
    "ageing": Walks(RetentionMoves, 12, 5, RETENTION_GOALS),
    "recoveries": Walks(RecoveryMoves, 14, 2, DIAGNOSIS_GOALS),
}


@pytest.mark.spec("COPY-3", "COPY-5", "ROUTE-3", "READ-2", "READ-3", "READ-6", "TIME-3")
@pytest.mark.parametrize("race", QUICK, ids=str)
def test_no_stop_in_a_call_breaks_a_promise(race):
    try_each_stop(race, stats := RunStats())

    assert stats.switches


@pytest.mark.slow
@pytest.mark.parametrize("race", [*QUICK, *SLOW], ids=str)
def test_no_stop_anywhere_breaks_a_promise(race):
    try_each_stop(race._replace(inside_locks=True), stats := RunStats())

    assert stats.switches


@pytest.mark.spec("COPY-22", "HOLD-5")
@pytest.mark.parametrize("order", list(permutations(TENANTS)), ids="-".join)
def test_a_batch_in_any_order_credits_the_right_tenants(order):
    try_batch_order(order, stats := RunStats())

    assert all(stats.coverage[goal] == len(order) for goal in BATCH_GOALS)


def _take(family: str, numbers: range) -> None:
    stats, (kind, _, moves, goals) = RunStats(), WALKS[family]
    for number in range(numbers.start, numbers.stop + _EXTRA_WALKS):
        if number not in numbers and set(goals) <= set(stats.coverage):
            break
        walk(f"{family}-{number}", stats, moves, kind)

    assert set(goals) <= set(stats.coverage)
    assert stats.switches or not issubclass(kind, RaceMoves)


@pytest.mark.parametrize(
    "family",
    [
        pytest.param(
            "races",
            marks=pytest.mark.spec("COPY-4", "COPY-5", "HOLD-7", "ROUTE-4", "READ-1", "TIME-2"),
        ),
        pytest.param("rpo", marks=pytest.mark.spec("COPY-7")),
        pytest.param("batches", marks=pytest.mark.spec("COPY-22", "HOLD-5")),
        pytest.param("ageing", marks=pytest.mark.spec("COPY-13", "OPS-3", "OPS-6")),
        pytest.param("recoveries", marks=pytest.mark.spec("OPS-8", "OPS-9")),
    ],
)
def test_walks_break_no_promise(family):
    _take(family, range(WALKS[family].count))


@pytest.mark.slow
@pytest.mark.parametrize("family", WALKS)
def test_more_walks_break_no_promise(family):
    count = WALKS[family].count
    _take(family, range(count, count + _LONG * count))
