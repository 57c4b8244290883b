"""Starting a fresh timeline from a restored ledger, as a rollback and a recovery do."""

import sqlite3
from contextlib import closing
from pathlib import Path

from tenure.calls import as_tenure_error
from tenure.copies.plan import KEPT_SNAPSHOTS, Branch, HistoryTree, Snapshot, Timeline
from tenure.copies.vault import Opening
from tenure.errors import OutcomeUnknownError
from tenure.lease.rules import Position
from tenure.operations.desk import Desk
from tenure.pages import Image, Progress
from tenure.replica.workdir import with_image


def start_afresh(replica: Desk, opening: Opening, path: Path, progress: Progress) -> None:
    """OPS-5: make the file at `path` the ledger, and keep the timeline that it replaces as a branch."""
    start = opening.start
    own = Position(opening.grant.lease.epoch, 0)
    # Two, and in this epoch: a deposed owner's late prune may take any older one to fall back to.
    snapshots = tuple(Snapshot(own, start.time_ms + number) for number in range(KEPT_SNAPSHOTS))

    def store(image: Image) -> None:
        for snapshot in snapshots:
            # With itself for a parent, no segment of another timeline can be applied to it.
            opening.sealed.put_snapshot(snapshot, own, image, progress)

    if not path.stat().st_size:
        _write_first_page(path)
    with_image(path, store)
    branches = (*start.history.branches, Branch(start.history.timeline, start.time_ms))
    try:
        replica.begin(opening, HistoryTree(Timeline(snapshots), branches))
    except Exception as error:
        raise OutcomeUnknownError(
            "it took effect whole or not at all; see `tenure history`, or run it again:"
            f" {as_tenure_error(error)}"
        ) from error


def _write_first_page(path: Path) -> None:
    """A snapshot of no pages would have no manifest."""
    with closing(sqlite3.connect(path)) as db:
        db.execute("PRAGMA user_version = 0")
