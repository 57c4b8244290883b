"""Stopping a worker without failing a request (WEB-10).

`on_sigterm` acts on the signal before the server does. The worker then hands its tenants off while
it still serves. `RequestTracker` knows which requests are running, so it can hand each tenant off
at a moment when it has none.
"""

import asyncio
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType

from tenure.asgi.interface import Scope, log
from tenure.errors import TenureError
from tenure.replica.aio import offload
from tenure.replica.handle import Handle
from tenure.router import Router, replica_of
from tenure.tenant import Tenant, handle_of

HANDOFF_POLL_S = 0.25
MAX_PAUSE_S = 1.0

_MAX_CONCURRENT_HANDOFFS = 8
_PAUSES_PER_TERM = 4

LINGER_S = 1.0
"""How long SIGTERM is kept from the server, so that busy clients get `Connection: close` first."""

_CLOSE_DELAY_S = 0.05


class RequestTracker:
    """Tracks the requests that run on each open tenant, and hands tenants off between them."""

    def __init__(self, router: Router) -> None:
        self._replica = replica_of(router, may_be_closed=True)
        self._pause_s = min(self._replica.terms.ttl / _PAUSES_PER_TERM, MAX_PAUSE_S)
        self._in_flight: dict[Handle, set[asyncio.Future[None]]] = {}
        self._paused: set[Handle] = set()
        self._handoffs: dict[Handle, asyncio.Task[None]] = {}
        self._slots = asyncio.Semaphore(_MAX_CONCURRENT_HANDOFFS)

    @contextmanager
    def admit(self, tenant: Tenant, scope: Scope) -> Iterator[bool]:
        """Yield whether the request may run. If so, the tenant is not evicted meanwhile (WEB-2)."""
        handle = handle_of(tenant)
        # The request is counted before the check, or an eviction could begin between the two.
        handle.add_user(request := object())
        try:
            if handle in self._paused or not handle.is_usable():
                yield False
            elif scope["type"] == "websocket":
                # A WebSocket may stay open for ever, so a handoff does not wait for it.
                yield True
            else:
                with self._track_request(handle):
                    yield True
        finally:
            handle.remove_user(request)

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
        for handle in self._replica.handles():
            if handle not in self._handoffs:
                self._handoffs[handle] = asyncio.create_task(self._hand_off(handle))

    async def _hand_off(self, handle: Handle) -> None:
        now = asyncio.get_running_loop().time
        deadline = now() + handle.services.settings.drain_timeout
        try:
            # A slow request must not stall the others. After a failed try, new requests are
            # admitted again while we wait for the slow one.
            while not await self._try_hand_off(handle, force=now() >= deadline):
                await self._wait_for_requests(handle, deadline - now())
        except TenureError as error:
            log.warning("the handoff of %s failed: %s", handle.key.name, error)
        finally:
            del self._handoffs[handle]

    async def _try_hand_off(self, handle: Handle, *, force: bool) -> bool:
        """Pause new requests, wait briefly for the running ones, and release the tenant.

        Return `False`, without releasing, if some still run. With `force`, do not wait for them.
        """
        async with self._slots:
            self._paused.add(handle)
            try:
                if not force:
                    await self._wait_for_requests(handle, self._pause_s)
                    if handle in self._in_flight:
                        return False
                await offload(handle.services, handle.release)
                return True
            finally:
                self._paused.remove(handle)

    async def _wait_for_requests(self, handle: Handle, timeout: float) -> None:
        """Wait for the requests that are running at this moment, but not for later ones."""
        if requests := self._in_flight.get(handle):
            await asyncio.wait(list(requests), timeout=timeout)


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
