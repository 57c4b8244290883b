"""A worker's start, its SIGTERM and its end."""

import asyncio
import signal
import socket
from contextlib import asynccontextmanager
from functools import partial

import pytest
import uvicorn
from fastapi import FastAPI, Request

import tenure
from models.defaults import ACME, ALICE
from tenure.asgi import TenantMiddleware, shutdown
from tests.fleet import book, seats
from tests.web.harness import AsgiCall, books_its_path, by_header, new_scope, on_a_loop, until

pytestmark = pytest.mark.realtime


def added_to(app):
    def wrap(_, **options):
        app.add_middleware(TenantMiddleware, **options)
        return app

    return wrap


@pytest.mark.spec("WEB-1")
@on_a_loop
async def test_the_applications_lifespan_and_state_reach_a_forwarded_handler(site):
    at_the_end = []

    @asynccontextmanager
    async def lifespan(app):
        yield {"colour": "green"}
        at_the_end.append(owner.router.open().run(seats))

    app = FastAPI(lifespan=lifespan, title="owner")

    @app.post("/")
    def route(request: Request):
        request.state.tenant.run(book("1A"))
        return f"{request.state.colour} {request.app.title}"

    front, owner = await site.worker(), await site.worker(wrap=added_to(app))
    owner.router.open()

    assert (await front.request()).body == b'"green owner"'
    assert owner.state == {"colour": "green"}
    assert await owner.announce("shutdown") == {"type": "lifespan.shutdown.complete"}
    assert (at_the_end, site.fleet.row().owner) == ([["1A"]], None)


@pytest.mark.spec("WEB-1")
@pytest.mark.parametrize("event", ["startup", "shutdown"])
@on_a_loop
async def test_the_applications_failure_is_passed_on_and_the_router_closed(site, event):
    @asynccontextmanager
    async def lifespan(app):
        if event == "shutdown":
            yield
        raise ZeroDivisionError

    worker = await site.worker(wrap=added_to(FastAPI(lifespan=lifespan)))
    await worker.stop()

    assert worker.lifespan.sent[-1]["type"] == f"lifespan.{event}.failed"
    assert "ZeroDivisionError" in worker.lifespan.sent[-1]["message"]
    with pytest.raises(tenure.TenantClosedError):
        worker.router.open()


@pytest.mark.spec("WEB-1")
@on_a_loop
async def test_an_application_may_raise_at_a_lifespan(site):
    worker = await site.worker(wrap=lambda _, **given: TenantMiddleware(books_its_path, **given))

    assert (await worker.request("/1A")).status == 200


@pytest.mark.spec("WEB-1")
@on_a_loop
async def test_a_router_that_cannot_be_made_fails_the_start(site):
    [answer] = (await site.worker(ttl=-1)).lifespan.sent

    assert answer["type"] == "lifespan.startup.failed"
    assert "ttl must be" in answer["message"]


@pytest.mark.spec("WEB-1")
@on_a_loop
async def test_the_listener_takes_the_first_free_port_and_leases_name_it(site):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        stuck = await site.worker(wrap=partial(TenantMiddleware, ports=[port]))
        worker = await site.worker(wrap=partial(TenantMiddleware, ports=[port, 0]))
    await worker.request("/1A")

    assert "every port given is in use" in stuck.lifespan.sent[0]["message"]
    assert site.fleet.row().address == worker.router.address
    assert worker.router.address.startswith("tenure://127.0.0.1:")


@pytest.mark.spec("WEB-1")
@pytest.mark.parametrize(
    "wrong",
    [{"router": "./data"}, {"resolve": None}, {"host": "0.0.0.0"}, {"host": "a"}, {"ports": 80}],
)
def test_a_wrong_setting_is_refused_by_name(wrong):
    with pytest.raises(tenure.UsageError, match=f"^{next(iter(wrong))} must"):
        TenantMiddleware(books_its_path, **{"router": list, "resolve": by_header} | wrong)


@pytest.mark.spec("WEB-1")
@on_a_loop
async def test_without_a_lifespan_it_says_so(site):
    with pytest.raises(tenure.UsageError, match="needs lifespan events"):
        await AsgiCall(
            TenantMiddleware(books_its_path, router=list, resolve=by_header), new_scope()
        )


@pytest.mark.spec("WEB-1", "LINK-1")
@on_a_loop
async def test_the_routers_listen_is_used_unless_the_middleware_names_its_own(site):
    usual = await site.worker(listen="127.0.0.2")
    named = await site.worker(listen="127.0.0.2", wrap=partial(TenantMiddleware, host="127.0.0.3"))
    replaced = await site.worker(address="http://10.0.0.5:8000")

    hosts = [each.router.address.rpartition(":")[0] for each in (usual, named, replaced)]
    assert hosts == [f"tenure://127.0.0.{number}" for number in (2, 3, 1)]


@pytest.fixture
def server_heard(monkeypatch):
    """The signals that reach the handler of the test's "server"."""
    monkeypatch.setattr(shutdown, "LINGER_S", 0.05)
    monkeypatch.setattr(shutdown, "HANDOFF_POLL_S", 0.02)
    heard = []
    before = signal.signal(signal.SIGTERM, lambda number, _: heard.append(number))
    yield heard
    signal.signal(signal.SIGTERM, before)


async def leaving_pair(site, app=books_its_path, **settings):
    """A front that stays, and an owner that alone hears the next SIGTERM."""
    servers_handler = signal.getsignal(signal.SIGTERM)
    front = await site.worker(app)
    signal.signal(signal.SIGTERM, servers_handler)
    owner = await site.worker(app, **settings)
    await owner.router.open_tenant_async(ACME, ALICE)
    return front, owner


def slow_at(path, finish):
    async def app(scope, receive, send):
        if scope["path"] == path:
            await finish.wait()
        await books_its_path(scope, receive, send)

    return app


@pytest.mark.spec("WEB-10")
@on_a_loop
async def test_sigterm_hands_off_and_then_reaches_the_server_once(site, server_heard):
    servers_handler = signal.getsignal(signal.SIGTERM)
    _, owner = await leaving_pair(site)

    signal.raise_signal(signal.SIGTERM)
    signal.raise_signal(signal.SIGTERM)
    await until(lambda: server_heard and site.fleet.row().owner is None)
    await owner.stop()

    assert server_heard == [signal.SIGTERM]
    assert signal.getsignal(signal.SIGTERM) is servers_handler


@pytest.mark.spec("WEB-10")
@on_a_loop
async def test_uvicorn_has_stopped_accepting_by_the_time_it_hears(site, server_heard, monkeypatch):
    monkeypatch.setattr(shutdown, "LINGER_S", 0.2)
    server = uvicorn.Server(uvicorn.Config(books_its_path, log_config=None))
    server.servers = [await asyncio.start_server(print, "127.0.0.1", 0)]
    signal.signal(signal.SIGTERM, server.handle_exit)
    await site.worker()

    signal.raise_signal(signal.SIGTERM)
    await until(lambda: server.should_exit)

    assert not server.servers[0].is_serving()


@pytest.mark.spec("WEB-10")
@on_a_loop
async def test_a_slow_request_finishes_and_does_not_stall_the_others(site, server_heard):
    finish = asyncio.Event()
    front, owner = await leaving_pair(site, slow_at("/slow", finish), ttl=2)
    slow = front.request("/slow")
    await until(lambda: owner.ran)

    signal.raise_signal(signal.SIGTERM)
    await until(lambda: server_heard)
    assert (await front.request("/meanwhile")).status == 200
    finish.set()
    assert (await slow).status == 200
    await until(lambda: site.fleet.row().owner is None)
    assert (await front.request("/after")).status == 200

    assert (len(owner.ran), len(front.ran)) == (2, 1)
    assert site.seats() == ["meanwhile", "slow", "after"]


@pytest.mark.spec("WEB-10", "WEB-9")
@on_a_loop
async def test_a_request_holds_the_handoff_up_for_drain_timeout_at_most(site, server_heard):
    finish = asyncio.Event()
    front, owner = await leaving_pair(site, slow_at("/slow", finish), drain_timeout=0)
    slow = front.request("/slow")
    await until(lambda: owner.ran)

    signal.raise_signal(signal.SIGTERM)
    await until(lambda: site.fleet.row().owner is None)
    finish.set()

    assert ((await slow).status, site.seats()) == (503, [])


@pytest.mark.spec("WEB-10")
@on_a_loop
async def test_a_leaving_worker_serves_or_forwards_and_ends_keep_alive(site, server_heard):
    front, leaving = await leaving_pair(site)
    assert b"connection" not in (await leaving.request("/before")).headers
    signal.raise_signal(signal.SIGTERM)
    await until(lambda: site.fleet.row().owner is None)

    served = await leaving.request("/nobody-owns-it")
    await until(lambda: site.fleet.row().owner is None)
    await front.request("/taken")
    forwarded = await leaving.request("/forwarded")

    for call in served, forwarded:
        assert (call.status, call.headers[b"connection"]) == (200, b"close")
    assert (len(leaving.ran), len(front.ran)) == (2, 2)


@pytest.mark.spec("WEB-10")
@on_a_loop
async def test_a_shutdown_without_a_signal_lets_forwarded_requests_finish(site):
    finish = asyncio.Event()
    front, owner = await site.pair(slow_at("/slow", finish))
    slow = front.request("/slow")
    await until(lambda: owner.ran)

    stopping = asyncio.create_task(owner.stop())
    await asyncio.sleep(0.05)
    finish.set()
    await stopping

    assert ((await slow).status, site.fleet.row().owner) == (200, None)


@pytest.mark.spec("WEB-10", "WEB-3")
@on_a_loop
async def test_a_websocket_does_not_hold_a_shutdown_up(site):
    async def listens(scope, receive, send):
        await send({"type": "websocket.accept"})
        await receive()

    front, owner = await site.pair(listens)
    call = front.begin(type="websocket")
    await until(lambda: call.sent)

    await owner.stop()

    assert (await call).sent[-1] == {"type": "websocket.close", "code": 1012}


@pytest.mark.spec("WEB-10", "STALL-2")
@pytest.mark.slow
@on_a_loop
async def test_stuck_tenants_share_one_drain_timeout_and_an_idle_one_goes_at_once(site):
    finish, working = asyncio.Event(), []

    async def stuck(db):
        working.append(db)
        await finish.wait()
        book("late")(db)

    async def app(scope, receive, send):
        await scope["state"]["tenant"].run_async(stuck)

    worker = await site.worker(app, ttl=4, drain_timeout=3)
    calls = [worker.request(tenant_id=f"t-{number:032d}") for number in range(24)]
    await until(lambda: len(working) == len(calls))
    await worker.router.open_tenant_async(ACME, ALICE)
    now = asyncio.get_running_loop().time
    began, stopping = now(), asyncio.create_task(worker.stop())

    await until(lambda: site.fleet.row().owner is None)
    assert now() - began < 2
    await stopping
    assert 3 <= now() - began < 2 * 3
    finish.set()
    assert {(await call).status for call in calls} == {503}
