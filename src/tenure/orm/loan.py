"""ORM-2: a block's connection, lent to SQLAlchemy, whose transactions become savepoints in it."""

from typing import Any, cast

import sqlalchemy

from tenure.errors import UsageError
from tenure.ledger.connection import Connection
from tenure.ledger.cursor import Cursor
from tenure.orm.dialect import new_engine


class Loan:
    """The DB-API connection that SQLAlchemy sees. It can neither end the block nor outlast it."""

    def __init__(self) -> None:
        self.db: Connection | None = None
        self._in_savepoint = False

    def cursor(self) -> Cursor:
        db = self._lent()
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

    def give_back(self) -> None:
        """Leave the fate of all that was done to the block."""
        self.db, self._in_savepoint = None, False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._lent(), name)

    def _leave_savepoint(self, failure: type[Exception] | None) -> None:
        if self._in_savepoint:
            self._in_savepoint = False
            self._lent().__exit__(failure)

    def _lent(self) -> Connection:
        if self.db is None:
            raise UsageError("only the connection that the work was given reaches its tenant")
        return self.db


def lend(db: Connection) -> tuple[sqlalchemy.Connection, Loan]:
    connection = _ENGINE.connect()
    loan = cast(Loan, connection.connection.dbapi_connection)
    loan.db = db
    return connection, loan


_ENGINE = new_engine(Loan)
