"""Gathers the flushes of many async callers, so that one thread does them together (COPY-22).

With a thread for each tenant's flush, the threads would spend their time contending for the GIL.
"""

import asyncio
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

from tenure.copies.log import Log
from tenure.runtime import Runtime
from tenure.waiting import CoalescingTask, Pool


class _Waiter(NamedTuple):
    """A task that waits for its tenant's log to be flushed."""

    log: Log
    loop: asyncio.AbstractEventLoop
    done: asyncio.Event
    timeout: asyncio.TimerHandle


class FlushBatcher:
    """Runs one shared flush at a time. The next one takes all who have joined meanwhile."""

    def __init__(
        self, runtime: Runtime, pool: Pool, flush: Callable[[Sequence[Log]], None]
    ) -> None:
        self._flush = flush
        self._lock = runtime.lock()
        self._waiting: deque[_Waiter] = deque()
        self._task = CoalescingTask(runtime, pool, self._flush_batch)

    def join(self, log: Log, timeout: float) -> asyncio.Event:
        """The event is set once a flush has been tried, or after `timeout` seconds.

        It does not mean success: the caller checks its log, and flushes alone if it has to.
        """
        loop, done = asyncio.get_running_loop(), asyncio.Event()
        self._waiting.append(_Waiter(log, loop, done, loop.call_later(timeout, done.set)))
        # Not at once: the other tasks that are ready to run may be about to join.
        loop.call_soon(self._request_flush)
        return done

    def _request_flush(self) -> None:
        if not self._task.request():
            # No thread can be started. Let each caller fail now, and not at its timeout.
            _wake(self._take_waiters())

    def _take_waiters(self) -> list[_Waiter]:
        with self._lock:
            return [self._waiting.popleft() for _ in range(len(self._waiting))]

    def _flush_batch(self) -> None:
        waiters = self._take_waiters()
        try:
            # Many tasks may wait for one log, and each log takes up a place in a call.
            self._flush([*dict.fromkeys(waiter.log for waiter in waiters)])
        finally:
            _wake(waiters)


def _wake(waiters: Sequence[_Waiter]) -> None:
    """One call for each loop, since waking a loop from another thread is a system call."""
    by_loop = defaultdict(list)
    for waiter in waiters:
        by_loop[waiter.loop].append(waiter)
    for loop, its_waiters in by_loop.items():
        with suppress(RuntimeError):  # the loop was closed meanwhile
            loop.call_soon_threadsafe(_set_done, its_waiters)


def _set_done(waiters: Sequence[_Waiter]) -> None:
    for waiter in waiters:
        waiter.timeout.cancel()
        waiter.done.set()
