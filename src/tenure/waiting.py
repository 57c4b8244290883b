"""The locks and thread pools that tenure needs beyond a mutex.

The standard library has near equivalents, but they use real threads and clocks. These are built on
`Runtime` alone, so that a simulation can run them unchanged in virtual time.

- `FairLock` and `FairSemaphore` are first come, first served, and may be held during a store call.
- `Once` is a future that runs on whichever thread asks first.
- `Pool` is a thread pool that starts its workers on demand, and bounds them for each tenant.
- `CoalescingTask` is background work for which many requests share one run.
- `Timers` starts tasks at set times.

A caller's wait always has a timeout. A thread may also fail to start, at the process's limit or
during exit. So a caller that needs a result runs the `Once` itself if no worker has begun it.

A signal handler may raise inside any of these, on the main thread (STALL-3). It runs as a function
is entered, after a call into C returns, and at the end of a loop's body. So two assignments with no
call between them happen together, and all other cleanup goes through `with_cleanup`.
"""

import contextvars
import math
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import Generic, TypeVar

from tenure.calls import is_interrupt, suppress_failure
from tenure.errors import BusyError, LimitError, TenureError
from tenure.runtime import Runtime, Signal

T = TypeVar("T")
U = TypeVar("U")

Task = Callable[[], object]

STORE_WAIT_S = 120.0
"""The longest that one caller waits for another caller's work on a store."""

_IDLE_S = 1.0
"""How long an idle worker waits for a task before it exits."""

_INTERRUPTED = "the caller who was doing this was interrupted; try again"


def run_and_report(runtime: Runtime, work: Callable[[], object]) -> None:
    """ROUTE-17: run background work and log its failure, so that the calling loop goes on."""
    try:
        work()
    except Exception as error:
        runtime.report_crash(error)


def with_cleanup(work: Callable[[], T], cleanup: Callable[[], object]) -> T:
    """Call `work` and then `cleanup`, even if a signal handler raises at any instant (STALL-3).

    A `finally` is not enough, because the exception may come as the cleanup itself runs. So after
    any exception the cleanup runs again. It must be safe to repeat, and safe whatever part of
    `work` has run.
    """
    try:
        try:
            return work()
        finally:
            cleanup()
    except BaseException:
        cleanup()
        raise


class FairSemaphore:
    """Grants permits in order of arrival. They are numbered from 1, and the lowest free one goes.

    Each caller passes an `owner`, any object that stands for this one use, and is tied to no
    thread. So `release` can be repeated, and is right even for a caller that was interrupted and
    does not know how far it got.
    """

    def __init__(self, runtime: Runtime, permits: int) -> None:
        self._runtime = runtime
        self.lock = runtime.lock()
        """While this mutex is held, no permit changes hands."""
        self.holders: dict[object, int] = {}
        self._permits = permits
        self._waiting: dict[object, Signal] = {}
        self._drained: Signal | None = None
        self._is_closed = False

    def try_acquire(self, owner: object) -> int:
        """The permit that `owner` now has, or 0 if it would have to wait."""
        with self.lock:
            return 0 if self._waiting else self._grant(owner)

    def acquire(self, owner: object, timeout: float, wake: Signal | None = None) -> int:
        """The permit, or 0 if none came in time. Setting `wake` ends the wait early.

        If this raises, `owner` may have a permit or be queued for one, and must call `release`.
        """
        with self.lock:
            if (permit := self.try_acquire(owner)) or self._is_closed:
                return permit
            self._waiting[owner] = wake = wake or self._runtime.signal()
        wake.wait(timeout)
        with self.lock:
            self._waiting.pop(owner, None)
            return self.holders.get(owner, 0)

    def release(self, owner: object) -> None:
        """Give up the permit, or the place in the queue, if `owner` has either."""
        with self.lock:
            self.holders.pop(owner, None)
            if self._waiting or self._drained:
                self._waiting.pop(owner, None)
                self._wake_waiters()

    def run(self, work: Callable[[], T], timeout: float, too_late: Callable[[], Exception]) -> T:
        """Call `work` with a permit held, or raise `too_late()` if none comes."""
        owner = object()

        def with_permit() -> T:
            if not self.acquire(owner, timeout):
                raise too_late()
            return work()

        return with_cleanup(with_permit, partial(self.release, owner))

    def resize(self, permits: int) -> None:
        with self.lock:
            self._permits = permits
            self._wake_waiters()

    def drain(self, timeout: float) -> bool:
        """Grant nothing until `resume`. Returns whether every permit came back in time."""
        with self.lock:
            self._drained = drained = self._drained or self._runtime.signal()
            self._wake_waiters()
        return drained.wait(timeout)

    def resume(self) -> None:
        with self.lock:
            self._drained = None
            self._wake_waiters()

    def close(self) -> None:
        """End every wait for a permit, now and from now on."""
        with self.lock:
            self._is_closed = True
            for wake in self._waiting.values():
                wake.set()

    def _grant(self, owner: object) -> int:
        if self._drained or len(self.holders) >= self._permits:
            return 0
        permit = 1
        while permit in self.holders.values():
            permit += 1
        self.holders[owner] = permit
        return permit

    def _wake_waiters(self) -> None:
        """Pass the free permits on. If this is interrupted, the next call finishes the job."""
        if self._drained and not self.holders:
            self._drained.set()
        while self._waiting:
            owner = next(iter(self._waiting))
            if not (owner in self.holders or self._grant(owner)):
                return
            self._waiting[owner].set()
            del self._waiting[owner]


class FairLock(FairSemaphore):
    """A `FairSemaphore` with one permit. It is not reentrant."""

    def __init__(self, runtime: Runtime) -> None:
        super().__init__(runtime, 1)


class Once(Generic[T]):
    """A call that runs once, with its creator's context variables. Many can wait for the result."""

    _value: T

    def __init__(self, runtime: Runtime, call: Callable[[], T]) -> None:
        self._call = call
        self._context = contextvars.copy_context()
        self._start = FairLock(runtime)
        self._done = runtime.signal()
        # An interrupt is for its own thread alone, so waiters get this unless the call ends.
        self._error: Exception | None = BusyError(_INTERRUPTED)

    def run(self) -> None:
        """Run the call here, unless it has begun elsewhere.

        An interrupt may end it before the call's first line, and so before any `try` in the call.
        """
        owner = object()

        def call() -> None:
            if self._start.try_acquire(owner):
                try:
                    self._value, self._error = self._context.run(self._call), None
                except Exception as error:
                    if is_interrupt(error):
                        raise
                    self._error = error

        def end() -> None:
            if owner in self._start.holders:
                self._done.set()

        with_cleanup(call, end)

    def ends_within(self, timeout: float) -> bool:
        return self._done.wait(timeout)

    def wait(self, timeout: float = STORE_WAIT_S) -> None:
        """Return once the call has ended, whether it succeeded or raised."""
        if not self.ends_within(timeout):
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
    """Runs tasks on worker threads, which start on demand and exit when idle.

    Each task has a `key`, such as its tenant. The tasks of one key start in order of arrival, and
    at most `size` of them run at once. They never wait for those of another key (STALL-1).
    """

    def __init__(self, runtime: Runtime, size: int) -> None:
        self._runtime = runtime
        self._size = size
        self._lock = runtime.lock()
        self._queued: dict[Hashable, deque[Task]] = {}
        self._running: dict[Hashable, int] = {}
        self._idle: list[Signal] = []
        self._workers: set[object] = set()
        self._closed = False

    def backlog(self, key: Hashable = None) -> int:
        """How many tasks wait for a worker."""
        return len(self._queued.get(key, ()))

    def is_full(self, key: Hashable = None) -> bool:
        """Whether some task of this key must wait for another to end."""
        with self._lock:
            return self._running.get(key, 0) + self.backlog(key) > self._size

    def submit(self, task: Task, key: Hashable = None) -> None:
        """Queue a task, which must handle its own errors.

        If this is interrupted, the task may stay queued until the next `submit` or `ensure_worker`.
        """
        with self._lock:
            if key in self._queued:
                self._queued[key].append(task)
            else:
                self._queued[key] = deque([task])
            if not self.is_full(key):
                self._find_worker()

    def submit_or_refuse(self, task: Task, key: Hashable = None) -> None:
        """`submit`, but raise if no worker can start. For a caller that cannot run the task."""
        with self._lock:
            self.submit(task, key)
            if not self.ensure_worker():
                self.withdraw(task, key)
                raise LimitError("no thread can be started; raise the process's limit of threads")

    def withdraw(self, task: Task, key: Hashable = None) -> bool:
        """Take a task back unless it has begun. Returns whether it will never run."""
        with self._lock:
            if task not in (queue := self._queued.get(key, deque())):
                return False
            if len(queue) == 1:
                del self._queued[key]
            else:
                queue.remove(task)
            return True

    def ensure_worker(self) -> bool:
        """If a task lacks only a free worker, try to start one. Returns whether there is any."""
        with self._lock:
            if len(self._workers) <= sum(self._running.values()) and self._ready():
                self._find_worker()
            return bool(self._workers)

    def map(
        self,
        call: Callable[[T], U],
        items: Iterable[T],
        timeout: float = STORE_WAIT_S,
        key: Hashable = None,
    ) -> Iterator[U]:
        """`call` of each item, in order, with at most `size` under way or waiting to be taken."""
        ahead: deque[Once[U]] = deque()
        for item in items:
            once = Once(self._runtime, partial(call, item))
            # The first call is not queued, because this thread will run it in `collect`.
            if ahead:
                self.submit(once.run, key)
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

    def _ready(self) -> tuple[Hashable, Task] | None:
        """The first task that may start, with its key."""
        for key, queue in self._queued.items():
            if self._running.get(key, 0) < self._size:
                return key, queue[0]
        return None

    def _find_worker(self) -> None:
        if self._idle:
            self._idle.pop().set()
        elif len(self._workers) < self._size * len(self._queued.keys() | self._running.keys()):
            # No thread can start during exit or at the process's limit. The task then stays queued,
            # and whoever needs its outcome runs it.
            worker = object()
            with suppress_failure(RuntimeError):
                self._runtime.spawn(partial(self._work, worker))
                self._workers.add(worker)

    def _work(self, worker: object) -> None:
        while job := self._next(worker):
            key, task = job
            run_and_report(self._runtime, task)
            with self._lock:
                self._running[key] -= 1
                if not self._running[key]:
                    del self._running[key]
            del job, key, task  # an idle worker must not keep the task's data alive

    def _next(self, worker: object) -> tuple[Hashable, Task] | None:
        """The next task and its key, or None if this worker should exit."""
        may_wait = True
        while True:
            with self._lock:
                self._workers.add(worker)  # whoever started it may have been interrupted
                if job := self._ready():
                    key, task = job
                    self.withdraw(task, key)
                    self._running[key] = self._running.get(key, 0) + 1
                    return job
                if self._closed or not may_wait:
                    self._workers.discard(worker)
                    return None
                wake = self._runtime.signal()
                self._idle.append(wake)
            may_wait = wake.wait(_IDLE_S)
            with self._lock, suppress(ValueError):
                self._idle.remove(wake)


class CoalescingTask:
    """Background work that runs on request, never twice at once.

    All requests that arrive during a run share the next one. A `TenureError` from the work is
    dropped, so the work must report its own failures. `key` is its key in the pool.
    """

    def __init__(
        self, runtime: Runtime, pool: Pool, work: Callable[[], None], key: Hashable = None
    ) -> None:
        self._pool = pool
        self._work = work
        self._key = key
        self._lock = runtime.lock()
        self._requests = 0
        self._is_running = False

    def request(self) -> bool:
        """Make sure that a run starts after this call. False if no worker could be started yet."""
        with self._lock:
            # Counted last, or an interrupt could leave a request that no run will ever serve.
            if not self._requests:
                self._pool.submit(self._run, self._key)
            self._requests += 1
            return self._pool.ensure_worker()

    def _run(self) -> None:
        with self._lock:
            if self._is_running or not self._requests:
                return  # the request that queued this run was interrupted
            self._is_running, served = True, self._requests
        try:
            with suppress(TenureError):
                self._work()
        finally:
            with self._lock:
                self._is_running = False
                self._requests -= served
                if self._requests:
                    self._pool.submit(self._run, self._key)


class Timers:
    """Starts tasks at set times, on one thread that exists only while some are set.

    A task must not wait, as it would make the others late.
    """

    def __init__(self, runtime: Runtime, pool: Pool) -> None:
        self._runtime = runtime
        self._lock = runtime.lock()
        self._due: dict[Task, float] = {}
        self._wake = runtime.signal()
        self._wake_at = math.inf
        self._was_used = False
        self._watcher = CoalescingTask(runtime, pool, self._watch, self)

    def set(self, task: Task, at: float) -> None:
        """Run `task` once the runtime's monotonic clock reaches `at`, unless it is cancelled."""
        with self._lock:
            self._due[task] = at
            self._was_used = True
            if at < self._wake_at:
                self._wake.set()
                self._watcher.request()
                self._wake_at = at

    def cancel(self, task: Task) -> None:
        with self._lock:
            self._due.pop(task, None)

    def _watch(self) -> None:
        while True:
            with self._lock:
                now = self._runtime.monotonic()
                ready = [task for task, at in self._due.items() if at <= now]
                for task in ready:
                    del self._due[task]
                # Stay while timers come and go, as waking this thread for each would be slow.
                stays, self._was_used = self._due or self._was_used, False
                wake_at = min([now + _IDLE_S, *self._due.values()]) if stays else math.inf
                self._wake_at = wake_at
                self._wake = wake = self._runtime.signal()
            while ready:
                run_and_report(self._runtime, ready.pop())
            if wake_at == math.inf:
                return
            wake.wait(wake_at - now)
