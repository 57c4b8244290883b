"""The lease store and the copy store on a SQL server. `dialects` has each server's own SQL.

A server can show a commit that its synchronous standby lacks, because the wait for the standby was
cancelled or the server restarted during it. A failover would undo that commit, so finding a row
does not prove that it is durable. But the standby receives commits in order: once it has
acknowledged a later one, it has all before it. Only a transaction that changes something waits for
the standby. So a write that would change nothing *touches* its table: it makes a change and undoes
it (STORE-20).
"""

from __future__ import annotations

import builtins
from collections.abc import Sequence
from functools import partial
from itertools import chain, islice
from typing import Any

from tenure.copies.store import MAX_OBJECT_BYTES, BatchCopyStore
from tenure.errors import LeaseHeldError, LimitError
from tenure.forking import ForkGuard
from tenure.ids import tenant_name
from tenure.lease import rules
from tenure.lease.rules import LeaseRecord
from tenure.lease.store import BatchLeaseStore, Decide, Renewal, RuledLeaseStore
from tenure.runtime import Runtime
from tenure.stores.concurrency import CallBatcher
from tenure.stores.hazards import Hazard
from tenure.stores.rows import COLUMNS, from_row, in_order, name_range, new_identity, to_row
from tenure.stores.servers.database import (
    ConnectionPool,
    Database,
    DeniedError,
    SqlConnection,
    TriggerRefusedError,
)

READ_CONNECTIONS = 3
WRITE_CONNECTIONS = 2
MAX_RENEWALS = 500

# A blank row, in epoch 0, was inserted only so that it could be locked. It counts as no row.
_READ = f"SELECT {COLUMNS} FROM tenure_lease WHERE name IN {{names}} AND epoch > 0"
_READ_WITH_CLOCK = f"SELECT {COLUMNS}, {{now_ms}} FROM tenure_lease WHERE name IN {{names}}"
_LIST_LEASES = f"""SELECT {COLUMNS} FROM tenure_lease
    WHERE name >= %s AND name < %s AND name > %s AND epoch > 0 ORDER BY name LIMIT %s"""
_INSERT_BLANK = "INSERT INTO tenure_lease (name) VALUES (%s)"
# This changes the expiry whatever its value is, and running it again restores the value.
_FLIP_EXPIRY = "UPDATE tenure_lease SET expires_ms = -1 - expires_ms WHERE name = %s"
_FORBIDDEN_CHANGES = {
    "start in any epoch": ["INSERT INTO tenure_lease (name, epoch) VALUES (%s, 2)"],
    "skip an epoch": [_INSERT_BLANK, "UPDATE tenure_lease SET epoch = 2 WHERE name = %s"],
    "be deleted": [_INSERT_BLANK, "DELETE FROM tenure_lease WHERE name = %s"],
}


class _LeaseWriter(RuledLeaseStore):
    """Applies the lease rules in transactions, on a pool of connections of its own."""

    def __init__(self, database: Database, connections: int) -> None:
        self._database = database
        self._writes = database.pool(connections)

    def transact(self, names: Sequence[str], decide: Decide) -> None:
        if not names:
            return

        def work(connection: SqlConnection) -> None:
            self._lock(connection, names)
            # Read the clock in a later statement than the one that waited for the locks, which
            # would give the time from before its wait (STORE-2).
            rows, now_ms = self._read_with_clock(connection, names)
            decided = decide(rows, now_ms).items()
            if changed := [to_row(name, row) for name, row in decided if row != rows.get(name)]:
                _insert(connection, self._database.dialect.write_leases, changed)
            else:
                self._touch(connection, names[0])

        self._database.transact(self._writes, work)

    def _touch(self, connection: SqlConnection, name: str) -> None:
        """Change the row and change it back, so that the commit waits for the standby."""
        for _ in range(2):
            connection.execute(_FLIP_EXPIRY, [name])

    def _lock(self, connection: SqlConnection, names: Sequence[str]) -> None:
        """Lock the rows in name order, so that two transactions never deadlock."""
        _insert(connection, self._database.dialect.lock_leases, [(n,) for n in sorted(names)])

    def _read_with_clock(
        self, connection: SqlConnection, names: Sequence[str]
    ) -> tuple[dict[str, LeaseRecord], int]:
        """Return the leases that exist, and the server's clock.

        The clock is a column of each row, so it reads 0 if there is no row, not even a blank one.
        """
        query = _READ_WITH_CLOCK.format(
            now_ms=self._database.dialect.now_ms, names=_placeholders(names)
        )
        found = self._database.read(connection, query, names)
        rows = (from_row(row[:-1]) for row in found)
        now_ms = max((row[-1] for row in found), default=0)
        return {name: row for name, row in rows if row.epoch}, now_ms


class ServerLeaseStore(_LeaseWriter, BatchLeaseStore):
    """Leases on a SQL server. Expiry is judged on the server's clock.

    Renewals, other writes and reads each have their own connections, so that none of them queues
    behind another kind (STORE-11).
    """

    def __init__(self, database: Database, runtime: Runtime) -> None:
        super().__init__(database, WRITE_CONNECTIONS)
        self._fork_guard = ForkGuard()
        self._reads = database.pool(READ_CONNECTIONS)
        self._renewer = _LeaseWriter(database, 1)
        self._renewals = CallBatcher(runtime, self._renew_all)

    def identity(self) -> str:
        return self._database.identity

    def now_ms(self) -> int:
        [(now_ms,)] = self._select(f"SELECT {self._database.dialect.now_ms}")
        return int(now_ms)

    def read(self, name: str) -> LeaseRecord:
        return self.read_all([name])[0]

    def read_all(self, names: Sequence[str]) -> Sequence[LeaseRecord]:
        return in_order(names, self._select(_READ.format(names=_placeholders(names)), *names))

    def list(self, prefix: str, after: str, limit: int) -> builtins.list[tuple[str, LeaseRecord]]:
        return sorted(map(from_row, self._select(_LIST_LEASES, *name_range(prefix), after, limit)))

    def _select(self, query: str, *parameters: object) -> Sequence[Sequence[Any]]:
        return self._reads.run(partial(self._database.read, query=query, parameters=parameters))

    def acquire(self, name: str, owner: str, address: str | None, ttl_ms: int) -> LeaseRecord:
        # Refuse a live lease without locking its row. A contender that froze while it held that
        # lock would hold up the owner's renewals (STORE-8).
        rows, now_ms = self._reads.run(partial(self._read_with_clock, names=[name]))
        if name in rows and not rules.has_expired(rows[name], now_ms):
            raise LeaseHeldError(rows[name])
        return super().acquire(name, owner, address, ttl_ms)

    def renew(self, renewals: Sequence[Renewal]) -> builtins.list[bool]:
        self._fork_guard.check()
        return self._renewals.call(renewals)

    def _renew_all(self, batches: Sequence[Sequence[Renewal]]) -> Sequence[builtins.list[bool]]:
        """Send several callers' renewals together, and split the answers among them again.

        Every open renews once. Sent one by one, a crowd of those would starve the periodic renewal.
        """
        renewals = [*chain.from_iterable(batches)]
        answers = chain.from_iterable(
            self._renewer.renew(renewals[start : start + MAX_RENEWALS])
            for start in range(0, len(renewals), MAX_RENEWALS)
        )
        return [[*islice(answers, len(batch))] for batch in batches]

    def hazards(self) -> builtins.list[Hazard]:
        # We try the triggers, since MySQL does not list them for a user who may not change them.
        tried = (
            self._probe_trigger(what, statements) for what, statements in _FORBIDDEN_CHANGES.items()
        )
        return [*self._reads.run(self._database.hazards), *filter(None, tried)]

    def _probe_trigger(self, what: str, statements: Sequence[str]) -> Hazard | None:
        """Try a forbidden change and roll it back. It is a hazard unless a trigger refuses it."""
        name = tenant_name("tenure-check", f"t-{new_identity()}")

        def attempt(connection: SqlConnection) -> None:
            for sql in statements:
                connection.execute(sql, [name])
            connection.execute("ROLLBACK")

        try:
            self._database.transact(self._writes, attempt)
        except TriggerRefusedError:
            return None
        except DeniedError:
            return Hazard(
                f"not checked whether a lease can {what}: this user may not try it; run"
                " `tenure check` as an administrator to test that trigger",
                voids=False,
            )
        return Hazard(f"a lease can {what}: a trigger is missing or off; see `tenure schema`")

    def close(self) -> None:
        self._database.close()


def _placeholders(values: Sequence[object]) -> str:
    return f"({', '.join(['%s'] * len(values))})"


def _insert(connection: SqlConnection, template: str, rows: Sequence[Sequence[object]]) -> None:
    sql = template.format(values=", ".join(map(_placeholders, rows)))
    connection.execute(sql, [*chain.from_iterable(rows)])


BULK_CONNECTIONS = 3
MAX_SMALL_BYTES = 256 << 10
DELETES_PER_TRANSACTION = 100
"""MySQL copies each deleted object to its binary log, and other commits wait while it does."""

_GET = "SELECT data FROM tenure_copy WHERE name = %s"
_LIST_COPIES = "SELECT name FROM tenure_copy WHERE name >= %s AND name < %s"
_DELETE = "DELETE FROM tenure_copy WHERE name IN {names}"

_Object = tuple[str, bytes]


class ServerCopyStore(BatchCopyStore):
    """Copies on a SQL server.

    Commits wait for small puts, so those have a connection of their own and never queue behind a
    snapshot. Concurrent small puts share a transaction.
    """

    def __init__(self, database: Database, runtime: Runtime) -> None:
        self._database = database
        self._fork_guard = ForkGuard()
        self._bulk_pool = database.pool(BULK_CONNECTIONS)
        self._small_pool = database.pool(1)
        self._small_puts = CallBatcher(runtime, self._put_batch)

    def put_if_absent(self, name: str, data: bytes) -> bool:
        self._fork_guard.check()
        if len(data) > MAX_OBJECT_BYTES:
            raise LimitError(f"a copy store takes objects of up to {MAX_OBJECT_BYTES} bytes")
        if len(data) > MAX_SMALL_BYTES:
            return self._put_alone(self._bulk_pool, (name, data))
        return self._small_puts.call((name, data))

    def put_all(self, objects: Sequence[_Object]) -> Sequence[bool]:
        return self._small_puts.call_all(objects)

    def _put_batch(self, objects: Sequence[_Object]) -> Sequence[bool]:
        if len(objects) == 1:
            return [self._put_alone(self._small_pool, objects[0])]
        return self._put_together(self._small_pool, objects)

    def _put_together(self, pool: ConnectionPool, objects: Sequence[_Object]) -> Sequence[bool]:
        # Insert in name order, so that two batches never deadlock.
        order = sorted(range(len(objects)), key=lambda index: objects[index][0])

        def put(connection: SqlConnection) -> Sequence[bool]:
            stored = {index: self._put(connection, objects[index]) for index in order}
            if not any(stored.values()) and self._database.waits_for_standby(connection):
                self._touch(connection)
            return [stored[index] for index in range(len(objects))]

        return self._database.transact(pool, put)

    def _put_alone(self, pool: ConnectionPool, copy: _Object) -> bool:
        """Put one object in a single round trip, if its name is free."""
        if pool.run(partial(self._put, copy=copy)):
            return True
        # The name is taken, but the standby may lack that row. Repeat the put in the transaction
        # that touches the table, as a failover could come between two separate ones.
        return self._put_together(pool, [copy])[0]

    def _put(self, connection: SqlConnection, copy: _Object) -> bool:
        return connection.execute(self._database.dialect.put_copy, copy).changed == 1

    def _touch(self, connection: SqlConnection) -> None:
        """Insert a row and delete it, so that the commit waits for the standby."""
        _delete(connection, [self._put_dummy(connection)])

    def _put_dummy(self, connection: SqlConnection) -> str:
        name = f"tenure-touch-{new_identity()}"
        self._put(connection, (name, b""))
        return name

    def get(self, name: str) -> bytes | None:
        for (data,) in self._select(_GET, name):
            return bytes(data)
        return None

    def list(self, prefix: str) -> builtins.list[str]:
        dummy = None

        def list_and_touch(connection: SqlConnection) -> builtins.list[str]:
            nonlocal dummy
            rows = self._database.read(connection, _LIST_COPIES, name_range(prefix))
            dummy = self._put_dummy(connection)
            _delete(connection, [dummy])
            return [name for (name,) in rows]

        # A new owner builds on what it lists, so a failover must undo none of it. Touch the table
        # in the listing's transaction, whose commit then waits for the standby (STORE-21).
        if self._bulk_pool.run(self._database.waits_for_standby):
            try:
                return self._database.transact(self._bulk_pool, list_and_touch)
            except DeniedError:
                # A user who may not put cannot build on the listing, and so need not wait. One who
                # may put but not delete could, and is refused.
                if dummy:
                    raise
        return [name for (name,) in self._select(_LIST_COPIES, *name_range(prefix))]

    def _select(self, query: str, *parameters: object) -> Sequence[Sequence[Any]]:
        return self._bulk_pool.run(partial(self._database.read, query=query, parameters=parameters))

    def delete(self, name: str) -> None:
        self.delete_many([name])

    def delete_many(self, names: Sequence[str]) -> None:
        def delete(some: Sequence[str], connection: SqlConnection) -> None:
            if not _delete(connection, some):
                self._touch(connection)

        for start in range(0, len(names), DELETES_PER_TRANSACTION):
            some = names[start : start + DELETES_PER_TRANSACTION]
            self._database.transact(self._bulk_pool, partial(delete, some))

    def hazards(self) -> builtins.list[Hazard]:
        return self._bulk_pool.run(self._database.hazards)

    def close(self) -> None:
        self._database.close()


def _delete(connection: SqlConnection, names: Sequence[str]) -> int:
    """Delete these copies, and return how many there were."""
    return connection.execute(_DELETE.format(names=_placeholders(names)), names).changed
