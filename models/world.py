"""A `Runtime` with no threads and no real time, so that tests of races and timers are exact.

Tasks are greenlets. One runs until it waits; when all wait, the clock jumps to the next timeout.
The test itself is one of them. A task may also be preempted, but then no time passes.
"""

import asyncio
import heapq
import itertools
import math
from collections import deque

from greenlet import getcurrent, greenlet

from models.virtual_network import VirtualNetwork
from tenure import Runtime

START_MS = 1_800_000_000_000
MAX_SWITCHES = 300_000


class Stuck(BaseException):
    """The code under test spins, or waits with a mutex held."""


class World:
    """The virtual clock and the scheduler of all tasks, one of which is the test itself."""

    def __init__(self):
        self.now = 0.0
        self.locks_held = 0
        """How many mutexes the running task holds."""
        self.tasks = set()
        self.crashes = []
        self.acceptors = {}
        """The listening sockets, by host and port."""
        self._main = getcurrent()
        self._ready = deque()
        self._preempted = []
        self._timers = []
        self._order = itertools.count()
        self._switches = 0

    @property
    def is_in_a_task(self):
        return getcurrent() in self.tasks

    def allow(self, switches):
        """Raise `Stuck` after this many more task switches, as the code is then spinning."""
        self._switches = MAX_SWITCHES - switches

    def sleep(self, seconds):
        """Let time pass, and everything happen that is due by then."""
        VirtualSignal(self).wait(seconds)
        self.settle()

    def settle(self):
        """Let every task run that can without time passing."""
        while self._ready or self._preempted or self._is_a_timer_due():
            self.preempt(math.inf)

    def start(self, call, *args, **kwargs):
        """Run a call beside the test, until it ends or waits."""
        task = VirtualTask(self, lambda: call(*args, **kwargs))
        self.settle()
        return task

    def spawn(self, call):
        def run(*_):  # a task that ends hands its result to the next
            try:
                call()
            except Exception as error:
                self.crashes.append(error)
            self.tasks.discard(task)
            task.parent = self._next()

        task = greenlet(run, self._main)
        self.tasks.add(task)
        self._ready.append(task)

    def park(self, waiter, timeout):
        """Suspend this task until `wake(waiter)` or the timeout.

        A waiter is a list of that task.
        """
        if self.locks_held:
            raise Stuck("waiting with a mutex held")
        heapq.heappush(self._timers, (self.now + max(timeout, 0), next(self._order), waiter))
        self.suspend()

    def preempt(self, rank):
        """Suspend this task until every other one waits, or is preempted with a higher rank."""
        heapq.heappush(self._preempted, (rank, next(self._order), getcurrent()))
        self.suspend()

    def suspend(self):
        """Run other tasks until this one is next."""
        self._switches += 1
        if self._switches > MAX_SWITCHES:
            raise Stuck("too many switches")
        following = self._next()
        if following is getcurrent():
            return
        # What belongs to a thread must not show in the next task.
        locks_held, self.locks_held = self.locks_held, 0
        if loop := asyncio._get_running_loop():
            asyncio._set_running_loop(None)
        following.switch()
        self.locks_held = locks_held
        if loop:
            asyncio._set_running_loop(loop)

    def wake(self, waiter):
        if waiter:
            self._ready.append(waiter.pop())

    def _is_a_timer_due(self):
        return self._timers and self._timers[0][0] <= self.now

    def _next(self):
        while not self._ready:
            if self._preempted and not self._is_a_timer_due():
                return heapq.heappop(self._preempted)[-1]
            due, _, waiter = heapq.heappop(self._timers)
            if waiter:
                self.now = max(self.now, due)
                self.wake(waiter)
        return self._ready.popleft()


class VirtualSignal:
    """Like `threading.Event`, in virtual time."""

    def __init__(self, world):
        self._world = world
        self._waiters = []
        self.is_set = False

    def set(self):
        self.is_set = True
        for waiter in self._waiters:
            self._world.wake(waiter)

    def wait(self, timeout):
        if not self.is_set:
            waiter = [getcurrent()]
            self._waiters.append(waiter)
            self._world.park(waiter, timeout)
            self._waiters.remove(waiter)
        return self.is_set


class VirtualTask:
    """A call that runs as a task of the world, and keeps its result or its error."""

    def __init__(self, world, call):
        self._ended = VirtualSignal(world)
        self._value = self.error = None
        world.spawn(lambda: self._run(call))

    def _run(self, call):
        try:
            self._value = call()
        except Exception as error:
            self.error = error
        self._ended.set()

    @property
    def done(self):
        return self._ended.is_set

    def result(self):
        assert self._ended.wait(1000), "the task never ended"
        if self.error:
            raise self.error
        return self._value


class _VirtualLock:
    """A reentrant mutex. Only a holder that was preempted makes anybody wait for it."""

    def __init__(self, world):
        self._world = world
        self._holder = None
        self._depth = 0
        self._waiters = []

    def __enter__(self):
        task = getcurrent()
        while self._depth and self._holder is not task:
            self._waiters.append([task])
            self._world.suspend()
        self._holder = task
        self._depth += 1
        self._world.locks_held += 1

    def __exit__(self, *_):
        self._world.locks_held -= 1
        self._depth -= 1
        if not self._depth:
            self._holder = None
            while self._waiters:
                self._world.wake(self._waiters.pop(0))


class VirtualRuntime(Runtime, VirtualNetwork):
    """The `Runtime` of one machine in a world. Its clocks can be shifted or frozen."""

    def __init__(self, world):
        self.world = world
        self.skew = 0.0
        """Added to both clocks. Raising it is a pause that no timer has noticed yet."""
        self.frozen_at = None
        self.exit_tasks = []
        self.streams = []

    def freeze_clock(self):
        self.frozen_at = self.monotonic()

    def monotonic(self):
        return self.world.now + self.skew if self.frozen_at is None else self.frozen_at

    def wall_ms(self):
        return START_MS + round(self.monotonic() * 1000)

    def sleep(self, seconds):
        VirtualSignal(self.world).wait(seconds)

    def lock(self):
        return _VirtualLock(self.world)

    def signal(self):
        return VirtualSignal(self.world)

    def spawn(self, task):
        self.world.spawn(task)

    def report_crash(self, error):
        self.world.crashes.append(error)

    def at_exit(self, task):
        self.exit_tasks.append(task)
        return lambda: self.exit_tasks.remove(task)
