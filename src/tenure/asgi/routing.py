"""WEB-6, WEB-8: finding the one place where a request can run."""

import asyncio
from contextlib import ExitStack

from tenure.asgi.handling import handle
from tenure.asgi.interface import App, Receive, Scope, Send, log
from tenure.asgi.link import LinkLostError
from tenure.asgi.lobby import Lobby
from tenure.asgi.peers import Line, Peers, UnreachableError
from tenure.asgi.replies import NOT_APPLIED, Reply
from tenure.errors import BusyError, LeaseHeldError, TenureError
from tenure.ids import TenantKey
from tenure.lease.rules import LeaseRecord
from tenure.router import Router, replica_of
from tenure.tenant import Tenant

MAX_OWNERS = 8
MAX_ROUTES = 10_000

_FIRST_PAUSE_S = 0.005
_LONGEST_PAUSE_S = 0.2
_OFFERS_PER_TERM = 4


class Patience:
    """One request's: a lease term for each owner, and only so many owners."""

    def __init__(self, ttl: float) -> None:
        self._now = asyncio.get_running_loop().time
        self._ttl = ttl
        self._deadline = self._now() + ttl
        self._epochs: set[int] = set()
        self._pause_s = _FIRST_PAUSE_S

    def for_offer(self, epoch: int) -> float:
        """How long this epoch's owner may take to accept, before the lease is looked at again."""
        if epoch not in self._epochs:
            if len(self._epochs) >= MAX_OWNERS:
                raise BusyError(f"{MAX_OWNERS} owners in a row did not take the request")
            self._epochs.add(epoch)
            self._deadline = self._now() + self._ttl
        return min(self._deadline - self._now(), self._ttl / _OFFERS_PER_TERM)

    def is_over(self) -> bool:
        return self._now() >= self._deadline

    async def pause(self) -> None:
        await asyncio.sleep(min(self._pause_s, self._deadline - self._now()))
        self._pause_s = min(2 * self._pause_s, _LONGEST_PAUSE_S)


class Dispatcher:
    def __init__(self, app: App, router: Router, lobby: Lobby, peers: Peers) -> None:
        self._app = app
        self._router = router
        self._ttl = replica_of(router, may_be_closed=True).services.terms.ttl
        self._lobby = lobby
        self._peers = peers
        self._routes: dict[TenantKey, LeaseRecord] = {}
        """Spares the store a call for each request. A stale one is harmless: it is declined."""

    async def dispatch(self, key: TenantKey, scope: Scope, receive: Receive, send: Send) -> None:
        with ExitStack() as stay:
            try:
                place = await self._find_place(key, scope, stay)
            except TenureError as error:
                log.warning("a request for %s was not run: %s", key.name, error)
                return await Reply(scope, send).fail(NOT_APPLIED, error)
            if isinstance(place, Tenant):
                return await handle(self._app, place, scope, receive, send)
        return await self._peers.relay(place, key, receive, Reply(scope, send))

    async def _find_place(self, key: TenantKey, scope: Scope, stay: ExitStack) -> Tenant | Line:
        """All that is ever repeated is here, before any handler has run or any body is read."""
        patience = Patience(self._ttl)
        trouble = "it is being handed off"
        while True:
            # One try starts after the deadline, when a dead owner's lease is sure to be over.
            was_over = patience.is_over()
            found = self._routes.get(key) or await self._open(key)
            if isinstance(found, Tenant):
                with ExitStack() as visit:
                    if visit.enter_context(self._lobby.visit(found, scope)):
                        stay.push(visit.pop_all())
                        return found
            elif (timeout := patience.for_offer(found.epoch)) > 0:
                try:
                    return await self._offer(found, key, scope, timeout)
                except (UnreachableError, LinkLostError, TimeoutError) as error:
                    trouble = f"its owner is at {found.address}, but {str(error) or 'is silent'}"
            else:
                self._routes.pop(key, None)
            if was_over and patience.is_over():
                raise BusyError(trouble)
            await patience.pause()

    async def _open(self, key: TenantKey) -> Tenant | LeaseRecord:
        try:
            return await self._router.open_tenant_async(key.organization, key.tenant_id)
        except LeaseHeldError as held:
            return held.record

    async def _offer(
        self, lease: LeaseRecord, key: TenantKey, scope: Scope, timeout: float
    ) -> Line:
        try:
            async with asyncio.timeout(timeout):
                line = await self._peers.offer(lease, key, scope)
        except Exception:
            self._routes.pop(key, None)
            raise
        self._routes[key] = lease
        if len(self._routes) > MAX_ROUTES:
            del self._routes[next(iter(self._routes))]
        return line
