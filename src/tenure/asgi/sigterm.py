"""WEB-10: acting on SIGTERM ahead of the server, and then letting the server act."""

import asyncio
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

LINGER_S = 1.0
"""For a busy client to be told `Connection: close`, before the server cuts idle connections."""

_SETTLE_S = 0.05


@contextmanager
def on_sigterm(leave: Callable[[], None]) -> Iterator[None]:
    """Does nothing off the main thread, or under a server that has no handler to chain to."""
    loop = asyncio.get_running_loop()
    theirs = signal.getsignal(signal.SIGTERM)
    timers: list[asyncio.TimerHandle] = []

    def begin(their_handler: Callable[[int, None], object]) -> None:
        if not timers:  # gunicorn repeats the signal
            timers.append(loop.call_later(LINGER_S, their_handler, signal.SIGTERM, None))
            timers.extend(_stop_accepting(their_handler))
            leave()

    def ours(number: int, frame: FrameType | None) -> None:
        loop.call_soon_threadsafe(begin, theirs)  # type: ignore[arg-type]

    installed = callable(theirs) and _install(ours)
    try:
        yield
    finally:
        for timer in timers:
            timer.cancel()
        if installed and signal.getsignal(signal.SIGTERM) is ours:
            signal.signal(signal.SIGTERM, theirs)


def _install(handler: Callable[[int, FrameType | None], None]) -> bool:
    try:
        signal.signal(signal.SIGTERM, handler)
    except ValueError:
        return False
    return True


def _stop_accepting(handler: object) -> Iterator[asyncio.TimerHandle]:
    """uvicorn, left alone, accepts to the last and then drops those whose request is yet to come.

    ASGI offers no way to its sockets, but its signal handler is a method of its server.
    """
    loop = asyncio.get_running_loop()
    for server in getattr(getattr(handler, "__self__", None), "servers", ()):
        for socket in server.sockets or ():
            loop.remove_reader(socket.fileno())
        # Later, because asyncio drops a connection that it is still setting up.
        yield loop.call_later(_SETTLE_S, server.close)
