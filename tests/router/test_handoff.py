"""How a handle ends: handoff, abandon, loss, drain and close."""

import os
from unittest.mock import Mock

import pytest

from models.defaults import ALICE, BOB, CAROL, TTL
from tenure import (
    BusyError,
    LeaseHeldError,
    LeaseLostError,
    StoreUnavailableError,
    TenantClosedError,
)
from tenure.lease.rules import Position
from tenure.replica.handle import HANDING_OFF, SERVING
from tests.fleet import NAME, book, seats

PUT = "put_if_absent"


@pytest.mark.spec("ROUTE-4", "ROUTE-13")
def test_after_a_handoff_the_next_owner_starts_at_once(fleet, replica):
    before = os.listdir("/dev/fd")
    tenant = replica.open()
    tenant.run(book("12A"))

    tenant.release()
    tenant.release()

    assert os.listdir("/dev/fd") == before
    assert list(fleet.workdir.glob("*/*")) == []
    assert fleet.row().watermark == Position(1, 1)
    assert fleet.heard(replica) == ["acquired", "restored", "released"]
    assert replica.methods().count("release") == 1
    assert not replica._replica._services.renewer._watched
    with pytest.raises(TenantClosedError):
        tenant.run(seats)
    assert fleet.replica().open().run(seats) == ["12A"]
    assert fleet.world.now == 0


@pytest.mark.spec("ROUTE-4")
def test_a_handoff_refuses_new_work_and_waits_for_work_in_flight(fleet, replica, tenant):
    db = tenant.connect()
    book("1A")(db)
    queued = fleet.start(tenant.run, lambda db: (replica.runtime.sleep(1), book("2A")(db)))
    handoffs = [fleet.start(tenant.release) for _ in range(2)]

    for refused in tenant.connect, tenant.snapshot, lambda: tenant.run(book("3A")):
        assert isinstance(fleet.start(refused).error, TenantClosedError)
    db.commit()
    fleet.world.settle()
    assert not any(handoff.done for handoff in handoffs)

    for task in queued, *handoffs:
        task.result()
    assert fleet.world.now == 1
    assert fleet.replica().open().run(seats) == ["1A", "2A"]


@pytest.mark.spec("ROUTE-4")
def test_a_tenant_whose_work_will_not_end_is_kept(fleet, replica, tenant):
    db = tenant.connect()
    book("12A")(db)

    with pytest.raises(BusyError, match="drain_timeout"):
        fleet.start(tenant.release).result()

    assert fleet.world.now == 30
    fleet.world.settle()
    [event] = [event for event in replica.events if event.kind == "drain_timeout"]
    assert event.error.startswith("BusyError: ")
    db.commit()
    assert replica.open() is tenant
    assert tenant.run(seats) == ["12A"]
    tenant.release()


@pytest.mark.spec("ROUTE-4")
def test_a_second_caller_of_release_waits_as_long_as_the_drain_may_take(fleet):
    tenant = fleet.replica(drain_timeout=200, idle_timeout=1000, ttl=600).open()
    db = tenant.connect()
    seats(db)
    handoffs = [fleet.start(tenant.release) for _ in range(2)]

    fleet.sleep(199)
    db.commit()

    assert [handoff.result() for handoff in handoffs] == [None, None]


@pytest.mark.spec("ROUTE-4", "COPY-7")
def test_exit_straight_after_a_commit_flushes_before_it_releases(fleet):
    with fleet.replica(rpo=60) as replica:
        replica.open().run(book("12A"))
        replica.methods()

    assert replica.methods() == [PUT, "read", "release"]
    assert fleet.replica().open().run(seats) == ["12A"]


@pytest.mark.spec("ROUTE-4")
def test_a_tenant_whose_final_flush_fails_keeps_its_lease_and_serves(fleet):
    replica = fleet.replica(rpo=60)
    tenant = replica.open()
    replica.copies.down = True
    tenant.run(book("1A"))

    with pytest.raises(StoreUnavailableError):
        tenant.release()

    fleet.sleep(2 * TTL)
    tenant.run(book("2A"))
    replica.copies.mend()
    tenant.release()
    assert fleet.replica().open().run(seats) == ["1A", "2A"]


@pytest.mark.spec("ROUTE-4", "COPY-6")
def test_a_handoff_flushes_a_commit_of_unknown_outcome(fleet, replica, tenant):
    replica.copies.fail(PUT, times=2)
    fleet.start(tenant.run, book("12A"))

    tenant.release()

    assert fleet.replica().open().run(seats) == ["12A"]


@pytest.mark.spec("ROUTE-4", "HOLD-6")
def test_the_handle_is_over_even_if_the_release_is_not_answered(fleet, replica, tenant):
    replica.leases.down = True

    with pytest.raises(StoreUnavailableError):
        tenant.release()

    assert fleet.live_ledgers() == []
    with pytest.raises(TenantClosedError):
        tenant.run(seats)


@pytest.mark.spec("ROUTE-5", "LIMIT-2")
def test_abandon_stops_at_once_as_a_crash_would(fleet):
    replica = fleet.replica(rpo=60)
    tenant = replica.open()
    tenant.run(book("12A"))
    replica.methods()

    tenant.abandon()

    with pytest.raises(TenantClosedError):
        tenant.run(seats)
    with pytest.raises(TenantClosedError):
        tenant.connect()
    with pytest.raises(TenantClosedError, match="before this commit was stored"):
        tenant.release()
    with pytest.raises(LeaseHeldError):
        fleet.replica().open()
    fleet.sleep(TTL)
    assert (replica.methods(), fleet.live_ledgers()) == ([], [])
    assert fleet.heard(replica, "flush_failed") == ["acquired", "restored"]
    assert fleet.replica().open().run(seats) == []


@pytest.mark.spec("ROUTE-5")
def test_releasing_an_ended_handle_does_nothing(fleet, replica, tenant):
    replica.copies.fail(PUT, times=2)
    fleet.start(tenant.run, book("unacknowledged"))
    db = tenant.connect()
    fleet.start(seats, db)
    tenant.abandon()
    replica.methods()

    fleet.start(tenant.release).result()

    assert (replica.methods(), fleet.world.now) == ([], 0)


@pytest.mark.spec("ROUTE-5")
def test_abandon_ends_a_handoff_that_waits(fleet, replica, tenant):
    db = tenant.connect()
    seats(db)
    handoff = fleet.start(tenant.release)

    tenant.abandon()

    handoff.result()
    assert (fleet.row().owner, fleet.world.now) == (replica.owner, 0)


@pytest.mark.spec("ROUTE-5", "HOLD-5")
def test_a_refused_renewal_ends_the_handle(fleet, replica, tenant):
    fleet.let_the_store_clock_pass()
    fleet.heard(replica)

    fleet.sleep(2)

    [event] = replica.events
    assert (event.tenant_id, event.epoch) == (ALICE, 1)
    assert (event.kind, event.error.split(":")[0]) == ("lost", "LeaseLostError")
    assert fleet.live_ledgers() == []
    with pytest.raises(LeaseLostError):
        tenant.run(seats)
    assert replica.open().epoch == 2


@pytest.mark.spec("LEDGER-2")
@pytest.mark.parametrize("copy_store_is_down", [False, True])
def test_a_tampered_ledger_is_handed_off_with_what_was_acknowledged(fleet, copy_store_is_down):
    replica = fleet.replica(rpo=60, snapshot_interval=8)
    tenant = replica.open()
    replica.copies.down = True
    tenant.run(book("1A"))
    fleet.world.settle()
    replica.copies.down = copy_store_is_down
    replica.runtime.skew = 7.5
    os.unlink(f"{fleet.live_ledgers()[0]}-wal")

    with pytest.raises(TenantClosedError):
        tenant.run(book("2A"))

    replica.runtime.skew = 8
    fleet.world.settle()
    assert (fleet.row().owner is not None) == copy_store_is_down
    replica.copies.mend()
    fleet.sleep(1)
    assert (fleet.live_ledgers(), fleet.row().owner) == ([], None)
    assert "snapshot_failed" not in fleet.heard(replica)
    assert replica.open().run(seats) == ["1A"]


@pytest.mark.spec("LEDGER-2", "ROUTE-1")
def test_an_open_right_after_tampering_gives_a_new_handle(fleet, replica, tenant):
    os.unlink(f"{fleet.live_ledgers()[0]}-wal")
    with pytest.raises(TenantClosedError):
        tenant.run(book("12A"))

    assert replica.open().epoch == 2


@pytest.mark.spec("ROUTE-6")
def test_drain_hands_off_several_at_a_time_and_takes_no_more(fleet, replica):
    for tenant_id in ALICE, BOB, CAROL:
        replica.open(tenant_id)
    replica.leases.on("release", lambda: replica.runtime.sleep(1), times=3)

    replica.drain()

    assert fleet.world.now == 1
    assert [info.record.owner for info in replica.tenants()] == [None] * 3
    with pytest.raises(TenantClosedError):
        replica.open()


@pytest.mark.spec("ROUTE-6")
def test_drain_takes_an_open_that_was_under_way(fleet, replica):
    replica.copies.on("list", lambda: replica.runtime.sleep(1))
    opening = fleet.start(replica.open)

    replica.drain()

    assert (opening.done, fleet.row().owner) == (True, None)


@pytest.mark.spec("ROUTE-6")
def test_drain_refuses_an_open_that_has_no_place_yet(fleet, replica):
    replica.leases.on("acquire", lambda: replica.runtime.sleep(1))
    opening = fleet.start(replica.open)

    replica.drain()

    assert (type(opening.error), fleet.row().owner) == (TenantClosedError, None)


@pytest.mark.spec("ROUTE-6")
def test_close_does_not_wait_for_an_open_that_was_refused(fleet, replica):
    replica.drain()
    with pytest.raises(TenantClosedError):
        replica.open()

    replica.close()

    assert fleet.world.now == 0


@pytest.mark.spec("ROUTE-6")
def test_drain_does_not_wait_for_ever_for_an_open(fleet):
    replica = fleet.replica(ttl=600)
    replica.open(BOB)
    hold = replica.copies.hold("list")
    fleet.start(replica.open)

    replica.drain()

    assert fleet.row(BOB).owner is None
    hold.release()
    fleet.world.settle()


@pytest.mark.spec("ROUTE-6")
def test_drain_keeps_the_tenants_that_fail_and_close_abandons_them(fleet):
    replica = fleet.replica(rpo=60)
    failing, _, _ = (replica.open(tenant_id) for tenant_id in (ALICE, BOB, CAROL))
    replica.copies.down = True
    failing.run(book("12A"))

    with pytest.raises(StoreUnavailableError) as raised:
        replica.drain()

    assert raised.value.__notes__ == [f"while handing off {NAME}", "1 of 3 handoffs failed"]
    assert (fleet.row(BOB).owner, fleet.row(CAROL).owner) == (None, None)
    assert replica.open().run(seats) == ["12A"]
    with pytest.raises(TenantClosedError):
        replica.open(BOB)

    with pytest.raises(StoreUnavailableError):
        replica.close()

    assert fleet.row().owner == replica.owner
    with pytest.raises(TenantClosedError):
        failing.run(seats)
    replica.close()


@pytest.mark.spec("ROUTE-6")
@pytest.mark.parametrize("copy_store_is_down", [False, True])
def test_close_flushes_what_it_can_of_a_tenant_whose_work_will_not_end(fleet, copy_store_is_down):
    replica = fleet.replica(rpo=60)
    tenant = replica.open()
    tenant.run(book("1A"))
    db = tenant.connect()
    book("2A")(db)
    replica.copies.down = copy_store_is_down

    with pytest.raises(BusyError):
        replica.close()

    with pytest.raises(TenantClosedError):
        db.commit()
    assert fleet.take_over().run(seats) == ([] if copy_store_is_down else ["1A"])


@pytest.mark.spec("ROUTE-6")
def test_every_caller_of_close_waits_for_a_long_drain(fleet):
    replica = fleet.replica(drain_timeout=200, ttl=600)
    connections = [replica.open(tenant_id).connect() for tenant_id in (ALICE, BOB)]
    for db in connections:
        book("12A")(db)
    closers = [fleet.start(replica.close) for _ in range(2)]

    connections[0].commit()
    fleet.sleep(199)
    assert not any(closer.done for closer in closers)
    connections[1].commit()

    assert [closer.result() for closer in closers] == [None, None]
    assert fleet.row(BOB).owner is None


@pytest.mark.spec("ROUTE-6")
def test_the_wait_for_another_callers_close_has_a_limit(fleet):
    replica = fleet.replica(ttl=600)
    replica.open()
    hold = replica.leases.hold("release")
    first = fleet.start(replica.close)

    with pytest.raises(BusyError, match="still closing"):
        replica.close()

    assert fleet.world.now == 150
    hold.release()
    first.result()


@pytest.mark.spec("ROUTE-6")
def test_an_interrupted_close_still_ends_every_handle(fleet, replica):
    def interrupt():
        raise KeyboardInterrupt

    tenants = [replica.open(f"t-{number:032}") for number in range(12)]
    replica.leases.on("release", interrupt)

    with pytest.raises(KeyboardInterrupt):
        replica.close()

    with pytest.raises(TenantClosedError):
        tenants[-1].run(seats)


@pytest.mark.spec("ROUTE-6")
def test_a_close_that_is_interrupted_before_any_handoff_ends_every_handle(
    replica, tenant, monkeypatch
):
    monkeypatch.setattr(
        replica._replica._services.handoffs, "submit", Mock(side_effect=KeyboardInterrupt)
    )

    with pytest.raises(KeyboardInterrupt):
        replica.close()

    for call in tenant.connect, replica.tenants:
        with pytest.raises(TenantClosedError):
            call()


@pytest.mark.spec("ROUTE-6", "ROUTE-13")
def test_close_leaves_no_task_file_or_descriptor(fleet):
    before = os.listdir("/dev/fd")
    with fleet.replica(rpo=1) as replica:
        for tenant_id in ALICE, BOB:
            for seat in "AB":
                replica.open(tenant_id).run(book(seat), strict=True)
            replica.open(tenant_id).release()
            replica.open(tenant_id)

    fleet.world.settle()
    assert (fleet.world.tasks, replica.runtime.exit_tasks) == (set(), [])
    assert (list(fleet.workdir.iterdir()), os.listdir("/dev/fd")) == ([], before)
    assert replica.events[-1].kind == "released"


@pytest.mark.spec("ROUTE-6")
def test_a_router_that_was_never_closed_hands_off_at_exit(fleet):
    replica = fleet.replica(rpo=60)
    replica.open().run(book("12A"))

    [at_exit] = replica.runtime.exit_tasks
    at_exit()

    assert fleet.replica().open().run(seats) == ["12A"]


def many(replica, count):
    return [replica.open(f"t-{number:032}") for number in range(count)]


def with_work_in_flight(tenants):
    connections = [tenant.connect() for tenant in tenants]
    for db in connections:
        seats(db)
    return connections


def states(replica):
    return {handle.state for handle in replica._replica.handles()}


def refuse_thread(task):
    raise RuntimeError("can't start new thread")


@pytest.mark.spec("STALL-2")
@pytest.mark.parametrize("has_threads", [True, False])
@pytest.mark.parametrize("verb", ["drain", "close"])
def test_a_drain_waits_once_for_all_and_the_idle_go_at_once(fleet, verb, has_threads):
    replica = fleet.replica(drain_timeout=0.5, on_event=None)
    _connections = with_work_in_flight(many(replica, 10))
    replica.open()
    if not has_threads:
        replica.runtime.spawn = refuse_thread

    ending = fleet.start(getattr(replica, verb))

    assert (fleet.row().owner, fleet.world.now) == (None, 0)
    fleet.sleep(0.25)
    assert states(replica) == {HANDING_OFF}
    fleet.sleep(0.25)
    assert states(replica) == ({SERVING} if verb == "drain" else set())
    with pytest.raises(BusyError) as raised:
        ending.result()
    assert raised.value.__notes__[1] == "10 of 11 handoffs failed"


@pytest.mark.spec("STALL-2")
def test_a_handoff_that_starts_again_during_a_drain_keeps_its_deadline(fleet):
    replica = fleet.replica(drain_timeout=3, on_event=None)
    tenants = many(replica, 2)
    _connections = with_work_in_flight(tenants)
    replica.runtime.spawn = refuse_thread
    fleet.start(tenants[1].release)
    fleet.sleep(1)

    draining = fleet.start(replica.drain)

    with pytest.raises(BusyError):
        draining.result()
    assert fleet.world.now == 4


@pytest.mark.spec("STALL-2")
def test_idle_tenants_refuse_work_at_once_and_share_a_few_threads(fleet, replica):
    tenants = many(replica, 12)
    hold = replica.leases.hold("release", times=12)
    replica.methods()

    draining = fleet.start(replica.drain)

    assert replica.methods() == ["release"] * 9  # eight workers, and the caller
    with pytest.raises(TenantClosedError):
        tenants[-1].run(seats)
    hold.release()
    draining.result()


@pytest.mark.spec("STALL-2")
def test_one_drain_timeout_also_covers_opens_which_then_give_their_leases_back(fleet):
    replica = fleet.replica(drain_timeout=2)
    _connections = with_work_in_flight([replica.open(CAROL)])
    hold = replica.copies.hold("list", times=2)
    opens = [fleet.start(replica.open, tenant_id) for tenant_id in (ALICE, BOB)]

    with pytest.raises(BusyError):
        fleet.start(replica.drain).result()

    assert fleet.world.now == 2
    hold.release()
    fleet.world.settle()
    assert [type(each.error) for each in opens] == [TenantClosedError] * 2
    assert (fleet.row(ALICE).owner, fleet.row(BOB).owner) == (None, None)
    assert len(fleet.live_ledgers()) == len(replica._replica._services.renewer._watched) == 1


@pytest.mark.spec("ROUTE-3", "ROUTE-6")
def test_a_drain_inside_a_transaction_hands_off_the_others_and_keeps_that_tenant(
    fleet, replica, tenant
):
    replica.open(BOB)

    with tenant.transaction(), pytest.raises(BusyError, match="own open transaction"):
        replica.drain()

    assert (fleet.row(BOB).owner, fleet.world.now) == (None, 0)
    assert tenant.run(seats) == []


@pytest.mark.spec("STALL-1")
@pytest.mark.parametrize("stuck_in", ["flush", "snapshot"])
def test_handoffs_that_wait_for_the_copy_store_hold_up_no_idle_one(fleet, stuck_in):
    interval = 4 if stuck_in == "snapshot" else 3600
    replica = fleet.replica(rpo=60, idle_timeout=4, snapshot_interval=interval)
    tenants = many(replica, 10)
    naming = "snapshot" if stuck_in == "snapshot" else ""
    hold = replica.copies.hold(PUT, naming=naming, times=100)
    for tenant in tenants:
        tenant.run(book("12A"))
    fleet.sleep(2)
    replica.copies.mend()
    replica.open()
    replica.copies.on(PUT, hold, times=100)

    fleet.sleep(4)

    assert [each.record.owner for each in replica.tenants()].count(None) == 1
    assert fleet.row().owner is None
    hold.release()


@pytest.mark.spec("STALL-1")
def test_a_lost_handle_ends_while_other_tenants_handoffs_are_stuck(fleet):
    replica = fleet.replica(idle_timeout=4)
    many(replica, 9)
    _db = replica.open().connect()
    hold = replica.leases.hold("release", times=9)
    fleet.sleep(4)
    fleet.let_the_store_clock_pass()

    fleet.sleep(TTL / 4)

    assert (ALICE, "lost") in [(event.tenant_id, event.kind) for event in replica.events]
    hold.release()


@pytest.mark.spec("STALL-1")
def test_a_handoff_that_waits_for_a_thread_is_queued_once(fleet):
    replica = fleet.replica(idle_timeout=1)
    many(replica, 9)
    hold = replica.leases.hold("release", times=9)

    fleet.sleep(3)

    assert replica._replica._services.handoffs.backlog("releases") == 1
    hold.release()


def tamper(fleet, tenant):
    os.unlink(f"{fleet.live_ledgers()[0]}-wal")
    with pytest.raises(TenantClosedError):
        tenant.run(book("never"))
    fleet.world.settle()


@pytest.mark.spec("LEDGER-2", "COPY-7")
def test_an_open_hears_why_a_tampered_ledgers_commits_are_not_stored_yet(fleet):
    replica = fleet.replica(rpo=60)
    tenant = replica.open()
    replica.copies.down = True
    tenant.run(book("1A"))
    tamper(fleet, tenant)

    with pytest.raises(StoreUnavailableError):
        replica.open()

    replica.copies.mend()
    assert replica.open().run(seats) == ["1A"]
    assert fleet.world.now == 0


@pytest.mark.spec("LEDGER-2")
@pytest.mark.parametrize("rpo", [0, 60])
def test_a_stopped_ledger_whose_handoff_fails_ends_if_nothing_acknowledged_is_lost(fleet, rpo):
    replica = fleet.replica(rpo=rpo, drain_timeout=0.5)
    tenant = replica.open()
    replica.copies.down = not rpo
    fleet.start(tenant.run, book("1A"))
    work = fleet.start(tenant.read, lambda db: replica.runtime.sleep(0.75))

    tenant._handle.ledger.stop_as_untrusted()

    fleet.sleep(0.5)
    assert (fleet.live_ledgers(), work.done) == ([], False)
    fleet.sleep(0.25)


@pytest.mark.spec("LEDGER-2")
def test_a_ledger_that_stops_as_its_handoff_fails_does_not_serve_again(fleet):
    replica = fleet.replica(drain_timeout=0)
    tenant = replica.open()
    handle, is_stopped = tenant._handle, tenant._handle.ledger.is_stopped
    _connections = with_work_in_flight([tenant])

    def stop_just_after_being_asked():
        handle.ledger.is_stopped = is_stopped
        fleet.world.spawn(handle.ledger.stop_as_untrusted)
        fleet.world.preempt(0)
        return False

    handle.ledger.is_stopped = stop_just_after_being_asked
    assert isinstance(fleet.start(tenant.release).error, BusyError)

    assert fleet.live_ledgers() == []


@pytest.mark.spec("ROUTE-5", "ROUTE-7")
def test_a_handle_that_ends_just_before_it_is_added_leaves_nothing_behind(replica):
    renewer = replica._replica._services.renewer
    watch = renewer.watch

    def end_first(lease, listener):
        if handle := getattr(listener, "__self__", None):
            handle.abandon()
        watch(lease, listener)

    renewer.watch = end_first
    replica.open()

    assert (renewer._watched, replica._replica.handles()) == ({}, [])
