"""Who may use an open tenant, and when: admission, the turn, and the wait for work in flight."""

import asyncio
from collections.abc import Callable
from contextvars import ContextVar

from tenure.errors import BusyError, TenantClosedError
from tenure.runtime import Runtime, Signal
from tenure.waiting import FairLock

MAX_IN_FLIGHT = 10_000


class Claim:
    """Who has a tenant's turn. Threads come and go, so it is known by task or by context."""

    def __init__(self) -> None:
        self.live = True
        self._loop = _running_loop()
        if self._loop:
            self._task = asyncio.current_task()
        else:
            _claims.set([*[claim for claim in _claims.get(()) if claim.live], self])

    def is_the_callers(self) -> bool:
        """Blocking a loop stops all of its tasks, so it may be any of them."""
        return self._loop is _running_loop() if self._loop else self in _claims.get(())

    def is_this_tasks(self) -> bool:
        return self._task is asyncio.current_task() if self._loop else self.is_the_callers()


_claims: ContextVar[list[Claim]] = ContextVar("tenure_claims")
# Exported by asyncio. Unlike get_running_loop, it gives None without the cost of an exception.
_running_loop: Callable[[], asyncio.AbstractEventLoop | None] = asyncio._get_running_loop

_OWN_WAIT = "this caller would wait for its own open transaction on the tenant; end that first"


class Door:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._turn = FairLock(runtime)
        self._claim: Claim | None = None
        self._in_flight = 0
        self._connections = 0
        self._emptied: Signal | None = None
        self.lock = runtime.lock()
        self.last_used = runtime.monotonic()

    def admit(self) -> None:
        with self.lock:
            if self._emptied is not None:
                raise TenantClosedError("the tenant is being handed off; open it again")
            if self._in_flight >= MAX_IN_FLIGHT:
                raise BusyError(f"{MAX_IN_FLIGHT:,} transactions already wait for this tenant")
            self._in_flight += 1

    def dismiss(self) -> None:
        with self.lock:
            self._in_flight -= 1
            self.touch()
            if self._emptied and not self._in_flight:
                self._emptied.set()

    def count_connection(self, change: int) -> None:
        with self.lock:
            self._connections += change
            self.touch()

    def touch(self) -> None:
        self.last_used = self._runtime.monotonic()

    def is_idle(self) -> bool:
        return not (self._in_flight or self._connections or self._emptied)

    def shut(self) -> Signal:
        """Admit nobody. The signal is set once no work is in flight."""
        with self.lock:
            self._emptied = self._runtime.signal()
            if not self._in_flight:
                self._emptied.set()
            return self._emptied

    def reopen(self) -> None:
        self._emptied = None

    def wake_everybody(self) -> None:
        """For a tenant that has ended: each waiter gets the turn, is refused, and passes it on."""
        self._turn.release()
        if emptied := self._emptied:
            emptied.set()

    def refuse_own_wait(self) -> None:
        """ROUTE-3, for a caller that is about to block."""
        if (claim := self._claim) and claim.is_the_callers():
            raise BusyError(_OWN_WAIT)

    def refuse_own_await(self) -> None:
        if (claim := self._claim) and claim.is_this_tasks():
            raise BusyError(_OWN_WAIT)

    def try_take_turn(self) -> bool:
        return self._turn.try_acquire()

    def take_turn(self, timeout: float, wake: Signal | None = None) -> None:
        if not self._turn.try_acquire():
            self.refuse_own_wait()
            if not self._turn.acquire(timeout, wake):
                raise busy()

    def claim_turn(self) -> None:
        """Note that the turn is now this caller's."""
        self._drop_claim()
        self._claim = Claim()

    def give_turn(self) -> None:
        self._drop_claim()
        self._turn.release()

    def _drop_claim(self) -> None:
        claim, self._claim = self._claim, None
        if claim is not None:
            claim.live = False


def busy() -> BusyError:
    return BusyError("the tenant's turn did not come within busy_timeout; try again")
