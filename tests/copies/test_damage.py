"""Copies that are changed, cut short, swapped, moved or gone."""

import itertools

import pytest

from models.defaults import ACME, ALICE, BOB, KEY
from models.world import START_MS
from tenure import CopyDamagedError, StoreUnavailableError
from tenure.copies.objects import TenantObjects
from tenure.copies.plan import Snapshot, Timeline
from tenure.copies.restore import restore
from tenure.copies.sealed import SealedObjects
from tenure.ids import TenantKey
from tenure.lease.rules import ORIGIN, Position
from tenure.pages import Image, no_progress, run_checksum
from tenure.waiting import Pool
from tests.copies.support import (
    PAGE,
    PREFIX,
    SNAPSHOT,
    base_of,
    deaths,
    exported,
    flip,
    flipped,
    ledger_file,
    refusal,
    saved,
    sent,
    serve,
    short,
    stored,
    whole,
    write,
)
from tests.fleet import NAME, collect, seats

HARMS = {
    "first bit": lambda data: flipped(data, 0),
    "version": lambda data: flipped(data, 3),
    "tenth byte": lambda data: flipped(data, 9),
    "last bit": lambda data: flipped(data, -1),
    "halved": lambda data: data[: len(data) // 2],
    "only its start": lambda data: data[:4],
    "emptied": lambda data: b"",
    "zeroed": lambda data: bytes(4),
    "lengthened": lambda data: data + b"\0",
}


@pytest.fixture
def needed(fleet, tmp_path, small_parts):
    """The objects of a ledger that has nothing to fall back to."""
    fleet.replica().import_ledger(ACME, ALICE, ledger_file(tmp_path, "1A"))
    serve(fleet, "long" * 300, "2B")
    del fleet.copies.objects[whole(fleet, "1/base")]
    assert stored(fleet) == [
        *("1/snapshot-0", "1/snapshot-0.0"),
        *("2/base", "2/segment-1", "2/segment-1.0", "2/segment-2"),
    ]
    return sorted(fleet.copies.objects)


def restored_event(fleet, replica):
    fleet.world.settle()
    [event] = [event for event in replica.events if event.kind == "restored"]
    return event


@pytest.mark.spec("COPY-10", "COPY-12", "COPY-16")
@pytest.mark.parametrize("harm", HARMS)
def test_any_needed_object_that_changed_is_refused_by_name(fleet, needed, harm):
    for name in needed:
        good = fleet.copies.objects[name]
        fleet.copies.objects[name] = HARMS[harm](good)
        assert f"the copy {name} does not verify;" in refusal(fleet, CopyDamagedError)
        fleet.copies.objects[name] = good

    assert len(serve(fleet)) == 3


@pytest.mark.spec("COPY-10")
def test_any_needed_object_that_is_gone_is_refused(fleet, needed):
    for name in needed:
        good = fleet.copies.objects.pop(name)
        end = {"2/base": (0, 0), "2/segment-2": (2, 1)}.get(short(name))
        told = f"{PREFIX} end at {end}, but (2, 2) was stored" if end else f"{name} is missing;"
        assert told in refusal(fleet, CopyDamagedError)
        fleet.copies.objects[name] = good


@pytest.mark.spec("COPY-16")
def test_no_two_objects_can_change_places(fleet, needed):
    objects = fleet.copies.objects
    for one, other in itertools.combinations(needed, 2):
        objects[one], objects[other] = objects[other], objects[one]
        assert "does not verify" in refusal(fleet, CopyDamagedError)
        objects[one], objects[other] = objects[other], objects[one]


@pytest.mark.spec("COPY-16")
@pytest.mark.parametrize("number", [3, 10**15])
def test_a_segment_cannot_be_replayed_under_a_later_number(fleet, number):
    serve(fleet, "1A", "1B")
    objects = fleet.copies.objects
    objects[f"{PREFIX}e{1:016}/segment-{number:016}"] = objects[whole(fleet, "1/segment-1")]

    assert f"segment-{3:016}" in refusal(fleet, CopyDamagedError)


@pytest.mark.spec("COPY-16")
@pytest.mark.parametrize("other", [(ACME, BOB), ("other", ALICE)])
def test_the_copies_of_another_tenant_or_organization_do_not_verify(fleet, replica, other):
    serve(fleet, "mine")
    write(replica.open_tenant(*other), "theirs")
    for name in fleet.copies.list(PREFIX):
        fleet.copies.objects[name] = fleet.copies.objects[name.replace(NAME, "/".join(other))]

    assert "does not verify" in refusal(fleet, CopyDamagedError)


@pytest.mark.spec("COPY-10")
def test_a_segment_applies_only_to_its_own_parent(fleet, tenant):
    write(tenant, "1A")
    put_back = saved(fleet)
    write(tenant, "1B")
    tenant.release()
    serve(fleet, "2A")
    name = whole(fleet, "2/segment-1")
    after_1b = fleet.copies.objects[name]
    put_back()
    fleet.let_the_store_clock_pass()
    serve(fleet, "2A")
    fleet.copies.objects[name] = after_1b

    assert f"{name} belongs to another history;" in refusal(fleet, CopyDamagedError)


@pytest.mark.spec("COPY-2", "COPY-10")
@pytest.mark.usefixtures("small_parts")
def test_the_chunks_of_two_attempts_never_mix(fleet):
    serve(fleet)
    put_back = saved(fleet)
    serve(fleet, "first")
    chunk = whole(fleet, "2/segment-1.0")
    first = fleet.copies.objects[chunk]
    put_back()
    fleet.sleep(1)
    serve(fleet, "second")
    fleet.copies.objects[chunk] = first

    told = refusal(fleet, CopyDamagedError)
    assert f"{whole(fleet, '2/segment-1')} has another attempt's chunk;" in told


@pytest.mark.spec("COPY-10")
@pytest.mark.parametrize("steps", [(), ("1A",)], ids=["never written", "written"])
def test_an_emptied_copy_store_never_yields_an_empty_tenant(fleet, replica, tmp_path, steps):
    serve(fleet, *steps)
    fleet.copies.objects.clear()

    for _ in range(2):
        assert "right copy store" in refusal(fleet, CopyDamagedError)
    with pytest.raises(CopyDamagedError):
        exported(replica, tmp_path)


@pytest.mark.spec("COPY-10")
def test_a_copy_store_from_an_old_backup_is_refused(fleet):
    serve(fleet, "1A")
    backup = dict(fleet.copies.objects)
    serve(fleet, "2A")
    fleet.copies.objects = backup

    assert "end at (1, 1), but (2, 1) was stored" in refusal(fleet, CopyDamagedError)


@pytest.mark.spec("LIMIT-3")
def test_the_deletion_of_a_segment_newer_than_the_latest_renewal_goes_unnoticed(fleet, tenant):
    write(tenant, "1A")
    fleet.sleep(10)
    write(tenant, "1B")
    del fleet.copies.objects[whole(fleet, "1/segment-2")]

    assert fleet.take_over().run(seats) == ["1A"]


@pytest.mark.spec("COPY-9")
@pytest.mark.usefixtures("small_parts")
@pytest.mark.parametrize("part", ["1/snapshot-3", "1/snapshot-3.0"])
def test_a_damaged_snapshot_falls_back_with_no_loss(fleet, replica, part):
    serve(fleet, "1A", SNAPSHOT, "1B", SNAPSHOT, "1C", SNAPSHOT, "1D", retain=0)
    damaged = flip(fleet, part).partition(".")[0]

    assert replica.open().run(seats) == ["1A", "1B", "1C", "1D"]
    assert restored_event(fleet, replica).skipped == (damaged,)


@pytest.mark.spec("COPY-9")
def test_after_a_fallback_there_are_two_good_snapshots_again(fleet):
    serve(fleet, "1A", SNAPSHOT, "1B", SNAPSHOT, "1C", retain=0)
    flip(fleet, "1/snapshot-2")
    fleet.sleep(1)
    with fleet.replica(retain=0) as replica:
        collect(tenant := replica.open())
        write(tenant, "2A")

    changes = [call for call in sent(replica) if call.startswith(("put", "delete"))]
    assert changes == ["put 2/snapshot-0", "put 2/base", "delete 1/snapshot-2", "put 2/segment-1"]
    snapshots = [[1, 1, START_MS + 1], [2, 0, START_MS + 1000]]
    assert base_of(fleet, 2).body["line"] == [snapshots, [[1, 2, 3]]]
    put_back = saved(fleet)
    for either in "1/snapshot-1", "2/snapshot-0":
        put_back()
        flip(fleet, either)
        assert serve(fleet) == ["1A", "1B", "1C", "2A"]


@pytest.mark.spec("COPY-9")
def test_a_fallback_goes_past_every_damaged_snapshot_to_the_origin(fleet, replica):
    serve(fleet, "1A", SNAPSHOT, "1B", SNAPSHOT)
    damaged = flip(fleet, "1/snapshot-2"), flip(fleet, "1/snapshot-1")

    assert replica.open().run(seats) == ["1A", "1B"]
    assert restored_event(fleet, replica).skipped == damaged


@pytest.mark.spec("COPY-9")
@pytest.mark.usefixtures("small_parts")
def test_a_fallback_starts_from_an_empty_file(fleet, tmp_path):
    sealed = SealedObjects(TenantObjects(fleet.copies, TenantKey(ACME, ALICE)), KEY)
    origin, damaged = Snapshot(ORIGIN, 0), Snapshot(Position(1, 0), 1)
    image = Image(
        lambda length, offset: b"x" * length, PAGE, 5, run_checksum(1, b"x" * 5 * PAGE, PAGE)
    )
    sealed.put_snapshot(damaged, ORIGIN, image, no_progress)
    flip(fleet, "1/snapshot-0.1")
    path = tmp_path / "restored"

    restore(sealed, Timeline((origin, damaged)), path, Pool(fleet.new_runtime(), 1), no_progress)

    assert path.read_bytes() == b""


@pytest.mark.spec("COPY-9")
def test_a_missing_snapshot_that_the_base_names_is_reported(fleet, replica):
    serve(fleet, "1A", SNAPSHOT)
    serve(fleet)
    name = whole(fleet, "1/snapshot-1")
    del fleet.copies.objects[name]

    assert replica.open().run(seats) == ["1A"]
    assert restored_event(fleet, replica).skipped == (name,)


@pytest.mark.spec("COPY-9")
def test_a_fallback_cut_off_at_any_store_call_loses_nothing(fleet):
    serve(fleet, SNAPSHOT, "1A", SNAPSHOT, retain=0)
    flip(fleet, "1/snapshot-1")

    for _ in deaths(fleet, lambda replica: replica.open(), retain=0):
        assert serve(fleet) == ["1A"]


@pytest.mark.spec("COPY-9")
def test_a_store_that_does_not_answer_is_no_reason_to_fall_back(fleet, replica):
    serve(fleet, "1A", SNAPSHOT)
    replica.copies.fail("get", naming="snapshot", times=2)

    with pytest.raises(StoreUnavailableError):
        replica.open()


@pytest.mark.spec("COPY-23")
@pytest.mark.parametrize("call", ["get base", "get snapshot", "get segment", "list", "identity"])
def test_a_read_that_fails_once_is_tried_again(fleet, replica, tmp_path, call):
    serve(fleet, "1A", SNAPSHOT, "2B")
    method, _, kind = call.partition(" ")
    link = replica.leases if method == "identity" else replica.copies

    link.fail(method, naming=kind)
    replica.leases.fail("read")
    assert exported(replica, tmp_path) == ["1A", "2B"]

    link.fail(method, naming=kind)
    replica.leases.fail("read")
    assert replica.open(create=False).run(seats) == ["1A", "2B"]


@pytest.mark.spec("COPY-10")
def test_with_both_snapshots_damaged_the_open_is_refused(fleet):
    serve(fleet, "1A", SNAPSHOT, "1B", SNAPSHOT, retain=0)
    flip(fleet, "1/snapshot-2")

    assert flip(fleet, "1/snapshot-1") in refusal(fleet, CopyDamagedError)


@pytest.mark.spec("COPY-9")
def test_a_fallback_never_crosses_a_replace(fleet, replica, tmp_path):
    serve(fleet, "old", SNAPSHOT)
    replica.import_ledger(ACME, ALICE, ledger_file(tmp_path, "new"), replace=True)

    assert flip(fleet, "2/snapshot-0") in refusal(fleet, CopyDamagedError)
