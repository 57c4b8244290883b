"""Async callers' flushes, gathered for one thread. A thread for each would fight over the GIL."""

import asyncio
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

from tenure.copies.log import Log
from tenure.runtime import Runtime
from tenure.waiting import STORE_WAIT_S, CoalescingTask, Pool

Flush = Callable[[Sequence[Log]], None]


class _Waiter(NamedTuple):
    log: Log
    loop: asyncio.AbstractEventLoop
    arrived: asyncio.Event
    alarm: asyncio.TimerHandle


class FlushBatcher:
    """One is under way at a time, and the next takes all who have come meanwhile."""

    def __init__(self, runtime: Runtime, pool: Pool, flush: Flush) -> None:
        self._flush = flush
        self._lock = runtime.lock()
        self._waiting: deque[_Waiter] = deque()
        self._departure = CoalescingTask(runtime, pool, self._depart)

    def join(self, log: Log) -> asyncio.Event:
        """The event is set once a flush has been tried, well or not, or has taken too long."""
        loop, arrived = asyncio.get_running_loop(), asyncio.Event()
        self._waiting.append(
            _Waiter(log, loop, arrived, loop.call_later(STORE_WAIT_S, arrived.set))
        )
        # Not at once: the tasks that are ready to run may be about to join.
        loop.call_soon(self._request_departure)
        return arrived

    def _request_departure(self) -> None:
        if not self._departure.request():
            _wake(self._board())  # each then fails for itself, and does not wait for the alarm

    def _board(self) -> list[_Waiter]:
        with self._lock:
            return [self._waiting.popleft() for _ in range(len(self._waiting))]

    def _depart(self) -> None:
        riders = self._board()
        try:
            self._flush([rider.log for rider in riders])
        finally:
            _wake(riders)


def _wake(riders: Sequence[_Waiter]) -> None:
    by_loop = defaultdict(list)
    for rider in riders:
        by_loop[rider.loop].append(rider)
    for loop, its_riders in by_loop.items():
        with suppress(RuntimeError):  # the loop was closed meanwhile
            loop.call_soon_threadsafe(_let_off, its_riders)


def _let_off(riders: Sequence[_Waiter]) -> None:
    for rider in riders:
        rider.alarm.cancel()
        rider.arrived.set()
