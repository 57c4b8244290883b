"""Keeps a crowd of async opens, imports, exports and forgets from starting all at once.

Each takes a thread and loads the stores, so only `WIDTH` should run at a time. But a plain limit
would let that many slow ones hold up all the others (STALL-1). So a call counts only for its first
`SLOW_S`, and the newest call goes first: one that comes after a crowd does not wait for all of it.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

WIDTH = 32
SLOW_S = 0.25


class CrowdLimit:
    """Admits the calls of one event loop."""

    def __init__(self) -> None:
        self._counted: set[asyncio.Event] = set()
        self._waiting: dict[asyncio.Event, None] = {}

    @asynccontextmanager
    async def admitted(self, patience: float) -> AsyncIterator[None]:
        """After `patience` seconds a call starts anyway, as other tenants must not make it fail."""
        turn = asyncio.Event()
        self._waiting[turn] = None
        try:
            self._admit()
            with suppress(TimeoutError):
                async with asyncio.timeout(patience):
                    await turn.wait()
            yield
        finally:
            self._drop(turn)

    def _admit(self) -> None:
        while self._waiting and len(self._counted) < WIDTH:
            turn, _ = self._waiting.popitem()
            self._counted.add(turn)
            turn.set()
            asyncio.get_running_loop().call_later(SLOW_S, self._drop, turn)

    def _drop(self, turn: asyncio.Event) -> None:
        self._waiting.pop(turn, None)
        self._counted.discard(turn)
        self._admit()
