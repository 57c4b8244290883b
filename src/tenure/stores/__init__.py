"""Opens the built-in stores by folder or URL, and exports what it takes to write another."""

from tenure.lease.rules import Holder, Position
from tenure.lease.store import Decide, Renewal, RuledLeaseStore
from tenure.stores.urls import OpenCopyStore, OpenLeaseStore, open_copy_store, open_lease_store

__all__ = [
    "Decide",
    "Holder",
    "OpenCopyStore",
    "OpenLeaseStore",
    "Position",
    "Renewal",
    "RuledLeaseStore",
    "open_copy_store",
    "open_lease_store",
]
