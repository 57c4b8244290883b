"""The SQL that clients run. One write changes several pages, so that a torn write shows."""

import sqlite3
from contextlib import closing
from pathlib import Path

from models.simulation.ledger_reference import LedgerState, SpecViolation, demand, show

_SCHEMA = (
    "create table entry (label text, padding text)",
    "create table summary (labels text, ballast blob)",
)
_CORRUPT = sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB
_PADDING = 400
_BALLAST_BYTES = 5000


def append(db, state: LedgerState, label: str) -> None:
    if not state:
        for sql in _SCHEMA:
            db.execute(sql)
    db.execute("insert into entry values (?, ?)", (label, label * _PADDING))
    db.execute("delete from summary")
    # Pages are freed and used again, and a VACUUM has some to cut off.
    ballast = len(state) % 3 * _BALLAST_BYTES
    db.execute("insert into summary values (?, zeroblob(?))", (show((*state, label)), ballast))


def read(db) -> LedgerState:
    """The ledger's state. Raises a violation if the file is corrupt or a write is torn."""
    try:
        return _read(db)
    except sqlite3.DatabaseError as error:
        if getattr(error, "sqlite_errorcode", None) in _CORRUPT:
            raise SpecViolation("LEDGER-1", f"the ledger is corrupt: {error}") from error
        raise


def glance(db) -> LedgerState:
    """The ledger's state, with none of the checks that make `read` slow."""
    if not db.execute("select 1 from sqlite_master").fetchall():
        return ()
    return tuple(label for (label,) in db.execute("select label from entry order by rowid"))


def _read(db) -> LedgerState:
    [(verdict,), *_] = db.execute("pragma integrity_check").fetchall()
    demand(verdict == "ok", "LEDGER-1", f"the ledger is corrupt: {verdict}")
    if not db.execute("select 1 from sqlite_master").fetchall():
        return ()
    rows = db.execute("select label, padding from entry order by rowid").fetchall()
    state = tuple(label for label, _ in rows)
    summary = db.execute("select labels from summary").fetchall()
    whole = summary == [(show(state),)] and all(pad == label * _PADDING for label, pad in rows)
    demand(whole, "COPY-6", f"a write is torn: {show(state)} beside {summary}")
    return state


def make_file(path: Path, label: str) -> None:
    with closing(sqlite3.connect(path)) as db, db:
        append(db, (), label)


def read_image(image: bytes) -> LedgerState:
    if not image:
        return ()
    with closing(sqlite3.connect(":memory:")) as db:
        # A database in memory cannot have a WAL, so the header must say that it has none.
        db.deserialize(image[:18] + b"\1\1" + image[20:])
        return read(db)


def read_file(path: Path) -> LedgerState:
    with closing(sqlite3.connect(path)) as db:
        return read(db)
