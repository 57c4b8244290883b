"""WEB-6, WEB-8: finding the one place where a request can run."""

import asyncio
import secrets
from collections import deque
from contextlib import ExitStack, suppress
from typing import NamedTuple

from websockets.asyncio.client import connect
from websockets.exceptions import WebSocketException
from websockets.uri import parse_uri

from tenure.asgi.handling import NOT_APPLIED, UNKNOWN, Reply, handle
from tenure.asgi.interface import App, Receive, Scope, Send, log
from tenure.asgi.protocol import (
    CHALLENGE_BYTES,
    IDLE_S,
    OFFER_LIFE_MS,
    OPTIONS,
    Channel,
    Conversation,
    Frame,
    Link,
    LinkLostError,
    Offer,
    Signer,
    portable,
)
from tenure.asgi.shutdown import Lobby
from tenure.errors import BusyError, LeaseHeldError, OutcomeUnknownError, TenureError
from tenure.ids import TenantKey
from tenure.inside import Inside
from tenure.lease.rules import LeaseRecord
from tenure.router import Router
from tenure.tenant import Tenant

MAX_OWNERS = 8
MAX_ROUTES = 10_000

_FIRST_PAUSE_S = 0.005
_LONGEST_PAUSE_S = 0.2
_OFFERS_PER_TERM = 4

MAX_IDLE_LINKS = 128

_SILENT_TERMS = 0.75


class UnreachableError(TenureError):
    """The owner did not take the request, so nothing was applied."""


class RefusedError(TenureError):
    """The owner will not take the request however often it is offered. Nothing was applied."""


class Line(NamedTuple):
    """A link on which the other worker has proved who it is."""

    owner: str | None
    link: Link
    conversation: Conversation


class Peers:
    def __init__(self, router: Router) -> None:
        inside = Inside(router)
        self._signer = Signer(inside.keys)
        self._wall_ms = inside.runtime.wall_ms
        self._silence_s = inside.terms.ttl * _SILENT_TERMS
        self._idle: deque[Line] = deque()

    async def offer(self, lease: LeaseRecord, key: TenantKey, scope: Scope) -> Line:
        """Get the owner to accept. However this fails, or is cancelled, no handler runs."""
        expires_ms = self._wall_ms() + OFFER_LIFE_MS
        offer = Offer(key.organization, key.tenant_id, expires_ms, self._silence_s, portable(scope))
        line = self._reuse(lease.owner) or await self._dial(lease)
        try:
            await line.link.write(IDLE_S, Frame.OFFER, line.conversation.seal(offer))
            answer, why = await line.link.read(IDLE_S, Frame.ACCEPT, Frame.DECLINE, Frame.REFUSE)
            if answer is Frame.REFUSE:
                raise RefusedError(f"{lease.address} refused the offer: {why}")
        except BaseException:
            line.link.abort()
            raise
        if answer is Frame.DECLINE:
            self._keep(line)
            raise UnreachableError("it does not have the tenant open")
        return line

    async def relay(self, line: Line, key: TenantKey, receive: Receive, reply: Reply) -> None:
        """WEB-7: give the go, after which the request is answered here, one way or another."""
        async with Channel(line.link, self._silence_s) as channel:
            with suppress(LinkLostError):
                await line.link.write(self._silence_s, Frame.GO)
            upload = asyncio.create_task(_upload(receive, channel, line.link))
            try:
                while message := await channel.receive():
                    await reply.send(message)
            finally:
                upload.cancel()
            if channel.peer_failed is not None:
                await channel.end()
                self._keep(line)
        if reply.complete:
            return
        if upload.done() and not upload.cancelled() and (refusal := upload.result()):
            raise refusal
        if channel.peer_failed is None:
            log.warning("the owner of %s was lost during a request", key.name)
            await reply.fail(UNKNOWN, OutcomeUnknownError("the owner was lost in mid-response"))
        elif channel.peer_failed:
            raise RuntimeError(f"the application failed at the owner of {key.name}; see its log")

    def close(self) -> None:
        while self._idle:
            self._idle.pop().link.abort()

    async def _dial(self, lease: LeaseRecord) -> Line:
        try:
            uri = parse_uri(address := lease.address or "")
            # With a host and a port it follows no redirect to another, and it uses no proxy.
            link = Link(await connect(address, host=uri.host, port=uri.port, proxy=None, **OPTIONS))
        except (OSError, ValueError, WebSocketException) as error:
            raise UnreachableError(f"connecting failed with {type(error).__name__}") from None
        try:
            return Line(lease.owner, link, await self._greet(link, lease.owner or ""))
        except BaseException:
            link.abort()
            raise

    async def _greet(self, link: Link, owner: str) -> Conversation:
        """WEB-4: a dead owner's port may be anybody's by now."""
        challenge = secrets.token_bytes(CHALLENGE_BYTES)
        await link.write(IDLE_S, Frame.KNOCK, challenge)
        _, greeting = await link.read(IDLE_S, Frame.GREETING)
        with suppress(TypeError, ValueError):
            proof, theirs = greeting
            if self._signer.verify(proof, "greeting", owner, challenge):
                return Conversation(self._signer, owner, theirs)
        raise UnreachableError("what listens there is not the owner, or has another key")

    def _reuse(self, owner: str | None) -> Line | None:
        for line in reversed(self._idle):
            if line.owner == owner and line.link.is_open:
                self._idle.remove(line)
                return line
        return None

    def _keep(self, line: Line) -> None:
        self._idle.append(line)
        if len(self._idle) > MAX_IDLE_LINKS:
            self._idle.popleft().link.abort()


async def _upload(receive: Receive, channel: Channel, link: Link) -> Exception | None:
    """Returns what `receive` raised, as outer middleware does for a body that is too large."""
    try:
        while True:
            message = await receive()
            await channel.send(message)
            if message["type"].endswith(".disconnect"):
                return None
    except LinkLostError:
        return None
    except Exception as error:
        link.abort()  # or the handler would wait for the rest for ever
        return error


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
        self._ttl = Inside(router).terms.ttl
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
