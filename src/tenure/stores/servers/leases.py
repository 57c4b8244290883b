"""Leases on a SQL server, judged on its clock."""

from __future__ import annotations

import builtins
from collections.abc import Sequence
from itertools import chain, islice

from tenure.errors import LeaseHeldError
from tenure.forking import ForkGuard
from tenure.ids import tenant_name
from tenure.lease import rules
from tenure.lease.rules import LeaseRecord
from tenure.lease.store import BatchLeaseStore, Decide, Renewal, RuledLeaseStore
from tenure.runtime import Runtime
from tenure.stores.combining import Combiner
from tenure.stores.hazards import Hazard
from tenure.stores.rows import COLUMNS, from_row, in_order, name_range, new_identity, to_row
from tenure.stores.servers.connection import Connection, DeniedError, RefusedError
from tenure.stores.servers.database import Database

TIMEOUT_S = 4
READ_CONNECTIONS = 3
WRITE_CONNECTIONS = 2
MAX_RENEWALS = 500

# A row in epoch 0 was inserted only to be locked.
_READ = f"SELECT {COLUMNS} FROM tenure_lease WHERE name IN {{names}} AND epoch > 0"
_READ_WITH_CLOCK = f"SELECT {COLUMNS}, {{now_ms}} FROM tenure_lease WHERE name IN {{names}}"
_LIST = f"""SELECT {COLUMNS} FROM tenure_lease
    WHERE name >= %s AND name < %s AND name > %s AND epoch > 0 ORDER BY name LIMIT %s"""
_INSERT_BLANK = "INSERT INTO tenure_lease (name) VALUES (%s)"
# It changes any value, and the second time changes it back.
_FLIP = "UPDATE tenure_lease SET expires_ms = -1 - expires_ms WHERE name = %s"
_FORBIDDEN = {
    "start in any epoch": ["INSERT INTO tenure_lease (name, epoch) VALUES (%s, 2)"],
    "skip an epoch": [_INSERT_BLANK, "UPDATE tenure_lease SET epoch = 2 WHERE name = %s"],
    "be deleted": [_INSERT_BLANK, "DELETE FROM tenure_lease WHERE name = %s"],
}


class _Writer(RuledLeaseStore):
    """The four writes, over one pool of connections."""

    def __init__(self, database: Database, connections: int) -> None:
        self._database = database
        self._writes = database.pool(connections)

    def transact(self, names: Sequence[str], decide: Decide) -> None:
        if not names:
            return
        with self._database.transaction(self._writes) as connection:
            self._lock(connection, names)
            # STORE-2: the statement that waited for the locks would give a stale clock.
            rows, now_ms = self._read_with_clock(connection, names)
            decided = decide(rows, now_ms).items()
            if changed := [to_row(name, row) for name, row in decided if row != rows.get(name)]:
                _insert(connection, self._database.dialect.write_leases, changed)
            else:
                self._touch(connection, names[0])

    def _touch(self, connection: Connection, name: str) -> None:
        """STORE-20: make the commit wait for the standby."""
        for _ in range(2):
            connection.execute(_FLIP, [name])

    def _lock(self, connection: Connection, names: Sequence[str]) -> None:
        _insert(connection, self._database.dialect.lock_leases, [(n,) for n in sorted(names)])

    def _read_with_clock(
        self, connection: Connection, names: Sequence[str]
    ) -> tuple[dict[str, LeaseRecord], int]:
        """The clock comes with the rows, so it reads 0 if there is none, not even a blank one."""
        query = _READ_WITH_CLOCK.format(now_ms=self._database.dialect.now_ms, names=_slots(names))
        found = self._database.read(connection, query, names)
        rows = (from_row(row[:-1]) for row in found)
        now_ms = max((row[-1] for row in found), default=0)
        return {name: row for name, row in rows if row.epoch}, now_ms


class ServerLeaseStore(_Writer, BatchLeaseStore):
    """Renewals, other writes and reads each have their own connections (STORE-11)."""

    def __init__(self, database: Database, runtime: Runtime) -> None:
        super().__init__(database, WRITE_CONNECTIONS)
        self._fork_guard = ForkGuard()
        self._reads = database.pool(READ_CONNECTIONS)
        self._renewer = _Writer(database, 1)
        self._renewals = Combiner(runtime, self._renew_all)

    def identity(self) -> str:
        return self._database.identity

    def now_ms(self) -> int:
        with self._reads.lend() as connection:
            [(now_ms,)] = self._database.read(connection, f"SELECT {self._database.dialect.now_ms}")
        return int(now_ms)

    def read(self, name: str) -> LeaseRecord:
        return self.read_all([name])[0]

    def read_all(self, names: Sequence[str]) -> Sequence[LeaseRecord]:
        return in_order(names, self._select(_READ.format(names=_slots(names)), *names))

    def list(self, prefix: str, after: str, limit: int) -> builtins.list[tuple[str, LeaseRecord]]:
        return sorted(map(from_row, self._select(_LIST, *name_range(prefix), after, limit)))

    def _select(self, query: str, *parameters: object) -> Sequence[Sequence[object]]:
        with self._reads.lend() as connection:
            return self._database.read(connection, query, parameters)

    def acquire(self, name: str, owner: str, address: str | None, ttl_ms: int) -> LeaseRecord:
        # STORE-8: a contender that froze with the row locked would hold up the owner's renewals.
        with self._reads.lend() as connection:
            rows, now_ms = self._read_with_clock(connection, [name])
        if name in rows and not rules.has_expired(rows[name], now_ms):
            raise LeaseHeldError(rows[name])
        return super().acquire(name, owner, address, ttl_ms)

    def renew(self, renewals: Sequence[Renewal]) -> builtins.list[bool]:
        self._fork_guard.check()
        return self._renewals.call(renewals)

    def _renew_all(self, batches: Sequence[Sequence[Renewal]]) -> Sequence[builtins.list[bool]]:
        """Every open renews once, and a crowd of them must not starve the renewal task."""
        renewals = [*chain.from_iterable(batches)]
        answers = chain.from_iterable(
            self._renewer.renew(renewals[start : start + MAX_RENEWALS])
            for start in range(0, len(renewals), MAX_RENEWALS)
        )
        return [[*islice(answers, len(batch))] for batch in batches]

    def hazards(self) -> builtins.list[Hazard]:
        # Tried rather than looked up: MySQL hides triggers from users who may not change them.
        tried = (self._try(what, statements) for what, statements in _FORBIDDEN.items())
        return [*self._database.hazards(self._reads), *filter(None, tried)]

    def _try(self, what: str, statements: Sequence[str]) -> Hazard | None:
        name = tenant_name("tenure-check", f"t-{new_identity()}")
        try:
            with self._database.transaction(self._writes) as connection:
                for sql in statements:
                    connection.execute(sql, [name])
                connection.execute("ROLLBACK")
        except RefusedError:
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


def _slots(values: Sequence[object]) -> str:
    return f"({', '.join(['%s'] * len(values))})"


def _insert(connection: Connection, template: str, rows: Sequence[Sequence[object]]) -> None:
    sql = template.format(values=", ".join(map(_slots, rows)))
    connection.execute(sql, [*chain.from_iterable(rows)])
