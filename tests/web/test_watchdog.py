"""A worker whose event loop is blocked. In virtual time, that is a loop which the test holds up."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from models.defaults import BOB, TTL
from tenure.asgi.watchdog import LoopWatchdog
from tests.fleet import book, seats
from tests.web.harness import books_its_path, on_a_loop

pytestmark = pytest.mark.spec("WEB-13")

LOOK_S, FROZEN_S, GRACE_S = TTL / 16, TTL * 3 / 4, 1
NOTICED_S = FROZEN_S + LOOK_S
ENDLESS = "with recursive c(x) as (select 1 union all select x + 1 from c) select count(*) from c"


@pytest.fixture
def loop():
    with closing(asyncio.new_event_loop()) as loop:
        yield loop


@pytest.fixture
def worker(fleet, loop):
    router = fleet.replica(rpo=60)
    with LoopWatchdog(router, loop).watching():
        yield router


def turn(loop):
    loop.run_until_complete(asyncio.sleep(0))


def start_work(fleet, tenant, seconds):
    def work(db):
        fleet.store_runtime.sleep(seconds)
        book("late")(db)

    return fleet.start(tenant.run, work)


def test_a_blocked_worker_hands_off_after_three_quarters_of_a_term(fleet, worker, caplog):
    worker.open().run(book("1A"))

    fleet.sleep(NOTICED_S - 0.01)
    assert (fleet.row().owner is not None, caplog.text) == (True, "")
    fleet.sleep(0.02)

    assert fleet.replica().open().run(seats) == ["1A"]
    assert "the event loop has been blocked for 7.5 s" in caplog.text


def test_short_blocks_do_not_add_up(fleet, worker, loop):
    tenant = worker.open()

    for _ in range(4):
        fleet.sleep(FROZEN_S - 0.01)
        turn(loop)

    assert tenant.run(seats) == []


def test_a_loop_that_goes_from_task_to_task_is_not_blocked(fleet, worker, loop, monkeypatch):
    tenant, current_task = worker.open(), asyncio.current_task

    async def busy():
        # A real thread sees the loop's task. On Python 3.14 a greenlet does not, so show it.
        with ThreadPoolExecutor(1) as thread:
            seen = thread.submit(current_task, loop).result()
        with monkeypatch.context() as patch:
            patch.setattr(asyncio, "current_task", lambda loop: seen)
            fleet.store_runtime.sleep(TTL / 4)

    async def long_queue():
        await asyncio.gather(*(busy() for _ in range(8)))

    loop.run_until_complete(long_queue())

    assert tenant.run(seats) == []


def test_a_pause_of_the_whole_process_is_not_a_blocked_loop(fleet, loop, caplog):
    router = fleet.replica(margin=0.01)
    tenant = router.open()
    with LoopWatchdog(router, loop).watching():
        fleet.sleep(LOOK_S)
        fleet.world.now += TTL * 0.85
        fleet.sleep(LOOK_S)

    assert (tenant.run(seats), caplog.text) == ([], "")


def test_work_that_ends_soon_is_handed_off_with_its_tenant(fleet, worker):
    start_work(fleet, worker.open(), NOTICED_S + GRACE_S / 2)

    fleet.sleep(NOTICED_S + GRACE_S)

    assert fleet.replica().open().run(seats) == ["late"]


def test_stuck_work_is_ended_and_delays_no_other_tenant(fleet, worker):
    stuck, _ = worker.open(), worker.open(BOB)
    start_work(fleet, stuck, 3 * TTL)

    fleet.sleep(NOTICED_S + 0.01)
    assert fleet.row(BOB).owner is None
    fleet.sleep(2 * GRACE_S + TTL)
    successor = fleet.replica().open()
    fleet.sleep(2 * TTL)

    assert successor.run(seats) == []


def test_a_stuck_tenant_is_kept_until_its_acknowledged_writes_are_stored(fleet, worker, caplog):
    tenant = worker.open()
    worker.copies.down = True
    tenant.run(book("1A"))
    start_work(fleet, tenant, 5 * TTL)

    fleet.sleep(2 * TTL)
    assert "failed" in caplog.text
    worker.copies.mend()
    fleet.sleep(2 * TTL)

    assert fleet.replica().open().run(seats) == ["1A"]
    fleet.sleep(TTL)


def test_a_tenant_that_is_opened_meanwhile_goes_too(fleet, worker):
    fleet.sleep(TTL)
    worker.open()

    fleet.sleep(FROZEN_S)

    assert fleet.row().owner is None


def test_the_watch_ends_with_the_worker(fleet, loop):
    router = fleet.replica()
    with LoopWatchdog(router, loop).watching():
        tenant = router.open()

    fleet.sleep(2 * TTL)

    assert tenant.run(seats) == []


@pytest.mark.realtime
@pytest.mark.slow
@on_a_loop
async def test_an_endless_query_is_interrupted_and_the_worker_serves_again(site):
    async def endless(db):
        db.execute(ENDLESS).fetchall()

    async def app(scope, receive, send):
        if scope["path"] == "/endless":
            await scope["state"]["tenant"].run_async(endless, timeout=15)
        await books_its_path(scope, receive, send)

    worker = await site.worker(app, ttl=2, rpo=60)
    paths = "/1A", "/endless", "/1B"

    assert [(await worker.request(path)).status for path in paths] == [200, 503, 200]
    assert await worker.router.open().read_async(seats) == ["1A", "1B"]
    assert "released" in [event.kind for event in worker.router.events]
