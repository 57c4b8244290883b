"""Whether a database is sound, also one whose schema needs code that only its application has."""

import re
import sqlite3

from tenure.importing.database import primary_code
from tenure.importing.scanner import quoted
from tenure.ledger.callbacks import interruptible

_TABLES = "SELECT name FROM sqlite_master WHERE type = 'table' AND rootpage > 0"
_MISSING_COLLATION = re.compile(r"no such collation sequence: (.*)", re.DOTALL)
_MISSING_FUNCTION = re.compile(r"(?:no such|unknown) function: (.*?)(?:\(\))?", re.DOTALL)


def is_sound(db: sqlite3.Connection) -> bool:
    with interruptible(db):
        return _is_sound(db)


def _is_sound(db: sqlite3.Connection) -> bool:
    # A row that breaks a CHECK is the application's business, and no damage.
    db.execute("PRAGMA ignore_check_constraints = ON")
    whole = _check(db, "1")
    if whole is not None:
        return whole
    tables = [quoted(name) for (name,) in [("sqlite_master",), *db.execute(_TABLES)]]
    # All full checks come first, as a stand-in would make a later one fail.
    verdicts = {table: _check(db, table) for table in tables}
    return all(
        _has_sound_pages(db, table) if verdict is None else verdict
        for table, verdict in verdicts.items()
    )


def _check(db: sqlite3.Connection, scope: str) -> bool | None:
    """None if SQLite lacks a collation, a function or a tokenizer for the check."""
    try:
        return db.execute(f"PRAGMA integrity_check({scope})").fetchall() == [("ok",)]
    except sqlite3.OperationalError as error:
        if primary_code(error) != sqlite3.SQLITE_ERROR:
            raise
        return None


def _has_sound_pages(db: sqlite3.Connection, table: str) -> bool:
    """With stand-ins for the missing code, only what is said about the pages can be believed."""
    stubbed: set[str] = set()
    while True:
        try:
            (first_finding,) = db.execute(f"PRAGMA quick_check({table})").fetchall()[0]
        except sqlite3.OperationalError as error:
            if str(error) in stubbed or not _define_stub(db, str(error)):
                raise
            stubbed.add(str(error))
        else:
            # SQLite lists damaged pages first, under this heading.
            return not first_finding.startswith("*** in database")


def _define_stub(db: sqlite3.Connection, message: str) -> bool:
    if missing := _MISSING_COLLATION.fullmatch(message):
        db.create_collation(missing[1], lambda _left, _right: 0)
    elif missing := _MISSING_FUNCTION.fullmatch(message):
        db.create_function(missing[1], -1, lambda *_: None, deterministic=True)
    return missing is not None
