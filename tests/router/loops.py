"""What the tests on an event loop share."""

import asyncio
import functools
import threading

import pytest

from tenure import Runtime
from tests.fleet import Fleet

LIMIT_S = 10


class ShiftedClockRuntime(Runtime):
    """The real runtime, with both clocks moved forward by `skew` seconds."""

    skew = 0

    def monotonic(self):
        return super().monotonic() + self.skew

    def wall_ms(self):
        return super().wall_ms() + self.skew * 1000


@pytest.fixture
def fleet(tmp_path):
    fleet = Fleet(tmp_path / "fleet", ShiftedClockRuntime)
    yield fleet
    fleet.close()


def on_a_loop(test):
    @functools.wraps(test)
    def run(*args, **kwargs):
        asyncio.run(asyncio.wait_for(test(*args, **kwargs), LIMIT_S))

    return run


class WorkGate:
    """Stops a thread until the loop opens it."""

    def __init__(self):
        self._loop = asyncio.get_running_loop()
        self._opened = threading.Event()
        self.reached = asyncio.Event()
        self.open = self._opened.set

    def __call__(self):
        self._loop.call_soon_threadsafe(self.reached.set)
        assert self._opened.wait(LIMIT_S)
        return 0


async def spin():
    """Let every task run that waits for nothing outside the loop."""
    for _ in range(20):
        await asyncio.sleep(0)


def as_async(work):
    async def awaiting(db):
        await asyncio.sleep(0)
        return work(db)

    return awaiting
