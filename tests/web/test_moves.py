"""Tenants that move between workers, jobs and operators while requests arrive."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

from models.defaults import ACME, ALICE, BOB
from tenure.router import replica_of
from tenure.tenant import handle_of
from tests.fleet import book, seats
from tests.web.harness import books_its_path, on_a_loop, respond, until

pytestmark = pytest.mark.realtime


def ids(count):
    return [f"t-{number:032x}" for number in range(count)]


def old_tenants(worker, count):
    for tenant_id in ids(count):
        handle_of(worker.router.open(tenant_id)).opened_at -= 100


@pytest.mark.spec("WEB-15")
@on_a_loop
async def test_a_front_asks_a_job_for_its_tenant_and_the_job_goes_on_at_the_front(site):
    job = site.fleet.replica(listen="127.0.0.1").tenant(ACME, ALICE)
    await job.run_async(book("job 1"))
    front = await site.worker()

    assert (await front.request("/1A")).status == 200
    await job.run_async(book("job 2"))

    assert (site.fleet.row().owner, site.fleet.row().epoch) == (front.router.owner, 2)
    assert await job.read_async(seats) == ["job 1", "1A", "job 2"]


@pytest.mark.spec("WEB-15", "MOVE-2")
@on_a_loop
async def test_a_requested_handoff_lets_a_request_end_and_holds_new_ones_for_the_asker(site):
    between = asyncio.Event()

    async def app(scope, receive, send):
        if scope["path"] == "/slow":
            await scope["state"]["tenant"].run_async(book("first half"))
            await between.wait()
        await books_its_path(scope, receive, send)

    front, owner = await site.pair(app)
    await front.request("/0")
    asker, slow = site.fleet.replica(), owner.request("/slow")
    await until(lambda: len(owner.ran) == 2)
    asked = asyncio.create_task(asker.open_tenant_async(ACME, ALICE, request_handoff=True))
    await until(lambda: replica_of(owner.router).holds)
    held = [front.request("/1A"), owner.request("/1B")]
    assert (await front.request("/other", BOB)).status == 200
    between.set()

    tenant = await asked
    assert (tenant.epoch, await tenant.read_async(seats)) == (2, ["0", "first half", "slow"])
    await tenant.release_async()
    assert [(await call).status for call in (slow, *held)] == [200] * 3


@pytest.mark.spec("LINK-5")
@on_a_loop
async def test_a_worker_whose_loop_is_blocked_serves_a_job_and_gives_its_tenant_up(site):
    worker = await site.worker()
    await worker.request("/1A")
    job = site.fleet.replica()

    with ThreadPoolExecutor() as pool:  # waiting for these blocks the loop
        pool.submit(job.tenant(ACME, ALICE).run, book("1B")).result(5)
        assert site.fleet.row().owner == worker.router.owner
        assert pool.submit(job.open, request_handoff=True).result(5).run(seats) == ["1A", "1B"]


@pytest.mark.spec("MOVE-4", "MOVE-5")
@on_a_loop
async def test_a_new_worker_takes_its_share_but_no_tenant_with_a_websocket(site):
    async def app(scope, receive, send):
        if scope["type"] == "websocket":
            await receive()
        await respond(send)

    owner = await site.worker(app)
    old_tenants(owner, 4)
    sockets = [owner.begin(tenant_id=each, type="websocket") for each in ids(2)]
    front = await site.worker(app, ttl=1)

    while replica_of(front.router).count() < 2:
        assert {(await front.request("/", each)).status for each in ids(4)} == {200}

    taken = {handle.key.tenant_id for handle in replica_of(front.router).handles()}
    assert taken == set(ids(4)[2:])
    for socket in sockets:
        socket.task.cancel()


@pytest.mark.spec("MOVE-4", "MOVE-5")
@pytest.mark.parametrize("whose", ["the owner's", "the front's"])
@on_a_loop
async def test_balance_can_be_switched_off(site, whose):
    owner = await site.worker(balance=False if whose == "the owner's" else None)
    front = await site.worker(balance=False if whose == "the front's" else None, ttl=0.5)
    old_tenants(owner, 3)

    for seat in range(8):
        await front.request(f"/{seat}", ids(1)[0])
        await asyncio.sleep(0.025)

    assert len(owner.ran) == 8


@pytest.mark.spec("MOVE-5")
@on_a_loop
async def test_balance_keeps_a_tenant_whose_request_is_slow(site):
    finish = asyncio.Event()

    async def app(scope, receive, send):
        if scope["path"] == "/slow":
            await finish.wait()
        await books_its_path(scope, receive, send)

    owner, front, busy = await site.worker(app, ttl=1), await site.worker(ttl=2), ids(1)[0]
    old_tenants(owner, 3)
    slow = front.request("/slow", busy)
    await until(lambda: replica_of(owner.router).holds)
    await until(lambda: not replica_of(owner.router).holds)
    finish.set()

    assert ((await slow).status, site.fleet.row(busy).epoch) == (200, 1)
