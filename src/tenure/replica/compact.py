"""Compaction, which leaves no trace of deleted rows in the ledger or its copies (OPS-12).

Deleted data can linger in full-text indexes, R-trees, the query planner's samples and unused space
in the file. Compaction clears each of those, and then replaces every stored copy.
"""

from collections.abc import Callable

from tenure.ledger.connection import Connection
from tenure.ledger.statements import quoted
from tenure.replica.commit import Commit
from tenure.replica.handle import Handle

# Virtual tables (`rootpage = 0`) are recognised by the shadow tables that hold their data, because
# the module's name can be written in many ways in CREATE VIRTUAL TABLE. FTS5 has `_data` and
# `_idx`; FTS3 and FTS4 have `_segments` and `_segdir`.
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
    """Compact the tenant through `db`, its autocommit connection. `step` is told each stage."""
    step("clearing indexes")
    for (name,) in db.execute(_FULL_TEXT_TABLES).fetchall():
        # A full-text index only marks a row as deleted, and keeps its words until 'optimize' merges
        # the index.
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

    def replace_copies() -> None:
        # Until a checkpoint, the main file and the WAL still hold the old pages.
        handle.snapshots.run_between(Commit(handle, strict=False).checkpoint)
        # A prune always keeps the two newest snapshots, so both must be taken after the VACUUM.
        step("storing the first snapshot")
        handle.snapshots.take()
        step("storing the second snapshot, and deleting the history")
        handle.snapshots.take_and_erase()

    handle.run_in_flight(replace_copies)


def _clear_unused_cells(db: Connection, name: str) -> None:
    """Zero each R-tree node past its last cell, where deleted entries survive even a VACUUM."""

    def columns(table: str) -> int:
        return len(db.execute(f"SELECT * FROM main.{quoted(table)} LIMIT 0").description or ())

    # Leave a damaged R-tree alone, because its nodes may not have the layout assumed below.
    if db.execute("SELECT rtreecheck('main', ?) = 'ok'", (name,)).fetchall() != [(1,)]:
        return
    # A cell is an 8-byte id and 4 bytes for each coordinate. Every column but the id and the
    # auxiliary ones is a coordinate. The `_rowid` table has the auxiliary ones, after two columns
    # of its own.
    auxiliary = columns(f"{name}_rowid") - 2
    cell_bytes = 8 + 4 * (columns(name) - 1 - auxiliary)
    nodes = quoted(f"{name}_node")
    for number, data in db.execute(f"SELECT nodeno, data FROM main.{nodes}").fetchall():
        # A node is two bytes of depth, two bytes that count its cells, and then the cells.
        used = 4 + int.from_bytes(data[2:4]) * cell_bytes
        if any(data[used:]):
            cleared = data[:used].ljust(len(data), b"\0")
            db.execute(f"UPDATE main.{nodes} SET data = ? WHERE nodeno = ?", (cleared, number))
