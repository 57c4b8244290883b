"""SQLAlchemy's engine, dialect and connection for a ledger, shared by the two integrations.

`tenure.sqlalchemy` and `tenure.alembic` run SQLAlchemy inside a transaction that the tenant has
already begun. `wrap_connection` gives it a connection whose own transactions are only savepoints
in that one (ORM-2). All tenants share one dialect and one cache of compiled statements, so that a
call pays for neither (ORM-5).
"""

import copy
import math
import re
import sqlite3
import traceback
from collections.abc import Callable
from typing import Any, cast

import sqlalchemy
from sqlalchemy import URL, Engine, NullPool, event
from sqlalchemy.dialects.sqlite.pysqlite import SQLiteDialect_pysqlite
from sqlalchemy.engine import ExceptionContext
from sqlalchemy.engine.interfaces import IsolationLevel
from sqlalchemy.exc import DBAPIError, SQLAlchemyError
from sqlalchemy.util import LRUCache

from tenure.errors import TenureError, UsageError
from tenure.ledger.connection import Connection
from tenure.ledger.cursor import Cursor

_HIDDEN = "a column's type refused a value, which is not shown"
_CACHED_STATEMENTS = 1000
_LEVEL: IsolationLevel = "SERIALIZABLE"
_MISSING_FUNCTION = re.compile(r"(?i)(?:no such|unknown) function: (regexp|floor)(?:\(\))?\Z")


class SavepointConnection:
    """The DB-API connection that SQLAlchemy sees inside a tenant's transaction.

    Its commit and rollback only end a savepoint, so it cannot end the tenant's transaction. Once it
    is detached, it cannot reach the tenant at all.
    """

    def __init__(self) -> None:
        self.db: Connection | None = None
        self._in_savepoint = False

    def cursor(self) -> Cursor:
        db = self._attached()
        if not self._in_savepoint:
            db.__enter__()  # inside a transaction, `with db:` is a savepoint
            self._in_savepoint = True
        return db.cursor()

    def commit(self) -> None:
        self._leave_savepoint(None)

    def rollback(self) -> None:
        self._leave_savepoint(Exception)

    def close(self) -> None:
        self.rollback()
        self.db = None

    def detach(self) -> None:
        """Let go of `db`. An open savepoint is left to commit or roll back with the transaction."""
        self.db, self._in_savepoint = None, False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._attached(), name)

    def _leave_savepoint(self, failure: type[Exception] | None) -> None:
        if self._in_savepoint:
            self._in_savepoint = False
            self._attached().__exit__(failure)

    def _attached(self) -> Connection:
        if self.db is None:
            raise UsageError("only the connection that the work was given reaches its tenant")
        return self.db


def wrap_connection(db: Connection) -> tuple[sqlalchemy.Connection, SavepointConnection]:
    """A SQLAlchemy connection over `db`, and the adapter to detach before the transaction ends."""
    connection = _ENGINE.connect()
    adapter = cast(SavepointConnection, connection.connection.dbapi_connection)
    adapter.db = db
    return connection, adapter


def _translate_error(context: ExceptionContext) -> BaseException | None:
    """Let tenure's errors through as themselves, and remove bound values from others (ORM-4).

    This is SQLAlchemy's `handle_error` hook. Returning None lets it raise its own wrapper.
    """
    error, wrapper = context.original_exception, context.sqlalchemy_exception
    if wrapper is None:
        return None
    if isinstance(error, TenureError):
        # SQLAlchemy raises our result `from error`. A copy keeps it from being its own cause.
        return copy.copy(error)
    wrapper.params = None
    if not isinstance(wrapper, DBAPIError) and _may_quote_a_value(error):
        error.args = (_HIDDEN,)
        error.__cause__ = error.__context__ = None
        wrapper.args = (f"({type(error).__name__}) {_HIDDEN}",)
    return None


def _may_quote_a_value(error: BaseException) -> bool:
    """Whether SQLAlchemy's code raised it as a plain Python error, with a computed message."""
    *_, (frame, _line) = traceback.walk_tb(error.__traceback__)
    return (
        frame.f_globals.get("__name__", "").startswith("sqlalchemy.")
        and not isinstance(error, SQLAlchemyError)
        and str(error) not in frame.f_code.co_consts
    )


def _regexp(pattern: str, text: str | None) -> bool | None:
    return None if text is None else re.search(pattern, text) is not None


_FUNCTIONS: dict[str, tuple[int, Callable[..., Any]]] = {
    "regexp": (2, _regexp),
    "floor": (1, math.floor),
}


class _TenantDialect(SQLiteDialect_pysqlite):
    """SQLAlchemy's SQLite dialect, without the set-up that it would run on each connection."""

    supports_statement_cache = True

    # A tenant runs one transaction at a time, so there is one level and no need to ask for it.
    def get_isolation_level_values(self, dbapi_connection: Any) -> list[IsolationLevel]:
        return [_LEVEL]

    def get_isolation_level(self, dbapi_connection: Any) -> IsolationLevel:
        return _LEVEL

    def set_isolation_level(self, dbapi_connection: Any, level: IsolationLevel) -> None:
        pass

    def do_execute(self, cursor: Any, statement: str, parameters: Any, context: Any = None) -> None:
        _execute(cursor, cursor.execute, statement, parameters)

    def do_execute_no_params(self, cursor: Any, statement: str, context: Any = None) -> None:
        _execute(cursor, cursor.execute, statement, ())

    def do_executemany(
        self, cursor: Any, statement: str, parameters: Any, context: Any = None
    ) -> None:
        _execute(cursor, cursor.executemany, statement, parameters)

    # Two-phase commit lets a session finish its SQL inside the tenant's transaction (prepare), and
    # run its commit hooks only after that is acknowledged. SQLite has nothing to do for a prepare.
    def do_begin_twophase(self, connection: Any, xid: Any) -> None:
        pass

    def do_prepare_twophase(self, connection: Any, xid: Any) -> None:
        pass

    def do_commit_twophase(self, connection: Any, *_: Any, **__: Any) -> None:
        connection.connection.commit()

    def do_rollback_twophase(self, connection: Any, *_: Any, **__: Any) -> None:
        connection.connection.rollback()


def _execute(cursor: Any, execute: Callable[[str, Any], object], sql: str, values: Any) -> None:
    """Execute `sql`. If it needs SQLAlchemy's `regexp` or `floor`, define that and try again.

    Defining them for every transaction would make SQLite prepare all statements anew each time.
    """
    try:
        execute(sql, values)
    except sqlite3.OperationalError as error:
        if not (missing := _MISSING_FUNCTION.search(str(error))):
            raise
        name = missing[1].lower()
        cursor.connection.create_function(name, *_FUNCTIONS[name], deterministic=True)
        _execute(cursor, execute, sql, values)


def new_engine(connect: Callable[[], Any]) -> Engine:
    """An engine on the shared dialect and cache, with no pool of connections.

    An idle connection in a pool would keep its tenant from being evicted, or outlive its lease.
    """
    return Engine(
        NullPool(connect, dialect=_DIALECT),
        _DIALECT,
        _URL,
        hide_parameters=True,
        query_cache_size=0,
        execution_options={"compiled_cache": _COMPILED},
    )


_URL = URL.create("sqlite")
_COMPILED: LRUCache[Any, Any] = LRUCache(_CACHED_STATEMENTS)
_DIALECT = _TenantDialect(dbapi=sqlite3.dbapi2)
event.listen(_DIALECT, "handle_error", _translate_error, retval=True)
# Setting up a dialect ends in a rollback, so it is done on a scratch database and not on a ledger.
with new_engine(lambda: sqlite3.connect(":memory:")).connect() as _scratch:
    _DIALECT.initialize(_scratch)
_ENGINE = new_engine(SavepointConnection)
