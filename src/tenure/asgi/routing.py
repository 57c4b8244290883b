"""WEB-6, WEB-8: finding the one place where a request can run."""

from __future__ import annotations

import asyncio
import secrets
from collections import deque
from contextlib import ExitStack, suppress
from typing import NamedTuple

from websockets.asyncio.client import connect
from websockets.exceptions import WebSocketException
from websockets.uri import parse_uri

from tenure.asgi.handling import NOT_APPLIED, UNKNOWN, ResponseSender, run_request
from tenure.asgi.interface import App, Receive, Scope, Send, log
from tenure.asgi.protocol import (
    CHALLENGE_BYTES,
    IDLE_S,
    OFFER_LIFE_MS,
    OPTIONS,
    Frame,
    LinkLostError,
    MessageChannel,
    Offer,
    OfferSigner,
    PeerLink,
    Signer,
    portable_scope,
)
from tenure.asgi.shutdown import RequestTracker
from tenure.errors import BusyError, LeaseHeldError, OutcomeUnknownError, TenureError
from tenure.ids import TenantKey
from tenure.inside import Inside
from tenure.lease.rules import LeaseRecord
from tenure.router import Router
from tenure.tenant import Tenant

MAX_OWNERS = 8
MAX_ROUTES = 10_000
MAX_IDLE_LINKS = 128

_FIRST_PAUSE_S = 0.005
_LONGEST_PAUSE_S = 0.2
_OFFERS_PER_TERM = 4

_MAX_SILENCE_TERMS = 0.75


class OwnerUnreachableError(TenureError):
    """The owner did not take the request, so nothing was applied."""


class OfferRefusedError(TenureError):
    """The owner will not take the request however often it is offered. Nothing was applied."""


class AuthenticatedLink(NamedTuple):
    """A link on which the other worker has proved who it is."""

    owner: str | None
    link: PeerLink
    offers: OfferSigner


class RetryBudget:
    """One request's: a lease term for each owner, and only so many owners."""

    def __init__(self, ttl: float) -> None:
        self._now = asyncio.get_running_loop().time
        self._ttl = ttl
        self._deadline = self._now() + ttl
        self._epochs: set[int] = set()
        self._pause_s = _FIRST_PAUSE_S

    def offer_timeout(self, epoch: int) -> float:
        """How long this epoch's owner may take to accept, before the lease is looked at again."""
        if epoch not in self._epochs:
            if len(self._epochs) >= MAX_OWNERS:
                raise BusyError(f"{MAX_OWNERS} owners in a row did not take the request")
            self._epochs.add(epoch)
            self._deadline = self._now() + self._ttl
        return min(self._deadline - self._now(), self._ttl / _OFFERS_PER_TERM)

    def is_spent(self) -> bool:
        return self._now() >= self._deadline

    async def pause(self) -> None:
        await asyncio.sleep(min(self._pause_s, self._deadline - self._now()))
        self._pause_s = min(2 * self._pause_s, _LONGEST_PAUSE_S)


class RequestDispatcher:
    def __init__(
        self, app: App, router: Router, tracker: RequestTracker, peers: PeerClient
    ) -> None:
        self._app = app
        self._router = router
        self._ttl = Inside(router).terms.ttl
        self._tracker = tracker
        self._peers = peers
        self._routes: dict[TenantKey, LeaseRecord] = {}
        """Spares the store a call for each request. A stale one is harmless: it is declined."""

    async def dispatch(self, key: TenantKey, scope: Scope, receive: Receive, send: Send) -> None:
        with ExitStack() as admission:
            try:
                target = await self._find_target(key, scope, admission)
            except TenureError as error:
                log.warning("a request for %s was not run: %s", key.name, error)
                return await ResponseSender(scope, send).fail(NOT_APPLIED, error)
            if isinstance(target, Tenant):
                return await run_request(self._app, target, scope, receive, send)
        return await self._peers.relay(target, key, receive, ResponseSender(scope, send))

    async def _find_target(
        self, key: TenantKey, scope: Scope, admission: ExitStack
    ) -> Tenant | AuthenticatedLink:
        """All that is ever repeated is here, before any handler has run or any body is read."""
        budget = RetryBudget(self._ttl)
        reason = "it is being handed off"
        while True:
            # One try starts after the deadline, when a dead owner's lease is sure to be over.
            was_spent = budget.is_spent()
            found = self._routes.get(key) or await self._open(key)
            if isinstance(found, Tenant):
                with ExitStack() as attempt:
                    if attempt.enter_context(self._tracker.admit(found, scope)):
                        admission.push(attempt.pop_all())
                        return found
            elif (timeout := budget.offer_timeout(found.epoch)) > 0:
                try:
                    return await self._offer(found, key, scope, timeout)
                except (OwnerUnreachableError, LinkLostError, TimeoutError) as error:
                    reason = f"its owner is at {found.address}, but {str(error) or 'is silent'}"
            else:
                self._routes.pop(key, None)
            if was_spent and budget.is_spent():
                raise BusyError(reason)
            await budget.pause()

    async def _open(self, key: TenantKey) -> Tenant | LeaseRecord:
        try:
            return await self._router.open_tenant_async(key.organization, key.tenant_id)
        except LeaseHeldError as held:
            return held.record

    async def _offer(
        self, lease: LeaseRecord, key: TenantKey, scope: Scope, timeout: float
    ) -> AuthenticatedLink:
        try:
            async with asyncio.timeout(timeout):
                peer = await self._peers.offer(lease, key, scope)
        except Exception:
            self._routes.pop(key, None)
            raise
        self._routes[key] = lease
        if len(self._routes) > MAX_ROUTES:
            del self._routes[next(iter(self._routes))]
        return peer


class PeerClient:
    def __init__(self, router: Router) -> None:
        replica = Inside(router)
        self._signer = Signer(replica.keys)
        self._wall_ms = replica.runtime.wall_ms
        self._silence_s = replica.terms.ttl * _MAX_SILENCE_TERMS
        self._idle: deque[AuthenticatedLink] = deque()

    async def offer(self, lease: LeaseRecord, key: TenantKey, scope: Scope) -> AuthenticatedLink:
        """Get the owner to accept. However this fails, or is cancelled, no handler runs."""
        expires_ms = self._wall_ms() + OFFER_LIFE_MS
        request = portable_scope(scope)
        offer = Offer(key.organization, key.tenant_id, expires_ms, self._silence_s, request)
        peer = self._take_idle(lease.owner) or await self._connect(lease)
        try:
            await peer.link.write(IDLE_S, Frame.OFFER, peer.offers.sign(offer))
            answer, why = await peer.link.read(IDLE_S, Frame.ACCEPT, Frame.DECLINE, Frame.REFUSE)
            if answer is Frame.REFUSE:
                raise OfferRefusedError(f"{lease.address} refused the offer: {why}")
        except BaseException:
            peer.link.abort()
            raise
        if answer is Frame.DECLINE:
            self._put_idle(peer)
            raise OwnerUnreachableError("it does not have the tenant open")
        return peer

    async def relay(
        self, peer: AuthenticatedLink, key: TenantKey, receive: Receive, sender: ResponseSender
    ) -> None:
        """WEB-7: give the go, after which the request is answered here, one way or another."""
        async with MessageChannel(peer.link, self._silence_s) as channel:
            with suppress(LinkLostError):
                await peer.link.write(self._silence_s, Frame.GO)
            upload = asyncio.create_task(_upload(receive, channel, peer.link))
            try:
                while message := await channel.receive():
                    await sender.send(message)
            finally:
                upload.cancel()
            if channel.peer_failed is not None:
                await channel.end()
                self._put_idle(peer)
        if sender.complete:
            return
        if upload.done() and not upload.cancelled() and (upload_error := upload.result()):
            raise upload_error
        if channel.peer_failed is None:
            log.warning("the owner of %s was lost during a request", key.name)
            await sender.fail(UNKNOWN, OutcomeUnknownError("the owner was lost in mid-response"))
        elif channel.peer_failed:
            raise RuntimeError(f"the application failed at the owner of {key.name}; see its log")

    def close(self) -> None:
        while self._idle:
            self._idle.pop().link.abort()

    async def _connect(self, lease: LeaseRecord) -> AuthenticatedLink:
        try:
            uri = parse_uri(address := lease.address or "")
            # With a host and a port it follows no redirect to another, and it uses no proxy.
            connection = await connect(address, host=uri.host, port=uri.port, proxy=None, **OPTIONS)
        except (OSError, ValueError, WebSocketException) as error:
            raise OwnerUnreachableError(f"connecting failed with {type(error).__name__}") from None
        link = PeerLink(connection)
        try:
            offers = await self._handshake(link, lease.owner or "")
            return AuthenticatedLink(lease.owner, link, offers)
        except BaseException:
            link.abort()
            raise

    async def _handshake(self, link: PeerLink, owner: str) -> OfferSigner:
        """WEB-4: a dead owner's port may be anybody's by now."""
        challenge = secrets.token_bytes(CHALLENGE_BYTES)
        await link.write(IDLE_S, Frame.HELLO, challenge)
        _, greeting = await link.read(IDLE_S, Frame.GREETING)
        with suppress(TypeError, ValueError):
            proof, theirs = greeting
            if self._signer.verify(proof, "greeting", owner, challenge):
                return OfferSigner(self._signer, owner, theirs)
        raise OwnerUnreachableError("what listens there is not the owner, or has another key")

    def _take_idle(self, owner: str | None) -> AuthenticatedLink | None:
        for peer in reversed(self._idle):
            if peer.owner == owner and peer.link.is_open:
                self._idle.remove(peer)
                return peer
        return None

    def _put_idle(self, peer: AuthenticatedLink) -> None:
        self._idle.append(peer)
        if len(self._idle) > MAX_IDLE_LINKS:
            self._idle.popleft().link.abort()


async def _upload(receive: Receive, channel: MessageChannel, link: PeerLink) -> Exception | None:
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
