"""Copies on a SQL server."""

from __future__ import annotations

import builtins
from collections.abc import Sequence
from typing import Any

from tenure.copies.store import MAX_OBJECT_BYTES, BatchCopyStore
from tenure.errors import LimitError
from tenure.forking import Origin
from tenure.runtime import Runtime
from tenure.stores.combining import Combiner
from tenure.stores.hazards import Hazard
from tenure.stores.rows import name_range
from tenure.stores.servers.connection import Connection, ConnectionPool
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
        self._origin = Origin()
        self._bulk = database.pool(BULK_CONNECTIONS)
        self._express = database.pool(1)
        self._small_puts = Combiner(runtime, self._put_batch)

    def put_if_absent(self, name: str, data: bytes) -> bool:
        self._origin.check()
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
        # One order for everybody, so that two batches never deadlock.
        order = sorted(range(len(objects)), key=lambda index: objects[index][0])
        with self._database.transaction(self._express) as connection:
            stored = {index: self._put(connection, objects[index]) for index in order}
        return [stored[index] for index in range(len(objects))]

    def _put_alone(self, pool: ConnectionPool, copy: _Object) -> bool:
        with pool.lend() as connection:
            return self._put(connection, copy)

    def _put(self, connection: Connection, copy: _Object) -> bool:
        return connection.execute(self._database.dialect.put_copy, copy).changed == 1

    def get(self, name: str) -> bytes | None:
        for (data,) in self._select(_GET, name):
            return bytes(data)
        return None

    def list(self, prefix: str) -> builtins.list[str]:
        return [name for (name,) in self._select(_LIST, *name_range(prefix))]

    def _select(self, query: str, *parameters: object) -> Sequence[Sequence[Any]]:
        with self._bulk.lend() as connection:
            return self._database.read(connection, query, parameters)

    def delete(self, name: str) -> None:
        with self._database.transaction(self._bulk) as connection:
            connection.execute(_DELETE, (name,))

    def hazards(self) -> builtins.list[Hazard]:
        return self._database.hazards(self._bulk)

    def close(self) -> None:
        self._database.close()
