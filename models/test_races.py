"""Races inside one replica, and what `rpo`, `retain` and branches promise (docs/simulation.md)."""

import pytest

from models.simulation.ageing import Ageing
from models.simulation.racing import Racing
from models.simulation.runs import Tally, walk


@pytest.mark.parametrize("part", range(4))
def test_races_on_one_tenant_break_no_promise(part):
    tally = Tally()
    for number in range(10):
        walk(f"races-{part}-{number}", tally, 6, Racing)

    assert tally.switches


def test_an_ageing_history_keeps_what_retain_promises():
    tally = Tally()
    for number in range(12):
        walk(f"ageing-{number}", tally, 5, Ageing)

    assert "a point of an abandoned branch is exported" in tally.landmarks
