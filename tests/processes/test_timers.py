"""The few tests that are about real timers and threads."""

import asyncio
import queue
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import tenure
import tenure.testing
from models.defaults import ACME, ALICE
from tests.fleet import book, seats

pytestmark = pytest.mark.realtime

TTL = 1


@pytest.mark.spec("ROUTE-7", "ROUTE-8")
def test_leases_are_renewed_and_snapshots_taken_by_real_timers(data):
    events = queue.SimpleQueue()

    def wait_for(kind):
        while events.get(timeout=30).kind != kind:
            pass

    with tenure.Router(data, ttl=TTL, snapshot_interval=0.2, on_event=events.put) as router:
        tenant = router.open_tenant(ACME, ALICE)
        for seat in "ABC":
            tenant.run(book(seat))
            wait_for("snapshot")
            time.sleep(0.8 * TTL)

        assert tenant.run(seats, strict=True) == list("ABC")
        assert tenant.epoch == 1


@pytest.mark.spec("ROUTE-7")
def test_renewal_outlives_a_blocked_loop_and_blocked_workers(data):
    unblock = threading.Event()

    async def main(router):
        tenants = [router.open_tenant(ACME, f"t-{number:032}") for number in range(40)]
        stuck = asyncio.gather(*(t.run_async(lambda db: unblock.wait(30)) for t in tenants))
        await asyncio.sleep(0.1)
        time.sleep(3 * TTL)
        unblock.set()
        return await stuck

    with tenure.Router(data, ttl=TTL) as router:
        assert asyncio.run(main(router)) == [True] * 40


@pytest.mark.spec("COPY-7")
def test_with_rpo_1_and_the_copy_store_down_real_acknowledgements_stop_after_a_second(data):
    class Down(tenure.testing.MemoryCopyStore):
        is_down = False

        def put_if_absent(self, name, data):
            if self.is_down:
                raise ConnectionError
            return super().put_if_absent(name, data)

    def write_until_refused(tenant, begun):
        for number in range(3000):
            started = time.monotonic()
            tenant.run(book(str(number)))
            begun.append((started, time.monotonic()))
            time.sleep(0.01)

    copies, acknowledged = Down(), []
    with tenure.Router(data, copies=copies, rpo=1) as router:
        tenant = router.open_tenant(ACME, ALICE)
        copies.is_down = True
        with pytest.raises((tenure.StoreUnavailableError, tenure.OutcomeUnknownError)):
            write_until_refused(tenant, acknowledged)
        refused_at = time.monotonic()
        copies.is_down = False

    (first_began, first_ended), (last_began, _) = acknowledged[0], acknowledged[-1]
    assert last_began - first_ended < 1 <= refused_at - first_began


@pytest.mark.spec("ROUTE-3", "COPY-4", "ROUTE-8")
def test_real_threads_lose_no_update_beside_snapshots(data):
    def increment(db):
        [(count,)] = db.execute("select n from counter")
        db.execute("update counter set n = ?", (count + 1,))

    with tenure.Router(data, snapshot_interval=0.01, retain=0) as router:
        tenant = router.open_tenant(ACME, ALICE)
        tenant.run(lambda db: db.execute("create table counter as select 0 as n"))
        with ThreadPoolExecutor(16) as pool:
            list(pool.map(lambda _: router.open_tenant(ACME, ALICE).run(increment), range(800)))

    with tenure.Router(data) as router, router.open_tenant(ACME, ALICE).transaction() as db:
        assert db.execute("select n from counter").fetchall() == [(800,)]
