"""A crowd of async calls starts a few at a time, unless those few have stalled."""

import asyncio

import pytest

from models.defaults import ACME
from tenure.replica import crowd
from tests.router.loops import WorkGate, fleet, on_a_loop, spin

__all__ = ["fleet"]

pytestmark = pytest.mark.spec("STALL-1")


class ManualCrowd:
    """Calls that end when told to, under a limit whose timer fires when told to."""

    def __init__(self, monkeypatch):
        monkeypatch.setattr(crowd, "USUAL_WIDTH", 2)
        self.limit, self.tasks, self.started, self.timers = crowd.CrowdLimit(), [], [], []
        loop = asyncio.get_running_loop()
        monkeypatch.setattr(loop, "call_later", lambda *timer: self.timers.append(timer))

    async def add(self, count, patience=60):
        async def call(number):
            async with self.limit.admitted(patience):
                self.started.append(number)
                await asyncio.Event().wait()

        for _ in range(count):
            self.tasks.append(asyncio.create_task(call(len(self.tasks))))
        await spin()
        return len(self.started)

    async def end(self, number):
        self.tasks[number].cancel()
        return await self.add(0)

    async def look(self):
        [(delay, look)], self.timers = self.timers, []
        assert delay == crowd.STALL_S
        look()
        return await self.add(0)


@on_a_loop
async def test_while_calls_end_only_a_few_run_and_in_order(monkeypatch):
    calls = ManualCrowd(monkeypatch)
    assert await calls.add(9) == 2
    assert await calls.end(2) == 2
    assert await calls.end(0) == await calls.look() == 3
    assert await calls.end(1) == await calls.look() == 4
    assert calls.started == [0, 1, 3, 4]


@on_a_loop
async def test_stalled_calls_stop_counting_and_twice_as_many_start(monkeypatch):
    calls = ManualCrowd(monkeypatch)
    assert await calls.add(14) == 2
    assert [await calls.look(), await calls.look()] == [6, 14]
    assert calls.timers == []
    assert await calls.add(9) == 14
    assert await calls.look() == 18


@on_a_loop
async def test_a_call_that_has_waited_its_limit_starts_anyway(monkeypatch):
    calls = ManualCrowd(monkeypatch)
    await calls.add(2)
    assert await calls.add(1, patience=0) == 3


@on_a_loop
async def test_async_opens_are_limited_and_a_listing_is_not(fleet, monkeypatch):
    monkeypatch.setattr(crowd, "USUAL_WIDTH", 1)
    monkeypatch.setattr(crowd, "STALL_S", 60)
    replica, gate = fleet.replica(), WorkGate()
    replica.copies.on("list", gate)
    opens = asyncio.gather(*(replica.open_tenant_async(ACME, f"t-{n:032}") for n in range(3)))
    await gate.reached.wait()

    assert [each async for each in replica.tenants_async()] == []
    assert replica.methods().count("acquire") == 1
    gate.open()
    await opens
