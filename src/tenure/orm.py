"""What `tenure.sqlalchemy` and `tenure.alembic` share."""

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


class SavepointConnection:
    """The DB-API connection that SQLAlchemy sees. It can neither end the block nor outlast it."""

    def __init__(self) -> None:
        self.db: Connection | None = None
        self._in_savepoint = False

    def cursor(self) -> Cursor:
        db = self._attached()
        if not self._in_savepoint:
            db.__enter__()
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
        """Leave the fate of all that was done to the block."""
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
    connection = _ENGINE.connect()
    adapter = cast(SavepointConnection, connection.connection.dbapi_connection)
    adapter.db = db
    return connection, adapter


_HIDDEN = "a column's type refused a value, which is not shown"


def _translate_error(context: ExceptionContext) -> BaseException | None:
    """SQLAlchemy's `handle_error` hook. None lets it raise what it meant to."""
    error, wrapper = context.original_exception, context.sqlalchemy_exception
    if wrapper is None:
        return None
    if isinstance(error, TenureError):
        # It is raised `from error`, and must not become its own cause.
        return copy.copy(error)
    wrapper.params = None
    if not isinstance(wrapper, DBAPIError) and _may_quote_a_value(error):
        error.args = (_HIDDEN,)
        error.__cause__ = error.__context__ = None
        wrapper.args = (f"({type(error).__name__}) {_HIDDEN}",)
    return None


def _may_quote_a_value(error: BaseException) -> bool:
    """Whether one of SQLAlchemy's own types raised it, with a message that is not a literal."""
    *_, (frame, _line) = traceback.walk_tb(error.__traceback__)
    return (
        frame.f_globals.get("__name__", "").startswith("sqlalchemy.")
        and not isinstance(error, SQLAlchemyError)
        and str(error) not in frame.f_code.co_consts
    )


_CACHED_STATEMENTS = 1000
_LEVEL: IsolationLevel = "SERIALIZABLE"
_MISSING_FUNCTION = re.compile(r"(?i)(?:no such|unknown) function: (regexp|floor)(?:\(\))?\Z")


def _regexp(pattern: str, text: str | None) -> bool | None:
    return None if text is None else re.search(pattern, text) is not None


_FUNCTIONS: dict[str, tuple[int, Callable[..., Any]]] = {
    "regexp": (2, _regexp),
    "floor": (1, math.floor),
}


class _TenantDialect(SQLiteDialect_pysqlite):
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

    # Two phases let a session finish its SQL inside a block, and commit once that is acknowledged.
    def do_begin_twophase(self, connection: Any, xid: Any) -> None:
        pass

    def do_prepare_twophase(self, connection: Any, xid: Any) -> None:
        pass

    def do_commit_twophase(self, connection: Any, *_: Any, **__: Any) -> None:
        connection.connection.commit()

    def do_rollback_twophase(self, connection: Any, *_: Any, **__: Any) -> None:
        connection.connection.rollback()


def _execute(cursor: Any, execute: Callable[[str, Any], object], sql: str, values: Any) -> None:
    """Define SQLAlchemy's own SQL functions only for a statement that SQLite refuses without them.

    Doing so for every transaction would make SQLite prepare all statements anew each time.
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
    """No pool: an idle connection would keep its tenant from eviction, or outlive its lease."""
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
# On a scratch database, since a dialect's first connection ends in a rollback.
with new_engine(lambda: sqlite3.connect(":memory:")).connect() as _scratch:
    _DIALECT.initialize(_scratch)
_ENGINE = new_engine(SavepointConnection)
