"""How a `TenantRef`'s async calls wait when the tenant is not open here (ROUTE-10).

The search, the start and the end block, so they run on threads. Plain work stays on the thread that
started it. `async def` work runs on the loop in between.
"""

import inspect
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from tenure.errors import BusyError, FencedError, TenureError
from tenure.ledger.connection import Connection
from tenure.remote.peers import Peers
from tenure.remote.routing import RoutedCommit
from tenure.remote.sessions import RefCall
from tenure.replica.aio import ThreadCall
from tenure.replica.commit import GENERATORS, TransactionBlock, generator_error, time_limit_error
from tenure.replica.transaction_lock import own_wait_error


async def run_routed(
    peers: Peers, call: RefCall, is_patient: bool, work: Callable[[Connection], Any]
) -> Any:
    replica = peers.replica
    owner = None if call.is_read else peers.lock_owners.get(call.key)
    if owner and owner.is_current_task():
        raise own_wait_error()
    commit = RoutedCommit(peers, call, is_patient)
    commit.may_be_lazy = False  # or the search could run in a statement, on the event loop
    block = TransactionBlock(peers.dropped, lambda: commit)
    pending: list[Any] = []

    def begin() -> Any:
        with ExitStack() as stack:
            result = _checked(work(stack.enter_context(block)))
            if inspect.isawaitable(result):
                pending.append(result)
                stack.pop_all()
        return result

    async def end(error: BaseException | None) -> None:
        leave = partial(block.__exit__, type(error), error, None)
        try:
            await ThreadCall(peers.async_ends, commit, leave).result()
        except BaseException:
            commit.discard()
            raise

    def too_late() -> TenureError:
        if replica.runtime.monotonic() >= call.deadline:
            return time_limit_error(call.timeout)
        return BusyError("earlier calls kept this one from starting within busy_timeout; try again")

    def cancel() -> None:
        commit.refuse(FencedError("the call was cancelled"))
        start.withdraw(too_late)

    # Reads and transactions queue apart, so that no read waits for a lock (READ-1).
    start = ThreadCall(peers.async_starts, (call.key, call.is_read), begin)
    time_left = call.deadline - replica.runtime.monotonic()
    start.must_start_within(min(time_left, replica.services.settings.busy_timeout), too_late)
    try:
        result = await start.result(cancel)
        if not pending:
            return result
        commit.take_ownership()
        result = _checked(await result)
    except BaseException as error:
        for coroutine in filter(inspect.iscoroutine, pending):
            coroutine.close()  # or Python would warn that it was never awaited
        if pending:
            await end(error)
        raise
    await end(None)
    return result


def _checked(result: Any) -> Any:
    if type(result) in GENERATORS:
        raise generator_error()
    return result
