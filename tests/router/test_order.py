"""Steps whose place shows only if a pool is stalled, a call fails, or a thread comes between."""

import pytest

from models.defaults import ACME, ALICE, TTL
from tenure import BusyError, OutcomeUnknownError
from tests.fleet import book, seats


@pytest.fixture
def handle(tenant, monkeypatch):
    """One whose background handoffs stay queued."""
    monkeypatch.setattr(tenant._handle.services.handoffs, "submit", lambda task, key: None)
    return tenant._handle


@pytest.mark.spec("ROUTE-1")
def test_an_open_runs_a_queued_handoff_itself(fleet, replica, handle):
    handle.start_eviction()
    replica.methods()

    assert replica.open().epoch == 2
    assert (replica.methods()[0], fleet.world.now) == ("release", 0)


@pytest.mark.spec("ROUTE-3")
def test_an_open_inside_a_transaction_does_not_run_a_handoff_that_waits_for_it(
    fleet, replica, tenant, handle
):
    with tenant.transaction():
        handle.ledger.on_untrusted()
        with pytest.raises(BusyError, match="its own open transaction"):
            replica.open()

    assert fleet.world.now == 0


@pytest.mark.spec("ROUTE-1", "ROUTE-5")
def test_an_open_ends_a_handle_that_another_thread_has_begun_to_abandon(replica, handle):
    handle.lease.abandon()

    assert replica.open().epoch == 2


@pytest.mark.spec("ROUTE-5")
def test_a_refused_renewal_stops_the_ledger_before_a_thread_is_free_to_end_it(fleet, handle):
    fleet.take_over()
    fleet.sleep(TTL / 4)

    assert handle.ledger.is_stopped()


@pytest.mark.spec("ROUTE-7")
def test_no_renewal_is_sent_for_a_lease_that_is_not_granted_yet(fleet, replica):
    held = replica.leases.hold("acquire")
    opening = fleet.start(replica.open)
    fleet.sleep(TTL / 2)
    held.release()

    assert opening.result().run(seats) == []


@pytest.mark.spec("COPY-10")
def test_a_flush_is_reported_before_a_handoff_can_see_it_and_release(tenant, handle, monkeypatch):
    seen = []
    monkeypatch.setattr(
        handle.lease, "report_stored", lambda n: seen.append(n - handle.log.flushed)
    )
    tenant.run(book("12A"))

    assert seen == [1]


@pytest.mark.spec("COPY-15")
def test_a_forget_that_fails_is_not_reported_as_done(fleet, replica, tenant):
    replica.leases.fail("mark_forgotten", times=2)
    with pytest.raises(OutcomeUnknownError):
        replica.forget(ACME, ALICE)

    assert "forgotten" not in fleet.heard(replica)
