"""An owner that learns of damage to its copies stores them anew, from its live ledger."""

from contextlib import nullcontext

import pytest

from models.defaults import ACME, ALICE, KEY
from tenure import (
    CopyDamagedError,
    StoreUnavailableError,
    TenantClosedError,
    UnknownTenantError,
    operations,
)
from tenure.copies.encoding import decode_base, encode_base
from tests.copies import conftest
from tests.copies.support import exported, flip, ledger_file, serve, stored, whole, write
from tests.fleet import book, seats

pytestmark = pytest.mark.spec("COPY-25")

fleet = conftest.fleet
IDS = ACME, ALICE


@pytest.fixture
def damaged(fleet, tenant):
    write(tenant, "1A", "2B")
    flip(fleet, "1/segment-1")


@pytest.fixture
def known(replica, damaged, tmp_path):
    with pytest.raises(CopyDamagedError):
        exported(replica, tmp_path)


def snapshots(fleet):
    return [name for name in stored(fleet) if "snapshot" in name]


@pytest.mark.usefixtures("known")
def test_it_heals_once_in_the_background_and_so_survives_a_crash(fleet, replica, tenant):
    fleet.sleep(10)

    assert snapshots(fleet) == ["1/snapshot-2"] * 2
    assert fleet.heard(replica, "renewed") == ["acquired", "restored", "snapshot"]
    tenant.abandon()
    assert fleet.take_over().run(seats) == ["1A", "2B"]


@pytest.mark.usefixtures("known")
def test_a_handoff_heals_first_or_fails_and_keeps_serving(fleet, replica, tenant):
    replica.copies.fail("put_if_absent", naming="snapshot", times=2)
    with pytest.raises(StoreUnavailableError):
        tenant.release()
    tenant.run(book("3C"))

    tenant.release()

    assert serve(fleet) == ["1A", "2B", "3C"]


@pytest.mark.usefixtures("known")
def test_a_ledger_that_was_tampered_with_heals_nothing_and_is_handed_off(fleet, tenant):
    fleet.live_ledgers()[0].unlink()
    with pytest.raises(TenantClosedError):
        tenant.run(book("3C"))
    fleet.world.settle()

    assert (snapshots(fleet), fleet.row().owner) == ([], None)


@pytest.mark.usefixtures("damaged")
@pytest.mark.parametrize(
    "look",
    [
        lambda replica: [*operations.verify(replica, *IDS)],
        lambda replica: operations.diagnose(replica, *IDS),
    ],
    ids=["verify", "diagnose"],
)
def test_what_an_operators_call_finds_is_healed(fleet, replica, tenant, look):
    assert look(replica)
    tenant.release()

    assert serve(fleet) == ["1A", "2B"]


def test_a_refused_look_at_the_history_leads_to_a_new_base(fleet, replica, tenant):
    write(tenant, "1A")
    flip(fleet, "1/base")
    with pytest.raises(CopyDamagedError):
        operations.history(replica, *IDS)
    tenant.release()

    assert serve(fleet) == ["1A"]


@pytest.mark.usefixtures("damaged")
def test_recover_on_the_owners_router_loses_nothing(fleet, replica):
    assert operations.recover(replica, *IDS).lost_through is None
    assert serve(fleet) == ["1A", "2B"]


@pytest.mark.usefixtures("damaged")
def test_a_refused_rollback_leaves_the_ledger_whole(fleet, replica):
    with pytest.raises(CopyDamagedError):
        operations.rollback(replica, *IDS, (1, 1))

    assert serve(fleet) == ["1A", "2B"]


def test_an_import_over_a_damaged_base_keeps_what_it_replaces(fleet, replica, tenant, tmp_path):
    write(tenant, "1A")
    flip(fleet, "1/base")

    replica.import_ledger(*IDS, ledger_file(tmp_path, "9Z"), replace=True)

    assert exported(replica, tmp_path, at=(1, 1)) == ["1A"]


def test_whole_copies_need_no_healing(fleet, replica, tenant):
    write(tenant, "1A", "2B")

    operations.rollback(replica, *IDS, (1, 1))

    assert snapshots(fleet) == ["2/snapshot-0"] * 2


def test_a_deposed_owner_stores_nothing_of_a_forgotten_tenant(fleet, replica, tenant, tmp_path):
    write(tenant, "1A")
    fleet.let_the_store_clock_pass()
    fleet.replica().forget(*IDS)
    with pytest.raises(UnknownTenantError):
        exported(replica, tmp_path)

    replica.import_ledger(*IDS, ledger_file(tmp_path, "9Z"))

    assert stored(fleet) == ["3/base", "3/snapshot-0"]


@pytest.mark.parametrize("verb", ["export", "verify", "import", "recover"])
def test_an_owner_misses_a_last_segment_that_no_renewal_has_reported(
    fleet, replica, tenant, tmp_path, verb
):
    write(tenant, "1A", "2B")
    fleet.copies.delete(whole(fleet, "1/segment-2"))
    calls = {
        "export": lambda: exported(replica, tmp_path),
        "verify": lambda: [*operations.verify(replica, *IDS)],
        "import": lambda: replica.import_ledger(*IDS, ledger_file(tmp_path, "9Z"), replace=True),
        "recover": lambda: operations.recover(replica, *IDS),
    }

    with pytest.raises(CopyDamagedError) if verb == "export" else nullcontext():
        calls[verb]()
    tenant.release()

    assert exported(replica, tmp_path, at=(1, 2)) == ["1A", "2B"]


def test_what_a_rekey_finds_is_healed(fleet, replica, tenant):
    write(tenant, "1A")
    fleet.copies.delete(whole(fleet, "1/base"))

    assert next(operations.rekey(replica, *IDS)).problem
    tenant.release()

    assert serve(fleet) == ["1A"]


@pytest.mark.usefixtures("known")
def test_damage_to_old_history_costs_no_more_snapshots(fleet, replica):
    for _ in range(2):
        fleet.sleep(2)
        assert next(operations.verify(replica, *IDS)).problems

    assert len(snapshots(fleet)) == 2


def test_a_base_that_names_another_lease_store_is_put_back_before_a_verb_hands_off(
    fleet, replica, tenant, tmp_path
):
    write(tenant, "1A")
    name = whole(fleet, "1/base")
    base = decode_base(fleet.copies.objects[name], name, fleet.leases.identity(), [KEY])
    fleet.copies.objects[name] = encode_base(base, name, "another store", KEY)

    replica.import_ledger(*IDS, ledger_file(tmp_path, "9Z"), replace=True)

    assert exported(replica, tmp_path, at="1:1") == ["1A"]


def test_an_export_of_an_empty_ledger_is_no_sign_of_damage(fleet, replica, tenant, tmp_path):
    assert exported(replica, tmp_path) == []
    tenant.release()

    assert stored(fleet) == ["1/base"]
