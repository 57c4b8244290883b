"""When an open tenant stores a snapshot or a merge, and how it does so beside commits (ROUTE-8).

copies/snapshotter.py stores them, and decides what may be deleted afterwards.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from tenure.calls import as_tenure_error, is_interrupt
from tenure.copies.log import Log, SegmentBoundary
from tenure.copies.plan import KEPT_SNAPSHOTS
from tenure.copies.snapshotter import Snapshotter
from tenure.errors import BusyError, TenureError
from tenure.ledger.file import Ledger
from tenure.pages import Image
from tenure.replica.services import Services
from tenure.waiting import STORE_WAIT_S, CoalescingTask, FairLock, with_cleanup

RETRY_S = 5.0

_UNDER_WAY = "an earlier snapshot of this tenant is still under way; try again"


class SnapshotScheduler:
    """Runs one tenant's snapshots, merges and healing, one at a time.

    `report` hears of each snapshot that was stored, with None, and of each failure.
    """

    def __init__(
        self,
        services: Services,
        ledger: Ledger,
        log: Log,
        snapshotter: Snapshotter,
        report: Callable[[TenureError | None], None],
    ) -> None:
        self._settings = services.settings
        self._runtime = services.runtime
        self._ledger = ledger
        self._log = log
        self._snapshotter = snapshotter
        self._report = report
        self._lock = FairLock(self._runtime)
        self._background = CoalescingTask(self._runtime, services.snapshots, self._run_due_if_free)
        self._retry_at = -math.inf
        self._is_damaged = False

    def take(self, retain_ms: int | None = None) -> None:
        """Take a snapshot now, after any that is under way."""
        self._run_when_free(lambda: self._snapshot(retain_ms))

    def run_between(self, work: Callable[[], None]) -> None:
        """Call `work` while no snapshot or merge is under way, and so nothing pins the ledger."""
        self._lock.run(work, STORE_WAIT_S, partial(BusyError, _UNDER_WAY))

    def note_damage(self) -> None:
        """COPY-25: the copies are damaged, so the live ledger may be the only whole one."""
        self._is_damaged = True

    def heal(self) -> None:
        """If the copies are known to be damaged, return only once they are whole again."""
        if self._is_damaged and not self._ledger.is_stopped():
            self._run_when_free(self._heal)

    def has_work(self) -> bool:
        """Whether a snapshot, a merge or healing is due or under way."""
        return bool(self._lock.holders or self._is_damaged or self._due())

    def start_if_due(self) -> None:
        if self._due():
            self._background.request()

    def finish(self) -> None:
        """For a handoff: store what is due. The lock is kept, so that nothing can follow."""
        if self._lock.acquire(self, STORE_WAIT_S):
            self._run_due()

    def _run_when_free(self, work: Callable[[], None]) -> None:
        self.run_between(partial(self._attempt, work))

    def _run_due_if_free(self) -> None:
        if self._lock.try_acquire(owner := object()):
            try:
                self._run_due()
            finally:
                self._lock.release(owner)

    def _run_due(self) -> None:
        if work := self._due():
            with suppress(TenureError):  # nothing is lost: the segments still hold every write
                self._attempt(work)

    def _due(self) -> Callable[[], None] | None:
        """The most urgent work, if there is any."""
        if self._ledger.is_stopped() or self._runtime.monotonic() < self._retry_at:
            return None
        if self._is_damaged:
            return self._heal
        log, interval = self._log, self._settings.snapshot_interval
        if self._snapshotter.is_due(log.logged_bytes, self._ledger.size_bytes, interval):
            return self._snapshot
        # A merge must end at a segment of this epoch, so it needs at least one new segment.
        if log.uncut_segments and self._snapshotter.backlog.is_due(log.uncut_segments):
            return self._merge
        return None

    def _attempt(self, work: Callable[[], None]) -> None:
        """Report a failure, and put off the next background attempt."""
        try:
            work()
        except Exception as cause:
            if is_interrupt(cause):
                raise
            error = as_tenure_error(cause)
            pause = min(RETRY_S, self._settings.snapshot_interval)
            self._retry_at = self._runtime.monotonic() + pause
            self._report(error)
            raise error  # noqa: B904 (it may be the cause itself)

    def _snapshot(self, retain_ms: int | None = None) -> None:
        self._store(self._snapshotter.store)
        self._snapshotter.prune(retain_ms)
        self._report(None)

    def _heal(self) -> None:
        """With the base and two new snapshots, a restore needs none of the older copies."""
        self._snapshotter.heal_base()
        for _ in range(KEPT_SNAPSHOTS):
            self._store(self._snapshotter.store)
        self._is_damaged = False
        self._report(None)

    def _merge(self) -> None:
        self._store(self._snapshotter.merge)

    def _store(self, store: Callable[[SegmentBoundary, Image], None]) -> None:
        """Call `store` with the ledger as of its last commit. Transactions and reads go on."""
        log = self._log

        def pin_and_store() -> None:
            # Between two commits, the ledger and the log stand at the same one.
            with self._ledger.commit_lock:
                image = self._ledger.pin()
                # STALL-3: before the cut forgets the pages. An interrupt between the two then has
                # them counted twice, where the other order would leave them out of the next merge.
                self._snapshotter.backlog.add_segments(log.uncut_segments, log.uncut_pages)
                boundary = log.cut()
            # COPY-4: the segments go first, so that a restore can fall back past this copy.
            log.flush(boundary.position.sequence, log.failure)
            store(boundary, image)

        with_cleanup(pin_and_store, self._ledger.unpin)
