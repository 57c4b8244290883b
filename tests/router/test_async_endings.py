"""How an async call ends when its flush, its confirm or its thread does not come."""

import asyncio
import threading

import pytest

from models.defaults import ACME, ALICE
from tenure import (
    BusyError,
    LeaseLostError,
    OutcomeUnknownError,
    StoreUnavailableError,
    UnknownTenantError,
)
from tenure.replica import aio
from tenure.tenant import handle_of
from tests.fleet import book, seats
from tests.router.loops import LIMIT_S, WorkGate, fleet, on_a_loop, spin

__all__ = ["fleet"]


def occupy(pool, tenant, count):
    """Keep that many of the tenant's threads in a pool at a gate."""
    gate = threading.Event()
    for _ in range(count):
        pool.submit(lambda: gate.wait(LIMIT_S), handle_of(tenant))
    return gate


@pytest.mark.spec("COPY-5")
@pytest.mark.parametrize(
    ("work", "error"), [(seats, LeaseLostError), (lambda db: 1 / 0, StoreUnavailableError)]
)
@on_a_loop
async def test_a_failed_confirm_refuses_a_read_and_hides_an_exception(fleet, tenant, work, error):
    fleet.take_over()
    with pytest.raises(error):
        await tenant.read_async(work, strict=True)


@pytest.mark.spec("TIME-3", "STALL-1")
@pytest.mark.parametrize(
    ("timeout", "patience", "told", "queued"), [(3, 9, "timeout", 1), (None, 0, "earlier", 0)]
)
@on_a_loop
async def test_a_flush_that_gets_no_thread_leaves_the_queue(
    replica, tenant, monkeypatch, timeout, patience, told, queued
):
    async def write(db):
        book("1A")(db)

    def commit_just_in_time(commit):
        commit_locally(commit)
        replica.runtime.skew = 3

    commit_locally = aio.Commit.commit_locally
    monkeypatch.setattr(aio.Commit, "commit_locally", commit_just_in_time)
    monkeypatch.setattr(aio, "STORE_WAIT_S", patience)
    flushes = handle_of(tenant).services.flushes
    gate = occupy(flushes, tenant, 3)

    with pytest.raises(OutcomeUnknownError, match=told):
        await tenant.run_async(write, timeout=timeout)

    assert aio.ThreadCall._run not in [
        getattr(task, "__func__", None) for task in flushes._queued[handle_of(tenant)]
    ]
    assert flushes.backlog(handle_of(tenant)) >= 1 + queued
    gate.set()


@pytest.mark.spec("ROUTE-10")
@on_a_loop
async def test_work_that_is_cancelled_before_it_has_a_thread_ends_at_once(tenant):
    gate = occupy(handle_of(tenant).services.async_work, tenant, 4)
    queued = asyncio.create_task(tenant.run_async(pytest.fail))
    await spin()

    queued.cancel()

    with pytest.raises(asyncio.CancelledError):
        await queued
    gate.set()


@pytest.mark.spec("ROUTE-1")
@on_a_loop
async def test_an_open_that_may_create_does_not_share_the_refusal_of_one_that_may_not(replica):
    gate = WorkGate()
    replica.leases.on("read", gate, after=True)
    refused = asyncio.create_task(replica.open_tenant_async(ACME, ALICE, create=False))
    await gate.reached.wait()
    creating = asyncio.create_task(replica.open_tenant_async(ACME, ALICE))
    await spin()
    gate.open()

    with pytest.raises(UnknownTenantError):
        await refused
    assert (await creating).epoch == 1


@pytest.mark.spec("STALL-1")
@pytest.mark.parametrize("call", ["snapshot_async", "release_async"])
@on_a_loop
async def test_a_tenants_snapshots_and_releases_share_its_own_threads(fleet, call):
    tenant = fleet.replica(busy_timeout=0).open()
    gate = occupy(handle_of(tenant).services.async_calls, tenant, 8)

    with pytest.raises(BusyError, match="from starting"):
        await getattr(tenant, call)()
    gate.set()
