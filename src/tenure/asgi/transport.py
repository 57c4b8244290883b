"""A link that an event loop has taken over from the thread that made it."""

import asyncio
import ssl
from collections import deque
from typing import Any, cast

from tenure.link.frames import Fields, encode, unexpected_error
from tenure.link.link import Link
from tenure.link.network import LinkLostError
from tenure.link.tls import TlsStream

MAX_WAITING_FRAMES = 64


class AsyncLink(asyncio.Protocol):
    """Frames of a kind and one value. One task may read while others write."""

    def __init__(self, link: Link) -> None:
        self.owner = link.owner
        self.is_open = True
        self._tls = cast(TlsStream, link.stream).session
        self._frames = link.frames
        self._inbox: deque[Fields] = deque()
        self._arrived = asyncio.Event()
        self._has_room = asyncio.Event()
        self._has_room.set()

    @classmethod
    async def take_over(cls, link: Link) -> "AsyncLink":
        """`link` must be between two frames, and no thread may use it any more."""
        taken, socket = cls(link), cast(TlsStream, link.stream).socket
        try:
            await asyncio.get_running_loop().connect_accepted_socket(lambda: taken, socket)
        except BaseException:
            link.close()
            raise
        return taken

    async def write(self, timeout: float, kind: int, value: object = None) -> None:
        data = encode(kind, value)
        if self.is_open:
            self._transport.write(self._tls.encrypt(data))
        if not self._has_room.is_set() and not await _is_set_within(self._has_room, timeout):
            self.abort()
        if not self.is_open:
            raise LinkLostError("it has closed the connection, or does not read")

    async def read(self, timeout: float, *expected: int) -> Fields:
        """Return the next frame. Raise `LinkLostError` unless it is of an expected kind."""
        if self.is_open and not self._inbox:
            self._arrived.clear()
            await _is_set_within(self._arrived, timeout)
        if not self._inbox:
            raise LinkLostError("it has closed the connection, or is silent")
        frame = self._inbox.popleft()
        if self.is_open and len(self._inbox) == MAX_WAITING_FRAMES:
            self._transport.resume_reading()
        if frame[0] not in expected or len(frame) != 2:
            raise unexpected_error()
        return frame

    def close(self) -> None:
        """Send what is left to send, and then close."""
        self._transport.close()
        self.connection_lost(None)

    def abort(self) -> None:
        self._transport.abort()
        self.connection_lost(None)

    # The event loop calls these.

    def connection_made(self, transport: Any) -> None:
        self._transport: asyncio.Transport = transport

    def data_received(self, data: bytes) -> None:
        try:
            self._inbox += self._frames.feed(self._tls.decrypt(data))
        except (ssl.SSLError, LinkLostError):
            self.abort()
        if self._inbox:
            self._arrived.set()
        if self.is_open and len(self._inbox) > MAX_WAITING_FRAMES:
            self._transport.pause_reading()

    def pause_writing(self) -> None:
        self._has_room.clear()

    def resume_writing(self) -> None:
        self._has_room.set()

    def connection_lost(self, error: Exception | None) -> None:
        self.is_open = False
        self._arrived.set()
        self._has_room.set()


async def _is_set_within(event: asyncio.Event, timeout: float) -> bool:
    try:
        async with asyncio.timeout(timeout):
            return await event.wait()
    except TimeoutError:
        return False
