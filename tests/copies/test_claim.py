"""An archive serves one copy store, and a move passes it on."""

import re

import pytest

from models.defaults import ACME, ALICE, BOB
from tenure import StoreMismatchError, StoreUnavailableError, operations
from tests.copies.support import PREFIX, SNAPSHOT, EditableLeases, UnorderedCopies, serve, short
from tests.fleet import FleetLink, collect, pack_early

pytestmark = pytest.mark.spec("COPY-29")

ID, IN_USE = "archive.id", "archive.in-use"


@pytest.fixture
def archive(monkeypatch):
    pack_early(monkeypatch, 2)
    return UnorderedCopies()


def use_new_stores(fleet, copies=None):
    fleet.copies, fleet.leases = copies or UnorderedCopies(), EditableLeases(fleet.store_runtime)


def move(fleet, archive, source, target=None):
    use_new_stores(fleet, target)
    with fleet.replica(archive=archive) as replica:
        operations.copy_in(replica, ACME, ALICE, source)
        operations.recover(replica, ACME, ALICE)


def object_to_blame(fleet, archive, kind):
    """The object of this kind that the refusal of a new tenant's snapshot names."""
    with fleet.replica(archive=archive) as replica, pytest.raises(StoreMismatchError) as refused:
        replica.open(BOB).snapshot()
    return re.search(rf"archive\.{kind}[-\w]*", str(refused.value))[0]


def test_all_tenants_and_all_who_ask_at_once_get_one_id(fleet, archive):
    replica = fleet.replica(archive=(link := FleetLink(archive, fleet.new_runtime(), [])))
    link.on("put_if_absent", lambda: serve(fleet, SNAPSHOT, archive=archive), naming=ID)

    replica.open(BOB).snapshot()

    assert len({name[-32:] for name in fleet.copies.list("") if "/archive" in name}) == 1


@pytest.mark.parametrize("junk", [b"", b"\xff" * 32, b"0" * 33])
def test_a_damaged_id_gets_into_no_marker(fleet, archive, junk):
    archive.objects[ID] = junk

    with pytest.raises(StoreMismatchError, match="id is damaged"):
        fleet.replica(archive=archive).open().snapshot()
    assert [*map(short, fleet.copies.objects)] == ["1/base"]


def test_another_deployment_stores_and_deletes_nothing_there(fleet, archive):
    serve(fleet, "A", "B", archive=archive)
    before = dict(archive.objects)
    use_new_stores(fleet)
    other = fleet.replica(archive=archive)

    with pytest.raises(StoreMismatchError, match="another deployment's"):
        other.open().snapshot()

    assert other.forget(ACME, ALICE)
    assert archive.objects == before


@pytest.mark.spec("OPS-10")
def test_after_a_move_the_old_copy_store_stores_and_deletes_nothing_there(fleet, archive):
    serve(fleet, "A", SNAPSHOT, archive=archive)
    source, left_behind = fleet.copies, fleet.replica(archive=archive)
    move(fleet, archive, source)
    before = dict(archive.objects)

    with pytest.raises(StoreMismatchError, match="newer than"):
        left_behind.open()
    collect(tenant := left_behind.open())
    with pytest.raises(StoreMismatchError, match="moved to another copy store"):
        tenant.snapshot()

    assert archive.objects == before
    assert serve(fleet, SNAPSHOT, archive=archive) == ["A"]
    assert fleet.copies.get(IN_USE) == archive.get(ID)


@pytest.mark.spec("OPS-10")
def test_a_move_of_the_leases_alone_keeps_the_claim(fleet, archive):
    serve(fleet, "A", SNAPSHOT, archive=archive)
    fleet.leases = EditableLeases(fleet.store_runtime)
    replica = fleet.replica(archive=archive)

    operations.copy_in(replica, ACME, ALICE, fleet.copies)

    assert operations.recover(replica, ACME, ALICE).lost_through is None


def test_an_archive_that_is_found_empty_gets_no_second_id(fleet, archive):
    serve(fleet, SNAPSHOT, archive=archive)
    archive_id = archive.objects[ID].decode()
    archive.objects.clear()

    with pytest.raises(StoreMismatchError, match=f"{archive_id}, but .* or none"):
        fleet.replica(archive=archive).open(BOB).snapshot()
    assert archive.objects == {}


def test_a_replica_that_another_overtakes_does_not_take_the_archive_for_emptied(fleet, archive):
    replica = fleet.replica(archive=archive)
    replica.copies.on("get", lambda: serve(fleet, SNAPSHOT, archive=archive), naming=IN_USE)

    replica.open(BOB).snapshot()

    assert len(archive.list(ACME)) == 2


def test_a_claim_that_was_cut_short_is_finished_by_the_next(fleet, archive):
    replica = fleet.replica(archive=archive)
    replica.copies.fail("put_if_absent", naming=IN_USE, times=2)
    with pytest.raises(StoreUnavailableError):
        replica.open().snapshot()

    replica.open().snapshot()

    assert fleet.copies.get(IN_USE) == archive.get(ID)


def test_an_archive_that_was_only_tried_can_be_given_up(fleet, archive):
    serve(fleet, SNAPSHOT, archive=archive)
    fleet.replica(archive=archive).forget(ACME, ALICE)
    other = UnorderedCopies()

    fleet.copies.delete(object_to_blame(fleet, other, "in-use"))

    assert serve(fleet, "A", SNAPSHOT, archive=other) == ["A"]
    assert object_to_blame(fleet, archive, "in-use") == IN_USE


def test_a_lost_claim_can_be_put_back_by_hand(fleet, archive):
    serve(fleet, "A", SNAPSHOT, archive=archive)
    fleet.copies.delete(f"archive.claim-{archive.get(ID).decode()}")

    fleet.copies.put_if_absent(object_to_blame(fleet, archive, "claim"), b"sixteen bytes...")

    assert serve(fleet, SNAPSHOT, archive=archive) == ["A"]


@pytest.mark.spec("OPS-10")
def test_a_tenant_that_the_source_lacks_moves_no_claim(fleet, archive):
    serve(fleet, "A", SNAPSHOT, archive=archive)
    source, before = fleet.copies, dict(archive.objects)
    use_new_stores(fleet)

    operations.copy_in(fleet.replica(archive=archive), ACME, BOB, source)

    assert (archive.objects, fleet.copies.objects) == (before, {})


@pytest.mark.spec("OPS-10")
def test_a_move_cannot_take_another_deployments_archive(fleet, archive):
    serve(fleet, SNAPSHOT, archive=archive)
    use_new_stores(fleet)
    serve(fleet, "A")
    before = dict(archive.objects)

    with pytest.raises(StoreMismatchError, match="another deployment's"):
        move(fleet, archive, fleet.copies)

    assert archive.objects == before


@pytest.mark.spec("OPS-10")
@pytest.mark.parametrize("wrong_for", ["source", "target"])
def test_a_move_gives_neither_copy_store_a_second_archive(fleet, archive, wrong_for):
    fleet.replica(archive=archive).open(BOB).snapshot()
    serve(fleet, "A")
    source, given = fleet.copies, UnorderedCopies() if wrong_for == "source" else archive
    use_new_stores(fleet)
    if wrong_for == "target":
        fleet.replica(archive=UnorderedCopies()).open(BOB).snapshot()
    before = dict(fleet.copies.objects), dict(given.objects)

    with pytest.raises(StoreMismatchError, match="the copy store uses the archive"):
        operations.copy_in(fleet.replica(archive=given), ACME, ALICE, source)

    assert (fleet.copies.objects, given.objects) == before


@pytest.mark.spec("OPS-10")
def test_a_first_move_sends_no_delete_that_could_land_late(fleet, archive):
    serve(fleet, SNAPSHOT, archive=archive)
    source = fleet.copies
    use_new_stores(fleet)

    operations.copy_in(replica := fleet.replica(archive=archive), ACME, ALICE, source)

    assert "delete" not in replica.methods()


@pytest.mark.spec("OPS-10")
def test_a_source_passes_its_claim_on_once_unless_that_move_is_undone(fleet, archive):
    serve(fleet, "A", SNAPSHOT, archive=archive)
    source, leases = fleet.copies, fleet.leases
    use_new_stores(fleet)
    operations.copy_in(fleet.replica(archive=archive), ACME, ALICE, source)
    with pytest.raises(StoreMismatchError, match="moved to another copy store"):
        move(fleet, archive, source)
    assert fleet.copies.objects == {}
    fleet.copies, fleet.leases = source, leases

    archive.delete(object_to_blame(fleet, archive, "revoked"))

    assert serve(fleet, SNAPSHOT, archive=archive) == ["A"]


@pytest.mark.spec("OPS-10")
def test_the_tenants_after_the_first_follow_it(fleet, archive):
    with fleet.replica(archive=archive) as replica:
        for tenant in ALICE, BOB:
            replica.open(tenant).snapshot()
    move(fleet, archive, source := fleet.copies)
    replica = fleet.replica(archive=archive)

    operations.copy_in(replica, ACME, BOB, source)

    assert operations.recover(replica, ACME, BOB).lost_through is None


@pytest.mark.spec("OPS-10")
def test_a_move_back_to_an_earlier_copy_store_gives_it_a_new_claim(fleet, archive):
    serve(fleet, "A", SNAPSHOT, archive=archive)
    move(fleet, archive, first := fleet.copies)
    for name in first.list(PREFIX):
        first.delete(name)

    move(fleet, archive, fleet.copies, first)

    assert serve(fleet, SNAPSHOT, archive=archive) == ["A"]
