"""Checks a database for damage, even if its schema needs code that only its application has.

`PRAGMA integrity_check` fails when an index or a column uses a collation or a function that is not
defined. Then each table is checked by itself, and one that needs such code gets a weaker check of
its pages alone, with stubs in place of the code. A warning says what was missing, and how to supply
it.
"""

import logging
import re
import sqlite3

from tenure.calls import is_interrupt
from tenure.importing.database import primary_code
from tenure.importing.diagnosis import MISSING_CODE, USE_SETUP
from tenure.ledger.callbacks import CatchingConnection, interruptible
from tenure.ledger.statements import quoted

OR_SETUP_DIFFERS = "; or else setup's collations or functions are not those that built its indexes"

_log = logging.getLogger("tenure")

_TABLES = "SELECT name FROM sqlite_master WHERE type = 'table' AND rootpage > 0"
_VIRTUAL_TABLES = "SELECT name FROM sqlite_master WHERE type = 'table' AND rootpage = 0"
_FUNCTION_RAISED = "user-defined function raised exception"
_MISSING_COLLATION = re.compile(r"no such collation sequence: (.*)", re.DOTALL)
_MISSING_FUNCTION = re.compile(r"(?:no such|unknown) function: (.*?)(?:\(\))?", re.DOTALL)


def is_sound(db: CatchingConnection, name: str) -> bool:
    """Whether the database shows no damage. `name` is what a warning calls it.

    The application's code once took every row of its indexes. So if it raises now, that is damage.
    """
    errors: list[str] = []
    try:
        with interruptible(db):
            if not _is_sound(db, errors):
                return False
            # `integrity_check` passes over a virtual table whose module is missing.
            for (table,) in db.execute(_VIRTUAL_TABLES).fetchall():
                _try(db, f"PRAGMA table_info({quoted(table)})", errors)
    except Exception as error:
        if is_interrupt(error) or isinstance(error, sqlite3.Error | MemoryError):
            raise
        return False  # a collation raised
    if errors:
        missing = {" ".join(found.groups()) for found in map(MISSING_CODE.match, errors) if found}
        lack = ", ".join(sorted(missing)) or "way to run a part of its schema"
        _log.warning("%s was checked only in part, as SQLite has no %s; %s", name, lack, USE_SETUP)
    return True


def _is_sound(db: sqlite3.Connection, errors: list[str]) -> bool:
    # A row that breaks a CHECK is the application's business, and no damage.
    db.execute("PRAGMA ignore_check_constraints = ON")
    whole = _check(db, "1", errors)
    if whole is not None:
        return whole
    tables = [quoted(name) for (name,) in [("sqlite_master",), *db.execute(_TABLES)]]
    # All full checks come first, since a stub would make a later one fail.
    verdicts = {table: _check(db, table, errors) for table in tables}
    return all(
        _has_sound_pages(db, table, errors) if verdict is None else verdict
        for table, verdict in verdicts.items()
    )


def _check(db: sqlite3.Connection, scope: str, errors: list[str]) -> bool | None:
    """Whether the full check passes, or None if it needs code that SQLite lacks.

    `scope` is a quoted table, or the number of findings at which a check of all tables stops.
    """
    for _ in range(2):  # a signal's exception in a function looks the same, but comes only once
        findings = _try(db, f"PRAGMA integrity_check({scope})", errors)
        if findings is not None:
            return findings == [("ok",)]
        if errors[-1] != _FUNCTION_RAISED:
            return None
        errors.pop()
    return False


def _try(db: sqlite3.Connection, sql: str, errors: list[str]) -> list[object] | None:
    """The statement's rows. If SQLite cannot run it, None, and the reason is added to `errors`."""
    try:
        return db.execute(sql).fetchall()
    except sqlite3.OperationalError as error:
        if primary_code(error) != sqlite3.SQLITE_ERROR:
            raise
        errors.append(str(error))
        return None


def _has_sound_pages(db: sqlite3.Connection, table: str, errors: list[str]) -> bool:
    """Check a table's pages only. Stubs give wrong values, so other findings mean nothing."""
    stubbed: set[str] = set()
    while True:
        try:
            (first_finding,) = db.execute(f"PRAGMA quick_check({table})").fetchall()[0]
        except sqlite3.OperationalError as error:
            if str(error) in stubbed or not _define_stub(db, str(error)):
                raise
            stubbed.add(str(error))
            errors.append(str(error))
        else:
            # SQLite lists damaged pages first, under this heading.
            return not first_finding.startswith("*** in database")


def _define_stub(db: sqlite3.Connection, message: str) -> bool:
    """Define the collation or function that `message` says is missing. False if it names none."""
    if missing := _MISSING_COLLATION.fullmatch(message):
        db.create_collation(missing[1], lambda _left, _right: 0)
    elif missing := _MISSING_FUNCTION.fullmatch(message):
        db.create_function(missing[1], -1, lambda *_: None, deterministic=True)
    return missing is not None
