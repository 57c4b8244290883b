"""Keeps a crowd of async calls on many tenants, such as opens, from starting all at once.

Each call takes a thread and loads the stores, so only `USUAL_WIDTH` should run at a time. But with
a fixed limit, that many stalled calls would hold up all the others (STALL-1). So if no call ends
for `STALL_S`, those under way stop counting, and twice as many start.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

USUAL_WIDTH = 32
STALL_S = 0.1


class CrowdLimit:
    """Admits the calls of one event loop, in order of arrival."""

    def __init__(self) -> None:
        self._width = USUAL_WIDTH
        self._counted: set[asyncio.Event] = set()
        self._waiting: list[asyncio.Event] = []
        self._ended_at_last_look: int | None = None
        """`_ended` when the timer was set. None while there is no timer."""
        self._ended = 0

    @asynccontextmanager
    async def admitted(self, patience: float) -> AsyncIterator[None]:
        """After `patience` seconds a call starts anyway, as other tenants must not make it fail."""
        self._waiting.append(turn := asyncio.Event())
        try:
            self._admit()
            with suppress(TimeoutError):
                async with asyncio.timeout(patience):
                    await turn.wait()
            yield
        finally:
            if turn.is_set():
                self._ended += 1
                self._counted.discard(turn)
            else:
                self._waiting.remove(turn)
            self._admit()

    def _admit(self) -> None:
        while self._waiting and len(self._counted) < self._width:
            self._counted.add(turn := self._waiting.pop(0))
            turn.set()
        if not self._waiting:
            self._width = USUAL_WIDTH
        elif self._ended_at_last_look is None:
            self._ended_at_last_look = self._ended
            asyncio.get_running_loop().call_later(STALL_S, self._look)

    def _look(self) -> None:
        if self._ended == self._ended_at_last_look:
            self._counted.clear()
            self._width *= 2
        self._ended_at_last_look = None
        self._admit()
