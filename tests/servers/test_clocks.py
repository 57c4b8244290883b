"""Expiry is judged on the server's clock, in UTC, after the wait for the row."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from tenure.errors import LeaseHeldError
from tenure.lease.holder import TenantLease
from tenure.runtime import Runtime
from tests.servers.support import NEEDS_SERVERS, eventually, grant, lock_waiters, renew

pytestmark = [*NEEDS_SERVERS, pytest.mark.spec("LEASE-2", "STORE-2")]

ALICE = "t-" + "a" * 32


class TenMinutesAhead(Runtime):
    def wall_ms(self):
        return super().wall_ms() + 600_000


@pytest.fixture
def set_zone(server, database):
    """Sets the time zone of later connections."""

    def set_zone(offset):
        if server.scheme == "mysql":
            server.sql(f"SET GLOBAL time_zone = '{offset}'")
        else:
            server.sql(f"ALTER DATABASE {database} SET timezone = '{offset}'")

    yield set_zone
    set_zone("+00:00")


def test_a_contender_with_a_fast_clock_in_another_zone_waits_for_the_stores_clock(
    url, leases_at, set_zone
):
    set_zone("-11:00")
    west = leases_at(url)
    west.now_ms()  # its reads now have a connection in this zone
    grant(west, "acme/other")
    set_zone("+12:45")
    east = leases_at(url, runtime=TenMinutesAhead())
    contender = TenantLease(east, "acme", ALICE, runtime=TenMinutesAhead())
    held = grant(west, f"acme/{ALICE}", ttl_ms=1500)

    with pytest.raises(LeaseHeldError):
        contender.acquire()
    for store in (west, east):
        assert store.now_ms() == pytest.approx(time.time() * 1000, abs=1000)

    eventually(lambda: east.now_ms() >= held.expires_ms)
    assert contender.acquire().epoch == 2


def test_a_lease_that_runs_out_while_its_renewal_waits_for_the_row_is_not_renewed(
    server, database, url, leases_at
):
    store = leases_at(url)
    renew(store)  # connects
    with closing(server.connect(database)) as blocker, ThreadPoolExecutor() as pool:
        held = grant(store, ttl_ms=1000)
        blocker.cursor().execute("BEGIN")
        blocker.cursor().execute("SELECT * FROM tenure_lease FOR UPDATE")
        renewal = pool.submit(renew, store)
        eventually(lambda: lock_waiters(server))
        assert store.now_ms() < held.expires_ms

        eventually(lambda: store.now_ms() > held.expires_ms)
        blocker.cursor().execute("COMMIT")

        assert renewal.result() is False
