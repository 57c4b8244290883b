"""ROUTE-15: bringing a ledger's schema up to date as it is opened."""

import inspect
import sqlite3
from collections.abc import Callable, Sequence

from tenure.errors import MigrationError, TenureError, UsageError
from tenure.ledger.connection import Connection

Migration = str | Callable[[Connection], object]

_KEYS_OFF = "PRAGMA foreign_keys = OFF"
_MARK = "SAVEPOINT not_rolled_back"
_STILL_MARKED = "RELEASE not_rolled_back"
_NEVER_RAN = "it returned a generator or an awaitable, which would never run"
_VERSION = "PRAGMA user_version"
_SET_VERSION = "PRAGMA user_version = {:d}"
_BROKEN_KEYS = 'SELECT "table" FROM pragma_foreign_key_check LIMIT 1'


def check_migrations(migrations: Sequence[Migration]) -> tuple[Migration, ...]:
    def is_step(step: object) -> bool:
        return isinstance(step, str) or (callable(step) and not inspect.iscoroutinefunction(step))

    if not isinstance(migrations, list | tuple) or not all(map(is_step, migrations)):
        raise UsageError("migrations must be a list of SQL scripts and plain functions of (db)")
    return tuple(migrations)


def migrate(migrations: Sequence[Migration], check_keys: bool, db: Connection) -> None:
    """Apply the missing steps. `db` must be at the very start of its transaction."""
    # With them on, rebuilding a table would delete its children's rows.
    db.execute(_KEYS_OFF)
    [(version,)] = db.execute(_VERSION)
    if version >= len(migrations):
        return
    if version < 0:
        raise MigrationError(1, "cannot start: the ledger's user_version is negative")
    for number, step in enumerate(migrations[version:], version + 1):
        _apply(number, step, db)
    db.row_factory = None
    if check_keys:
        for (table,) in db.execute(_BROKEN_KEYS):
            raise MigrationError(len(migrations), f"left a foreign key of table {table!r} broken")
    db.execute(_SET_VERSION.format(len(migrations)))


def _apply(number: int, step: Migration, db: Connection) -> None:
    try:
        db.execute(_MARK)
        result = db.executescript(step) if isinstance(step, str) else step(db)
        if inspect.isgenerator(result) or inspect.isawaitable(result):
            raise sqlite3.ProgrammingError(_NEVER_RAN)
        # It is gone if the step rolled back, and with it the steps before.
        db.execute(_STILL_MARKED)
    except TenureError:
        raise
    except Exception as error:
        name = f"({step.__name__}) " if hasattr(step, "__name__") else ""
        # Only SQLite's messages are known to quote no row.
        cause = error if isinstance(error, sqlite3.Error) else type(error).__name__
        raise MigrationError(number, f"{name}failed: {cause}") from error
