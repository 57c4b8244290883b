"""Shadow tables: those that a full-text or R*Tree virtual table makes for itself.

`.schema` lists them as if the script had to make them, after their virtual table or, once the
database has been vacuumed, before it. SQLite then refuses whichever comes second.
"""

import re
import sqlite3

from tenure.importing.diagnosis import at
from tenure.importing.scanner import QUOTED, Statement, quoted

# Exactly as SQLite spells them, so that an application's own `note_content` is not taken for one.
_SHADOW = re.compile(
    r"""CREATE\ TABLE\ (?:
        '(?P<fts>(?:[^']|'')+)_(?:config|content|data|docsize|idx|segdir|segments|stat)'
        | "(?P<rtree>(?:[^"]|"")+)_(?:node|parent|rowid)" )\(""",
    re.VERBOSE,
)
_VIRTUAL = re.compile(rf"CREATE VIRTUAL TABLE ((?:{QUOTED})+|\w+)", re.IGNORECASE)
_IS_VIRTUAL = "SELECT 1 FROM sqlite_master WHERE type = 'table' AND rootpage = 0 AND name = ?"
_TABLES = "SELECT name, sql FROM sqlite_master WHERE type = 'table' AND instr(name, ?) = 1"


def is_made_already(db: sqlite3.Connection, statement: Statement, error: sqlite3.Error) -> bool:
    owner = _owner_of(statement.sql)
    return owner is not None and str(error).endswith("already exists") and _is_virtual(db, owner)


def way_around(db: sqlite3.Connection, statement: Statement) -> list[str]:
    """The statements that do what a failed one meant, if its shadow tables were in its way."""
    virtual = _VIRTUAL.match(statement.sql)
    if not virtual or _is_virtual(db, owner := _unquoted(virtual[1])):
        return []
    tables = {name.decode(): sql.decode() for name, sql in db.execute(_TABLES, (owner,))}
    shadows = {quoted(name): sql for name, sql in tables.items() if _owner_of(sql) == owner}
    for name in shadows:
        if db.execute(f"SELECT 1 FROM {name} LIMIT 1").fetchall():
            raise at(
                statement.line,
                f"this virtual table makes the table {name} for itself, but the script has"
                " already filled it; import the database file, or what sqlite3's .dump makes of it",
            ) from None
    drops = [f"DROP TABLE {name}" for name in shadows]
    # Their own statements run again, in case the virtual table does not make them all.
    return [*drops, statement.sql, *shadows.values()] if shadows else []


def _owner_of(sql: str) -> str | None:
    """The virtual table, if this statement makes what looks like one's shadow table."""
    if not (found := _SHADOW.match(sql)):
        return None
    return _unquoted(f"'{found['fts']}'" if found["fts"] else f'"{found["rtree"]}"')


def _is_virtual(db: sqlite3.Connection, name: str) -> bool:
    return bool(db.execute(_IS_VIRTUAL, (name,)).fetchall())


def _unquoted(name: str) -> str:
    return name[1:-1].replace(name[-1] * 2, name[-1]) if name[0] in "'\"`[" else name
