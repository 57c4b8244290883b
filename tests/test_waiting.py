import contextvars
import threading
import weakref
from functools import partial

import pytest

from models.world import VirtualRuntime, World
from tenure.errors import BusyError
from tenure.runtime import Runtime
from tenure.waiting import STORE_WAIT_S, FairLock, Once, Pool


class Scripted(Runtime):
    """No threads. A wait runs the next thing in `meanwhile`, and times out unless that woke it."""

    def __init__(self):
        self.meanwhile = []
        self.spawned = []
        self.timeouts = []

    def signal(self):
        return ScriptedSignal(self)

    def spawn(self, task):
        self.spawned.append(task)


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
    assert lock.acquire(1)
    return lock


def interrupt():
    raise KeyboardInterrupt


def test_a_lock_is_held_by_one_at_a_time(runtime, taken):
    assert not taken.try_acquire()
    taken.release()
    assert taken.try_acquire()
    assert runtime.timeouts == []


@pytest.mark.spec("ROUTE-3")
def test_one_who_timed_out_has_left_the_queue(runtime, taken):
    assert not taken.acquire(7)
    assert runtime.timeouts == [7]
    assert not taken.try_acquire()
    taken.release()
    assert taken.try_acquire()


@pytest.mark.spec("ROUTE-3")
def test_a_lock_goes_to_the_first_in_the_queue_and_never_to_a_newcomer(runtime, taken):
    others = []
    runtime.meanwhile = [
        lambda: others.append(taken.acquire(1)),
        lambda: (taken.release(), others.append(taken.try_acquire())),
    ]
    assert taken.acquire(1)
    assert others == [False, False]


def test_a_lock_that_comes_just_after_the_timeout_is_kept(taken):
    class TooLate(ScriptedSignal):
        def wait(self, timeout):
            taken.release()
            return False

    assert taken.acquire(1, TooLate(None))
    assert not taken.try_acquire()


def test_waking_a_waiter_gives_it_no_lock(runtime, taken):
    wake = runtime.signal()
    runtime.meanwhile = [wake.set]
    assert not taken.acquire(1, wake)


@pytest.mark.parametrize("was_served", [False, True])
def test_an_interrupted_waiter_neither_keeps_nor_frees_the_lock(runtime, taken, was_served):
    runtime.meanwhile = [lambda: (was_served and taken.release(), interrupt())]
    with pytest.raises(KeyboardInterrupt):
        taken.acquire(1)
    assert taken.try_acquire() == was_served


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


def test_map_works_when_no_thread_can_start():
    class Exiting(Scripted):
        def spawn(self, task):
            raise RuntimeError("can't create new thread at interpreter shutdown")

    assert list(Pool(Exiting(), 2).map(str, range(3))) == ["0", "1", "2"]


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

    def add_one(_):
        assert lock.acquire(30)
        seen = count[0]
        runtime.sleep(0.0001)
        count[0] = seen + 1
        lock.release()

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
