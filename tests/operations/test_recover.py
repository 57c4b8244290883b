import pytest

from models.defaults import ACME, ALICE, BOB
from tenure import (
    CopyDamagedError,
    LeaseHeldError,
    LeaseRecord,
    LimitError,
    OutcomeUnknownError,
    StoreMismatchError,
    WrongKeyError,
    operations,
)
from tenure.ids import TenantKey
from tenure.lease.rules import ORIGIN
from tenure.operations import recovery
from tenure.operations.salvage import Salvage
from tenure.router import replica_of
from tests.copies.support import (
    PREFIX,
    SNAPSHOT,
    UnorderedCopies,
    exported,
    flip,
    ledger_file,
    lose_markers,
    refusal,
    serve,
    short,
    stored,
    whole,
    write,
)
from tests.fleet import NAME, book, pack_early, seats
from tests.operations.support import IDS, NEW_KEY, lose_the_lease_store, problems, writes

pytestmark = pytest.mark.spec("OPS-8")


def recover(fleet, *, lossy=False):
    """As an operator would. Returns the positions saved and lost."""
    replica = fleet.replica()
    found = operations.diagnose(replica, *IDS)
    assert not writes(replica)
    assert operations.recover(replica, *IDS, accept=found if lossy else None).saved == found.saved
    assert operations.diagnose(replica, *IDS) is None
    return found.saved and found.saved.position, found.lost_through


def delete(fleet, short_name):
    fleet.copies.delete(whole(fleet, short_name))


def test_a_tenant_that_opens_is_left_alone_even_with_a_damaged_snapshot(fleet, replica):
    write(fleet.replica().open(), "1A", SNAPSHOT)
    flip(fleet, "1/snapshot-1")

    assert operations.recover(replica, *IDS) is None
    assert not writes(replica)


@pytest.mark.spec("OPS-9")
@pytest.mark.parametrize("harm", [flip, delete])
@pytest.mark.parametrize("victim", ["2/segment-1", "2/segment-1.0"])
def test_a_bad_segment_costs_the_flushes_from_it_on_and_only_if_accepted(
    fleet, replica, small_parts, harm, victim
):
    serve(fleet, "1A", SNAPSHOT, "2B")
    serve(fleet, "3C" * 3000, "4D")
    harm(fleet, victim)
    assert "`tenure recover`" in refusal(fleet, CopyDamagedError)
    before = dict(fleet.copies.objects)

    with pytest.raises(CopyDamagedError, match=r"1:2 .* can be saved; .* through 2:2, would be lo"):
        operations.recover(replica, *IDS)
    assert fleet.copies.objects == before

    assert recover(fleet, lossy=True) == ((1, 2), (2, 2))
    assert serve(fleet) == ["1A", "2B"]


@pytest.mark.spec("OPS-9")
def test_accepting_one_loss_is_not_accepting_a_greater(fleet, replica):
    serve(fleet, "1A", "2B", "3C")
    flip(fleet, "1/segment-3")
    found = operations.diagnose(replica, *IDS)
    flip(fleet, "1/segment-2")

    with pytest.raises(CopyDamagedError, match="not accepted"):
        operations.recover(replica, *IDS, accept=found)


@pytest.mark.spec("OPS-L4")
def test_what_was_given_up_comes_back_with_the_object(fleet, replica):
    serve(fleet, "1A", "2B", "3C")
    backup = dict(fleet.copies.objects)
    name = flip(fleet, "1/segment-2")
    _, lost_through = recover(fleet, lossy=True)
    assert name in problems(replica)[0]

    fleet.copies.objects[name] = backup[name]
    operations.rollback(replica, *IDS, lost_through)

    assert serve(fleet) == ["1A", "2B", "3C"]


@pytest.mark.spec("OPS-9")
def test_an_end_that_only_the_watermark_knows_of_is_a_loss(fleet):
    serve(fleet, "1A", "2B")
    delete(fleet, "1/segment-2")

    assert recover(fleet, lossy=True) == ((1, 1), (1, 2))


@pytest.mark.parametrize("harm", [flip, delete])
@pytest.mark.parametrize("steps", [["2B"], ["2B", SNAPSHOT, SNAPSHOT], [SNAPSHOT, "2B"]])
def test_a_lost_base_is_bridged_with_no_loss(fleet, harm, steps):
    serve(fleet, "1A", retain=0)
    serve(fleet, *steps, retain=0)
    harm(fleet, "2/base")
    refusal(fleet, CopyDamagedError)

    assert recover(fleet) == ((2, 1), None)
    assert serve(fleet) == ["1A", "2B"]


def test_a_bridge_leaves_out_what_a_deposed_owner_uploaded_late(fleet, replica, tenant):
    write(tenant, "1A")
    held = replica.copies.hold("put_if_absent")
    fleet.start(tenant.run, book("late"))
    successor = fleet.take_over()
    held.release()
    fleet.world.settle()
    write(successor, "2B")
    successor.release()
    flip(fleet, "2/base")

    assert recover(fleet) == ((2, 1), None)
    assert serve(fleet) == ["1A", "2B"]


@pytest.mark.spec("OPS-9")
def test_a_bridge_never_crosses_a_replace(fleet, replica, tmp_path):
    serve(fleet, "1A")
    replica.import_ledger(*IDS, ledger_file(tmp_path, "9Z"), replace=True)
    flip(fleet, "2/base")
    flip(fleet, "2/snapshot-0")

    assert recover(fleet, lossy=True) == (None, (2, 0))
    assert serve(fleet) == []
    assert exported(replica, tmp_path, at="1:1") == ["1A"]


@pytest.mark.spec("OPS-9")
def test_with_its_only_base_damaged_nothing_can_be_saved(fleet, replica):
    serve(fleet, "1A")
    flip(fleet, "1/base")

    with pytest.raises(CopyDamagedError, match="nothing can be saved"):
        operations.recover(replica, *IDS)

    assert recover(fleet, lossy=True) == (None, (1, 1))
    assert serve(fleet, "2B") == ["2B"]


@pytest.mark.spec("OPS-9")
def test_a_wrong_copy_store_or_key_is_nothing_to_recover_from(fleet):
    serve(fleet, "1A")
    with pytest.raises(WrongKeyError):
        operations.diagnose(fleet.replica(key=NEW_KEY), *IDS)

    fleet.copies.objects.clear()
    with pytest.raises(CopyDamagedError, match="holds nothing of"):
        operations.diagnose(fleet.replica(), *IDS)


def test_a_forgotten_life_is_not_salvaged(fleet, replica):
    serve(fleet, "1A")
    leftovers = dict(fleet.copies.objects)
    replica.forget(*IDS)
    serve(fleet)
    fleet.copies.objects.update(leftovers)
    flip(fleet, "3/base")

    assert recover(fleet, lossy=True) == (None, (3, 0))
    assert serve(fleet) == []


def test_a_lease_store_from_a_backup_catches_up(fleet):
    serve(fleet, "1A")
    backup = fleet.row()
    for seat in "2B", "3C", "4D":
        serve(fleet, seat)
    fleet.leases.set_row(backup)
    assert "`tenure recover`" in refusal(fleet, StoreMismatchError)

    assert recover(fleet) == ((4, 1), None)

    assert fleet.row().watermark == (5, 0)
    assert serve(fleet) == ["1A", "2B", "3C", "4D"]


def test_a_lost_lease_store_is_rebuilt_with_all_history(fleet, tmp_path):
    serve(fleet, "1A", SNAPSHOT)
    serve(fleet, "2B")
    fleet.replica().open(BOB).release()
    fleet.copies.put_if_absent("not/a-tenant", b"")
    lose_the_lease_store(fleet)
    replica = fleet.replica()

    assert operations.stored_tenants(replica) == [(ACME, ALICE), (ACME, BOB)]
    assert operations.stored_tenants(replica, "acm") == []
    assert recover(fleet) == ((2, 1), None)

    assert exported(replica, tmp_path, at="1:1") == ["1A"]
    assert problems(replica) == ()
    assert serve(fleet) == ["1A", "2B"]


@pytest.mark.spec("OPS-13")
def test_a_move_that_died_just_after_its_base_is_finished_by_the_next(fleet):
    serve(fleet)
    lose_the_lease_store(fleet)
    dying = fleet.replica()
    dying.copies.on("put_if_absent", lambda: setattr(dying.leases, "down", True), naming="base")
    with pytest.raises(OutcomeUnknownError):
        operations.recover(dying, *IDS)
    fleet.let_the_store_clock_pass()

    assert recover(fleet) == ((2, 0), None)
    assert fleet.replica().open(create=False)


def test_the_old_lease_store_is_refused_after_a_move(fleet):
    serve(fleet, "1A")
    old = fleet.leases
    lose_the_lease_store(fleet)
    recover(fleet)

    fleet.leases = old

    for _ in range(3):
        assert "`tenure recover`" in refusal(fleet, StoreMismatchError)


@pytest.mark.spec("OPS-L5")
def test_a_replica_that_still_opens_the_copies_from_elsewhere_stops_it(fleet):
    serve(fleet, "1A")
    elsewhere = fleet.replica()
    lose_the_lease_store(fleet)
    replica = fleet.replica()
    replica.leases.on("acquire", lambda: write(elsewhere.open(), "2B"))

    with pytest.raises(StoreMismatchError, match="still writing"):
        operations.recover(replica, *IDS)

    assert "2/segment-1" in stored(fleet)


@pytest.mark.spec("OPS-14")
def test_it_names_an_owner_or_waits(fleet, replica):
    tenant = fleet.replica().open()
    write(tenant, "1A", "2B")
    flip(fleet, "1/segment-2")
    found = operations.diagnose(replica, *IDS)
    with pytest.raises(LeaseHeldError):
        operations.recover(replica, *IDS, accept=found)
    assert fleet.world.now == 0

    waiting = fleet.start(operations.recover, replica, *IDS, accept=found, wait=30)
    tenant.snapshot()  # from the live ledger, which mends it
    tenant.release()

    assert waiting.result().lost_through is None
    assert serve(fleet) == ["1A", "2B"]


def test_a_stray_name_far_ahead_does_not_make_it_count_for_ever(fleet, replica):
    serve(fleet, "1A")
    fleet.copies.put_if_absent(f"{NAME}/e{recovery.MAX_EPOCH_STEPS + 2:016}/note", b"")

    with pytest.raises(LimitError):
        operations.recover(replica, *IDS)


@pytest.mark.spec("OPS-10")
def test_a_tenant_is_copied_in_once_and_never_over_a_later_life(fleet):
    serve(fleet, "1A")
    source, fleet.copies = fleet.copies, UnorderedCopies()
    lose_the_lease_store(fleet)
    replica = fleet.replica()

    assert operations.stored_tenants(replica, source=source) == [IDS]
    assert operations.copy_in(replica, *IDS, source)
    assert fleet.copies.objects == source.objects
    recover(fleet)
    assert not operations.copy_in(replica, *IDS, source)
    replica.forget(*IDS)
    assert not operations.copy_in(replica, *IDS, source)
    assert not fleet.copies.objects


@pytest.mark.spec("OPS-10")
def test_the_bases_are_copied_last_so_that_half_a_copy_cannot_pass_for_a_whole(fleet):
    serve(fleet, "1A")
    serve(fleet, "2B")
    source, fleet.copies = fleet.copies, UnorderedCopies()
    lose_the_lease_store(fleet)

    operations.copy_in(fleet.replica(), *IDS, source)

    assert list(map(short, fleet.copies.objects))[-2:] == ["2/base", "1/base"]


@pytest.mark.spec("ROUTE-16")
def test_a_callback_that_stops_the_catching_up_leaves_the_lease_free(fleet):
    def stop(*_):
        raise OSError("its own")

    serve(fleet, "1A")
    lose_the_lease_store(fleet)

    with pytest.raises(OSError, match="its own"):
        operations.recover(fleet.replica(), *IDS, epoch_progress=stop)

    assert fleet.row().owner is None


def test_catching_up_goes_past_a_grant_of_its_own_whose_reply_was_lost(fleet):
    serve(fleet, "1A")
    serve(fleet, "2B")
    lose_the_lease_store(fleet)
    replica = fleet.replica()
    fleet.leases.acquire(NAME, replica.owner, None, 10_000)

    operations.recover(replica, *IDS)

    assert serve(fleet) == ["1A", "2B"]


def test_it_names_the_cause_hands_off_its_own_handle_and_keeps_a_spare_base(fleet, replica, tenant):
    write(tenant, "1A", "2B")
    name = flip(fleet, "1/segment-2")
    found = operations.diagnose(replica, *IDS)

    assert found.problem == f"the copy {name} does not verify"
    assert operations.recover(replica, *IDS, accept=found).lost_through is None, "it has healed"
    assert {"1/base", "2/base"} <= set(stored(fleet))
    assert replica.open().run(seats) == ["1A", "2B"]


def test_damage_that_the_copy_store_itself_reports_is_a_problem_too(fleet, replica):
    def report():
        raise CopyDamagedError("a checksum is wrong")

    serve(fleet, "1A")
    replica.copies.on("get", report, naming="base")

    assert operations.diagnose(replica, *IDS).problem == "a checksum is wrong"


def test_a_damaged_snapshot_is_passed_over_on_the_way_to_a_bad_segment(fleet):
    serve(fleet, "1A", SNAPSHOT, "2B", "3C")
    flip(fleet, "1/snapshot-1")
    flip(fleet, "1/segment-3")

    assert recover(fleet, lossy=True) == ((1, 2), (1, 3))


def test_an_object_of_the_next_epoch_is_a_problem(fleet, replica):
    serve(fleet, "1A")
    fleet.copies.put_if_absent(f"{NAME}/e{2:016}/note", b"")

    assert "newer than the lease store knows of" in operations.diagnose(replica, *IDS).problem


@pytest.mark.spec("OPS-4")
@pytest.mark.parametrize("call", [operations.diagnose, operations.recover])
def test_a_prune_beside_it_is_no_problem(fleet, replica, call):
    tenant = fleet.replica(retain=0).open()
    write(tenant, "1A", SNAPSHOT, "2B", SNAPSHOT, "3C")
    replica.copies.on("get", lambda: write(tenant, SNAPSHOT, SNAPSHOT), naming="snapshot")

    assert call(replica, *IDS) is None


def test_it_catches_up_by_as_many_epochs_as_allowed_under_its_own_address(fleet, monkeypatch):
    monkeypatch.setattr(recovery, "MAX_EPOCH_STEPS", 2)
    serve(fleet)
    backup = fleet.row()
    serve(fleet)
    serve(fleet)
    fleet.leases.set_row(backup)
    replica = fleet.replica(address="http://10.0.0.5")

    operations.recover(replica, *IDS)

    addresses = {call.args[2] for call in replica.calls if call.method == "acquire"}
    assert addresses == {"http://10.0.0.5"}


def test_with_no_copies_there_is_no_epoch_to_catch_up_and_no_forgotten_flush_to_lose(
    fleet, replica, tmp_path
):
    inner, key = replica_of(replica), TenantKey(*IDS)
    forgotten = LeaseRecord(epoch=2, floor=2, watermark=ORIGIN._replace(epoch=1, sequence=5))

    recovery._catch_up(inner, key, None)
    [outcome] = Salvage(inner.storage, key, [], forgotten, tmp_path / "db", None).outcomes()

    assert (fleet.row().epoch, outcome.lost_through) == (0, ORIGIN)


@pytest.mark.spec("OPS-10", "COPY-29")
def test_a_move_takes_the_markers_along_and_leaves_the_archive_where_it_is(fleet):
    archive = UnorderedCopies()
    serve(fleet, "1A", SNAPSHOT, "1B", archive=archive)
    source, fleet.copies, archived = fleet.copies, UnorderedCopies(), archive.list("acme")
    lose_the_lease_store(fleet)
    replica = fleet.replica(archive=archive)

    operations.copy_in(replica, *IDS, source)

    assert fleet.copies.objects.keys() == source.objects.keys()
    assert archive.list("acme") == archived
    operations.recover(replica, *IDS)
    assert serve(fleet, archive=archive) == ["1A", "1B"]


@pytest.mark.spec("OPS-9", "COPY-21")
def test_a_damaged_pack_loses_its_flushes_and_no_earlier_one(fleet, monkeypatch):
    pack_early(monkeypatch, 2)
    serve(fleet, "1A", "1B", "1C")
    serve(fleet, "2A", "2B")
    flip(fleet, "2/pack-2-1")

    found = operations.diagnose(fleet.replica(), *IDS)

    assert (found.saved.position, found.lost_through) == ((1, 3), (2, 2))


@pytest.mark.spec("OPS-18")
def test_a_recovery_finds_what_lost_markers_led_to(fleet, monkeypatch):
    pack_early(monkeypatch, 2)
    archive = UnorderedCopies()
    serve(fleet, "A", "B", SNAPSHOT, "C", archive=archive)
    lose_markers(fleet)
    replica = fleet.replica(archive=archive)
    with pytest.raises(StoreMismatchError, match="but none was given"):
        operations.diagnose(fleet.replica(), ACME, ALICE)

    found = operations.diagnose(replica, ACME, ALICE)

    assert (found.saved.position, found.lost_through) == ((1, 3), None)
    assert operations.recover(replica, ACME, ALICE) == found
    assert replica.open().run(seats) == list("ABC")


@pytest.mark.spec("OPS-18", "OPS-8")
def test_a_recovery_passes_the_epochs_that_only_the_archive_knows_of(fleet):
    archive = UnorderedCopies()
    serve(fleet, "A", SNAPSHOT, archive=archive)
    lose_markers(fleet)
    archive.put_if_absent(f"{PREFIX}e{5:016}/snapshot-{0:016}-{0:016}", b"of a lost epoch")
    lose_the_lease_store(fleet)
    replica = fleet.replica(archive=archive)

    operations.recover(replica, ACME, ALICE, accept=operations.diagnose(replica, ACME, ALICE))

    assert (replica.open().epoch, replica.open().run(seats)) == (7, ["A"])
