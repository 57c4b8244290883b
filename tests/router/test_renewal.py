import pytest

from models.defaults import ALICE, BOB, CAROL, FENCE, TTL
from tenure import FencedError
from tenure.lease import renewer
from tenure.lease.rules import Position
from tests.fleet import book, seats

pytestmark = pytest.mark.spec("ROUTE-7")


def batches(replica):
    sizes = [len(call.args[0]) for call in replica.calls if call.method == "renew"]
    replica.calls.clear()
    return sizes


def test_a_lease_is_kept_for_many_terms_and_carries_the_watermark(fleet, replica, tenant):
    tenant.run(book("12A"))
    fleet.heard(replica)

    fleet.sleep(4 * TTL)

    assert tenant.run(seats) == ["12A"]
    assert (fleet.row().epoch, fleet.row().watermark) == (1, Position(1, 1))
    assert [(event.kind, event.error) for event in replica.events] == [("renewed", None)] * 20


def test_leases_are_renewed_in_batches(fleet, replica, monkeypatch):
    monkeypatch.setattr(renewer, "BATCH", 2)
    for tenant_id in ALICE, BOB, CAROL:
        replica.open(tenant_id)
    batches(replica)

    fleet.sleep(2)

    assert batches(replica) == [2, 1]


@pytest.mark.spec("HOLD-4")
def test_with_the_store_down_the_tenant_fails_closed_and_then_resumes(fleet, replica, tenant):
    replica.leases.down = True
    fleet.heard(replica)

    fleet.sleep(FENCE - 0.5)
    assert tenant.run(seats) == []
    fleet.sleep(0.5)
    with pytest.raises(FencedError):
        tenant.run(seats)

    assert [(e.kind, e.error.split(":")[0]) for e in replica.events] == [
        ("renew_failed", "StoreUnavailableError")
    ] * 4
    replica.leases.mend()
    fleet.store_runtime.skew -= 1  # the next round comes just before the store's term ends
    fleet.sleep(2)
    assert tenant.run(seats) == []


def test_a_renewal_that_times_out_is_tried_again_before_the_fence(fleet, replica, tenant):
    def time_out():
        replica.runtime.sleep(5)
        raise TimeoutError

    replica.leases.on("renew", time_out)

    fleet.sleep(FENCE)

    assert tenant.run(seats) == []


@pytest.mark.spec("HOLD-1")
def test_a_renewal_that_comes_back_too_late_is_reported_as_failed(fleet, replica, tenant):
    replica.leases.on("renew", lambda: setattr(replica.runtime, "skew", FENCE), after=True)

    fleet.sleep(2)

    late, again = replica.events[2:]
    assert (late.kind, late.error.split(":")[0]) == ("renew_failed", "FencedError")
    assert again.kind == "renewed"


@pytest.mark.spec("HOLD-7")
def test_a_handoff_waits_for_a_renewal_under_way(fleet, replica, tenant):
    hold = replica.leases.hold("renew")
    fleet.sleep(2)
    replica.methods()

    handoff = fleet.start(tenant.release)
    assert replica.methods() == []
    hold.release()

    handoff.result()
    assert fleet.row().owner is None
    assert fleet.heard(replica) == ["acquired", "restored", "released"]


def test_renewal_goes_on_while_every_other_kind_of_work_is_stuck(fleet):
    replica = fleet.replica(rpo=1, snapshot_interval=1, on_event=lambda _: hold())
    tenants = [replica.open(f"t-{number:032}") for number in range(15)]
    hold = replica.copies.hold("put_if_absent", times=1000)
    for tenant in tenants:
        tenant.run(book("12A"))

    fleet.sleep(3 * TTL)

    assert {(info.record.epoch, info.record.expires_ms > fleet.leases.now_ms())
            for info in replica.tenants()} == {(1, True)}  # fmt: skip
    hold.release()


def test_the_terms_are_those_given(fleet):
    replica = fleet.replica(ttl=100, margin=60)
    tenant = replica.open()
    assert fleet.row().expires_ms == fleet.leases.now_ms() + 100_000

    replica.runtime.skew = 39
    tenant.run(seats)
    replica.runtime.skew = 40
    with pytest.raises(FencedError):
        tenant.run(seats)
