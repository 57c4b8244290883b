"""The locks and thread pools that tenure needs beyond a mutex.

The standard library has near equivalents, but they use real threads and clocks. These are built on
`Runtime` alone, so that a simulation can run them unchanged in virtual time.

- `FairLock` is a first-come, first-served lock, which may be held during a store call.
- `Once` is a future that runs on whichever thread asks first.
- `Pool` is a thread pool that starts its workers on demand.
- `CoalescingTask` is background work for which many requests share one run.

A caller's wait always has a timeout. A thread may also fail to start, at the process's limit or
during exit. So a caller that needs a result runs the `Once` itself if no worker has begun it.
"""

import contextvars
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import Generic, TypeVar

from tenure.errors import BusyError, LimitError, TenureError
from tenure.runtime import Runtime, Signal

T = TypeVar("T")
U = TypeVar("U")

STORE_WAIT_S = 120.0
"""The longest that one caller waits for another caller's work on a store."""

_IDLE_S = 1.0
"""How long an idle worker waits for a task before it exits."""


def run_and_report(runtime: Runtime, work: Callable[[], object]) -> None:
    """ROUTE-17: run background work and log its failure, so that the calling loop goes on."""
    try:
        work()
    except Exception as error:
        runtime.report_crash(error)


class FairLock:
    """A lock granted in order of arrival. It is not reentrant, and any thread may release it."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._lock = runtime.lock()
        self._taken = False
        self._waiting: list[Signal] = []

    def try_acquire(self) -> bool:
        with self._lock:
            was_free, self._taken = not self._taken, True
            return was_free

    def acquire(self, timeout: float, wake: Signal | None = None) -> bool:
        """Whether the lock was acquired in time. Setting `wake` ends the wait early."""
        with self._lock:
            if not self._taken:
                self._taken = True
                return True
            wake = wake or self._runtime.signal()
            self._waiting.append(wake)
        try:
            wake.wait(timeout)
        except BaseException:
            if self._was_granted(wake):
                self.release()
            raise
        return self._was_granted(wake)

    def _was_granted(self, wake: Signal) -> bool:
        """Whether `release` passed the lock to this waiter. If not, the waiter leaves the queue."""
        with self._lock:
            if wake in self._waiting:
                self._waiting.remove(wake)
                return False
            return True

    def release(self) -> None:
        with self._lock:
            if self._waiting:
                # The lock stays taken and passes to the first waiter, so nobody can jump the queue.
                self._waiting.pop(0).set()
            else:
                self._taken = False


class Once(Generic[T]):
    """A call that runs once, with its creator's context variables. Many can wait for the result."""

    _value: T

    def __init__(self, runtime: Runtime, call: Callable[[], T]) -> None:
        self._call = call
        self._context = contextvars.copy_context()
        self._start = FairLock(runtime)
        self._done = runtime.signal()
        self._error: Exception | None = None

    def run(self) -> None:
        """Run the call here, unless it has begun elsewhere."""
        if not self._start.try_acquire():
            return
        try:
            self._value = self._context.run(self._call)
        except Exception as error:
            self._error = error
        except BaseException:
            # An interrupt such as Ctrl-C is for this thread alone, so waiters get another error.
            self._error = BusyError("the caller who was doing this was interrupted; try again")
            raise
        finally:
            self._done.set()

    def wait(self, timeout: float = STORE_WAIT_S) -> None:
        """Return once the call has ended, whether it succeeded or raised."""
        if not self._done.wait(timeout):
            raise BusyError(f"work on a store is still under way after {timeout:g} s; try again")

    def result(self, timeout: float = STORE_WAIT_S) -> T:
        self.wait(timeout)
        if self._error is not None:
            raise self._error
        return self._value

    def collect(self, timeout: float) -> T:
        """Run the call or wait for it, and hand over the result. Only one caller may do this."""
        self.run()  # do not wait for a worker, as all of them may be busy or waiting too
        value = self.result(timeout)
        del self._value  # a busy pool's queue may keep this object alive for a long time
        return value


class Pool:
    """Runs tasks in order of arrival on at most `size` worker threads, which exit when idle."""

    def __init__(self, runtime: Runtime, size: int) -> None:
        self._runtime = runtime
        self._size = size
        self._lock = runtime.lock()
        self._tasks: deque[Callable[[], object]] = deque()
        self._idle: list[Signal] = []
        self._workers = 0
        self._closed = False

    def backlog(self) -> int:
        """How many tasks wait for a worker."""
        return len(self._tasks)

    def submit(self, task: Callable[[], object]) -> None:
        """Queue a task, which must handle its own errors."""
        with self._lock:
            self._tasks.append(task)
            if self._idle:
                self._idle.pop().set()
            elif self._workers < self._size:
                self._add_worker()

    def submit_or_refuse(self, task: Callable[[], object]) -> None:
        """`submit`, but raise if no worker can start. For a caller that cannot run the task."""
        with self._lock:
            self.submit(task)
            if not self._workers:
                self._tasks.pop()
                raise LimitError("no thread can be started; raise the process's limit of threads")

    def ensure_worker(self) -> bool:
        """If tasks are queued with no worker, try to start one. Returns whether there is one."""
        with self._lock:
            if self._tasks and not self._workers:
                self._add_worker()
            return self._workers > 0

    def map(
        self, call: Callable[[T], U], items: Iterable[T], timeout: float = STORE_WAIT_S
    ) -> Iterator[U]:
        """`call` of each item, in order, with at most `size` under way or waiting to be taken."""
        ahead: deque[Once[U]] = deque()
        for item in items:
            once = Once(self._runtime, partial(call, item))
            # The first call is not queued, because this thread will run it in `collect`.
            if ahead:
                self.submit(once.run)
            ahead.append(once)
            if len(ahead) == self._size:
                yield ahead.popleft().collect(timeout)
        while ahead:
            yield ahead.popleft().collect(timeout)

    def close(self) -> None:
        """Let workers exit as soon as nothing is queued."""
        with self._lock:
            self._closed = True
            while self._idle:
                self._idle.pop().set()

    def _add_worker(self) -> None:
        # No thread can start during exit or at the process's limit. The task then stays queued, and
        # whoever needs its outcome runs it.
        with suppress(RuntimeError):
            self._runtime.spawn(self._work)
            self._workers += 1

    def _work(self) -> None:
        while task := self._next():
            run_and_report(self._runtime, task)
            del task  # an idle worker must not keep the task's data alive

    def _next(self) -> Callable[[], object] | None:
        """The next task, or None if this worker should exit."""
        may_wait = True
        while True:
            with self._lock:
                if self._tasks:
                    return self._tasks.popleft()
                if self._closed or not may_wait:
                    self._workers -= 1
                    return None
                wake = self._runtime.signal()
                self._idle.append(wake)
            may_wait = wake.wait(_IDLE_S)
            with self._lock, suppress(ValueError):
                self._idle.remove(wake)


class CoalescingTask:
    """Background work that runs on request, never twice at once.

    All requests that arrive during a run share the next one. A `TenureError` from the work is
    dropped, so the work must report its own failures.
    """

    def __init__(self, runtime: Runtime, pool: Pool, work: Callable[[], None]) -> None:
        self._pool = pool
        self._work = work
        self._lock = runtime.lock()
        self._requests = 0

    def request(self) -> bool:
        """Make sure that a run starts after this call. False if no worker could be started yet."""
        with self._lock:
            self._requests += 1
            if self._requests == 1:
                self._pool.submit(self._run)
            return self._pool.ensure_worker()

    def _run(self) -> None:
        served = self._requests
        try:
            with suppress(TenureError):
                self._work()
        finally:
            with self._lock:
                self._requests -= served
                if self._requests:
                    self._pool.submit(self._run)
