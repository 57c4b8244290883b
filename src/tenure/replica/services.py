"""What all of a replica's tenants share: the stores, the settings and the background threads."""

from asyncio import AbstractEventLoop
from collections.abc import Callable
from contextlib import suppress
from weakref import WeakKeyDictionary

from tenure.copies.log import BatchCalls
from tenure.copies.storage import Storage
from tenure.copies.store import BatchCopyStore
from tenure.errors import TenureError
from tenure.events import Dispatcher, Event
from tenure.forking import ForkGuard
from tenure.ids import TenantKey
from tenure.lease.renewer import Renewer
from tenure.lease.store import BatchLeaseStore
from tenure.lease.terms import Terms
from tenure.ledger.readers import MAX_READERS
from tenure.replica.batcher import FlushBatcher
from tenure.replica.crowd import CrowdLimit
from tenure.replica.dead_owners import DeadOwnerRelease
from tenure.replica.dropped import DropWatch
from tenure.replica.settings import Settings, spare_readers
from tenure.replica.workdir import Workdir
from tenure.runtime import Runtime
from tenure.waiting import CoalescingTask, FairSemaphore, Pool, Timers

# Background snapshots are bulk work for which no call waits, so all tenants share these threads.
_SNAPSHOTS = 2
# This is for each kind of handoff (`Handle.handoff_key`).
_HANDOFFS = 8
# These are for each tenant. One transaction runs at a time, but work may outlast its time limit.
_ASYNC_CALLS = 8
_ASYNC_WORK = 4
_FLUSHES = 2
_EXPIRIES = 1 + MAX_READERS


class Services:
    """The shared parts, which `Replica` makes once and passes to each epoch and handle.

    Each kind of work has its own pool of threads, so that slow work of one kind never holds up
    another. A flush never waits for a transaction lock, so waiting for a flush cannot deadlock.
    """

    def __init__(
        self,
        storage: Storage,
        workdir: Workdir,
        terms: Terms,
        settings: Settings,
        on_event: Callable[[Event], object] | None,
        on_connect: Callable[[], None],
        runtime: Runtime,
    ) -> None:
        self.storage = storage
        self.workdir = workdir
        self.terms = terms
        self.settings = settings
        self.on_connect = on_connect
        """Called for each long-lived connection."""
        self.runtime = runtime
        self.renewer = Renewer(storage.leases, terms, runtime)
        self.events = Dispatcher(runtime, on_event)
        self.fork_guard = ForkGuard()
        self.dropped = DropWatch()
        self.async_calls = Pool(runtime, _ASYNC_CALLS)
        self.async_work = Pool(runtime, _ASYNC_WORK)
        self.async_reads = Pool(runtime, MAX_READERS)
        self.expiries = Pool(runtime, _EXPIRIES)
        self.flushes = Pool(runtime, _FLUSHES)
        self.handoffs = Pool(runtime, _HANDOFFS)
        self.snapshots = Pool(runtime, _SNAPSHOTS)
        self.pools = [each for each in vars(self).values() if isinstance(each, Pool)]
        self._dead_owners = CoalescingTask(runtime, self.handoffs, self.release_for_dead_owners)
        self.crowds: WeakKeyDictionary[AbstractEventLoop, CrowdLimit] = WeakKeyDictionary()
        self.timers = Timers(runtime, self.expiries)
        self.reader_budget = FairSemaphore(runtime, spare_readers())
        self.batcher: FlushBatcher | None = None
        """For shared flushes (COPY-22), if both stores take batches."""
        leases, copies = storage.leases, storage.copies
        if isinstance(leases, BatchLeaseStore) and isinstance(copies, BatchCopyStore):
            self.batcher = FlushBatcher(runtime, self.flushes, BatchCalls(leases, copies).flush)

    def release_for_dead_owners(self) -> None:
        """DEAD-3: release all their leases, and remove their folders."""
        with suppress(TenureError):  # the notes stay for the next look
            self.workdir.remove_dead_folders(DeadOwnerRelease(self.storage))

    def release_if_owner_is_dead(self, key: TenantKey) -> bool:
        """Returns whether it was. A dead owner may have thousands more, which must not delay it."""
        if (notes := self.workdir.find_dead_notes(key)) is None:
            return False
        is_released = False
        with suppress(TenureError):
            is_released = any([*map(DeadOwnerRelease(self.storage), notes)])
        self._dead_owners.request()
        return is_released

    def close(self) -> None:
        self.renewer.close()
        for pool in self.pools:
            pool.close()
        self.events.close()
