"""Runs a SQL script as the sqlite3 shell would, but stops at the first real error.

Some errors are expected in what SQLite's own tools print, and are worked around. Most concern
shadow tables, which is SQLite's name for the tables that a full-text, R*Tree or sqlite-vec virtual
table creates for its data. `.schema` lists them as if the script had to create them, after their
virtual table or, in a vacuumed database, before it. SQLite then refuses whichever comes second
(CLI-4).
"""

import os
import re
import sqlite3
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from tenure.errors import InvalidSourceError
from tenure.importing.database import connect, pragma, primary_code
from tenure.importing.diagnosis import (
    check_definition,
    dialect_of_misread,
    explain_failure,
    wrong_dialect,
)
from tenure.importing.sandbox import Sandbox
from tenure.importing.scanner import ScriptStatement, error_at, read_statements, read_text
from tenure.ledger.setup import ConnectionSetup
from tenure.ledger.statements import QUOTED, StatementKind, kind_of, quoted
from tenure.pages import Progress

# SQLite's own tools start a dump like this, so what follows is not in another dialect.
_DUMP_START = re.compile(r"PRAGMA\b|BEGIN TRANSACTION;", re.IGNORECASE)
# `.schema` lists SQLite's own tables, and a dump may hold statistics that this build lacks.
_IGNORED_ERRORS = re.compile(
    r"object name reserved for internal use: sqlite_(sequence|stat\d)|no such table: sqlite_stat\d"
)
# `.recover` prints this line first. It is dropped, as it allows only what is allowed here anyway.
_RECOVER_HEADER = re.compile(r"\A\.dbconfig defensive off(?=\r?\n)")
# The only way to create `sqlite_sequence` is to create a table with an AUTOINCREMENT column.
_MAKE_SEQUENCES = (
    "CREATE TABLE tenure_import (id INTEGER PRIMARY KEY AUTOINCREMENT)",
    "DROP TABLE tenure_import",
)
_ESCAPE = re.compile(r"\\(?:\\|u?([0-9a-fA-F]{4})|\+([0-9a-fA-F]{6})|U([0-9a-fA-F]{8}))")


def run_script(
    source: Path, target: Path, max_bytes: int, progress: Progress, code: ConnectionSetup
) -> None:
    with source.open("rb") as file, connect(target) as db:
        if sqlite3.sqlite_version_info < (3, 50):
            db.create_function("unistr", 1, _unistr, deterministic=True)
        code.apply(db)
        with Sandbox(db, max_bytes) as sandbox:
            _run_all(db, sandbox, read_statements(_read_with_progress(file, progress)))


def _read_with_progress(file: BinaryIO, progress: Progress) -> Iterator[str]:
    total = os.fstat(file.fileno()).st_size
    progress(0, total)
    for number, piece in enumerate(read_text(file)):
        yield piece if number else _RECOVER_HEADER.sub("", piece)
        progress(min(file.tell(), total), total)


def _run_all(db: sqlite3.Connection, sandbox: Sandbox, script: Iterable[ScriptStatement]) -> None:
    is_dump = False
    begun_at = 0
    last: ScriptStatement | None = None
    for statement in script:
        is_dump = is_dump or _DUMP_START.match(statement.sql) is not None
        if not is_dump and (dialect := dialect_of_misread(statement)):
            raise wrong_dialect(statement.line, dialect)
        check_definition(statement)
        if statement.sql in ("", ";"):
            continue
        if not db.in_transaction:
            begun_at = statement.line
        _run_one(db, sandbox, statement)
        last = statement
    if last is None:
        raise InvalidSourceError("it holds no SQL statement")
    _check_ending(db, last, begun_at)


def _run_one(db: sqlite3.Connection, sandbox: Sandbox, statement: ScriptStatement) -> None:
    """Run a statement. If its error is an expected one, skip it or run others in its place."""
    try:
        sandbox.run(statement)
    except sqlite3.Error as error:
        if primary_code(error) == sqlite3.SQLITE_IOERR:
            raise
        if str(error) == "no such table: sqlite_sequence" and not _has_sequences(db):
            # That table stays after the last AUTOINCREMENT column is dropped, so a dump may write
            # to it without creating any such column.
            instead = [*_MAKE_SEQUENCES, statement.sql]
        elif _IGNORED_ERRORS.fullmatch(str(error)) or _is_existing_shadow_table(
            db, statement, error
        ):
            return
        elif not (instead := _replace_shadow_tables(db, statement)):
            raise explain_failure(db, statement, error) from None
        for sql in instead:
            _run_one(db, sandbox, statement._replace(sql=sql))


def _has_sequences(db: sqlite3.Connection) -> bool:
    return bool(db.execute("SELECT 1 FROM sqlite_master WHERE name = 'sqlite_sequence'").fetchall())


def _check_ending(db: sqlite3.Connection, last: ScriptStatement, begun_at: int) -> None:
    """Refuse a script that ran without error but looks truncated."""
    if db.in_transaction:
        raise error_at(
            last.line,
            f"the file is truncated, as the transaction begun in line {begun_at} has no COMMIT",
        )
    kind = kind_of(last.sql)
    if kind is StatementKind.ROLLBACK:
        raise error_at(
            last.line, "the file ends in ROLLBACK, as a dump does that errors have truncated"
        )
    # The dump of an empty database creates nothing either, but it does commit.
    if kind is not StatementKind.COMMIT and pragma(db, "schema_version") == 0:
        raise error_at(
            last.line, "the file ends before it has created anything, so it may be truncated"
        )


def _unistr(text: str | None) -> str | None:
    """SQLite's `unistr()` for older versions. From 3.50 on, dumps use it for control characters."""

    def unescape(escape: re.Match[str]) -> str:
        return chr(int(escape[escape.lastindex], 16)) if escape.lastindex else "\\"

    return None if text is None else _ESCAPE.sub(unescape, text)


# This matches only the modules' exact spelling, so that an application's own table with a name
# such as `note_content` is not taken for a shadow table.
_SHADOW = re.compile(
    r"""CREATE\ TABLE\ (?:
        '(?P<fts>(?:[^']|'')+)_(?:config|content|data|docsize|idx|segdir|segments|stat)'
        | "(?P<rtree>(?:[^"]|"")+)_(?:node|parent|rowid)"
        | "(?P<vec>(?:[^"]|"")+)_(?:info|chunks|rowids|auxiliary
            | (?:vector_chunks|metadatachunks|metadatatext)\d\d)"\ ? )\(""",
    re.VERBOSE,
)
_VIRTUAL = re.compile(rf"CREATE VIRTUAL TABLE ((?:{QUOTED})+|\w+)", re.IGNORECASE)
_IS_VIRTUAL = "SELECT 1 FROM sqlite_master WHERE type = 'table' AND rootpage = 0 AND name = ?"
_TABLES = "SELECT name, sql FROM sqlite_master WHERE type = 'table' AND instr(name, ?) = 1"


def _is_existing_shadow_table(
    db: sqlite3.Connection, statement: ScriptStatement, error: sqlite3.Error
) -> bool:
    owner = _virtual_table_of(statement.sql)
    return owner is not None and str(error).endswith("already exists") and _is_virtual(db, owner)


def _replace_shadow_tables(db: sqlite3.Connection, statement: ScriptStatement) -> list[str]:
    """For a CREATE VIRTUAL TABLE that failed as its shadow tables exist, what to run instead.

    The statements drop those tables, which must be empty, and try again. For any other failure
    the list is empty.
    """
    virtual = _VIRTUAL.match(statement.sql)
    if not virtual or _is_virtual(db, owner := _unquoted(virtual[1])):
        return []
    tables = {name.decode(): sql.decode() for name, sql in db.execute(_TABLES, (owner,))}
    shadows = {quoted(name): sql for name, sql in tables.items() if _virtual_table_of(sql) == owner}
    for name in shadows:
        if db.execute(f"SELECT 1 FROM {name} LIMIT 1").fetchall():
            raise error_at(
                statement.line,
                f"this virtual table makes the table {name} for itself, but the script has"
                " already filled it; import the database file, or what sqlite3's .dump makes of it",
            ) from None
    drops = [f"DROP TABLE {name}" for name in shadows]
    # The dropped tables' own statements run again, in case the virtual table does not create all.
    return [*drops, statement.sql, *shadows.values()] if shadows else []


def _virtual_table_of(sql: str) -> str | None:
    """If `sql` creates what looks like a shadow table, the name of its virtual table."""
    if not (found := _SHADOW.match(sql)):
        return None
    return _unquoted(f"'{found['fts']}'" if found["fts"] else f'"{found["rtree"] or found["vec"]}"')


def _is_virtual(db: sqlite3.Connection, name: str) -> bool:
    return bool(db.execute(_IS_VIRTUAL, (name,)).fetchall())


def _unquoted(name: str) -> str:
    return name[1:-1].replace(name[-1] * 2, name[-1]) if name[0] in "'\"`[" else name
