import contextvars
import threading
import weakref
from contextlib import suppress
from functools import partial

import pytest

from models.world import VirtualRuntime, World
from tenure.errors import BusyError, LimitError
from tenure.runtime import Runtime
from tenure.waiting import (
    STORE_WAIT_S,
    CoalescingTask,
    FairLock,
    FairSemaphore,
    Once,
    Pool,
    Timers,
    with_cleanup,
)
from tests.interrupts import KINDS, arrives, each_point


class Scripted(Runtime):
    """No threads. A wait runs the next thing in `meanwhile`, and times out unless that woke it."""

    def __init__(self):
        self.meanwhile = []
        self.spawned = []
        self.timeouts = []
        self.can_spawn = True

    def signal(self):
        return ScriptedSignal(self)

    def spawn(self, task):
        if not self.can_spawn:
            raise RuntimeError("can't create new thread at interpreter shutdown")
        self.spawned.append(task)

    def run_workers(self):
        while self.spawned:
            self.spawned.pop(0)()


class ScriptedSignal:
    def __init__(self, runtime):
        self._runtime = runtime
        self.is_set = False

    def set(self):
        self.is_set = True

    def wait(self, timeout):
        if not self.is_set:
            self._runtime.timeouts.append(timeout)
            if self._runtime.meanwhile:
                self._runtime.meanwhile.pop(0)()
        return self.is_set


@pytest.fixture
def runtime():
    return Scripted()


@pytest.fixture
def taken(runtime):
    lock = FairLock(runtime)
    assert lock.acquire("holder", 1)
    return lock


def interrupt():
    raise KeyboardInterrupt


def test_a_lock_is_held_by_one_at_a_time(runtime, taken):
    assert not taken.try_acquire("other")
    assert not taken.try_acquire("holder")
    taken.release("holder")
    assert taken.try_acquire("other")
    assert runtime.timeouts == []


def test_a_release_frees_only_what_its_owner_has(taken):
    taken.release("stranger")
    assert taken.holders == {"holder": 1}
    taken.release("holder")
    assert taken.try_acquire("next")
    taken.release("holder")
    assert taken.holders == {"next": 1}


@pytest.mark.spec("ROUTE-3")
def test_one_who_timed_out_has_left_the_queue(runtime, taken):
    assert not taken.acquire("late", 7)
    assert runtime.timeouts == [7]
    taken.release("holder")
    assert taken.try_acquire("next")


@pytest.mark.spec("ROUTE-3")
def test_a_lock_goes_to_the_first_in_the_queue_and_never_to_a_newcomer(runtime, taken):
    others = []
    runtime.meanwhile = [
        lambda: others.append(taken.acquire("second", 1)),
        lambda: (taken.release("holder"), others.append(taken.try_acquire("newcomer"))),
    ]
    assert taken.acquire("first", 1)
    assert others == [0, 0]


def test_a_lock_that_comes_just_after_the_timeout_is_kept(taken):
    class TooLate(ScriptedSignal):
        def wait(self, timeout):
            taken.release("holder")
            return False

    assert taken.acquire("waiter", 1, TooLate(None))
    assert not taken.try_acquire("other")


def test_waking_a_waiter_gives_it_no_lock(runtime, taken):
    wake = runtime.signal()
    runtime.meanwhile = [wake.set]
    assert not taken.acquire("waiter", 1, wake)


@pytest.mark.parametrize("was_served", [False, True])
def test_an_interrupted_waiter_neither_keeps_nor_frees_the_lock(runtime, taken, was_served):
    runtime.meanwhile = [lambda: (was_served and taken.release("holder"), interrupt())]
    with pytest.raises(KeyboardInterrupt):
        taken.run(list, 1, BusyError)
    assert taken.holders == ({} if was_served else {"holder": 1})
    taken.release("holder")
    assert taken.try_acquire("next")


def test_work_runs_with_a_permit_or_not_at_all(runtime, taken):
    with pytest.raises(BusyError):
        taken.run(interrupt, 3, BusyError)
    taken.release("holder")
    assert taken.run(lambda: len(taken.holders), 3, BusyError) == 1
    assert (taken.holders, runtime.timeouts) == ({}, [3])


def test_the_lowest_free_permit_goes(runtime):
    permits = FairSemaphore(runtime, 3)
    assert [permits.try_acquire(owner) for owner in "abcd"] == [1, 2, 3, 0]
    permits.release("c")
    permits.release("a")
    assert [permits.try_acquire(owner) for owner in "ef"] == [1, 3]


def test_a_new_permit_goes_to_a_waiter(runtime, taken):
    runtime.meanwhile = [lambda: taken.resize(2)]
    assert taken.acquire("waiter", 1) == 2


def test_a_drain_waits_for_the_holders_and_grants_nothing_until_it_is_over(runtime, taken):
    assert not taken.drain(3)
    runtime.meanwhile = [lambda: taken.release("holder")]
    assert taken.drain(4)
    assert not taken.try_acquire("early")
    runtime.meanwhile = [taken.resume]
    assert taken.acquire("waiter", 5)
    assert runtime.timeouts == [3, 4, 5]


def test_closing_ends_every_wait(runtime, taken):
    wake = runtime.signal()
    runtime.meanwhile = [taken.close]
    assert not taken.acquire("waiter", 3, wake)
    assert not taken.acquire("later", 4)
    assert (wake.is_set, runtime.timeouts) == (True, [3])


@pytest.mark.spec("STALL-3")
def test_the_next_in_line_is_woken_wherever_the_holder_is_interrupted(runtime):
    for point in each_point():
        lock, wake = FairLock(runtime), runtime.signal()
        assert lock.try_acquire("holder")
        release = partial(lock.release, "holder")
        runtime.meanwhile = [partial(arrives, point, partial(with_cleanup, list, release))]
        permit = lock.acquire("waiter", 1, wake)
        had_begun = point.number > 0
        assert (permit, wake.is_set) == (had_begun, had_begun), point.where


@pytest.mark.spec("STALL-3")
@pytest.mark.parametrize("kind", KINDS)
def test_cleanup_follows_whatever_part_of_the_work_has_run(kind):
    for point in each_point(kind):
        held = set()
        work, cleanup = (lambda h=held: h.add(1)), (lambda h=held: h.clear())
        arrives(point, partial(with_cleanup, work, cleanup))
        assert not held, point.where


def test_cleanup_keeps_the_result_or_the_error_of_the_work():
    cleaned = []
    assert with_cleanup(lambda: len(cleaned), partial(cleaned.append, 1)) == 0
    assert cleaned == [1]
    with pytest.raises(KeyError):
        with_cleanup({}.popitem, cleaned.clear)
    assert cleaned == []


@pytest.mark.spec("STALL-3")
@pytest.mark.parametrize("kind", KINDS)
def test_an_interrupted_job_has_ended_or_can_still_run_and_shares_no_interrupt(runtime, kind):
    for point in each_point(kind):
        runs = []
        job = Once(runtime, lambda runs=runs: runs.append(1) or "done")
        arrives(point, job.run)
        job.run()
        assert job.ends_within(0), point.where
        assert len(runs) <= 1
        with suppress(BusyError):
            assert job.result() == "done"


def test_a_job_that_runs_elsewhere_is_not_ended_by_a_second_caller(runtime):
    job = Once(runtime, lambda: job.run() or job.ends_within(0))
    job.run()
    assert job.result() is False


def test_a_job_runs_once_for_all(runtime):
    job = Once(runtime, partial(next, iter("ab")))
    job.run()
    job.run()
    assert job.result() == job.result() == "a"


def test_a_job_keeps_its_error_for_those_who_wait(runtime):
    job = Once(runtime, {}.popitem)
    job.run()
    for _ in range(2):
        with pytest.raises(KeyError):
            job.result()


def test_an_interrupt_stays_with_the_caller_who_ran_the_job(runtime):
    job = Once(runtime, interrupt)
    with pytest.raises(KeyboardInterrupt):
        job.run()
    with pytest.raises(BusyError, match="interrupted"):
        job.result()


def test_the_wait_for_a_job_is_bounded(runtime):
    job = Once(runtime, list)
    with pytest.raises(BusyError, match="after 120 s"):
        job.result()
    with pytest.raises(BusyError, match="after 3 s"):
        job.result(3)
    assert runtime.timeouts == [STORE_WAIT_S, 3]


def test_a_job_runs_in_the_context_of_its_maker(runtime):
    request = contextvars.ContextVar("request")
    request.set("maker")
    job = Once(runtime, request.get)
    request.set("runner")
    job.run()
    assert job.result() == "maker"


def test_a_pool_runs_tasks_in_order_on_a_bounded_number_of_workers(runtime):
    pool, done = Pool(runtime, 2), []
    for number in range(5):
        pool.submit(partial(done.append, number))
    assert (len(runtime.spawned), pool.backlog()) == (2, 5)
    runtime.spawned[0]()
    assert (done, pool.backlog()) == ([0, 1, 2, 3, 4], 0)


def test_an_idle_worker_is_reused_and_one_that_left_is_replaced(runtime):
    pool, done = Pool(runtime, 1), []
    pool.submit(list)
    runtime.meanwhile = [lambda: pool.submit(partial(done.append, "reused"))]
    runtime.spawned.pop()()
    assert (done, runtime.spawned) == (["reused"], [])
    pool.submit(list)
    assert len(runtime.spawned) == 1


def test_an_idle_worker_does_not_keep_its_last_task_alive(runtime):
    pool, task, alive = Pool(runtime, 1), partial(list), []
    watch = weakref.ref(task)
    pool.submit(task)
    del task
    runtime.meanwhile = [lambda: alive.append(watch())]
    runtime.spawned.pop()()
    assert alive == [None]


def test_a_closed_pool_finishes_its_queue_and_does_not_linger(runtime):
    pool, done = Pool(runtime, 1), []
    pool.submit(partial(done.append, 1))
    pool.close()
    runtime.spawned.pop()()
    assert (done, runtime.timeouts) == ([1], [])


def test_map_keeps_order_and_reads_only_as_far_ahead_as_the_pool_is_wide(runtime):
    items = iter(range(10))
    squares = Pool(runtime, 3).map(lambda n: n * n, items)
    assert next(squares) == 0
    assert next(items) == 3
    assert list(squares) == [1, 4, 16, 25, 36, 49, 64, 81]


def test_map_raises_an_error_in_its_place(runtime):
    inverses = Pool(runtime, 3).map(lambda n: 1 / n, [1, 0, 2])
    assert next(inverses) == 1
    with pytest.raises(ZeroDivisionError):
        next(inverses)


def test_map_works_when_no_thread_can_start(runtime):
    runtime.can_spawn = False
    assert list(Pool(runtime, 2).map(str, range(3))) == ["0", "1", "2"]


@pytest.mark.spec("STALL-1")
def test_each_key_has_its_own_bound_and_waits_for_no_other():
    world = World()
    runtime = VirtualRuntime(world)
    pool, go, begun = Pool(runtime, 2), runtime.signal(), []
    for key, number in ("a", 1), ("a", 2), ("a", 3), ("b", 4):
        pool.submit(lambda number=number: (begun.append(number), go.wait(60)), key)
    world.settle()
    assert begun == [1, 2, 4]
    assert [(pool.backlog(key), pool.is_full(key)) for key in "ab"] == [(1, True), (0, False)]

    go.set()
    world.settle()
    assert begun == [1, 2, 4, 3]


def test_a_task_can_be_withdrawn_until_it_begins(runtime):
    pool, done = Pool(runtime, 1), []
    first, second = (partial(done.append, number) for number in (1, 2))
    for task in first, second:
        pool.submit(task, "key")
    assert [pool.withdraw(first, key) for key in ("other", "key", "key")] == [False, True, False]
    runtime.run_workers()
    assert (done, pool.withdraw(second, "key")) == ([2], False)


def test_with_no_thread_a_task_is_refused_or_waits_for_one(runtime):
    pool, done = Pool(runtime, 1), []
    runtime.can_spawn = False
    with pytest.raises(LimitError, match="no thread"):
        pool.submit_or_refuse(partial(done.append, "refused"))
    pool.submit(partial(done.append, "queued"))
    assert not pool.ensure_worker()

    runtime.can_spawn = True
    assert pool.ensure_worker()
    runtime.run_workers()
    assert done == ["queued"]


@pytest.mark.spec("STALL-3")
@pytest.mark.parametrize("kind", [*KINDS, RuntimeError])
def test_a_pool_goes_on_after_an_interrupted_submit(runtime, kind):
    for point in each_point(kind):
        pool, done = Pool(runtime, 1), []
        arrives(point, partial(pool.submit, partial(done.append, "first")))
        pool.submit_or_refuse(partial(done.append, "second"))
        runtime.run_workers()
        assert done in (["first", "second"], ["second"]), point.where


@pytest.mark.spec("STALL-3")
def test_a_worker_counts_even_if_its_starter_was_interrupted(runtime, monkeypatch):
    pool, counted = Pool(runtime, 1), []
    monkeypatch.setattr(runtime, "spawn", lambda task: (runtime.spawned.append(task), interrupt()))
    with pytest.raises(KeyboardInterrupt):
        pool.submit(lambda: counted.append(pool.ensure_worker()))
    runtime.run_workers()
    assert counted == [True]


@pytest.mark.spec("STALL-3")
def test_background_work_never_runs_twice_at_once_after_an_interrupted_request(runtime):
    def work():
        steps.append("begin")
        runtime.run_workers()
        steps.append("end")

    for point in each_point():
        task, steps = CoalescingTask(runtime, Pool(runtime, 2), work), []
        arrives(point, task.request)
        task.request()
        runtime.run_workers()
        assert steps == ["begin", "end"], point.where


@pytest.mark.spec("STALL-3")
def test_a_timer_fires_after_an_interrupted_one(runtime):
    for point in each_point():
        timers, fired = Timers(runtime, Pool(runtime, 2)), []
        arrives(point, partial(timers.set, list, 0))
        timers.set(partial(fired.append, "later"), 1)
        runtime.run_workers()
        assert fired == ["later"], point.where


@pytest.mark.spec("TIME-2")
def test_timers_fire_on_time_unless_cancelled_and_their_thread_then_ends():
    world = World()
    runtime, fired = VirtualRuntime(world), []
    pool, start = Pool(runtime, 1), runtime.monotonic()
    timers = Timers(runtime, pool)

    def set_timer(after):
        timers.set(task := lambda: fired.append(runtime.monotonic() - start), start + after)
        world.settle()
        return task

    set_timer(5.5)
    set_timer(0.25)
    timers.set({}.popitem, start + 1)
    timers.cancel(set_timer(2))
    world.sleep(10)
    assert not pool.ensure_worker()
    set_timer(10.5)
    world.sleep(10)

    assert fired == pytest.approx([0.25, 5.5, 10.5])
    assert [type(error) for error in world.crashes] == [KeyError]


@pytest.mark.spec("STALL-3")
@pytest.mark.parametrize("kind", [*KINDS, RuntimeError])
def test_a_real_signal_is_set_whole_or_not_at_all(kind):
    for point in each_point(kind):
        signal = Runtime().signal()
        arrives(point, signal.set)
        assert signal.wait(0) == (not signal._gate.locked()), point.where


@pytest.mark.realtime
def test_map_really_runs_side_by_side():
    pool, meeting = Pool(Runtime(), 4), threading.Barrier(4, timeout=30)
    assert sorted(pool.map(lambda _: meeting.wait(), range(4))) == [0, 1, 2, 3]
    pool.close()


@pytest.mark.realtime
@pytest.mark.spec("ROUTE-3")
def test_real_threads_never_share_a_lock():
    runtime, count = Runtime(), [0]
    lock, pool = FairLock(runtime), Pool(runtime, 8)

    def add_one(owner):
        assert lock.acquire(owner, 30)
        seen = count[0]
        runtime.sleep(0.0001)
        count[0] = seen + 1
        lock.release(owner)

    list(pool.map(add_one, range(200)))
    pool.close()
    assert count == [200]


def test_a_real_signal_wakes_every_waiter_and_stays_set():
    signal, woken = Runtime().signal(), []
    assert (signal.wait(0), signal.wait(-1)) == (False, False)
    waiters = [threading.Thread(target=lambda: woken.append(signal.wait(60))) for _ in range(8)]
    for waiter in waiters:
        waiter.start()

    signal.set()
    signal.set()

    for waiter in waiters:
        waiter.join()
    assert (woken, signal.wait(0)) == ([True] * 8, True)


def test_map_keeps_no_result_alive_while_its_workers_are_held_up(runtime):
    results = Pool(runtime, 2).map(lambda _: set(), range(5))

    references = [weakref.ref(result) for result in results]

    assert [reference() for reference in references] == [None] * 5


def test_a_task_that_raises_does_not_cost_the_pool_its_worker():
    world = World()
    pool, done = Pool(VirtualRuntime(world), 1), []

    pool.submit({}.popitem)
    pool.submit(lambda: done.append("next"))
    world.settle()

    assert (done, [type(error) for error in world.crashes]) == (["next"], [KeyError])
