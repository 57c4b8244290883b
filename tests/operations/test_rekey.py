import pytest

from models.defaults import ACME, ALICE, BOB, KEY
from tenure import LeaseRecord, StoreUnavailableError, TenantClosedError, UsageError, operations
from tests.copies.support import SNAPSHOT, base_of, exported, flip, serve, stored, write
from tests.fleet import NAME, seats
from tests.operations.support import IDS, NEW_KEY, lose_the_lease_store, noted_damage, spans, writes

pytestmark = pytest.mark.spec("OPS-11")

BOTH = [NEW_KEY, KEY]


def rekey(replica, **options):
    return [(each.changed, each.problem) for each in operations.rekey(replica, **options)]


def bases(fleet):
    """Their epochs. Reading them checks that each is under the new key."""
    epochs = [int(name.split("/")[0]) for name in stored(fleet) if name.endswith("base")]
    return [epoch for epoch in epochs if base_of(fleet, epoch, NEW_KEY)]


def test_the_old_key_can_go_with_no_history_lost(fleet, replica, tmp_path):
    serve(fleet, "1A", SNAPSHOT, "2B")
    operations.rollback(replica, *IDS, "1:1")
    before = spans(replica)
    rotating = fleet.replica(key=BOTH)

    assert rekey(rotating) == [(True, None)]

    assert bases(fleet) == [3, 4]
    after = fleet.replica(key=NEW_KEY)
    assert spans(after) == before
    assert exported(after, tmp_path, at="1:2") == ["1A", "2B"]
    rotating.calls.clear()
    assert rekey(rotating) == [(False, None)]
    assert not writes(rotating)


def test_a_tenant_that_is_served_under_the_new_key_needs_no_lease(fleet):
    serve(fleet, "1A")
    tenant = fleet.replica(key=BOTH).open()
    rotating = fleet.replica(key=BOTH)

    assert rekey(rotating) == [(True, None)]

    assert writes(rotating) == {"delete"}
    assert bases(fleet) == [2]
    write(tenant, "2B")
    assert fleet.take_over(key=NEW_KEY).run(seats) == ["1A", "2B"]


def test_the_base_before_one_that_is_not_reported_yet_is_kept(fleet):
    serve(fleet, "1A")
    opener = fleet.replica(key=BOTH)
    opener.leases.hold("renew")
    fleet.start(opener.open)

    [(_, problem)] = rekey(fleet.replica(key=BOTH))

    assert "1/base" in stored(fleet)
    assert opener.owner in problem


def test_the_spare_of_a_damaged_base_is_kept(fleet):
    serve(fleet, "1A")
    tenant = fleet.replica(key=BOTH).open()
    flip(fleet, "2/base")

    assert "is held by" in rekey(fleet.replica(key=BOTH))[0][1]
    tenant.release()
    assert "does not verify" in rekey(fleet.replica(key=BOTH))[0][1]
    assert "1/base" in stored(fleet)


@pytest.mark.spec("OPS-14")
def test_it_names_what_it_cannot_reach_and_goes_on_or_waits(fleet, replica, tenant):
    replica.open(BOB).release()
    rotating = fleet.replica(key=BOTH)

    held, free = operations.rekey(rotating, ACME)
    assert held == operations.Rekeyed(ACME, ALICE, False, held.problem)
    assert (replica.owner in held.problem, fleet.world.now) == (True, 0)
    assert free == operations.Rekeyed(ACME, BOB, True, None)

    waiting = fleet.start(rekey, rotating, wait=30)
    tenant.release()
    assert waiting.result() == [(True, None), (False, None)]


def test_another_lease_stores_floor_deletes_nothing(fleet):
    serve(fleet, "1A")
    serve(fleet, "2B")
    fleet.leases.set_row(LeaseRecord(epoch=1, floor=1))

    assert "`tenure recover`" in rekey(fleet.replica(key=BOTH))[0][1]
    assert "1/base" in stored(fleet)


def test_a_wrong_copy_store_does_not_pass_for_done(fleet):
    serve(fleet, "1A")
    fleet.copies.objects.clear()

    [(_, problem)] = rekey(fleet.replica(key=BOTH))

    assert "right copy store" in problem


def test_a_sweep_that_fails_does_not_pass_for_done(fleet):
    serve(fleet, "1A")
    rotating = fleet.replica(key=BOTH)
    rotating.copies.fail("delete", times=100)

    assert "remain" in rekey(rotating)[0][1]


def test_a_base_whose_first_open_never_finished_is_rekeyed_too(fleet, replica):
    replica.leases.fail("renew")
    replica.leases.fail("release", times=2)
    with pytest.raises(StoreUnavailableError):
        replica.open()
    fleet.let_the_store_clock_pass()

    assert rekey(fleet.replica(key=BOTH)) == [(True, None)]
    assert serve(fleet, key=NEW_KEY) == []


def test_a_forgotten_tenant_does_not_come_back(fleet, replica):
    serve(fleet, "1A")
    leftovers = dict(fleet.copies.objects)
    rotating = fleet.replica(key=BOTH)
    rotating.leases.on("acquire", lambda: replica.forget(*IDS))
    rekey(rotating)
    fleet.copies.objects.update(leftovers)

    rekey(rotating)

    assert bases(fleet) == []
    assert list(replica.tenants()) == []
    assert rekey(rotating) == []


@pytest.mark.spec("OPS-7")
def test_a_tenant_that_the_lease_store_lacks_does_not_pass_for_done(fleet):
    serve(fleet, "1A")
    lose_the_lease_store(fleet)
    rotating = fleet.replica(key=BOTH)

    [(_, problem)] = rekey(rotating)
    [verified] = operations.verify(rotating)

    assert "`tenure recover`" in problem
    assert verified.problems == (problem,)
    assert not writes(rotating)


@pytest.mark.spec("OPS-14")
def test_a_wait_out_of_bounds_is_refused_by_name(replica):
    with pytest.raises(UsageError, match=r"^wait "):
        operations.rekey(replica, wait=-1)


@pytest.mark.spec("COPY-25")
def test_it_hands_off_the_routers_own_handle_and_passes_damage_on(fleet, replica, tenant):
    flip(fleet, "1/base")
    rekey(replica)
    with pytest.raises(TenantClosedError):
        tenant.run(seats)

    flip(fleet, f"{fleet.row().epoch}/base")
    noted = noted_damage(replica)
    assert "does not verify" in rekey(replica)[0][1]
    assert noted == [NAME]
