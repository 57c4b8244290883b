"""A connection to MySQL, through PyMySQL."""

import os
import ssl
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeVar

import pymysql
from pymysql.constants import SERVER_STATUS

from tenure.calls import raise_if_interrupt
from tenure.errors import StoreUnavailableError, UsageError
from tenure.stores.servers.database import SqlResult, denied, refused, unavailable
from tenure.stores.servers.dialects import ALWAYS_WAITS, STILL_WAITS
from tenure.stores.servers.url import SqlUrl, check_options

T = TypeVar("T")

_TLS_FILES = "ssl-ca", "ssl-cert", "ssl-key"
_OPTIONS = "socket", "ssl-mode", *_TLS_FILES
_TLS_MODES = "disabled", "preferred", "required", "verify_ca", "verify_identity"
_FIRST_TO_REQUIRE_TLS = 1, 2

# The error codes for a missing privilege: on the database, a table, a column or an operation, or
# to create a trigger while the binary log is on.
_DENIED = 1044, 1142, 1143, 1227, 1419
_SIGNALLED = 1644  # a trigger ran SIGNAL
_NO_DEFINER, _TABLE_DENIED, _COLUMN_DENIED = 1449, 1142, 1143

MAX_STUCK_COMMITS = 10
# The states of a stuck commit: one session waits for the replica, and the others wait for it.
_COMMITTING = b"Waiting for semi-sync ACK", b"waiting for handler commit"

# Set all that the stores rely on, since the server's defaults may be anything (STORE-6).
_SESSION = """SET SESSION autocommit = 1, completion_type = 'NO_CHAIN',
    transaction_isolation = 'READ-COMMITTED',
    sql_mode = 'STRICT_ALL_TABLES,NO_ENGINE_SUBSTITUTION', sql_select_limit = 18446744073709551615,
    innodb_lock_wait_timeout = {url.timeout_s}, lock_wait_timeout = {url.timeout_s},
    net_read_timeout = {url.eviction_s}, net_write_timeout = {url.eviction_s}"""


class _PyMysqlConnection(pymysql.Connection):
    """PyMySQL's connection, with a faster set-up of TLS."""

    def _create_ssl_ctx(self, given: object) -> ssl.SSLContext:
        """For `preferred`, PyMySQL would spend 50 ms loading certificates that it never checks."""
        return given if isinstance(given, ssl.SSLContext) else _tls_context("required", {})


class MysqlConnection:
    """A `SqlConnection` to MySQL.

    Dropping it without `close`, as a forked child does, sends nothing to the server.
    """

    def __init__(self, url: SqlUrl) -> None:
        check_options(url.options, _OPTIONS)
        tls = _tls_arguments(url.options)
        self._url = url
        self._driver = self._translating_errors(
            lambda: _PyMysqlConnection(
                host=url.host or None,
                port=url.port or 0,
                unix_socket=url.options.get("socket"),
                user=url.user or None,
                # PyMySQL would encode a `str` as Latin-1.
                password=os.fsencode(url.password or os.environ.get("MYSQL_PWD", "")),
                database=url.database,
                charset="utf8mb4",
                autocommit=None,
                init_command=_SESSION.format(url=url),
                connect_timeout=url.timeout_s,
                read_timeout=url.timeout_s,
                write_timeout=url.timeout_s,
                **tls,
            )
        )
        try:
            self._refuse_if_stuck()
            self._always_waits = self._is_true(ALWAYS_WAITS)
        except BaseException:
            self.close()
            raise

    def _refuse_if_stuck(self) -> None:
        """Refuse to connect while many commits are stuck waiting for a replica (STORE-23).

        MySQL cannot end such a commit, so our retries would use up the server's connections.
        """
        stuck = sum(
            database == self._url.database.encode()
            and (state or b"").startswith(_COMMITTING)
            and age_s >= self._url.timeout_s
            for _, _, _, database, _, age_s, state, *_ in self._sessions()
        )
        if stuck >= MAX_STUCK_COMMITS:
            raise unavailable(
                self._url,
                f"{stuck} commits are stuck there; check its semisynchronous replica and its disk",
            )

    def _sessions(self) -> Sequence[Sequence[Any]]:
        """List the server's sessions as bytes, since another session's query need not be UTF-8.

        The server cannot count them for us: information_schema.processlist fails on such a query,
        even on an emoji, and performance_schema may be off.
        """
        self._driver.use_unicode = False
        try:
            return self.execute("SHOW PROCESSLIST").rows
        finally:
            self._driver.use_unicode = True

    def execute(self, sql: str, parameters: Sequence[object] = ()) -> SqlResult:
        def run() -> SqlResult:
            cursor = self._driver.cursor()
            changed = cursor.execute(sql, tuple(parameters) or None)
            return SqlResult(cursor.fetchall(), changed)

        reply = self._translating_errors(run, sql)
        # A server that is shutting down stops waiting for its replica, yet reports the commit as a
        # success. So ask after each commit whether it still waits (STORE-19).
        if self._has_committed(sql) and self._always_waits and not self._is_true(STILL_WAITS):
            raise unavailable(
                self._url,
                "it has stopped waiting for its semisynchronous replica, so a failover could undo"
                " this commit; check the replica",
            )
        return reply

    def _has_committed(self, sql: str) -> bool:
        status: int = self._driver.server_status  # type: ignore[attr-defined]  # not in the stubs
        is_open = status & SERVER_STATUS.SERVER_STATUS_IN_TRANS
        return sql == "COMMIT" or (sql.startswith("INSERT") and not is_open)

    def _is_true(self, condition: str) -> bool:
        return bool(self.execute(f"SELECT {condition}").rows[0][0])

    def fileno(self) -> int:
        return int(self._driver._sock.fileno())  # type: ignore[attr-defined]  # no public way

    def close(self) -> None:
        with suppress(pymysql.Error):
            self._driver.close()

    def _translating_errors(self, call: Callable[[], T], sql: str = "") -> T:
        try:
            return call()
        except (pymysql.Error, OSError) as error:
            raise_if_interrupt(error)
            failure = self._to_store_error(error, sql)
        raise failure  # outside `except`, so that the driver's error is not chained to it

    def _to_store_error(self, error: Exception, sql: str) -> StoreUnavailableError:
        code, reason = error.args if len(error.args) == 2 else (None, str(error))
        if "tenure_lease" in sql and "TRIGGER" not in sql and self._blames_definer(code, reason):
            return unavailable(
                self._url,
                "its triggers run as their definer, the user who made them, who is gone or has lost"
                f" a privilege ({reason}); have an administrator whose account will stay run the"
                " SQL that `tenure schema mysql` prints",
            )
        if code in _DENIED:
            return denied(self._url, reason)
        return (refused if code == _SIGNALLED else unavailable)(self._url, reason)

    def _blames_definer(self, code: object, reason: str) -> bool:
        """Whether the error is about the user who made the triggers, and not about our own.

        That user must exist, and needs TRIGGER, and SELECT on the columns that a trigger reads.
        """
        if code == _TABLE_DENIED:
            return "TRIGGER" in reason
        if code == _COLUMN_DENIED:
            return f"'{self._url.user}'@" not in reason
        return code == _NO_DEFINER


def _tls_arguments(options: Mapping[str, str]) -> dict[str, Any]:
    """Check the URL's TLS options, and turn them into PyMySQL's arguments."""
    has_files = any(name in options for name in _TLS_FILES)
    implied = "verify_identity" if has_files else "preferred"
    mode = options.get("ssl-mode", implied).lower()
    if mode not in _TLS_MODES:
        raise UsageError(f"ssl-mode is one of {', '.join(_TLS_MODES)}")
    if "ssl-ca" in options and not mode.startswith("verify"):
        raise UsageError("ssl-ca has no effect unless ssl-mode is verify_ca or verify_identity")
    if "ssl-key" in options and "ssl-cert" not in options:
        raise UsageError("ssl-key needs ssl-cert")
    if mode in ("disabled", "preferred"):
        if has_files:
            raise UsageError("ssl-cert has no effect unless ssl-mode requires TLS")
        return {"ssl_disabled": mode == "disabled"}
    if pymysql.VERSION[:2] < _FIRST_TO_REQUIRE_TLS:
        raise UsageError("PyMySQL before 1.2 falls back to clear text; upgrade it to require TLS")
    return {"ssl": _tls_context(mode, options)}


def _tls_context(mode: str, options: Mapping[str, str]) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = mode == "verify_identity"
    try:
        if mode == "required":
            context.verify_mode = ssl.CERT_NONE
        elif "ssl-ca" in options:
            context.load_verify_locations(options["ssl-ca"])
        else:
            context.load_default_certs()
        if "ssl-cert" in options:
            # The empty password keeps OpenSSL from asking on the terminal.
            context.load_cert_chain(options["ssl-cert"], options.get("ssl-key"), password="")
    except OSError as error:
        raise_if_interrupt(error)
        raise UsageError(f"ssl-ca, ssl-cert or ssl-key cannot be read: {error}") from error
    return context
