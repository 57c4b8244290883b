"""The archive takes packs and snapshots, and a tenant that uses one is never read without it."""

import re

import pytest

from models.defaults import ACME, ALICE, BOB
from tenure import (
    OutcomeUnknownError,
    StoreMismatchError,
    StoreUnavailableError,
    UsageError,
    operations,
)
from tenure.copies.objects import TenantObjects
from tenure.copies.plan import PackIndex
from tenure.ids import TenantKey
from tenure.lease.rules import Position
from tenure.tenant import handle_of
from tests.copies.support import (
    PREFIX,
    SNAPSHOT,
    EditableLeases,
    UnorderedCopies,
    exported,
    ledger_file,
    lose_markers,
    refusal,
    sent,
    serve,
    short,
    stored,
    write,
)
from tests.fleet import FleetLink, collect, pack_early, seats

pytestmark = pytest.mark.spec("COPY-29")

ID = "archive.id"


@pytest.fixture(autouse=True)
def _early(monkeypatch):
    pack_early(monkeypatch, 2)


@pytest.fixture
def archive():
    return UnorderedCopies()


def held(archive):
    return [short(name) for name in sorted(archive.list(PREFIX))]


def kinds(fleet):
    """What the copy store holds, with no archive's id."""
    return [re.sub(r"archive-.*", "marker", name) for name in stored(fleet)]


def linked(fleet, archive, **settings):
    """A replica whose calls to the archive are recorded with its others, and that link."""
    calls = []
    link = FleetLink(archive, fleet.new_runtime(), calls)
    replica = fleet.replica(archive=link, **settings)
    link._calls = replica.calls
    return replica, link


@pytest.mark.usefixtures("small_parts")
def test_packs_and_snapshots_go_there_and_the_rest_stays(fleet, archive, tmp_path):
    serve(fleet, "A", "B", "C", SNAPSHOT, "D", archive=archive)

    assert held(archive) == ["1/pack-3-2", "1/snapshot-3", "1/snapshot-3.0"]
    assert kinds(fleet) == ["1/marker", "1/base", "1/segment-1", "1/segment-1.0", "1/segment-4"]
    marker, archive_id = min(fleet.copies.list(PREFIX)), archive.get(ID)
    assert (marker[-32:].encode(), fleet.copies.get(marker)) == (archive_id, archive_id)
    assert exported(fleet.replica(archive=archive), tmp_path, at="1:2") == ["A", "B"]
    assert serve(fleet, archive=archive) == list("ABCD")


def test_the_marker_comes_first_and_the_copy_store_is_listed_first(fleet, archive):
    replica, _ = linked(fleet, archive, retain=0)
    tenant = replica.open()
    assert sent(replica).count("list") == 1

    write(tenant, SNAPSHOT, SNAPSHOT)

    calls = [call.partition("archive")[0] for call in sent(replica) if "get" not in call]
    assert calls == [
        *("put ", "put ", "put ", "put 1/notice", "put 1/", "put 1/snapshot-0", "read"),
        *("put 1/notice", "put 1/", "put 1/snapshot-0", "read", "list", "list"),
    ]


def test_it_can_be_added_to_a_tenant_whose_history_lies_in_the_copy_store(fleet, archive):
    serve(fleet, "A", "B", SNAPSHOT)
    assert serve(fleet, "C", "D", SNAPSHOT, archive=archive) == list("ABCD")
    assert held(archive) == ["2/pack-2-1", "2/snapshot-2"]

    assert serve(fleet, SNAPSHOT, archive=archive, retain=0) == list("ABCD")

    assert held(archive) == ["2/snapshot-2", "3/snapshot-0"]
    assert kinds(fleet) == ["2/marker", "2/base", "3/marker", "3/base"]


@pytest.mark.parametrize("steps", [("A", "B"), (SNAPSHOT,)])
def test_a_marker_stays_until_the_history_holds_nothing_of_its_epoch(fleet, archive, steps):
    serve(fleet, *steps, archive=archive)
    serve(fleet, SNAPSHOT, archive=archive, retain=0)
    assert "1/marker" in kinds(fleet)

    serve(fleet, SNAPSHOT, archive=archive, retain=0)

    assert "1/marker" not in kinds(fleet)
    assert held(archive) == ["2/snapshot-0", "3/snapshot-0"]


@pytest.mark.parametrize("given", ["none", "an empty one", "another"])
def test_a_missing_or_wrong_one_is_refused_by_name(fleet, archive, tmp_path, given):
    serve(fleet, "A", "B", archive=archive)
    other = None if given == "none" else UnorderedCopies()
    if given == "another":
        other.put_if_absent(ID, b"0" * 32)
    replica = fleet.replica(archive=other)

    told = refusal(fleet, StoreMismatchError, archive=other)

    assert f"{PREFIX} uses the archive {archive.get(ID).decode()}, but " in told
    assert ("pass archive=" if other is None else "another archive.id or none") in told
    for call in lambda: exported(replica, tmp_path), lambda: replica.forget(ACME, ALICE):
        with pytest.raises(StoreMismatchError, match="uses the archive"):
            call()
    assert serve(fleet, archive=archive) == ["A", "B"]


def test_an_id_that_was_put_back_by_hand_may_end_its_line(fleet, archive):
    serve(fleet, "A", "B", archive=archive)
    archive.objects[ID] += b"\r\n"

    assert serve(fleet, archive=archive) == ["A", "B"]


def test_each_further_object_costs_one_check_of_the_id(fleet, archive):
    replica, _ = linked(fleet, archive)
    write(replica.open(), SNAPSHOT)
    sent(replica)

    write(replica.open(), SNAPSHOT)

    marker = f"put 1/archive-{archive.get(ID).decode()}"
    assert sent(replica) == [f"get {ID}", "put 1/notice", marker, "put 1/snapshot-0", "read"]


def test_a_deletion_of_what_is_not_there_needs_no_archive(fleet, archive):
    serve(fleet)
    serve(fleet)

    serve(fleet, archive=archive)

    assert stored(fleet) == ["2/base", "3/base"]


def test_a_tenant_with_no_marker_opens_without_it(fleet, archive):
    serve(fleet, SNAPSHOT, archive=archive)
    replica, link = linked(fleet, archive)
    link.down = True

    assert replica.open(BOB).run(seats) == []


@pytest.mark.spec("COPY-30")
def test_an_older_listing_that_ends_later_hides_nothing(fleet, archive, monkeypatch):
    serve(fleet, "A", "B", archive=archive)
    objects = TenantObjects(fleet.copies, TenantKey(ACME, ALICE), archive)
    pack = PackIndex(objects.listing()).holding(Position(1, 1))
    monkeypatch.setattr(archive, "list", lambda _: [])

    objects.listing()

    assert objects.get(pack.name) == archive.get(PREFIX + pack.name)


@pytest.mark.usefixtures("small_parts")
def test_a_failed_snapshot_takes_its_chunks_back_from_there(fleet, archive):
    replica, link = linked(fleet, archive)
    link.fail("put_if_absent", naming=".000001", times=2)
    write(replica.open(), "long" * 3000)

    with pytest.raises(StoreUnavailableError):
        replica.open().snapshot()

    assert held(archive) == []


def test_an_owner_forgets_where_its_deleted_objects_lay(fleet, archive):
    tenant = fleet.replica(archive=archive, retain=0).open()

    write(tenant, *[SNAPSHOT] * 4)

    assert len(handle_of(tenant).snapshots._snapshotter.sealed.objects._archived) == 2


def test_something_that_is_no_store_is_refused(fleet):
    with pytest.raises(UsageError, match="archive must be"):
        fleet.replica(archive=object())


def test_its_outage_fails_no_commit_and_what_waited_is_packed_afterwards(fleet, archive):
    replica, link = linked(fleet, archive)
    tenant = replica.open()
    link.down = True
    for seat in "ABCD":
        write(tenant, seat)
        fleet.sleep(1)
    assert set(fleet.heard(replica, "renewed")[2:]) == {"snapshot_failed"}

    link.down = False
    fleet.sleep(5)

    assert (held(archive), kinds(fleet)) == (["1/pack-2-1", "1/pack-4-3"], ["1/marker", "1/base"])


@pytest.mark.parametrize("in_this_epoch", [False, True])
def test_an_owner_whose_archive_is_swapped_stores_nothing_there_and_serves_on(
    fleet, archive, in_this_epoch
):
    if not in_this_epoch:
        serve(fleet, "A", SNAPSHOT, archive=archive)
    tenant = fleet.replica(archive=archive).open()
    if in_this_epoch:
        write(tenant, "A", SNAPSHOT)
    archive.objects.clear()

    with pytest.raises(StoreMismatchError, match=f"{PREFIX} uses the archive"):
        tenant.snapshot()

    write(tenant, "B")
    assert (tenant.run(seats), archive.objects) == (["A", "B"], {})


def test_it_may_be_the_copy_store_itself(fleet, tmp_path):
    replica = fleet.replica(archive=fleet.copies)
    replica.import_ledger(ACME, ALICE, ledger_file(tmp_path, "A"))

    assert serve(fleet, "B", "C", archive=fleet.copies) == list("ABC")
    assert replica.forget(ACME, ALICE)
    assert fleet.copies.list(PREFIX) == []


@pytest.mark.spec("OPS-10", "COPY-15")
@pytest.mark.parametrize("was_its_own_archive", [False, True])
def test_after_a_move_that_makes_the_old_store_the_archive_both_are_erased(
    fleet, was_its_own_archive
):
    old = fleet.copies
    serve(fleet, "A", SNAPSHOT, "B", archive=old if was_its_own_archive else None)
    fleet.copies, fleet.leases = UnorderedCopies(), EditableLeases(fleet.store_runtime)
    replica = fleet.replica(archive=old)
    operations.copy_in(replica, ACME, ALICE, old)
    assert sorted(fleet.copies.list(PREFIX)) == sorted(old.list(PREFIX))
    operations.recover(replica, ACME, ALICE)
    assert replica.open().run(seats) == ["A", "B"]

    replica.forget(ACME, ALICE)

    assert (stored(fleet), held(old)) == ([], [])


def test_each_object_is_deleted_only_where_it_lies(fleet, archive):
    serve(fleet, "A", SNAPSHOT, archive=archive)
    replica, _ = linked(fleet, archive)

    replica.forget(ACME, ALICE)

    assert replica.methods().count("delete") == 5


@pytest.mark.spec("OPS-12")
def test_a_compact_leaves_only_its_two_snapshots_there(fleet, archive):
    serve(fleet, "A", "B", SNAPSHOT, archive=archive)
    tenant = fleet.replica(archive=archive).open()
    write(tenant, "C", "D")
    fleet.sleep(1)

    tenant.compact()

    assert held(archive) == ["2/snapshot-3"] * 2


@pytest.mark.spec("COPY-15")
def test_a_forget_deletes_the_marker_last(fleet, archive):
    serve(fleet, "A", "B", SNAPSHOT, "C", archive=archive)
    replica, link = linked(fleet, archive)
    link.fail("delete", naming="pack")
    with pytest.raises(OutcomeUnknownError):
        replica.forget(ACME, ALICE)
    assert "1/marker" in kinds(fleet)

    replica.forget(ACME, ALICE)

    assert (held(archive), stored(fleet)) == ([], [])


@pytest.mark.spec("COPY-15", "LIMIT-50")
def test_forgetting_again_finds_an_upload_that_landed_after_its_marker_was_gone(fleet, archive):
    old, link = linked(fleet, archive)
    late = link.hold("put_if_absent", naming="pack")
    write(old.open(), "A", "B")
    fleet.sleep(1)
    fleet.let_the_store_clock_pass()
    eraser = fleet.replica(archive=archive)
    eraser.forget(ACME, ALICE)
    late.release()
    fleet.world.settle()
    assert (held(archive), stored(fleet)) == (["1/pack-2-1"], [])

    eraser.forget(ACME, ALICE)

    assert held(archive) == []


@pytest.mark.spec("COPY-15")
def test_a_frozen_forget_cannot_take_the_marker_of_the_next_life(fleet, archive):
    serve(fleet, "A", "B", archive=archive)
    eraser = fleet.replica(archive=archive)
    frozen = eraser.copies.hold("delete", naming="archive-")
    forget = fleet.start(eraser.forget, ACME, ALICE)
    tenant = fleet.take_over(archive=archive)
    write(tenant, "C", "D")
    tenant.release()
    collect(tenant)

    frozen.release()
    forget.result()

    assert serve(fleet, archive=archive) == ["C", "D"]


@pytest.mark.spec("COPY-25")
def test_an_owner_that_heals_puts_its_marker_back(fleet, archive):
    with fleet.replica(archive=archive) as replica:
        write(replica.open(), "A", "B", SNAPSHOT, "C")
        fleet.sleep(1)
        lose_markers(fleet)

        assert next(operations.verify(replica, ACME, ALICE)).problems

    assert serve(fleet, archive=archive) == list("ABC")


@pytest.mark.spec("COPY-25")
def test_what_a_marker_holds_does_not_matter(fleet, archive):
    tenant = fleet.replica(archive=archive).open()
    write(tenant, "A", SNAPSHOT)
    fleet.copies.objects[min(fleet.copies.list(PREFIX))] = b"damaged"

    tenant.snapshot()

    assert held(archive) == ["1/snapshot-1"] * 2


@pytest.mark.spec("OPS-12")
def test_a_compact_erases_the_archive_although_the_marker_was_lost(fleet, archive):
    tenant = fleet.replica(archive=archive).open()
    write(tenant, "A", SNAPSHOT, "B")
    lose_markers(fleet)

    tenant.compact()

    assert held(archive) == ["1/snapshot-3"] * 2
