"""Steps whose order shows only beside an interrupt, a failure or another thread."""

import pytest

from models.defaults import ACME, ALICE, BOB, TTL
from tenure import (
    BusyError,
    MigrationError,
    OutcomeUnknownError,
    TenantClosedError,
    TimeLimitError,
    UsageError,
)
from tenure.replica.commit import Commit
from tenure.replica.handle import ENDED, Handle
from tests.fleet import book, seats
from tests.router.test_interrupted_lifecycle import entry_of, is_interrupted


@pytest.mark.spec("STALL-3")
def test_a_block_has_ended_before_it_is_no_longer_watched(fleet, tenant):
    def block():
        with tenant.transaction() as db:
            book("1A")(db)

    assert is_interrupted(block, entry_of("DropWatch.unwatch"))

    assert not tenant._handle._in_flight
    assert fleet.take_over().run(seats) == ["1A"]


@pytest.mark.spec("STALL-3", "STALL-5")
def test_an_interrupt_does_not_lose_a_dropped_connection(tenant):
    book("dropped")(tenant.connect())

    assert is_interrupted(lambda: tenant.run(seats), entry_of("ConnectionSession.discard"))

    assert tenant.run(seats) == []


@pytest.mark.spec("STALL-3")
def test_a_release_of_the_lease_that_was_interrupted_is_made_again(fleet, replica, tenant):
    tenant.release()

    assert is_interrupted(lambda: replica.forget(ACME, ALICE), entry_of("TenantLease.release"))

    assert fleet.row().owner is None


@pytest.mark.spec("STALL-3")
def test_a_handoff_that_an_interrupt_kept_from_the_queue_is_queued_later(fleet, tenant):
    assert is_interrupted(tenant._handle.ledger.stop_as_untrusted, entry_of("Pool.submit"))

    fleet.sleep(1)

    assert fleet.row().owner is None


@pytest.mark.spec("ROUTE-1")
def test_work_on_a_tenant_is_undone_then_gives_the_tenant_up_and_then_wakes_others(replica, tenant):
    registry, key, seen = replica._replica._registry, tenant._handle.key, []

    def work():
        registry.defer(key, lambda: seen.append(("undo", key in registry._exclusive)))
        ended = registry._exclusive[key].ended
        ended.set = lambda: seen.append(("wake", key in registry._exclusive))

    registry.run_alone(key, lambda handle: None, work)

    assert seen == [("undo", True), ("wake", False)]


@pytest.mark.spec("ROUTE-5")
def test_a_handle_has_ended_by_the_time_its_lease_is_no_longer_watched(tenant, monkeypatch):
    """An open that watches the lease just then must find that the handle has ended."""
    handle, states = tenant._handle, []
    with monkeypatch.context() as patch:
        patch.setattr(handle.services.renewer, "unwatch", lambda _: states.append(handle.state))
        tenant.abandon()

    assert states == [ENDED]


@pytest.mark.spec("TIME-2")
def test_late_work_is_refused_before_it_is_rolled_back(fleet, tenant, monkeypatch):
    expiries = tenant._handle.services.expiries
    submit = expiries.submit

    def submit_and_stall(task, key):
        submit(task, key)
        fleet.store_runtime.sleep(1)

    def work(db):
        with monkeypatch.context() as patch:
            patch.setattr(expiries, "submit", submit_and_stall)
            fleet.sleep(1.5)
        seats(db)

    with pytest.raises(TimeLimitError):
        tenant.run(work, timeout=1)


@pytest.mark.spec("READ-5")
def test_a_checkpoint_waits_for_an_open_transaction(fleet, tenant):
    with tenant.transaction() as db:
        book("1A")(db)
        checkpoint = fleet.start(Commit(tenant._handle, strict=False).checkpoint)
        assert not checkpoint.done

    assert (checkpoint.result(), tenant.run(seats)) == (None, ["1A"])


@pytest.mark.spec("STALL-5")
def test_a_forked_child_does_not_end_its_parents_dropped_connections(tenant, monkeypatch):
    def in_a_child():
        raise UsageError("forked")

    tenant.connect()
    with monkeypatch.context() as patch, pytest.raises(UsageError, match="forked"):  # noqa: PT012
        patch.setattr(tenant._handle.services.fork_guard, "check", in_a_child)
        tenant.release()

    assert tenant._handle.dropped.queued


@pytest.mark.spec("LEDGER-2")
def test_a_ledger_that_stops_past_the_fence_is_handed_off_at_once(fleet, replica, tenant):
    replica.runtime.skew += TTL

    tenant._handle.ledger.stop_as_untrusted()
    fleet.world.settle()

    assert fleet.row().owner is None


@pytest.mark.spec("COPY-24")
def test_a_transaction_that_cannot_begin_does_not_clear_a_failed_commit(fleet):
    replica = fleet.replica(busy_timeout=0)
    tenant = replica.open()
    db = tenant.connect()
    book("1A")(db)
    replica.copies.down = True
    with pytest.raises(OutcomeUnknownError):
        db.commit()
    replica.copies.mend()

    with tenant.transaction(), pytest.raises(BusyError):
        seats(db)

    with pytest.raises(OutcomeUnknownError):
        db.commit()


@pytest.mark.spec("ROUTE-4")
def test_a_snapshot_during_a_handoff_is_refused_before_it_stores_anything(fleet, tenant):
    tenant.run(book("1A"))
    fleet.start(tenant.run, lambda db: fleet.store_runtime.sleep(1))
    release, before = fleet.start(tenant.release), fleet.objects()

    with pytest.raises(TenantClosedError):
        tenant.snapshot()

    assert fleet.objects() == before
    release.result()


@pytest.mark.spec("ROUTE-6")
def test_a_drain_that_fails_still_waits_for_an_open_under_way(fleet, replica, tenant):
    replica.copies.on("list", lambda: replica.runtime.sleep(1))
    fleet.start(replica.open, BOB)

    with tenant.transaction(), pytest.raises(BusyError):
        replica.drain()

    assert fleet.row(BOB).owner is None


@pytest.mark.spec("STALL-2")
def test_a_drain_with_no_threads_hands_off_before_it_waits_for_an_open(fleet):
    def refuse_thread(task):
        raise RuntimeError("can't start new thread")

    replica = fleet.replica(on_event=None)
    replica.open()
    hold = replica.copies.hold("list")
    fleet.start(replica.open, BOB)
    replica.runtime.spawn = refuse_thread

    drain = fleet.start(replica.drain)

    assert (fleet.row().owner, drain.done) == (None, False)
    hold.release()
    drain.result()


@pytest.mark.spec("ROUTE-2", "STALL-3")
def test_a_handle_whose_lease_cannot_be_watched_ends_and_never_serves(replica):
    renewer, handles = replica._replica._services.renewer, []
    watch = renewer.watch

    def fail_for_a_handle(lease, listener):
        if isinstance(handle := getattr(listener, "__self__", None), Handle):
            handles.append(handle)
            raise KeyboardInterrupt
        watch(lease, listener)

    renewer.watch = fail_for_a_handle
    with pytest.raises(KeyboardInterrupt):
        replica.open()

    assert [handle.state for handle in handles] == [ENDED]


@pytest.mark.spec("ROUTE-2")
def test_the_release_after_a_failed_migration_names_its_cause(fleet):
    replica = fleet.replica(migrations=["no sql"])
    with pytest.raises(MigrationError):
        replica.open()
    fleet.world.settle()

    assert replica.events[-1].kind == "released"
    assert "migration 1 failed" in str(replica.events[-1].error)


@pytest.mark.spec("ROUTE-9")
def test_a_handoff_that_fails_counts_as_a_use(fleet):
    tenant = fleet.replica(drain_timeout=1).open()
    fleet.start(tenant.run, lambda db: fleet.store_runtime.sleep(2))

    with pytest.raises(BusyError):
        tenant.release()

    assert tenant._handle.last_used == fleet.world.now == 1
    fleet.sleep(1)


@pytest.mark.spec("ROUTE-6")
def test_an_open_that_a_drain_has_overtaken_restores_nothing(fleet, replica):
    replica.leases.on("acquire", lambda: replica.runtime.sleep(1))
    fleet.start(replica.open)

    replica.drain()

    assert fleet.objects() == []


@pytest.mark.spec("ROUTE-6")
def test_a_router_refuses_calls_from_the_start_of_its_close(fleet, replica, tenant):
    hold = replica.leases.hold("release")
    closing = fleet.start(replica.close)

    with pytest.raises(TenantClosedError):
        replica.tenants()

    hold.release()
    closing.result()
