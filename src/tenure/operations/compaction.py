"""OPS-12: leaving no trace of deleted rows in the ledger or its copies."""

from tenure.ledger.connection import Connection
from tenure.replica.handle import Handle

# Found by the two tables that hold an index, as a module's name can be written in many ways.
_FULL_TEXT_TABLES = """
    SELECT name FROM main.sqlite_master AS owner
    WHERE type = 'table' AND rootpage = 0 AND 2 <= (
        SELECT count(*) FROM main.sqlite_master WHERE name IN (
            owner.name || '_data', owner.name || '_idx',
            owner.name || '_segments', owner.name || '_segdir'))"""


def compact(handle: Handle, db: Connection) -> None:
    """`db` is a connection of that handle's that commits each statement."""
    for (name,) in db.execute(_FULL_TEXT_TABLES).fetchall():
        # An index only notes a deletion, and keeps the words until its parts are merged.
        table = '"' + name.replace('"', '""') + '"'
        db.execute(f"INSERT INTO main.{table} ({table}) VALUES ('optimize')")
    if db.execute("SELECT 1 FROM main.sqlite_master WHERE name = 'sqlite_stat4'").fetchall():
        db.execute("ANALYZE main")  # the planner's samples are copies of rows
    db.execute("VACUUM")
    handle.admit()
    try:
        handle.snapshots.take()
        handle.snapshots.take(retain_ms=0)
    finally:
        handle.door.dismiss()
