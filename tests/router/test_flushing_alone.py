"""An async caller whose flush cannot be shared does not queue for a shared one."""

import asyncio

import pytest

from models.defaults import ALICE, BOB
from tenure import OutcomeUnknownError
from tenure.copies.log import MAX_SHARED_BYTES
from tenure.replica import aio
from tests.fleet import BatchLink, book, seats
from tests.router import loops
from tests.router.loops import LIMIT_S, WorkGate, on_a_loop

fleet = loops.fleet


@pytest.mark.spec("COPY-22", "STALL-1")
@pytest.mark.parametrize("why", ["it has failed", "it is large"])
@on_a_loop
async def test_a_flush_that_cannot_be_shared_waits_for_no_batch(fleet, monkeypatch, why):
    monkeypatch.setattr(aio, "SHARED_FLUSH_S", 2 * LIMIT_S)
    replica = fleet.replica(links=(BatchLink, BatchLink), ttl=600)
    tenant, other, gate = replica.open(ALICE), replica.open(BOB), WorkGate()
    replica.copies.on("put_all", gate)
    stalled = asyncio.create_task(other.run_async(book("1A")))
    await gate.reached.wait()

    if why == "it has failed":
        replica.copies.fail("put_if_absent", times=2)
        with pytest.raises(OutcomeUnknownError):
            tenant.run(book("1B"))
        assert await tenant.read_async(seats) == ["1B"]
    else:
        await tenant.run_async(book("x" * MAX_SHARED_BYTES))

    assert not stalled.done()
    gate.open()
    await stalled
