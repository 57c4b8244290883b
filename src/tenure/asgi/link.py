"""A connection between two workers, and the frames that it carries."""

import asyncio
import logging
from enum import IntEnum
from typing import Any

import msgpack  # type: ignore[import-untyped]
from websockets.asyncio.connection import Connection
from websockets.exceptions import ConnectionClosed
from websockets.protocol import State

MAX_FRAME_BYTES = 4 << 20
IDLE_S = 10.0

OPTIONS: dict[str, Any] = {
    "compression": None,
    "max_size": MAX_FRAME_BYTES,
    "open_timeout": IDLE_S,
    # The library's pings wait without limit behind a full buffer; a channel has its own pulse.
    "ping_interval": None,
    # WEB-11: it would log frames. A logger outside the hierarchy cannot be switched on by mistake.
    "logger": logging.Logger(__name__, logging.CRITICAL),
}


class Frame(IntEnum):
    """The numbers are on the wire, between old and new workers in a rolling deploy."""

    KNOCK = 1  # front: a challenge
    GREETING = 2  # owner: its signature, and a challenge in return
    OFFER = 3  # front: a request, signed
    ACCEPT = 4
    DECLINE = 5  # the tenant is not open here now
    REFUSE = 6  # with a reason; trying again will not help
    GO = 7
    MESSAGE = 8  # an ASGI message
    CREDIT = 9  # room for more messages
    PULSE = 10
    END = 11  # the sender's last frame of this request


class LinkLostError(OSError):
    """The other worker is gone, silent, or not speaking this protocol."""


class Link:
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
