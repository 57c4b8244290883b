"""Letting concurrent calls share one round trip."""

from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

from tenure.errors import StoreUnavailableError
from tenure.runtime import Runtime
from tenure.waiting import STORE_WAIT_S, FairLock

T = TypeVar("T")
U = TypeVar("U")

MAX_BATCH = 64


class _Batch(Generic[T, U]):
    # Stays so if the leader is interrupted: its Ctrl-C must not end the others' threads.
    outcome: Sequence[U] | Exception | None = None

    def __init__(self, runtime: Runtime) -> None:
        self.items: list[T] = []
        self.lead = FairLock(runtime)
        self.done = runtime.signal()


class Combiner(Generic[T, U]):
    """Runs one batch at a time. Calls that arrive meanwhile join the next, never one under way."""

    _forming: _Batch[T, U] | None = None

    def __init__(self, runtime: Runtime, run: Callable[[Sequence[T]], Sequence[U]]) -> None:
        self._runtime = runtime
        self._run = run
        self._lock = runtime.lock()
        self._turn = FairLock(runtime)

    def call(self, item: T) -> U:
        return self._run_in_turn([item])[0] if self._turn.try_acquire() else self._join(item)

    def call_all(self, items: Sequence[T]) -> Sequence[U]:
        """A batch of the caller's own."""
        self._take_turn()
        return self._run_in_turn(items)

    def _join(self, item: T) -> U:
        with self._lock:
            if self._forming is None or len(self._forming.items) == MAX_BATCH:
                self._forming = _Batch(self._runtime)
            batch = self._forming
            index = len(batch.items)
            batch.items.append(item)
        if batch.lead.try_acquire():
            try:
                batch.outcome = self._lead(batch)
            except Exception as error:
                batch.outcome = error
            finally:
                batch.done.set()
        else:
            batch.done.wait(STORE_WAIT_S)
        if batch.outcome is None:
            raise StoreUnavailableError("the store call that carried this one did not return")
        if isinstance(batch.outcome, Exception):
            raise batch.outcome
        return batch.outcome[index]

    def _lead(self, batch: _Batch[T, U]) -> Sequence[U]:
        try:
            self._take_turn()
        finally:
            with self._lock:
                if self._forming is batch:
                    self._forming = None
        return self._run_in_turn(batch.items)

    def _take_turn(self) -> None:
        if not self._turn.acquire(STORE_WAIT_S):
            raise StoreUnavailableError("earlier calls to the store have not returned")

    def _run_in_turn(self, items: Sequence[T]) -> Sequence[U]:
        try:
            return self._run(items)
        finally:
            self._turn.release()
