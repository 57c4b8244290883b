"""What a SQL driver gives the stores, and a pool of it."""

import select
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

from tenure.errors import StoreUnavailableError
from tenure.runtime import Runtime
from tenure.stores.servers.lanes import Lanes
from tenure.stores.servers.url import SqlUrl


class Reply(NamedTuple):
    rows: Sequence[Sequence[Any]]
    changed: int


class Connection(Protocol):
    """In autocommit mode. Each call ends in bounded time, and fails with an error from here.

    Such an error never chains the driver's, which can hold the password (STORE-13).
    """

    def execute(self, sql: str, parameters: Sequence[object] = ()) -> Reply: ...

    def fileno(self) -> int: ...

    def close(self) -> None: ...


class RefusedError(StoreUnavailableError):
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


def refused(url: SqlUrl, reason: str) -> RefusedError:
    return RefusedError(f"a trigger at {url} refused a change ({reason})")


class ConnectionPool:
    """At most `size` connections, opened on demand."""

    def __init__(
        self, connect: Callable[[], Connection], size: int, url: SqlUrl, runtime: Runtime
    ) -> None:
        self._connect = connect
        self._lanes = Lanes(runtime, size, url.timeout_s, str(url))
        self._idle: dict[int, tuple[Connection, int]] = {}
        self._failures = 0

    @contextmanager
    def lend(self) -> Iterator[Connection]:
        """A connection. After an exception it is dropped, which also rolls back."""
        with self._lanes.one() as lane:
            connection = self._reuse(lane) or self._connect()
            try:
                yield connection
            except BaseException:
                self._failures += 1
                connection.close()
                raise
            self._idle[lane] = connection, self._failures

    def _reuse(self, lane: int) -> Connection | None:
        if lane not in self._idle:
            return None
        connection, failures = self._idle.pop(lane)
        # A server that vanishes closes nothing, and each old connection would cost a timeout.
        if failures == self._failures and not _has_input(connection):
            return connection
        connection.close()
        return None

    def close(self) -> None:
        self._lanes.close()
        while self._idle:
            _, (connection, _) = self._idle.popitem()
            connection.close()


def _has_input(connection: Connection) -> bool:
    """A server speaks unasked only to say goodbye."""
    poll = select.poll()
    poll.register(connection, select.POLLIN)
    return bool(poll.poll(0))
