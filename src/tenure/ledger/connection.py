"""The guarded connection, which looks like `sqlite3`'s but never hands out the real one.

This file is only the public interface. The calls go to a `BaseSession` (session.py).
"""

import sqlite3
from collections.abc import Callable, Iterable
from typing import Any, NoReturn, Self

from tenure.ledger import functions
from tenure.ledger.cursor import Cursor, RowFactory
from tenure.ledger.session import BaseSession


def _unsupported(name: str) -> Callable[..., NoReturn]:
    """A method that raises `NotSupportedError`, whatever it is called with."""

    def refuse(*_: object, **__: object) -> NoReturn:
        raise sqlite3.NotSupportedError(f"a guarded connection does not support {name}")

    return refuse


class Connection:
    """A guarded connection to a tenant's ledger, used like `sqlite3.Connection`.

    Every call but `rollback`, `close` and `interrupt` checks the fence first. Any thread may use
    it, one at a time.
    """

    __slots__ = ("__weakref__", "_session", "row_factory")

    Warning = sqlite3.Warning
    Error = sqlite3.Error
    InterfaceError = sqlite3.InterfaceError
    DatabaseError = sqlite3.DatabaseError
    DataError = sqlite3.DataError
    OperationalError = sqlite3.OperationalError
    IntegrityError = sqlite3.IntegrityError
    InternalError = sqlite3.InternalError
    ProgrammingError = sqlite3.ProgrammingError
    NotSupportedError = sqlite3.NotSupportedError

    backup = _unsupported("backup; use router.export")
    serialize = _unsupported("serialize; use router.export")
    iterdump = _unsupported("iterdump; use router.export")
    deserialize = _unsupported("deserialize; use router.import_ledger")
    blobopen = _unsupported("blobopen")
    enable_load_extension = load_extension = _unsupported(
        "loading extensions; pass extensions= to the router"
    )
    getconfig = setconfig = _unsupported("getconfig or setconfig")
    getlimit = setlimit = _unsupported("getlimit or setlimit")
    set_authorizer = _unsupported("set_authorizer")
    set_progress_handler = _unsupported("set_progress_handler")
    set_trace_callback = _unsupported("set_trace_callback")

    autocommit = property(
        lambda self: self._session.autocommit,
        _unsupported("changing autocommit; pass it to tenant.connect"),
    )
    isolation_level = property(
        lambda self: None if self._session.autocommit else "",
        _unsupported("changing isolation_level; pass autocommit to tenant.connect"),
    )

    def __init__(self, session: BaseSession) -> None:
        self._session = session
        self.row_factory: RowFactory | None = None

    @property
    def text_factory(self) -> Callable[[bytes], Any]:
        return self._session.state.text_factory

    @text_factory.setter
    def text_factory(self, factory: Callable[[bytes], Any]) -> None:
        self._session.state.text_factory = factory

    @property
    def in_transaction(self) -> bool:
        return self._session.in_transaction()

    @property
    def total_changes(self) -> int:
        return self._session.state.total_changes

    def cursor(self, factory: None = None) -> Cursor:
        if factory is not None:
            raise sqlite3.NotSupportedError("a guarded connection makes only its own cursors")
        self._session.check()
        return Cursor(self, self._session)

    def execute(self, sql: str, parameters: Any = (), /) -> Cursor:
        return Cursor(self, self._session).execute(sql, parameters)

    def executemany(self, sql: str, parameters: Iterable[Any], /) -> Cursor:
        return Cursor(self, self._session).executemany(sql, parameters)

    def executescript(self, script: str, /) -> Cursor:
        return Cursor(self, self._session).executescript(script)

    def commit(self) -> None:
        """Return once the transaction is acknowledged. Inside a block it is refused."""
        self._session.commit()

    def rollback(self) -> None:
        self._session.rollback()

    def close(self) -> None:
        """Roll back what is not committed, and refuse all further use."""
        self._session.close()

    def interrupt(self) -> None:
        """Stop the statement that is running. Any thread may call this at any time."""
        self._session.interrupt()

    def create_function(
        self, name: str, narg: int, func: Callable[..., Any] | None, *, deterministic: bool = False
    ) -> None:
        self._session.define(functions.function(name, narg, func, deterministic))

    def create_aggregate(
        self, name: str, n_arg: int, aggregate_class: Callable[[], Any] | None
    ) -> None:
        create = sqlite3.Connection.create_aggregate
        self._session.define(functions.aggregate(create, name, n_arg, aggregate_class))

    def create_window_function(
        self, name: str, num_params: int, aggregate_class: Callable[[], Any] | None, /
    ) -> None:
        create = sqlite3.Connection.create_window_function
        self._session.define(functions.aggregate(create, name, num_params, aggregate_class))

    def create_collation(self, name: str, callback: Callable[[str, str], int] | None, /) -> None:
        self._session.define(functions.collation(name, callback))

    def __enter__(self) -> Self:
        """Commit on success and roll back on an exception; inside a block, as a savepoint."""
        self._session.enter()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._session.exit(failed=kind is not None)


class PortableConnection(Connection):
    """A `TenantRef`'s. It refuses what would work only while the tenant is local (REMOTE-8)."""

    __slots__ = ()

    create_function = create_aggregate = create_window_function = create_collation = _unsupported(
        "its own functions and collations when it comes from router.tenant(), as its statements may"
        " run in another process; define them in Router(setup=...)"
    )

    @classmethod
    def of(cls, db: Connection) -> Self:
        return cls(db._session)
