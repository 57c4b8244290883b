"""OPS-2, against a record of what the owners read from their live ledgers."""

import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path
from unittest.mock import patch

import pytest
from hypothesis import Phase, given
from hypothesis import strategies as st

from models.defaults import TTL
from models.hypothesis_settings import quick
from tenure import UsageError, operations
from tenure.copies import packs
from tests.copies.support import EditableLeases, UnorderedCopies, ledger_file
from tests.fleet import Fleet, book
from tests.operations.support import IDS, at

RETAIN = 100
MOVES = ["write"] * 4 + ["snapshot", "wait"] * 2 + ["shrink", "handoff", "crash", "import"]
STEPS = st.tuples(st.sampled_from([*MOVES, "rollback", "rollback"]), st.integers(0, 99))


def content(db):
    tables = [name for (name,) in db.execute("select name from sqlite_master where type = 'table'")]
    return {name: db.execute(f"select rowid, * from {name}").fetchall() for name in tables}


class Story:
    def __init__(self, folder):
        self.folder = folder
        with (
            patch("tests.fleet.open_lease_store", lambda _, runtime: EditableLeases(runtime)),
            patch("tests.fleet.open_copy_store", lambda _, runtime: UnorderedCopies()),
        ):
            self.fleet = Fleet(folder / "fleet")
        self.replica = self.fleet.replica(retain=RETAIN, ttl=10 * TTL)
        self.tenant = self.replica.open()
        self.sequence = 0
        self.live = {(0, 0): {}, (1, 0): {}}
        """By position, what the owner read there."""
        self.since = [(0, (0, 0))]
        """When each position became the live one."""

    def play(self, move, number):
        self.fleet.sleep(1)
        if move == "write":
            self.tenant.run(book(f"{self.fleet.world.now} {'x' * number * 50}"))
            self.note_flush()
        elif move == "shrink":
            with closing(self.tenant.connect(autocommit=True)) as db:
                db.execute("vacuum")
            self.note_flush()
        elif move == "snapshot":
            self.tenant.snapshot()
        elif move == "wait":
            self.fleet.sleep(number)
        else:
            self.change_owner(move, number)

    def change_owner(self, move, number):
        if move == "crash":
            self.tenant.abandon()
            self.fleet.let_the_store_clock_pass(10 * TTL)
        else:
            self.tenant.release()
        if move == "import":
            path = ledger_file(self.folder, f"i{len(self.since)}", page_size=1024)
            self.replica.import_ledger(*IDS, path, replace=True)
        elif move == "rollback":
            target = self.offered()[number % len(self.offered())]
            operations.rollback(self.replica, *IDS, target)
        fresh = self.fleet.row().epoch, 0
        self.tenant, self.sequence = self.replica.open(), 0
        self.live[self.tenant.epoch, 0] = self.tenant.run(content)
        if move in ("import", "rollback"):
            self.note(fresh)
        assert move != "rollback" or self.live[fresh] == self.live[target]

    def note_flush(self):
        self.sequence += 1
        self.note((self.tenant.epoch, self.sequence))

    def note(self, position):
        self.live[position] = self.tenant.run(content)
        self.since.append((self.fleet.world.now, position))

    def offered(self):
        found = set()
        for period in operations.history(self.replica, *IDS).periods:
            found |= {snapshot.position for snapshot in period.snapshots}
            for (epoch, first), (_, last) in ((a.position, b.position) for a, b in period.epochs):
                found |= {(epoch, sequence) for sequence in range(first, last + 1)}
        return sorted(found)

    def export(self, when):
        self.replica.export(*IDS, self.folder / "out.db", at=when, replace=True)
        with closing(sqlite3.connect(self.folder / "out.db")) as db:
            assert db.execute("pragma integrity_check").fetchall() == [("ok",)]
            return content(db)

    def check(self):
        offered, now = self.offered(), self.fleet.world.now
        for position in offered:
            assert self.export(position) == self.live[position]
        for (began, position), (ended, _) in zip(
            self.since, [*self.since[1:], (now + 0.5, None)], strict=True
        ):
            if (last_moment := max(began, ended - 0.5)) >= now - RETAIN:
                found = operations.locate(self.replica, *IDS, at(last_moment)).position
                assert self.live[found] == self.live[position]
            elif position not in offered:
                with pytest.raises(UsageError):
                    self.export(position)
        assert [each.problems for each in operations.verify(self.replica)] == [()]


def tell(steps):
    with (
        tempfile.TemporaryDirectory() as folder,
        patch.multiple(packs, MIN_SEGMENTS=2, PACK_SEGMENTS=3),
    ):
        story = Story(Path(folder))
        with closing(story.fleet):
            for step in steps:
                story.play(*step)
            story.check()


@pytest.mark.spec("OPS-1", "OPS-2", "OPS-3", "OPS-5", "OPS-7")
@quick(max_examples=6, phases=[Phase.generate])
@given(st.lists(STEPS, min_size=12, max_size=25))
def test_every_retained_position_exports_the_ledger_that_was_live_then(steps):
    tell(steps)


@pytest.mark.slow
@pytest.mark.spec("OPS-1", "OPS-2", "OPS-3", "OPS-5", "OPS-7")
@quick(max_examples=150, phases=[Phase.generate])
@given(st.lists(STEPS, min_size=20, max_size=50))
def test_and_so_in_longer_stories(steps):
    tell(steps)
