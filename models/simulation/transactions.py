"""One client's transaction or read: how it is made, and all that its outcome must keep to."""

import asyncio
import math
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from typing import NamedTuple

from models.simulation import workload
from models.simulation.event_loop import VirtualEventLoop
from models.simulation.holder_reference import OpenWork
from models.simulation.ledger_reference import LedgerReference, LedgerState, demand, show
from models.simulation.network import BEFORE_QUERIES, IN_TRANSACTION
from models.simulation.observer import ClientCall, TenantObserver
from models.simulation.preemption import BEFORE_CAPTURE
from tenure import (
    LeaseLostError,
    LimitError,
    OutcomeUnknownError,
    Tenant,
    TenureError,
    TimeLimitError,
)

READER_APIS = {
    "run": "read",
    "connect": "read_only",
    "run_async": "read_async",
    "coroutine": "read_coroutine",
}
"""For each value of `via` that makes a transaction, the one that makes a read on a reader."""

_BESIDE_A_READ = "write", "vacuum", "snapshot"


class CallOptions(NamedTuple):
    """How a client makes its call. With `raises`, the application raises inside the work."""

    via: str
    raises: bool
    timeout: float | None


class _ApplicationError(Exception):
    """Raised by a client inside its transaction."""


class ClientTransaction:
    """Runs one write or read, and reports it to the reference models.

    `new_label` names its write. `may_end_reads` tells whether anything may empty the WAL by force.
    """

    def __init__(
        self,
        operation: ClientCall,
        tenant: Tenant,
        options: CallOptions,
        reference: LedgerReference,
        observer: TenantObserver,
        new_label: Callable[[], str],
        may_end_reads: Callable[[], bool],
    ) -> None:
        self._operation = operation
        self._replica = operation.replica
        self._process = operation.replica.process
        self._tenant = tenant
        self._options = options
        self._reference = reference
        self._observer = observer
        self._coverage = observer.coverage
        self._new_label = new_label
        self._may_end_reads = may_end_reads
        self._epoch = tenant.epoch
        self._grant = operation.replica_tenant.grants[tenant.epoch]
        self._state: LedgerState = ()
        # What held when the call began.
        self._shown_before = reference.shown.get(self._grant, ())
        self._was_deposed = observer.holders.is_deposed(self._epoch, self._replica.router.owner)
        self._began_after = observer.holders.newest_call
        self._deadline = self._process.monotonic() + (options.timeout or math.inf)
        self._at_work_until: float | None = None
        self._has_worked = False
        operation.is_on_a_reader = options.via in READER_APIS.values()

    def run(self, loop: VirtualEventLoop, check_freshness: Callable[[], None]) -> None:
        """Make the call, and check its outcome."""
        operation = self._operation
        if operation.is_on_a_reader and self._process.scheduler.is_stopped_at(BEFORE_CAPTURE):
            self._coverage.add("a read starts between SQLite's COMMIT and the log's append")
            self._observer.note(self._replica.name, "SQLite has a commit that the log lacks")
        try:
            with suppress(_ApplicationError):
                self._call(loop)
        except CancelledError:  # it promises nothing, and its write is whole or absent
            self._coverage.add("an async call is cancelled")
            return
        except TenureError as error:
            self._check_time(error)
            self._note_failure(error)
            raise
        self._check_time(None)
        if not self._replica.has_crashed:
            self._check_answer(check_freshness)

    def _call(self, loop: VirtualEventLoop) -> None:
        tenant, (via, raises, timeout) = self._tenant, self._options
        is_on_a_reader, link = self._operation.is_on_a_reader, self._replica.link
        how = {"strict": self._operation.strict, "timeout": timeout}
        run, run_async = (
            (tenant.read, tenant.read_async) if is_on_a_reader else (tenant.run, tenant.run_async)
        )

        def work(db) -> None:
            for point in self._work(db):
                with self._at_work():
                    link.pass_point(point)

        async def coroutine(db) -> None:
            await asyncio.sleep(0)
            for point in self._work(db):
                if link.has_breakpoint(point):
                    with self._at_work():
                        await loop.wait_for(lambda point=point: link.pass_point(point))

        match via:
            # A connection has no time limit, and its rollback reports no failed flush.
            case "connect" | "read_only" if not (raises or timeout):
                db = tenant.connect(strict=self._operation.strict, read_only=is_on_a_reader)
                try:
                    work(db)
                    db.commit()
                finally:
                    with suppress(TenureError):  # it must not hide the outcome
                        db.close()
            case "run" | "read" | "connect" | "read_only":
                run(work, **how)
            case "run_async" | "read_async":
                loop.call(run_async(work, **how))
            case "coroutine" | "read_coroutine":
                loop.call(run_async(coroutine, **how))
            case _:
                raise ValueError(via)

    def _work(self, db) -> Iterator[str]:
        """The application's code. It yields each point at which it may be held."""
        reference, grant = self._reference, self._grant
        self._has_worked = True
        if self._operation.is_on_a_reader:
            yield from self._read_twice(db)
        else:
            self._state = workload.read(db)
            reference.saw(grant, self._state)
            yield IN_TRANSACTION
        if self._operation.verb == "write":
            self._write(db)
        if self._options.raises:
            if self._state != reference.shown.get(grant, reference.restored[grant]):
                self._coverage.add("a transaction raises after it saw an unflushed write")
            raise _ApplicationError

    def _read_twice(self, db) -> Iterator[str]:
        if db.in_transaction:  # a connection's read begins only at its first statement
            yield BEFORE_QUERIES
        self._state = first = workload.glance(db)
        self._reference.saw(self._grant, first, self._shown_before)
        calls = len(self._observer.trace)
        yield IN_TRANSACTION
        second = workload.read(db)
        demand(second == first, "READ-1", f"one read finds {show(first)}, then {show(second)}")
        for call in self._observer.trace[calls:]:
            if (call.store, call.phase) == ("client", "returned") and call.method in _BESIDE_A_READ:
                self._coverage.add(f"a {call.method} ends between two queries of a read")

    def _write(self, db) -> None:
        self._operation.label = label = self._new_label()
        workload.append(db, self._state, label)
        self._reference.wrote(label, self._grant, self._state, self._process.monotonic())
        if self._options.raises:
            self._reference.refused(label)
            return
        self._record("acknowledge", (self._epoch, label), "sent")
        self._state = (*self._state, label)

    @contextmanager
    def _at_work(self) -> Iterator[None]:
        operation = self._operation
        work = OpenWork(self._epoch, operation.is_on_a_reader, self._may_be_ended)
        operation.is_at_work = True
        try:
            with self._observer.holders.at_work(work):
                yield
        finally:
            operation.is_at_work, self._at_work_until = False, self._process.monotonic()

    def _may_be_ended(self) -> bool:
        is_late = self._process.monotonic() >= self._deadline
        return is_late or (self._operation.is_on_a_reader and self._may_end_reads())

    def _check_time(self, error: TenureError | None) -> None:
        """The call ends by its deadline, or as its work returns (LIMIT-19), and is cut no sooner.

        That a `TimeLimitError` applies nothing is checked as for any other refusal.
        """
        now, verb = self._process.monotonic(), self._operation.verb
        if not self._process.is_punctual:
            return
        worked_until = self._at_work_until or 0
        is_in_time = now <= max(self._deadline, worked_until)
        demand(is_in_time, "TIME-1", f"a {verb} ends {now - self._deadline:g} s past its deadline")
        if isinstance(error, TimeLimitError):
            demand(now >= self._deadline, "TIME-3", f"a {verb} is cut short before its deadline")
        if worked_until > self._deadline and not self._options.raises:
            is_refused = error and not isinstance(error, OutcomeUnknownError)
            demand(is_refused, "TIME-2", f"a {verb} commits after it slept past its deadline")

    def _note_failure(self, error: TenureError) -> None:
        operation = self._operation
        if isinstance(error, LeaseLostError) and operation.verb == "read" and self._state:
            if operation.strict:
                self._coverage.add("a strict read finds its lease lost")
        elif isinstance(error, LimitError) and operation.is_on_a_reader:
            demand(self._may_end_reads(), "READ-5", "a read is ended, though the WAL has room")
            self._coverage.add("a read is ended so that the WAL can be emptied")
        elif isinstance(error, TimeLimitError) and not self._has_worked:
            self._coverage.add("a deadline passes in the queue")
        elif isinstance(error, TimeLimitError) and (self._at_work_until or 0) > self._deadline:
            self._coverage.add("a deadline passes while the work sleeps")
        elif isinstance(error.__cause__, TimeLimitError):
            self._coverage.add("a deadline passes after the local commit")

    def _check_answer(self, check_freshness: Callable[[], None]) -> None:
        """Check all that the acknowledgement promises."""
        operation, observer, holders = self._operation, self._observer, self._observer.holders
        grant, epoch, now = self._grant, self._epoch, self._process.monotonic()
        strict, raises = operation.strict, self._options.raises
        if operation.label and not raises:
            self._record("acknowledge", (epoch, operation.label), "returned")
        self._record("answer", (), "returned", show(self._state))
        # A handoff that has overtaken the reply promised all that was committed.
        rpo = 0 if strict or grant in observer.handoffs else self._replica.rpo
        self._reference.acknowledged(grant, self._state, now, rpo)
        check_freshness()
        durable = "READ-3" if operation.is_on_a_reader else "COPY-7" if rpo else "COPY-3"
        observer.check_durable(grant, epoch, durable)
        if strict:
            demand(not self._was_deposed, "COPY-5", f"owner {grant} confirms after its time")
            holders.check_confirmed(epoch, self._began_after)
        if not raises:
            holders.check_fence(epoch, now)

    def _record(self, *event: object) -> None:
        self._observer.record_client_event(self._replica, *event)
