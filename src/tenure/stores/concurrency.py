"""Three ways in which concurrent calls share a store.

`CallBatcher` sends calls that arrive together as one batch, so that they share a round trip.
`Slots` limits how many calls are under way at once.
`OffMainThread` keeps signal handlers out of a driver that cannot survive them.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Generic, TypeVar

from tenure.calls import raise_if_interrupt
from tenure.errors import StoreUnavailableError
from tenure.forking import ForkGuard
from tenure.runtime import Runtime, is_main_thread
from tenure.waiting import STORE_WAIT_S, FairLock, FairSemaphore, Once, Pool, with_cleanup

T = TypeVar("T")
U = TypeVar("U")

MAX_BATCH = 64

_WORKER_START_S = 1.0


class _Batch(Generic[T, U]):
    """The calls that will be sent together, and their answers once they have been."""

    # This stays None if the leader is interrupted, so its Ctrl-C is not raised in other threads.
    outcome: Sequence[U] | Exception | None = None

    def __init__(self, runtime: Runtime) -> None:
        self.items: list[T] = []
        self.done = runtime.signal()


class CallBatcher(Generic[T, U]):
    """Runs one batch at a time. Calls that arrive meanwhile join the next, never one under way.

    There is no background thread. A batch's first caller is its leader and runs it, and the others
    wait for the leader's result.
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
        own = _Batch[T, U](self._runtime)

        def join() -> U:
            with self._lock:
                if self._forming is None or len(self._forming.items) == MAX_BATCH:
                    self._forming = own
                batch = self._forming
                index = len(batch.items)
                batch.items.append(item)
            if batch is own:
                self._lead(batch)
            else:
                batch.done.wait(STORE_WAIT_S)
            if batch.outcome is None:
                raise StoreUnavailableError("the store call that carried this one did not return")
            if isinstance(batch.outcome, Exception):
                raise batch.outcome
            return batch.outcome[index]

        def end() -> None:
            self._close(own)
            own.done.set()

        return with_cleanup(join, end)

    def _lead(self, batch: _Batch[T, U]) -> None:
        """Wait until earlier batches are done, close this one to new calls, and run it."""

        def run() -> Sequence[U]:
            self._close(batch)
            return self._run(batch.items)

        try:
            batch.outcome = self._running.run(run, STORE_WAIT_S, _earlier_calls_error)
        except Exception as error:
            raise_if_interrupt(error)
            batch.outcome = error

    def _close(self, batch: _Batch[T, U]) -> None:
        with self._lock:
            if self._forming is batch:
                self._forming = None


def _earlier_calls_error() -> StoreUnavailableError:
    return StoreUnavailableError("earlier calls to the store have not returned")


class Slots:
    """A store's `FairSemaphore`, with the store's errors. A call gets the lowest free number.

    All slots share one queue, so that nobody waits behind a stuck call while another slot is free.
    """

    def __init__(self, runtime: Runtime, count: int, timeout_s: float, store: str) -> None:
        self._timeout_s = timeout_s
        self._store = store
        self._fork_guard = ForkGuard()
        self._permits = FairSemaphore(runtime, count)
        self._is_closed = False

    def run(self, work: Callable[[int], T]) -> T:
        """Wait for a free slot, and call `work` with its number."""
        self._fork_guard.check()
        owner = object()

        def in_slot() -> T:
            slot = self._permits.acquire(owner, self._timeout_s)
            if self._is_closed:
                raise StoreUnavailableError(f"the store at {self._store} has been closed")
            if not slot:
                raise self._overdue(self._timeout_s)
            return work(slot)

        return with_cleanup(in_slot, partial(self._permits.release, owner))

    def close(self) -> None:
        """Refuse new and waiting callers, and return once every slot has been given back."""
        self._fork_guard.check()
        self._is_closed = True
        self._permits.close()
        if not self._permits.drain(STORE_WAIT_S):
            raise self._overdue(STORE_WAIT_S)

    def _overdue(self, timeout_s: float) -> StoreUnavailableError:
        return StoreUnavailableError(
            f"earlier calls to {self._store} have not returned in {timeout_s:g} s"
        )


class OffMainThread:
    """Makes the main thread's calls on a worker, where no signal handler runs (STALL-3).

    An interrupted caller leaves at once. If its call has begun, it goes on, as one that has timed
    out may. No call waits for another, so each has only its own time limits.
    """

    def __init__(self) -> None:
        self._runtime = Runtime()  # never an injected one, as signals know only real threads
        self._fork_guard = ForkGuard()
        self._pool = Pool(self._runtime, 1)

    def run(self, call: Callable[..., T], *arguments: object) -> T:
        if not is_main_thread():
            return call(*arguments)
        self._fork_guard.check()
        once = Once(self._runtime, partial(call, *arguments))

        def wait() -> T:
            self._pool.submit(once.run, key=once)
            if not self._pool.ensure_worker():  # as during exit
                once.run()
            while not once.ends_within(_WORKER_START_S):
                once.run()  # does nothing if a worker has begun it
            return once.result()

        return with_cleanup(wait, partial(self._pool.withdraw, once.run, key=once))

    def close(self) -> None:
        self._pool.close()
