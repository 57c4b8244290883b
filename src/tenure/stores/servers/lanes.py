"""Bounding how many calls are under way at once."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from tenure.errors import StoreUnavailableError
from tenure.forking import ForkGuard
from tenure.runtime import Runtime, Signal
from tenure.waiting import STORE_WAIT_S


@dataclass(eq=False, slots=True)
class _Caller:
    served: Signal
    lane: int | None = None


class Lanes:
    """Numbered places, each with one caller at a time. A low number is preferred.

    All share one queue, so that nobody waits behind a stuck call while another lane is free.
    """

    def __init__(self, runtime: Runtime, count: int, timeout_s: float, store: str) -> None:
        self._runtime = runtime
        self._count = count
        self._timeout_s = timeout_s
        self._store = store
        self._fork_guard = ForkGuard()
        self._lock = runtime.lock()
        self._free = set(range(count))
        self._queue: list[_Caller] = []
        self._closed = False
        self._drained = runtime.signal()

    @contextmanager
    def one(self) -> Iterator[int]:
        self._fork_guard.check()
        self._check_open()
        caller = _Caller(self._runtime.signal())
        try:
            with self._lock:
                self._queue.append(caller)
                self._serve()
            if caller.lane is None:
                caller.served.wait(self._timeout_s)
            if caller.lane is None:
                raise self._overdue(self._timeout_s)
            self._check_open()
            yield caller.lane
        finally:
            self._leave(caller)

    def close(self) -> None:
        """Refuse new callers, and return once those inside have left."""
        self._fork_guard.check()
        with self._lock:
            self._closed = True
            self._serve()
        if not self._drained.wait(STORE_WAIT_S):
            raise self._overdue(STORE_WAIT_S)

    def _leave(self, caller: _Caller) -> None:
        with self._lock:
            if caller.lane is not None:
                self._free.add(caller.lane)
            elif caller in self._queue:
                self._queue.remove(caller)
            self._serve()

    def _serve(self) -> None:
        while self._free and self._queue:
            caller = self._queue.pop(0)
            caller.lane = min(self._free)
            self._free.remove(caller.lane)
            caller.served.set()
        if self._closed and len(self._free) == self._count:
            self._drained.set()

    def _check_open(self) -> None:
        if self._closed:
            raise StoreUnavailableError(f"the store at {self._store} has been closed")

    def _overdue(self, timeout_s: float) -> StoreUnavailableError:
        return StoreUnavailableError(
            f"earlier calls to {self._store} have not returned in {timeout_s:g} s"
        )
