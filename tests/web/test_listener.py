"""The private listener, spoken to frame by frame."""

import asyncio
import logging
from contextlib import asynccontextmanager

import msgpack
import pytest
from websockets.asyncio.client import connect
from websockets.asyncio.server import serve

from models.defaults import ACME, ALICE, BOB, KEY
from tenure.asgi import listener
from tenure.asgi.protocol import (
    OPTIONS,
    Frame,
    LinkLostError,
    Offer,
    OfferSigner,
    PeerLink,
    Signer,
    portable_scope,
)
from tests.web.harness import new_scope, on_a_loop, until

pytestmark = pytest.mark.realtime

OTHER_KEY = bytes(32)
WAIT_S = 5


@asynccontextmanager
async def greeted(worker, key=KEY, owner=None):
    async with connect(worker.router.address, proxy=None, **OPTIONS) as connection:
        link = PeerLink(connection)
        await link.write(WAIT_S, Frame.HELLO, b"")
        _, (_, challenge) = await link.read(WAIT_S, Frame.GREETING)
        yield link, OfferSigner(Signer([key]), owner or worker.router.owner, challenge)


def new_offer(worker, life_ms=10_000, tenant_id=ALICE, **fields):
    expires_ms = worker.router.runtime.wall_ms() + life_ms
    return Offer(ACME, tenant_id, expires_ms, WAIT_S, portable_scope(new_scope("/1A", **fields)))


async def answer_to(link, signed):
    await link.write(WAIT_S, Frame.OFFER, signed)
    answer, _ = await link.read(WAIT_S, *Frame)
    return answer


@pytest.mark.spec("WEB-4")
@pytest.mark.parametrize(
    ("signed", "answer"),
    [({}, Frame.ACCEPT), ({"key": OTHER_KEY}, Frame.REFUSE), ({"owner": "another"}, Frame.REFUSE)],
)
@on_a_loop
async def test_an_offer_needs_the_key_and_this_destination(site, signed, answer):
    _, owner = await site.pair()
    async with greeted(owner, **signed) as (link, offers):
        assert await answer_to(link, offers.sign(new_offer(owner))) is answer


@pytest.mark.spec("WEB-4")
@on_a_loop
async def test_no_part_of_an_offer_can_be_changed(site):
    _, owner = await site.pair()
    offer = new_offer(owner)
    changes = [{"method": "PUT"}, {"path": "/1B"}, {"query_string": b"a"}, {"headers": []}]
    for changed in [
        *(offer._replace(request=offer.request | change) for change in changes),
        offer._replace(tenant_id=BOB),
        offer._replace(expires_ms=offer.expires_ms + 1),
    ]:
        async with greeted(owner) as (link, offers):
            _, signatures = offers.sign(offer)
            await link.write(WAIT_S, Frame.OFFER, (msgpack.packb(changed), signatures))
            assert await link.read(WAIT_S, *Frame) == (Frame.REFUSE, "the signature is wrong")


@pytest.mark.spec("WEB-4")
@on_a_loop
async def test_an_expired_offer_is_refused(site):
    _, owner = await site.pair()
    async with greeted(owner) as (link, offers):
        assert await answer_to(link, offers.sign(new_offer(owner, life_ms=0))) is Frame.REFUSE


@pytest.mark.spec("WEB-4", "WEB-6")
@on_a_loop
async def test_an_offer_is_good_once_on_one_connection(site):
    worker = await site.worker()
    async with greeted(worker) as (link, offers), greeted(worker) as (other_link, _):
        signed = offers.sign(new_offer(worker))

        assert await answer_to(link, signed) is Frame.DECLINE
        assert await answer_to(link, signed) is Frame.REFUSE
        assert await answer_to(other_link, signed) is Frame.REFUSE


@pytest.mark.spec("WEB-4")
@pytest.mark.parametrize("signed", [None, (), (b"", ()), (b"", ("text",)), (1, 2)])
@on_a_loop
async def test_a_malformed_offer_is_refused(site, signed):
    worker = await site.worker()
    async with greeted(worker) as (link, _):
        assert await answer_to(link, signed) is Frame.REFUSE


@pytest.mark.spec("WEB-4")
@on_a_loop
async def test_plain_http_gets_nowhere(site):
    _, owner = await site.pair()
    port = int(owner.router.address.rpartition(":")[2])
    reader, writer = await asyncio.open_connection("127.0.0.1", port)

    writer.write(f"GET /1A HTTP/1.1\r\nHost: a\r\nX-Tenant: {ALICE}\r\n\r\n".encode())

    assert (await reader.read()).startswith(b"HTTP/1.1 426")
    assert owner.ran == []
    writer.close()


@pytest.mark.spec("WEB-4")
@on_a_loop
async def test_connections_are_limited_in_number_and_idle_time(site, monkeypatch):
    monkeypatch.setattr(listener, "MAX_LINKS", 1)
    worker = await site.worker()
    async with greeted(worker):
        with pytest.raises(LinkLostError):
            async with greeted(worker):
                pass

    monkeypatch.setattr(listener, "IDLE_S", 0.05)
    async with connect(worker.router.address, proxy=None, **OPTIONS) as idle:
        await idle.wait_closed()


@pytest.mark.spec("WEB-4")
@pytest.mark.parametrize("keys", [([OTHER_KEY, KEY], [KEY]), ([KEY], [OTHER_KEY, KEY])])
@on_a_loop
async def test_one_key_in_common_is_enough(site, keys):
    front, owner = [await site.worker(key=key) for key in keys]
    await owner.request("/1A")

    assert (await front.request("/1B")).status == 200
    assert len(owner.ran) == 2


@pytest.mark.spec("WEB-4")
@on_a_loop
async def test_a_stranger_on_a_dead_owners_port_is_told_nothing(site):
    heard = []

    async def stranger(connection):
        async for frame in connection:
            heard.append(msgpack.unpackb(frame)[0])
            await connection.send(msgpack.packb((Frame.GREETING, ([bytes(32)], b""))))

    front = await site.worker()
    async with serve(stranger, "127.0.0.1", 0) as server:
        lease = site.lease_to(f"ws://127.0.0.1:{server.sockets[0].getsockname()[1]}")
        call = front.request("/1A")
        await until(lambda: len(heard) >= 2)
        lease.release()

        assert (await call).status == 200
    assert set(heard) == {Frame.HELLO}


@pytest.mark.spec("WEB-5", "WEB-11")
@pytest.mark.parametrize("there", [lambda _: (ACME, BOB), lambda _: None, lambda _: {}["secret"]])
@on_a_loop
async def test_the_owner_must_resolve_the_same_tenant(site, there, caplog):
    front, owner = await site.worker(), await site.worker(resolve=there)
    await owner.router.open_tenant_async(ACME, ALICE)

    assert ((await front.request("/1A")).status, owner.ran) == (503, [])
    assert "resolve does not name the same tenant" in caplog.text
    assert "secret" not in caplog.text


@pytest.mark.spec("WEB-6")
@on_a_loop
async def test_a_worker_without_the_tenant_neither_opens_it_nor_forwards(site):
    bystander, owner = await site.pair()
    bystander.router.calls.clear()
    async with greeted(bystander) as (link, offers):
        assert await answer_to(link, offers.sign(new_offer(bystander))) is Frame.DECLINE
    assert (bystander.router.calls, owner.ran) == ([], [])


@pytest.mark.spec("WEB-7")
@on_a_loop
async def test_an_accepted_offer_runs_only_on_the_go(site):
    _, owner = await site.pair()
    async with greeted(owner) as (link, offers):
        assert await answer_to(link, offers.sign(new_offer(owner))) is Frame.ACCEPT
        await asyncio.sleep(0.05)
        assert owner.ran == []

        await link.write(WAIT_S, Frame.GO)
        await until(lambda: owner.ran)


@pytest.mark.spec("WEB-11")
@on_a_loop
async def test_no_log_level_shows_a_header(site, caplog):
    for name in None, "websockets.client", "websockets.server", "tenure.asgi.protocol":
        caplog.set_level(logging.DEBUG, name)
    front, _ = await site.pair()

    assert (await front.request("/1A", headers=[(b"cookie", b"secret")])).status == 200
    assert not [record for record in caplog.records if "BINARY" in record.getMessage()]
    assert "secret" not in caplog.text
