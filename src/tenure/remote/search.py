"""Finding where a tenant is, for a call that could not start where it was last (REMOTE-5).

The search tries to open the tenant. If another replica holds the lease, that is where to go. It
repeats this while owners decline or cannot be reached, as they do during a handoff or once dead.

From outside, a dead owner looks like one behind a firewall. Only the lease tells them apart: a dead
owner's runs out, and the search waits for that. One that is renewed means that waiting is no use.
"""

from functools import partial

from tenure.calls import call_store_retrying
from tenure.errors import (
    BusyError,
    LeaseHeldError,
    LeaseLostError,
    TenureError,
    note_unreachable,
)
from tenure.ids import TenantKey
from tenure.lease.rules import LeaseRecord
from tenure.link.link import MIN_SILENCE_S, TICK_S
from tenure.link.network import parse_address
from tenure.owners import listens, machine_of, this_machine
from tenure.remote.sessions import RefCall
from tenure.replica.commit import time_limit_error
from tenure.replica.handle import Handle
from tenure.replica.replica import Replica
from tenure.runtime import Signal
from tenure.tenant import Tenant, handle_of
from tenure.waiting import Once

MAX_ROUTES = 10_000
FIRST_PAUSE_S = 0.005
LONGEST_PAUSE_S = 0.1

_CONNECTS_PER_TERM = 4


def connect_timeout(ttl: float) -> float:
    return max(ttl / _CONNECTS_PER_TERM, MIN_SILENCE_S)


class Backoff:
    """The pauses between one call's tries, which double."""

    def __init__(self) -> None:
        self._pause_s = FIRST_PAUSE_S

    def next_pause(self) -> float:
        pause, self._pause_s = self._pause_s, min(2 * self._pause_s, LONGEST_PAUSE_S)
        return pause


class Routes(dict[TenantKey, LeaseRecord]):
    """The leases whose owners last took work. Each saves a store call; a stale one costs a try."""

    def remember(self, key: TenantKey, lease: LeaseRecord) -> None:
        self[key] = lease
        if len(self) > MAX_ROUTES:
            for oldest in [*self.copy()][: MAX_ROUTES // 10]:
                self.pop(oldest, None)


class OwnerSearch:
    """One call's search. Unless `is_patient`, it does not wait for a lease to run out."""

    def __init__(self, replica: Replica, call: RefCall, is_patient: bool) -> None:
        self._replica = replica
        self._call = call
        self._is_patient = is_patient
        self._now = replica.runtime.monotonic
        patience = replica.terms.ttl + replica.services.settings.busy_timeout
        self._deadline = self._now() + patience if call.timeout is None else call.deadline
        self._backoff = Backoff()
        self._why = "it is being handed off"
        self._has_failed = False
        self._unreached_epoch = 0
        """The epoch whose owner the last try could not reach, or 0."""
        self._watched: tuple[LeaseRecord, float] | None = None
        """That owner's lease as first read after such a try, and when."""

    def next_place(self) -> Handle | LeaseRecord | None:
        """The tenant, opened here, or the lease of its owner. None means: pause, and ask again."""
        if hold := self._replica.holds.get(self._call.key):
            hold.wait(min(TICK_S, self._deadline - self._now()))
            return None
        try:
            return handle_of(self._open())
        except LeaseLostError:
            return None
        except LeaseHeldError as held:
            if self._is_beyond_reach(held.record):
                raise note_unreachable(held, self._why) from None
            # Its frames form a cycle, which would keep a dropped connection alive (STALL-5).
            held.__traceback__ = None
            return held.record

    def _open(self) -> Tenant:
        replica, call = self._replica, self._call
        attempt = partial(replica.open, call.key, call.create)
        if call.timeout is None:
            return attempt()
        # An open cannot be stopped, so under a time limit it runs on another thread.
        once, pool = Once(replica.runtime, attempt), replica.services.async_calls
        pool.submit_or_refuse(once.run, call.key)
        if once.ends_within(call.deadline - self._now()):
            return once.result()
        pool.withdraw(once.run, call.key)
        raise time_limit_error(call.timeout)

    def _is_beyond_reach(self, lease: LeaseRecord) -> bool:
        if lease.epoch != self._unreached_epoch:
            self._watched = None
            return False
        if not self._is_patient:
            return True
        # Until its first watermark it is opening the tenant, or is a verb that will end.
        if lease.watermark.epoch < lease.epoch:
            return False
        first, since = self._watched = self._watched or (lease, self._now())
        has_had_its_turn = self._now() - since >= self._replica.terms.ttl
        return lease.expires_ms > first.expires_ms and (has_had_its_turn or not _may_borrow(lease))

    def time_to_connect(self, lease: LeaseRecord) -> float:
        """After a failure it ends with the lease, so that a frozen owner costs only its term."""
        limit_s = min(connect_timeout(self._replica.terms.ttl), self._deadline - self._now())
        if self._has_failed and listens(lease):
            now_ms = call_store_retrying(self._replica.storage.leases.now_ms)
            return min(limit_s, max((lease.expires_ms - now_ms) / 1000, TICK_S))
        return limit_s

    def note_failure(self, why: str, unreached: LeaseRecord | None) -> None:
        self._why, self._has_failed = why, True
        self._unreached_epoch = unreached.epoch if unreached else 0

    def pause(self, wake: Signal) -> None:
        """Wait before the next try or until `wake` is set, or raise if the time is up."""
        if (time_left := self._deadline - self._now()) <= 0:
            raise self._too_late_error()
        wake.wait(min(self._backoff.next_pause(), time_left))

    def _too_late_error(self) -> TenureError:
        if self._call.timeout is not None:
            return time_limit_error(self._call.timeout)
        return BusyError(f"no owner took the call within ttl + busy_timeout: {self._why}")


def _may_borrow(lease: LeaseRecord) -> bool:
    """MOVE-3, from outside: the address is the user's own, or another machine's loopback."""
    if endpoint := parse_address(lease.address):
        return endpoint.is_loopback() and machine_of(lease) != this_machine()
    return lease.address is not None
