"""Copies on a SQL server."""

from __future__ import annotations

import builtins
from collections.abc import Sequence
from typing import Any

from tenure.copies.store import MAX_OBJECT_BYTES, BatchCopyStore
from tenure.errors import LimitError
from tenure.forking import ForkGuard
from tenure.runtime import Runtime
from tenure.stores.combining import Combiner
from tenure.stores.hazards import Hazard
from tenure.stores.rows import name_range, new_identity
from tenure.stores.servers.connection import Connection, ConnectionPool, DeniedError
from tenure.stores.servers.database import Database

TIMEOUT_S = 15
BULK_CONNECTIONS = 3
MAX_SMALL_BYTES = 256 << 10

_GET = "SELECT data FROM tenure_copy WHERE name = %s"
_LIST = "SELECT name FROM tenure_copy WHERE name >= %s AND name < %s"
_DELETE = "DELETE FROM tenure_copy WHERE name = %s"

_Object = tuple[str, bytes]


class ServerCopyStore(BatchCopyStore):
    """Small puts, which commits wait for, share a transaction and never queue behind a snapshot."""

    def __init__(self, database: Database, runtime: Runtime) -> None:
        self._database = database
        self._fork_guard = ForkGuard()
        self._bulk = database.pool(BULK_CONNECTIONS)
        self._express = database.pool(1)
        self._small_puts = Combiner(runtime, self._put_batch)

    def put_if_absent(self, name: str, data: bytes) -> bool:
        self._fork_guard.check()
        if len(data) > MAX_OBJECT_BYTES:
            raise LimitError(f"a copy store takes objects of up to {MAX_OBJECT_BYTES} bytes")
        if len(data) > MAX_SMALL_BYTES:
            return self._put_alone(self._bulk, (name, data))
        return self._small_puts.call((name, data))

    def put_all(self, objects: Sequence[_Object]) -> Sequence[bool]:
        return self._small_puts.call_all(objects)

    def _put_batch(self, objects: Sequence[_Object]) -> Sequence[bool]:
        if len(objects) == 1:
            return [self._put_alone(self._express, objects[0])]
        return self._put_together(self._express, objects)

    def _put_together(self, pool: ConnectionPool, objects: Sequence[_Object]) -> Sequence[bool]:
        # One order for everybody, so that two batches never deadlock.
        order = sorted(range(len(objects)), key=lambda index: objects[index][0])
        with self._database.transaction(pool) as connection:
            stored = {index: self._put(connection, objects[index]) for index in order}
            if not any(stored.values()) and self._database.waits_for_standby(connection):
                self._touch(connection)
        return [stored[index] for index in range(len(objects))]

    def _put_alone(self, pool: ConnectionPool, copy: _Object) -> bool:
        with pool.lend() as connection:
            if self._put(connection, copy):
                return True
        # The name is taken. Look again beside the touch, as a failover could come between the two.
        return self._put_together(pool, [copy])[0]

    def _put(self, connection: Connection, copy: _Object) -> bool:
        return connection.execute(self._database.dialect.put_copy, copy).changed == 1

    def _touch(self, connection: Connection) -> None:
        """STORE-20: make the commit wait for the standby. Nobody else ever sees this row."""
        connection.execute(_DELETE, (self._put_scrap(connection),))

    def _put_scrap(self, connection: Connection) -> str:
        name = f"tenure-touch-{new_identity()}"
        self._put(connection, (name, b""))
        return name

    def get(self, name: str) -> bytes | None:
        for (data,) in self._select(_GET, name):
            return bytes(data)
        return None

    def list(self, prefix: str) -> builtins.list[str]:
        # STORE-21: a new owner builds on what it lists, so a failover must take none of it back.
        if self._database.has_standby(self._bulk):
            scrap = None
            try:
                with self._database.transaction(self._bulk) as connection:
                    rows = self._database.read(connection, _LIST, name_range(prefix))
                    scrap = self._put_scrap(connection)
                    connection.execute(_DELETE, (scrap,))
                    return [name for (name,) in rows]
            except DeniedError:
                if scrap:  # only a user who may not put builds nothing
                    raise
        return [name for (name,) in self._select(_LIST, *name_range(prefix))]

    def _select(self, query: str, *parameters: object) -> Sequence[Sequence[Any]]:
        with self._bulk.lend() as connection:
            return self._database.read(connection, query, parameters)

    def delete(self, name: str) -> None:
        with self._database.transaction(self._bulk) as connection:
            if not connection.execute(_DELETE, (name,)).changed:
                self._touch(connection)

    def hazards(self) -> builtins.list[Hazard]:
        return self._database.hazards(self._bulk)

    def close(self) -> None:
        self._database.close()
