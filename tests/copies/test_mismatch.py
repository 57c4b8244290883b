"""A lease store that is not the one these copies were written under, or is behind them."""

import pytest

from tenure import LeaseLostError, StoreMismatchError
from tests.copies.support import PREFIX, SNAPSHOT, EditableLeases, exported, refusal, serve, write
from tests.fleet import seats

pytestmark = pytest.mark.spec("COPY-11", "COPY-12")


def test_a_replaced_lease_store_is_refused_on_every_try(fleet):
    serve(fleet)
    own, fleet.leases = fleet.leases, EditableLeases(fleet.store_runtime)

    name = f"{PREFIX}e{1:016}/base"
    assert f"{name} is newer than the lease store" in refusal(fleet, StoreMismatchError)
    for _ in range(2):
        assert f"{name} was written under another" in refusal(fleet, StoreMismatchError)

    fleet.leases = own
    assert serve(fleet) == []


def test_a_lease_store_rolled_back_past_a_commit_is_refused_on_every_try(fleet):
    serve(fleet, "1A")
    backup = fleet.row()
    serve(fleet, "2A")
    fleet.leases.set_row(backup)

    for _ in range(3):
        assert "newer than the lease store" in refusal(fleet, StoreMismatchError)


def test_a_lease_store_rolled_back_past_opens_alone_never_reuses_their_epochs(fleet):
    serve(fleet, "1A")
    backup = fleet.row()
    for _ in range(3):
        serve(fleet)
    fleet.leases.set_row(backup)

    for _ in range(3):
        refusal(fleet, StoreMismatchError)
    assert serve(fleet) == ["1A"]


def test_an_export_refuses_a_lease_store_that_is_behind(fleet, replica, tmp_path):
    serve(fleet, "1A")
    backup = fleet.row()
    serve(fleet)
    fleet.leases.set_row(backup)

    with pytest.raises(StoreMismatchError):
        exported(replica, tmp_path)


def test_a_deposed_opener_does_not_call_its_successor_a_mismatch(fleet, replica):
    listing = replica.copies.hold("list")
    late = fleet.start(replica.open)
    write(fleet.take_over(), "2A")
    listing.release()

    with pytest.raises(LeaseLostError):
        late.result()


@pytest.mark.parametrize("reached", ["base", "segment"])
def test_a_deposed_opener_does_not_call_its_successors_pruning_damage(fleet, replica, reached):
    serve(fleet, "1A")
    fetch = replica.copies.hold("get", naming=reached)
    late = fleet.start(replica.open)
    fleet.take_over()
    new = fleet.take_over(retain=0)
    write(new, SNAPSHOT, SNAPSHOT)
    fetch.release()

    with pytest.raises(LeaseLostError):
        late.result()
    assert new.run(seats) == ["1A"]
