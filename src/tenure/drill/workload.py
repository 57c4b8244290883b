"""The drill's tenants, the SQL that it runs on them, and retries of the calls that can fail.

A ledger is a list of write numbers, so any lost write or forked history shows in it.
"""

from collections.abc import Callable
from typing import TypeVar

from tenure import (
    BusyError,
    Connection,
    FencedError,
    LeaseHeldError,
    OutcomeUnknownError,
    Runtime,
    StoreUnavailableError,
)
from tenure.drill.history import LedgerRows, LedgerTail

T = TypeVar("T")

TENANTS = range(1, 5)
STORE_OUTAGE_S = 60.0
"""How long a store may be unavailable, as during a restart, before the drill gives up."""

REFUSALS = FencedError, LeaseHeldError, StoreUnavailableError, BusyError
"""The errors that a fault explains, and that promise that nothing was applied."""

RETRYABLE = *REFUSALS, OutcomeUnknownError

_PAUSE_S = 0.1


def id_of(tenant: int) -> str:
    return f"t-{tenant:032d}"


def tenant_of(lease_name: str) -> int:
    """Return the number of the tenant whose lease has this name."""
    return int(lease_name.rpartition("-")[2])


def create(db: Connection) -> None:
    db.execute("CREATE TABLE entry (position INTEGER PRIMARY KEY, number INTEGER NOT NULL)")
    db.execute("CREATE TABLE twin (number INTEGER PRIMARY KEY, filling BLOB NOT NULL)")


def write(db: Connection, number: int) -> LedgerTail:
    """Insert into two tables. They lie on different pages, so a torn commit would show."""
    db.execute("INSERT INTO entry (number) VALUES (?)", (number,))
    db.execute("INSERT INTO twin VALUES (?, randomblob(100))", (number,))
    return read(db)


def read(db: Connection) -> LedgerTail:
    last = db.execute("SELECT position, number FROM entry ORDER BY position DESC LIMIT 1")
    return LedgerTail(*(last.fetchone() or ()))


def read_all(db: Connection) -> LedgerRows:
    entries = tuple(n for (n,) in db.execute("SELECT number FROM entry ORDER BY position"))
    return LedgerRows(entries, frozenset(n for (n,) in db.execute("SELECT number FROM twin")))


def passes_integrity_check(db: Connection) -> bool:
    return db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


def retry_store_errors(runtime: Runtime, limit_s: float, attempt: Callable[[], T]) -> T:
    """Retry for up to `limit_s` while a store is unavailable or a lease has yet to expire."""
    deadline = runtime.monotonic() + limit_s
    while True:
        try:
            return attempt()
        except RETRYABLE:
            if runtime.monotonic() >= deadline:
                raise
        runtime.sleep(_PAUSE_S)
