"""What every operation that restores a ledger has in common."""

import pytest

from tenure import operations
from tests.copies.support import PAGE, sent, serve
from tests.fleet import pack_early
from tests.operations.support import IDS, lose_the_lease_store

CALLS = {
    "diagnose": lambda replica, _, **watch: operations.diagnose(replica, *IDS, **watch),
    "recover": lambda replica, _, **watch: operations.recover(replica, *IDS, **watch),
    "rollback": lambda replica, _, **watch: operations.rollback(replica, *IDS, "1:3", **watch),
    "export": lambda replica, path, **watch: replica.export(*IDS, path, at="1:3", **watch),
    "verify": lambda replica, _, **watch: list(operations.verify(replica, **watch)),
}


@pytest.mark.spec("ROUTE-16")
@pytest.mark.parametrize("verb", [*CALLS, "salvage"])
def test_it_takes_the_short_way_through_a_pack_and_tells_how_far_it_is(
    fleet, monkeypatch, tmp_path, verb
):
    pack_early(monkeypatch, 2)
    serve(fleet, "1A", "2B", "3C")
    if verb == "salvage":
        lose_the_lease_store(fleet)
    replica, steps = fleet.replica(), []

    call = CALLS.get(verb, CALLS["diagnose"])
    call(replica, tmp_path / "out.db", progress=lambda *step: steps.append(step))

    assert "get 1/pack-3-1" in sent(replica)
    assert {done for done, _ in steps} == {3 * PAGE}, "the summary is one step, of three pages"
    assert steps[-1][0] == steps[-1][1] > 0
