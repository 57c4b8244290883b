"""The ways in which a holder ends, and the calls that race with them."""

import pytest

from tenure.errors import LeaseLostError, StoreUnavailableError, TenantClosedError
from tenure.lease.holder import renew_together
from tenure.lease.rules import LeaseRecord, Position
from tenure.waiting import STORE_WAIT_S
from tests.lease.fakes import BOB, NAME, START_MS, lose_reply, lose_request, then

LAST_CALLS = ["release", "mark_forgotten"]


def assert_closed(lease):
    with pytest.raises(TenantClosedError, match="handed off or abandoned"):
        lease.check()


@pytest.mark.spec("LEASE-5")
def test_a_release_frees_the_lease_at_once_and_reports_what_was_stored(held, holder, store):
    held.report_stored(7)
    held.release()
    assert store.read(NAME) == LeaseRecord(1, watermark=Position(1, 7))
    assert holder("you").acquire().epoch == 2


@pytest.mark.spec("ROUTE-5")
def test_abandoning_tells_the_store_nothing(held, wire):
    held.abandon()
    assert_closed(held)
    assert wire.sent == []


@pytest.mark.spec("LEASE-6")
def test_a_holder_that_forgot_is_over_but_can_release(held, store):
    held.mark_forgotten()
    assert store.read(NAME) == LeaseRecord(1, "me", None, START_MS + 10_000, floor=1)
    assert_closed(held)
    held.release()
    assert store.read(NAME) == LeaseRecord(1, floor=1)


@pytest.mark.spec("LEASE-6")
def test_forgetting_too_late_is_a_loss(held, store, store_clock):
    store_clock.advance(10)
    with pytest.raises(LeaseLostError, match="run out"):
        held.mark_forgotten()
    assert store.read(NAME).floor == 0


@pytest.mark.spec("HOLD-6")
@pytest.mark.parametrize("call", LAST_CALLS)
def test_a_holder_is_over_before_its_last_call_leaves(held, wire, call):
    fences = []

    def look(send):
        try:
            held.check()
        except TenantClosedError:
            fences.append("closed")
        return send()

    wire.on_next(call, look)
    getattr(held, call)()
    assert fences == ["closed"]


@pytest.mark.spec("HOLD-6")
@pytest.mark.parametrize("call", LAST_CALLS)
def test_a_holder_is_over_whatever_the_reply(held, wire, store, call):
    wire.on_next(call, lose_request, lose_request)
    with pytest.raises(StoreUnavailableError):
        getattr(held, call)()
    assert wire.sent == [call, call]
    assert_closed(held)
    held.release()
    assert store.read(NAME) == LeaseRecord(1)


@pytest.mark.spec("LEASE-5", "LEASE-6")
@pytest.mark.parametrize(
    ("call", "row"),
    [
        ("release", LeaseRecord(1)),
        ("mark_forgotten", LeaseRecord(1, "me", None, START_MS + 10_000, floor=1)),
    ],
)
def test_a_retry_that_meets_its_own_first_try_goes_on(held, wire, store, call, row):
    wire.on_next(call, lose_reply)
    getattr(held, call)()
    assert (store.read(NAME), wire.sent) == (row, [call, call])


@pytest.mark.spec("LEASE-4", "LEASE-5")
@pytest.mark.parametrize("renewal_is_first", [True, False])
def test_a_delayed_renewal_never_revives_a_released_lease(held, wire, store, renewal_is_first):
    wire.on_next("renew", wire.delay)
    with pytest.raises(StoreUnavailableError):
        held.renew()
    [renewal] = wire.delayed

    for arrive in (renewal, held.release) if renewal_is_first else (held.release, renewal):
        arrive()

    assert store.read(NAME) == LeaseRecord(1)


@pytest.mark.spec("LEASE-4", "LEASE-5", "LEASE-6")
@pytest.mark.parametrize("call", ["renew", *LAST_CALLS])
@pytest.mark.parametrize("successor", ["you", "me"])
def test_a_delayed_call_leaves_the_next_owner_untouched(
    held, holder, wire, store, pass_time, call, successor
):
    held.report_stored(3)
    wire.on_next(call, wire.delay, wire.delay)
    with pytest.raises(StoreUnavailableError):
        getattr(held, call)()
    pass_time(10)
    granted = holder(successor).acquire()
    pass_time(1)

    wire.delayed[0]()

    assert store.read(NAME) == granted


@pytest.mark.spec("HOLD-7")
@pytest.mark.parametrize("second", ["renew", *LAST_CALLS])
@pytest.mark.parametrize("in_batch", [False, True])
def test_no_call_leaves_while_a_renewal_is_under_way(held, wire, clock, second, in_batch):
    errors = []

    def attempt(call):
        try:
            call()
        except (StoreUnavailableError, TenantClosedError) as error:
            errors.append(str(error))

    wire.on_next("renew", then(lambda: attempt(getattr(held, second))))
    attempt(lambda: renew_together(wire, [held]) if in_batch else held.renew())

    assert errors[0] == "an earlier call to the lease store has not returned"
    assert (wire.sent, clock.waits) == (["renew"], [STORE_WAIT_S])


@pytest.mark.spec("HOLD-7", "ROUTE-7")
def test_a_batch_does_not_wait_for_a_holder_that_is_busy(held, holder, wire, clock):
    other, batches = holder(tenant=BOB), []
    other.acquire()

    def renew_twice():
        batches.extend(renew_together(wire, [held, other]) for _ in range(2))

    wire.on_next("renew", then(renew_twice))
    held.renew()
    assert (batches, clock.waits) == ([[other], [other]], [])
