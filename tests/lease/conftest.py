"""Fixtures for the tests of the lease: a real store behind a faulty wire, and manual clocks."""

from contextlib import closing

import pytest

from tenure.lease.holder import TenantLease
from tenure.stores.sqlite import SqliteLeaseStore
from tests.lease.fakes import ACME, ALICE, FaultyStore, ManualClock


@pytest.fixture
def clock():
    """The holders' clock."""
    return ManualClock()


@pytest.fixture
def store_clock():
    return ManualClock()


@pytest.fixture
def pass_time(clock, store_clock):
    return lambda seconds: (clock.advance(seconds), store_clock.advance(seconds))


@pytest.fixture
def store(tmp_path, store_clock):
    with closing(SqliteLeaseStore(tmp_path / "leases.db", store_clock)) as store:
        yield store


@pytest.fixture
def wire(store):
    return FaultyStore(store)


@pytest.fixture
def holder(wire, clock):
    """Makes holders on the default terms: a ttl of 10 s and a margin of 2."""

    def make(owner="me", tenant=ALICE, **terms):
        return TenantLease(wire, ACME, tenant, **{"owner": owner, "runtime": clock, **terms})

    return make


@pytest.fixture
def held(holder, wire):
    lease = holder()
    lease.acquire()
    wire.sent.clear()
    return lease
