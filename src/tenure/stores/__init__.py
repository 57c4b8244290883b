"""Opens the built-in stores by folder or URL, and exports what it takes to write another."""

from tenure.lease.rules import Holder, LeaseRecord, Position
from tenure.lease.store import Decide, Renewal, RuledLeaseStore
from tenure.stores.urls import (
    Location,
    OpenCopyStore,
    OpenLeaseStore,
    open_copy_store,
    open_lease_store,
)

__all__ = [
    "Decide",
    "Holder",
    "LeaseRecord",
    "Location",
    "OpenCopyStore",
    "OpenLeaseStore",
    "Position",
    "Renewal",
    "RuledLeaseStore",
    "open_copy_store",
    "open_lease_store",
]
