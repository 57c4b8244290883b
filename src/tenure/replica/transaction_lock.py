"""The lock that lets a tenant run one transaction at a time, in order of arrival (ROUTE-3)."""

import asyncio
from collections.abc import Callable
from contextvars import ContextVar

from tenure.errors import BusyError
from tenure.runtime import Runtime, Signal
from tenure.waiting import FairLock


def own_wait_error() -> BusyError:
    return BusyError(
        "this caller would wait for its own open transaction on the tenant; end that first"
    )


class TransactionLock:
    """A fair lock that knows its owner, so that a wait for oneself is refused and does not hang.

    Each `transaction` stands for one use of the lock. One thread may acquire it and another release
    it, since a transaction is tied to no thread.
    """

    def __init__(self, runtime: Runtime) -> None:
        self._lock = FairLock(runtime)
        self._owners: dict[object, LockOwner] = {}
        self.try_acquire = self._lock.try_acquire

    def acquire(self, transaction: object, timeout: float, wake: Signal | None) -> int:
        """Whether the lock came within `timeout`, and before `wake` was set."""
        self.refuse_own_wait()
        return self._lock.acquire(transaction, timeout, wake)

    def set_owner(self, transaction: object) -> None:
        """Record that the lock now belongs to the caller. Async work moves it to its task."""
        if earlier := self._owners.get(transaction):
            earlier.holds_lock = False
        self._owners[transaction] = LockOwner()

    def release(self, transaction: object) -> None:
        if owner := self._owners.pop(transaction, None):
            owner.holds_lock = False
        self._lock.release(transaction)

    def close(self) -> None:
        """For a tenant that has ended: end every wait; let go of an owner that may not return."""
        self._lock.close()
        for owner in self._owners.copy().values():
            owner.holds_lock = False

    def refuse_own_wait(self) -> None:
        """Raise if the caller, which is about to block its thread, would wait for itself."""
        if (owner := self._owner()) and owner.is_blocked_by_caller():
            raise own_wait_error()

    def refuse_own_await(self) -> None:
        """The same for a caller that is about to await, and so stops only its own task."""
        if (owner := self._owner()) and owner.is_current_task():
            raise own_wait_error()

    def _owner(self) -> "LockOwner | None":
        with self._lock.lock:
            return self._owners.get(next(iter(self._lock.holders), None))


class LockOwner:
    """Who holds the lock: an asyncio task, or else a `contextvars` context.

    A thread's id would not do, as web frameworks move one request between the threads of a pool.
    """

    def __init__(self) -> None:
        self.holds_lock = True
        self._loop = _running_loop()
        if self._loop:
            self._task = asyncio.current_task()
        else:
            _owners.set([*[owner for owner in _owners.get(()) if owner.holds_lock], self])

    def is_blocked_by_caller(self) -> bool:
        """A caller that blocks an event loop stops every task on it, whichever is the owner."""
        return self._loop is _running_loop() if self._loop else self in _owners.get(())

    def is_current_task(self) -> bool:
        return self._task is asyncio.current_task() if self._loop else self.is_blocked_by_caller()


_owners: ContextVar[list[LockOwner]] = ContextVar("tenure_lock_owners")
# Exported by asyncio. Unlike get_running_loop, it gives None without the cost of an exception.
_running_loop: Callable[[], asyncio.AbstractEventLoop | None] = asyncio._get_running_loop
