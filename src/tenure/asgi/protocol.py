"""The protocol with which a front forwards a request to the owner, over a link.

    front                       owner
    OFFER      ──────────────▶
               ◀──────────────  ACCEPT, DECLINE or REFUSE
    GO         ──────────────▶
    MESSAGE, CREDIT, HEARTBEAT  in both directions
    END                         from each end

The application starts only on GO. Until then the front may give up and try elsewhere, and
afterwards it never sends the request again (WEB-7). A link carries one request after another.
"""

import asyncio
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple, Self

from tenure.asgi.interface import DENIAL, Message, Scope
from tenure.asgi.transport import AsyncLink
from tenure.link.frames import Frame
from tenure.link.network import LinkLostError

IDLE_S = 10.0

_FORWARDED_KEYS = (
    *("type", "http_version", "method", "scheme", "root_path", "path", "raw_path"),
    *("query_string", "headers", "client", "server", "subprotocols"),
)

WINDOW = 8
"""How many messages of one request may be in transit in each direction."""
MAX_PIECE_BYTES = 256 << 10

_CREDIT_BATCH = WINDOW // 2
_HEARTBEATS_PER_SILENCE = 5
_CHANNEL_FRAMES = Frame.MESSAGE, Frame.CREDIT, Frame.HEARTBEAT, Frame.END


class Offer(NamedTuple):
    """A request without its body, which a front asks the owner to run."""

    organization: str
    tenant_id: str
    silence_s: float
    """How long either end may be silent. The front sets it, as their lease terms may differ."""
    request: dict[str, Any]


def portable_scope(scope: Scope) -> dict[str, Any]:
    """Return the part of a scope that means the same in another process."""
    request = {name: scope[name] for name in _FORWARDED_KEYS if name in scope}
    request["headers"] = list(scope["headers"])
    request["extensions"] = {DENIAL: {}} if DENIAL in (scope.get("extensions") or ()) else {}
    return request


class MessageChannel:
    """Carries one request's ASGI messages over a link. Both ends use it (WEB-3, WEB-8).

    Back-pressure comes from credit: a sender waits until the receiver has taken earlier messages.
    Neither end has to stop reading its socket, so heartbeats always arrive. Silence then means a
    frozen worker, and never a slow handler or a slow client.
    """

    def __init__(self, link: AsyncLink, silence_s: float) -> None:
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
                    if kind == Frame.MESSAGE:
                        if self._inbox.qsize() >= WINDOW:
                            raise LinkLostError("it sends without credit")
                        self._inbox.put_nowait(value)
                    elif kind == Frame.CREDIT:
                        for _ in range(_CREDIT_BATCH):
                            self._credit.release()
                    elif kind == Frame.END:
                        self.peer_failed = bool(value)
        finally:
            # Wake whoever waits in `receive` or `send`.
            self._inbox.put_nowait(None)
            self._credit.release()

    async def _send_heartbeats(self) -> None:
        while self._link.is_open:
            await asyncio.sleep(self._silence_s / _HEARTBEATS_PER_SILENCE)
            await self._write_control(Frame.HEARTBEAT)

    async def _write_control(self, kind: int, value: object = None) -> None:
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
