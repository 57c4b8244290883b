import pytest

from models.defaults import ACME, ALICE
from tenure import BusyError, CopyDamagedError, LeaseLostError, StoreUnavailableError, operations
from tenure.copies import packs
from tenure.ledger import wal
from tenure.metrics import RouterCollector
from tenure.tenant import handle_of
from tests.fleet import NAME, book, pack_early, seats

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
    fleet.world.settle()

    assert len(snapshots(fleet)) == kept


@pytest.mark.spec("COPY-13")
def test_without_a_retain_a_tenant_keeps_its_own(fleet):
    fleet.replica(retain=0).open().release()
    tenant = fleet.replica(retain=None).open()

    for _ in range(4):
        tenant.snapshot()
    fleet.world.settle()

    assert len(snapshots(fleet)) == 2


def stored(fleet, kind):
    return [name for name in fleet.objects() if kind in name]


@pytest.mark.spec("COPY-21")
def test_a_long_run_is_packed_in_the_background_and_a_shorter_one_at_a_handoff(fleet, monkeypatch):
    pack_early(monkeypatch, 2)
    monkeypatch.setattr(packs, "PACK_SEGMENTS", 3)
    replica = fleet.replica()
    tenant = replica.open()
    for booked, counts in ("AB", [0, 2]), ("C", [1, 0]), ("", [1, 0]), ("DE", [1, 2]):
        for seat in booked:
            tenant.run(book(seat))
        fleet.sleep(1)
        assert [len(stored(fleet, kind)) for kind in ("pack", "segment")] == counts
    assert not handle_of(tenant).is_free_to_go()

    tenant.release()

    assert fleet.heard(replica, "renewed")[2:] == ["released"]
    assert [len(stored(fleet, kind)) for kind in ("pack", "segment")] == [2, 0]
    assert replica.open().run(seats) == list("ABCDE")
    assert replica.methods().count("get") == 3


@pytest.mark.spec("COPY-21")
def test_in_the_background_a_short_run_waits_although_the_one_before_it_is_packed(
    fleet, tenant, monkeypatch
):
    monkeypatch.setattr(packs, "MIN_SEGMENTS", 2)
    for seat in "ABCD":
        tenant.run(book(seat))
        if seat == "B":
            tenant.snapshot()

    fleet.sleep(1)

    assert [len(stored(fleet, kind)) for kind in ("pack", "segment")] == [1, 2]


@pytest.mark.spec("COPY-21")
def test_a_pack_that_failed_is_tried_again(fleet, replica, tenant, monkeypatch):
    pack_early(monkeypatch, 2)
    tenant.run(book("A"))
    tenant.run(book("B"))
    replica.copies.fail(PUT, naming="pack", times=2)
    fleet.sleep(5)
    assert (fleet.heard(replica, "renewed")[2:], stored(fleet, "pack")) == (["snapshot_failed"], [])

    fleet.sleep(1)

    assert [len(stored(fleet, kind)) for kind in ("pack", "segment")] == [1, 0]


@pytest.mark.spec("COPY-28")
def test_a_packs_deletes_replace_no_others(fleet, replica, tenant, monkeypatch):
    pack_early(monkeypatch, 2)
    stuck = replica.copies.hold("delete")
    for seat in "ABCDEF":
        tenant.run(book(seat))
        fleet.sleep(1)

    stuck.release()

    fleet.world.settle()
    assert [len(stored(fleet, kind)) for kind in ("pack", "segment")] == [3, 0]


@pytest.mark.spec("COPY-28")
def test_a_prunes_deletes_replace_those_that_wait(fleet):
    replica = fleet.replica(retain=0)
    tenant, stuck = replica.open(), replica.copies.hold("delete")
    for _ in range(6):
        tenant.snapshot()
        fleet.world.settle()

    stuck.release()

    fleet.world.settle()
    assert (len(snapshots(fleet)), replica.methods().count("delete")) == (2, 1 + 4)


@pytest.mark.spec("COPY-28")
def test_no_snapshot_or_handoff_waits_for_deletes_and_their_failure_is_reported(fleet):
    replica = fleet.replica(retain=0)
    tenant, stuck = replica.open(), replica.copies.hold("delete")
    for seat in "ABC":
        tenant.run(book(seat))
        tenant.snapshot()
        fleet.world.settle()
    tenant.release()
    assert (fleet.world.now, fleet.row().owner, stuck.reached.wait(0)) == (0, None, True)
    assert "snapshot_failed" not in fleet.heard(replica)

    replica.copies.down = True
    stuck.release()

    fleet.world.settle()
    assert (replica.events[-1].kind, "ConnectionError" in replica.events[-1].error) == (
        "snapshot_failed",
        True,
    )


@pytest.mark.spec("OPS-12")
def test_a_compact_waits_for_a_pack_under_way_and_for_its_own_deletes(
    fleet, replica, tenant, monkeypatch
):
    pack_early(monkeypatch, 2)
    upload = replica.copies.hold(PUT, naming="pack")
    tenant.run(book("A"))
    tenant.run(book("B"))
    fleet.sleep(1)
    compacting = fleet.start(lambda: (tenant.compact(), fleet.objects())[1])

    upload.release()

    assert compacting.result()[2:] == snapshots(fleet)  # after the base and its notice
    assert fleet.heard(replica, "renewed")[2:] == ["snapshot"] * 2


def miss_a_page(tenant, monkeypatch):
    """Commit a row, and capture nothing of its page, as a fault in the capture would."""

    def read_frames(*arguments):
        commit = wal.read_frames(*arguments)
        del commit.offsets[max(commit.pages)], commit.pages[max(commit.pages)]
        return commit

    tenant.run(lambda db: db.executescript("create table a (x); create table b (x)"))
    with monkeypatch.context() as patch:
        patch.setattr("tenure.ledger.file.read_frames", read_frames)
        tenant.run(
            lambda db: db.executescript("insert into a values (1); insert into b values (2)")
        )


@pytest.mark.spec("COPY-27", "LIMIT-52")
def test_a_capture_that_misses_a_page_is_reported_and_healed_by_the_next_snapshot(
    fleet, replica, tenant, monkeypatch
):
    collector = RouterCollector(replica)
    miss_a_page(tenant, monkeypatch)

    tenant.snapshot()
    tenant.run(lambda db: db.execute("insert into b values (3)"))
    tenant.snapshot()

    assert fleet.heard(replica)[2:] == ["checksum_mismatch", *["snapshot"] * 3]
    counts = {each.name: each.samples[0].value for each in collector.collect()}
    assert (counts["tenure_checksum_mismatches"], len(snapshots(fleet))) == (1, 3)
    for name in snapshots(fleet)[1:]:
        fleet.copies.delete(f"{NAME}/{name}")
    assert fleet.take_over().run(lambda db: db.execute("select x from b").fetchall()) == [
        (2,),
        (3,),
    ]


@pytest.mark.spec("COPY-27")
def test_if_that_healing_fails_the_handoff_heals(fleet, replica, tenant, monkeypatch):
    miss_a_page(tenant, monkeypatch)
    replica.copies.fail(PUT, times=2)
    with pytest.raises(StoreUnavailableError):
        tenant.snapshot()
    fleet.world.settle()
    assert "missed a change" in replica.events[2].error

    tenant.release()

    assert replica.open().run(lambda db: db.execute("select x from b").fetchall()) == [(2,)]


@pytest.mark.spec("COPY-27", "LIMIT-52")
def test_a_later_change_of_a_missed_page_is_refused_and_a_recovery_stops_before_it(
    fleet, replica, tenant, monkeypatch
):
    miss_a_page(tenant, monkeypatch)
    handle_of(tenant).ledger.empty_wal()
    tenant.run(lambda db: db.execute("insert into b values (3)"))
    tenant.abandon()

    with pytest.raises(CopyDamagedError, match=f"{NAME}/.*3 has another ledger's checksum"):
        fleet.take_over()
    assert operations.diagnose(replica, ACME, ALICE).saved.position == (1, 2)
