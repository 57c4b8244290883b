"""What the embedded store adds to the rules: its clock, its lock, and exact text."""

import sqlite3
import time
from contextlib import closing

import pytest

from tenure.errors import LeaseHeldError
from tenure.lease.rules import ORIGIN, Holder
from tenure.lease.store import Renewal
from tenure.runtime import Runtime
from tenure.stores.sqlite import SqliteLeaseStore
from tests.lease.fakes import NAME, ManualClock


@pytest.mark.spec("LEASE-9")
@pytest.mark.parametrize(
    ("owner", "lookalike"), [("me", "Me"), ("me", "me "), ("\u00e9", "e\u0301"), ("1", "1.0")]
)
def test_owners_that_look_alike_are_different(store, owner, lookalike):
    granted = store.acquire(NAME, owner, None, 1000)
    impostor = Holder(lookalike, 1)
    assert store.renew([Renewal(NAME, impostor, ORIGIN, 5000)]) == [False]
    assert not store.mark_forgotten(NAME, impostor)
    assert not store.release(NAME, impostor, ORIGIN)
    assert store.read(NAME) == granted


@pytest.mark.spec("LEASE-2")
def test_a_contender_whose_clocks_are_ahead_waits_for_the_stores(held, holder, store_clock):
    ahead = ManualClock()
    ahead.advance(600)
    contender = holder("you", runtime=ahead)
    store_clock.advance(9.999)
    with pytest.raises(LeaseHeldError):
        contender.acquire()
    store_clock.advance(0.001)
    assert contender.acquire().epoch == 2


@pytest.mark.realtime
@pytest.mark.spec("LEASE-2")
def test_a_contender_in_another_time_zone_is_refused(tmp_path, monkeypatch):
    def acquire_in(zone):
        monkeypatch.setenv("TZ", zone)
        time.tzset()
        with closing(SqliteLeaseStore(tmp_path / "leases.db", Runtime())) as store:
            store.acquire(NAME, zone, None, 600_000)

    try:
        acquire_in("WEST+11")
        with pytest.raises(LeaseHeldError):
            acquire_in("EAST-12")
    finally:
        monkeypatch.undo()
        time.tzset()


@pytest.mark.spec("LEASE-1", "LEASE-2")
def test_other_writers_are_locked_out_before_the_clock_is_read(store, store_clock, tmp_path):
    attempts = []

    def wall_ms():
        with closing(sqlite3.connect(tmp_path / "leases.db", timeout=0)) as other:
            try:
                other.execute("BEGIN IMMEDIATE")
            except sqlite3.OperationalError as error:
                attempts.append(error.sqlite_errorname)
            else:
                attempts.append("got in")
        return 0

    store_clock.wall_ms = wall_ms
    store.acquire(NAME, "me", None, 1000)
    # The first reading can only refuse a lease that is live. The second decides.
    assert attempts == ["got in", "SQLITE_BUSY"]
