"""Giving up the tenants of a worker whose event loop is blocked (WEB-13).

Leases are renewed on a thread, which goes on while the loop stands still. Left alone, such a worker
would keep its tenants for ever and serve none of them. So another thread looks at the loop at short
intervals. The loop is alive if it has run a callback of that thread's since the last look, or has
gone on to another task, as a loop with a long queue does.

The watchdog counts its looks, and does not read the clock. A pause of the whole process stops the
watchdog too, and so counts as one look however long it lasts.
"""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial

from tenure.asgi.handoff import give_up
from tenure.asgi.interface import log
from tenure.replica.handle import Handle
from tenure.router import Router, replica_of
from tenure.waiting import Pool, run_and_report

_LOOKS_PER_TERM = 16
_LOOKS_UNTIL_FROZEN = 12


class LoopWatchdog:
    """Watches one worker's event loop from a thread, and gives its tenants up if it is blocked."""

    def __init__(self, router: Router, loop: asyncio.AbstractEventLoop) -> None:
        self._replica = replica_of(router, may_be_closed=True)
        self._runtime = self._replica.runtime
        self._loop = loop
        self._interval_s = self._replica.terms.ttl / _LOOKS_PER_TERM
        self._stop = self._runtime.signal()
        self._threads = Pool(self._runtime, 1)
        self._giving_up: set[Handle] = set()
        self._has_answered = True
        self._last_task: object = None

    @contextmanager
    def watching(self) -> Iterator[None]:
        self._runtime.spawn(self._watch)
        try:
            yield
        finally:
            self._stop.set()
            self._threads.close()

    def _watch(self) -> None:
        missed = 0
        while not (self._stop.wait(self._interval_s) or self._loop.is_closed()):
            missed = 0 if self._has_moved() else missed + 1
            # It starts over, since threads may open more tenants and a handoff may fail.
            if missed == _LOOKS_UNTIL_FROZEN:
                missed = 0
                run_and_report(self._runtime, self._give_up_all)

    def _has_moved(self) -> bool:
        """Whether the loop has shown a sign of life since the last look."""
        earlier, self._last_task = self._last_task, asyncio.current_task(self._loop)
        if not self._has_answered:
            return self._last_task is not earlier
        self._has_answered = False
        with suppress(RuntimeError):  # the loop was closed just now
            self._loop.call_soon_threadsafe(self._answer)
        return True

    def _answer(self) -> None:
        self._has_answered = True

    def _give_up_all(self) -> None:
        handles = [handle for handle in self._replica.handles() if handle not in self._giving_up]
        if handles:
            log.warning(
                "the event loop has been blocked for %g s, so this worker gives up its tenants"
                " (%d); look for a slow query in `async def` work, or another blocking call",
                self._interval_s * _LOOKS_UNTIL_FROZEN,
                len(handles),
            )
        for handle in handles:
            self._giving_up.add(handle)
            self._threads.submit(partial(self._give_up, handle), handle)
        self._threads.ensure_worker()  # in case none could be started the last time

    def _give_up(self, handle: Handle) -> None:
        try:
            give_up(handle)
        finally:
            self._giving_up.remove(handle)
