"""Frames: each is a msgpack array of a kind and its fields, after its length in four bytes.

msgpack gives only numbers, text, bytes, arrays and maps, so nothing received can run (LINK-4).
"""

from typing import Any, Final

import msgpack

from tenure.errors import LimitError
from tenure.link.network import LinkLostError

VERSION = 1
MAX_FRAME_BYTES = 256 << 20

_HEADER_BYTES = 4
_FIRST_BUFFER_BYTES = 1024  # msgpack's own is so large that making it takes longer than packing

Fields = tuple[Any, ...]
"""A frame: its kind, and then its fields."""


class Frame:
    """The kinds of frame. Keep the numbers: old and new replicas meet in a rolling deploy."""

    # Every link (dialer.py, listener.py, link.py).
    HELLO: Final = 1
    WELCOME: Final = 2
    HEARTBEAT: Final = 3
    INTERRUPT: Final = 4
    DECLINE: Final = 5
    # Remote transactions, and requests for a handoff (remote/owner.py).
    START: Final = 10
    STARTED: Final = 11
    EXECUTE: Final = 12
    EXECUTE_MANY: Final = 13
    FETCH: Final = 14
    BEGIN: Final = 15
    ROLLBACK: Final = 16
    COMMIT: Final = 17
    VACUUM: Final = 18
    FINISH: Final = 19
    DISCARD: Final = 20
    DONE: Final = 21
    FINISHED: Final = 22
    HANDOFF: Final = 23
    CHECK: Final = 24
    # Forwarded web requests (asgi/protocol.py).
    OFFER: Final = 30
    ACCEPT: Final = 31
    REFUSE: Final = 32
    GO: Final = 33
    MESSAGE: Final = 34
    CREDIT: Final = 35
    END: Final = 36


def pack(value: object) -> bytes:
    packed: bytes = msgpack.Packer(buf_size=_FIRST_BUFFER_BYTES).pack(value)
    return packed


def encode(*frame: object) -> bytes:
    data = pack(frame)
    if len(data) > MAX_FRAME_BYTES:
        raise too_large_error()
    return len(data).to_bytes(_HEADER_BYTES) + data


def too_large_error() -> LimitError:
    return LimitError(
        f"a statement, a row or a message of over {MAX_FRAME_BYTES:,} bytes cannot travel between"
        " replicas; split it, or open the tenant here"
    )


def unexpected_error() -> LinkLostError:
    return LinkLostError("it sent something unexpected")


class FrameReader:
    """Finds the frames in a stream, however its bytes were cut up."""

    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes) -> list[Fields]:
        """The frames that `data` completes. Anything else than frames is a `LinkLostError`."""
        buffer, frames = self._buffer, []
        buffer += data
        while len(buffer) >= _HEADER_BYTES:
            size = int.from_bytes(buffer[:_HEADER_BYTES])
            if size > MAX_FRAME_BYTES:
                raise LinkLostError("it sent a frame that is too large")
            if len(buffer) < (end := _HEADER_BYTES + size):
                break
            try:
                frame = msgpack.unpackb(buffer[_HEADER_BYTES:end], use_list=False)
            except (ValueError, TypeError, MemoryError):
                raise unexpected_error() from None
            if not (type(frame) is tuple and frame and type(frame[0]) is int):
                raise unexpected_error()
            frames.append(frame)
            del buffer[:end]
        return frames
