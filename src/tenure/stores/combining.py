"""Letting concurrent calls share one round trip."""

from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

from tenure.errors import StoreUnavailableError
from tenure.runtime import Runtime
from tenure.waiting import PATIENCE_S, Job, Turn

T = TypeVar("T")
U = TypeVar("U")

_MAX_BATCH = 64


class Combiner(Generic[T, U]):
    """Runs one batch at a time. Calls that arrive meanwhile join the next, never one under way."""

    def __init__(self, runtime: Runtime, run: Callable[[Sequence[T]], Sequence[U]]) -> None:
        self._runtime = runtime
        self._run = run
        self._lock = runtime.lock()
        self._turn = Turn(runtime)
        self._forming: tuple[list[T], Job[Sequence[U]]] | None = None

    def call(self, item: T) -> U:
        with self._lock:
            if self._forming is None or len(self._forming[0]) == _MAX_BATCH:
                batch: list[T] = []
                self._forming = batch, Job(self._runtime, lambda: self._lead(batch))
            batch, job = self._forming
            index = len(batch)
            batch.append(item)
        job.run()
        return job.result()[index]

    def _lead(self, batch: list[T]) -> Sequence[U]:
        try:
            in_turn = self._turn.take(PATIENCE_S)
        finally:
            with self._lock:
                if self._forming and self._forming[0] is batch:
                    self._forming = None
        if not in_turn:
            raise StoreUnavailableError("earlier calls to the store have not returned")
        try:
            return self._run(batch)
        finally:
            self._turn.give()
