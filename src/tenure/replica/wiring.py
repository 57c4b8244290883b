"""From a router's `store` and `copies` arguments to the two stores."""

import os
from contextlib import ExitStack, closing
from functools import partial

from tenure.copies.log import flush_together
from tenure.copies.store import BatchCopyStore, CopyStore
from tenure.errors import UsageError
from tenure.lease.store import BatchLeaseStore, LeaseStore
from tenure.replica.batcher import Flush
from tenure.runtime import Runtime
from tenure.stores.urls import Location, copies_beside, open_copy_store, open_lease_store


def connect_stores(
    store: Location | LeaseStore,
    copies: Location | CopyStore | None,
    runtime: Runtime,
    stack: ExitStack,
) -> tuple[LeaseStore, CopyStore]:
    """Those opened here are closed with `stack`. Those given as objects stay their owner's."""
    if isinstance(store, str | os.PathLike):
        copies = copies_beside(store) if copies is None else copies
        store = stack.enter_context(closing(open_lease_store(store, runtime=runtime)))
    _check_methods("store", store, LeaseStore)
    if copies is None:
        raise UsageError("with a lease store given as an object, copies= is needed too")
    if isinstance(copies, str | os.PathLike):
        copies = stack.enter_context(closing(open_copy_store(copies, runtime=runtime)))
    _check_methods("copies", copies, CopyStore)
    return store, copies


def shared_flush(leases: LeaseStore, copies: CopyStore) -> Flush | None:
    """COPY-22, if both stores can take part."""
    if isinstance(leases, BatchLeaseStore) and isinstance(copies, BatchCopyStore):
        return partial(flush_together, leases, copies)
    return None


def _check_methods(argument: str, given: object, port: type) -> None:
    for name in vars(port):
        if not name.startswith("_") and not hasattr(given, name):
            raise UsageError(f"{argument} must be a folder, a URL or a store; it lacks {name}()")
