"""WEB-9: the handle that one request gets, which knows whether that request may have written."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from tenure.errors import (
    BusyError,
    FencedError,
    LimitError,
    OutcomeUnknownError,
    StoreUnavailableError,
    TenantClosedError,
    TenureError,
)
from tenure.ledger.connection import Connection
from tenure.tenant import Tenant, handle_of

T = TypeVar("T")

FAILURES = FencedError, BusyError, StoreUnavailableError, LimitError, OutcomeUnknownError
"""How a transaction fails through no fault of its handler."""


class Witness(Tenant):
    def __init__(self, shared: Tenant) -> None:
        super().__init__(handle_of(shared))
        self._shared = shared
        self._lock = self._handle.services.runtime.lock()
        self._in_flight = 0
        self._may_have_written = False
        self._sealed = False
        self._failure: TenureError | None = None
        """What the latest transaction failed with, which a framework may have swallowed."""

    @contextmanager
    def transaction(self, *, strict: bool = False) -> Iterator[Connection]:  # type: ignore[override]
        with self._watch(), self._shared.transaction(strict=strict) as db:
            yield db

    def run(self, work: Callable[[Connection], T], *, strict: bool = False) -> T:
        with self._watch():
            return self._shared.run(work, strict=strict)

    async def run_async(self, work: Callable[[Connection], Any], *, strict: bool = False) -> Any:
        with self._watch():
            return await self._shared.run_async(work, strict=strict)

    def connect(self, *, autocommit: bool = False, strict: bool = False) -> Connection:
        with self._watch():
            connection = self._shared.connect(autocommit=autocommit, strict=strict)
            self._may_have_written = True  # its commits, past and future, are out of sight
            return connection

    def _seal(self) -> bool:
        """Refuse all later work, and return whether nothing was applied."""
        with self._lock:
            self._sealed = True
            return not (self._may_have_written or self._in_flight)

    @contextmanager
    def _watch(self) -> Iterator[None]:
        log = self._handle.log
        with self._lock:
            if self._sealed:
                raise TenantClosedError("this request has already been answered as failed")
            self._in_flight += 1
        flushed = log.flushed
        failure = None
        try:
            yield
        except FAILURES as error:
            failure = error
            raise
        finally:
            refused = failure is not None and not isinstance(failure, OutcomeUnknownError)
            with self._lock:
                self._in_flight -= 1
                self._failure = failure
                # A commit lands in a segment past those flushed. Whose it was, the log cannot say.
                if not refused and log.committed > flushed:
                    self._may_have_written = True
