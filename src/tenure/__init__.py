"""One SQLite database per tenant, one writer at a time, no acknowledged write lost."""

from tenure import operations, stores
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
    UnknownTenantError,
    UsageError,
    WrongKeyError,
)
from tenure.events import Event
from tenure.ids import tenant_id
from tenure.lease.holder import TenantLease
from tenure.lease.rules import LeaseRecord
from tenure.lease.store import LeaseStore
from tenure.ledger.connection import Connection
from tenure.ledger.cursor import Cursor
from tenure.listing import TenantInfo
from tenure.router import Router
from tenure.runtime import Runtime
from tenure.tenant import Tenant

__all__ = [
    "BusyError",
    "Connection",
    "CopyDamagedError",
    "CopyStore",
    "Cursor",
    "Event",
    "FencedError",
    "InvalidIdError",
    "InvalidSourceError",
    "LeaseHeldError",
    "LeaseLostError",
    "LeaseRecord",
    "LeaseStore",
    "LimitError",
    "MigrationError",
    "OutcomeUnknownError",
    "Router",
    "Runtime",
    "StoreMismatchError",
    "StoreUnavailableError",
    "Tenant",
    "TenantClosedError",
    "TenantExistsError",
    "TenantInfo",
    "TenantLease",
    "TenureError",
    "UnknownTenantError",
    "UsageError",
    "WrongKeyError",
    "operations",
    "stores",
    "tenant_id",
]
