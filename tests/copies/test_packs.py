"""Packs replace runs of segments, and never change what a restore gives."""

import os

import pytest

from models import format_reader
from models.defaults import ACME, ALICE, KEY
from tenure import (
    CopyDamagedError,
    LeaseLostError,
    StoreMismatchError,
    StoreUnavailableError,
    TenantLease,
)
from tenure.copies import encoding, names, packs
from tenure.copies.objects import TenantObjects
from tenure.copies.packs import Packer
from tenure.copies.plan import PackIndex, Snapshot, Span, holes
from tenure.copies.sealed import SealedObjects
from tenure.copies.steps import FETCH_COST, restore_steps
from tenure.ids import TenantKey
from tenure.lease.rules import ORIGIN, LeaseRecord, Position
from tenure.pages import Changes, Image, no_progress
from tenure.tenant import handle_of
from tests.copies.support import (
    PAGE,
    PREFIX,
    SNAPSHOT,
    base_of,
    deaths,
    exported,
    flip,
    refusal,
    sent,
    serve,
    stored,
    whole,
    write,
)
from tests.fleet import collect, pack_early, seats

pytestmark = pytest.mark.spec("COPY-21")

PUT = "put_if_absent"


@pytest.fixture(autouse=True)
def _early(monkeypatch):
    pack_early(monkeypatch, 2)


def merge(position, parent, suffix=""):
    name = "e{:016}/merge-{:016}-{:016}-{:016}-{:016}".format(*position, 5, *parent)
    return names.parse(name + suffix)


def pack(epoch, first, last):
    return names.parse(names.pack_name(Position(epoch, last), first))


# What a restore fetches.


@pytest.mark.spec("COPY-20")
def test_a_restore_takes_the_longest_merges_that_end_in_its_history():
    longest = merge((2, 1), (1, 1))
    listing = [
        longest,
        merge((1, 3), (1, 1)),
        merge((1, 4), (1, 1)),  # past what epoch 2 continued
        merge((2, 2), (1, 1), ".000000"),  # its manifest never came
        merge((2, 1), (2, 1)),
        merge((3, 1), (1, 1)),
        names.parse(names.segment_name(Position(2, 2))),
    ]

    steps = restore_steps([Span(1, 1, 3), Span(2, 1, 2)], ORIGIN, listing)

    assert list(steps) == [((1, 1), 1, None), ((2, 1), 3, longest), ((2, 2), 1, None)]


@pytest.mark.spec("COPY-20")
def test_a_merge_may_span_epochs_and_stands_in_for_its_segments(fleet, replica, tmp_path):
    for seat in "ABC":
        serve(fleet, seat)
    key, heard = base_of(fleet, 3).data_key, []
    sealed = SealedObjects(TenantObjects(fleet.copies, TenantKey(ACME, ALICE)), key)
    content = encoding.summarize(sealed.get_segment(Position(epoch, 1)) for epoch in (1, 2, 3))
    name = PREFIX + merge((3, 1), ORIGIN).name
    fleet.copies.objects[name] = encoding.seal(key, name, content)
    fleet.copies.delete(whole(fleet, "2/segment-1"))

    assert exported(replica, tmp_path, progress=lambda *told: heard.append(told)) == list("ABC")
    assert heard == [(3 * PAGE, 3 * PAGE)]


@pytest.mark.spec("COPY-27")
def test_a_file_that_lacks_the_last_copys_checksum_is_refused(fleet, replica, tenant):
    write(tenant, "A")
    handle_of(tenant).ledger.correct_checksum(1)
    write(tenant, "B")
    tenant.release()
    collect(tenant)

    told = refusal(fleet, CopyDamagedError)

    assert f"{PREFIX}e{1:016}/segment-{2:016} has another ledger's checksum;" in told


@pytest.mark.spec("COPY-27")
@pytest.mark.usefixtures("small_parts")
def test_a_snapshot_with_a_wrong_checksum_takes_its_chunks_back(fleet, tenant):
    write(tenant, "A")
    handle_of(tenant).ledger.correct_checksum(1)

    tenant.snapshot()

    assert stored(fleet).count("1/snapshot-1.0") == stored(fleet).count("1/snapshot-1") == 2


def test_a_restore_takes_the_summary_of_each_pack_that_it_needs_whole():
    listing = [pack(1, 1, 2), pack(1, 3, 5), pack(2, 1, 2), pack(2, 3, 4)]

    steps = restore_steps([Span(1, 2, 5), Span(2, 1, 3)], Position(1, 1), listing)

    assert list(steps) == [
        ((1, 2), 1, None),
        ((1, 5), 3, listing[1]),
        ((2, 2), 2, listing[2]),
        ((2, 3), 1, None),
    ]


def test_a_pack_holds_the_segments_from_its_first_to_its_last():
    index = PackIndex([pack(2, 3, 4), merge((2, 2), (2, 0)), pack(1, 1, 2)])

    found = [index.holding(Position(epoch, n)) for epoch in (1, 2) for n in range(1, 6)]

    assert found == [*[pack(1, 1, 2)] * 2, *[None] * 5, *[pack(2, 3, 4)] * 2, None]


def test_a_hole_is_a_segment_that_is_neither_listed_nor_in_a_pack():
    segment = names.segment_name(Position(1, 5))
    others = [merge((1, 4), ORIGIN), names.parse(names.chunk_name(segment, 0))]
    listing = [pack(1, 2, 3), pack(1, 6, 7), pack(2, 1, 2), pack(2, 7, 9), *others]

    found = holes([Span(1, 1, 8), Span(2, 2, 3)], listing)

    assert list(found) == [(1, 1), (1, 4), (1, 5), (1, 8), (2, 3)]


# The packer, driven directly with made-up pages.


class Runs:
    def __init__(self, replica):
        self.lease = TenantLease(replica.leases, ACME, ALICE, ttl=600, runtime=replica.runtime)
        self.lease.acquire()
        self.sealed = SealedObjects(TenantObjects(replica.copies, TenantKey(ACME, ALICE)), KEY)
        self.packer = Packer(self.sealed, self.lease, replica.runtime, 5)
        self.sequence = 0
        replica.calls.clear()

    def add(self, *numbers, page=bytes(PAGE)):
        """Flush a segment of these pages. Returns how many bytes its manifest has."""
        self.sequence += 1
        changes = Changes(dict.fromkeys(numbers, page), PAGE, 99, 0, {})
        segment = self.sealed.seal_segment(Position(1, self.sequence), ORIGIN, 0, changes)
        list(segment.unsent())
        for _ in range(2):  # as after an interrupt
            self.packer.add(self.sequence, changes, segment)
        return len(segment.manifest())

    def add_small(self, count):
        for _ in range(count):
            self.add(1)

    def taken(self, is_last_chance=True):
        is_due, runs = self.packer.is_due(is_last_chance), self.packer.take_runs(is_last_chance)
        assert is_due == bool(runs)
        return [(run.first, run.first + len(run.segments) - 1) for run in runs]


@pytest.fixture
def runs(replica):
    return Runs(replica)


def test_a_run_is_due_once_it_is_long_or_at_the_last_chance(runs, monkeypatch):
    monkeypatch.setattr(packs, "PACK_SEGMENTS", 3)
    for is_last_chance, due in (True, []), (False, []), (False, [(1, 3)]), (True, [(1, 3)]):
        runs.add_small(1)
        assert runs.taken(is_last_chance) == due
    runs.packer.store(*runs.packer.take_runs(False))
    runs.add_small(1)

    assert runs.taken() == [(4, 5)]


def test_a_run_ends_at_a_snapshot_even_if_its_segments_are_flushed_after_the_cut(runs):
    runs.add_small(1)
    runs.packer.cut(3)
    runs.add_small(4)
    runs.packer.cut(5)
    runs.add_small(1)
    runs.packer.cut(6)
    runs.add_small(2)

    assert runs.taken() == [(1, 3), (4, 5), (7, 8)]


def test_a_run_ends_at_each_of_two_snapshots_in_a_row(runs):
    runs.add_small(2)
    for sequence in 2, 2, 4:
        runs.packer.cut(sequence)
    runs.add_small(4)

    assert runs.taken() == [(1, 2), (3, 4), (5, 6)]


@pytest.mark.parametrize(("excess", "expected"), [(0, [(1, 5)]), (1, [(1, 2), (4, 5)])])
def test_a_large_segment_is_in_no_run(runs, monkeypatch, excess, expected):
    page = os.urandom(PAGE)
    size = len(runs.sealed.seal_segment(Position(1, 3), ORIGIN, 0, changes_of(page)).manifest())
    monkeypatch.setattr(packs, "MAX_SEGMENT_BYTES", size - excess)
    runs.add_small(2)
    runs.add(1, page=page)
    runs.add_small(2)

    assert runs.taken() == expected


def changes_of(page):
    return Changes({1: page}, PAGE, 99, 0, {})


@pytest.mark.spec("ROUTE-8")
@pytest.mark.usefixtures("small_parts")
def test_a_chunked_segment_is_in_no_run_and_each_of_its_objects_counts(runs):
    sizes = runs.add(1) + runs.add(1, 2, 3) + runs.add(1)

    assert runs.taken() == []
    assert runs.packer.cost == 5 + sizes + 4 * FETCH_COST + 5 * PAGE


def test_a_run_ends_once_it_is_full_of_bytes_or_of_pages(runs, monkeypatch):
    monkeypatch.setattr(packs, "MAX_STORED_BYTES", runs.add(1) + runs.add(1))
    runs.add(1)
    monkeypatch.setattr(packs, "MAX_STORED_BYTES", 1 << 20)
    monkeypatch.setattr(packs, "MAX_PAGE_BYTES", 3 * PAGE)
    for number in 2, 2, 3, 4, 5:
        runs.add(number)

    assert runs.taken() == [(1, 2), (3, 6), (7, 8)]


def test_only_the_newest_runs_wait_to_be_stored(runs):
    for turn in range(2):
        for _ in range(packs.MAX_RUNS + 2):
            runs.add_small(2)
            taken = runs.taken()
        assert (len(taken), taken[-1][1]) == (packs.MAX_RUNS, runs.sequence), turn
        runs.packer.store(runs.packer.take_runs(True)[0])
        runs.packer.discard_through(ORIGIN)


@pytest.mark.spec("OPS-12")
@pytest.mark.parametrize(
    ("snapshot", "left"),
    [((1, 0), [(1, 2), (3, 4), (5, 7)]), ((1, 1), [(3, 4), (5, 7)]), ((1, 5), [(7, 8)])],
)
def test_runs_that_a_prune_has_deleted_are_never_packed(runs, snapshot, left):
    for count in 2, 2:
        runs.add_small(count)
        runs.taken()
    runs.add_small(2)

    runs.packer.discard_through(Position(*snapshot))

    runs.add_small(left[-1][1] - 6)
    assert runs.taken() == left


@pytest.mark.spec("ROUTE-8")
def test_a_run_costs_one_fetch_its_bytes_and_each_page_once(runs):
    assert runs.packer.cost == 5
    sizes = runs.add(1, 2) + runs.add(2, 3)
    assert runs.packer.cost == 5 + FETCH_COST + sizes + 3 * PAGE

    runs.packer.cut(3)
    runs.add(4)
    sizes = runs.add(1) + runs.add(1)
    runs.packer.cover()

    assert runs.packer.cost == FETCH_COST + sizes + PAGE


def test_a_pack_is_stored_and_confirmed_before_its_segments_may_go(replica, runs):
    runs.add_small(2)
    runs.taken()
    runs.add_small(2)
    _, run = runs.packer.take_runs(True)

    spare = runs.packer.store(run)

    assert sent(replica) == ["put 1/notice", "put 1/pack-4-3", "read"]
    assert spare == [names.parse(names.segment_name(Position(1, n))) for n in (3, 4)]
    assert runs.taken() == [(1, 2)]


def test_a_deposed_owner_may_delete_nothing_for_its_pack(fleet, runs):
    runs.add_small(2)
    fleet.leases.set_row(LeaseRecord(epoch=2))

    with pytest.raises(LeaseLostError):
        runs.packer.store(*runs.packer.take_runs(True))


@pytest.mark.spec("COPY-2")
def test_a_retry_sends_the_same_bytes(replica, runs):
    runs.add_small(2)
    replica.leases.fail("read", times=2)
    with pytest.raises(StoreUnavailableError):
        runs.packer.store(*runs.packer.take_runs(True))

    [run] = runs.packer.take_runs(True)
    assert runs.packer.store(run) == runs.packer.store(run) != []


# With real routers.


def test_an_open_fetches_one_object_for_each_run(fleet, replica):
    serve(fleet, "1A", "1B", "1C")
    serve(fleet, "2A", "2B")
    assert stored(fleet) == ["1/base", "1/pack-3-1", "2/base", "2/pack-2-1"]

    assert replica.open().run(seats) == ["1A", "1B", "1C", "2A", "2B"]

    fetched = [call for call in sent(replica) if call.startswith("get")]
    assert fetched == ["get 2/base", "get 1/pack-3-1", "get 2/pack-2-1"]


@pytest.mark.spec("ROUTE-8")
def test_an_open_counts_what_it_fetched_and_applied(fleet, replica):
    serve(fleet, "1A", "1B")
    serve(fleet, "2A")

    packer = handle_of(replica.open()).snapshots._snapshotter.packer

    sizes = sum(len(fleet.copies.get(whole(fleet, name))) for name in ("1/pack-2-1", "2/segment-1"))
    assert packer.cost == 2 * FETCH_COST + sizes + 6 * PAGE


@pytest.mark.spec("COPY-26")
def test_a_summary_does_what_its_segments_do_as_the_ledger_grows_and_shrinks(fleet, replica):
    tenant = replica.open()
    with tenant.connect(autocommit=True) as db:
        db.execute("create table kept as select randomblob(9000) as b")
        db.execute("create table gone as select randomblob(20000) as b")
        tenant.snapshot()
        db.execute("update kept set b = randomblob(9000)")
        db.execute("update gone set b = randomblob(20000)")
        db.executescript("drop table gone; vacuum; create table back as select randomblob(5000)")
        db.execute("update back set rowid = 7")
    tenant.release()

    objects, key = fleet.copies.objects, base_of(fleet, 1).data_key
    snapshot = format_reader.read_copy(objects, whole(fleet, "1/snapshot-2"), key)
    image = start = format_reader.applied(snapshot, b"")
    summary, segments = format_reader.read_pack(objects, whole(fleet, "1/pack-8-3"), key)
    for name in segments:
        image = format_reader.applied(format_reader.read_copy(segments, name, key), image)
    assert format_reader.applied(summary, start) == image
    assert (summary.parent, max(summary.pages)) == ((1, 2), summary.page_count)
    assert set() < summary.differences < summary.pages.keys()


@pytest.mark.spec("OPS-2")
def test_each_flush_in_a_pack_can_be_restored_from_one_fetch_of_it(fleet, replica, tmp_path):
    serve(fleet, "A", SNAPSHOT, "B", "C", "D", "E")

    for count in range(2, 6):
        assert exported(replica, tmp_path, at=(1, count)) == list("ABCDE"[:count])
        assert sent(replica).count("get 1/pack-5-2") == 1


def test_a_reader_keeps_only_two_packs_in_memory(fleet, replica):
    serve(fleet, "A", "B", SNAPSHOT, "C", "D", SNAPSHOT, "E", "F")
    objects = TenantObjects(replica.copies, TenantKey(ACME, ALICE))
    sealed = SealedObjects(objects, base_of(fleet, 1).data_key)
    objects.listing()

    for sequence in 1, 3, 2, 5, 4:
        sealed.get_segment(Position(1, sequence))

    fetched = [call.removeprefix("get 1/pack-") for call in sent(replica)[1:]]
    assert fetched == ["2-1", "4-3", "6-5", "4-3"]


@pytest.mark.spec("COPY-10")
def test_a_damaged_pack_is_named(fleet):
    serve(fleet, "A", "B")
    name = flip(fleet, "1/pack-2-1")

    assert f"{name} does not verify" in refusal(fleet, CopyDamagedError)


@pytest.mark.spec("COPY-10")
def test_a_damaged_segment_is_not_tried_twice(fleet, replica):
    serve(fleet, "A")
    flip(fleet, "1/segment-1")

    with pytest.raises(CopyDamagedError):
        replica.open()

    calls = sent(replica)
    assert (calls.count("get 1/segment-1"), calls.count("list")) == (1, 1)


@pytest.fixture
def left_behind(fleet):
    """An owner that packed two runs, and deleted nothing."""
    with fleet.replica() as old:
        old.copies.fail("delete", times=99)
        write(old.open(), "A", "B", SNAPSHOT, "C", "D", SNAPSHOT, "E")
    assert len(stored(fleet)) == 1 + 2 + 5 + 2


@pytest.mark.spec("COPY-14")
@pytest.mark.usefixtures("left_behind")
def test_a_successor_deletes_the_segments_of_each_pack_that_it_has_read_whole(fleet, replica):
    collect(replica.open())

    assert sent(replica)[-6:] == [
        *("get 1/pack-2-1", "delete 1/segment-1", "delete 1/segment-2"),
        *("get 1/pack-4-3", "delete 1/segment-3", "delete 1/segment-4"),
    ]


@pytest.mark.usefixtures("left_behind")
def test_a_pack_that_is_garbage_is_not_read(fleet):
    replica = fleet.replica(retain=0)

    collect(replica.open())

    assert [call for call in sent(replica) if "pack" in call] == [
        "delete 1/pack-2-1",
        "get 1/pack-4-3",
    ]


@pytest.mark.usefixtures("left_behind")
def test_the_segments_of_a_damaged_pack_are_used_and_kept(fleet, replica):
    for name in "1/pack-4-3", "1/snapshot-4":
        flip(fleet, name)

    assert serve(fleet) == list("ABCDE")

    assert [name for name in stored(fleet) if "segment" in name] == [
        f"1/segment-{n}" for n in (3, 4, 5)
    ]


def test_a_pack_stays_although_its_segments_are_there_as_a_frozen_owner_may_delete_them(fleet):
    old = fleet.replica()
    frozen = old.copies.hold("delete")
    tenant = old.open()
    write(tenant, "A", "B")
    fleet.sleep(1)
    fleet.let_the_store_clock_pass()
    with fleet.replica() as successor:
        successor.open()

    frozen.release()
    collect(tenant)

    assert serve(fleet) == ["A", "B"]


def test_a_pack_that_lands_late_adds_nothing_to_a_pinned_history(fleet):
    old = fleet.replica(rpo=60)
    tenant = old.open()
    tenant.run(lambda db: db.execute("create table booking (seat)"), strict=True)
    fleet.take_over().release()
    # Its lease store answers from a stale row, as nothing else lets it pack an unconfirmed segment.
    old.leases._store = _Stale(fleet.leases, old.owner)
    old.copies.fail("delete", times=9)
    write(tenant, "late")
    fleet.sleep(1)
    assert "1/pack-2-1" in stored(fleet)

    assert serve(fleet) == serve(fleet) == []
    assert stored(fleet) == ["1/pack-2-1", "3/base", "4/base"]


class _Stale:
    def __init__(self, store, owner):
        self._store, self._owner = store, owner
        self.release = store.release

    def read(self, name):
        return type(self._store.read(name))(epoch=1, owner=self._owner)


@pytest.mark.spec("COPY-13")
def test_a_pack_goes_whole_once_the_older_kept_snapshot_covers_it(fleet):
    tenant = fleet.replica(retain=0).open()
    for steps in ("A", "B", SNAPSHOT), ("C", "D"), (SNAPSHOT,):
        write(tenant, *steps)
        fleet.sleep(1)
    assert stored(fleet) == ["1/base", "1/pack-4-3", "1/snapshot-2", "1/snapshot-4"]

    write(tenant, "E", "F", SNAPSHOT, SNAPSHOT)
    tenant.release()

    assert stored(fleet) == ["1/base", "1/snapshot-6", "1/snapshot-6"]


def test_a_run_between_the_two_kept_snapshots_is_still_packed(fleet):
    serve(fleet, "A", "B", SNAPSHOT, "C", "D", SNAPSHOT, retain=0)

    assert stored(fleet) == ["1/base", "1/pack-4-3", "1/snapshot-2", "1/snapshot-4"]


def test_the_empty_ledger_stays_a_fallback_while_a_pack_holds_its_first_segment(fleet):
    serve(fleet, "A", "B", SNAPSHOT, SNAPSHOT)
    serve(fleet)

    assert base_of(fleet, 2).body["line"][0][0][:2] == [0, 0]


@pytest.mark.spec("COPY-11")
def test_a_pack_shows_that_the_lease_store_is_behind(fleet):
    serve(fleet, "A", "B")
    fleet.leases.set_row(LeaseRecord(epoch=1))

    assert f"{PREFIX}e{1:016}/pack-" in refusal(fleet, StoreMismatchError)


def test_a_handoff_cut_off_at_any_store_call_loses_nothing(fleet):
    def write_and_hand_off(replica):
        acknowledged.clear()
        tenant = replica.open()
        for seat in "AB":
            write(tenant, seat)
            acknowledged.append(seat)
        tenant.release()
        collect(tenant)

    acknowledged = []
    for _ in deaths(fleet, write_and_hand_off):
        assert serve(fleet)[: len(acknowledged)] == acknowledged


@pytest.mark.spec("COPY-27")
def test_a_snapshot_whose_checksum_is_wrong_is_not_stored_and_says_why(fleet):
    sealed = SealedObjects(TenantObjects(fleet.copies, TenantKey(ACME, ALICE)), KEY)
    image = Image(lambda *_: bytes(PAGE), PAGE, 1, checksum=0)

    with pytest.raises(CopyDamagedError, match="the capture missed a change"):
        sealed.put_snapshot(Snapshot(Position(1, 0), 0), ORIGIN, image, no_progress)

    assert stored(fleet) == []
