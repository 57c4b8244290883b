"""OPS-12: leaving no trace of deleted rows in the ledger or its copies."""

from collections.abc import Callable

from tenure.ledger.connection import Connection
from tenure.ledger.statements import quoted
from tenure.replica.handle import Handle

# Found by the two tables that hold an index, as a module's name can be written in many ways.
_FULL_TEXT_TABLES = """
    SELECT name FROM main.sqlite_master AS owner
    WHERE type = 'table' AND rootpage = 0 AND 2 <= (
        SELECT count(*) FROM main.sqlite_master WHERE name IN (
            owner.name || '_data', owner.name || '_idx',
            owner.name || '_segments', owner.name || '_segdir'))"""
_R_TREES = """
    SELECT name FROM main.sqlite_master AS owner
    WHERE type = 'table' AND rootpage = 0 AND 3 = (
        SELECT count(*) FROM main.sqlite_master WHERE name IN (
            owner.name || '_node', owner.name || '_rowid', owner.name || '_parent'))"""


def compact(handle: Handle, db: Connection, step: Callable[[str], None] = lambda _: None) -> None:
    """`db` is a connection of that handle's that commits each statement."""
    step("clearing indexes")
    for (name,) in db.execute(_FULL_TEXT_TABLES).fetchall():
        # An index only notes a deletion, and keeps the words until its parts are merged.
        table = quoted(name)
        db.execute(f"INSERT INTO main.{table} ({table}) VALUES ('optimize')")
    for (name,) in db.execute(_R_TREES).fetchall():
        db.execute("BEGIN")
        _clear_unused_cells(db, name)
        db.execute("COMMIT")
    if db.execute("SELECT 1 FROM main.sqlite_master WHERE name = 'sqlite_stat4'").fetchall():
        db.execute("ANALYZE main")  # the planner's samples are copies of rows
    step("rewriting the ledger")
    db.execute("VACUUM")
    handle.admit()
    try:
        step("storing the first snapshot")
        handle.snapshots.take()
        step("storing the second snapshot, and deleting the history")
        handle.snapshots.take(retain_ms=0)
    finally:
        handle.leave()


def _clear_unused_cells(db: Connection, name: str) -> None:
    """An R-tree's node keeps deleted ids and coordinates past its last cell, even in a vacuum."""

    def columns(table: str) -> int:
        return len(db.execute(f"SELECT * FROM main.{quoted(table)} LIMIT 0").description or ())

    # Only then is the layout below certain.
    if db.execute("SELECT rtreecheck('main', ?) = 'ok'", (name,)).fetchall() != [(1,)]:
        return
    auxiliary = columns(f"{name}_rowid") - 2
    cell_bytes = 8 + 4 * (columns(name) - 1 - auxiliary)
    nodes = quoted(f"{name}_node")
    for number, data in db.execute(f"SELECT nodeno, data FROM main.{nodes}").fetchall():
        # Two bytes of depth, two that count the cells, and the cells.
        used = 4 + int.from_bytes(data[2:4]) * cell_bytes
        if any(data[used:]):
            cleared = data[:used].ljust(len(data), b"\0")
            db.execute(f"UPDATE main.{nodes} SET data = ? WHERE nodeno = ?", (cleared, number))
