"""What a facade's calls mean, as far as a block and a long-lived connection agree."""

import sqlite3
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from tenure.ledger.functions import Definition
from tenure.ledger.rows import NO_ROWS, Rows
from tenure.ledger.scope import SessionState
from tenure.ledger.statements import Kind, kind_of
from tenure.ledger.transaction import ENDED, Transaction

T = TypeVar("T")

VACUUM_ALONE = "VACUUM cannot run in a transaction; use tenant.connect(autocommit=True)"
_FOR_SQLITE = Kind.READ, Kind.OTHER, Kind.RETURNING, Kind.SAVEPOINT_END, Kind.FOREIGN_KEYS
_CLOSED = "this connection is closed, or its block has ended"


class Session(ABC):
    autocommit = False

    def __init__(self, scope: SessionState, prove: Callable[[], None]) -> None:
        self.scope = scope
        self.transaction: Transaction | None = None
        self._prove = prove

    def check(self) -> None:
        """Raise unless the lease holds and the session can be used."""
        if self.transaction:
            self._within(Transaction.check)
        else:
            self._prove()
        if self.scope.closed:
            raise sqlite3.ProgrammingError(_CLOSED)

    def execute(self, sql: str, parameters: Any) -> Rows:
        kind = kind_of(sql)
        if kind in _FOR_SQLITE or (kind is Kind.SAVEPOINT and self._takes_savepoints()):
            return self._statement(lambda t: t.execute(sql, parameters, kind))
        if kind is Kind.ROLLBACK:
            self.rollback()
        elif kind is Kind.COMMIT:
            self.commit()
        elif kind is Kind.BEGIN:
            self._begin()
        elif kind is Kind.VACUUM:
            self._vacuum()
        elif kind is Kind.VACUUM_ELSEWHERE:
            raise sqlite3.NotSupportedError("only plain VACUUM is supported; export to get a file")
        elif kind is Kind.EMPTY:
            self.check()
        else:
            raise sqlite3.NotSupportedError("with autocommit, a SAVEPOINT needs a BEGIN before it")
        return NO_ROWS

    def execute_many(self, sql: str, parameters: Iterable[Any]) -> Rows:
        return self._statement(lambda t: t.execute_many(sql, parameters))

    def fetch(self, rows: Rows, count: int | None) -> list[Any]:
        if rows.cursor:
            return self._within(lambda t: t.fetch(rows, count))
        self.check()
        return rows.take(count)

    def define(self, definition: Definition) -> None:
        self.check()
        if self.transaction:
            self._within(lambda t: t.define(definition))
        self.scope.definitions[definition.key] = definition

    def in_transaction(self) -> bool:
        return self.transaction is not None

    def interrupt(self) -> None:
        if transaction := self.transaction:
            transaction.interrupt()

    def _takes_savepoints(self) -> bool:
        return not self.autocommit or self.in_transaction()

    def _within(self, call: Callable[[Transaction], T]) -> T:
        if transaction := self.transaction:
            return call(transaction)
        self.check()
        raise sqlite3.ProgrammingError(ENDED)

    @abstractmethod
    def commit(self) -> None: ...

    @abstractmethod
    def rollback(self) -> None: ...

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def enter(self) -> None:
        """The start of `with db:`."""

    @abstractmethod
    def exit(self, *, failed: bool) -> None: ...

    @abstractmethod
    def _begin(self) -> None: ...

    @abstractmethod
    def _vacuum(self) -> None: ...

    @abstractmethod
    def _statement(self, call: Callable[[Transaction], Rows]) -> Rows: ...
