"""What all of a replica's tenants share."""

from tenure.events import Dispatcher
from tenure.forking import ForkGuard
from tenure.lease.renewer import Renewer
from tenure.replica.batcher import Flush, FlushBatcher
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
        self,
        settings: Settings,
        runtime: Runtime,
        events: Dispatcher,
        renewer: Renewer,
        flush_together: Flush | None,
    ) -> None:
        self.settings = settings
        self.runtime = runtime
        self.events = events
        self.renewer = renewer
        self.fork_guard = ForkGuard()
        self.async_calls = Pool(runtime, _ASYNC_CALLS)
        self.async_work = Pool(runtime, _ASYNC_WORK)
        self.flushes = Pool(runtime, _FLUSHES)
        self.handoffs = Pool(runtime, _HANDOFFS)
        self.snapshots = Pool(runtime, _SNAPSHOTS)
        self.pools = self.async_calls, self.async_work, self.flushes, self.handoffs, self.snapshots
        self.batcher = (
            FlushBatcher(runtime, self.flushes, flush_together) if flush_together else None
        )

    def close(self) -> None:
        self.renewer.close()
        for pool in self.pools:
            pool.close()
        self.events.close()
