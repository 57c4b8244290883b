"""A connection to PostgreSQL, through psycopg."""

import select
from collections.abc import Callable, Generator, Sequence
from contextlib import suppress
from typing import Any, TypeVar

import psycopg
from psycopg import errors, pq
from psycopg.waiting import Wait

from tenure.calls import raise_if_interrupt
from tenure.errors import StoreUnavailableError
from tenure.stores.servers.database import SqlResult, denied, refused, unavailable
from tenure.stores.servers.url import SqlUrl, check_options

T = TypeVar("T")

# We set these options of libpq's, so a URL may not.
_FIXED = "client_encoding", "connect_timeout", "dbname"
# This gives a row only on a direct connection, as a pooler reports a made-up process id. Behind a
# pooler the session must not be changed, because it may pass to another client.
_LIMIT_IF_DIRECT = "SELECT set_config('lock_timeout', %s, false) WHERE pg_backend_pid() = %s"
# The server's function that warns of a cancelled wait. Unlike the text, it is never translated.
_STANDBY_WAIT = "SyncRepWaitForLSN"
_CANCEL_S = 1
_RUNS_BEFORE_PREPARING = 5
_MAX_PREPARED = 16
_POLL = {Wait.R: select.POLLIN, Wait.W: select.POLLOUT, Wait.RW: select.POLLIN | select.POLLOUT}
_OPTIONS = {option.keyword.decode() for option in pq.Conninfo.get_defaults()} - {*_FIXED}


class _TimeoutConnection(psycopg.Connection[Any]):
    """A psycopg connection that gives up on a server that is silent for `timeout_s`.

    No setting of libpq's does that for a frozen server, whose kernel still answers TCP.
    """

    timeout_s: float

    def wait(self, gen: Generator[Any, Any, T], *_: Any, **__: Any) -> T:
        """Run one exchange with the server. `gen` yields the socket events that it waits for."""
        socket, poll = self.fileno(), select.poll()
        try:
            poll.register(socket, _POLL[wanted := next(gen)])
            while poll.poll(self.timeout_s * 1000):
                # We report all wanted events as ready. That is harmless: the socket never blocks.
                poll.modify(socket, _POLL[wanted := gen.send(wanted)])
        except StopIteration as end:
            result: T = end.value
            return result
        raise psycopg.OperationalError(f"timed out after {self.timeout_s:g} s")


class PostgresqlConnection:
    """A `SqlConnection` to PostgreSQL.

    Dropping it without `close`, as a forked child does, sends nothing to the server.
    """

    def __init__(self, url: SqlUrl) -> None:
        check_options(url.options, _OPTIONS)
        self._url = url
        given = {"host": url.host, "port": url.port, "user": url.user, "password": url.password}
        # What is left out comes from libpq's usual places, such as PGPASSWORD.
        arguments: dict[str, Any] = {name: value for name, value in given.items() if value}
        self._driver = self._translating_errors(
            lambda: _TimeoutConnection.connect(
                dbname=url.database,
                client_encoding="utf8",
                connect_timeout=url.timeout_s,
                autocommit=True,
                prepare_threshold=None,
                **{"fallback_application_name": "tenure", **arguments, **url.options},
            )
        )
        self._driver.timeout_s = url.timeout_s
        self._cursor = self._driver.cursor()
        # The handler must not refer to `self`, or the cycle would keep the socket from being freed.
        sources = self._notice_sources = set[str | None]()
        self._driver.add_notice_handler(lambda notice: sources.add(notice.source_function))
        try:
            self._keep_state_if_direct()
        except BaseException:
            self.close()
            raise

    def _keep_state_if_direct(self) -> None:
        """Limit lock waits and prepare statements, unless a pooler is in between (STORE-18).

        The server enforces the limit, so it holds even if this client dies while waiting
        (STORE-22).
        """
        limit = f"{self._url.timeout_s}s"
        if self.execute(_LIMIT_IF_DIRECT, [limit, self._driver.info.backend_pid]).rows:
            self._driver.prepare_threshold = _RUNS_BEFORE_PREPARING
            self._driver.prepared_max = _MAX_PREPARED

    def execute(self, sql: str, parameters: Sequence[object] = ()) -> SqlResult:
        def run() -> SqlResult:
            # Binary results halve the size of a copy, but allow only one statement.
            cursor = self._cursor.execute(sql, parameters or None, binary=bool(parameters))
            return SqlResult(() if cursor.rownumber is None else cursor.fetchall(), cursor.rowcount)

        reply = self._translating_errors(run)
        # If a commit's wait for the standby is cancelled, the server reports success and only
        # warns. We must report a failure (STORE-19).
        if _STANDBY_WAIT in self._notice_sources:
            raise unavailable(
                self._url,
                "a commit's wait for the synchronous standby was cancelled, so a failover could"
                " undo it; check the standby",
            )
        return reply

    def fileno(self) -> int:
        return self._driver.fileno()

    def close(self) -> None:
        try:
            self._cancel()
        finally:
            self._driver.close()

    def _cancel(self) -> None:
        """Cancel a statement that is still running (STORE-22).

        A backend that waits for a lock or a standby does not notice that its client has left.
        """
        is_running = self._driver.pgconn.transaction_status == pq.TransactionStatus.ACTIVE
        # Before libpq 17, a cancel would wait for a frozen server without limit.
        if is_running and psycopg.capabilities.has_cancel_safe():
            with suppress(psycopg.Error):
                self._driver.cancel_safe(timeout=_CANCEL_S)

    def _translating_errors(self, call: Callable[[], T]) -> T:
        try:
            return call()
        except psycopg.Error as error:
            raise_if_interrupt(error)
            failure = self._to_store_error(error)
        raise failure  # outside `except`, so that the driver's error is not chained to it

    def _to_store_error(self, error: psycopg.Error) -> StoreUnavailableError:
        reason = error.diag.message_primary or str(error)
        if isinstance(error, errors.InsufficientPrivilege):
            return denied(self._url, reason)
        by_trigger = isinstance(error, errors.RaiseException)
        return (refused if by_trigger else unavailable)(self._url, reason)
