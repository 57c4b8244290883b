"""The asyncio side (ROUTE-10). It runs the same steps as blocking callers, and only waits its way.

Whatever could block on a store or a lock runs on a thread. A thread cannot be stopped, so a
cancelled caller first waits for the step under way to end, and only then raises.
"""

import asyncio
import contextvars
import inspect
from collections.abc import Awaitable, Callable, Hashable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from tenure.ledger.connection import Connection
from tenure.replica.commit import Commit
from tenure.replica.handle import Handle
from tenure.replica.services import Services
from tenure.replica.transaction_lock import lock_timeout_error
from tenure.waiting import Pool

T = TypeVar("T")


class AsyncCommitQueue:
    """The asyncio driver of the commit protocol (commit.py), for one tenant on one event loop.

    Tasks queue here, on the loop, and not on threads. So however many of them wait, a tenant needs
    at most two threads: one for the work of a transaction, and one for a flush.
    """

    def __init__(self, handle: Handle) -> None:
        self.loop = asyncio.get_running_loop()
        self._handle = handle
        self._services = handle.services
        self._working = asyncio.Semaphore()  # unlike a Lock, it is `locked` if `acquire` would wait
        self._flushing = asyncio.Lock()

    async def run(self, work: Callable[[Connection], Any], strict: bool) -> Any:
        commit = Commit(self._handle, strict)
        try:
            result = await self._work_and_commit(commit, work)
        except BaseException as error:
            await self._end(commit, error)
            raise
        await self._end(commit, None)
        return result

    async def _work_and_commit(self, commit: Commit, work: Callable[[Connection], Any]) -> Any:
        """Steps 2 to 5. `async def` work stays on the loop if the lock is free."""
        self._handle.transaction_lock.refuse_own_await()
        deadline = self.loop.time() + self._services.settings.busy_timeout
        # Yield once, or a loop of calls that never have to wait would starve the other tasks.
        await asyncio.sleep(0)
        try:
            async with asyncio.timeout_at(deadline if self._working.locked() else None):
                await self._working.acquire()
        except TimeoutError:
            raise lock_timeout_error() from None
        try:
            if inspect.iscoroutinefunction(work) and commit.try_lock():
                pending = work(commit.begin_block())
            else:
                pending = await self._begin_on_a_thread(commit, work, deadline - self.loop.time())
                if not inspect.isawaitable(pending):
                    return pending
                # The rest of the work runs in this task, so the lock is now this task's.
                self._handle.transaction_lock.set_owner()
            result = await pending
            commit.commit_locally()
            return result
        finally:
            self._working.release()
            commit.unlock()

    async def _begin_on_a_thread(
        self, commit: Commit, work: Callable[[Connection], Any], timeout: float
    ) -> Any:
        """Wait for the lock and call `work`. Commit too, unless it returned something to await."""
        wake = self._services.runtime.signal()
        results = []

        def begin() -> None:
            results.append(work(commit.begin_block(timeout, wake)))
            if not inspect.isawaitable(results[0]):
                commit.commit_locally()
                commit.unlock()  # already here, so that a busy loop does not keep the lock held

        def cancel() -> None:
            commit.cancel()
            wake.set()

        try:
            await _run_on(self._services.async_work, begin, cancel)
        except asyncio.CancelledError:
            for coroutine in filter(inspect.iscoroutine, results):
                coroutine.close()  # or Python would warn that it was never awaited
            raise
        return results[0]

    async def _end(self, commit: Commit, error: BaseException | None) -> None:
        """Steps 6 and 7, as in `Commit.end`, with a wait that leaves the loop free."""
        try:
            await self._wait_durable(commit, acknowledge=error is None)
        except BaseException as failure:
            commit.conclude(error, failure)
        else:
            commit.conclude(error, None)

    async def _wait_durable(self, commit: Commit, *, acknowledge: bool) -> None:
        """Call `commit.wait_durable`: on a thread if it would block, and otherwise right here."""
        wait_durable = partial(commit.wait_durable, acknowledge=acknowledge)
        if not commit.must_wait():
            return wait_durable()
        cancellations = await _wait_uncancellable(self._flushing.acquire)
        try:
            batcher, log = self._services.batcher, self._handle.log
            if batcher and commit.must_flush() and log.can_share_flush():
                cancellations += await _wait_uncancellable(batcher.join(log).wait)
            # Usually the shared flush, or that of the task before, has stored this commit too.
            if commit.must_wait():
                await _run_on(self._services.flushes, wait_durable)
            else:
                wait_durable()
        finally:
            self._flushing.release()
            if cancellations:
                raise cancellations[0]


class SingleFlight:
    """Lets the tasks of a loop that make the same blocking call share it, and so one thread."""

    def __init__(self, services: Services) -> None:
        self._services = services
        self._under_way: dict[Hashable, asyncio.Task[Any]] = {}

    async def call(self, name: Hashable, call: Callable[[], T]) -> T:
        """A cancelled caller leaves at once, and the call goes on for the others."""
        name = asyncio.get_running_loop(), name
        if name not in self._under_way:
            task = self._under_way[name] = asyncio.create_task(offload(self._services, call))
            task.add_done_callback(partial(self._ended, name))
        result: T = await asyncio.shield(self._under_way[name])
        return result

    def _ended(self, name: Hashable, task: asyncio.Task[Any]) -> None:
        del self._under_way[name]
        if not task.cancelled():
            task.exception()  # marks it as seen, in case every caller has left


async def offload(services: Services, call: Callable[[], T]) -> T:
    """Run `call` on a thread. A cancellation is raised only once the call has ended."""
    services.fork_guard.check()
    return await _run_on(services.async_calls, call)


async def _run_on(
    pool: Pool, call: Callable[[], T], on_cancel: Callable[[], None] | None = None
) -> T:
    """`offload`, on a given pool. `on_cancel` may hurry the call to its end."""
    loop, context = asyncio.get_running_loop(), contextvars.copy_context()
    ended = asyncio.Event()
    results: list[T] = []
    errors: list[BaseException] = []

    def run() -> None:
        try:
            results.append(context.run(call))
        except BaseException as error:
            errors.append(error)
        with suppress(RuntimeError):  # the loop was closed meanwhile
            loop.call_soon_threadsafe(ended.set)

    pool.submit_or_refuse(run)
    for error in [*await _wait_uncancellable(ended.wait, on_cancel), *errors]:
        raise error
    return results[0]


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
