"""The asyncio side (ROUTE-10). It runs the same steps as blocking callers, and only waits its way.

Whatever could block on a store or a lock runs on a thread. A thread cannot be stopped, so a
cancelled caller first waits for the step under way to end, and only then raises.
"""

import asyncio
import contextvars
import inspect
import math
from collections.abc import Awaitable, Callable, Hashable
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any, Generic, TypeVar

from tenure.copies.log import earlier_flush_error
from tenure.errors import BusyError, FencedError, TenureError
from tenure.ids import TenantKey
from tenure.ledger.connection import Connection
from tenure.replica.commit import GENERATORS, Commit, generator_error
from tenure.replica.crowd import CrowdLimit
from tenure.replica.handle import Handle
from tenure.replica.services import Services
from tenure.waiting import STORE_WAIT_S, Pool

T = TypeVar("T")

_CANCELLED = "the call was cancelled"

SHARED_FLUSH_S = 2.0
"""How long a task waits for a shared flush, which another tenant may have stalled (STALL-1)."""

THREAD_START_S = 1.0
"""The least time that a call gets to start, when it lacks nothing but a thread."""


class AsyncCommitQueue:
    """The asyncio driver of the commit protocol (commit.py), for one tenant on one event loop.

    Tasks queue here, on the loop, and not on threads. `width` of them work at once: one for
    transactions, and more for reads. `pool` has the threads for plain work.
    """

    def __init__(self, handle: Handle, pool: Pool, width: int) -> None:
        self.loop = asyncio.get_running_loop()
        self._handle = handle
        self._services = handle.services
        self._pool = pool
        self._places = asyncio.Semaphore(width)
        self._working: set[Commit] = set()

    async def run(self, commit: Commit, work: Callable[[Connection], Any]) -> Any:
        try:
            try:
                commit.admit()
                result = await self._work_and_commit(commit, work)
            except BaseException as error:
                await self._end(commit, error)
                raise
            await self._end(commit, None)
        except BaseException:
            commit.discard()
            raise
        return result

    async def _work_and_commit(self, commit: Commit, work: Callable[[Connection], Any]) -> Any:
        """Steps 2 to 5. `async def` work stays on the loop if the lock is free."""
        now = self.loop.time
        deadline = now() + commit.time_left()
        give_up_at = min(deadline, now() + self._services.settings.busy_timeout)
        # Yield once, or a loop of calls that never have to wait would starve the other tasks.
        await asyncio.sleep(0)
        try:
            async with asyncio.timeout_at(give_up_at if self._places.locked() else None):
                await self._places.acquire()
        except TimeoutError:
            raise commit.lock_wait_error() from None
        self._working.add(commit)
        # TIME-2: work that sleeps past its deadline loses its place here, as it loses the lock.
        timer = deadline < math.inf and self.loop.call_at(deadline, self._leave_place, commit)
        try:
            if inspect.iscoroutinefunction(work) and commit.try_lock():
                pending = work(commit.begin_block())
            else:
                pending = await self._begin_on_a_thread(commit, work, give_up_at)
                if not inspect.isawaitable(pending):
                    return pending
                # The rest of the work runs in this task, so the lock is now this task's.
                commit.take_ownership()
            return _commit_result(commit, await pending)
        finally:
            self._leave_place(commit)
            commit.unlock()
            if timer:
                timer.cancel()

    def _leave_place(self, commit: Commit) -> None:
        if commit in self._working:
            self._working.remove(commit)
            self._places.release()

    async def _begin_on_a_thread(
        self, commit: Commit, work: Callable[[Connection], Any], give_up_at: float
    ) -> Any:
        """Wait for the lock and call `work`. Commit too, unless it returned something to await."""
        wake = self._services.runtime.signal()
        results = []

        def begin() -> None:
            results.append(work(commit.begin_block(give_up_at - self.loop.time(), wake)))
            if not inspect.isawaitable(results[0]):
                _commit_result(commit, results[0])
                commit.unlock()  # already here, so that a busy loop does not keep the lock held

        def cancel() -> None:
            commit.refuse(FencedError(_CANCELLED))
            wake.set()
            call.withdraw(commit.lock_wait_error)

        call = ThreadCall(self._pool, self._handle, begin)
        call.must_start_within(give_up_at - self.loop.time(), commit.lock_wait_error)
        try:
            await call.result(cancel)
        except asyncio.CancelledError:
            for coroutine in filter(inspect.iscoroutine, results):
                coroutine.close()  # or Python would warn that it was never awaited
            raise
        return results[0]

    async def _end(self, commit: Commit, error: BaseException | None) -> None:
        """Steps 6 and 7, as in `Commit.end`, with a wait that leaves the loop free."""
        try:
            if commit.must_wait():
                await self._wait_durable(commit, acknowledge=error is None)
            if error is None:
                commit.check_fence()
        except BaseException as failure:
            commit.conclude(error, failure)
        else:
            commit.conclude(error, None)

    async def _wait_durable(self, commit: Commit, *, acknowledge: bool) -> None:
        """Join a shared flush if there is one, and else call `commit.wait_durable` on a thread."""
        batcher, log = self._services.batcher, self._handle.log
        cancellations = []
        if batcher and commit.must_flush() and log.can_share_flush():
            shared = batcher.join(log, min(SHARED_FLUSH_S, commit.time_left()))
            cancellations = await _wait_uncancellable(shared.wait)
        try:
            if commit.must_wait():
                wait_durable = partial(commit.wait_durable, acknowledge=acknowledge)
                call = ThreadCall(self._services.flushes, self._handle, wait_durable)
                call.must_start_within(STORE_WAIT_S, earlier_flush_error)
                call.must_end_within(commit.time_left(), commit.give_up_waiting)
                await call.result()
        finally:
            if cancellations:
                raise cancellations[0]


def _commit_result(commit: Commit, result: T) -> T:
    if type(result) in GENERATORS:
        raise generator_error()
    commit.commit_locally()
    return result


class SingleFlight:
    """Lets the tasks of a loop that make the same blocking call share it, and so one thread."""

    def __init__(self, services: Services) -> None:
        self._services = services
        self._under_way: dict[Hashable, asyncio.Task[Any]] = {}

    async def call(self, key: Hashable, variant: Hashable, call: Callable[[], T]) -> T:
        """`offload`. A cancelled caller leaves at once, and the call goes on for the others."""
        name = asyncio.get_running_loop(), key, variant
        if name not in self._under_way:
            task = self._under_way[name] = asyncio.create_task(offload(self._services, call, key))
            task.add_done_callback(partial(self._ended, name))
        result: T = await asyncio.shield(self._under_way[name])
        return result

    def _ended(self, name: Hashable, task: asyncio.Task[Any]) -> None:
        del self._under_way[name]
        if not task.cancelled():
            task.exception()  # marks it as seen, in case every caller has left


async def offload(services: Services, call: Callable[[], T], key: Hashable) -> T:
    """Run `call` on a thread. A cancellation is raised only once the call has ended.

    It queues behind calls with the same `key` for at most `busy_timeout`. One whose key is a
    tenant's name, such as an open, first takes its turn in any crowd of those (STALL-1).
    """
    services.fork_guard.check()
    patience = services.settings.busy_timeout
    crowd = services.crowds.setdefault(asyncio.get_running_loop(), CrowdLimit())
    async with crowd.admitted(patience) if isinstance(key, TenantKey) else nullcontext():
        on_a_thread = ThreadCall(services.async_calls, key, call)
        on_a_thread.must_start_within(patience, _no_thread_error)
        return await on_a_thread.result()


def _no_thread_error() -> BusyError:
    return BusyError("earlier calls kept this one from starting within busy_timeout; try again")


class ThreadCall(Generic[T]):
    """A blocking call that a task has put in a pool, under `key`, and awaits."""

    def __init__(self, pool: Pool, key: Hashable, call: Callable[[], T]) -> None:
        self._pool = pool
        self._key = key
        self._call = call
        self._context = contextvars.copy_context()
        self._loop = asyncio.get_running_loop()
        self._ended = asyncio.Event()
        self._timers: list[asyncio.TimerHandle] = []
        self._results: list[T] = []
        self._errors: list[BaseException] = []
        pool.submit_or_refuse(self._run, key)

    def must_start_within(self, seconds: float, error: Callable[[], TenureError]) -> None:
        """Give up on the call if it is then still queued."""
        if not self._pool.is_full(self._key):
            seconds = max(seconds, THREAD_START_S)
        self._timers.append(self._loop.call_later(seconds, self.withdraw, error))

    def must_end_within(self, seconds: float, error: Callable[[], TenureError]) -> None:
        """Give up on the call if it has not ended by then. Once begun, it goes on unwatched."""

        def give_up() -> None:
            self._pool.withdraw(self._run, self._key)
            self._fail(error)

        if seconds < math.inf:
            self._timers.append(self._loop.call_later(seconds, give_up))

    def withdraw(self, error: Callable[[], TenureError]) -> None:
        """Unless the call has begun, fail it with `error()`."""
        if self._pool.withdraw(self._run, self._key):
            self._fail(error)

    async def result(self, on_cancel: Callable[[], None] | None = None) -> T:
        """A cancellation is raised only once the call has ended. `on_cancel` may hurry that."""
        cancellations = await _wait_uncancellable(self._ended.wait, on_cancel)
        for timer in self._timers:
            timer.cancel()
        for error in [*cancellations, *self._errors]:
            raise error
        return self._results[0]

    def _fail(self, error: Callable[[], TenureError]) -> None:
        if not self._results:
            self._errors.append(error())
            self._ended.set()

    def _run(self) -> None:
        try:
            self._results.append(self._context.run(self._call))
        except BaseException as error:
            self._errors.append(error)
        with suppress(RuntimeError):  # the loop was closed meanwhile
            self._loop.call_soon_threadsafe(self._ended.set)


async def _wait_uncancellable(
    wait: Callable[[], Awaitable[object]], on_cancel: Callable[[], None] | None = None
) -> list[asyncio.CancelledError]:
    """Wait to the end, and return the cancellations that came meanwhile for the caller to raise."""
    cancellations: list[asyncio.CancelledError] = []
    while True:
        try:
            await wait()
            return cancellations
        except asyncio.CancelledError as error:
            cancellations.append(error)
            if on_cancel:
                on_cancel()
