"""The owner's side of a move: handing a tenant off because another replica may want it.

The handoff itself is the ordinary one (replica/handle.py). Around it the tenant is *held*:

1. Hold. New web requests for the tenant wait, here and at other workers.
2. Give the web requests under way a short pause in which to end.
3. Hand off, and tell the asker.
4. Go on holding until the lease is taken, or for a moment. Every caller that finds the tenant gone
   waits for this, or the busiest of them would take the lease straight back (MOVE-2).
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial

from tenure.errors import TenureError
from tenure.remote.sessions import RefSession
from tenure.replica.handle import SERVING, Handle
from tenure.replica.replica import Replica

BORROW_IDLE_S = 1.0
BORROW_TERMS = 0.5
HOLD_TERMS = 0.05
"""Longer than any waiter's pause between two tries, at the default `ttl`."""
MAX_PAUSE_S = 1.0

_PAUSES_PER_TERM = 4
_POLL_S = 0.005


class WebRequest:
    """The user of a handle (`Handle.add_user`) that stands for one HTTP request."""


def pause_for_requests(ttl: float) -> float:
    """How long new requests may be held back, so that those under way can end."""
    return min(ttl / _PAUSES_PER_TERM, MAX_PAUSE_S)


def is_clearly_fewer(count: int, than: int) -> bool:
    """MOVE-4. With a gap of two or more, every move narrows it, so moves come to an end."""
    return than >= count + 2 and 4 * than >= 5 * count


class Giver:
    """Hands one replica's tenants to others. `balance` is the router's setting."""

    def __init__(self, replica: Replica, balance: bool | None) -> None:
        self._replica = replica
        self._runtime = replica.runtime
        self._ttl = replica.terms.ttl
        self._returning: set[Handle] = set()
        self.balance = balance

    def size_if_movable(self, handle: Handle) -> int | None:
        """The ledger's size, or None if this owner would keep it whatever the counts (MOVE-5)."""
        is_willing = not handle.is_given_out if self.balance is None else self.balance
        if is_willing and self._runtime.monotonic() - handle.opened_at >= self._ttl:
            return handle.ledger.size_bytes
        return None

    def give(self, handle: Handle, their_count: int | None, tell: Callable[[], None]) -> bool:
        """Returns whether it did. With `their_count` it is for balance, and may be turned down."""
        holds, hold = self._replica.holds, self._runtime.signal()
        if their_count is not None and not self._should_balance(handle, their_count):
            return False
        if holds.setdefault(handle.key, hold) is not hold:
            return False
        try:
            is_quiet = self._wait_for_requests(handle)
            if their_count is None:
                handle.release()
            elif not (is_quiet and self._release_if_quick(handle)):
                return False
            tell()
            self._wait_for_successor(handle)
            return True
        finally:
            del holds[handle.key]
            hold.set()

    def _should_balance(self, handle: Handle, their_count: int) -> bool:
        staying = self._replica.count() - len(self._replica.holds)
        is_movable = self.size_if_movable(handle) is not None and not _has_lasting_user(handle)
        return is_movable and is_clearly_fewer(their_count, staying)

    def _release_if_quick(self, handle: Handle) -> bool:
        if _has_lasting_user(handle):  # a request may have left a connection behind
            return False
        return handle.release_if_quick(pause_for_requests(self._ttl))

    def _wait_for_requests(self, handle: Handle) -> bool:
        def have_ended() -> bool:
            return not any(isinstance(user, WebRequest) for user in handle.users())

        return self._wait_until(have_ended, pause_for_requests(self._ttl))

    def _wait_for_successor(self, handle: Handle) -> None:
        def is_taken() -> bool:
            return self._replica.storage.read_row(handle.key).epoch > handle.lease.epoch

        with suppress(TenureError):
            self._wait_until(is_taken, HOLD_TERMS * self._ttl)

    def _wait_until(self, condition: Callable[[], bool], limit_s: float) -> bool:
        deadline = self._runtime.monotonic() + limit_s
        while not condition():
            if self._runtime.monotonic() >= deadline:
                return False
            self._runtime.sleep(_POLL_S)
        return True

    def return_borrowed(self) -> None:
        """MOVE-3: start the handoffs that are due. It never waits."""
        now, handoffs = self._runtime.monotonic(), self._replica.services.handoffs
        for handle in self._replica.handles():
            if handle.is_given_out or handle.state is not SERVING or handle in self._returning:
                continue
            if now - handle.last_used >= BORROW_IDLE_S and (eviction := handle.start_eviction()):
                handoffs.submit(eviction.run, handle.handoff_key())
            elif now - handle.opened_at >= BORROW_TERMS * self._ttl:
                self._returning.add(handle)
                handoffs.submit(partial(self._return, handle), handle)

    def _return(self, handle: Handle) -> None:
        try:
            with suppress(TenureError):  # the handle has reported it, and it is tried again
                self.give(handle, None, lambda: None)
        finally:
            self._returning.remove(handle)


def _has_lasting_user(handle: Handle) -> bool:
    """Whether it has a WebSocket or a `Tenant.connect()`, which a move would break."""
    return not all(isinstance(user, WebRequest | RefSession) for user in handle.users())
