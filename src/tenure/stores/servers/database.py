"""One store's database on a SQL server: finding or making it, reading it, and transactions.

A server can show a commit that its synchronous standby lacks: the wait for the standby was
cancelled, or the server restarted during it. A failover then takes that commit back, so to find
a row proves nothing. The standby receives commits in order, though, and a later one that it has
acknowledged vouches for all before it. Only a transaction that changes something waits for the
standby. So one that would change nothing *touches* its table: it makes a change and undoes it.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import lru_cache
from typing import Any

from tenure.runtime import Runtime
from tenure.stores.hazards import Hazard
from tenure.stores.rows import check_format
from tenure.stores.servers.connection import Connection, ConnectionPool, unavailable
from tenure.stores.servers.dialect import Dialect, Part
from tenure.stores.servers.url import MAX_TIMEOUT_S, SqlUrl

_READ_META = "SELECT name, value FROM tenure_meta"
# The outer join gives a row, and so the server's role, even when the query finds nothing.
_WITH_ROLE = """SELECT {is_standby}, found.*
    FROM (SELECT 1) AS one LEFT JOIN ({query}) AS found ON true"""


@lru_cache(maxsize=16)
def _with_role(is_standby: str, query: str) -> str:
    """psycopg sets a cursor up anew unless it is given the very same string."""
    return _WITH_ROLE.format(is_standby=is_standby, query=query)


class Database:
    """Making one connects, and creates the part's tables if they are missing."""

    def __init__(
        self,
        url: SqlUrl,
        connect: Callable[[SqlUrl], Connection],
        dialect: Dialect,
        part: Part,
        runtime: Runtime,
    ) -> None:
        self.dialect = dialect
        self._url = url
        self._connect = connect
        self._part = part
        self._runtime = runtime
        self._pools: list[ConnectionPool] = []
        with closing(connect(url)) as connection:
            identity = self._find(connection)
        self.identity = identity or self._create()

    def _find(self, connection: Connection) -> str | None:
        """The store's id, if all of the part is there."""
        if not self.read(connection, self.dialect.find_meta):
            return None
        meta: dict[str, str] = {row[0]: row[1] for row in self.read(connection, _READ_META)}
        if "format" in meta:
            check_format(meta["format"])
        return meta.get("id") if self._part in meta else None

    def _create(self) -> str:
        patient = replace(self._url, timeout_s=MAX_TIMEOUT_S)
        with closing(self._connect(patient)) as connection:
            with self._transaction(connection, patient):
                connection.execute(self.dialect.lock_schema)
                if not self._find(connection):
                    for sql in self.dialect.schema[self._part]:
                        connection.execute(sql)
            if identity := self._find(connection):
                return identity
        raise unavailable(self._url, "its tables were removed while they were being made")

    def pool(self, size: int) -> ConnectionPool:
        self._pools.append(ConnectionPool(self._reconnect, size, self._url, self._runtime))
        return self._pools[-1]

    def _reconnect(self) -> Connection:
        connection = self._connect(self._url)
        try:
            # STORE-9: an empty store would hand out epoch 1 again.
            if self._find(connection) != self.identity:
                raise unavailable(
                    self._url, "it is no longer the store that was opened; bring that one back"
                )
        except BaseException:
            connection.close()
            raise
        return connection

    def read(
        self, connection: Connection, query: str, parameters: Sequence[object] = ()
    ) -> list[Sequence[Any]]:
        """The rows, in any order, of a query whose first column is never NULL."""
        rows = connection.execute(_with_role(self.dialect.is_standby, query), parameters).rows
        # STORE-10, on every read: a primary can be demoted under an open connection.
        if rows[0][0]:
            raise unavailable(
                self._url, "it is a read-only standby, whose reads are stale; use the primary"
            )
        return [row[1:] for row in rows if row[1] is not None]

    def has_standby(self, pool: ConnectionPool) -> bool:
        with pool.lend() as connection:
            return self.waits_for_standby(connection)

    def waits_for_standby(self, connection: Connection) -> bool:
        return bool(connection.execute(f"SELECT {self.dialect.has_standby}").rows[0][0])

    @contextmanager
    def transaction(self, pool: ConnectionPool) -> Iterator[Connection]:
        with pool.lend() as connection, self._transaction(connection, self._url):
            yield connection

    @contextmanager
    def _transaction(self, connection: Connection, url: SqlUrl) -> Iterator[None]:
        """After an exception, the caller drops the connection."""
        connection.execute(self.dialect.begin.format(url=url))
        yield
        for sql in self.dialect.commit:
            connection.execute(sql)

    def hazards(self, pool: ConnectionPool) -> list[Hazard]:
        with pool.lend() as connection:
            return [
                hazard
                for condition, hazard in self.dialect.hazards.items()
                if connection.execute(f"SELECT {condition}").rows[0][0]
            ]

    def close(self) -> None:
        for pool in self._pools:
            pool.close()
