import pytest

from tenure import BusyError, LeaseLostError, StoreUnavailableError
from tenure.copies import merges
from tests.fleet import book, seats

pytestmark = pytest.mark.spec("ROUTE-8")

PUT = "put_if_absent"


def snapshots(fleet):
    return [name for name in fleet.objects() if "snapshot" in name and "." not in name]


def test_a_changed_ledger_gets_a_snapshot_each_interval_and_an_unchanged_one_none(fleet):
    replica = fleet.replica(snapshot_interval=20)
    tenant = replica.open()
    tenant.run(book("1A"))

    fleet.sleep(19)
    assert snapshots(fleet) == []
    fleet.sleep(1)
    assert len(snapshots(fleet)) == 1
    fleet.sleep(50)
    assert len(snapshots(fleet)) == 1
    tenant.run(book("2A"))
    fleet.sleep(1)

    assert len(snapshots(fleet)) == 2
    assert fleet.heard(replica, "renewed")[2:] == ["snapshot", "snapshot"]


def test_a_short_interval_is_kept_too(fleet):
    tenant = fleet.replica(snapshot_interval=0.5).open()
    fleet.sleep(0.5)
    tenant.run(book("1A"))

    fleet.sleep(0.125)

    assert len(snapshots(fleet)) == 1


def test_the_default_interval_is_an_hour(fleet):
    replica = fleet.replica(ttl=600)
    tenant = replica.open()
    db = tenant.connect()
    tenant.run(book("1A"))

    fleet.sleep(3599)
    assert snapshots(fleet) == []
    fleet.sleep(1)
    assert len(snapshots(fleet)) == 1
    db.close()


def test_a_log_that_outgrows_the_ledger_gets_a_snapshot(fleet, tenant):
    tenant.run(lambda db: db.execute("create table t as select zeroblob(2500000) as b"))
    fleet.sleep(1)
    assert snapshots(fleet) == []

    tenant.run(lambda db: db.execute("delete from t"))
    fleet.sleep(1)

    assert len(snapshots(fleet)) == 1


def test_commits_go_on_during_a_snapshot_and_checkpoints_resume_after(fleet, replica, tenant):
    tenant.run(book("1A"))
    hold = replica.copies.hold(PUT, naming="snapshot")
    snapshot = fleet.start(tenant.snapshot)

    tenant.run(book("2A"))
    hold.release()
    snapshot.result()
    tenant.run(lambda db: db.execute("create table t as select zeroblob(5000000)"))

    assert fleet.live_ledgers()[0].stat().st_size > 5_000_000
    assert fleet.take_over().run(seats) == ["1A", "2A"]


@pytest.mark.spec("COPY-4")
def test_a_snapshot_waits_for_the_segments_before_it(fleet):
    replica = fleet.replica(rpo=60)
    tenant = replica.open()
    replica.copies.fail(PUT, naming="segment", times=4)
    tenant.run(book("1A"))
    fleet.world.settle()

    with pytest.raises(StoreUnavailableError):
        tenant.snapshot()
    assert snapshots(fleet) == []

    tenant.snapshot()
    assert len(snapshots(fleet)) == 1


def test_snapshots_of_one_tenant_never_overlap(fleet):
    replica = fleet.replica(snapshot_interval=1)
    tenant = replica.open()
    tenant.run(book("1A"))
    hold = replica.copies.hold(PUT, naming="snapshot")
    first, second = (fleet.start(tenant.snapshot) for _ in range(2))

    fleet.sleep(3)
    assert snapshots(fleet) == []
    hold.release()

    first.result()
    second.result()
    fleet.sleep(3)
    assert len(snapshots(fleet)) == 2


def test_the_wait_for_an_earlier_snapshot_has_a_limit(fleet):
    replica = fleet.replica(ttl=600)
    tenant = replica.open()
    hold = replica.copies.hold(PUT, naming="snapshot")
    fleet.start(tenant.snapshot)

    with pytest.raises(BusyError, match="earlier snapshot"):
        tenant.snapshot()

    assert fleet.world.now == 120
    hold.release()


@pytest.mark.spec("READ-6")
def test_a_snapshot_goes_on_beside_an_open_transaction_and_an_open_read(fleet, tenant):
    tenant.run(book("1A"))
    reader, writer = tenant.connect(read_only=True), tenant.connect()
    seats(reader)
    tenant.run(book("1B"))
    book("never")(writer)

    tenant.snapshot()

    assert fleet.world.now == 0
    assert seats(reader) == ["1A"]
    successor = fleet.replica()
    fleet.let_the_store_clock_pass(100)
    assert successor.open().run(seats) == ["1A", "1B"]
    assert not [call for call in successor.calls if call.method == "get" and "seg" in call.args[0]]
    reader.close()
    writer.close()


@pytest.mark.parametrize(("interval", "retry_at"), [(20, 25), (2, 4)])
def test_a_failed_snapshot_is_reported_and_tried_again_later(fleet, interval, retry_at):
    replica = fleet.replica(snapshot_interval=interval)
    replica.open().run(book("1A"))
    replica.copies.fail(PUT, naming="snapshot", times=2)

    fleet.sleep(retry_at - 0.1)
    [failed] = [event for event in replica.events if event.kind.startswith("snapshot")]
    assert (failed.kind, failed.error.split(":")[0]) == ("snapshot_failed", "StoreUnavailableError")
    fleet.sleep(0.1)

    assert len(snapshots(fleet)) == 1


@pytest.mark.spec("COPY-13", "ROUTE-5")
def test_a_snapshot_that_finds_its_owner_deposed_ends_the_handle(fleet, replica, tenant):
    fleet.take_over()

    with pytest.raises(LeaseLostError):
        tenant.snapshot()

    assert fleet.heard(replica)[2:] == ["snapshot_failed", "lost"]


@pytest.mark.spec("ROUTE-4")
@pytest.mark.parametrize(("age", "fails", "count"), [(0, False, 0), (5, False, 1), (5, True, 0)])
def test_a_handoff_takes_a_snapshot_if_one_is_due_and_goes_on_without(fleet, age, fails, count):
    replica = fleet.replica(snapshot_interval=5)
    tenant = replica.open()
    tenant.run(book("1A"))
    replica.runtime.skew += age
    replica.copies.down = fails

    tenant.release()

    assert (len(snapshots(fleet)), fleet.row().owner) == (count, None)


@pytest.mark.spec("ROUTE-4")
def test_a_handoff_waits_for_a_snapshot_under_way(fleet):
    replica = fleet.replica(snapshot_interval=1)
    tenant = replica.open()
    tenant.run(book("1A"))
    hold = replica.copies.hold(PUT, naming="snapshot")
    fleet.sleep(1)

    handoff = fleet.start(tenant.release)
    assert not handoff.done
    hold.release()

    handoff.result()
    assert fleet.heard(replica)[2:] == ["snapshot", "released"]


@pytest.mark.spec("COPY-13")
@pytest.mark.parametrize(
    ("settings", "age", "kept"),
    [
        ({"retain": 0}, 0, 2),
        ({"retain": 100}, 99.99, 4),
        ({"retain": 100}, 100.01, 2),
        ({}, 86_399, 4),
        ({}, 86_401, 2),
    ],
)
def test_history_is_kept_for_retain(fleet, settings, age, kept):
    replica = fleet.replica(**settings)
    tenant = replica.open()
    for _ in range(3):
        tenant.snapshot()

    replica.runtime.skew += age
    replica.open().snapshot()

    assert len(snapshots(fleet)) == kept


@pytest.mark.spec("COPY-13")
def test_without_a_retain_a_tenant_keeps_its_own(fleet):
    fleet.replica(retain=0).open().release()
    tenant = fleet.replica(retain=None).open()

    for _ in range(4):
        tenant.snapshot()

    assert len(snapshots(fleet)) == 2


def stored(fleet, kind):
    return [name for name in fleet.objects() if kind in name]


@pytest.mark.spec("COPY-21")
def test_a_run_of_segments_is_merged_in_the_background_and_at_a_handoff(fleet, monkeypatch):
    monkeypatch.setattr(merges, "MIN_SEGMENTS", 3)
    replica = fleet.replica()
    tenant = replica.open()
    for seats_booked, count in ("AB", 0), ("C", 1), ("", 1), ("DE", 1):
        for seat in seats_booked:
            tenant.run(book(seat))
        fleet.sleep(1)
        assert len(stored(fleet, "merge")) == count

    tenant.run(book("F"))
    tenant.release()

    assert len(stored(fleet, "merge")) == 2
    assert fleet.heard(replica, "renewed")[2:] == ["released"]
    assert replica.open().run(seats) == list("ABCDEF")
    assert replica.methods().count("get") == 3


@pytest.mark.spec("COPY-21")
def test_a_merge_that_failed_is_made_good_after_the_next_commit(fleet, monkeypatch):
    monkeypatch.setattr(merges, "MIN_SEGMENTS", 2)
    replica = fleet.replica()
    tenant = replica.open()
    tenant.run(lambda db: db.execute("create table other as select 7 as x"))
    tenant.run(book("A"))
    replica.copies.fail(PUT, naming="merge", times=2)
    fleet.sleep(10)
    assert (fleet.heard(replica, "renewed")[2:], stored(fleet, "merge")) == (
        ["snapshot_failed"],
        [],
    )

    tenant.run(book("B"))
    tenant.release()

    assert len(stored(fleet, "merge")) == 1
    with replica.open().transaction() as db:
        assert (seats(db), db.execute("select x from other").fetchall()) == (["A", "B"], [(7,)])
