"""Owners that are dead, frozen, slow or always changing."""

import asyncio
import socket
from contextlib import asynccontextmanager

import pytest

from tenure import OutcomeUnknownError
from tenure.asgi.routing import MAX_OWNERS
from tenure.asgi.transport import AsyncLink
from tenure.link.frames import Frame
from tenure.router import peers_of
from tests.fleet import book
from tests.web.harness import on_a_loop, respond

pytestmark = pytest.mark.realtime

TTL = 0.6
SLACK_S = 1.0
"""For the open that follows, on a busy machine."""


def now():
    return asyncio.get_running_loop().time()


@asynccontextmanager
async def scripted_owner(site, script):
    """Reads an offer, and leaves the rest to `script(link)`. Yields the terms of its leases."""
    loop, router = asyncio.get_running_loop(), site.fleet.replica()

    async def host(made):
        link = await AsyncLink.take_over(made)
        try:
            await link.read(5, Frame.OFFER)
            await script(link)
        finally:
            link.close()

    peers_of(router).serve_requests(
        lambda link: asyncio.run_coroutine_threadsafe(host(link), loop), None
    )
    yield {"address": router.address, "owner": router.owner}


@pytest.mark.spec("WEB-8")
@pytest.mark.slow
@pytest.mark.parametrize("owner", ["dead", "frozen", "without an address"])
@on_a_loop
async def test_a_lost_owner_costs_one_lease_term(site, owner):
    front = await site.worker(ttl=TTL)
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        if owner == "frozen":
            port.listen()
        address = f"tenure://127.0.0.1:{port.getsockname()[1]}"
        site.lease_to(None if owner == "without an address" else address, ttl=TTL)
        started = now()

        await front.request("/1A")

    assert len(front.ran) == 1
    assert now() - started < TTL + SLACK_S


@pytest.mark.spec("WEB-8", "WEB-9")
@on_a_loop
async def test_an_owner_that_lives_but_cannot_be_reached_is_a_503_after_one_term(site):
    front = await site.worker(ttl=0.2)
    site.lease_to(None, ttl=60)
    started = now()

    call = await front.request("/1A")

    assert 0.2 <= now() - started < 0.2 + SLACK_S
    assert (call.status, call.headers[b"retry-after"], front.ran) == (503, b"1", [])


@pytest.mark.spec("WEB-7", "WEB-8", "WEB-9")
@pytest.mark.parametrize("fate", ["dies", "freezes"])
@on_a_loop
async def test_a_request_is_never_sent_again_after_the_go(site, fate):
    over = asyncio.Event()

    async def script(link):
        await link.write(5, Frame.ACCEPT, (1, None))
        await link.read(5, Frame.GO)
        lease.release()  # so that nothing but the rule stops the front from running it
        if fate == "freezes":
            await over.wait()

    front = await site.worker(ttl=1)
    async with scripted_owner(site, script) as terms:
        lease = site.lease_to(**terms)
        started = now()
        call = await front.request("/1A")
        over.set()

    assert (call.status, call.headers[b"tenure-outcome"], front.ran) == (504, b"unknown", [])
    assert b"retry-after" not in call.headers
    assert now() - started < 1 + SLACK_S


@pytest.mark.spec("WEB-7")
@on_a_loop
async def test_a_request_goes_elsewhere_if_the_owner_dies_before_accepting(site):
    async def script(link):
        lease.release()

    front = await site.worker()
    async with scripted_owner(site, script) as terms:
        lease = site.lease_to(**terms)

        assert (await front.request("/1A")).status == 200
    assert site.seats() == ["1A"]


@pytest.mark.spec("WEB-9")
@on_a_loop
async def test_a_response_that_the_owner_did_not_finish_is_broken_off(site):
    part = {"type": "http.response.body", "body": b"half", "more_body": True}

    async def script(link):
        await link.write(5, Frame.ACCEPT, (1, None))
        await link.read(5, Frame.GO)
        await link.write(5, Frame.MESSAGE, {"type": "http.response.start", "status": 200})
        await link.write(5, Frame.MESSAGE, part)

    front = await site.worker()
    async with scripted_owner(site, script) as terms:
        site.lease_to(**terms)
        call = front.request()
        with pytest.raises(OutcomeUnknownError):
            await call
    assert call.sent[1:] == [part]


@pytest.mark.spec("WEB-6")
@on_a_loop
async def test_a_request_follows_only_so_many_owners(site):
    async def move_on(link):
        leases[-1].release()
        if len(leases) < 2 * MAX_OWNERS:
            leases.append(site.lease_to(**terms))

    front = await site.worker(ttl=2)
    async with scripted_owner(site, move_on) as terms:
        leases = [site.lease_to(**terms)]

        assert (await front.request("/1A")).status == 503
    assert len(leases) == MAX_OWNERS + 1


@pytest.mark.spec("WEB-8")
@pytest.mark.slow
@on_a_loop
async def test_a_slow_handler_and_a_slow_client_outlast_the_lease_term(site):
    async def slow(scope, receive, send):
        await asyncio.sleep(2)
        await scope["state"]["tenant"].run_async(book("1A"))
        await respond(send, bytes(8 << 20))

    front, owner = await site.worker(ttl=1.5), await site.worker(slow)
    owner.router.open()
    call = front.request()
    call.is_reading.clear()
    await asyncio.sleep(4)
    call.is_reading.set()

    assert ((await call).status, len(call.body)) == (200, 8 << 20)
