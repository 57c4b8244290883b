"""Async callers of several tenants share their flushes."""

import asyncio
import threading
from unittest.mock import Mock

import pytest

import tenure
from models.defaults import ACME, ALICE, BOB, CAROL
from tenure import OutcomeUnknownError
from tenure.copies.log import MAX_SHARED_BYTES
from tenure.replica.batcher import FlushBatcher
from tenure.waiting import Pool
from tests.fleet import BatchLink, FleetLink, book, seats
from tests.router import loops
from tests.router.loops import LIMIT_S, WorkGate, as_async, on_a_loop, spin

pytestmark = pytest.mark.spec("COPY-22", "ROUTE-10")

TENANTS = ALICE, BOB, CAROL
TOGETHER = ["put_all", "read_all"]

fleet = loops.fleet


@pytest.fixture
def replica(fleet):
    return fleet.replica(links=(BatchLink, BatchLink), ttl=600, drain_timeout=1)


@pytest.fixture
def tenants(replica):
    tenants = [*map(replica.open, TENANTS)]
    replica.methods()
    return tenants


def write(tenant, seat="12A"):
    return asyncio.create_task(tenant.run_async(as_async(book(seat))))


async def held_upload(replica, tenant):
    """A write whose shared upload waits at the gate."""
    gate = WorkGate()
    replica.copies.on("put_all", gate)
    writing = write(tenant)
    await gate.reached.wait()
    return gate, writing


@on_a_loop
async def test_commits_that_are_ready_at_once_take_two_calls(fleet, replica, tenants):
    await asyncio.gather(*map(write, tenants))

    assert replica.methods() == TOGETHER
    fleet.let_the_store_clock_pass(600)
    assert [fleet.take_over(each).run(seats) for each in TENANTS] == [["12A"]] * 3


@on_a_loop
async def test_those_who_come_meanwhile_wait_without_a_thread_for_the_next(replica, tenants):
    gate = WorkGate()
    replica.leases.on("read_all", gate)
    writes = [write(tenants[0])]
    await gate.reached.wait()
    for tenant in tenants[1:]:
        writes.append(write(tenant))
        await spin()
    assert not any(each.done() for each in writes)
    assert len(replica._replica._services.flushes._workers) == 1
    gate.open()

    await asyncio.gather(*writes)
    assert [len(call.args[0]) for call in replica.calls] == [1, 1, 2, 2]


@on_a_loop
async def test_a_strict_read_waits_for_no_other_tenants_upload(replica, tenants):
    gate, writing = await held_upload(replica, tenants[0])

    assert await tenants[1].run_async(seats, strict=True) == []
    gate.open()
    await writing


@on_a_loop
async def test_a_large_segment_waits_for_no_other_tenants_upload(replica, tenants):
    gate, writing = await held_upload(replica, tenants[0])

    await write(tenants[1], bytes(MAX_SHARED_BYTES))
    gate.open()
    await writing


@pytest.mark.spec("COPY-6")
@on_a_loop
async def test_callers_who_share_a_failure_wait_for_no_other_tenants_upload(replica, tenants):
    alone, shared = WorkGate(), WorkGate()
    replica.copies.fail("put_all")
    replica.copies.on("put_if_absent", alone)
    replica.copies.fail("put_if_absent", times=2)
    doomed = [write(tenants[0], "a")]
    await alone.reached.wait()
    doomed += [write(tenants[0], seat) for seat in "bc"]
    while not replica._replica._services.flushes.is_full(tenants[0]._handle):
        await asyncio.sleep(0)
    replica.copies.on("put_all", shared)
    writing = write(tenants[1])
    await shared.reached.wait()
    alone.open()

    await asyncio.wait(doomed)
    assert {type(each.exception()) for each in doomed} == {OutcomeUnknownError}
    shared.open()
    await writing


@on_a_loop
async def test_the_wait_for_a_shared_flush_has_a_limit(replica, tenants, monkeypatch):
    gate, writing = await held_upload(replica, tenants[0])
    monkeypatch.setattr("tenure.replica.aio.SHARED_FLUSH_S", 0)

    await write(tenants[1])

    assert replica.methods() == ["put_all", "put_if_absent", "read"]
    gate.open()
    await writing


@on_a_loop
async def test_only_the_tenant_that_was_taken_over_is_not_acknowledged(fleet, tenants):
    fleet.let_the_store_clock_pass(600)
    fleet.take_over(BOB)

    outcomes = await asyncio.gather(*map(write, tenants), return_exceptions=True)

    assert [*map(type, outcomes)] == [type(None), OutcomeUnknownError, type(None)]


@on_a_loop
async def test_when_the_shortcut_fails_each_flushes_alone(replica, tenants):
    replica.copies.fail("put_all")

    await asyncio.gather(*map(write, tenants))

    assert sorted(replica.methods()) == ["put_all", *["put_if_absent"] * 3, *["read"] * 3]


@on_a_loop
async def test_cancelled_on_the_way_a_call_settles_before_it_raises(replica, tenants):
    gate = WorkGate()
    replica.copies.on("put_all", gate)
    writes = [write(tenants[0], "1A")]
    await gate.reached.wait()
    writes.append(write(tenants[0], "2A"))
    await spin()
    for each in writes:
        each.cancel()
    await spin()
    assert not any(each.done() for each in writes)
    gate.open()

    await asyncio.wait(writes)
    assert all(each.cancelled() for each in writes)
    assert replica.methods() == TOGETHER * 2


@pytest.mark.parametrize("links", [(BatchLink, FleetLink), (FleetLink, BatchLink)])
@on_a_loop
async def test_a_wrapper_around_either_store_is_not_gone_around(fleet, links):
    replica = fleet.replica(links=links)
    tenant = replica.open()
    replica.methods()

    await write(tenant)

    assert replica.methods() == ["put_if_absent", "read"]
    assert replica._replica._services.batcher is None


@on_a_loop
async def test_the_embedded_stores_take_part(tmp_path, monkeypatch):
    with tenure.Router(tmp_path) as router:
        tenant = router.open_tenant(ACME, ALICE)
        monkeypatch.setattr(tenant._handle.log, "_flush_next", None)
        await write(tenant)
    with tenure.Router(tmp_path) as router:
        assert router.open_tenant(ACME, ALICE).run(seats) == ["12A"]


@on_a_loop
async def test_a_waiter_whose_loop_has_closed_keeps_no_other_waiting():
    runtime, flushed = tenure.Runtime(), []
    batcher = FlushBatcher(runtime, Pool(runtime, 1), flushed.append)

    def join_and_vanish():
        loop = asyncio.new_event_loop()
        loop.call_soon(batcher.join, "gone", LIMIT_S)
        loop.stop()
        loop.run_forever()
        loop.close()

    other = threading.Thread(target=join_and_vanish)
    other.start()
    other.join(LIMIT_S)

    batcher.join("here", 2 * LIMIT_S)
    await batcher.join("here", 2 * LIMIT_S).wait()
    assert [batch for batch in flushed if batch] == [["gone", "here"]]


@pytest.mark.spec("ROUTE-17", "COPY-24")
@on_a_loop
async def test_with_no_thread_to_be_had_a_call_fails_at_once(replica, tenants, monkeypatch):
    def refuse(task):
        raise RuntimeError("can't start new thread")

    with monkeypatch.context() as patch:
        patch.setattr(replica.runtime, "spawn", refuse)
        asyncio.get_running_loop().call_later(LIMIT_S / 2, patch.undo)  # ends a wait, if any
        with pytest.raises(tenure.LimitError, match="no thread"):
            await tenants[0].run_async(book("never"))
        with pytest.raises(tenure.LimitError, match="no thread"):
            await tenants[0].release_async()
        with pytest.raises(OutcomeUnknownError, match=r"^[^:]*: no thread"):
            await write(tenants[0])

    assert await tenants[0].run_async(seats) == ["12A"]


@on_a_loop
async def test_with_no_thread_to_be_had_a_waiter_is_woken_without_its_timer(monkeypatch):
    runtime = tenure.Runtime()
    monkeypatch.setattr(runtime, "spawn", Mock(side_effect=RuntimeError))

    done = FlushBatcher(runtime, Pool(runtime, 1), Mock()).join(Mock(), 3600)
    await spin()

    assert done.is_set()
