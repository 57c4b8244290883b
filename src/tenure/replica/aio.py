"""ROUTE-10: the asyncio face. It runs the blocking logic, and differs only in how it waits."""

import asyncio
import contextvars
import inspect
from collections.abc import Awaitable, Callable, Hashable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from tenure.ledger.connection import Connection
from tenure.replica.commit import Commit, outranked_by
from tenure.replica.door import busy
from tenure.replica.handle import Handle
from tenure.replica.services import Services
from tenure.waiting import Pool

T = TypeVar("T")


async def offload(services: Services, call: Callable[[], T]) -> T:
    """Run `call` on a thread. A cancellation is raised only once the call has ended."""
    services.fork_guard.check()
    return await _run_on(services.async_calls, call)


async def _run_on(
    pool: Pool, call: Callable[[], T], on_cancel: Callable[[], None] | None = None
) -> T:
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
    """Wait to the end, and return the cancellations that came meanwhile."""
    cancellations: list[asyncio.CancelledError] = []
    while True:
        try:
            await wait()
            return cancellations
        except asyncio.CancelledError as error:
            cancellations.append(error)
            if on_cancel:
                on_cancel()


class SingleFlight:
    """Lets the tasks of a loop share one offloaded call, and so one thread."""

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


class AsyncCommitQueue:
    """One tenant's queues on one loop, so that each needs two threads at most."""

    def __init__(self, handle: Handle) -> None:
        self.loop = asyncio.get_running_loop()
        self._handle = handle
        self._services = handle.services
        self._working = asyncio.Semaphore()  # unlike a Lock, it is `locked` if `acquire` would wait
        self._settling = asyncio.Lock()

    async def run(self, work: Callable[[Connection], Any], strict: bool) -> Any:
        commit = Commit(self._handle, strict)
        try:
            try:
                result = await self._perform(commit, work)
            except BaseException as error:
                with suppress(*outranked_by(error)):
                    await self._settle(commit, committed=False)
                raise
            await self._settle(commit, committed=True)
            return result
        except Exception as error:
            commit.raise_if_written(error)
            raise
        finally:
            commit.dismiss()

    async def _perform(self, commit: Commit, work: Callable[[Connection], Any]) -> Any:
        self._handle.door.refuse_own_await()
        deadline = self.loop.time() + self._services.settings.busy_timeout
        # A call that never had to wait would otherwise let a loop of calls starve other tasks.
        await asyncio.sleep(0)
        try:
            async with asyncio.timeout_at(deadline if self._working.locked() else None):
                await self._working.acquire()
        except TimeoutError:
            raise busy() from None
        try:
            if inspect.iscoroutinefunction(work) and commit.try_take_turn():
                pending = work(commit.start_block())
            else:
                pending = await self._start_on_a_thread(commit, work, deadline - self.loop.time())
                if not inspect.isawaitable(pending):
                    return pending
                self._handle.door.claim_turn()
            result = await pending
            commit.commit()
            return result
        finally:
            self._working.release()
            commit.leave()

    async def _start_on_a_thread(
        self, commit: Commit, work: Callable[[Connection], Any], timeout: float
    ) -> Any:
        """Wait for the turn and call `work`. Commit, unless it gave something to await."""
        wake = self._services.runtime.signal()
        results = []

        def start() -> None:
            commit.wait_for_turn(timeout, wake)
            results.append(work(commit.start_block()))
            if not inspect.isawaitable(results[0]):
                commit.commit()
                commit.leave()  # here, so that the turn does not wait for a busy loop

        def cancel() -> None:
            commit.cancel()
            wake.set()

        try:
            await _run_on(self._services.async_work, start, cancel)
        except asyncio.CancelledError:
            for coroutine in filter(inspect.iscoroutine, results):
                coroutine.close()
            raise
        return results[0]

    async def _settle(self, commit: Commit, *, committed: bool) -> None:
        settle = partial(commit.settle, committed=committed)
        if not commit.must_wait():
            return settle()
        cancellations = await _wait_uncancellable(self._settling.acquire)
        try:
            batcher, log = self._services.batcher, self._handle.log
            if batcher and commit.must_flush() and log.can_share_flush():
                cancellations += await _wait_uncancellable(batcher.join(log).wait)
            # Most find that the flush before them has carried their commit too.
            if commit.must_wait():
                await _run_on(self._services.flushes, settle)
            else:
                settle()
        finally:
            self._settling.release()
            if cancellations:
                raise cancellations[0]
