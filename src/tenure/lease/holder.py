"""The owner's side of a lease: the fence, the confirm, renewal and release.

A holder has two ways to know that the lease is still its own:

- `check` is the *fence*. It compares this replica's clock with a deadline, and calls no store. The
  deadline is `ttl - margin` after the last successful acquire or renewal was *sent*. The store
  starts its term no earlier, so the holder stops before anyone else can acquire, as long as the two
  clocks drift apart by less than `margin` in one term (HOLD-1, HOLD-2).
- `confirm` reads the lease row, and looks for this owner and epoch in it. It costs a call to the
  store, and holds whatever the clocks do (HOLD-8). Every flush relies on it.

Passing the deadline is not final: the holder resumes if a renewal then succeeds (HOLD-4). A refused
renewal, a confirm that finds the lease gone, a release, an abandon and a forget are final (HOLD-5,
HOLD-6).

Renewals and the release also carry the *watermark*, the newest position that this owner has stored.
A later open uses it to notice that the copy store has lost objects.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Self

from tenure.calls import call_store, call_store_retrying
from tenure.errors import (
    FencedError,
    LeaseLostError,
    StoreUnavailableError,
    TenantClosedError,
    UsageError,
)
from tenure.forking import ForkGuard
from tenure.ids import tenant_name
from tenure.lease import rules
from tenure.lease.rules import ORIGIN, Holder, LeaseRecord
from tenure.lease.store import BatchLeaseStore, LeaseStore, Renewal
from tenure.lease.terms import DEFAULT_TTL_S, make_terms
from tenure.runtime import Runtime
from tenure.waiting import STORE_WAIT_S, FairLock

_MESSAGES = {
    LeaseLostError: "the lease has run out or passed to another owner; open the tenant again",
    TenantClosedError: "the tenant was handed off or abandoned; open it again",
}


class TenantLease:
    """One grant of one tenant's lease, from `acquire` to its end. It is never used twice.

    Used without a router it renews only when `renew` is called. As a context manager it acquires
    and releases. An `owner` given here must not have two holders for one tenant at a time.
    """

    def __init__(
        self,
        store: LeaseStore,
        organization: str,
        tenant_id: str,
        *,
        ttl: float = DEFAULT_TTL_S,
        margin: float | None = None,
        owner: str | None = None,
        address: str | None = None,
        runtime: Runtime | None = None,
    ) -> None:
        self._name = tenant_name(organization, tenant_id)
        self._terms = make_terms(owner, address, ttl, margin)
        self._store = store
        self._runtime = runtime or Runtime()
        self._fork_guard = ForkGuard()
        self._call_lock = FairLock(self._runtime)
        """Held during a renewal, a release or a forget."""
        self._first_use = FairLock(self._runtime)
        """Used as a flag. `acquire` takes it, and gives it back only if it fails."""
        self._holder = Holder(self._terms.owner, 0)
        self._deadline = -math.inf
        self._watermark = ORIGIN
        self._final_error: type[FencedError] | None = None
        """Once this holder is over, the error that it raises."""

    @property
    def owner(self) -> str:
        return self._holder.owner

    @property
    def epoch(self) -> int:
        """The number of the grant; 0 before it."""
        return self._holder.epoch

    def acquire(self) -> LeaseRecord:
        """Take the lease and return its row, or raise `LeaseHeldError`."""
        self._check_not_over()
        if not self._first_use.try_acquire(self):
            raise UsageError("a TenantLease is acquired once; make a new one")
        try:
            return call_store_retrying(self._request_grant)
        except BaseException:
            self._first_use.release(self)
            raise

    def _request_grant(self) -> LeaseRecord:
        """One attempt to acquire. It frees a grant whose reply was lost or came too late."""
        terms = self._terms
        deadline = self._next_deadline()
        try:
            record = call_store(
                self._store.acquire, self._name, terms.owner, terms.address, terms.ttl_ms()
            )
        except StoreUnavailableError:
            # HOLD-3: the store may have granted the lease, and only its reply was lost. Such a
            # grant is never used, so free it, or it would block everyone until it runs out.
            with suppress(StoreUnavailableError):
                free_unused_grant(
                    self._store, self._name, terms.owner, call_store(self._store.read, self._name)
                )
            raise
        if not rules.is_inside_fence(self._runtime.monotonic(), deadline):
            free_unused_grant(self._store, self._name, terms.owner, record)
            raise StoreUnavailableError(
                "the lease store took longer to answer than the lease lasts; raise ttl"
            )
        self._holder = Holder(terms.owner, record.epoch)
        self._deadline = deadline
        return record

    def check(self) -> None:
        """The fence: raise `FencedError` unless the lease holds by this replica's own clock."""
        self._fork_guard.check()
        if not is_inside_fence(self):
            self._check_not_over()
            raise FencedError(
                "the lease cannot be proved: no renewal has succeeded in time;"
                " check the lease store, and try again"
            )

    def confirm(self) -> None:
        """Raise `LeaseLostError` unless the store says that nobody has come after this holder."""
        self._check_granted()
        if not rules.is_held_by(call_store_retrying(self._store.read, self._name), self._holder):
            self._end(LeaseLostError)
        self._check_not_over()

    def report_stored(self, sequence: int) -> None:
        """Have the next renewal or release carry the watermark (this epoch, `sequence`)."""
        self._watermark = max(self._watermark, rules.Position(self.epoch, sequence))

    def renew(self) -> None:
        """Extend the lease. A refusal is a `LeaseLostError`, and final."""
        self._check_granted()
        self._one_at_a_time(lambda: _renew(self._store, [self]))
        self._check_not_over()

    def mark_forgotten(self) -> None:
        """Raise the floor to this epoch. This holder is then over, but may still `release`."""
        self._check_granted()
        self._end(TenantClosedError)
        if not self._one_at_a_time(
            lambda: call_store_retrying(self._store.mark_forgotten, self._name, self._holder)
        ):
            raise LeaseLostError(_MESSAGES[LeaseLostError])

    def release(self) -> None:
        """Stop acknowledging, then free the lease. This holder is over whatever the reply."""
        self.abandon()
        self._one_at_a_time(
            lambda: call_store_retrying(
                self._store.release, self._name, self._holder, self._watermark
            )
        )

    def abandon(self) -> None:
        """Stop acknowledging, and leave the lease to run out."""
        self._fork_guard.check()
        self._end(TenantClosedError)

    def __enter__(self) -> Self:
        self.acquire()
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def _next_deadline(self) -> float:
        """The fence that a request would earn. Call it before the request is sent (HOLD-1)."""
        return rules.fence_deadline(self._runtime.monotonic(), self._terms.ttl, self._terms.margin)

    def _one_at_a_time(self, call: Callable[[], object]) -> object:
        """HOLD-7: one renewal or release at a time."""
        why = "an earlier call to the lease store has not returned"
        return self._call_lock.run(call, STORE_WAIT_S, partial(StoreUnavailableError, why))

    def _end(self, ending: type[FencedError]) -> None:
        """End this holder for good. The first reason is the one that is kept."""
        self._final_error = self._final_error or ending

    def _check_granted(self) -> None:
        self._check_not_over()
        if not self.epoch:
            raise UsageError("the lease has not been acquired yet")

    def _check_not_over(self) -> None:
        self._fork_guard.check()
        if self._final_error is not None:
            raise self._final_error(_MESSAGES[self._final_error])


def is_inside_fence(lease: TenantLease) -> bool:
    """Whether `check` would pass in the process that made the lease. It is asked for every row."""
    return lease._final_error is None and rules.is_inside_fence(
        lease._runtime.monotonic(), lease._deadline
    )


def time_to_fence(lease: TenantLease) -> float:
    """The seconds for which `check` passes if nothing renews the lease or ends it."""
    return lease._deadline - lease._runtime.monotonic()


def free_unused_grant(store: LeaseStore, name: str, owner: str, record: LeaseRecord) -> None:
    """Release the grant in `record`, if it is `owner`'s. The store refuses if it is another's.

    The caller makes sure that no `TenantLease` is using that grant.
    """
    call_store(store.release, name, Holder(owner, record.epoch), ORIGIN)


def confirm_together(store: BatchLeaseStore, leases: Sequence[TenantLease]) -> list[bool]:
    """For each lease, whether `confirm` would pass. It makes one store call, and ends no holder."""
    rows = call_store(store.read_all, [lease._name for lease in leases])
    return [
        rules.is_held_by(row, lease._holder) and not lease._final_error
        for lease, row in zip(leases, rows, strict=True)
    ]


def renew_together(store: LeaseStore, leases: Sequence[TenantLease]) -> list[TenantLease]:
    """Renew in one store call the leases that have no call under way. Returns those leases."""
    owner = object()
    free = [lease for lease in leases if lease._call_lock.try_acquire(owner)]
    try:
        _renew(store, free)
    finally:
        for lease in free:
            lease._call_lock.release(owner)
    return free


def _renew(store: LeaseStore, leases: Sequence[TenantLease]) -> None:
    """Extend each lease's fence, or end its holder if refused. The caller holds the call locks."""
    live = [lease for lease in leases if not lease._final_error]
    if not live:
        return
    deadlines = [lease._next_deadline() for lease in live]
    renewals = [
        Renewal(lease._name, lease._holder, lease._watermark, lease._terms.ttl_ms())
        for lease in live
    ]
    # The answers are paired with the leases inside `call_store`, so that a reply of the wrong
    # length counts as a store failure and renews nobody.
    answers = call_store(lambda: list(zip(live, deadlines, store.renew(renewals), strict=True)))
    for lease, deadline, granted in answers:
        if granted:
            lease._deadline = deadline
        else:
            lease._end(LeaseLostError)
