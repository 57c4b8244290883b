"""Merges shorten a restore, and never change what it gives."""

import pytest

from models.defaults import ACME, ALICE
from tenure import CopyDamagedError
from tenure.copies import encoding, merges, names, snapshotter
from tenure.copies.merges import Backlog, RestoreStep, restore_steps
from tenure.copies.plan import Span
from tenure.lease.rules import ORIGIN, Position
from tests.fleet import NAME, book, seats

pytestmark = pytest.mark.spec("COPY-21")

PUT = "put_if_absent"


@pytest.fixture
def small(monkeypatch):
    monkeypatch.setattr(merges, "MIN_SEGMENTS", 2)
    monkeypatch.setattr(merges, "FAN_IN", 2)


def stored(fleet, kind="merge"):
    return [name for name in fleet.objects() if kind in name]


def fetched(replica):
    """The kind and sequence of each segment, merge or chunk fetched since this was last asked."""
    copies = [
        names.parse(c.args[0].removeprefix(f"{NAME}/")) for c in replica.calls if c[0] == "get"
    ]
    replica.calls.clear()
    return sorted(f"{c.kind.name} {c.position.sequence}" for c in copies if c.position.sequence)


def visit(replica, seats_to_book):
    tenant = replica.open()
    for seat in seats_to_book:
        tenant.run(book(seat))
    tenant.release()


def listed(position, parent, suffix=""):
    return names.parse(names.merge_name(Position(*position), 5, Position(*parent)) + suffix)


def test_a_merges_name_gives_both_of_its_ends():
    name = f"e{3:016}/merge-{9:016}-{5:016}-{2:016}-{7:016}"

    assert listed((3, 9), (2, 7)) == (names.Kind.MERGE, (3, 9), name, 0, False, (2, 7))


def test_a_route_takes_the_longest_merges_that_end_in_the_line():
    longest = listed((2, 1), (1, 1))
    listing = [
        longest,
        listed((1, 3), (1, 1)),
        listed((1, 4), (1, 1)),  # past what epoch 2 continued
        listed((2, 2), (1, 1), ".000000"),  # its manifest never came
        listed((2, 1), (2, 1)),
        listed((3, 1), (1, 1)),
        names.parse(names.segment_name(Position(2, 2))),
    ]

    assert list(restore_steps([Span(1, 1, 3), Span(2, 1, 2)], ORIGIN, listing)) == [
        RestoreStep((1, 1), names.segment_name(Position(1, 1)), 1, False),
        RestoreStep((2, 1), longest.name, 3, True),
        RestoreStep((2, 2), names.segment_name(Position(2, 2)), 1, False),
    ]


def test_fetches_and_uploads_grow_with_the_logarithm_of_the_log():
    backlog, listing, uploaded, longest = Backlog(ORIGIN), [], 0, 0
    assert (backlog.is_due(127), backlog.is_due(128)) == (False, True)

    for number in range(1, 65):
        last = 128 * number
        backlog.add_segments(127, set(range(last - 127, last)))
        assert backlog.is_due(1)
        backlog.add_segments(1, {last})
        run = backlog.next_merge()
        assert run.pages == set(range(run.parent.sequence + 1, last + 1))
        assert run.segments == len(run.pages)
        backlog.add_merge(run, Position(1, last))
        listing.append(listed((1, last), run.parent))
        uploaded += len(run.pages)
        if number in (7, 8, 9, 63, 64):
            steps = list(restore_steps([Span(1, 1, last)], ORIGIN, listing))
            assert len(steps) == sum(map(int, f"{number:o}"))
            longest = max(longest, len(steps))

    assert not backlog.is_due(127)
    assert (longest, uploaded) == (14, 56 * 128 + 7 * 1024 + 8192)


def test_runs_from_the_least_size_to_just_under_eight_times_that_are_of_one_level():
    backlog = Backlog(ORIGIN)
    for number in range(1, 8):
        backlog.add_segments(1023, set())
        backlog.add_merge(backlog.next_merge(), Position(1, 1023 * number))

    backlog.add_segments(128, set())

    assert backlog.next_merge().parent == ORIGIN


@pytest.mark.usefixtures("small")
def test_merges_span_owners_and_each_owner_carries_the_count_on(fleet, replica, tmp_path):
    for seat in "ABCDEFG":
        visit(replica, seat)
    fetched(replica)

    assert replica.open().run(seats) == list("ABCDEFG")

    assert fetched(replica) == ["MERGE 1", "MERGE 1", "SEGMENT 1"]
    assert (len(stored(fleet)), len(stored(fleet, "segment"))) == (3, 7)
    replica.export(ACME, ALICE, tmp_path / "out.db")
    assert len(fetched(replica)) == 3


@pytest.mark.usefixtures("small")
def test_one_owner_merges_again_and_again_also_after_a_fallback(fleet, replica):
    replica.open().snapshot()
    replica.open().release()
    [snapshot] = stored(fleet, "snapshot")
    fleet.copies.delete(f"{NAME}/{snapshot}")
    fleet.copies.put_if_absent(f"{NAME}/{snapshot}", b"damaged")
    tenant = replica.open()

    for seat in "ABCDEF":
        tenant.run(book(seat))
        fleet.sleep(1)

    ends = [(names.parse(name).parent, names.parse(name).position) for name in stored(fleet)]
    assert ends == [(ORIGIN, (2, 2)), (ORIGIN, (2, 4)), ((2, 4), (2, 6))]


@pytest.mark.usefixtures("small")
def test_a_chunked_merge_of_a_ledger_that_shrank_restores_exactly(fleet, replica, monkeypatch):
    monkeypatch.setattr(encoding, "PART_BYTES", 8192)
    with replica.open().connect(autocommit=True) as db:
        db.execute("create table kept as select zeroblob(14000) || 'end' as b")
        db.execute("create table gone as select zeroblob(40000)")
        db.execute("drop table gone")
        db.execute("vacuum")
    visit(replica, "AB")
    fetched(replica)

    with replica.open().transaction() as db:
        assert db.execute("pragma integrity_check").fetchall() == [("ok",)]
        assert seats(db) == ["A", "B"]
        [(pages,)] = db.execute("pragma page_count")

    assert fetched(replica) == ["MERGE 6"] * -(-pages // 2)


@pytest.mark.usefixtures("small")
@pytest.mark.parametrize("snapshot_first", [False, True])
def test_a_damaged_merge_loses_nothing(fleet, replica, snapshot_first):
    if snapshot_first:
        replica.open().snapshot()
    visit(replica, "AB")
    visit(replica, "C")
    [merge] = stored(fleet)
    fleet.copies.delete(f"{NAME}/{merge}")
    fleet.copies.put_if_absent(f"{NAME}/{merge}", b"damaged")

    visit(replica, "D")
    fetched(replica)

    assert replica.open().run(seats) == list("ABCD")
    assert fetched(replica) == ["MERGE 1"]


def test_a_damaged_segment_is_not_tried_twice(fleet, replica):
    visit(replica, "AB")
    fleet.copies.delete(f"{NAME}/{stored(fleet, 'segment')[0]}")
    fetched(replica)

    with pytest.raises(CopyDamagedError):
        replica.open()

    assert fetched(replica).count("SEGMENT 1") == 1


@pytest.mark.usefixtures("small")
def test_a_deposed_owners_merge_brings_in_nothing_that_came_late(fleet):
    old = fleet.replica(rpo=60)
    tenant = old.open()
    tenant.run(book("A"), strict=True)
    fleet.take_over().release()
    # Its lease store answers from a stale row, as nothing else lets it get as far as a merge.
    old.leases._store = _Stale(fleet.leases, old.owner)
    tenant.run(book("late"))
    fleet.sleep(1)
    assert len(stored(fleet)) == 1

    assert fleet.take_over().run(seats) == ["A"]
    assert stored(fleet) == []


class _Stale:
    def __init__(self, store, owner):
        self._store, self._owner = store, owner
        self.release = store.release

    def read(self, name):
        return type(self._store.read(name))(epoch=1, owner=self._owner)


@pytest.mark.usefixtures("small")
def test_merges_go_with_their_segments_and_start_anew_at_a_snapshot(fleet):
    replica = fleet.replica(retain=0)
    visit(replica, "AB")
    tenant = replica.open()
    for seat in "CD":
        tenant.run(book(seat))
    fleet.sleep(1)
    tenant.snapshot()
    assert len(stored(fleet)) == 2
    tenant.snapshot()
    assert stored(fleet) == []

    visit(replica, "EF")
    fetched(replica)

    assert replica.open().run(seats) == list("ABCDEF")
    assert fetched(replica) == ["MERGE 4", "SNAPSHOT 2"]


@pytest.mark.spec("ROUTE-8")
@pytest.mark.usefixtures("small")
def test_merged_segments_still_count_towards_a_snapshot(fleet, replica, monkeypatch):
    visit(replica, "ABCDEFGH")
    monkeypatch.setattr(snapshotter, "MIN_LOG_BYTES", 8 * 4096)
    visit(replica, "")
    assert stored(fleet, "snapshot") == []

    monkeypatch.setattr(snapshotter, "MIN_LOG_BYTES", 8 * 4096 - 1)
    visit(replica, "")

    assert len(stored(fleet, "snapshot")) == 1
