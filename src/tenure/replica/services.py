"""What all of a replica's tenants share."""

from collections.abc import Callable
from contextlib import suppress

from tenure.errors import TenureError
from tenure.events import Dispatcher
from tenure.forking import Origin
from tenure.lease.renewer import Renewer
from tenure.replica.settings import Settings
from tenure.runtime import Runtime
from tenure.waiting import Pool

_ASYNC_CALLS = 8
_ASYNC_WORK = 16
_FLUSHES = 32
_HANDOFFS = 8
_SNAPSHOTS = 2


class Services:
    """The pools are apart so that slow work of one kind never holds up another.

    A flush waits only for the stores, so whatever waits for one cannot deadlock.
    """

    def __init__(
        self, settings: Settings, runtime: Runtime, events: Dispatcher, renewer: Renewer
    ) -> None:
        self.settings = settings
        self.runtime = runtime
        self.events = events
        self.renewer = renewer
        self.origin = Origin()
        self.async_calls = Pool(runtime, _ASYNC_CALLS)
        self.async_work = Pool(runtime, _ASYNC_WORK)
        self.flushes = Pool(runtime, _FLUSHES)
        self.handoffs = Pool(runtime, _HANDOFFS)
        self.snapshots = Pool(runtime, _SNAPSHOTS)

    def close(self) -> None:
        self.renewer.close()
        for pool in self.async_calls, self.async_work, self.flushes, self.handoffs, self.snapshots:
            pool.close()
        self.events.close()


class Chore:
    """Background work of which one run at a time is enough. It reports its failures as events."""

    def __init__(self, runtime: Runtime, pool: Pool, work: Callable[[], None]) -> None:
        self._pool = pool
        self._work = work
        self._lock = runtime.lock()
        self._requests = 0

    def request(self) -> None:
        """Make sure that a run starts after this call."""
        with self._lock:
            self._requests += 1
            if self._requests == 1:
                self._pool.submit(self._run)

    def _run(self) -> None:
        served = self._requests
        try:
            with suppress(TenureError):
                self._work()
        finally:
            with self._lock:
                self._requests -= served
                if self._requests:
                    self._pool.submit(self._run)
