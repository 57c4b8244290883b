"""How a transaction, a wait and a handle end, in the cases that the other tests pass by."""

from functools import partial

import pytest

from models.defaults import ACME, ALICE, BOB
from tenure import (
    BusyError,
    FencedError,
    LeaseLostError,
    OutcomeUnknownError,
    TenantClosedError,
    TimeLimitError,
    UsageError,
)
from tenure.ledger.transaction import WriteTransaction
from tenure.replica import replica as replica_module
from tenure.replica import settings
from tenure.replica.commit import Commit
from tenure.replica.handle import HANDING_OFF
from tenure.replica.read import Read
from tenure.tenant import handle_of
from tests.fleet import book, seats


@pytest.fixture
def handle(tenant):
    return handle_of(tenant)


@pytest.fixture
def handoff_keys(handle, monkeypatch):
    """The pool's key of each handoff or ending that is sent to the background."""
    keys, submit = [], handle.services.handoffs.submit
    monkeypatch.setattr(
        handle.services.handoffs, "submit", lambda task, key: (keys.append(key), submit(task, key))
    )
    return keys


def pass_the_fence(replica):
    replica.runtime.skew += 100


@pytest.mark.spec("COPY-3")
def test_a_block_is_fenced_as_it_is_acknowledged_and_not_as_it_raises(replica, tenant):
    replica.leases.on("read", partial(pass_the_fence, replica), after=True)
    with pytest.raises(OutcomeUnknownError), tenant.transaction() as db:
        book("1A")(db)
    replica.runtime.skew = 0

    with pytest.raises(KeyError), tenant.transaction():
        {}[pass_the_fence(replica)]


@pytest.mark.spec("COPY-24")
@pytest.mark.parametrize("wrote", [False, True])
def test_a_blocks_commit_that_raises_is_unknown_only_if_it_wrote(
    replica, tenant, monkeypatch, wrote
):
    def commit(transaction):
        real(transaction)
        if not wrote:
            pass_the_fence(replica)
        raise KeyError

    real = WriteTransaction.commit
    monkeypatch.setattr(WriteTransaction, "commit", commit)
    with pytest.raises(OutcomeUnknownError if wrote else KeyError), tenant.transaction() as db:
        (book("1A") if wrote else seats)(db)


@pytest.mark.spec("STALL-5")
def test_a_closed_connection_leaves_nothing_to_its_finalizer(tenant, handle):
    db = tenant.connect()
    db.create_function("one", 0, lambda: 1)
    db.close()
    assert not handle.dropped.watched


@pytest.mark.spec("TIME-2")
def test_a_refusal_that_comes_before_the_lock_stops_the_work_from_starting(handle):
    commit = Commit(handle, False)
    commit.refuse(FencedError("first"))
    commit.refuse(FencedError("second"))
    with pytest.raises(FencedError, match="first"):
        commit.run(pytest.fail)


@pytest.mark.spec("TIME-3")
@pytest.mark.parametrize(
    ("timeout", "waited", "kind"),
    [(30, 29.5, TimeLimitError), (40, 39.5, BusyError), (40, 40, TimeLimitError)],
)
def test_a_failed_wait_is_blamed_on_the_limit_that_ended_it(replica, handle, timeout, waited, kind):
    commit = Commit(handle, False, timeout)
    replica.runtime.skew += waited
    assert type(commit.lock_wait_error()) is kind
    replica.runtime.skew = 0


@pytest.mark.spec("READ-1")
def test_a_transaction_that_waited_for_the_lock_leaves_reads_alone(fleet, tenant):
    reader = tenant.connect(read_only=True)
    seats(reader)
    with tenant.transaction():
        waiting = fleet.start(tenant.run, seats)

    assert (waiting.result(), seats(reader), fleet.world.now) == ([], [], 0)
    reader.close()


@pytest.mark.spec("READ-4")
def test_a_read_takes_a_free_reader_at_once_and_its_wait_can_be_cut_short(fleet, replica, handle):
    first, second = Read(handle, False), Read(handle, False)
    assert first.try_lock()
    handle.ledger.readers.permits.drain(0)
    (wake := replica.runtime.signal()).set()

    with pytest.raises(BusyError):
        second.begin_block(9, wake)
    assert fleet.world.now == 0


@pytest.mark.spec("LEDGER-2")
def test_a_read_on_a_stopped_ledger_is_refused(tenant, handle):
    with pytest.raises(TenantClosedError):
        tenant.read(lambda db: handle.ledger.stop())


@pytest.mark.spec("ROUTE-3")
def test_an_owner_that_is_replaced_or_whose_tenant_ends_is_forgotten(tenant, handle):
    lock, commit = handle.transaction_lock, Commit(handle, False)
    commit.begin_block()
    first = lock._owner()
    commit.take_ownership()
    second = lock._owner()
    assert (bool(first.holds_lock), second.holds_lock) == (False, True)

    tenant.abandon()
    assert not second.holds_lock


@pytest.mark.spec("ROUTE-4")
def test_each_call_in_flight_counts_by_itself(handle):
    def outer():
        handle.run_in_flight(list)
        assert not handle.is_free_to_go()

    handle.run_in_flight(outer)
    assert handle.is_free_to_go()


@pytest.mark.spec("STALL-2")
def test_a_snapshot_under_way_or_damage_keeps_a_tenant_from_going_at_once(handle):
    free = []
    handle.snapshots.run_between(lambda: free.append(handle.is_free_to_go()))
    handle.snapshots.note_damage()
    handle.snapshots._retry_at = 9
    assert [*free, handle.is_free_to_go()] == [False, False]
    handle.abandon()


@pytest.mark.spec("STALL-2")
def test_a_close_waits_for_work_only_until_its_deadline(fleet, handle):
    handle.admit("work")
    with pytest.raises(BusyError):
        handle.release_or_abandon(deadline=2)
    assert fleet.world.now == 2


@pytest.mark.spec("ROUTE-4")
def test_a_caller_that_tires_of_anothers_handoff_does_not_cancel_it(fleet):
    replica = fleet.replica()
    tenant, hold_release = replica.open(), replica.leases.hold("release")
    first = fleet.start(tenant.release)

    with pytest.raises(BusyError):
        tenant.release()

    assert (fleet.world.now, handle_of(tenant).state) == (150, HANDING_OFF)
    hold_release.release()
    first.result()


@pytest.mark.spec("ROUTE-12")
def test_a_handle_reports_its_end_once(fleet, replica, handle):
    for _ in range(2):
        handle._end("lost", LeaseLostError())
    assert fleet.heard(replica).count("lost") == 1


@pytest.mark.spec("STALL-1")
@pytest.mark.parametrize("is_busy", [False, True])
def test_only_a_busy_tenant_that_is_lost_ends_on_a_thread_of_its_own(
    fleet, handle, handoff_keys, is_busy
):
    if is_busy:
        handle.admit("work")
    fleet.take_over()
    fleet.sleep(3)

    assert handoff_keys == [handle if is_busy else "endings"]


@pytest.mark.spec("ROUTE-9")
def test_an_open_goes_on_if_its_evictions_release_gets_no_answer(fleet):
    replica = fleet.replica(max_open=1)
    replica.open()
    replica.leases.fail("release", times=2)

    assert replica.open(BOB).run(seats) == []


@pytest.mark.spec("STALL-1")
@pytest.mark.parametrize("replica", ["one place"], indirect=True)
def test_an_eviction_that_needs_the_copy_store_has_a_thread_of_its_own(
    replica, handle, handoff_keys
):
    handle.snapshots.note_damage()
    replica.open(BOB)
    assert handoff_keys[0] is handle


@pytest.fixture
def replica(fleet, request):
    return fleet.replica(max_open=1) if hasattr(request, "param") else fleet.replica()


@pytest.mark.spec("SETUP-1")
def test_an_import_is_built_with_the_routers_extensions(replica, monkeypatch, tmp_path):
    def build_ledger(*_, extensions, **__):
        raise KeyError(extensions)

    monkeypatch.setattr(replica._replica.connection_setup, "extensions", ("vec0",))
    monkeypatch.setattr(replica_module, "build_ledger", build_ledger)
    with pytest.raises(KeyError, match="vec0"):
        replica.import_ledger(ACME, ALICE, tmp_path / "in.sql")


@pytest.mark.spec("STALL-2")
def test_a_drain_gives_a_busy_tenant_a_thread_of_its_own(fleet, replica, handle, handoff_keys):
    handle.admit("work")
    draining = fleet.start(replica.drain)
    handle.leave("work")

    assert (draining.result(), handoff_keys) == (None, [handle])


@pytest.mark.spec("SETUP-2")
def test_a_router_tries_its_setup_and_its_extensions(fleet):
    with pytest.raises(UsageError, match="setup failed"):
        fleet.replica(setup=lambda db: 1 / 0)
    with pytest.raises(UsageError, match="extension"):
        fleet.replica(extensions=["missing"])


@pytest.mark.spec("READ-4")
def test_spare_readers_take_at_most_an_eighth_of_the_descriptors(monkeypatch):
    monkeypatch.setattr(settings.resource, "getrlimit", lambda _: (1048, 1 << 20))
    assert repr(settings.spare_readers()) == "65"
