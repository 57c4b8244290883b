"""One epoch's log: commits wait here until they are uploaded and the lease is confirmed."""

from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import NamedTuple

from tenure.calls import as_tenure_error, call_store
from tenure.copies import encoding
from tenure.copies.objects import SealedObjects
from tenure.copies.store import BatchCopyStore
from tenure.errors import StoreUnavailableError, TenantClosedError, TenureError
from tenure.lease.holder import TenantLease, confirm_together
from tenure.lease.rules import Position
from tenure.lease.store import BatchLeaseStore
from tenure.pages import Changes
from tenure.runtime import Runtime
from tenure.waiting import STORE_WAIT_S, FairLock

MAX_SHARED_BYTES = 128 << 10


class SegmentBoundary(NamedTuple):
    """A boundary between segments."""

    position: Position
    tip: Position
    """The last segment before it, which may be an earlier epoch's."""
    logged_bytes: int
    segments: int
    """Since the previous cut, as are `pages`."""
    pages: set[int]


class Parcel(NamedTuple):
    """A log's next segment, sealed, for somebody else to store and confirm."""

    copy: tuple[str, bytes]
    lease: TenantLease
    note_flushed: Callable[[], None]


class _Segment:
    def __init__(self, sequence: int, changes: Changes, now: float, wall_ms: int) -> None:
        self.sequence = sequence
        self.changes = changes
        self.begun_at = now
        self.time_ms = wall_ms
        self.objects: list[tuple[str, bytes]] = []


class Log:
    def __init__(
        self,
        sealed: SealedObjects,
        lease: TenantLease,
        runtime: Runtime,
        tip: Position,
        on_failure: Callable[[TenureError], None],
        on_flushed: Callable[[float, float], None],
    ) -> None:
        """`on_flushed` hears when a segment's first commit was made, and when its flush began."""
        self._sealed = sealed
        self._lease = lease
        self._runtime = runtime
        self._inherited_tip = tip
        self._on_failure = on_failure
        self._on_flushed = on_flushed
        self._lock = runtime.lock()
        self._flushing = FairLock(runtime)
        self._unflushed: deque[_Segment] = deque()
        self._growing: _Segment | None = None
        self._closed = False
        self.committed = 0
        """The sequence number of the segment that holds the newest commit."""
        self.flushed = 0
        self.logged_bytes = 0
        self.uncut_segments = 0
        self._uncut_pages: set[int] = set()
        self.failure: TenureError | None = None
        """Why the latest flush failed, if it did."""

    def append(self, changes: Changes) -> None:
        """Take a commit. It joins the newest segment unless that is cut off or on its way."""
        wall_ms = self._runtime.wall_ms()
        with self._lock:
            self._uncut_pages.update(changes.pages)
            if segment := self._growing:
                self.logged_bytes -= _size(segment.changes)
                pages = segment.changes.pages
                grown = changes._replace(pages=pages)
                # No call lies between these, so no exception can leave half a commit to be stored.
                pages |= changes.pages
                segment.changes = grown
                segment.time_ms = wall_ms
            else:
                segment = _Segment(self.committed + 1, changes, self._runtime.monotonic(), wall_ms)
                self._unflushed.append(segment)
                self._growing = segment
                self.committed += 1
                self.uncut_segments += 1
            self.logged_bytes += _size(segment.changes)

    def cut(self) -> SegmentBoundary:
        """End the newest segment at the newest commit."""
        with self._lock:
            self._growing = None
            position = Position(self._lease.epoch, self.committed)
            since = self.uncut_segments, self._uncut_pages
            self.uncut_segments, self._uncut_pages = 0, set()
            return SegmentBoundary(
                position, self._tip_at(self.committed), self.logged_bytes, *since
            )

    def is_overdue(self, rpo: float) -> bool:
        """COPY-7: whether the oldest unflushed commit is `rpo` old."""
        with self._lock:
            waiting = self._unflushed
            return bool(waiting) and self._runtime.monotonic() - waiting[0].begun_at >= rpo

    def unflushed_since(self) -> float | None:
        """When the oldest commit that is not flushed was made."""
        with self._lock:
            return self._unflushed[0].begun_at if self._unflushed else None

    def flush(self, through: int, earlier: TenureError | None) -> None:
        """Return once that segment is stored, and the lease was confirmed after that.

        `earlier` is `failure` as the caller found it when it began to wait.
        """
        if self.flushed >= through:
            return
        if not self._flushing.acquire(STORE_WAIT_S):
            raise StoreUnavailableError("an earlier upload to the copy store has not returned")
        try:
            while self.flushed < through:
                # Those who waited on a flush share its failure, and do not each time out in turn.
                if self.failure and self.failure is not earlier:
                    raise type(self.failure)(*self.failure.args)
                self._flush_next()
        finally:
            self._flushing.release()

    def flush_all(self) -> None:
        self.flush(self.committed, self.failure)

    def can_share_flush(self) -> bool:
        """COPY-22: whether there is a next segment, small, and with no failure to report."""
        with self._lock:
            if self._closed or self.failure or not self._unflushed:
                return False
            return _size(self._unflushed[0].changes) <= min(MAX_SHARED_BYTES, encoding.PART_BYTES)

    def lend(self, until: ExitStack) -> Parcel | None:
        """That segment, unless a flush is under way. No other begins until `until` closes."""
        with self._lock:
            if not (self.can_share_flush() and self._flushing.try_acquire()):
                return None
            until.callback(self._flushing.release)
            segment, began_at = self._end_next(), self._runtime.monotonic()
        [(name, data)] = self._seal(segment)
        copy = self._sealed.objects.prefix + name, data
        return Parcel(copy, self._lease, partial(self._note_flushed, segment, began_at))

    def close(self) -> None:
        """Start no more uploads."""
        self._closed = True

    def _flush_next(self) -> None:
        if self._closed:
            raise TenantClosedError("the tenant was given up before this commit was stored")
        segment, began_at = self._end_next(), self._runtime.monotonic()
        try:
            self._upload(segment)
            self._lease.confirm()
        except Exception as cause:
            error = as_tenure_error(cause)
            # A copy of its own, as failures are told apart by identity.
            self.failure = type(error)(*error.args)
            self._on_failure(error)
            raise error  # noqa: B904 (it may be the cause itself)
        self._note_flushed(segment, began_at)

    def _end_next(self) -> _Segment:
        """The oldest unflushed segment, which takes no more commits."""
        with self._lock:
            segment = self._unflushed[0]
            if segment is self._growing:
                self._growing = None
            return segment

    def _note_flushed(self, segment: _Segment, began_at: float) -> None:
        self._lease.report_stored(segment.sequence)
        with self._lock:
            self.failure = None
            self.flushed = self._unflushed.popleft().sequence
        self._on_flushed(segment.begun_at, began_at)

    def _upload(self, segment: _Segment) -> None:
        for name, data in self._seal(segment):
            self._sealed.objects.put(name, data)

    def _seal(self, segment: _Segment) -> list[tuple[str, bytes]]:
        # COPY-4: sealed once, because a fresh salt would give a retry other bytes.
        segment.objects = segment.objects or self._sealed.seal_segment(
            Position(self._lease.epoch, segment.sequence),
            self._tip_at(segment.sequence - 1),
            segment.time_ms,
            segment.changes,
        )
        return segment.objects

    def _tip_at(self, sequence: int) -> Position:
        return Position(self._lease.epoch, sequence) if sequence else self._inherited_tip


def _size(changes: Changes) -> int:
    return len(changes.pages) * changes.page_size


MAX_TOGETHER = 64


def flush_together(leases: BatchLeaseStore, copies: BatchCopyStore, logs: Sequence[Log]) -> None:
    """Only a shortcut: whatever goes wrong is left for the log's own flush to meet and report."""
    with suppress(TenureError):
        for start in range(0, len(logs), MAX_TOGETHER):
            _flush(leases, copies, logs[start : start + MAX_TOGETHER])


def _flush(leases: BatchLeaseStore, copies: BatchCopyStore, logs: Sequence[Log]) -> None:
    with ExitStack() as turns:
        parcels = [parcel for log in logs if (parcel := log.lend(turns))]
        if not parcels:
            return
        stored = call_store(copies.put_all, [parcel.copy for parcel in parcels])
        held = confirm_together(leases, [parcel.lease for parcel in parcels])
        for parcel, is_stored, is_held in zip(parcels, stored, held, strict=True):
            if is_stored and is_held:
                parcel.note_flushed()
