"""ROUTE-15: bringing a ledger's schema up to date as it is opened.

Only what the steps broke fails them (ORM-15), so the foreign keys' *flaws* are tallied before and
after. A flaw is an orphan, a row whose parent is missing, or a mismatch, a key that SQLite cannot
check at all. Steps change names and rowids, so an orphan is known by its key's value alone.
"""

import inspect
import logging
import sqlite3
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from itertools import groupby
from typing import NamedTuple

from tenure.errors import MigrationError, TenureError, UsageError
from tenure.ledger.connection import Connection
from tenure.ledger.statements import quoted

Migration = str | Callable[[Connection], object]

MAX_STEPS_AHEAD = 100
"""Newer code may have taken a ledger this far past the list. More is another program's number."""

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

# Names come back quoted. All are looked up in `main`, as a step may leave temporary tables.
_KEYS = """SELECT t.name, k."table", k.id, printf('"%w"', k."from"),
        iif(k."to" NOT NULL, printf('"%w"', k."to"), NULL)
    FROM main.sqlite_master t, pragma_foreign_key_list(t.name, 'main') k
    WHERE t.type = 'table' ORDER BY t.name, k.id, k.seq"""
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
# hex() gives 7 and '7' alike, as a rebuild may change a column's type.
_VALUE = "hex(child.{})"
_IS_SET = "child.{} NOT NULL"
# With the plus, the parent's type and collation decide, as they do for SQLite.
_MATCH = "parent.{} = +child.{}"
_ORPHANS = "SELECT {} FROM main.{} child WHERE {}"
_NO_PARENT = "NOT EXISTS (SELECT 1 FROM main.{} parent WHERE {})"
_AND, _COMMA = " AND ", ", "

_MAKE_TALLY = "CREATE TABLE flaw (child, columns, is_new_key, is_after, hash)"
_ADD_FLAW = "INSERT INTO flaw VALUES (?, ?, ?, ?, ?)"
# A key that kept its names may not gain a flaw. Any other may be an old one renamed, so it may
# have those that the rest have lost.
_GAINED = """
    SELECT child FROM flaw WHERE NOT is_new_key
        GROUP BY child, columns, hash HAVING sum(is_after) > sum(NOT is_after)
    UNION ALL SELECT max(iif(is_new_key, child, NULL)) FROM flaw
        GROUP BY hash HAVING sum(is_after) > sum(NOT is_after)
    LIMIT 1"""


class _Key(NamedTuple):
    child: str
    columns: tuple[str, ...]
    parent: str
    targets: list[str]
    """Empty if it refers to the parent's primary key."""


def check_migrations(migrations: Sequence[Migration]) -> tuple[Migration, ...]:
    def is_step(step: object) -> bool:
        return isinstance(step, str) or (callable(step) and not inspect.iscoroutinefunction(step))

    if not isinstance(migrations, list | tuple) or not all(map(is_step, migrations)):
        raise UsageError("migrations must be a list of SQL scripts and plain functions of (db)")
    return tuple(migrations)


def far_ahead(version: int, steps: int) -> str | None:
    """ORM-16: what to report of a ledger whose version is no count of these steps."""
    return _FAR_AHEAD.format(version, steps) if version > steps + MAX_STEPS_AHEAD else None


def migrate(migrations: Sequence[Migration], check_keys: bool, db: Connection, name: str) -> None:
    """Apply the missing steps. `db` must be at the very start of its transaction."""
    # With them on, rebuilding a table would delete its children's rows.
    db.execute(_KEYS_OFF)
    [(version,)] = db.execute(_VERSION)
    # A refusal would shut out a tenant that may be serving well.
    if problem := far_ahead(version, len(migrations)):
        _log.warning(_NOT_MIGRATED, name, problem)
    if version >= len(migrations):
        return
    if version < 0:
        raise MigrationError(1, "cannot start: the ledger's user_version is negative")
    with _no_new_flaws(db, len(migrations)) if check_keys else nullcontext():
        for number, step in enumerate(migrations[version:], version + 1):
            _apply(number, step, db)
        db.row_factory, db.text_factory = None, str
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


@contextmanager
def _no_new_flaws(db: Connection, last_step: int) -> Iterator[None]:
    try:
        # A nameless database spills to disk, so memory is bounded. It holds hashes, not rows.
        with closing(sqlite3.connect("")) as tally:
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
    try:
        with closing(db.execute(_CHECK.format(quoted(table)))) as orphans:
            return orphans.fetchone() is None
    except sqlite3.OperationalError:
        return False


def _is_mismatch(db: Connection, key: _Key) -> bool:
    """One mismatch stops the check of its whole table, so this tries an empty one with one key."""
    columns = _COMMA.join(key.columns)
    parent = quoted(key.parent)
    if key.targets:
        parent += f"({_COMMA.join(key.targets)})"
    db.executescript(_MAKE_PROBE.format(_COMMA.join(set(key.columns)), columns, parent))
    is_sound = _is_sound(db, _PROBE)
    db.executescript(_UNDO_PROBE)
    return not is_sound


def _orphans(db: Connection, key: _Key) -> Iterable[object]:
    """Their keys' values. SQLite's own check gives only rowids, which some tables lack."""
    conditions = [*map(_IS_SET.format, key.columns)]
    if db.execute(_HAS_TABLE, (key.parent,)).fetchall():
        targets = key.targets or [name for (name,) in db.execute(_PRIMARY_KEY, (key.parent,))]
        matches = _AND.join(map(_MATCH.format, targets, key.columns))
        conditions.append(_NO_PARENT.format(quoted(key.parent), matches))
    values = _COMMA.join(map(_VALUE.format, key.columns))
    return db.execute(_ORPHANS.format(values, quoted(key.child), _AND.join(conditions)))
