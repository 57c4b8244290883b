import os

import pytest

from tenure.errors import (
    FencedError,
    InvalidIdError,
    LeaseHeldError,
    StoreUnavailableError,
    TenantClosedError,
    UsageError,
)
from tenure.lease.holder import TenantLease, free_unused_grant
from tenure.lease.rules import LeaseRecord
from tests.lease.fakes import ACME, ALICE, NAME, START_MS, lose_reply, lose_request, then


@pytest.mark.spec("LEASE-3")
def test_a_grant_carries_the_holders_terms(holder, store):
    lease = holder(ttl=3, address="http://me")
    assert (lease.owner, lease.epoch) == ("me", 0)
    assert lease.acquire() == store.read(NAME) == LeaseRecord(1, "me", "http://me", START_MS + 3000)
    assert (lease.owner, lease.epoch) == ("me", 1)


def test_a_holder_needs_only_a_store_and_its_ids(store):
    lease = TenantLease(store, ACME, ALICE)
    with lease as entered:
        assert entered is lease
        lease.check()
        assert store.read(NAME) == LeaseRecord(1, lease.owner, None, START_MS + 10_000)
    assert store.read(NAME) == LeaseRecord(1)


def test_a_block_that_raises_still_releases(holder, store):
    with pytest.raises(ZeroDivisionError), holder():
        raise ZeroDivisionError
    assert store.read(NAME) == LeaseRecord(1)


@pytest.mark.spec("ID-4")
def test_a_bad_id_is_refused_before_the_store_is_touched(holder, wire):
    with pytest.raises(InvalidIdError):
        holder(tenant="../other")
    assert wire.sent == []


@pytest.mark.spec("HOLD-1")
def test_before_its_grant_a_holder_can_do_nothing(holder, wire):
    lease = holder()
    with pytest.raises(FencedError):
        lease.check()
    for call in (lease.confirm, lease.renew, lease.mark_forgotten):
        with pytest.raises(UsageError, match="has not been acquired"):
            call()
    assert wire.sent == []


def test_a_holder_is_acquired_once(held, wire):
    for _ in range(2):
        with pytest.raises(UsageError, match="acquired once"):
            held.acquire()
    held.abandon()
    with pytest.raises(TenantClosedError):
        held.acquire()
    assert wire.sent == []


@pytest.mark.spec("LEASE-3")
def test_a_refused_holder_learns_the_owner_and_may_try_again(held, holder, wire, store):
    other = holder("you")
    with pytest.raises(LeaseHeldError) as refusal:
        other.acquire()
    assert (refusal.value.record, wire.sent) == (store.read(NAME), ["acquire"])
    held.release()
    assert other.acquire().epoch == 2


@pytest.mark.spec("HOLD-3")
def test_a_grant_whose_reply_was_lost_is_handed_back_and_asked_for_again(holder, wire):
    wire.on_next("acquire", lose_reply)
    assert holder().acquire().epoch == 2
    assert wire.sent == ["acquire", "read", "release", "acquire"]


@pytest.mark.spec("HOLD-3")
def test_two_lost_replies_leave_the_lease_free(holder, wire, store):
    wire.on_next("acquire", lose_reply, lose_reply)
    lease = holder()
    with pytest.raises(StoreUnavailableError):
        lease.acquire()
    assert (lease.epoch, store.read(NAME)) == (0, LeaseRecord(2))


@pytest.mark.spec("HOLD-3")
@pytest.mark.parametrize("failing", ["read", "release"])
def test_a_grant_that_cannot_be_handed_back_is_still_not_adopted(holder, wire, failing):
    wire.on_next("acquire", lose_reply)
    wire.on_next(failing, lose_request)
    lease = holder()
    with pytest.raises(LeaseHeldError, match="held by me"):
        lease.acquire()
    with pytest.raises(FencedError):
        lease.check()


def test_the_error_is_the_acquires_own_when_the_hand_back_fails_too(holder, wire):
    wire.on_next("acquire", wire.delay, wire.delay)
    wire.on_next("read", lose_request, lose_request)
    with pytest.raises(StoreUnavailableError, match="TimeoutError"):
        holder().acquire()


@pytest.mark.spec("HOLD-3")
def test_a_lost_request_hands_back_nobody_elses_grant(held, holder, wire):
    wire.on_next("acquire", lose_request)
    with pytest.raises(LeaseHeldError):
        holder("you").acquire()
    held.confirm()


@pytest.mark.spec("HOLD-3")
def test_a_grant_that_its_round_trip_used_up_is_handed_back(holder, wire, store, pass_time):
    wire.on_next("acquire", *[then(lambda: pass_time(8))] * 2)
    lease = holder()
    with pytest.raises(StoreUnavailableError, match="longer to answer than the lease lasts"):
        lease.acquire()
    assert (lease.epoch, store.read(NAME)) == (0, LeaseRecord(2))


def test_a_hand_back_that_fails_says_so_in_tenures_own_error(held, wire, store):
    wire.on_next("release", lose_request)
    with pytest.raises(StoreUnavailableError):
        free_unused_grant(wire, NAME, "me", store.read(NAME))


@pytest.mark.spec("ROUTE-11")
def test_in_another_process_a_holder_refuses_everything(held, wire, monkeypatch):
    calls = "acquire", "check", "confirm", "renew", "mark_forgotten", "release", "abandon"
    with monkeypatch.context() as child:
        child.setattr(os, "getpid", os.getppid)
        for call in calls:
            with pytest.raises(UsageError, match="forked"):
                getattr(held, call)()
    assert wire.sent == []
    held.check()
