"""Putting a live epoch's base back. tests/router/test_healing.py says when an owner heals."""

import pytest

from models.defaults import ACME, ALICE
from tenure import CopyDamagedError, LeaseLostError, LeaseRecord
from tenure.copies.storage import with_own_flushes
from tenure.stores import Position
from tests.copies.support import exported, flip, sent, serve, stored, whole, write

pytestmark = pytest.mark.spec("COPY-25")


def heal(replica, tenant, folder):
    with pytest.raises(CopyDamagedError):
        exported(replica, folder)
    sent(replica)
    tenant.release()


@pytest.mark.parametrize("harm", ["changed", "deleted", "all is deleted"])
def test_a_base_is_put_back_with_the_very_same_bytes(fleet, replica, tmp_path, harm):
    serve(fleet, "1A")
    tenant, name = replica.open(), whole(fleet, "2/base")
    data = fleet.copies.objects[name]
    if harm == "changed":
        flip(fleet, "2/base")
    for each in {"deleted": [name], "all is deleted": [*fleet.copies.objects]}.get(harm, ()):
        fleet.copies.delete(each)

    heal(replica, tenant, tmp_path)

    assert fleet.copies.objects[name] == data
    assert serve(fleet) == ["1A"]


def test_a_whole_base_is_left_alone(fleet, replica, tenant, tmp_path):
    write(tenant, "1A")
    flip(fleet, "1/segment-1")

    heal(replica, tenant, tmp_path)

    assert sent(replica) == ["get 1/base", "put 1/snapshot-1", "put 1/snapshot-1", "release"]


@pytest.mark.spec("COPY-15")
def test_a_deposed_owner_does_not_bring_a_forgotten_key_back(fleet, replica, tenant, tmp_path):
    flip(fleet, "1/base")
    with pytest.raises(CopyDamagedError):
        exported(replica, tmp_path)
    fleet.let_the_store_clock_pass()
    fleet.replica().forget(ACME, ALICE)

    with pytest.raises(LeaseLostError):
        tenant.release()

    assert stored(fleet) == []


def test_an_owners_export_misses_a_segment_that_no_renewal_has_reported(
    fleet, replica, tenant, tmp_path
):
    write(tenant, "1A", "2B")
    fleet.copies.delete(whole(fleet, "1/segment-2"))

    with pytest.raises(CopyDamagedError, match=r"end at \(1, 1\), but \(1, 2\) was stored"):
        exported(replica, tmp_path)


def test_its_own_flushes_say_nothing_of_a_row_in_another_epoch():
    row = LeaseRecord(epoch=1, watermark=Position(1, 3))

    assert with_own_flushes(row, Position(2, 1)) == with_own_flushes(row, Position(1, 2)) == row
