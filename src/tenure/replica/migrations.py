"""Brings a ledger's schema up to date as it is opened (ROUTE-15).

`PRAGMA user_version` counts the steps that a ledger has had. The missing steps run in one
transaction with foreign keys off, so the keys are checked afterwards.

A migration fails only for what its own steps broke (ORM-15), so the foreign keys' *flaws* are
counted before and after. A flaw is either an *orphan*, a row whose parent is missing, or a
*mismatch*, a foreign key that SQLite cannot check at all. Steps may rename tables and renumber
rows, so an orphan is recognised by the value of its foreign key alone.
"""

import inspect
import logging
import sqlite3
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from itertools import groupby
from typing import NamedTuple

from tenure.calls import raise_if_interrupt
from tenure.errors import MigrationError, TenureError, UsageError
from tenure.forking import ForkSafeConnection
from tenure.ledger.connection import Connection
from tenure.ledger.statements import quoted

Migration = str | Callable[[Connection], object]

MAX_STEPS_AHEAD = 100
"""Newer code may have added this many steps. Past that, another program likely set the version."""

_log = logging.getLogger("tenure")

_NOT_MIGRATED = "%s is not migrated: %s"
_FAR_AHEAD = (
    "its user_version is {}, far past the last step, {}; if another program set it, set it to the"
    " number of steps that the ledger has had"
)
_KEYS_OFF = "PRAGMA foreign_keys = OFF"
_MARK = "SAVEPOINT not_rolled_back"
_STILL_MARKED = "RELEASE not_rolled_back"
_NEVER_RAN = "it returned a generator or an awaitable, which would never run"
_VERSION = "PRAGMA user_version"
_SET_VERSION = "PRAGMA user_version = {:d}"

# Every column of every foreign key, with the column names quoted for use in SQL. These queries name
# `main`, because a step may leave a temporary table that hides a real one.
_KEYS = """SELECT t.name, k."table", k.id, printf('"%w"', k."from"),
        iif(k."to" NOT NULL, printf('"%w"', k."to"), NULL)
    FROM main.sqlite_master t, pragma_foreign_key_list(t.name, 'main') k
    WHERE t.type = 'table' ORDER BY t.name, k.id, k.seq"""
# A table's primary key columns, quoted, each with the collation of the key's index.
_PRIMARY_KEY = """SELECT printf('"%w"', c.name) || ifnull((
        SELECT printf(' COLLATE "%w"', x.coll)
        FROM pragma_index_list(?1, 'main') i, pragma_index_xinfo(i.name, 'main') x
        WHERE i.origin = 'pk' AND x.name = c.name), '')
    FROM pragma_table_info(?1, 'main') c WHERE c.pk ORDER BY c.pk"""
_HAS_TABLE = "SELECT 1 FROM pragma_table_info(?, 'main')"
_CHECK = "PRAGMA main.foreign_key_check({})"
_PROBE = "tenure_probe"
_MAKE_PROBE = f"""SAVEPOINT probe;
    CREATE TABLE main.{_PROBE} ({{0}}, FOREIGN KEY ({{1}}) REFERENCES {{2}})"""
_UNDO_PROBE = "ROLLBACK TO probe; RELEASE probe"
# hex() gives the same for 7 and '7', so an orphan is recognised even if its column's type changed.
_VALUE = "hex(child.{})"
_IS_SET = "child.{} NOT NULL"
# The plus strips the child column's affinity. The parent's affinity and collation then decide the
# comparison, as they do in SQLite's own check.
_MATCH = "parent.{} = +child.{}"
_ORPHANS = "SELECT {} FROM main.{} child WHERE {}"
_NO_PARENT = "NOT EXISTS (SELECT 1 FROM main.{} parent WHERE {})"
_AND, _COMMA = " AND ", ", "

_MAKE_TALLY = "CREATE TABLE flaw (child, columns, is_new_key, is_after, hash)"
_ADD_FLAW = "INSERT INTO flaw VALUES (?, ?, ?, ?, ?)"
# A table that has gained a flaw, if there is one. First, a key that kept its table and column names
# may not have more flaws of any value than before. Second, a key with new names may be an old one
# renamed, so it may have flaws, as long as no value's count over all keys has risen.
_GAINED = """
    SELECT child FROM flaw WHERE NOT is_new_key
        GROUP BY child, columns, hash HAVING sum(is_after) > sum(NOT is_after)
    UNION ALL SELECT max(iif(is_new_key, child, NULL)) FROM flaw
        GROUP BY hash HAVING sum(is_after) > sum(NOT is_after)
    LIMIT 1"""


class _Key(NamedTuple):
    """One foreign key: `columns` of table `child` refer to `targets` of table `parent`."""

    child: str
    columns: tuple[str, ...]
    parent: str
    targets: list[str]
    """Empty if it refers to the parent's primary key."""


def check_migrations(migrations: Sequence[Migration]) -> tuple[Migration, ...]:
    """Validate the router's `migrations` setting, and return it as a tuple."""

    def is_step(step: object) -> bool:
        return isinstance(step, str) or (callable(step) and not inspect.iscoroutinefunction(step))

    if not isinstance(migrations, list | tuple) or not all(map(is_step, migrations)):
        raise UsageError("migrations must be a list of SQL scripts and plain functions of (db)")
    return tuple(migrations)


def version_problem(version: int, steps: int) -> str | None:
    """The problem to report if `version` is too high to be a count of steps (ORM-16), or None."""
    return _FAR_AHEAD.format(version, steps) if version > steps + MAX_STEPS_AHEAD else None


def migrate(migrations: Sequence[Migration], check_keys: bool, db: Connection, name: str) -> None:
    """Apply the missing steps. `db` must be at the very start of its transaction."""
    # With foreign keys on, dropping a table to rebuild it could delete its children's rows.
    db.execute(_KEYS_OFF)
    [(version,)] = db.execute(_VERSION)
    # Only warn, because a refusal would shut out a tenant that may be working well.
    if problem := version_problem(version, len(migrations)):
        _log.warning(_NOT_MIGRATED, name, problem)
    if version >= len(migrations):
        return
    if version < 0:
        raise MigrationError(1, "cannot start: the ledger's user_version is negative")
    with _no_new_flaws(db, len(migrations)) if check_keys else nullcontext():
        for number, step in enumerate(migrations[version:], version + 1):
            _apply(number, step, db)
        # A step may have set its own factories, and the check of the keys needs plain rows.
        db.row_factory, db.text_factory = None, str
    db.execute(_SET_VERSION.format(len(migrations)))


def _apply(number: int, step: Migration, db: Connection) -> None:
    try:
        db.execute(_MARK)
        result = db.executescript(step) if isinstance(step, str) else step(db)
        if inspect.isgenerator(result) or inspect.isawaitable(result):
            raise sqlite3.ProgrammingError(_NEVER_RAN)
        # If the step rolled back, it also undid the steps before it. The savepoint is then gone, so
        # this fails the migration.
        db.execute(_STILL_MARKED)
    except TenureError:
        raise
    except Exception as error:
        raise_if_interrupt(error)
        name = f"({step.__name__}) " if hasattr(step, "__name__") else ""
        # An error must not reveal a row (ROUTE-12). Only SQLite's messages are known to quote none,
        # so any other exception is named by its type alone.
        cause = error if isinstance(error, sqlite3.Error) else type(error).__name__
        raise MigrationError(number, f"{name}failed: {cause}") from error


@contextmanager
def _no_new_flaws(db: Connection, last_step: int) -> Iterator[None]:
    """Count the flaws before and after the block, and raise `MigrationError` if it added one."""
    try:
        # A database with no name spills to a temporary file, so memory stays bounded. It holds only
        # hashes of the values, so no row is written outside the private folder.
        with closing(ForkSafeConnection("")) as tally:
            tally.execute(_MAKE_TALLY)
            old_keys = {(key.child, key.columns) for key in _keys(db)}
            tally.executemany(_ADD_FLAW, _flaws(db, old_keys, is_after=False))
            yield
            tally.executemany(_ADD_FLAW, _flaws(db, old_keys, is_after=True))
            for (table,) in tally.execute(_GAINED):
                raise MigrationError(last_step, f"left a foreign key of table {table!r} broken")
    except sqlite3.Error as error:
        told = f"could not have its foreign keys checked: {error}"
        raise MigrationError(last_step, told) from error


def _flaws(
    db: Connection, old_keys: set[tuple[str, tuple[str, ...]]], *, is_after: bool
) -> Iterator[tuple[object, ...]]:
    """One row of the `flaw` table for each orphan, and one for each mismatched key."""
    for child, keys in groupby(_keys(db), lambda key: key.child):
        if _is_sound(db, child):
            continue
        for key in keys:
            told = child, str(key.columns), (child, key.columns) not in old_keys, is_after
            for value in [()] if _is_mismatch(db, key) else _orphans(db, key):
                yield *told, hash(value)


def _keys(db: Connection) -> Iterator[_Key]:
    for (child, parent, _), rows in groupby(db.execute(_KEYS).fetchall(), lambda row: row[:-2]):
        pairs = [row[-2:] for row in rows]
        columns = tuple(column for column, _ in pairs)
        yield _Key(child, columns, parent, [target for _, target in pairs if target])


def _is_sound(db: Connection, table: str) -> bool:
    """Whether SQLite's own check finds neither an orphan nor a mismatch in the table."""
    try:
        with closing(db.execute(_CHECK.format(quoted(table)))) as orphans:
            return orphans.fetchone() is None
    except sqlite3.OperationalError:
        return False


def _is_mismatch(db: Connection, key: _Key) -> bool:
    """Whether SQLite cannot check this foreign key.

    One mismatch fails the check of its whole table, without telling the keys apart. So this checks
    an empty scratch table that has only this key.
    """
    columns = _COMMA.join(key.columns)
    parent = quoted(key.parent)
    if key.targets:
        parent += f"({_COMMA.join(key.targets)})"
    db.executescript(_MAKE_PROBE.format(_COMMA.join(set(key.columns)), columns, parent))
    is_sound = _is_sound(db, _PROBE)
    db.executescript(_UNDO_PROBE)
    return not is_sound


def _orphans(db: Connection, key: _Key) -> Iterable[object]:
    """Each orphan's key value. SQLite's own check gives only rowids, which some tables lack."""
    conditions = [*map(_IS_SET.format, key.columns)]
    if db.execute(_HAS_TABLE, (key.parent,)).fetchall():
        targets = key.targets or [name for (name,) in db.execute(_PRIMARY_KEY, (key.parent,))]
        matches = _AND.join(map(_MATCH.format, targets, key.columns))
        conditions.append(_NO_PARENT.format(quoted(key.parent), matches))
    values = _COMMA.join(map(_VALUE.format, key.columns))
    return db.execute(_ORPHANS.format(values, quoted(key.child), _AND.join(conditions)))
