"""One transaction at a time per tenant."""

import gc

import pytest

from models.defaults import BOB
from tenure import BusyError, TenantClosedError
from tenure.replica import handle, transaction_lock
from tenure.replica.commit import Commit
from tenure.tenant import handle_of
from tests.fleet import book, seats

pytestmark = pytest.mark.spec("ROUTE-3")


def test_the_lock_is_granted_in_order_of_arrival(fleet, tenant):
    db = tenant.connect()
    seats(db)
    waiting = [fleet.start(tenant.run, book(seat)) for seat in "CAB"]
    assert not any(task.done for task in waiting)

    db.commit()

    assert tenant.run(seats) == list("CAB")


@pytest.mark.parametrize("wait", [lambda t: t.run(seats), lambda t: seats(t.connect())])
def test_the_wait_ends_at_busy_timeout(fleet, tenant, wait):
    db = tenant.connect()
    seats(db)

    with pytest.raises(BusyError, match="busy_timeout"):
        fleet.start(wait, tenant).result()

    assert fleet.world.now == 30
    db.commit()
    assert tenant.run(seats) == []
    tenant.release()


def test_a_transaction_is_tied_to_no_thread(fleet, tenant):
    db = tenant.connect()
    fleet.start(book("12A"), db).result()

    fleet.start(db.commit).result()

    assert tenant.run(seats) == ["12A"]


@pytest.mark.parametrize(
    "again",
    [
        lambda tenant: tenant.run(seats),
        lambda tenant: seats(tenant.connect()),
        lambda tenant: tenant.compact(),
        lambda tenant: tenant.release(),
    ],
)
def test_waiting_on_oneself_is_an_immediate_error(fleet, replica, tenant, again):
    with tenant.transaction() as db:
        replica.open(BOB).run(seats)
        with pytest.raises(BusyError, match="own open transaction"):
            again(tenant)
        book("12A")(db)

    assert fleet.world.now == 0
    assert tenant.run(seats) == ["12A"]


def test_an_ended_transaction_is_not_mistaken_for_ones_own(fleet, tenant):
    transaction_lock._owners.set([])  # other tests leave transactions open for good
    tenant.run(seats)
    tenant.run(seats)
    other = fleet.start(tenant.run, lambda db: fleet.store_runtime.sleep(1))

    tenant.run(seats)

    assert other.done
    assert len(transaction_lock._owners.get()) == 1, (
        "owners must not pile up in a long-lived thread"
    )


def test_the_queue_has_a_limit(fleet, tenant, monkeypatch):
    monkeypatch.setattr(handle, "MAX_IN_FLIGHT", 2)
    db = tenant.connect()
    seats(db)
    second, third = (fleet.start(tenant.run, seats) for _ in range(2))

    assert isinstance(third.error, BusyError)
    db.commit()
    assert second.result() == []


def test_a_dropped_connection_releases_the_lock(tenant):
    book("12A")(tenant.connect())
    gc.collect()

    assert tenant.run(seats) == []
    tenant.release()


@pytest.mark.spec("ROUTE-5")
def test_waiters_learn_at_once_that_the_handle_has_ended(fleet, tenant):
    db = tenant.connect()
    seats(db)
    waiting = [fleet.start(tenant.run, seats) for _ in range(3)]

    tenant.abandon()
    fleet.world.settle()

    assert [type(task.error) for task in waiting] == [TenantClosedError] * 3
    db.close()


def test_a_second_unlock_leaves_the_lock_with_its_next_owner(tenant):
    first, third = Commit(handle_of(tenant), False), Commit(handle_of(tenant), False)
    first.begin_block()
    first.unlock()
    with tenant.transaction():
        first.discard()

        assert not third.try_lock()
    third.discard()
