"""The log of one epoch, and the flush that makes its commits durable.

Commits are gathered in *segments*, numbered from 1. A commit joins the newest segment until that
segment's flush begins, so commits that arrive during one upload share the next (group commit).
Segments are flushed strictly in order, by whichever caller needs one first (COPY-4).

A flush is `upload_then_confirm`, and replica/commit.py says why that order loses no write. It
runs for one log at a time, or for many tenants' logs at once (COPY-22). The two
differ only in the store calls that they make, `SingleCalls` or `BatchCalls`.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import NamedTuple, Protocol

from tenure.calls import as_tenure_error, call_store, is_interrupt
from tenure.copies import encoding
from tenure.copies.objects import TenantObjects
from tenure.copies.packs import Packer
from tenure.copies.sealed import SealedObjects, SealedSegment
from tenure.copies.store import BatchCopyStore
from tenure.errors import StoreUnavailableError, TenantClosedError, TenureError
from tenure.lease.holder import TenantLease, confirm_together
from tenure.lease.rules import Position
from tenure.lease.store import BatchLeaseStore
from tenure.pages import Changes
from tenure.runtime import Runtime
from tenure.waiting import STORE_WAIT_S, FairLock

MAX_SHARED_BYTES = 128 << 10
"""A larger segment is flushed alone, so that it does not hold up other tenants."""

MAX_SHARED_LOGS = 64


class PendingUpload(NamedTuple):
    """A log's next segment, sealed and ready for a flush."""

    parts: Iterator[tuple[str, bytes]]
    """The name and bytes of each of its objects, in the order to store them."""
    objects: TenantObjects
    lease: TenantLease
    mark_flushed: Callable[[], None]


class FlushCalls(Protocol):
    """A flush's two store calls. Each raises, or says for which segments it succeeded."""

    def upload(self, pending: Sequence[PendingUpload]) -> Sequence[bool]: ...

    def confirm(self, pending: Sequence[PendingUpload]) -> Sequence[bool]: ...


def upload_then_confirm(calls: FlushCalls, pending: Sequence[PendingUpload]) -> list[PendingUpload]:
    """COPY-3: return the segments that are durable, as their lease was held after the upload."""
    stored = calls.upload(pending)
    held = calls.confirm(pending)
    outcomes = zip(pending, stored, held, strict=True)
    return [segment for segment, is_stored, is_held in outcomes if is_stored and is_held]


class SegmentBoundary(NamedTuple):
    """The end of a segment, where a snapshot can be taken."""

    position: Position
    tip: Position
    """The newest segment included: `position`, or an earlier epoch's if this one wrote nothing."""


class _Segment:
    """Commits that are not flushed yet, with the newest version of each page that they wrote."""

    def __init__(self, sequence: int, changes: Changes, now: float, wall_ms: int) -> None:
        self.sequence = sequence
        self.changes = changes
        self.begun_at = now
        self.time_ms = wall_ms
        self.sealed: SealedSegment | None = None


class Log:
    """One tenant's commits in one epoch, held in memory until they are flushed.

    `tip` is the last segment that the epoch inherited. `on_failure` hears why a flush failed.
    `on_flushed` hears when a flushed segment's first commit was made, and when its flush began.
    """

    def __init__(
        self,
        sealed: SealedObjects,
        packer: Packer,
        lease: TenantLease,
        runtime: Runtime,
        tip: Position,
        on_failure: Callable[[TenureError], None],
        on_flushed: Callable[[float, float], None],
    ) -> None:
        self._sealed = sealed
        self._packer = packer
        self._lease = lease
        self._epoch = lease.epoch
        self._runtime = runtime
        self._inherited_tip = tip
        self._on_failure = on_failure
        self._on_flushed = on_flushed
        self._lock = runtime.lock()
        self._flushing = FairLock(runtime)
        self._unflushed: deque[_Segment] = deque()
        self._growing: _Segment | None = None
        """The newest segment, while it still takes commits."""
        self._closed = False
        self.committed = 0
        """The number of the segment that holds the newest commit."""
        self.flushed = 0
        """The number of the newest segment that is stored and confirmed."""
        self.failure: TenureError | None = None
        """Why the latest flush failed, if it did."""

    def append(self, changes: Changes) -> None:
        """Add a commit's pages to the growing segment, or start a new segment with them."""
        wall_ms = self._runtime.wall_ms()
        with self._lock:
            if segment := self._growing:
                pages, previous = segment.changes.pages, segment.changes.previous
                grown = changes._replace(pages=pages, previous=previous)
                # COPY-31: a segment that has grown large takes whole pages.
                olds = changes.previous if _size(segment.changes) < encoding.PART_BYTES else {}
                # COPY-26: a difference is from the segment's parent, not from an earlier commit.
                untouched = {number: old for number, old in olds.items() if number not in pages}
                # No call lies between these three lines, so a signal handler's exception cannot
                # leave the segment with half a commit.
                previous |= untouched
                pages |= changes.pages
                segment.changes = grown
                segment.time_ms = wall_ms
            else:
                segment = _Segment(self.committed + 1, changes, self._runtime.monotonic(), wall_ms)
                self._unflushed.append(segment)
                self._growing = segment
                self.committed += 1

    def flush(self, through: int, earlier: TenureError | None) -> None:
        """Return once the segments up to number `through` are flushed, or raise.

        `earlier` is `failure` as the caller found it when it began to wait. That failure is
        retried, and any newer one is raised with no retry.
        """

        def flush_in_order() -> None:
            while self.flushed < through:
                # A flush that failed during our wait was ours too. If each waiter tried again
                # in turn, the last would wait for all of their timeouts.
                if self.failure and self.failure is not earlier:
                    raise type(self.failure)(*self.failure.args)
                self._flush_next()

        if self.flushed < through:
            self._flushing.run(flush_in_order, STORE_WAIT_S, earlier_flush_error)

    def flush_all(self) -> None:
        self.flush(self.committed, self.failure)

    def _flush_next(self) -> None:
        if self._closed:
            raise TenantClosedError("the tenant was given up before this commit was stored")
        try:
            [flushed] = upload_then_confirm(_SINGLE_CALLS, [self._seal(self._close_oldest())])
        except Exception as cause:
            if is_interrupt(cause):
                raise  # the next flush sends the same bytes again
            error = as_tenure_error(cause)
            # A new object each time, because `flush` tells failures apart by identity.
            self.failure = type(error)(*error.args)
            self._on_failure(error)
            raise error  # noqa: B904 (it may be the cause itself)
        flushed.mark_flushed()

    def _close_oldest(self) -> _Segment:
        """The oldest unflushed segment, which from now on takes no more commits."""
        with self._lock:
            segment = self._unflushed[0]
            if segment is self._growing:
                self._growing = None
            return segment

    def _seal(self, segment: _Segment) -> PendingUpload:
        began_at = self._runtime.monotonic()
        # COPY-4: a retry must send the same bytes, and sealing again would draw a new salt.
        segment.sealed = sealed = segment.sealed or self._sealed.seal_segment(
            Position(self._epoch, segment.sequence),
            self._tip_at(segment.sequence - 1),
            segment.time_ms,
            segment.changes,
        )
        mark_flushed = partial(self._mark_flushed, segment, sealed, began_at)
        return PendingUpload(sealed.unsent(), self._sealed.objects, self._lease, mark_flushed)

    def _mark_flushed(self, segment: _Segment, sealed: SealedSegment, began_at: float) -> None:
        # First, so that a handoff which sees the segment flushed also releases with its position,
        # and a snapshot that waited for it finds it counted.
        self._lease.report_stored(segment.sequence)
        self._packer.add(segment.sequence, segment.changes, sealed)
        with self._lock:
            self.failure = None
            # No call lies between these two lines, so a signal handler cannot part them.
            self.flushed = segment.sequence
            del self._unflushed[0]
        self._on_flushed(segment.begun_at, began_at)

    def can_share_flush(self) -> bool:
        """Whether there is a next segment, it is small, and no failure waits to be reported."""
        with self._lock:
            if self._closed or self.failure or not self._unflushed:
                return False
            return _size(self._unflushed[0].changes) <= min(MAX_SHARED_BYTES, encoding.PART_BYTES)

    def start_shared_flush(self, until: ExitStack) -> PendingUpload | None:
        """Seal the next segment if it can be shared, and hold the flush lock until `until` ends."""
        with self._lock:
            if not (self.can_share_flush() and self._flushing.try_acquire(until)):
                return None
            until.callback(self._flushing.release, until)
            segment = self._close_oldest()
        return self._seal(segment)

    def cut(self) -> SegmentBoundary:
        """End the newest segment at the newest commit, for a snapshot."""
        with self._lock:
            self._growing = None
            self._packer.cut(self.committed)
            position = Position(self._epoch, self.committed)
            return SegmentBoundary(position, self._tip_at(self.committed))

    def is_overdue(self, rpo: float) -> bool:
        """COPY-7: whether the oldest unflushed commit is at least `rpo` seconds old."""
        with self._lock:
            waiting = self._unflushed
            return bool(waiting) and self._runtime.monotonic() - waiting[0].begun_at >= rpo

    def unflushed_since(self) -> float | None:
        """When the oldest commit that is not flushed was made."""
        with self._lock:
            return self._unflushed[0].begun_at if self._unflushed else None

    def close(self) -> None:
        """Start no more uploads."""
        self._closed = True

    def _tip_at(self, sequence: int) -> Position:
        return Position(self._epoch, sequence) if sequence else self._inherited_tip


class SingleCalls:
    """The calls of a log's own flush. Every store has them, and they raise on any failure."""

    def upload(self, pending: Sequence[PendingUpload]) -> Sequence[bool]:
        [segment] = pending
        for name, data in segment.parts:
            segment.objects.put(name, data)
        return [True]

    def confirm(self, pending: Sequence[PendingUpload]) -> Sequence[bool]:
        [segment] = pending
        segment.lease.confirm()
        return [True]


class BatchCalls:
    """The calls of a shared flush: one stores many tenants' segments, and one reads their rows."""

    def __init__(self, leases: BatchLeaseStore, copies: BatchCopyStore) -> None:
        self._leases = leases
        self._copies = copies

    def flush(self, logs: Sequence[Log]) -> None:
        """Only a shortcut: a log that this fails to flush tries alone, and reports what fails."""
        with suppress(TenureError):
            for start in range(0, len(logs), MAX_SHARED_LOGS):
                with ExitStack() as until:
                    batch = logs[start : start + MAX_SHARED_LOGS]
                    if pending := [*filter(None, (log.start_shared_flush(until) for log in batch))]:
                        for flushed in upload_then_confirm(self, pending):
                            flushed.mark_flushed()

    def upload(self, pending: Sequence[PendingUpload]) -> Sequence[bool]:
        # A segment that is small enough to share a flush has exactly one part.
        parts = [(objects.prefix + name, data) for [(name, data)], objects, *_ in pending]
        return call_store(self._copies.put_all, parts)

    def confirm(self, pending: Sequence[PendingUpload]) -> Sequence[bool]:
        return confirm_together(self._leases, [segment.lease for segment in pending])


_SINGLE_CALLS = SingleCalls()


def earlier_flush_error() -> StoreUnavailableError:
    return StoreUnavailableError("an earlier upload to the copy store has not returned")


def _size(changes: Changes) -> int:
    return len(changes.pages) * changes.page_size
