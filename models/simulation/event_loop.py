"""A real asyncio event loop, run as one more task in virtual time, for the async calls."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any

from models.simulation.process import FOREVER
from models.world import VirtualSignal, World


class VirtualEventLoop(asyncio.BaseEventLoop):
    """The one loop that all replicas share. It runs only while it has a call to serve."""

    def __init__(self, world: World) -> None:
        super().__init__()
        self._world = world
        self._selector = self
        self._woken = VirtualSignal(world)
        self._calls = 0
        self._cancellable: list[asyncio.Task[object]] = []
        self._has_a_task = False

    def call(self, coroutine: Coroutine[Any, Any, object]) -> object:
        """Run a coroutine on the loop, from another task, and wait for its outcome."""
        ended = VirtualSignal(self._world)
        future = asyncio.run_coroutine_threadsafe(self._listed(coroutine), self)
        future.add_done_callback(lambda _: ended.set())
        self._calls += 1
        if not self._has_a_task:
            self._has_a_task = True
            self._world.spawn(self._serve)
        ended.wait(FOREVER)
        self._calls -= 1
        self._woken.set()
        return future.result()

    async def wait_for(self, call: Callable[[], object]) -> None:
        """Make a blocking call in a task of its own, so that the loop goes on meanwhile."""
        ended = asyncio.Event()
        self._world.spawn(lambda: (call(), self.call_soon_threadsafe(ended.set)))
        await ended.wait()

    def cancel(self, nth: int) -> None:
        """Cancel the nth oldest call, which then raises `concurrent.futures.CancelledError`."""
        if nth < len(self._cancellable):
            self.call_soon_threadsafe(self._cancellable[nth].cancel)

    async def _listed(self, coroutine: Coroutine[Any, Any, object]) -> object:
        self._cancellable.append(task := asyncio.current_task())
        try:
            return await coroutine
        finally:
            self._cancellable.remove(task)

    def _serve(self) -> None:
        while self._calls:
            self.run_forever()
        self._has_a_task = False

    # The hooks that asyncio calls. There are no sockets, so `select` only waits.

    def time(self) -> float:
        return self._world.now

    def select(self, timeout: float | None) -> list[object]:
        if not self._calls:
            self.stop()
        else:
            self._woken.wait(FOREVER if timeout is None else timeout)
            self._woken = VirtualSignal(self._world)
        return []

    def _process_events(self, events: list[object]) -> None:
        pass

    def _write_to_self(self) -> None:
        self._woken.set()

    def call_exception_handler(self, context: dict[str, Any]) -> None:
        self._world.crashes.append(context.get("exception") or RuntimeError(context["message"]))
