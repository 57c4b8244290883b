"""The protocol with which a front forwards a request to the owner, over a WebSocket.

    front                       owner
    HELLO      ──────────────▶                              once for each connection
               ◀──────────────  GREETING
    OFFER      ──────────────▶                              for each request
               ◀──────────────  ACCEPT, DECLINE or REFUSE
    GO         ──────────────▶
    MESSAGE, CREDIT, HEARTBEAT  in both directions
    END                         from each end

The greeting proves that the owner has the router's key, and the offer's signature proves that the
front has it (WEB-4). The application starts only on GO. Until then the front may give up and try
elsewhere, and afterwards it never sends the request again (WEB-7).
"""

import asyncio
import hmac
import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from enum import IntEnum
from typing import Any, NamedTuple, Self

import msgpack  # type: ignore[import-untyped]
from websockets.asyncio.connection import Connection
from websockets.exceptions import ConnectionClosed
from websockets.protocol import State

from tenure.asgi.interface import DENIAL, Message, Scope

MAX_FRAME_BYTES = 4 << 20
IDLE_S = 10.0

OPTIONS: dict[str, Any] = {
    "compression": None,
    "max_size": MAX_FRAME_BYTES,
    "open_timeout": IDLE_S,
    # The library's pings can wait for ever behind a full buffer, so `MessageChannel` sends
    # heartbeats of its own.
    "ping_interval": None,
    # The library logs frames, which hold headers (WEB-11). This logger is outside the logging
    # hierarchy, so no configuration can switch it on by mistake.
    "logger": logging.Logger(__name__, logging.CRITICAL),
}

OFFER_LIFE_MS = 60_000
CHALLENGE_BYTES = 16

_PURPOSE = b"tenure forwarding 1"
_FORWARDED_KEYS = (
    *("type", "http_version", "method", "scheme", "root_path", "path", "raw_path"),
    *("query_string", "headers", "client", "server", "subprotocols"),
)

WINDOW = 8
"""How many messages of one request may be in transit in each direction."""
MAX_PIECE_BYTES = 256 << 10

_CREDIT_BATCH = WINDOW // 2
_HEARTBEATS_PER_SILENCE = 5


class Frame(IntEnum):
    """The kinds of frame. Keep the numbers: old and new workers meet in a rolling deploy."""

    HELLO = 1  # front: a challenge
    GREETING = 2  # owner: its signature, and a challenge in return
    OFFER = 3  # front: a request, signed
    ACCEPT = 4
    DECLINE = 5  # the tenant is not open here now
    REFUSE = 6  # with a reason; trying again will not help
    GO = 7
    MESSAGE = 8  # an ASGI message
    CREDIT = 9  # room for more messages
    HEARTBEAT = 10
    END = 11  # the sender's last frame of this request


_CHANNEL_FRAMES = Frame.MESSAGE, Frame.CREDIT, Frame.HEARTBEAT, Frame.END


class LinkLostError(OSError):
    """The other worker is gone, silent, or not speaking this protocol."""


class PeerLink:
    """A connection between two workers. Each frame is a msgpack pair of a kind and a value."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    @property
    def is_open(self) -> bool:
        return self._connection.state is State.OPEN

    async def write(self, timeout: float, kind: Frame, value: object = None) -> None:
        try:
            async with asyncio.timeout(timeout):
                await self._connection.send(msgpack.packb((kind, value)))
        except (ConnectionClosed, TimeoutError):
            self.abort()
            raise LinkLostError("it has closed the connection, or does not read") from None

    async def read(self, timeout: float, *expected: Frame) -> tuple[Frame, Any]:
        """Return the next frame. Raise `LinkLostError` unless it is of an expected kind."""
        try:
            async with asyncio.timeout(timeout):
                data = await self._connection.recv()
        except (ConnectionClosed, TimeoutError):
            raise LinkLostError("it has closed the connection, or is silent") from None
        try:
            kind, value = msgpack.unpackb(data, use_list=False)
            return expected[expected.index(kind)], value
        except (TypeError, ValueError):
            raise LinkLostError("it sent something unexpected") from None

    def abort(self) -> None:
        self._connection.transport.abort()


class Offer(NamedTuple):
    """A request without its body, which a front asks the owner to run."""

    organization: str
    tenant_id: str
    expires_ms: int
    silence_s: float
    """How long either end may be silent. The front sets it, as their lease terms may differ."""
    request: dict[str, Any]


def portable_scope(scope: Scope) -> dict[str, Any]:
    """Return the part of a scope that means the same in another process."""
    request = {name: scope[name] for name in _FORWARDED_KEYS if name in scope}
    request["headers"] = list(scope["headers"])
    request["extensions"] = {DENIAL: {}} if DENIAL in (scope.get("extensions") or ()) else {}
    return request


class Signer:
    """Makes and checks HMAC signatures, with keys derived from the router's.

    It signs with every key and accepts any. During a key rotation, two workers therefore need only
    one key in common.
    """

    def __init__(self, router_keys: Sequence[bytes]) -> None:
        self._keys = [hmac.digest(key, _PURPOSE, "sha256") for key in router_keys]

    def sign(self, *fields: object) -> list[bytes]:
        message = msgpack.packb(fields)
        return [hmac.digest(key, message, "sha256") for key in self._keys]

    def verify(self, signatures: Sequence[bytes], *fields: object) -> bool:
        expected = self.sign(*fields)
        return any(hmac.compare_digest(given, ours) for given in signatures for ours in expected)


class OfferSigner:
    """Signs or verifies the offers on one connection.

    A signature covers the listener's random challenge and the offer's number on the connection. A
    recorded offer therefore cannot be replayed, and the listener need not remember past offers.
    """

    def __init__(self, signer: Signer, owner: str, challenge: bytes) -> None:
        self._signer = signer
        self._owner = owner
        self._challenge = challenge
        self._offers = 0

    def sign(self, offer: Offer) -> tuple[bytes, list[bytes]]:
        payload = msgpack.packb(offer)
        return payload, self._signer.sign(*self._next_fields(payload))

    def verify(self, payload: bytes, signatures: Sequence[bytes]) -> Offer | None:
        if not self._signer.verify(signatures, *self._next_fields(payload)):
            return None
        return Offer(*msgpack.unpackb(payload, use_list=False))

    def _next_fields(self, payload: bytes) -> tuple[object, ...]:
        """Count one more offer, and return the fields that its signature covers."""
        self._offers += 1
        return "offer", self._owner, self._challenge, self._offers, payload


class MessageChannel:
    """Carries one request's ASGI messages over a link. Both ends use it (WEB-3, WEB-8).

    Back-pressure comes from credit: a sender waits until the receiver has taken earlier messages.
    Neither end has to stop reading its socket, so heartbeats always arrive. Silence then means a
    frozen worker, and never a slow handler or a slow client.
    """

    def __init__(self, link: PeerLink, silence_s: float) -> None:
        self._link = link
        self._silence_s = silence_s
        self._inbox: asyncio.Queue[Message | None] = asyncio.Queue()  # bounded by the credit
        self._credit = asyncio.Semaphore(WINDOW)
        self._taken = 0
        self._ended = False
        self.peer_failed: bool | None = None
        """Whether the other end reported a failure in its END frame. `None` until that arrives."""

    async def __aenter__(self) -> Self:
        self._reader = asyncio.create_task(self._read())
        self._heartbeats = asyncio.create_task(self._send_heartbeats())
        return self

    async def __aexit__(self, *_: object) -> None:
        self._reader.cancel()
        self._heartbeats.cancel()
        # The link can carry another request only if both ends have sent END.
        if not self._ended or self.peer_failed is None:
            self._link.abort()

    async def send(self, message: Message) -> None:
        """Send a message. Raise `LinkLostError` if the other end will never take it."""
        for piece in _split_body(message):
            await self._credit.acquire()
            if self._reader.done() or self._ended:
                self._credit.release()  # wakes the next waiting sender, which fails too
                raise LinkLostError("the request is over at the other worker")
            await self._link.write(self._silence_s, Frame.MESSAGE, piece)

    async def receive(self) -> Message | None:
        """Return the next message. Once the other end has ended or is lost, return `None`."""
        # Frameworks cancel this call. Credit is sent before a message is taken from the inbox, so
        # that a cancellation cannot lose the message.
        if self._taken >= _CREDIT_BATCH and not self._ended:
            self._taken -= _CREDIT_BATCH
            await self._write_control(Frame.CREDIT)
        message = await self._inbox.get()
        if message is None:
            self._inbox.put_nowait(None)  # for later calls
        else:
            self._taken += 1
        return message

    async def end(self, *, failed: bool = False) -> None:
        """Send the last frame and wait for the other end's, which frees the link for reuse."""
        self._heartbeats.cancel()
        self._ended = True
        await self._write_control(Frame.END, failed)
        await self._reader

    async def _read(self) -> None:
        try:
            with suppress(LinkLostError):
                while self.peer_failed is None:
                    kind, value = await self._link.read(self._silence_s, *_CHANNEL_FRAMES)
                    if kind is Frame.MESSAGE:
                        self._inbox.put_nowait(value)
                    elif kind is Frame.CREDIT:
                        for _ in range(_CREDIT_BATCH):
                            self._credit.release()
                    elif kind is Frame.END:
                        self.peer_failed = bool(value)
        finally:
            # Wake whoever waits in `receive` or `send`.
            self._inbox.put_nowait(None)
            self._credit.release()

    async def _send_heartbeats(self) -> None:
        while self._link.is_open:
            await asyncio.sleep(self._silence_s / _HEARTBEATS_PER_SILENCE)
            await self._write_control(Frame.HEARTBEAT)

    async def _write_control(self, kind: Frame, value: object = None) -> None:
        # A lost link is left for `_read` to report, after the messages that did arrive.
        with suppress(LinkLostError):
            await self._link.write(self._silence_s, kind, value)


def _split_body(message: Message) -> Iterator[Message]:
    """Yield the message in a form that msgpack takes, and in pieces if its body is large."""
    if "headers" in message:
        message = {**message, "headers": list(message["headers"] or ())}
    body = message.get("body", b"")
    while len(body) > MAX_PIECE_BYTES:
        body = memoryview(body)
        yield {**message, "body": body[:MAX_PIECE_BYTES], "more_body": True}
        body = body[MAX_PIECE_BYTES:]
        message = {**message, "body": body}
    yield dict(message)
