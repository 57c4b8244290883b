import resource

import pytest

from models.defaults import ACME, ALICE, BOB, CAROL
from tenure import BusyError, TenantClosedError
from tenure.ids import TenantKey
from tenure.replica.settings import usual_max_open
from tests.fleet import book, seats

pytestmark = pytest.mark.spec("ROUTE-9")


def held(fleet):
    return [tenant_id for tenant_id in (ALICE, BOB, CAROL) if fleet.row(tenant_id).owner]


@pytest.mark.parametrize("use", ["open", "run", "connect"])
def test_the_tenant_least_recently_used_makes_room(fleet, use):
    replica = fleet.replica(max_open=2)
    alice = replica.open(ALICE)
    db = alice.connect() if use == "connect" else None
    fleet.sleep(1)
    bob = replica.open(BOB)
    fleet.sleep(1)
    {"open": replica.open, "run": lambda: alice.run(seats), "connect": lambda: db.close()}[use]()

    replica.open(CAROL)

    assert (held(fleet), fleet.world.now) == ([ALICE, CAROL], 2)
    with pytest.raises(TenantClosedError):
        bob.run(seats)


def test_a_tenant_in_use_is_passed_over(fleet):
    replica = fleet.replica(max_open=2)
    first, second = (replica.open(ALICE).connect() for _ in range(2))
    first.close()
    fleet.sleep(1)
    replica.open(BOB)

    replica.open(CAROL)

    assert held(fleet) == [ALICE, CAROL]
    second.close()


def test_with_nothing_idle_an_open_waits_and_then_gives_up(fleet):
    replica = fleet.replica(max_open=1, busy_timeout=0.5)

    with replica.open(ALICE).transaction():
        with pytest.raises(BusyError, match="max_open"):
            replica.open(BOB)
        assert (held(fleet), fleet.world.now) == ([ALICE], pytest.approx(0.5, abs=0.021))
        waiting = fleet.start(replica.open, BOB)

    assert waiting.result().run(seats) == []
    assert held(fleet) == [BOB]


def test_with_no_busy_timeout_an_open_does_not_wait_for_room(fleet):
    replica = fleet.replica(max_open=1, busy_timeout=0)
    replica.open(CAROL)

    with replica.open(ALICE).transaction(), pytest.raises(BusyError):
        replica.open(BOB)

    assert fleet.world.now == 0


def test_two_opens_do_not_count_on_one_eviction(fleet):
    replica = fleet.replica(max_open=2)
    replica.open(ALICE)
    replica.open(BOB)
    hold = replica.leases.hold("release")
    first = fleet.start(replica.open, CAROL)

    replica.open(f"t-{0:032}")

    assert (first.done, fleet.row(BOB).owner) == (False, None)
    hold.release()


@pytest.mark.spec("ROUTE-6")
def test_drain_ends_a_wait_for_room(fleet):
    replica = fleet.replica(max_open=1)
    db = replica.open(ALICE).connect()
    waiting = fleet.start(replica.open, BOB)

    replica.drain()

    assert isinstance(waiting.error, TenantClosedError)
    assert held(fleet) == []
    db.close()


def test_a_tenant_that_cannot_be_handed_off_is_kept_and_another_goes(fleet):
    replica = fleet.replica(max_open=2, rpo=60)
    alice = replica.open(ALICE)
    replica.copies.fail("put_if_absent", naming=ALICE, times=1000)
    alice.run(book("12A"))
    fleet.sleep(0.25)
    replica.open(BOB)
    fleet.sleep(0.25)

    replica.open(CAROL)

    assert held(fleet) == [ALICE, CAROL]
    assert alice.run(seats) == ["12A"]


def test_evictions_that_keep_failing_end_in_a_refusal(fleet):
    replica = fleet.replica(max_open=1, rpo=60, busy_timeout=0.1)
    alice = replica.open(ALICE)
    replica.copies.down = True
    alice.run(book("12A"))

    with pytest.raises(BusyError):
        replica.open(BOB)


@pytest.mark.parametrize(("settings", "timeout"), [({}, 300), ({"idle_timeout": 0.5}, 0.5)])
def test_an_unused_tenant_is_handed_off_after_idle_timeout(fleet, settings, timeout):
    replica = fleet.replica(ttl=600, **settings)
    fleet.sleep(min(1, timeout / 4))
    replica.open(ALICE)
    db = replica.open(BOB).connect()

    fleet.sleep(timeout - 0.0625)
    assert held(fleet) == [ALICE, BOB]
    fleet.sleep(0.0625)

    assert held(fleet) == [BOB]
    db.close()


@pytest.mark.parametrize(
    ("descriptors", "tenants"),
    [(16, 1), (128, 10), (1024, 122), (20_000, 1000), (resource.RLIM_INFINITY, 1000)],
)
def test_max_open_fits_the_descriptors(monkeypatch, descriptors, tenants):
    limits = {resource.RLIMIT_NOFILE: (descriptors, resource.RLIM_INFINITY)}
    monkeypatch.setattr(resource, "getrlimit", limits.get)

    assert repr(usual_max_open()) == repr(tenants)


def with_a_stalled_flush(fleet, replica, tenant_id):
    tenant = replica.open(tenant_id)
    hold = replica.copies.hold("put_if_absent", naming=tenant_id)
    tenant.run(book("12A"))
    fleet.sleep(0.25)
    return hold


@pytest.mark.spec("STALL-1")
def test_a_tenant_whose_flush_is_stalled_is_passed_over(fleet):
    replica = fleet.replica(max_open=2, rpo=60)
    hold = with_a_stalled_flush(fleet, replica, ALICE)
    replica.open(BOB)

    replica.open(CAROL)

    assert (held(fleet), fleet.world.now) == ([ALICE, CAROL], 0.25)
    assert replica.open(ALICE).run(seats) == ["12A"]
    hold.release()


@pytest.mark.spec("STALL-1")
@pytest.mark.parametrize("busy_timeout", [0.5, 2])
def test_a_stalled_eviction_keeps_an_open_only_for_busy_timeout(fleet, busy_timeout):
    replica = fleet.replica(max_open=1, rpo=60, busy_timeout=busy_timeout)
    hold = with_a_stalled_flush(fleet, replica, ALICE)

    with pytest.raises(BusyError, match="max_open"):
        replica.open(BOB)

    assert fleet.world.now == pytest.approx(0.25 + busy_timeout, abs=0.021)
    hold.release()
    fleet.world.settle()
    assert held(fleet) == []


@pytest.mark.spec("STALL-1")
def test_after_a_second_of_one_stalled_eviction_an_open_starts_the_next(fleet):
    replica = fleet.replica(max_open=2, rpo=60)
    holds = [with_a_stalled_flush(fleet, replica, tenant_id) for tenant_id in (ALICE, BOB)]
    opening = fleet.start(replica.open, CAROL)
    fleet.sleep(1)
    assert not replica._replica.find(TenantKey(ACME, ALICE))
    assert replica._replica.find(TenantKey(ACME, BOB))
    fleet.sleep(0.25)

    holds[1].release()

    opening.result()
    assert (held(fleet), fleet.world.now) == ([ALICE, CAROL], 1.75)
    holds[0].release()
