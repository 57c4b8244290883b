"""A store's database on a SQL server: its connections, its tables, reads and transactions."""

import select
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, NamedTuple, Protocol, TypeVar

from tenure.errors import StoreUnavailableError
from tenure.runtime import Runtime
from tenure.stores.concurrency import OffMainThread, Slots
from tenure.stores.hazards import Hazard
from tenure.stores.rows import check_format
from tenure.stores.servers.dialects import SqlDialect, StorePart
from tenure.stores.servers.url import MAX_TIMEOUT_S, SqlUrl
from tenure.waiting import with_cleanup

T = TypeVar("T")


class SqlResult(NamedTuple):
    """The rows that a statement returned, and how many rows it changed."""

    rows: Sequence[Sequence[Any]]
    changed: int


class SqlConnection(Protocol):
    """What the stores need of a driver: a connection in autocommit mode.

    Each call ends in bounded time, and fails with an error from `unavailable`, `denied` or
    `refused`. That error never chains the driver's own, which can hold the password (STORE-13).
    """

    def execute(self, sql: str, parameters: Sequence[object] = ()) -> SqlResult: ...

    def fileno(self) -> int: ...

    def close(self) -> None:
        """It is safe to repeat."""


class TriggerRefusedError(StoreUnavailableError):
    """The server answered, but a trigger stopped the statement."""


class DeniedError(StoreUnavailableError):
    """The server answered, but the user lacks a privilege."""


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
        # By slot: the idle connection, and the count of failures when it was given back.
        self._idle: dict[int, tuple[SqlConnection, int]] = {}
        self._failures = 0

    def run(self, work: Callable[[SqlConnection], T]) -> T:
        """Call `work` with a connection. After an exception it is closed, which rolls it back.

        This is no context manager, as an interrupt could skip its exit and leave rows locked.
        """

        def in_slot(slot: int) -> T:
            connection = self._reuse(slot) or self._connect()

            def use() -> T:
                result = work(connection)
                self._idle[slot] = connection, self._failures
                return result

            def close_if_failed() -> None:
                if slot not in self._idle:
                    self._failures += 1
                    connection.close()

            return with_cleanup(use, close_if_failed)

        return self._slots.run(in_slot)

    def _reuse(self, slot: int) -> SqlConnection | None:
        """Return the slot's idle connection, unless it may be dead."""
        if slot not in self._idle:
            return None
        connection, failures = self._idle.pop(slot)
        # After any failure, drop every connection that was idle then. A server that vanishes does
        # not close them, so each would cost a timeout to find dead.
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
    """A server sends something on an idle connection only when it is about to close it."""
    poll = select.poll()
    poll.register(connection, select.POLLIN)
    return bool(poll.poll(0))


_READ_META = "SELECT name, value FROM tenure_meta"
# This adds a first column that says whether the server is a standby. The outer join gives a row,
# and so that answer, even when the query finds nothing.
_WITH_ROLE = """SELECT {is_standby}, found.*
    FROM (SELECT 1) AS one LEFT JOIN ({query}) AS found ON true"""


@lru_cache(maxsize=16)
def _with_role(is_standby: str, query: str) -> str:
    """This is cached, as psycopg sets a cursor up anew unless it gets the very same string."""
    return _WITH_ROLE.format(is_standby=is_standby, query=query)


class Database:
    """The tables of one store, which is the `part` "leases" or "copies", and its pools.

    The constructor connects, and creates the tables if they are missing.
    """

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
        # As it connects, psycopg takes an interrupt for a host that cannot be reached.
        self._off_main_thread = OffMainThread()
        self._connect = partial(self._off_main_thread.run, connect)
        self._part = part
        self._runtime = runtime
        self._pools: list[ConnectionPool] = []
        with closing(self._connect(url)) as connection:
            identity = self._find(connection)
        self.identity = identity or self._create()

    def _find(self, connection: SqlConnection) -> str | None:
        """Return the store's id, or None unless all of this part's tables have been created."""
        if not self.read(connection, self.dialect.find_meta):
            return None
        meta: dict[str, str] = {row[0]: row[1] for row in self.read(connection, _READ_META)}
        if "format" in meta:
            check_format(meta["format"])
        return meta.get("id") if self._part in meta else None

    def _create(self) -> str:
        """Create the tables, unless another replica gets there first, and return the id."""

        def create(connection: SqlConnection) -> None:
            connection.execute(self.dialect.lock_schema)
            if not self._find(connection):
                for sql in self.dialect.schema[self._part]:
                    connection.execute(sql)

        with_long_timeout = replace(self._url, timeout_s=MAX_TIMEOUT_S)
        with closing(self._connect(with_long_timeout)) as connection:
            self._transact(connection, with_long_timeout, create)
            if identity := self._find(connection):
                return identity
        raise unavailable(self._url, "its tables were removed while they were being made")

    def pool(self, size: int) -> ConnectionPool:
        """Make a pool of connections, which is closed with the database."""
        self._pools.append(ConnectionPool(self._reconnect, size, self._url, self._runtime))
        return self._pools[-1]

    def _reconnect(self) -> SqlConnection:
        connection = self._connect(self._url)
        try:
            # Refuse a server that came back empty or with another store, as it would hand out
            # epochs that have been used already (STORE-9).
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
        """Return the rows of `query`, in any order, unless the server is a standby.

        The query's first column must never be NULL, as that is how an empty result is recognised.
        """
        rows = connection.execute(_with_role(self.dialect.is_standby, query), parameters).rows
        # Every read checks, as a primary can be demoted while the connection is open (STORE-10).
        if rows[0][0]:
            raise unavailable(
                self._url, "it is a read-only standby, whose reads are stale; use the primary"
            )
        return [row[1:] for row in rows if row[1] is not None]

    def waits_for_standby(self, connection: SqlConnection) -> bool:
        """Whether this connection's commits wait for a synchronous standby."""
        return bool(connection.execute(f"SELECT {self.dialect.has_standby}").rows[0][0])

    def transact(self, pool: ConnectionPool, work: Callable[[SqlConnection], T]) -> T:
        """Call `work` in one transaction."""
        return pool.run(lambda connection: self._transact(connection, self._url, work))

    def _transact(
        self, connection: SqlConnection, url: SqlUrl, work: Callable[[SqlConnection], T]
    ) -> T:
        """After an exception the caller must close the connection, which rolls it back."""
        connection.execute(self.dialect.begin.format(url=url))
        result = work(connection)
        for sql in self.dialect.commit:
            connection.execute(sql)
        return result

    def hazards(self, connection: SqlConnection) -> list[Hazard]:
        return [
            hazard
            for condition, hazard in self.dialect.hazards.items()
            if connection.execute(f"SELECT {condition}").rows[0][0]
        ]

    def close(self) -> None:
        for pool in self._pools:
            pool.close()
        self._off_main_thread.close()
