"""The front's side of forwarding: connections to other workers, and a request's trip to one."""

import asyncio
import secrets
from collections import deque
from contextlib import suppress
from typing import NamedTuple

from websockets.asyncio.client import connect
from websockets.exceptions import WebSocketException
from websockets.uri import parse_uri

from tenure.asgi.channel import Channel
from tenure.asgi.interface import Receive, Scope, log
from tenure.asgi.link import IDLE_S, OPTIONS, Frame, Link, LinkLostError
from tenure.asgi.replies import UNKNOWN, Reply
from tenure.asgi.signing import (
    CHALLENGE_BYTES,
    OFFER_LIFE_MS,
    Conversation,
    Offer,
    Signer,
    portable,
)
from tenure.errors import OutcomeUnknownError, TenureError
from tenure.ids import TenantKey
from tenure.lease.rules import LeaseRecord
from tenure.router import Router, replica_of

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
        inside = replica_of(router, may_be_closed=True)
        self._signer = Signer(inside.storage.keys)
        self._wall_ms = inside.runtime.wall_ms
        self._silence_s = inside.services.terms.ttl * _SILENT_TERMS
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
