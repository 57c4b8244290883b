"""`history`, `locate` and an export at a point."""

import pytest

from models.defaults import ACME, BOB
from tenure import BusyError, CopyDamagedError, UnknownTenantError, UsageError, operations
from tenure.copies import names, points
from tenure.copies.plan import Branch, HistoryTree, Snapshot, Span, Timeline
from tenure.ids import TenantKey
from tenure.lease.rules import ORIGIN, Position
from tenure.operations import Period, Point
from tenure.router import replica_of
from tests.copies.support import PREFIX, SNAPSHOT, exported, flip, ledger_file, serve, whole, write
from tests.fleet import NAME, collect
from tests.operations.support import IDS, at, noted_damage, spans, writes


def located(replica, when=None):
    return operations.locate(replica, *IDS, when).position


def write_slowly(fleet, tenant, *steps):
    """One step every 10 s."""
    for step in steps:
        fleet.sleep(10)
        write(tenant, step)


@pytest.mark.spec("OPS-1", "OPS-4")
def test_history_shows_epochs_and_snapshots_beside_an_owner(fleet, replica, tenant):
    write_slowly(fleet, tenant, "1A", SNAPSHOT, "2B")
    tenant.release()
    write_slowly(fleet, replica.open(), "3C")
    reader = fleet.replica()

    found = operations.history(reader, *IDS)

    origin, last = Point((0, 0), at(0)), Point((2, 1), at(40))
    epochs = (Point((1, 1), at(10)), Point((1, 2), at(30))), (last, last)
    assert found.periods == (Period(origin, last, None, epochs, (origin, Point((1, 1), at(20)))),)
    assert found.retain == 86_400
    assert not writes(reader)


@pytest.mark.spec("OPS-1")
def test_what_a_deposed_owner_prunes_late_is_not_offered(fleet, tmp_path):
    old = fleet.replica(retain=0)
    tenant = old.open()
    write(tenant, "1A", SNAPSHOT, "2B", SNAPSHOT, "3C")
    held = old.copies.hold("delete")
    tenant.snapshot()
    write(fleet.take_over(), "4D")
    reader = fleet.replica()
    assert spans(reader) == [("1:1", "2:1")]

    held.release()
    collect(tenant)

    assert spans(reader) == [("1:2", "2:1")]
    with pytest.raises(UsageError, match=r"holds 1:2 \(.*Z\) to 2:1 \(.*Z\), until now"):
        exported(reader, tmp_path, at="1:1")


@pytest.mark.spec("OPS-1")
def test_a_branch_that_compact_deleted_is_not_offered(fleet, replica, tmp_path):
    serve(fleet, "1A", SNAPSHOT, "2B")
    replica.import_ledger(*IDS, ledger_file(tmp_path, "9Z"), replace=True)
    assert spans(replica) == [("0:0", "1:2"), ("2:0", "2:0")]

    replica.open().compact()

    assert spans(replica) == [("3:1", "3:1")]


@pytest.mark.spec("OPS-1", "OPS-3")
def test_a_hole_splits_a_period_and_no_time_falls_into_it(fleet, replica, tenant, tmp_path):
    write_slowly(fleet, tenant, "1A", "2B", "3C", SNAPSHOT, "4D")
    fleet.copies.delete(whole(fleet, "1/segment-2"))

    assert spans(replica) == [("0:0", "1:1"), ("1:3", "1:4")]
    assert exported(replica, tmp_path, at=at(10)) == ["1A"]
    for when in at(25), "1:2":
        with pytest.raises(UsageError):
            located(replica, when)


@pytest.mark.spec("OPS-1")
def test_history_is_told_even_if_the_last_flush_is_damaged(fleet, replica):
    serve(fleet, "1A", "2B")
    flip(fleet, "1/segment-2")

    assert spans(replica) == [("0:0", "1:2")]


@pytest.mark.spec("OPS-3")
def test_a_time_means_the_last_flush_by_then(fleet, replica, tenant):
    write_slowly(fleet, tenant, "1A", "2B", SNAPSHOT, "3C")
    fleet.sleep(60)

    found = [located(replica, at(time)) for time in (0, 9.999, 10, 19.999, 20, 35, 40, 100)]

    assert found == [(0, 0), (0, 0), (1, 1), (1, 1), (1, 2), (1, 2), (1, 3), (1, 3)]
    assert [located(replica, age) for age in ("61s", "1m", None)] == [(1, 2), (1, 3), (1, 3)]
    for outside in at(-0.001), at(100.001), "1:4", "2:0":
        with pytest.raises(UsageError, match=r"holds 0:0 \(2027-01-15T08:00:00.000Z\) to 1:3"):
            located(replica, outside)


@pytest.mark.spec("OPS-3")
def test_a_time_means_the_ledger_that_was_live_then_across_a_rollback(fleet, replica, tenant):
    write_slowly(fleet, tenant, "1A", "2B")
    fleet.sleep(10)
    operations.rollback(replica, *IDS, "1:1")
    write_slowly(fleet, replica.open(), "3C")

    assert [located(replica, at(time)) for time in (29.999, 30, 40)] == [(1, 2), (2, 0), (3, 1)]


@pytest.mark.spec("OPS-3", "OPS-L1")
def test_with_a_clock_that_stepped_back_a_time_stops_at_the_first_later_flush(fleet, replica):
    tenant = replica.open()
    for seat, replica.runtime.skew in ("1A", 1), ("2B", 6), ("3C", 2), ("4D", 3), ("5E", 7):
        write(tenant, seat)

    assert located(replica, at(4)) == (1, 1)
    assert located(fleet.replica(), at(7)) == (1, 5), "that is ahead of the reader's clock"


@pytest.mark.spec("OPS-4")
def test_a_prune_during_the_read_is_not_called_damage(fleet, tmp_path):
    tenant = fleet.replica(retain=0).open()
    write(tenant, "1A", SNAPSHOT, "2B", SNAPSHOT, "3C")
    reader = fleet.replica()
    reader.copies.on("get", lambda: write(tenant, SNAPSHOT, SNAPSHOT), naming="snapshot")

    assert exported(reader, tmp_path, at="1:3") == ["1A", "2B", "3C"]


@pytest.mark.spec("OPS-4")
def test_a_listing_made_during_uploads_does_not_end_the_history(fleet, replica, tenant):
    write(tenant, "1A", "2B", "3C")
    name = whole(fleet, "1/segment-2")
    data = fleet.copies.objects.pop(name)
    replica.copies.on("list", lambda: fleet.copies.put_if_absent(name, data), after=True)

    assert spans(replica) == [("0:0", "1:3")]


@pytest.mark.spec("OPS-4")
def test_a_forget_during_the_read_leaves_no_file(fleet, replica, tmp_path):
    serve(fleet, "1A")
    replica.copies.on("get", lambda: fleet.replica().forget(*IDS), naming="segment", after=True)

    with pytest.raises(UnknownTenantError):
        exported(replica, tmp_path, at="1:1")

    assert not (tmp_path / "export.db").exists()


@pytest.mark.spec("OPS-4")
def test_a_tenant_that_never_stands_still_is_given_up_on(fleet, replica):
    serve(fleet, "1A")
    replica.copies.on("list", lambda: serve(fleet), times=100)

    with pytest.raises(BusyError, match="10 readings"):
        spans(replica)


def test_an_unknown_tenant_is_not_created(fleet, replica):
    for call in operations.history, operations.locate, operations.diagnose, operations.recover:
        with pytest.raises(UnknownTenantError):
            call(replica, ACME, BOB)
    for call in operations.verify, operations.rekey:
        with pytest.raises(UnknownTenantError):
            list(call(replica, ACME, BOB))
    with pytest.raises(UnknownTenantError):
        operations.rollback(replica, ACME, BOB, "0:0")

    assert not writes(replica)


@pytest.mark.spec("OPS-1")
def test_a_wrong_point_is_answered_with_each_period_and_its_end(fleet, replica, tenant, tmp_path):
    write_slowly(fleet, tenant, "1A", "2B")
    assert exported(replica, tmp_path, at="10s") == ["1A"]
    fleet.sleep(10)
    operations.rollback(replica, *IDS, "1:1")

    with pytest.raises(UsageError) as caught:
        located(replica, "9:9")

    assert str(caught.value).replace("2027-01-15T08:00:", "").partition("holds ")[2] == (
        "0:0 (00.000Z) to 1:2 (20.000Z), until 30.000Z; 2:0 (30.000Z) to 2:0 (30.000Z), until now"
    )


@pytest.mark.spec("OPS-1")
def test_with_every_snapshot_gone_the_history_holds_nothing(fleet, replica):
    serve(fleet, "1A", SNAPSHOT, "2B", SNAPSHOT, "3C", retain=0)
    for name in "1/snapshot-1", "1/snapshot-2":
        fleet.copies.delete(whole(fleet, name))

    with pytest.raises(UsageError, match=r"which holds nothing$"):
        located(replica, "1:3")


@pytest.mark.spec("OPS-1")
def test_each_part_of_a_branch_knows_when_it_was_left():
    first, second = Snapshot(ORIGIN, 0), Snapshot(Position(1, 3), 5)
    branch = Branch(Timeline((first, second), (Span(1, 1, 3),)), 7)
    listed = names.segment_name(Position(1, 1)), names.snapshot_name(*second)

    found = points.restorable_ranges(
        HistoryTree(Timeline((first,)), (branch,)), map(names.parse, listed)
    )

    assert [(each.left_ms, each.hole) for each in found] == [(7, (1, 2)), (7, None), (None, None)]


@pytest.mark.spec("OPS-2")
def test_a_point_in_a_later_epoch_has_all_of_the_earlier_ones(fleet, replica, tmp_path):
    serve(fleet, "1A", "2B")
    serve(fleet, "3C", "4D")

    assert exported(replica, tmp_path, at="2:1") == ["1A", "2B", "3C"]


@pytest.mark.spec("OPS-4")
@pytest.mark.parametrize(
    ("name", "stands"),
    [
        (names.segment_name(Position(1, 2)), True),
        (names.snapshot_name(Position(1, 2), 0), False),
        (names.chunk_name(names.segment_name(Position(1, 1)), 0), False),
        (names.pack_name(Position(1, 1), 1), True),
    ],
)
def test_only_packs_and_commits_past_its_end_leave_a_reading_standing(fleet, replica, name, stands):
    before_any = replica_of(replica).view(TenantKey(*IDS))
    serve(fleet, "1A")
    view = replica_of(replica).view(TenantKey(*IDS))

    fleet.copies.put_if_absent(PREFIX + name, b"")

    assert (view.is_unchanged(), before_any.is_unchanged()) == (stands, False)


@pytest.mark.spec("OPS-4", "COPY-25")
def test_good_news_is_not_listed_a_third_time_and_only_damage_is_passed_on(fleet, replica):
    serve(fleet, "1A", "2B")
    noted = noted_damage(replica)
    located(replica)
    assert (replica.methods().count("list"), noted) == (2, [])

    flip(fleet, "1/base")
    with pytest.raises(CopyDamagedError):
        located(replica)
    assert noted == [NAME]
