"""ROUTE-7: one task that renews all of a replica's leases, in batches, and does nothing else."""

from collections.abc import Callable
from functools import partial

from tenure.errors import TenureError
from tenure.lease.holder import TenantLease, renew_together
from tenure.lease.store import LeaseStore
from tenure.lease.terms import Terms
from tenure.runtime import Runtime
from tenure.waiting import run_and_report

Listener = Callable[[TenureError | None], None]
"""Called after each round with the store's failure, or None if it answered. It must not wait."""

BATCH = 500
ROUNDS_PER_FENCE = 4
"""With four, two rounds can fail quickly, or one can time out, before any fence is reached."""


class Renewer:
    """Renews the leases that it watches, in a round every quarter of `ttl - margin`."""

    def __init__(self, store: LeaseStore, terms: Terms, runtime: Runtime) -> None:
        self._store = store
        self._period = (terms.ttl - terms.margin) / ROUNDS_PER_FENCE
        self._runtime = runtime
        self._lock = runtime.lock()
        self._watched: dict[TenantLease, Listener] = {}
        self._stop = runtime.signal()
        runtime.spawn(self._run)

    def watch(self, lease: TenantLease, listener: Listener) -> None:
        with self._lock:
            self._watched[lease] = listener

    def unwatch(self, lease: TenantLease) -> None:
        with self._lock:
            self._watched.pop(lease, None)

    def close(self) -> None:
        self._stop.set()

    def _run(self) -> None:
        pause = self._period
        while not self._stop.wait(pause):
            began = self._runtime.monotonic()
            run_and_report(self._runtime, self._round)
            # The period counts from the round's start, so a round that timed out is retried at
            # once.
            pause = began + self._period - self._runtime.monotonic()

    def _round(self) -> None:
        with self._lock:
            watched = dict(self._watched)
        leases = list(watched)
        for start in range(0, len(leases), BATCH):
            batch, failure = leases[start : start + BATCH], None
            try:
                batch = renew_together(self._store, batch)
            except TenureError as error:
                failure = error
            for lease in batch:
                run_and_report(self._runtime, partial(watched[lease], failure))
