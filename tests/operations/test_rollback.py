import pytest

from tenure import (
    CopyDamagedError,
    LeaseHeldError,
    LeaseLostError,
    OutcomeUnknownError,
    TenantClosedError,
    UnknownTenantError,
    UsageError,
    operations,
)
from tests.copies.support import SNAPSHOT, flip, sent, serve, stored, write
from tests.fleet import collect, seats
from tests.operations.support import IDS, problems, spans, writes

pytestmark = pytest.mark.spec("OPS-5")


def rollback(replica, to, **options):
    return operations.rollback(replica, *IDS, to, **options)


def test_it_restores_and_stores_the_point_before_it_commits_to_it(fleet, replica):
    serve(fleet, "1A", "2B")

    rollback(replica, "1:1")

    calls = sent(replica)
    assert calls[calls.index("acquire") :] == [
        *("acquire", "list", "get 1/base", "get 1/segment-1"),
        *("put 2/snapshot-0", "put 2/snapshot-0", "put 2/base", "renew", "release"),
    ]
    assert serve(fleet, "3C") == ["1A", "3C"]


@pytest.mark.spec("OPS-6")
@pytest.mark.parametrize(("to", "left"), [("0:0", []), ("1:1", ["1A"]), ("1:2", ["1A", "2B"])])
def test_it_is_undone_by_the_position_that_it_returns_and_so_is_that(fleet, replica, to, left):
    serve(fleet, "1A", "2B", SNAPSHOT)
    serve(fleet, "3C")

    first = rollback(replica, to)
    assert serve(fleet, "4D", SNAPSHOT, SNAPSHOT) == [*left, "4D"]
    second = rollback(replica, first.undo)
    assert serve(fleet) == ["1A", "2B", "3C"]
    rollback(replica, second.undo)

    assert serve(fleet) == [*left, "4D"]
    assert problems(replica) == ()


@pytest.mark.spec("OPS-6")
def test_the_undo_includes_what_the_owner_wrote_during_the_wait(fleet, replica):
    tenant = fleet.replica(address="http://10.0.0.5").open()
    write(tenant, "1A", "2B")
    with pytest.raises(LeaseHeldError, match=r"10\.0\.0\.5"):
        rollback(replica, "1:1")
    assert fleet.world.now == 0

    waiting = fleet.start(rollback, replica, "1:1", wait=30)
    write(tenant, "3C")
    tenant.release()

    assert (waiting.result().to.position, waiting.result().undo) == ((1, 1), (1, 3))


@pytest.mark.spec("OPS-L3")
def test_with_no_retain_it_offers_no_undo(fleet):
    serve(fleet, "1A", "2B")
    replica = fleet.replica(retain=0)

    assert rollback(replica, "1:1").undo is None
    assert spans(replica) == [("2:0", "2:0")]


def test_a_deposed_owners_late_prune_and_a_damaged_snapshot_together_lose_nothing(fleet, replica):
    old = fleet.replica(retain=0)
    tenant = old.open()
    write(tenant, "1A", SNAPSHOT, "2B", SNAPSHOT, "3C")
    held = old.copies.hold("delete")
    tenant.snapshot()
    fleet.world.settle()
    fleet.let_the_store_clock_pass()

    rollback(replica, "1:1")
    held.release()
    collect(tenant)
    flip(fleet, "2/snapshot-0")

    assert "1/snapshot-1" not in stored(fleet)
    assert serve(fleet) == ["1A"]


def test_a_point_that_a_late_prune_takes_meanwhile_is_refused_and_nothing_changes(fleet, replica):
    old = fleet.replica(retain=0)
    tenant = old.open()
    write(tenant, "1A", SNAPSHOT, "2B", SNAPSHOT, "3C")
    held = old.copies.hold("delete")
    tenant.snapshot()
    fleet.world.settle()
    fleet.let_the_store_clock_pass()
    replica.copies.on("get", lambda: (held.release(), collect(tenant)), naming="snapshot")

    with pytest.raises(UsageError, match="holds 1:2"):
        rollback(replica, "1:1")

    assert serve(fleet) == ["1A", "2B", "3C"]


def test_a_wrong_point_takes_no_lease(fleet, replica):
    serve(fleet, "1A")

    with pytest.raises(UsageError):
        rollback(replica, "1:2")

    assert not writes(replica)


def test_a_damaged_point_changes_nothing(fleet, replica):
    serve(fleet, "1A", "2B", SNAPSHOT)
    flip(fleet, "1/segment-1")
    before = stored(fleet)

    with pytest.raises(CopyDamagedError):
        rollback(replica, "1:1")

    assert stored(fleet) == before
    fleet.world.settle()
    assert (replica.events[-1].kind, "does not verify" in replica.events[-1].error) == (
        "released",
        True,
    )
    assert not fleet.live_ledgers()
    assert serve(fleet) == ["1A", "2B"]


def test_deposed_while_it_restores_it_reports_that_and_no_damage(fleet, replica):
    serve(fleet, "1A", "2B")

    def take_over_and_compact():
        fleet.take_over().compact()

    replica.leases.on(
        "acquire", lambda: replica.copies.on("get", take_over_and_compact, naming="segment")
    )

    with pytest.raises(LeaseLostError):
        rollback(replica, "1:1")


def test_a_failure_after_the_base_was_sent_is_an_unknown_outcome(fleet, replica):
    serve(fleet, "1A", "2B")
    replica.leases.fail("renew")

    with pytest.raises(OutcomeUnknownError, match="see `tenure history`"):
        rollback(replica, "1:1")


def test_it_hands_off_the_routers_own_handle(replica, tenant):
    write(tenant, "1A", "2B")

    rollback(replica, "1:1")

    with pytest.raises(TenantClosedError):
        tenant.run(seats)
    assert replica.open().run(seats) == ["1A"]


def test_a_tenant_that_is_forgotten_meanwhile_stays_forgotten(fleet, replica):
    serve(fleet, "1A")
    replica.leases.on("acquire", lambda: fleet.replica().forget(*IDS))

    with pytest.raises(UnknownTenantError):
        rollback(replica, "1:1")

    assert stored(fleet) == []
