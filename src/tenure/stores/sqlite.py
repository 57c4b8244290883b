"""The embedded stores: leases and copies in SQLite files."""

from __future__ import annotations

import builtins
import sqlite3
from collections.abc import Sequence
from pathlib import Path

from tenure.copies.store import BatchCopyStore
from tenure.errors import LeaseHeldError
from tenure.lease.rules import LeaseRecord, has_expired
from tenure.lease.store import BatchLeaseStore, Decide, RuledLeaseStore
from tenure.runtime import Runtime
from tenure.stores.concurrency import CallBatcher
from tenure.stores.rows import COLUMNS, from_row, in_order, name_range, to_row
from tenure.stores.sqlite_file import open_file

# The triggers refuse any change that the lease rules never make, whoever makes it (LEASE-8).
LEASE_SCHEMA = (
    """CREATE TABLE tenure_lease (
        name TEXT PRIMARY KEY,
        epoch INTEGER NOT NULL,
        owner TEXT,
        address TEXT,
        expires_ms INTEGER NOT NULL,
        floor INTEGER NOT NULL,
        watermark_epoch INTEGER NOT NULL,
        watermark_sequence INTEGER NOT NULL
    ) WITHOUT ROWID""",
    # REPLACE deletes a row without firing the delete trigger, so inserts are guarded too.
    """CREATE TRIGGER tenure_lease_insert BEFORE INSERT ON tenure_lease BEGIN
        SELECT RAISE(ABORT, 'tenure: a lease starts at epoch 1') WHERE NEW.epoch IS NOT 1;
        SELECT RAISE(ABORT, 'tenure: a lease is never replaced')
            WHERE EXISTS (SELECT 1 FROM tenure_lease WHERE name = NEW.name);
    END""",
    """CREATE TRIGGER tenure_lease_update BEFORE UPDATE ON tenure_lease BEGIN
        SELECT RAISE(ABORT, 'tenure: a lease is never renamed') WHERE NEW.name IS NOT OLD.name;
        SELECT RAISE(ABORT, 'tenure: an epoch never goes back or skips')
            WHERE NEW.epoch NOT IN (OLD.epoch, OLD.epoch + 1);
        SELECT RAISE(ABORT, 'tenure: an epoch has one owner')
            WHERE NEW.epoch = OLD.epoch AND NEW.owner NOT NULL AND NEW.owner IS NOT OLD.owner;
        SELECT RAISE(ABORT, 'tenure: the floor never falls') WHERE NEW.floor < OLD.floor;
        SELECT RAISE(ABORT, 'tenure: the watermark never falls')
            WHERE (NEW.watermark_epoch, NEW.watermark_sequence)
                < (OLD.watermark_epoch, OLD.watermark_sequence);
    END""",
    """CREATE TRIGGER tenure_lease_delete BEFORE DELETE ON tenure_lease BEGIN
        SELECT RAISE(ABORT, 'tenure: a lease is never deleted');
    END""",
)
COPY_SCHEMA = ("CREATE TABLE tenure_copy (name TEXT PRIMARY KEY, data BLOB NOT NULL)",)

_LEASES = "tenure_lease"
_READ_LEASE = f"SELECT {COLUMNS} FROM tenure_lease WHERE name = ?"
_READ_LEASES = f"SELECT {COLUMNS} FROM tenure_lease WHERE name IN ({{slots}})"
_LIST_LEASES = f"""SELECT {COLUMNS} FROM tenure_lease
    WHERE name >= max(?1, ?3) AND name < ?2 AND name != ?3 ORDER BY name LIMIT ?4"""
_INSERT_LEASE = f"INSERT INTO tenure_lease ({COLUMNS}) VALUES (?, ?, ?, ?, ?, ?, ?, ?)"
_UPDATE_LEASE = """UPDATE tenure_lease SET epoch = ?2, owner = ?3, address = ?4, expires_ms = ?5,
    floor = ?6, watermark_epoch = ?7, watermark_sequence = ?8 WHERE name = ?1"""

_COPIES = "tenure_copy"
_PUT = "INSERT INTO tenure_copy VALUES (?, ?) ON CONFLICT DO NOTHING"
_GET = "SELECT data FROM tenure_copy WHERE name = ?"
_LIST = "SELECT name FROM tenure_copy WHERE name >= ? AND name < ?"
_DELETE = "DELETE FROM tenure_copy WHERE name = ?"


class SqliteLeaseStore(RuledLeaseStore, BatchLeaseStore):
    """Leases for the processes of one machine. Expiry is judged on that machine's clock."""

    def __init__(self, path: Path, runtime: Runtime) -> None:
        self._runtime = runtime
        self._file = open_file(path, _LEASES, LEASE_SCHEMA, runtime)

    def identity(self) -> str:
        return self._file.identity

    def now_ms(self) -> int:
        return self._runtime.wall_ms()

    def read(self, name: str) -> LeaseRecord:
        for _, record in map(from_row, self._file.read(_READ_LEASE, (name,))):
            return record
        return LeaseRecord()

    def read_all(self, names: Sequence[str]) -> Sequence[LeaseRecord]:
        query = _READ_LEASES.format(slots=",".join("?" * len(names)))
        return in_order(names, self._file.read(query, names))

    def list(self, prefix: str, after: str, limit: int) -> builtins.list[tuple[str, LeaseRecord]]:
        rows = self._file.read(_LIST_LEASES, (*name_range(prefix), after, limit))
        return [from_row(row) for row in rows]

    def acquire(self, name: str, owner: str, address: str | None, ttl_ms: int) -> LeaseRecord:
        # Refuse a live lease after a plain read. Replicas that poll for it would otherwise keep
        # taking the write lock, which its owner needs to renew.
        record = self.read(name)
        if not has_expired(record, self.now_ms()):
            raise LeaseHeldError(record)
        return super().acquire(name, owner, address, ttl_ms)

    def transact(self, names: Sequence[str], decide: Decide) -> None:
        def work(db: sqlite3.Connection) -> None:
            rows = dict(from_row(row) for name in names for row in db.execute(_READ_LEASE, (name,)))
            for name, record in decide(rows, self.now_ms()).items():
                db.execute(_UPDATE_LEASE if name in rows else _INSERT_LEASE, to_row(name, record))

        self._file.write(work)

    def close(self) -> None:
        self._file.close()


class SqliteCopyStore(BatchCopyStore):
    """Copies in one file. Concurrent puts share a transaction, and so its fsync."""

    def __init__(self, path: Path, runtime: Runtime) -> None:
        self._file = open_file(path, _COPIES, COPY_SCHEMA, runtime)
        self._puts = CallBatcher(runtime, self._put_batch)

    def put_if_absent(self, name: str, data: bytes) -> bool:
        return self._puts.call((name, data))

    def put_all(self, objects: Sequence[tuple[str, bytes]]) -> Sequence[bool]:
        return self._puts.call_all(objects)

    def _put_batch(self, objects: Sequence[tuple[str, bytes]]) -> Sequence[bool]:
        return self._file.write(lambda db: [db.execute(_PUT, o).rowcount == 1 for o in objects])

    def get(self, name: str) -> bytes | None:
        for (data,) in self._file.read(_GET, (name,)):
            return bytes(data)
        return None

    def list(self, prefix: str) -> builtins.list[str]:
        return [name for (name,) in self._file.read(_LIST, name_range(prefix))]

    def delete(self, name: str) -> None:
        self._file.write(lambda db: db.execute(_DELETE, (name,)))

    def close(self) -> None:
        self._file.close()
