"""One store's database on a SQL server: finding or making it, reading it, and transactions.

A server can show a commit that its synchronous standby lacks: the wait for the standby was
cancelled, or the server restarted during it. A failover then takes that commit back, so to find
a row proves nothing. The standby receives commits in order, though, and a later one that it has
acknowledged vouches for all before it. Only a transaction that changes something waits for the
standby. So one that would change nothing *touches* its table: it makes a change and undoes it.
"""

import select
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple, Protocol

from tenure.errors import StoreUnavailableError
from tenure.runtime import Runtime
from tenure.stores.concurrency import Slots
from tenure.stores.hazards import Hazard
from tenure.stores.rows import check_format
from tenure.stores.servers.dialects import SqlDialect, StorePart
from tenure.stores.servers.url import MAX_TIMEOUT_S, SqlUrl


class SqlResult(NamedTuple):
    rows: Sequence[Sequence[Any]]
    changed: int


class SqlConnection(Protocol):
    """In autocommit mode. Each call ends in bounded time, and fails with an error from here.

    Such an error never chains the driver's, which can hold the password (STORE-13).
    """

    def execute(self, sql: str, parameters: Sequence[object] = ()) -> SqlResult: ...

    def fileno(self) -> int: ...

    def close(self) -> None: ...


class TriggerRefusedError(StoreUnavailableError):
    """The server is there, but a trigger stopped the statement."""


class DeniedError(StoreUnavailableError):
    """The server is there, but the user lacks a privilege."""


def unavailable(url: SqlUrl, reason: str) -> StoreUnavailableError:
    return StoreUnavailableError(f"the store at {url} cannot be used: {' '.join(reason.split())}")


def denied(url: SqlUrl, reason: str) -> DeniedError:
    return DeniedError(
        f"a privilege is missing at {url}: {reason}; have an administrator run the SQL that"
        f" `tenure schema {url.scheme} --grant {url.user or 'USER'}` prints"
    )


def refused(url: SqlUrl, reason: str) -> TriggerRefusedError:
    return TriggerRefusedError(f"a trigger at {url} refused a change ({reason})")


class ConnectionPool:
    """At most `size` connections, opened on demand."""

    def __init__(
        self, connect: Callable[[], SqlConnection], size: int, url: SqlUrl, runtime: Runtime
    ) -> None:
        self._connect = connect
        self._slots = Slots(runtime, size, url.timeout_s, str(url))
        self._idle: dict[int, tuple[SqlConnection, int]] = {}
        self._failures = 0

    @contextmanager
    def borrow(self) -> Iterator[SqlConnection]:
        """A connection. After an exception it is dropped, which also rolls back."""
        with self._slots.take() as slot:
            connection = self._reuse(slot) or self._connect()
            try:
                yield connection
            except BaseException:
                self._failures += 1
                connection.close()
                raise
            self._idle[slot] = connection, self._failures

    def _reuse(self, slot: int) -> SqlConnection | None:
        if slot not in self._idle:
            return None
        connection, failures = self._idle.pop(slot)
        # A server that vanishes closes nothing, and each old connection would cost a timeout.
        if failures == self._failures and not _has_input(connection):
            return connection
        connection.close()
        return None

    def close(self) -> None:
        self._slots.close()
        while self._idle:
            _, (connection, _) = self._idle.popitem()
            connection.close()


def _has_input(connection: SqlConnection) -> bool:
    """A server speaks unasked only to say goodbye."""
    poll = select.poll()
    poll.register(connection, select.POLLIN)
    return bool(poll.poll(0))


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
        connect: Callable[[SqlUrl], SqlConnection],
        dialect: SqlDialect,
        part: StorePart,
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

    def _find(self, connection: SqlConnection) -> str | None:
        """The store's id, if all of the part is there."""
        if not self.read(connection, self.dialect.find_meta):
            return None
        meta: dict[str, str] = {row[0]: row[1] for row in self.read(connection, _READ_META)}
        if "format" in meta:
            check_format(meta["format"])
        return meta.get("id") if self._part in meta else None

    def _create(self) -> str:
        with_long_timeout = replace(self._url, timeout_s=MAX_TIMEOUT_S)
        with closing(self._connect(with_long_timeout)) as connection:
            with self._transaction(connection, with_long_timeout):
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

    def _reconnect(self) -> SqlConnection:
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
        self, connection: SqlConnection, query: str, parameters: Sequence[object] = ()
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
        with pool.borrow() as connection:
            return self.waits_for_standby(connection)

    def waits_for_standby(self, connection: SqlConnection) -> bool:
        return bool(connection.execute(f"SELECT {self.dialect.has_standby}").rows[0][0])

    @contextmanager
    def transaction(self, pool: ConnectionPool) -> Iterator[SqlConnection]:
        with pool.borrow() as connection, self._transaction(connection, self._url):
            yield connection

    @contextmanager
    def _transaction(self, connection: SqlConnection, url: SqlUrl) -> Iterator[None]:
        """After an exception, the caller drops the connection."""
        connection.execute(self.dialect.begin.format(url=url))
        yield
        for sql in self.dialect.commit:
            connection.execute(sql)

    def hazards(self, pool: ConnectionPool) -> list[Hazard]:
        with pool.borrow() as connection:
            return [
                hazard
                for condition, hazard in self.dialect.hazards.items()
                if connection.execute(f"SELECT {condition}").rows[0][0]
            ]

    def close(self) -> None:
        for pool in self._pools:
            pool.close()
