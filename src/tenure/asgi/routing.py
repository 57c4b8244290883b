"""The front's side: finding where a request can run, and forwarding it there (WEB-6, WEB-8).

The front tries to open the tenant. If that works, the request runs here. If another worker holds
the lease, the front offers the request at the address in that lease. It repeats this until the
request is admitted somewhere, or its `RetryBudget` is spent.
"""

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
from tenure.lease.rules import LeaseRecord
from tenure.router import Router, replica_of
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
    """Limits one request's retries to a lease term for each owner, and to `MAX_OWNERS` owners."""

    def __init__(self, ttl: float) -> None:
        self._now = asyncio.get_running_loop().time
        self._ttl = ttl
        self._deadline = self._now() + ttl
        self._epochs: set[int] = set()
        self._pause_s = _FIRST_PAUSE_S

    def offer_timeout(self, epoch: int) -> float:
        """Return the timeout for one offer. A new epoch moves the deadline to a term from now."""
        if epoch not in self._epochs:
            if len(self._epochs) >= MAX_OWNERS:
                raise BusyError(f"{MAX_OWNERS} owners in a row did not take the request")
            self._epochs.add(epoch)
            self._deadline = self._now() + self._ttl
        return min(self._deadline - self._now(), self._ttl / _OFFERS_PER_TERM)

    def is_spent(self) -> bool:
        return self._now() >= self._deadline

    async def pause(self) -> None:
        """Sleep before the next try, with exponential backoff."""
        await asyncio.sleep(min(self._pause_s, self._deadline - self._now()))
        self._pause_s = min(2 * self._pause_s, _LONGEST_PAUSE_S)


class RequestDispatcher:
    """Runs each request here if this worker can own its tenant, and forwards it otherwise."""

    def __init__(
        self, app: App, router: Router, tracker: RequestTracker, peers: PeerClient
    ) -> None:
        self._app = app
        self._router = router
        self._ttl = replica_of(router, may_be_closed=True).terms.ttl
        self._tracker = tracker
        self._peers = peers
        self._routes: dict[TenantKey, LeaseRecord] = {}
        """A cache of leases, which saves a store call. A stale entry costs only a failed offer."""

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
        """Return the tenant if it is open here, or a link on which its owner has accepted.

        This is the only retry loop. It is safe because no handler has run and no body has been
        read. A local tenant stays protected from eviction until `admission` closes.
        """
        budget = RetryBudget(self._ttl)
        reason = "it is being handed off"
        while True:
            # The last try starts after the deadline, when a dead owner's lease has surely expired.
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
        """Open the tenant here, or return the lease of the worker that holds it."""
        try:
            return await self._router.open_tenant_async(key.organization, key.tenant_id)
        except LeaseHeldError as held:
            return held.record

    async def _offer(
        self, lease: LeaseRecord, key: TenantKey, scope: Scope, timeout: float
    ) -> AuthenticatedLink:
        """Offer the request to the lease's owner, and cache the lease only if it accepts."""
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
    """Forwards requests to other workers, and keeps idle links to them for reuse."""

    def __init__(self, router: Router) -> None:
        replica = replica_of(router, may_be_closed=True)
        self._signer = Signer(replica.storage.keys)
        self._wall_ms = replica.runtime.wall_ms
        self._silence_s = replica.terms.ttl * _MAX_SILENCE_TERMS
        self._idle: deque[AuthenticatedLink] = deque()

    async def offer(self, lease: LeaseRecord, key: TenantKey, scope: Scope) -> AuthenticatedLink:
        """Get the owner to accept. If this fails or is cancelled, no handler runs."""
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
        """Send GO, and pass messages both ways. The request is never retried after this (WEB-7)."""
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
            # Given a host and a port, the library follows no redirect to another. Proxy settings
            # are ignored too (WEB-5).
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
        """Make the listener prove who it is: anybody may have a dead owner's port (WEB-4)."""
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
    """Pass the client's messages on to the owner, and return the error if `receive` raises.

    Outer middleware raises there, for example, when a body is too large.
    """
    try:
        while True:
            message = await receive()
            await channel.send(message)
            if message["type"].endswith(".disconnect"):
                return None
    except LinkLostError:
        return None
    except Exception as error:
        # Drop the link, or the handler would wait for ever for the rest of the body.
        link.abort()
        return error
