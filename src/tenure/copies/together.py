"""COPY-22: flushing many tenants' logs with two store calls."""

from collections.abc import Sequence
from contextlib import ExitStack, suppress

from tenure.calls import call_store
from tenure.copies.log import Log
from tenure.copies.store import BatchCopyStore
from tenure.errors import TenureError
from tenure.lease.holder import confirm_together
from tenure.lease.store import BatchLeaseStore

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
