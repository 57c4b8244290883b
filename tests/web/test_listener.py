"""The owner's side of forwarding, spoken to frame by frame. tests/link tests what lies under it."""

import asyncio
import logging
from contextlib import asynccontextmanager

import pytest

from models.defaults import ACME, ALICE, BOB, KEY
from tenure import LeaseRecord
from tenure.asgi import listener, transport
from tenure.asgi.protocol import WINDOW, Offer, portable_scope
from tenure.asgi.transport import AsyncLink
from tenure.link.frames import Frame
from tenure.link.network import LinkLostError
from tenure.router import peers_of
from tests.link.taps import tapped
from tests.web.harness import new_scope, on_a_loop, respond, until

pytestmark = pytest.mark.realtime

OTHER_KEY = bytes(32)
WAIT_S = 5.0
ANSWERS = Frame.ACCEPT, Frame.DECLINE, Frame.REFUSE


@asynccontextmanager
async def linked(site, worker):
    lease = LeaseRecord(owner=worker.router.owner, address=worker.router.address)
    dialer = peers_of(site.fleet.replica()).dialer
    made = await asyncio.to_thread(dialer.connect, lease, WAIT_S, for_requests=True)
    link = await AsyncLink.take_over(made)
    try:
        yield link
    finally:
        link.abort()


def new_offer():
    return Offer(ACME, ALICE, WAIT_S, portable_scope(new_scope("/1A")))


async def answer_to(link, offer):
    await link.write(WAIT_S, Frame.OFFER, offer)
    answer, _ = await link.read(WAIT_S, *ANSWERS)
    return answer


@pytest.mark.spec("WEB-4", "LINK-4")
@pytest.mark.parametrize(
    "offer",
    [None, (), new_offer()._replace(tenant_id="ann"), new_offer()._replace(request={}), (1, 2, 3)],
)
@on_a_loop
async def test_a_malformed_offer_ends_only_its_link(site, offer, caplog):
    front, owner = await site.pair()
    async with linked(site, owner) as link:
        await link.write(WAIT_S, Frame.OFFER, offer)
        await until(lambda: not link.is_open)

    assert (await front.request("/1A")).status == 200
    assert not caplog.records


@pytest.mark.spec("WEB-4", "LINK-4")
@on_a_loop
async def test_a_front_that_sends_without_credit_is_cut_off(site):
    heard, go_on = [], asyncio.Event()

    async def app(scope, receive, send):
        await go_on.wait()
        while (message := await receive())["type"] == "http.request":
            heard.append(message)
        heard.append(None)

    _, owner = await site.pair(app)
    async with linked(site, owner) as link:
        await answer_to(link, new_offer())
        await link.write(WAIT_S, Frame.GO)
        for _ in range(10 * transport.MAX_WAITING_FRAMES):
            await link.write(WAIT_S, Frame.MESSAGE, {"type": "http.request", "more_body": True})
        await until(lambda: owner.ran)
        await asyncio.sleep(0.05)
        go_on.set()
        await until(lambda: None in heard)

    assert len(heard) == WINDOW + 1


@pytest.mark.spec("WEB-4")
@on_a_loop
async def test_links_are_limited_in_number_and_idle_time(site, monkeypatch):
    monkeypatch.setattr(listener, "MAX_LINKS", 1)
    worker = await site.worker()
    async with linked(site, worker) as first:
        assert await answer_to(first, new_offer()) == Frame.DECLINE
        async with linked(site, worker) as second:
            with pytest.raises(LinkLostError):
                await answer_to(second, new_offer())

        monkeypatch.setattr(listener, "IDLE_S", 0.05)
        await answer_to(first, new_offer())
        await until(lambda: not first.is_open)


@pytest.mark.spec("WEB-4", "LINK-2")
@pytest.mark.parametrize("keys", [([OTHER_KEY, KEY], [KEY]), ([KEY], [OTHER_KEY, KEY])])
@on_a_loop
async def test_one_key_in_common_is_enough(site, keys):
    front, owner = [await site.worker(key=key) for key in keys]
    await owner.request("/1A")

    assert (await front.request("/1B")).status == 200
    assert len(owner.ran) == 2


@pytest.mark.spec("WEB-4", "LINK-3")
@on_a_loop
async def test_another_worker_on_a_dead_owners_port_is_told_nothing(site):
    resolved = []
    front, other = await site.worker(ttl=0.3), await site.worker(resolve=resolved.append)
    other.router.open()
    site.fleet.let_the_store_clock_pass(100)  # the other worker has not noticed yet
    site.lease_to(other.router.address)

    assert (await front.request("/1A")).status == 503
    assert resolved == []


@pytest.mark.spec("WEB-4", "LINK-2")
@on_a_loop
async def test_nothing_of_a_request_can_be_read_on_the_link(site):
    front, owner = await site.worker(), await site.worker(lambda _, __, s: respond(s, b"secret 3"))
    with tapped(owner.router) as tap:
        owner.router.open()
        call = await front.request("/secret-1", headers=[(b"cookie", b"secret 2")])

    assert (call.body, len(owner.ran)) == (b"secret 3", 1)
    assert len(tap) > 1000
    assert [word for word in (b"secret", b"cookie", ALICE.encode()) if word in tap] == []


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
    async with linked(site, bystander) as link:
        assert await answer_to(link, new_offer()) == Frame.DECLINE
    assert (bystander.router.calls, owner.ran) == ([], [])


@pytest.mark.spec("WEB-7")
@on_a_loop
async def test_an_accepted_offer_runs_only_on_the_go(site):
    _, owner = await site.pair()
    async with linked(site, owner) as link:
        assert await answer_to(link, new_offer()) == Frame.ACCEPT
        await asyncio.sleep(0.05)
        assert owner.ran == []

        await link.write(WAIT_S, Frame.GO)
        await until(lambda: owner.ran)


@pytest.mark.spec("WEB-11")
@on_a_loop
async def test_no_log_level_shows_a_header(site, caplog):
    caplog.set_level(logging.DEBUG)
    front, _ = await site.pair()

    assert (await front.request("/1A", headers=[(b"cookie", b"secret")])).status == 200
    assert "secret" not in caplog.text
