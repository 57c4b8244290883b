import pytest

from models.defaults import ACME, ALICE, BOB
from tenure import LeaseLostError, OutcomeUnknownError, StoreMismatchError
from tests.copies.support import (
    PREFIX,
    SNAPSHOT,
    EditableLeases,
    base_of,
    deaths,
    flip,
    ledger_file,
    sent,
    serve,
    stored,
    write,
)
from tests.fleet import book, seats

pytestmark = pytest.mark.spec("COPY-15")


def forget(replica):
    return replica.forget(ACME, ALICE)


def test_forget_checks_then_raises_the_floor_then_deletes_with_bases_first(fleet, replica):
    serve(fleet, "1A", SNAPSHOT)
    serve(fleet, "2A")

    assert forget(replica)

    assert sent(replica) == [
        *("read", "acquire", "list", "get 2/base", "mark_forgotten", "list"),
        *("delete 1/base", "delete 2/base", "delete 1/snapshot-1"),
        *("delete 1/segment-1", "delete 2/segment-1", "release"),
    ]


def test_a_forgotten_tenant_opens_empty_with_a_new_data_key(fleet, replica):
    serve(fleet, "1A")
    old_key = base_of(fleet, 1).data_key

    forget(replica)

    assert serve(fleet) == []
    assert base_of(fleet, 3).data_key != old_key


@pytest.mark.usefixtures("small_parts")
def test_forget_needs_no_key_and_leaves_nothing_of_this_tenant(fleet, replica, tmp_path):
    serve(fleet, "1A", SNAPSHOT)
    replica.import_ledger(ACME, ALICE, ledger_file(tmp_path, "2A"), replace=True)
    fleet.copies.objects[f"{PREFIX}e{1:016}/merged-1-9"] = b""
    write(replica.open(BOB), "9Z")
    bobs = fleet.objects(BOB)

    forget(fleet.replica(key=bytes(32)))

    assert (stored(fleet), fleet.objects(BOB)) == ([], bobs)


def test_damage_does_not_stand_in_the_way(fleet, replica):
    serve(fleet, "1A")
    flip(fleet, "1/base")

    assert forget(replica)
    assert stored(fleet) == []


def test_forgetting_twice_or_a_stranger_is_harmless(fleet, replica):
    serve(fleet, "1A")

    assert [forget(replica), forget(replica), replica.forget(ACME, BOB)] == [True, False, False]
    assert fleet.row(BOB).epoch == 0


def test_cut_off_at_any_store_call_it_leaves_all_or_nothing(fleet):
    serve(fleet, "1A", SNAPSHOT, "1B")
    outcomes = set()

    for error in deaths(fleet, forget):
        gone = fleet.row().floor == 2
        outcomes.add(gone)
        assert gone or error
        assert serve(fleet) == ([] if gone else ["1A", "1B"])
        assert not gone or stored(fleet) == ["3/base"]

    assert outcomes == {False, True}


def test_cut_off_at_any_store_call_it_can_be_run_again(fleet, replica):
    serve(fleet, "1A", SNAPSHOT)

    for _ in deaths(fleet, forget):
        forget(replica)
        assert stored(fleet) == []


def test_an_upload_that_lands_after_a_forget_revives_nothing(fleet, replica, tenant):
    write(tenant, "1A")
    backup = dict(fleet.copies.objects)
    upload = replica.copies.hold("put_if_absent")
    late = fleet.start(tenant.run, book("late"))
    fleet.let_the_store_clock_pass()
    forget(fleet.replica())
    upload.release()
    with pytest.raises(OutcomeUnknownError):
        late.result()
    fleet.copies.objects |= backup

    assert serve(fleet) == []
    assert stored(fleet) == ["3/base"]


def test_a_slow_forget_deletes_nothing_of_the_next_life(fleet, replica):
    serve(fleet, "1A")
    pause = replica.leases.hold("mark_forgotten", after=True)
    slow = fleet.start(forget, replica)
    write(fleet.take_over(), "new")
    pause.release()
    slow.result()

    assert fleet.take_over().run(seats) == ["new"]


@pytest.mark.spec("COPY-12")
@pytest.mark.parametrize("paused_at", ["list", "mark_forgotten"])
def test_a_forget_deposed_before_it_raises_the_floor_deletes_nothing(fleet, replica, paused_at):
    serve(fleet, "1A")
    pause = (replica.copies if paused_at == "list" else replica.leases).hold(paused_at)
    late = fleet.start(forget, replica)
    write(fleet.take_over(), "3A")
    pause.release()

    # A refusal may answer the second try of a call whose first took effect.
    with pytest.raises(LeaseLostError if paused_at == "list" else OutcomeUnknownError):
        late.result()
    assert fleet.take_over().run(seats) == ["1A", "3A"]


@pytest.mark.spec("COPY-12")
def test_an_opener_whose_snapshot_a_forget_took_puts_nothing_back(fleet, replica):
    owner = fleet.take_over()
    write(owner, "1A")
    owner.snapshot()
    owner.release()
    fetch = replica.copies.hold("get", naming="snapshot")
    late = fleet.start(replica.open_tenant, ACME, ALICE)
    fleet.let_the_store_clock_pass()
    forgetter = fleet.replica()
    deletion = forgetter.copies.hold("delete", naming="segment")
    forgetting = fleet.start(forget, forgetter)
    fetch.release()
    with pytest.raises(LeaseLostError):
        late.result()
    deletion.release()
    forgetting.result()

    assert stored(fleet) == []


@pytest.mark.spec("COPY-11")
def test_forget_through_another_lease_store_is_refused(fleet):
    serve(fleet)
    fleet.leases = EditableLeases(fleet.store_runtime)

    for told in "is newer than the lease store", "was written under another":
        with pytest.raises(StoreMismatchError, match=f"{PREFIX}e0+1/base {told}"):
            forget(fleet.replica())
    assert (stored(fleet), fleet.row().floor) == (["1/base"], 0)


@pytest.mark.spec("LIMIT-4")
def test_a_lease_store_rolled_back_past_a_forget_revives_what_was_still_stored(fleet, replica):
    serve(fleet, "1A")
    backup = fleet.row()
    replica.copies.fail("delete")
    with pytest.raises(OutcomeUnknownError, match="may be forgotten"):
        forget(replica)

    fleet.leases.set_row(backup)

    assert serve(fleet) == ["1A"]
