"""What the ledger's tests share. All that they know of tenure's insides is here."""

import sqlite3
from contextlib import suppress
from unittest.mock import Mock

from tenure.ledger.raw_connection import RawConnection
from tenure.ledger.session_state import SessionState
from tenure.ledger.transaction import WriteTransaction
from tests.ledger.oracle import replay

# Long enough for several calls of the progress handler, yet it ends if they all let it go on.
LONG = "with recursive n(i) as (select {} union all select i + 1 from n where i < 100000) {}"
LONG_READ = LONG.format("{}", "select count(*) from n")
LONG_WRITE = LONG.format("{}", "insert into t select count(*) from n")
FOREIGN_KEY = """
    create table parent (id integer primary key);
    create table child (id references parent deferrable initially deferred);
"""


class OopsError(Exception):
    """An application's own error, raised inside a transaction."""


def one(db, sql, *parameters):
    [(value,)] = db.execute(sql, parameters)
    return value


def xs(db):
    return [x for (x,) in db.execute("select x from t order by x")]


def add(db, x):
    return db.execute("insert into t values (?)", (x,))


def lose_the_transaction(db):
    with suppress(sqlite3.IntegrityError):
        db.execute("insert or rollback into t values (1)")


def ledger_of(tenant):
    return tenant._handle.ledger


def bare_transaction(tenant, **hooks):
    """A started transaction on the writer, with no commit protocol above it."""
    ledger = ledger_of(tenant)
    transaction = WriteTransaction(ledger, ledger.writer, SessionState(), Mock(**hooks))
    transaction.start()
    return transaction


def pages(tenant):
    """The whole ledger as SQLite itself sees it."""
    ledger = ledger_of(tenant)
    if sqlite3.sqlite_version_info >= (3, 36):
        return ledger.raw.db.serialize()
    # Through the ledger's own descriptors, since closing another would drop its lock.
    return replay(
        *(file.read(file.current_stamp().size, 0) for file in (ledger._main, ledger._wal))
    )


def files(fleet):
    [main] = fleet.live_ledgers()
    return main, main.with_name(f"{main.name}-wal")


def instead_of(monkeypatch, words, action):
    """Once, call `action(run)` in place of tenure's own statement that holds `words`."""
    real = RawConnection.execute_internal

    def execute_internal(raw, sql, *parameters):
        if words not in sql:
            return real(raw, sql, *parameters)
        monkeypatch.setattr(RawConnection, "execute_internal", real)
        return action(lambda: real(raw, sql, *parameters))

    monkeypatch.setattr(RawConnection, "execute_internal", execute_internal)


def after(monkeypatch, words, action):
    instead_of(monkeypatch, words, lambda run: (run(), action())[0])


def throw(error):
    def raises(*_):
        raise error

    return raises
