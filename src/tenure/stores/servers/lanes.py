"""Bounding how many calls are under way at once."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager

from tenure.errors import StoreUnavailableError
from tenure.forking import Origin
from tenure.runtime import Runtime
from tenure.waiting import PATIENCE_S, Turn


class Lanes:
    """Numbered places, each with one caller at a time. A low number is preferred."""

    def __init__(self, runtime: Runtime, count: int, timeout_s: float, store: str) -> None:
        self._turns = [Turn(runtime) for _ in range(count)]
        self._rotation = itertools.cycle(range(count))
        self._timeout_s = timeout_s
        self._store = store
        self._origin = Origin()
        self._closed = False

    @contextmanager
    def one(self) -> Iterator[int]:
        self._origin.check()
        lane = self._enter()
        try:
            if self._closed:
                raise StoreUnavailableError(f"the store at {self._store} has been closed")
            yield lane
        finally:
            self._turns[lane].give()

    def _enter(self) -> int:
        for lane, turn in enumerate(self._turns):
            if turn.try_take():
                return lane
        lane = next(self._rotation)
        self._wait_for(self._turns[lane], self._timeout_s)
        return lane

    def close(self) -> None:
        """Refuse new callers, and return once those inside have left."""
        self._origin.check()
        self._closed = True
        for turn in self._turns:
            self._wait_for(turn, PATIENCE_S)
            turn.give()

    def _wait_for(self, turn: Turn, timeout_s: float) -> None:
        if not turn.take(timeout_s):
            raise StoreUnavailableError(
                f"earlier calls to {self._store} have not returned in {timeout_s:g} s"
            )
