"""WEB-3, WEB-8: one request's ASGI messages over a link. Both ends run the same code.

A sender waits for credit rather than for a full socket, so each end always reads. That keeps the
pulse audible: silence means a frozen worker, never a slow handler or a slow client.
"""

import asyncio
from collections.abc import Iterator
from contextlib import suppress
from typing import Self

from tenure.asgi.interface import Message
from tenure.asgi.link import Frame, Link, LinkLostError

WINDOW = 8
MAX_PIECE_BYTES = 256 << 10

_CREDIT = WINDOW // 2
_PULSES_PER_SILENCE = 5
_FRAMES = Frame.MESSAGE, Frame.CREDIT, Frame.PULSE, Frame.END


class Channel:
    def __init__(self, link: Link, silence_s: float) -> None:
        self._link = link
        self._silence_s = silence_s
        self._inbox: asyncio.Queue[Message | None] = asyncio.Queue()  # bounded by the credit
        self._room = asyncio.Semaphore(WINDOW)
        self._taken = 0
        self._ended = False
        self.peer_failed: bool | None = None
        """What the other end said in its last frame, once that has come."""

    async def __aenter__(self) -> Self:
        self._reader = asyncio.create_task(self._read())
        self._pulse = asyncio.create_task(self._beat())
        return self

    async def __aexit__(self, *_: object) -> None:
        self._reader.cancel()
        self._pulse.cancel()
        if not self._ended or self.peer_failed is None:
            self._link.abort()

    async def send(self, message: Message) -> None:
        """Raises `LinkLostError` if the other end will never take the message."""
        for piece in _pieces(message):
            await self._room.acquire()
            if self._reader.done() or self._ended:
                self._room.release()
                raise LinkLostError("the request is over at the other worker")
            await self._link.write(self._silence_s, Frame.MESSAGE, piece)

    async def receive(self) -> Message | None:
        """The next message, or `None` for good once the other end has ended or is lost."""
        # Credit goes first: frameworks cancel this call, which must then hold no message.
        if self._taken >= _CREDIT and not self._ended:
            self._taken -= _CREDIT
            await self._tell(Frame.CREDIT)
        message = await self._inbox.get()
        if message is None:
            self._inbox.put_nowait(None)
        else:
            self._taken += 1
        return message

    async def end(self, *, failed: bool = False) -> None:
        """Send the last frame and wait for the other end's, which frees the link for reuse."""
        self._pulse.cancel()
        self._ended = True
        await self._tell(Frame.END, failed)
        await self._reader

    async def _read(self) -> None:
        try:
            with suppress(LinkLostError):
                while self.peer_failed is None:
                    kind, value = await self._link.read(self._silence_s, *_FRAMES)
                    if kind is Frame.MESSAGE:
                        self._inbox.put_nowait(value)
                    elif kind is Frame.CREDIT:
                        for _ in range(_CREDIT):
                            self._room.release()
                    elif kind is Frame.END:
                        self.peer_failed = bool(value)
        finally:
            self._inbox.put_nowait(None)
            self._room.release()

    async def _beat(self) -> None:
        while self._link.is_open:
            await asyncio.sleep(self._silence_s / _PULSES_PER_SILENCE)
            await self._tell(Frame.PULSE)

    async def _tell(self, kind: Frame, value: object = None) -> None:
        # The reader reports a lost link, after the messages that did arrive.
        with suppress(LinkLostError):
            await self._link.write(self._silence_s, kind, value)


def _pieces(message: Message) -> Iterator[Message]:
    if "headers" in message:
        message = {**message, "headers": list(message["headers"] or ())}
    body = message.get("body", b"")
    while len(body) > MAX_PIECE_BYTES:
        body = memoryview(body)
        yield {**message, "body": body[:MAX_PIECE_BYTES], "more_body": True}
        body = body[MAX_PIECE_BYTES:]
        message = {**message, "body": body}
    yield dict(message)
