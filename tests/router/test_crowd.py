"""A crowd of async calls starts a few at a time, unless those few are slow."""

import asyncio

import pytest

from models.defaults import ACME, ALICE
from tenure.replica import crowd
from tests.router.loops import WorkGate, fleet, on_a_loop, spin

__all__ = ["fleet"]

pytestmark = pytest.mark.spec("STALL-1")


class ManualCrowd:
    """Calls that end when told to, under a limit whose timers fire when told to."""

    def __init__(self, monkeypatch):
        monkeypatch.setattr(crowd, "WIDTH", 2)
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

    async def age(self, number):
        """Fire the timer of the call that was started as this one, counted from 0."""
        delay, callback, turn = self.timers[number]
        assert delay == crowd.SLOW_S
        callback(turn)
        return await self.add(0)


@on_a_loop
async def test_only_a_few_run_and_the_newest_goes_next(monkeypatch):
    calls = ManualCrowd(monkeypatch)
    assert await calls.add(9) == 2
    assert await calls.end(8) == 2
    assert await calls.end(0) == await calls.age(0) == 3
    assert await calls.end(1) == 4
    assert calls.started == [0, 1, 7, 6]


@on_a_loop
async def test_a_slow_call_stops_counting(monkeypatch):
    calls = ManualCrowd(monkeypatch)
    assert await calls.add(9) == 2
    assert [await calls.age(1), await calls.age(2), await calls.end(1)] == [3, 4, 4]


@on_a_loop
async def test_a_call_that_has_waited_its_limit_starts_anyway(monkeypatch):
    calls = ManualCrowd(monkeypatch)
    await calls.add(2)
    assert await calls.add(1, patience=0) == 3


@on_a_loop
async def test_an_open_waits_for_a_crowd_at_most_busy_timeout(fleet, monkeypatch):
    monkeypatch.setattr(crowd, "WIDTH", 0)
    assert (await fleet.replica(busy_timeout=0).open_tenant_async(ACME, ALICE)).epoch == 1


@on_a_loop
async def test_async_opens_are_limited_and_other_calls_are_not(fleet, monkeypatch):
    monkeypatch.setattr(crowd, "WIDTH", 1)
    monkeypatch.setattr(crowd, "SLOW_S", 60)
    replica, gate = fleet.replica(), WorkGate()
    tenant = replica.open()
    replica.methods()
    replica.copies.on("list", gate)
    opens = asyncio.gather(*(replica.open_tenant_async(ACME, f"t-{n:032}") for n in range(3)))
    await gate.reached.wait()

    await tenant.release_async()
    assert len([each async for each in replica.tenants_async()]) == 1
    assert replica.methods().count("acquire") == 1
    gate.open()
    await opens
