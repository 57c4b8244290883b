"""Two ways in which concurrent calls share a store.

`CallBatcher` sends calls that arrive together as one batch, so that they share a round trip.
`Slots` limits how many calls are under way at once.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Generic, TypeVar

from tenure.errors import StoreUnavailableError
from tenure.forking import ForkGuard
from tenure.runtime import Runtime, Signal
from tenure.waiting import STORE_WAIT_S, FairLock, with_cleanup

T = TypeVar("T")
U = TypeVar("U")

MAX_BATCH = 64


class _Batch(Generic[T, U]):
    """The calls that will be sent together, and their answers once they have been."""

    # This stays None if the leader is interrupted, so its Ctrl-C is not raised in other threads.
    outcome: Sequence[U] | Exception | None = None

    def __init__(self, runtime: Runtime) -> None:
        self.items: list[T] = []
        self.leader_lock = FairLock(runtime)
        self.done = runtime.signal()


class CallBatcher(Generic[T, U]):
    """Runs one batch at a time. Calls that arrive meanwhile join the next, never one under way.

    There is no background thread. One of a batch's callers becomes its leader and runs it, and the
    others wait for the leader's result.
    """

    _forming: _Batch[T, U] | None = None

    def __init__(self, runtime: Runtime, run: Callable[[Sequence[T]], Sequence[U]]) -> None:
        self._runtime = runtime
        self._run = run
        self._lock = runtime.lock()
        self._running = FairLock(runtime)

    def call(self, item: T) -> U:
        """Return the answer for `item`, which runs at once and alone if no batch is running."""
        owner = object()

        def alone_or_joined() -> U:
            return self._run([item])[0] if self._running.try_acquire(owner) else self._join(item)

        return with_cleanup(alone_or_joined, partial(self._running.release, owner))

    def call_all(self, items: Sequence[T]) -> Sequence[U]:
        """Run `items` as a batch of their own, which no other call joins."""
        return self._running.run(partial(self._run, items), STORE_WAIT_S, _earlier_calls_error)

    def _join(self, item: T) -> U:
        """Add `item` to the next batch, then either lead that batch or wait for its leader."""
        with self._lock:
            if self._forming is None or len(self._forming.items) == MAX_BATCH:
                self._forming = _Batch(self._runtime)
            batch = self._forming
            index = len(batch.items)
            batch.items.append(item)
        if batch.leader_lock.try_acquire(object()):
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
        """Wait until earlier batches are done, close this one to new calls, and run it."""

        def close() -> None:
            with self._lock:
                if self._forming is batch:
                    self._forming = None

        def run() -> Sequence[U]:
            close()
            return self._run(batch.items)

        try:
            return self._running.run(run, STORE_WAIT_S, _earlier_calls_error)
        finally:
            close()


def _earlier_calls_error() -> StoreUnavailableError:
    return StoreUnavailableError("earlier calls to the store have not returned")


@dataclass(eq=False, slots=True)
class _SlotRequest:
    """One caller's place in the queue, and the slot once it has been given one."""

    assigned: Signal
    slot: int | None = None


class Slots:
    """A semaphore whose permits are numbered. A caller gets the lowest free number.

    All slots share one queue, so that nobody waits behind a stuck call while another slot is free.
    """

    def __init__(self, runtime: Runtime, count: int, timeout_s: float, store: str) -> None:
        self._runtime = runtime
        self._count = count
        self._timeout_s = timeout_s
        self._store = store
        self._fork_guard = ForkGuard()
        self._lock = runtime.lock()
        self._free = set(range(count))
        self._queue: list[_SlotRequest] = []
        self._closed = False
        self._drained = runtime.signal()

    @contextmanager
    def take(self) -> Iterator[int]:
        """Wait for a free slot, and hold it until the block ends."""
        self._fork_guard.check()
        self._check_open()
        caller = _SlotRequest(self._runtime.signal())
        try:
            with self._lock:
                self._queue.append(caller)
                self._assign_slots()
            if caller.slot is None:
                caller.assigned.wait(self._timeout_s)
            if caller.slot is None:
                raise self._overdue(self._timeout_s)
            self._check_open()
            yield caller.slot
        finally:
            self._leave(caller)

    def close(self) -> None:
        """Refuse new callers, and return once every slot has been given back."""
        self._fork_guard.check()
        with self._lock:
            self._closed = True
            self._assign_slots()
        if not self._drained.wait(STORE_WAIT_S):
            raise self._overdue(STORE_WAIT_S)

    def _leave(self, caller: _SlotRequest) -> None:
        with self._lock:
            if caller.slot is not None:
                self._free.add(caller.slot)
            elif caller in self._queue:
                self._queue.remove(caller)
            self._assign_slots()

    def _assign_slots(self) -> None:
        while self._free and self._queue:
            caller = self._queue.pop(0)
            caller.slot = min(self._free)
            self._free.remove(caller.slot)
            caller.assigned.set()
        if self._closed and len(self._free) == self._count:
            self._drained.set()

    def _check_open(self) -> None:
        if self._closed:
            raise StoreUnavailableError(f"the store at {self._store} has been closed")

    def _overdue(self, timeout_s: float) -> StoreUnavailableError:
        return StoreUnavailableError(
            f"earlier calls to {self._store} have not returned in {timeout_s:g} s"
        )
