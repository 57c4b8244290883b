"""What a facade's calls mean, as far as a block and a long-lived connection agree."""

import sqlite3
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from tenure.ledger.functions import Definition
from tenure.ledger.rows import Rows
from tenure.ledger.scope import Scope
from tenure.ledger.statements import Kind, kind_of
from tenure.ledger.transaction import Transaction

T = TypeVar("T")

VACUUM_ALONE = "VACUUM cannot run in a transaction; use tenant.connect(autocommit=True)"


class Session(ABC):
    autocommit = False

    def __init__(self, scope: Scope, prove: Callable[[], None]) -> None:
        self.scope = scope
        self.transaction: Transaction | None = None
        self._prove = prove
        self._closed = False

    def check(self) -> None:
        """Raise unless the lease holds and the session can be used."""
        if self.transaction:
            self._within(Transaction.check)
        else:
            self._prove()
        self._check_open()

    def execute(self, sql: str, parameters: Any) -> Rows:
        kind = kind_of(sql)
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
            return self._statement(lambda t: t.execute(sql, parameters, kind), kind)
        return Rows()

    def execute_many(self, sql: str, parameters: Iterable[Any]) -> Rows:
        return self._statement(lambda t: t.execute_many(sql, parameters), Kind.OTHER)

    def fetch(self, rows: Rows, count: int | None) -> list[Any]:
        if rows.cursor and self.transaction:
            return self._within(lambda t: t.fetch(rows, count))
        self.check()
        rows.cut_off(sqlite3.ProgrammingError("this cursor's transaction has ended"))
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

    def _within(self, call: Callable[[Transaction], T]) -> T:
        if transaction := self.transaction:
            return call(transaction)
        self._prove()
        raise sqlite3.ProgrammingError("this connection's transaction has ended")

    def _check_open(self) -> None:
        if self._closed:
            raise sqlite3.ProgrammingError("this connection is closed, or its block has ended")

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
    def _statement(self, call: Callable[[Transaction], Rows], kind: Kind) -> Rows: ...
