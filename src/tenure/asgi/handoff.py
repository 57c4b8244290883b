"""Giving a tenant up in bounded time, for a worker that stops or is frozen (WEB-10, WEB-13).

An ordinary handoff keeps the tenant if its work does not end. Such a worker cannot serve it any
more, so here that work is ended instead:

1. Start the handoff, and wait for it.
2. Store what only this worker has. If that fails, keep the tenant.
3. Stop the ledger. That interrupts its queries, which may let the handoff end and free the lease.
4. Otherwise abandon the tenant, whose lease then runs out.
"""

from contextlib import suppress

from tenure.asgi.interface import log
from tenure.errors import BusyError, TenureError
from tenure.replica.handle import Handle
from tenure.waiting import Once

HANDOFF_FAILED = "the handoff of %s failed: %s"
MAX_GRACE_S = 1.0

_GRACES_PER_TERM = 8


def give_up(handle: Handle, patience: float = 0) -> None:
    """Hand the tenant off, and end the work that outlasts `patience`. A failure is only logged.

    This blocks, and needs nothing of the event loop.
    """
    try:
        # An idle tenant has no work to end, so its handoff may take as long as the stores need.
        if handle.start_eviction():
            handle.release()
        else:
            _give_up_in_use(handle, patience)
    except TenureError as error:
        log.warning(HANDOFF_FAILED, handle.key.name, error)


def _give_up_in_use(handle: Handle, patience: float) -> None:
    grace = min(handle.services.terms.ttl / _GRACES_PER_TERM, MAX_GRACE_S)
    with suppress(BusyError):
        return _start_release(handle).result(max(patience, grace))
    _flush_acknowledged(handle)
    handle.snapshots.heal()
    log.warning("the work on %s holds its handoff up, and is ended", handle.key.name)
    handle.ledger.stop()
    try:
        _flush_acknowledged(handle)  # some work may have committed during the first flush
        _start_release(handle).ends_within(grace)
    finally:
        handle.abandon()


def _start_release(handle: Handle) -> Once[None]:
    """Start a handoff, or join the one under way, on a thread that nobody has to wait for."""
    runtime = handle.services.runtime
    release = Once(runtime, handle.release)
    with suppress(RuntimeError):  # if no thread can start, the tenant is still ended
        runtime.spawn(release.run)
    return release


def _flush_acknowledged(handle: Handle) -> None:
    """Without `rpo` all of it is stored already, and a stalled store must not delay the end."""
    if handle.services.settings.rpo:
        handle.log.flush_all()
