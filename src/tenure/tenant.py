"""The public handle of one open tenant."""

import asyncio
import inspect
import weakref
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager, closing
from functools import partial
from typing import Any, TypeVar, overload

from tenure.errors import UsageError
from tenure.ledger.connection import Connection
from tenure.ledger.session import ConnectionSession
from tenure.replica.aio import AsyncCommitQueue, offload
from tenure.replica.commit import Commit, TransactionBlock
from tenure.replica.compact import compact
from tenure.replica.handle import Handle

T = TypeVar("T")


class _AsyncWorkError(UsageError, TypeError):
    """Async work was given to `run`. Callers may expect either kind of error for that."""


class Tenant:
    """An open tenant. `Router.open_tenant` gives the same one to all of that router's callers.

    With `strict=True` a transaction that only reads also confirms the lease with the store, and
    one that writes waits for its flush whatever `rpo` is.
    """

    def __init__(self, handle: Handle) -> None:
        self._handle = handle
        self._queue: AsyncCommitQueue | None = None

    @property
    def epoch(self) -> int:
        return self._handle.lease.epoch

    def __repr__(self) -> str:
        return f"<Tenant {self._handle.key.name} in epoch {self.epoch}>"

    def transaction(self, *, strict: bool = False) -> AbstractContextManager[Connection, None]:
        """One transaction. An exception rolls it back; leaving the block acknowledges it."""
        return TransactionBlock(self._handle, strict)

    def run(self, work: Callable[[Connection], T], *, strict: bool = False) -> T:
        """Call `work(db)` in one transaction, and return its result once that is acknowledged."""
        with TransactionBlock(self._handle, strict) as db:
            result = work(db)
            if inspect.isawaitable(result):
                if inspect.iscoroutine(result):
                    result.close()
                raise _AsyncWorkError("run() cannot await; use `await tenant.run_async(work)`")
            if inspect.isgenerator(result):
                raise UsageError("work returned a generator, which would run after the transaction")
            return result

    @overload
    async def run_async(
        self, work: Callable[[Connection], Awaitable[T]], *, strict: bool = False
    ) -> T: ...

    @overload
    async def run_async(self, work: Callable[[Connection], T], *, strict: bool = False) -> T: ...

    async def run_async(self, work: Callable[[Connection], Any], *, strict: bool = False) -> Any:
        """`run` for asyncio. Plain work runs on a thread, and `async def` work on the loop.

        Cancelled before its commit, it rolls back. After that, it raises only once the flush
        has ended.
        """
        queue = self._queue
        if queue is None or queue.loop is not asyncio.get_running_loop():
            queue = self._queue = AsyncCommitQueue(self._handle)
        return await queue.run(work, strict)

    def connect(self, *, autocommit: bool = False, strict: bool = False) -> Connection:
        """A long-lived DB-API connection, whose `commit` returns once acknowledged.

        A transaction begins at the first statement of any kind, and holds the tenant's
        transaction lock until it ends. The tenant is not evicted while the connection is open.
        """
        handle = self._handle
        handle.admit()
        handle.count_connection(1)
        handle.leave()

        def on_close() -> None:
            # The finalizer refers to the handle, and an error that the handle keeps may refer to
            # the connection. Left attached, it would keep both alive for ever.
            finalizer.detach()
            handle.count_connection(-1)

        new_commit = partial(Commit, handle, strict)
        session = ConnectionSession(handle.lease.check, new_commit, on_close, autocommit)
        connection = Connection(session)
        finalizer = weakref.finalize(connection, _discard, handle, session)
        return connection

    def snapshot(self) -> None:
        """Store a snapshot now, and prune what is no longer needed. Commits go on meanwhile."""
        self._handle.admit()
        try:
            self._handle.snapshots.take()
        finally:
            self._handle.leave()

    def compact(self) -> None:
        """Leave no trace of deleted rows in the ledger or its copies. It ends all history."""
        with closing(self.connect(autocommit=True)) as db:
            compact(self._handle, db)

    def release(self) -> None:
        """Hand the tenant off: refuse new work, wait for the rest, flush, and free the lease.

        If the wait or the flush fails, this raises and the tenant keeps serving.
        """
        self._handle.release()

    def abandon(self) -> None:
        """Stop at once, as a crash would: nothing more is flushed, and the lease runs out."""
        self._handle.abandon()

    async def snapshot_async(self) -> None:
        await self._offload(self.snapshot)

    async def compact_async(self) -> None:
        await self._offload(self.compact)

    async def release_async(self) -> None:
        await self._offload(self.release)

    async def _offload(self, call: Callable[[], None]) -> None:
        self._handle.transaction_lock.refuse_own_await()
        await offload(self._handle.services, call)


def handle_of(tenant: Tenant) -> Handle:
    """For tenure's own parts: what lies under a tenant."""
    return tenant._handle


def _discard(handle: Handle, session: ConnectionSession) -> None:
    """End a connection that was dropped without `close`, unless this is a forked child."""
    if handle.services.fork_guard.is_here():
        session.discard()
