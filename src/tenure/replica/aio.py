"""ROUTE-10: the asyncio face. It runs the blocking logic, and differs only in how it waits."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from tenure.ledger.connection import Connection
from tenure.replica.door import busy
from tenure.replica.handle import Handle
from tenure.replica.services import Services
from tenure.replica.visit import Visit, outranked_by
from tenure.waiting import Job

T = TypeVar("T")


async def offload(
    services: Services, call: Callable[[], T], on_cancel: Callable[[], None] | None = None
) -> T:
    """Run `call` on the pool. A cancellation is raised only once the call has ended."""
    services.origin.check()
    loop = asyncio.get_running_loop()
    ended = asyncio.Event()
    job = Job(services.runtime, call)

    def run() -> None:
        job.run()
        with suppress(RuntimeError):  # the loop was closed meanwhile
            loop.call_soon_threadsafe(ended.set)

    services.async_calls.submit(run)
    await _outlast(ended.wait, on_cancel)
    return job.result()


async def _outlast(
    wait: Callable[[], Awaitable[object]], on_cancel: Callable[[], None] | None = None
) -> None:
    cancelled: asyncio.CancelledError | None = None
    while True:
        try:
            await wait()
            break
        except asyncio.CancelledError as error:
            cancelled = error
            if on_cancel:
                on_cancel()
    if cancelled:
        raise cancelled


class Lanes:
    """One tenant's queues on one loop, so that each needs two threads at most."""

    def __init__(self, handle: Handle) -> None:
        self.loop = asyncio.get_running_loop()
        self._handle = handle
        self._services = handle.services
        self._working = asyncio.Lock()
        self._settling = asyncio.Lock()

    async def run(self, work: Callable[[Connection], Any], strict: bool) -> Any:
        visit = Visit(self._handle, strict)
        try:
            try:
                result = await self._perform(visit, work)
            except BaseException as error:
                with suppress(*outranked_by(error)):
                    await self._settle(visit, committed=False)
                raise
            await self._settle(visit, committed=True)
            return result
        finally:
            visit.dismiss()

    async def _perform(self, visit: Visit, work: Callable[[Connection], Any]) -> Any:
        door = self._handle.door
        door.refuse_own_wait(blocking=False)
        deadline = self.loop.time() + self._services.settings.busy_timeout
        wake = self._services.runtime.signal()

        def start() -> Any:
            result = work(visit.begin_block(deadline - self.loop.time(), wake))
            if inspect.isawaitable(result):
                unawaited.append(result)
            else:
                visit.commit()
                visit.leave()
            return result

        def cancel() -> None:
            visit.cancel()
            wake.set()

        unawaited: list[Any] = []
        try:
            async with asyncio.timeout_at(deadline):
                await self._working.acquire()
        except TimeoutError:
            raise busy() from None
        try:
            result = await offload(self._services, start, cancel)
            if unawaited:
                door.claim_turn()
                result = await unawaited.pop()
                visit.commit()
            return result
        finally:
            self._working.release()
            visit.leave()
            for coroutine in filter(inspect.iscoroutine, unawaited):
                coroutine.close()

    async def _settle(self, visit: Visit, *, committed: bool) -> None:
        settle = partial(visit.settle, committed=committed)
        if not visit.must_wait():
            return settle()
        cancelled = None
        try:
            await _outlast(self._settling.acquire)
        except asyncio.CancelledError as error:
            cancelled = error
        try:
            # Most find that the flush before them has carried their commit too, or has failed.
            if visit.must_wait():
                await offload(self._services, settle)
            else:
                settle()
        finally:
            self._settling.release()
            if cancelled:
                raise cancelled
