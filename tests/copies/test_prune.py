"""Snapshots, and what a prune and a sweep may delete."""

import pytest

from tenure import LeaseLostError, LimitError, StoreUnavailableError
from tenure.copies import snapshotter
from tenure.tenant import handle_of
from tests.copies.support import (
    PAGE,
    PREFIX,
    SNAPSHOT,
    base_of,
    deaths,
    flip,
    sent,
    serve,
    stored,
    write,
)
from tests.fleet import seats

pytestmark = pytest.mark.spec("COPY-13")


@pytest.fixture
def replica(fleet):
    return fleet.replica(retain=0)


def snapshots(fleet):
    return [name for name in stored(fleet) if "snapshot" in name]


def test_a_prune_uploads_confirms_and_deletes_what_the_previous_snapshot_covers(replica, tenant):
    write(tenant, "1A", SNAPSHOT, "1B", "1C", SNAPSHOT, "1D")
    sent(replica)

    write(tenant, SNAPSHOT)

    assert sent(replica) == [
        *("put 1/snapshot-4", "read", "list"),
        *("delete 1/snapshot-1", "delete 1/segment-2", "delete 1/segment-3"),
    ]


def test_a_deposed_owner_prunes_nothing(fleet, replica, tenant):
    write(tenant, "1A", SNAPSHOT, "1B", SNAPSHOT)
    fleet.take_over(retain=0).release()
    flip(fleet, "1/snapshot-2")

    with pytest.raises(LeaseLostError):
        tenant.snapshot()

    assert serve(fleet) == ["1A", "1B"]


@pytest.mark.spec("COPY-14")
def test_an_owner_deposed_after_its_confirm_leaves_what_its_successor_needs(fleet, replica, tenant):
    write(tenant, "1A", SNAPSHOT, "1B")
    listing = replica.copies.hold("list")
    prune = fleet.start(tenant.snapshot)
    write(fleet.take_over(), "2A", SNAPSHOT)
    listing.release()
    prune.result()

    flip(fleet, "2/snapshot-1")
    flip(fleet, "1/snapshot-2")
    assert fleet.take_over().run(seats) == ["1A", "1B", "2A"]


@pytest.mark.spec("COPY-14")
def test_a_prune_reaches_into_earlier_epochs_but_leaves_the_previous_base(fleet):
    serve(fleet, "1A", SNAPSHOT, "1B")
    serve(fleet, "2A", SNAPSHOT, "2B", SNAPSHOT, retain=0)

    assert stored(fleet) == ["1/base", "2/base", "2/segment-2", "2/snapshot-1", "2/snapshot-2"]


def test_a_snapshot_cut_off_at_any_store_call_leaves_a_fallback(fleet):
    serve(fleet, "1A", SNAPSHOT, "1B", SNAPSHOT, "1C", retain=0)

    for _ in deaths(fleet, lambda replica: replica.open().snapshot(), retain=0):
        flip(fleet, snapshots(fleet)[-1])
        assert serve(fleet) == ["1A", "1B", "1C"]


def test_a_snapshot_that_failed_does_not_count_as_a_fallback(fleet, replica, tenant):
    write(tenant, "1A", SNAPSHOT, "1B")
    replica.copies.fail("put_if_absent", times=2)
    with pytest.raises(StoreUnavailableError):
        tenant.snapshot()

    write(tenant, "1C", SNAPSHOT)

    assert snapshots(fleet) == ["1/snapshot-1", "1/snapshot-3"]
    assert "1/segment-2" in stored(fleet)


@pytest.mark.spec("COPY-2")
def test_each_attempt_has_a_name_of_its_own_even_if_the_clock_steps_back(fleet, replica, tenant):
    start_ms = replica.runtime.wall_ms()
    write(tenant, SNAPSHOT)
    replica.runtime.wall_ms = lambda: start_ms - 5000
    write(tenant, SNAPSHOT)

    assert [int(name[-16:]) - start_ms for name in fleet.objects()[1:]] == [1, 2]


@pytest.mark.spec("COPY-2")
@pytest.mark.usefixtures("small_parts")
def test_a_snapshot_whose_manifest_may_have_landed_keeps_its_chunks(fleet, replica, tenant):
    write(tenant, "1A")
    manifest = f"{replica.runtime.wall_ms() + 1}'"
    replica.copies.fail("put_if_absent", naming=manifest, after=True, times=2)
    with pytest.raises(StoreUnavailableError):
        tenant.snapshot()

    assert snapshots(fleet) == ["1/snapshot-1", "1/snapshot-1.0"]


def test_retain_keeps_a_snapshot_until_the_next_one_is_that_old(fleet):
    tenant = fleet.replica(retain=20).open()
    for seat in "1A", "1B", "1C":
        fleet.sleep(10)
        write(tenant, seat, SNAPSHOT)
    assert stored(fleet)[1:3] == ["1/segment-2", "1/segment-3"]

    fleet.sleep(9.999)
    write(tenant, "1D", SNAPSHOT)
    assert snapshots(fleet)[0] == "1/snapshot-1"

    fleet.sleep(0.001)
    write(tenant, SNAPSHOT)
    assert snapshots(fleet)[0] == "1/snapshot-2"


@pytest.mark.parametrize(("kept", "lists"), [(8, True), (9, False)])
def test_a_prune_lists_only_when_it_can_drop_an_eighth(fleet, kept, lists):
    replica = fleet.replica(retain=10)
    tenant = replica.open()
    write(tenant, "1A", SNAPSHOT)
    fleet.sleep(5)
    write(tenant, *[SNAPSHOT] * (kept - 2))
    fleet.sleep(6)
    assert sent(replica).count("list") == 1

    tenant.snapshot()

    assert ("list" in sent(replica)) == lists


def test_a_replica_with_no_retain_of_its_own_keeps_the_tenants(fleet):
    for epoch, (retain, recorded_ms) in enumerate([(None, 86_400_000), (5, 5000), (None, 5000)], 1):
        serve(fleet, retain=retain)
        assert base_of(fleet, epoch).body["retain_ms"] == recorded_ms


@pytest.mark.spec("COPY-14", "LIMIT-8")
def test_a_dormant_tenant_is_pruned_only_by_its_next_open(fleet):
    serve(fleet, "1A", SNAPSHOT, "1B", SNAPSHOT, "1C", SNAPSHOT, retain=5)
    before = stored(fleet)
    fleet.replica(retain=5)
    fleet.sleep(60)
    assert stored(fleet) == before

    serve(fleet, retain=5)

    assert stored(fleet) == ["1/base", "1/segment-3", "1/snapshot-2", "1/snapshot-3", "2/base"]


def test_a_longer_retain_does_not_pin_what_is_already_pruned(fleet):
    serve(fleet, "1A", SNAPSHOT)
    serve(fleet, "2A", SNAPSHOT, "2B", SNAPSHOT, retain=0)
    serve(fleet)

    pinned, spans = base_of(fleet, 3).body["line"]
    assert ([snapshot[:2] for snapshot in pinned], spans) == ([[2, 1], [2, 2]], [[2, 2, 2]])


@pytest.mark.spec("COPY-14")
def test_what_is_stored_does_not_grow_with_the_number_of_opens(fleet):
    for _ in range(5):
        serve(fleet)

    assert stored(fleet) == ["4/base", "5/base"]


@pytest.mark.spec("COPY-14")
@pytest.mark.parametrize("error", [ConnectionError, LimitError])
def test_a_sweep_that_fails_does_not_fail_the_open(fleet, replica, error):
    def fail():
        raise error

    serve(fleet, "1A")
    serve(fleet)
    replica.copies.on("delete", fail)

    assert replica.open().run(seats) == ["1A"]
    assert "1/base" in stored(fleet)


@pytest.mark.spec("COPY-14")
def test_names_of_another_shape_are_left_alone(fleet):
    serve(fleet, "1A")
    strangers = {f"{PREFIX}notes": b"", f"{PREFIX}e{1:016}/merged-1-9": b""}
    fleet.copies.objects |= strangers

    assert serve(fleet, SNAPSHOT, SNAPSHOT, retain=0) == ["1A"]
    assert strangers.keys() <= fleet.copies.objects.keys()


@pytest.mark.spec("ROUTE-8")
@pytest.mark.parametrize(
    ("cost", "ledger_bytes", "is_due"),
    [
        (4 << 20, 0, False),
        ((4 << 20) + 1, 0, True),
        (5 << 20, 5 << 20, False),
        (5 << 20, 5e6, True),
    ],
)
def test_a_snapshot_is_due_when_the_log_costs_more_than_the_ledger(
    tenant, cost, ledger_bytes, is_due
):
    snapshotter = handle_of(tenant).snapshots._snapshotter
    snapshotter.packer.cost = cost

    assert snapshotter.is_due(ledger_bytes, 3600) == is_due


@pytest.mark.spec("ROUTE-8")
def test_even_the_cheapest_log_is_a_change(tenant):
    snapshotter = handle_of(tenant).snapshots._snapshotter
    snapshotter.packer.cost = 1

    assert snapshotter.is_due(PAGE, 0)


@pytest.mark.spec("ROUTE-8")
@pytest.mark.parametrize(
    ("ballast", "expected"), [(0, ["4/snapshot-1", "7/snapshot-1"]), (200 * PAGE, ["7/snapshot-1"])]
)
def test_a_short_log_over_many_epochs_gets_a_snapshot_unless_that_is_dearer(
    fleet, monkeypatch, ballast, expected
):
    """Each epoch adds an object, which costs as much as 32 pages, and three pages."""
    replica = fleet.replica()
    monkeypatch.setattr(snapshotter, "MIN_LOG_COST", 96 * PAGE)
    tenant = replica.open()
    tenant.run(lambda db: db.execute("create table t as select zeroblob(?)", (ballast,)))
    write(tenant, "0", SNAPSHOT)
    tenant.release()
    for number in range(1, 8):
        serve(fleet, str(number))

    assert snapshots(fleet)[1:] == expected


@pytest.mark.spec("ROUTE-8")
def test_a_periodic_snapshot_is_due_an_interval_after_the_last_if_anything_changed(fleet):
    tenant = fleet.replica(snapshot_interval=8).open()
    for number in 1, 2, 3:
        write(tenant, str(number))
        fleet.sleep(7)
        assert f"1/snapshot-{number}" not in stored(fleet)
        fleet.sleep(1)
        assert f"1/snapshot-{number}" in stored(fleet)

    fleet.sleep(20)
    assert len(snapshots(fleet)) == 3


@pytest.mark.spec("ROUTE-8")
@pytest.mark.parametrize(
    ("steps", "damage", "expected"),
    [
        (["1A"], False, ["2/snapshot-0"]),
        (["1A", SNAPSHOT], False, ["1/snapshot-1"]),
        (["1A", SNAPSHOT], True, ["2/snapshot-0"]),
    ],
)
def test_an_inherited_log_counts_toward_a_snapshot(fleet, steps, damage, expected):
    serve(fleet, *steps)
    if damage:
        flip(fleet, "1/snapshot-1")

    fleet.replica(snapshot_interval=4).open()
    fleet.sleep(12)

    assert snapshots(fleet) == expected


@pytest.mark.spec("OPS-12")
def test_a_prune_can_be_told_to_retain_nothing_for_once(fleet):
    tenant = fleet.replica(retain=60).open()
    write(tenant, "1A", SNAPSHOT, "2B")

    tenant.compact()
    assert stored(fleet) == ["1/base", "1/snapshot-3", "1/snapshot-3"]

    write(tenant, "3C", SNAPSHOT, SNAPSHOT)
    assert "1/segment-4" in stored(fleet)


@pytest.mark.spec("ROUTE-8")
def test_a_snapshot_dated_by_a_wrong_clock_does_not_put_off_the_next(fleet):
    wrong = fleet.replica()
    wrong.runtime.skew = 10**8
    wrong.open().snapshot()
    wrong.close()
    tenant = fleet.replica(snapshot_interval=60).open()

    for seat in "1A", "1B":
        write(tenant, seat)
        fleet.sleep(1)

    assert [name for name in stored(fleet) if "snapshot" in name] == [
        "1/snapshot-0",
        "2/snapshot-1",
    ]
