"""The bindings, chosen by URL, and what it takes to write another."""

from tenure.lease.rules import Holder, Position
from tenure.lease.store import Renewal, RuledLeaseStore
from tenure.stores.urls import open_copy_store, open_lease_store

__all__ = [
    "Holder",
    "Position",
    "Renewal",
    "RuledLeaseStore",
    "open_copy_store",
    "open_lease_store",
]
