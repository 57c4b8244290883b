"""Recovering from a lost base, when a deposed opener's base lies below it."""

import zlib
from types import SimpleNamespace

import pytest

from tenure import CopyDamagedError, LeaseRecord, StoreMismatchError, operations
from tenure.copies import names
from tenure.copies.encoding import MAGIC, Base
from tenure.copies.plan import Branch, HistoryTree, Snapshot, Span, Timeline
from tenure.copies.storage import StoredHistory
from tenure.lease.rules import ORIGIN, Position
from tenure.operations import lineage
from tenure.operations.salvage import Salvage
from tests.copies.support import SNAPSHOT, exported, flip, ledger_file, sent, serve, whole, write
from tests.fleet import book
from tests.operations.support import IDS, lose_the_lease_store, spans

pytestmark = pytest.mark.spec("OPS-17")


@pytest.fixture
def stray(fleet, tmp_path):
    """An epoch's base lands after its successor has listed. That one then takes `steps`."""

    def happen(verb, *steps):
        late = fleet.replica()
        held = late.copies.hold("put_if_absent")
        calls = {
            "import": lambda: late.import_ledger(*IDS, ledger_file(tmp_path, "9Z"), replace=True),
            "rollback": lambda: operations.rollback(late, *IDS, (1, 1)),
            "open": late.open,
        }
        call = fleet.start(calls[verb])
        successor = fleet.take_over()
        held.release()
        fleet.world.settle()
        assert call.error
        write(successor, *steps)
        successor.release()

    return happen


def choices(replica):
    found = operations.diagnose(replica, *IDS)
    return [(each.epochs, each.saved.position, each.lost_through) for each in found.choices]


@pytest.mark.parametrize("verb", ["import", "rollback", "open"])
@pytest.mark.parametrize("steps", [["3C"], ["3C", SNAPSHOT], [SNAPSHOT, "3C"]])
def test_what_the_epoch_stored_shows_its_true_parent(fleet, replica, stray, verb, steps):
    serve(fleet, "1A", "2B")
    stray(verb, *steps)
    flip(fleet, "3/base")

    assert operations.recover(replica, *IDS).lost_through is None
    assert serve(fleet) == ["1A", "2B", "3C"]


def test_parents_that_give_one_ledger_are_no_choice(fleet, replica, stray):
    serve(fleet, "1A", SNAPSHOT)
    stray("open")
    flip(fleet, "3/base")

    assert operations.recover(replica, *IDS).lost_through is None
    assert serve(fleet) == ["1A"]


@pytest.mark.parametrize(("verb", "other"), [("import", ["9Z"]), ("rollback", ["1A"])])
@pytest.mark.parametrize("number", [0, 1])
def test_where_nothing_shows_it_the_operator_chooses(
    fleet, replica, stray, tmp_path, verb, other, number
):
    serve(fleet, "1A", "2B")
    stray(verb)
    flip(fleet, "3/base")
    before, found = dict(fleet.copies.objects), operations.diagnose(replica, *IDS)
    assert (found.saved, found.lost_through) == (None, (2, 0))
    assert all("3/base does not verify" in each.problem for each in (found, *found.choices))
    assert choices(replica) == [((1, 3), (1, 2), None), ((2, 3), (2, 0), None)]

    for accept in None, found:
        with pytest.raises(CopyDamagedError, match=r"\(1\) .* 1:2 .*; \(2\) .* none was chosen"):
            operations.recover(replica, *IDS, accept=accept)
    assert fleet.copies.objects == before

    assert operations.recover(replica, *IDS, accept=found.choices[number]) == found.choices[number]
    assert serve(fleet) == [["1A", "2B"], other][number]
    assert exported(replica, tmp_path, at=(1, 2)) == ["1A", "2B"]
    assert exported(replica, tmp_path, at=(2, 0)) == other


def test_a_first_segment_fits_every_import_so_it_decides_nothing(fleet, replica, stray, tmp_path):
    script = tmp_path / "first.sql"
    script.write_text("create table other (x); create table booking as select '1A' as seat")
    replica.import_ledger(*IDS, script)
    stray("import", "3C")
    flip(fleet, "3/base")
    with pytest.raises(CopyDamagedError, match="none was chosen"):
        operations.recover(replica, *IDS)

    operations.recover(replica, *IDS, accept=operations.diagnose(replica, *IDS).choices[0])

    assert serve(fleet) == ["1A", "3C"]


def test_a_base_that_is_gone_without_a_trace_is_a_choice_too(fleet, replica, stray):
    serve(fleet, "1A")
    stray("import")
    fleet.copies.delete(whole(fleet, "3/base"))

    assert choices(replica) == [((1, 3), (1, 1), (3, 0)), ((2, 3), (2, 0), (3, 0))]


def test_the_true_parent_is_offered_even_if_its_own_base_is_gone(fleet, replica, stray):
    serve(fleet, "1A")
    stray("import")
    fleet.copies.delete(whole(fleet, "1/base"))  # as a rekey beside the owner may
    flip(fleet, "3/base")

    operations.recover(replica, *IDS, accept=operations.diagnose(replica, *IDS).choices[0])

    assert serve(fleet) == ["1A"]


def test_a_late_import_into_a_new_tenant_is_not_served_unasked(fleet, replica, stray, tmp_path):
    stray("import")
    flip(fleet, "2/base")
    found = operations.diagnose(replica, *IDS)
    with pytest.raises(CopyDamagedError, match=r"\(1\) from epoch 0, 2, nothing can be saved"):
        operations.recover(replica, *IDS, accept=found)

    operations.recover(replica, *IDS, accept=found.choices[0])

    assert serve(fleet) == []
    assert exported(replica, tmp_path, at=(1, 0)) == ["9Z"]
    assert spans(replica) == [("1:0", "1:0"), ("0:0", "0:0"), ("4:0", "4:0")]


def test_an_import_that_was_written_on_is_no_choice(fleet, replica, tmp_path):
    replica.import_ledger(*IDS, ledger_file(tmp_path, "9Z"))
    serve(fleet, "1A")
    flip(fleet, "2/base")

    assert operations.recover(replica, *IDS).lost_through is None
    assert serve(fleet) == ["9Z", "1A"]


def test_a_damaged_true_parent_does_not_make_the_stray_one_true(fleet, replica, stray):
    serve(fleet, "1A", "2B")
    stray("import")
    flip(fleet, "3/base")
    found = operations.diagnose(replica, *IDS)
    flip(fleet, "1/segment-2")

    assert choices(replica) == [((1, 3), (1, 1), (3, 0)), ((2, 3), (2, 0), None)]
    with pytest.raises(CopyDamagedError, match="not accepted"):
        operations.recover(replica, *IDS, accept=found.choices[0])


def test_an_epoch_that_served_rules_out_all_before_it(fleet, replica, tmp_path):
    serve(fleet, "1A")
    replica.import_ledger(*IDS, ledger_file(tmp_path, "9Z"), replace=True)
    serve(fleet, "3C")
    serve(fleet)
    flip(fleet, "4/base")
    lose_the_lease_store(fleet)

    assert operations.recover(fleet.replica(), *IDS).choices == ()
    assert serve(fleet) == ["9Z", "3C"]


@pytest.mark.spec("OPS-L10")
def test_an_unknown_outcome_may_appear_after_an_epoch_that_only_read(fleet, replica, tenant):
    write(tenant, "1A")
    held = replica.copies.hold("put_if_absent")
    fleet.start(tenant.run, book("unknown"))
    fleet.take_over().release()
    held.release()
    fleet.world.settle()
    flip(fleet, "2/base")

    operations.recover(fleet.replica(), *IDS)

    assert serve(fleet) == ["1A", "unknown"]


def test_a_parent_that_damage_keeps_from_being_ruled_out_is_a_choice(fleet, replica, stray):
    serve(fleet, "1A", "2B")
    stray("import", "3C")
    flip(fleet, "3/base")
    flip(fleet, "2/snapshot-0")

    assert [each.epochs for each in operations.diagnose(replica, *IDS).choices] == [(1, 3), (2, 3)]


@pytest.mark.spec("OPS-9")
def test_damage_just_before_the_chosen_ledger_is_restored_is_not_accepted(
    fleet, replica, stray, monkeypatch
):
    serve(fleet, "1A", "2B")
    stray("import")
    flip(fleet, "3/base")
    found, outcomes = operations.diagnose(replica, *IDS), Salvage.outcomes
    monkeypatch.setattr(Salvage, "outcomes", lambda s: (outcomes(s), flip(fleet, "1/segment-2"))[0])

    with pytest.raises(CopyDamagedError, match=r"1:1 \S+ can be saved; .* not accepted"):
        operations.recover(replica, *IDS, accept=found.choices[0])


def test_no_base_below_that_of_an_epoch_that_served_is_read(fleet, replica):
    serve(fleet, "1A")
    serve(fleet, "2B")
    flip(fleet, "2/segment-1")

    operations.diagnose(replica, *IDS)

    assert {call for call in sent(replica) if "base" in call} == {"get 2/base"}


def test_a_base_of_a_later_format_is_named_and_not_given_up(fleet, replica):
    serve(fleet, "1A")
    name = whole(fleet, "1/base")
    content = fleet.copies.objects[name][:-4].replace(MAGIC, MAGIC[:-1] + b"\x09", 1)
    fleet.copies.objects[name] = content + zlib.crc32(content).to_bytes(4)

    with pytest.raises(StoreMismatchError, match=f"{name} is in format 9"):
        operations.recover(replica, *IDS)


def snapshots(*positions):
    return tuple(Snapshot(Position(*position), 0) for position in positions)


def test_an_epoch_served_if_it_stored_a_whole_flush_or_was_reported():
    whole_flush, chunk = (names.segment_name(Position(epoch, 1)) for epoch in (1, 2))
    listing = [*map(names.parse, (whole_flush, names.chunk_name(chunk, 0), names.base_name(3)))]

    assert lineage._served_epochs(listing, LeaseRecord()) == {1}
    assert lineage._served_epochs(listing, LeaseRecord(4, watermark=Position(4, 0))) == {1, 4}


def test_what_a_replace_left_keeps_the_older_branches():
    branches = tuple(Branch(Timeline(snapshots((epoch, 0))), 0) for epoch in (1, 2, 3))
    base = Base(b"", HistoryTree(Timeline(snapshots((4, 0))), branches), 0, 0)

    [left] = lineage._replaced_history(lineage.Lineage((4,), StoredHistory(4, base)))

    assert (left.epochs, left.history) == ((3,), (branches[2].timeline, branches[:2]))


def test_a_snapshot_past_the_tip_was_late_unless_it_opened_an_epoch():
    line = Timeline(snapshots((1, 1), (1, 2), (1, 3), (2, 0)), (Span(1, 2, 3),))

    kept = lineage._without_late_uploads(line, Position(1, 2))

    assert kept == (snapshots((1, 1), (1, 2), (2, 0)), (Span(1, 2, 2),))


@pytest.mark.parametrize(("end", "tip"), [(ORIGIN, ORIGIN), ((2, 1), (2, 1)), ((2, 0), (1, 7))])
def test_only_a_snapshot_that_opened_an_epoch_is_asked_for_the_tip(end, tip):
    part = SimpleNamespace(header=SimpleNamespace(parent=(1, 7)))

    assert (
        lineage._tip_of(SimpleNamespace(get_part=lambda _: part), Timeline(snapshots(end))) == tip
    )
