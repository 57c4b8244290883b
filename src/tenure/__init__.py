"""One SQLite database per tenant, one writer at a time, no acknowledged write lost.

To read the code, start with the open, the commit and the handoff: epoch.py, commit.py and handle.py
in replica/. A tag such as COPY-3 names a requirement in the project's spec/, whose README.md also
defines the words.
"""

from tenure import operations, stores
from tenure.copies.points import When
from tenure.copies.store import CopyStore
from tenure.errors import (
    BusyError,
    CopyDamagedError,
    FencedError,
    InvalidIdError,
    InvalidSourceError,
    LeaseHeldError,
    LeaseLostError,
    LimitError,
    MigrationError,
    OutcomeUnknownError,
    StoreMismatchError,
    StoreUnavailableError,
    TenantClosedError,
    TenantExistsError,
    TenureError,
    TimeLimitError,
    UnknownTenantError,
    UsageError,
    WrongKeyError,
)
from tenure.events import Event, EventKind
from tenure.ids import tenant_id
from tenure.lease.holder import TenantLease
from tenure.lease.rules import LeaseRecord
from tenure.lease.store import LeaseStore
from tenure.ledger.connection import Connection
from tenure.ledger.cursor import Cursor, RowFactory
from tenure.ledger.setup import Setup, SetupConnection
from tenure.listing import TenantInfo
from tenure.pages import Progress
from tenure.remote.ref import TenantRef
from tenure.replica.migrations import Migration
from tenure.router import Router
from tenure.runtime import Runtime, Signal
from tenure.stores.urls import Location
from tenure.tenant import Tenant

__all__ = [
    "BusyError",
    "Connection",
    "CopyDamagedError",
    "CopyStore",
    "Cursor",
    "Event",
    "EventKind",
    "FencedError",
    "InvalidIdError",
    "InvalidSourceError",
    "LeaseHeldError",
    "LeaseLostError",
    "LeaseRecord",
    "LeaseStore",
    "LimitError",
    "Location",
    "Migration",
    "MigrationError",
    "OutcomeUnknownError",
    "Progress",
    "Router",
    "RowFactory",
    "Runtime",
    "Setup",
    "SetupConnection",
    "Signal",
    "StoreMismatchError",
    "StoreUnavailableError",
    "Tenant",
    "TenantClosedError",
    "TenantExistsError",
    "TenantInfo",
    "TenantLease",
    "TenantRef",
    "TenureError",
    "TimeLimitError",
    "UnknownTenantError",
    "UsageError",
    "When",
    "WrongKeyError",
    "operations",
    "stores",
    "tenant_id",
]
