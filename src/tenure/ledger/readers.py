"""A ledger's read-only connections, which reads take in turn and use beside the writer (READ-4).

A reader is opened when a read finds the others in use, and is closed when idle. Every ledger may
have one. Each further reader needs a permit from a budget that all of a replica's ledgers share,
so that they cannot run the process out of file descriptors. SQLite keeps a closed reader's
descriptor of the main file for reuse, so the ledger keeps that permit until it closes.
"""

from collections.abc import Callable

from tenure.ledger.session_state import StateSwitcher
from tenure.runtime import Runtime, Signal
from tenure.waiting import FairSemaphore, with_cleanup

MAX_READERS = 8
DESCRIPTORS_PER_READER = 2
READER_IDLE_S = 10.0


class ReaderPool:
    """Hands out readers to owners, as `FairSemaphore` does permits. Permit n is for reader n."""

    def __init__(
        self, runtime: Runtime, connect: Callable[[], StateSwitcher], budget: FairSemaphore | None
    ) -> None:
        self._connect = connect
        self._budget = budget
        self.permits = FairSemaphore(runtime, 1)
        self._size = 1
        self._open: dict[int, StateSwitcher] = {}
        self._idle_since: dict[int, float] = {}
        self._is_stopped = False

    def acquire(self, owner: object, timeout: float, wake: Signal | None) -> int:
        """Add a reader if all are in use and the limits allow it, and otherwise wait for one."""
        with self.permits.lock:
            may_grow = (
                len(self.permits.holders) == self._size < MAX_READERS and not self._is_stopped
            )
            if may_grow and self._budget and self._budget.try_acquire((self, self._size)):
                self._size += 1
            self.permits.resize(self._size)  # every time, as an interrupt may have come before it
            # Under the same lock, so that no other read takes the new reader first.
            if permit := self.permits.try_acquire(owner):
                return permit
        return self.permits.acquire(owner, timeout, wake)

    def reader(self, permit: int) -> StateSwitcher:
        """The connection for a permit that the caller holds, opened now if need be."""
        if self._idle_since:
            self._idle_since.pop(permit, None)
        if permit not in self._open:
            reader = self._connect()
            with self.permits.lock:
                self._open[permit] = reader
            if self._is_stopped:
                self.close()
            return reader
        return self._open[permit]

    def if_unused(self, call: Callable[[], None]) -> None:
        """Make the call unless a read is under way. New reads queue meanwhile."""

        def pause_and_call() -> None:
            with self.permits.lock:
                if self.permits.holders:
                    return
                self.permits.drain(0)
            call()

        with_cleanup(pause_and_call, self.permits.resume)

    def close_idle(self, now: float) -> None:
        """Close the readers that no read has taken for `READER_IDLE_S`. Call it regularly."""
        with self.permits.lock:
            for permit in self._open.keys() - self.permits.holders.values():
                if now - self._idle_since.setdefault(permit, now) >= READER_IDLE_S:
                    self._open.pop(permit).raw.close()

    def stop(self) -> None:
        """Interrupt every read, and refuse later ones. This never waits."""
        self._is_stopped = True
        for reader in self._open.copy().values():
            reader.raw.stopped = True

    def close(self) -> None:
        with self.permits.lock:  # so that no `acquire` takes from the budget after this
            self.stop()
        for reader in self._open.copy().values():
            reader.raw.close()
        if self._budget:
            for number in range(MAX_READERS):
                self._budget.release((self, number))
