"""Races inside one replica, and what `rpo`, `retain` and branches promise (docs/simulation.md)."""

from itertools import permutations
from typing import NamedTuple

import pytest

from models.simulation.coverage import OF_BATCHES, OF_THE_PAST
from models.simulation.fault_moves import Moves
from models.simulation.operator_moves import Ageing, Recovering
from models.simulation.operators import OF_DIAGNOSES
from models.simulation.race_moves import Batching, Lagging, Racing
from models.simulation.race_pairs import QUICK, SLOW, sweep, sweep_a_batch
from models.simulation.runs import Tally, walk
from models.simulation.system import TENANTS

_LONG = 2
"""The long run takes this many times as many walks, from other seeds."""
_SPARE = 60
"""Any change to the code changes the walks, so up to this many more may look for a landmark."""


class Walks(NamedTuple):
    kind: type[Moves]
    count: int
    moves: int
    landmarks: tuple[str, ...]


WALKS = {
    "races": Walks(Racing, 12, 6, ("a strict read finds its lease lost",)),
    "rpo": Walks(Lagging, 16, 4, ("LIMIT-2: an acknowledged write is lost within rpo",)),
    "batches": Walks(Batching, 4, 4, ("an async call is cancelled",)),
    "ageing": Walks(Ageing, 12, 5, OF_THE_PAST),
    "recoveries": Walks(Recovering, 14, 2, OF_DIAGNOSES),
}


@pytest.mark.spec("COPY-3", "COPY-5", "ROUTE-3")
@pytest.mark.parametrize("race", QUICK, ids=str)
def test_no_stop_in_a_call_breaks_a_promise(race):
    sweep(race, tally := Tally())

    assert tally.switches


@pytest.mark.slow
@pytest.mark.parametrize("race", [*QUICK, *SLOW], ids=str)
def test_no_stop_anywhere_breaks_a_promise(race):
    sweep(race._replace(inside_locks=True), tally := Tally())

    assert tally.switches


@pytest.mark.spec("COPY-22", "HOLD-5")
@pytest.mark.parametrize("order", list(permutations(TENANTS)), ids="-".join)
def test_a_batch_in_any_order_credits_the_right_tenants(order):
    sweep_a_batch(order, tally := Tally())

    assert all(tally.landmarks[landmark] == len(order) for landmark in OF_BATCHES)


def _take(family: str, numbers: range) -> None:
    tally, (kind, _, moves, landmarks) = Tally(), WALKS[family]
    for number in range(numbers.start, numbers.stop + _SPARE):
        if number not in numbers and set(landmarks) <= set(tally.landmarks):
            break
        walk(f"{family}-{number}", tally, moves, kind)

    assert set(landmarks) <= set(tally.landmarks)
    assert tally.switches or not issubclass(kind, Racing)


@pytest.mark.parametrize(
    "family",
    [
        pytest.param("races", marks=pytest.mark.spec("COPY-4", "COPY-5", "HOLD-7", "ROUTE-4")),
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
