"""When an open tenant stores a snapshot or a pack, and how it does so beside commits (ROUTE-8).

copies/snapshotter.py and copies/packs.py store them, and decide what may be deleted afterwards.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from tenure.calls import as_tenure_error, is_interrupt
from tenure.copies.log import Log
from tenure.copies.names import ObjectName
from tenure.copies.plan import KEPT_SNAPSHOTS
from tenure.copies.sealed import ChecksumMismatchError
from tenure.copies.snapshotter import Snapshotter
from tenure.errors import BusyError, TenureError
from tenure.events import EventKind
from tenure.ledger.file import Ledger
from tenure.replica.services import Services
from tenure.waiting import STORE_WAIT_S, CoalescingTask, FairLock, with_cleanup

RETRY_S = 5.0

_UNDER_WAY = "an earlier snapshot of this tenant is still under way; try again"


class SnapshotScheduler:
    """Runs one tenant's snapshots, packs and healing, one at a time. `report` hears the events."""

    def __init__(
        self,
        services: Services,
        ledger: Ledger,
        log: Log,
        snapshotter: Snapshotter,
        report: Callable[[EventKind, TenureError | None], None],
    ) -> None:
        self._settings = services.settings
        self._runtime = services.runtime
        self._ledger = ledger
        self._log = log
        self._snapshotter = snapshotter
        self._collector = services.storage.collector
        self._report = report
        self._lock = FairLock(self._runtime)
        self._background = CoalescingTask(self._runtime, services.snapshots, self._run_due_if_free)
        self._retry_at = -math.inf
        self._is_damaged = False

    def take(self) -> None:
        """Take a snapshot now, after any that is under way."""
        self._run_when_free(self._snapshot)

    def take_and_erase(self) -> None:
        """`take`, and return only once all before the previous snapshot is deleted (OPS-12)."""

        def erase() -> None:
            self._store_or_heal()
            self._collector.delete(self._snapshotter.sealed.objects, self._snapshotter.prune(0))
            self._report("snapshot", None)

        self._run_when_free(erase)

    def run_between(self, work: Callable[[], None]) -> None:
        """Call `work` while no snapshot or pack is under way, and so nothing pins the ledger."""
        self._lock.run(work, STORE_WAIT_S, partial(BusyError, _UNDER_WAY))

    def note_damage(self) -> None:
        """COPY-25: the copies are damaged, so the live ledger may be the only whole one."""
        self._is_damaged = True

    def heal(self) -> None:
        """If the copies are known to be damaged, return only once they are whole again."""
        if self._is_damaged and not self._ledger.is_stopped():
            self._run_when_free(self._heal)

    def has_work(self) -> bool:
        """Whether a handoff would store or wait for a snapshot, a pack or healing."""
        return bool(self._lock.holders or self._is_damaged or self._due(is_last_chance=True))

    def start_if_due(self) -> None:
        if self._due(is_last_chance=False):
            self._background.request()

    def finish(self) -> None:
        """For a handoff: store what is due. The lock is kept, so that nothing can follow."""
        if self._lock.acquire(self, STORE_WAIT_S):
            self._run_due(is_last_chance=True)

    def _run_when_free(self, work: Callable[[], None]) -> None:
        self.run_between(partial(self._attempt, work))

    def _run_due_if_free(self) -> None:
        if self._lock.try_acquire(owner := object()):
            try:
                self._run_due(is_last_chance=False)
            finally:
                self._lock.release(owner)

    def _run_due(self, *, is_last_chance: bool) -> None:
        with suppress(TenureError):  # nothing is lost: the segments still hold every write
            for work in self._due(is_last_chance=is_last_chance):
                self._attempt(work)

    def _due(self, *, is_last_chance: bool) -> list[Callable[[], None]]:
        if self._ledger.is_stopped() or self._runtime.monotonic() < self._retry_at:
            return []
        if self._is_damaged:
            return [self._heal]
        due: list[Callable[[], None]] = []
        if self._snapshotter.is_due(self._ledger.size_bytes, self._settings.snapshot_interval):
            due.append(self._snapshot)
        if self._snapshotter.packer.is_due(is_last_chance):
            due.append(partial(self._pack, is_last_chance))
        return due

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
            self._report_failure(error)
            raise error  # noqa: B904 (it may be the cause itself)

    def _report_failure(self, error: TenureError) -> None:
        self._report("snapshot_failed", error)

    def _pack(self, is_last_chance: bool) -> None:
        packer = self._snapshotter.packer
        for run in packer.take_runs(is_last_chance):
            self._delete_later(packer.store(run), is_all=False)

    def _snapshot(self) -> None:
        self._store_or_heal()
        self._delete_later(self._snapshotter.prune(), is_all=True)
        self._report("snapshot", None)

    def _delete_later(self, doomed: list[ObjectName], *, is_all: bool) -> None:
        objects = self._snapshotter.sealed.objects
        self._collector.delete_later(objects, doomed, self._report_failure, is_all=is_all)

    def _store_or_heal(self) -> None:
        try:
            self._store()
        except ChecksumMismatchError:
            self._heal()

    def _heal(self) -> None:
        """With the base and two new snapshots, a restore needs none of the older copies."""
        self._snapshotter.heal_base()
        for _ in range(KEPT_SNAPSHOTS):
            self._store()
        self._is_damaged = False
        self._report("snapshot", None)

    def _store(self) -> None:
        """Store a snapshot of the ledger as of its last commit. Transactions and reads go on."""
        log = self._log

        def pin_and_store() -> None:
            # Between two commits, the ledger and the log stand at the same one.
            with self._ledger.commit_lock:
                image = self._ledger.pin()
                boundary = log.cut()
            # COPY-4: the segments go first, so that a restore can fall back past this copy.
            log.flush(boundary.position.sequence, log.failure)
            self._snapshotter.store(boundary, image)

        try:
            with_cleanup(pin_and_store, self._ledger.unpin)
        except ChecksumMismatchError as error:
            # COPY-27: the live file is the truth, and the stored history does not lead to it.
            self.note_damage()
            self._ledger.correct_checksum(error.difference)
            self._report("checksum_mismatch", error)
            raise
