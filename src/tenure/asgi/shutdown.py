"""Stopping a worker without failing a request (WEB-10).

`on_sigterm` acts on the signal before the server does. The worker then hands its tenants off while
it still serves. `RequestTracker` knows which requests are running, so it can hand each tenant off
at a moment when it has none. The handoffs run side by side and share one deadline (STALL-2).
"""

import asyncio
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from types import FrameType

from tenure.asgi.handoff import HANDOFF_FAILED, give_up
from tenure.asgi.interface import Scope, log
from tenure.errors import LimitError
from tenure.ids import TenantKey
from tenure.remote.giving import WebRequest, pause_for_requests
from tenure.replica.aio import ThreadCall
from tenure.replica.handle import Handle
from tenure.router import Router, replica_of
from tenure.tenant import Tenant, handle_of
from tenure.waiting import Pool

HANDOFF_POLL_S = 0.25

LINGER_S = 1.0
"""How long SIGTERM is kept from the server, so that busy clients get `Connection: close` first."""

_CLOSE_DELAY_S = 0.05
_HOLD_POLL_S = 0.005


class RequestTracker:
    """Tracks the requests that run on each open tenant, and hands tenants off between them."""

    def __init__(self, router: Router) -> None:
        self._replica = replica_of(router, may_be_closed=True)
        self._pause_s = pause_for_requests(self._replica.terms.ttl)
        self._in_flight: dict[Handle, set[asyncio.Future[None]]] = {}
        self._paused: set[Handle] = set()
        self._handoffs: dict[Handle, asyncio.Task[None]] = {}
        self._threads = Pool(self._replica.runtime, 1)
        self._stopping_since: float | None = None

    @contextmanager
    def admit(self, tenant: Tenant, scope: Scope) -> Iterator[bool]:
        """Yield whether the request may run. If so, the tenant is not evicted meanwhile (WEB-2)."""
        handle = handle_of(tenant)
        # The request is counted before the check, or an eviction could begin between the two.
        is_websocket = scope["type"] == "websocket"
        handle.add_user(request := object() if is_websocket else WebRequest())
        try:
            is_held = handle in self._paused or handle.key in self._replica.holds
            if is_held or not handle.is_usable():
                yield False
            elif is_websocket:
                # A WebSocket may stay open for ever, so a handoff does not wait for it.
                yield True
            else:
                with self._track_request(handle):
                    yield True
        finally:
            handle.remove_user(request)

    async def wait_while_held(self, key: TenantKey, is_wanted: Callable[[], bool]) -> None:
        """MOVE-2: wait while the tenant is on its way to a replica that has asked for it."""
        while key in self._replica.holds and is_wanted():
            await asyncio.sleep(_HOLD_POLL_S)

    async def keep_handing_off(self) -> None:
        """Hand off every tenant that is or becomes open here, until cancelled.

        The router is not drained, so a request that finds no other owner can still run here.
        """
        while True:
            self._start_handoffs()
            await asyncio.sleep(HANDOFF_POLL_S)

    async def hand_off(self) -> None:
        """Hand off the tenants that are open, and wait for all handoffs to end."""
        self._start_handoffs()
        await asyncio.gather(*self._handoffs.values())

    @contextmanager
    def _track_request(self, handle: Handle) -> Iterator[None]:
        ended = asyncio.get_running_loop().create_future()
        requests = self._in_flight.setdefault(handle, set())
        requests.add(ended)
        try:
            yield
        finally:
            ended.set_result(None)
            requests.remove(ended)
            if not requests:
                del self._in_flight[handle]

    def _start_handoffs(self) -> None:
        now = asyncio.get_running_loop().time()
        if self._stopping_since is None:
            self._stopping_since = now
        for handle in self._replica.handles():
            if handle not in self._handoffs:
                patience = handle.services.settings.drain_timeout
                # A tenant that is opened late still gets one pause for its requests.
                deadline = max(self._stopping_since + patience, now + min(self._pause_s, patience))
                self._handoffs[handle] = asyncio.create_task(self._hand_off(handle, deadline))

    async def _hand_off(self, handle: Handle, deadline: float) -> None:
        try:
            # A slow request must not stall the others. After a failed try, new requests are
            # admitted again while we wait for the slow one.
            while not await self._try_hand_off(handle, deadline):
                await self._wait_for_requests(handle, _time_until(deadline))
        except LimitError as error:  # no thread could be started
            log.warning(HANDOFF_FAILED, handle.key.name, error)
        finally:
            del self._handoffs[handle]

    async def _try_hand_off(self, handle: Handle, deadline: float) -> bool:
        """Pause new requests, wait briefly for the running ones, and give the tenant up.

        Return `False`, and keep the tenant, if some still run and the deadline is still ahead.
        """
        self._paused.add(handle)
        try:
            await self._wait_for_requests(handle, min(self._pause_s, _time_until(deadline)))
            if handle in self._in_flight and _time_until(deadline) > 0:
                return False
            call = partial(give_up, handle, _time_until(deadline))
            await ThreadCall(self._threads, handle, call).result()
            return True
        finally:
            self._paused.remove(handle)

    async def _wait_for_requests(self, handle: Handle, timeout: float) -> None:
        """Wait for the requests that are running at this moment, but not for later ones."""
        if requests := self._in_flight.get(handle):
            await asyncio.wait(list(requests), timeout=timeout)


def _time_until(deadline: float) -> float:
    return deadline - asyncio.get_running_loop().time()


@contextmanager
def on_sigterm(begin_shutdown: Callable[[], None]) -> Iterator[None]:
    """At SIGTERM, call `begin_shutdown`, and the server's own handler `LINGER_S` later.

    This does nothing off the main thread, or if the server has no handler to chain to.
    """
    loop = asyncio.get_running_loop()
    theirs = signal.getsignal(signal.SIGTERM)
    timers: list[asyncio.TimerHandle] = []

    def begin(their_handler: Callable[[int, None], object]) -> None:
        if not timers:  # gunicorn repeats the signal
            timers.append(loop.call_later(LINGER_S, their_handler, signal.SIGTERM, None))
            timers.extend(_stop_accepting(their_handler))
            begin_shutdown()

    def ours(number: int, frame: FrameType | None) -> None:
        loop.call_soon_threadsafe(begin, theirs)  # type: ignore[arg-type]

    if callable(theirs):
        with suppress(ValueError):  # raised off the main thread
            signal.signal(signal.SIGTERM, ours)
    try:
        yield
    finally:
        for timer in timers:
            timer.cancel()
        if signal.getsignal(signal.SIGTERM) is ours:
            signal.signal(signal.SIGTERM, theirs)


def _stop_accepting(handler: object) -> Iterator[asyncio.TimerHandle]:
    """Make uvicorn stop accepting connections, and yield the timers that close its sockets.

    Left alone, uvicorn accepts until it stops, and then drops the connections whose request has not
    yet arrived. ASGI gives no access to its sockets, but its signal handler is a method of its
    server, which has them.
    """
    loop = asyncio.get_running_loop()
    for server in getattr(getattr(handler, "__self__", None), "servers", ()):
        for socket in server.sockets or ():
            loop.remove_reader(socket.fileno())
        # The close is delayed, because it would drop a connection that asyncio is still setting up.
        yield loop.call_later(_CLOSE_DELAY_S, server.close)
