"""ORM-5: one dialect and one cache of compiled statements, for all tenants."""

import math
import re
import sqlite3
from collections.abc import Callable
from typing import Any

from sqlalchemy import URL, Engine, NullPool, event
from sqlalchemy.dialects.sqlite.pysqlite import SQLiteDialect_pysqlite
from sqlalchemy.engine.interfaces import IsolationLevel
from sqlalchemy.util import LRUCache

from tenure.orm.errors import translate

_CACHED_STATEMENTS = 1000
_LEVEL: IsolationLevel = "SERIALIZABLE"
_MISSING_FUNCTION = re.compile(r"(?i)(?:no such|unknown) function: (regexp|floor)(?:\(\))?\Z")


def _regexp(pattern: str, text: str | None) -> bool | None:
    return None if text is None else re.search(pattern, text) is not None


_FUNCTIONS: dict[str, tuple[int, Callable[..., Any]]] = {
    "regexp": (2, _regexp),
    "floor": (1, math.floor),
}


class _Dialect(SQLiteDialect_pysqlite):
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
_DIALECT = _Dialect(dbapi=sqlite3.dbapi2)
event.listen(_DIALECT, "handle_error", translate, retval=True)
# On a scratch database, since a dialect's first connection ends in a rollback.
with new_engine(lambda: sqlite3.connect(":memory:")).connect() as _scratch:
    _DIALECT.initialize(_scratch)
