"""The fence, the confirm and renewal."""

import pytest

from tenure.errors import FencedError, LeaseLostError, StoreUnavailableError, TenantClosedError
from tenure.lease.holder import confirm_together, renew_together
from tenure.lease.rules import ORIGIN, Holder, Position
from tests.lease.fakes import ACME, BOB, NAME, START_MS, lose_reply, lose_request, then

INSTANT = 2**-20


def assert_fence_is_at(seconds, lease, clock):
    clock.seconds = seconds - INSTANT
    lease.check()
    clock.seconds = seconds
    with pytest.raises(FencedError, match="cannot be proved") as refusal:
        lease.check()
    assert refusal.type is FencedError


@pytest.mark.spec("HOLD-1")
def test_the_fence_is_a_margin_before_the_end_of_the_term(holder, clock, wire):
    clock.advance(100)
    lease = holder(ttl=5, margin=1.5)
    lease.acquire()
    assert_fence_is_at(103.5, lease, clock)
    assert wire.sent == ["acquire"]


@pytest.mark.spec("HOLD-1")
def test_a_slow_grant_counts_from_before_its_request(holder, clock, wire, pass_time):
    wire.on_next("acquire", then(lambda: pass_time(8 - INSTANT)))
    lease = holder()
    lease.acquire()
    assert_fence_is_at(8, lease, clock)


@pytest.mark.spec("HOLD-1")
def test_a_slow_renewal_counts_from_before_its_request(held, clock, wire, store, pass_time):
    pass_time(3)
    wire.on_next("renew", then(lambda: pass_time(4)))
    held.renew()
    assert store.read(NAME).expires_ms == START_MS + 13_000
    assert_fence_is_at(11, held, clock)


@pytest.mark.spec("HOLD-4")
@pytest.mark.parametrize("fault", [lose_request, lose_reply])
def test_with_the_store_down_a_holder_fails_closed_and_then_resumes(
    held, clock, wire, pass_time, fault
):
    pass_time(3)
    wire.on_next("renew", fault)
    with pytest.raises(StoreUnavailableError):
        held.renew()
    assert_fence_is_at(8, held, clock)
    held.renew()
    assert_fence_is_at(16, held, clock)


@pytest.mark.spec("HOLD-4")
def test_a_confirm_does_not_move_the_fence(held, clock, pass_time):
    pass_time(60)
    held.confirm()
    assert_fence_is_at(8, held, clock)


@pytest.mark.spec("HOLD-5")
def test_a_refused_renewal_is_a_loss_for_good(held, wire, store_clock):
    store_clock.advance(10)
    with pytest.raises(LeaseLostError, match="run out or passed to another owner"):
        held.renew()

    store_clock.advance(-10)  # the store would agree again
    held.abandon()
    for call in (held.check, held.confirm, held.renew, held.mark_forgotten, held.acquire):
        with pytest.raises(LeaseLostError):
            call()
    assert renew_together(wire, [held]) == [held]
    assert wire.sent == ["renew"]


@pytest.mark.spec("HOLD-2", "LIMIT-1")
def test_the_fence_cannot_see_a_frozen_clock(held, holder, store_clock):
    store_clock.advance(10)
    successor = holder("you")
    successor.acquire()

    successor.check()
    held.check()


@pytest.mark.spec("HOLD-5", "HOLD-8")
@pytest.mark.parametrize("successor", ["you", "me"])
def test_the_confirm_sees_what_a_frozen_clock_hides(held, holder, store_clock, successor):
    store_clock.advance(10)
    holder(successor).acquire()

    for call in (held.confirm, held.check):
        with pytest.raises(LeaseLostError):
            call()


@pytest.mark.spec("HOLD-8")
def test_a_confirm_fails_once_the_row_has_no_owner(held, store):
    store.release(NAME, Holder("me", 1), ORIGIN)
    with pytest.raises(LeaseLostError):
        held.confirm()


@pytest.mark.spec("HOLD-8")
def test_a_confirm_is_tried_twice_and_an_outage_is_no_loss(held, wire):
    wire.on_next("read", lose_reply, lose_reply, lose_reply)
    with pytest.raises(StoreUnavailableError):
        held.confirm()
    held.confirm()
    assert wire.sent == ["read"] * 4


@pytest.mark.spec("HOLD-6")
@pytest.mark.parametrize(("call", "method"), [("confirm", "read"), ("renew", "renew")])
def test_a_yes_that_arrives_after_the_end_does_not_count(held, wire, call, method):
    wire.on_next(method, then(held.abandon))
    with pytest.raises(TenantClosedError):
        getattr(held, call)()


@pytest.mark.spec("LEASE-4")
def test_a_renewal_carries_the_highest_sequence_reported(held, store):
    held.renew()
    assert store.read(NAME).watermark == ORIGIN
    held.report_stored(0)
    held.renew()
    assert store.read(NAME).watermark == Position(1, 0)
    held.report_stored(5)
    held.report_stored(4)
    held.renew()
    assert store.read(NAME).watermark == Position(1, 5)


@pytest.mark.spec("HOLD-1", "HOLD-5", "ROUTE-7")
def test_a_batch_is_one_call_and_each_holder_gets_its_own_answer(
    holder, wire, store, clock, pass_time
):
    ended, lost = holder(tenant="t-" + "c" * 32, ttl=1), holder(ttl=1)
    kept = holder(tenant=BOB, ttl=20)
    for lease in (ended, lost, kept):
        lease.acquire()
    ended.abandon()
    pass_time(2)

    assert renew_together(wire, [ended, lost, kept]) == [ended, lost, kept]

    assert wire.sent[3:] == ["renew"]
    with pytest.raises(LeaseLostError):
        lost.check()
    assert store.read(f"{ACME}/{BOB}").expires_ms == START_MS + 22_000
    assert_fence_is_at(18, kept, clock)


@pytest.mark.spec("HOLD-4")
def test_a_failed_batch_leaves_its_holders_free_to_try_again(held, wire):
    wire.on_next("renew", lose_request)
    with pytest.raises(StoreUnavailableError):
        renew_together(wire, [held])
    assert renew_together(wire, [held]) == [held]


def test_a_store_that_leaves_a_renewal_unanswered_is_not_believed(held, wire, clock, pass_time):
    pass_time(3)
    wire.on_next("renew", lambda call: [])
    with pytest.raises(StoreUnavailableError, match="ValueError"):
        held.renew()
    assert_fence_is_at(8, held, clock)


@pytest.mark.spec("HOLD-8", "COPY-22")
def test_confirmed_together_each_lease_gets_its_own_answer(holder, store, pass_time):
    lost, kept, ended = (holder(tenant=f"t-{digit * 32}") for digit in "abc")
    for lease in lost, kept, ended:
        lease.acquire()
    ended.abandon()
    pass_time(10)
    holder("another").acquire()

    assert confirm_together(store, [lost, kept, ended]) == [False, True, False]


@pytest.mark.spec("COPY-22")
def test_an_answer_that_leaves_a_lease_out_is_an_error(held, store):
    store.read_all = lambda names: []

    with pytest.raises(ValueError, match="zip"):
        confirm_together(store, [held])
