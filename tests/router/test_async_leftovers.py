"""An async call that has ended or given up leaves no timer, place, task or write behind."""

import asyncio

import pytest

from tenure import TimeLimitError, UsageError
from tenure.replica.aio import ThreadCall
from tenure.waiting import Pool
from tests.fleet import book, seats
from tests.router import loops
from tests.router.loops import LIMIT_S, WorkGate, on_a_loop, spin

pytestmark = pytest.mark.spec("ROUTE-10")

fleet = loops.fleet


def timers():
    return {timer for timer in asyncio.get_running_loop()._scheduled if not timer.cancelled()}


@on_a_loop
async def test_a_call_that_ends_in_time_leaves_no_timer_on_the_loop(tenant):
    before = timers()

    await tenant.run_async(seats, timeout=LIMIT_S)

    assert timers() == before


@on_a_loop
async def test_a_call_that_gives_up_in_the_queue_is_not_kept(tenant):
    async def work(db):
        with pytest.raises(TimeLimitError):
            await asyncio.create_task(tenant.run_async(pytest.fail, timeout=0.001))

    await tenant.run_async(work)

    [queue] = tenant._queues.values()
    assert not queue._working


@on_a_loop
async def test_a_call_that_still_waits_for_a_thread_is_cancelled_at_once(tenant):
    pool, gate = tenant._handle.services.async_work, WorkGate()
    pool._size = 1
    pool.submit(gate, tenant._handle)
    await gate.reached.wait()
    queued = asyncio.create_task(tenant.run_async(pytest.fail))
    await spin()

    queued.cancel()
    await spin()

    was_cancelled = queued.cancelled()
    gate.open()
    assert was_cancelled


@on_a_loop
async def test_a_call_that_has_not_begun_by_its_deadline_leaves_the_pool(replica):
    pool, gate = Pool(replica.runtime, 1), WorkGate()
    pool.submit(gate)
    await gate.reached.wait()
    call = ThreadCall(pool, None, pytest.fail)
    call.must_end_within(0, lambda: TimeLimitError("late"))

    with pytest.raises(TimeLimitError):
        await call.result()

    backlog = pool.backlog()
    gate.open()
    pool.close()
    assert not backlog


@on_a_loop
async def test_work_that_writes_and_then_returns_a_generator_commits_nothing(tenant):
    def work(db):
        book("1A")(db)
        return (seat for seat in seats(db))

    with pytest.raises(UsageError, match="generator"):
        await tenant.run_async(work)

    assert tenant.run(seats) == []
