"""Releasing the leases of an owner that has provably died, and of no other."""

import json
import os
import shutil
from pathlib import Path

import pytest

from models.defaults import BOB, CAROL, TTL
from tenure import LeaseHeldError, TenureError
from tenure.lease.terms import MAX_TTL_S
from tenure.replica import dead_owners
from tenure.router import replica_of
from tests.fleet import Fleet, book, descriptors, seats

pytestmark = pytest.mark.skipif(not dead_owners._boot_id(), reason="this system has no boot id")


@pytest.fixture
def contender(fleet):
    return fleet.replica()


@pytest.fixture
def owner(fleet, contender):
    owner = fleet.replica()
    owner.open().run(book("1A"))
    return owner


def folder_of(replica):
    return replica_of(replica).services.workdir._path


def kill(replica):
    """Its stores hear no more of it, and the kernel frees its lock."""
    replica.leases.down = replica.copies.down = True
    replica_of(replica).services.workdir._descriptor.close()


def notes(fleet):
    return sorted(fleet.workdir.rglob("lease.json"))


@pytest.mark.spec("DEAD-1", "DEAD-3")
def test_a_contender_releases_all_of_a_dead_owners_leases_and_its_own_tenant_first(
    fleet, owner, contender
):
    for tenant_id in BOB, CAROL:
        owner.open(tenant_id).run(book("1B"))
    fleet.sleep(TTL / 4)
    watermark, folder = fleet.row(CAROL).watermark, folder_of(owner)
    kill(owner)
    contender.calls.clear()

    assert contender.open(BOB).run(seats) == ["1B"]
    fleet.world.settle()

    assert contender.methods()[:3] == ["acquire", "identity", "release"]
    assert (fleet.row(CAROL).owner, fleet.row(CAROL).watermark) == (None, watermark)
    assert (folder.exists(), fleet.world.now) == (False, TTL / 4)


@pytest.mark.spec("DEAD-3")
def test_no_contender_waits_for_the_release_of_other_tenants(fleet, owner, contender):
    for tenant_id in BOB, CAROL:
        owner.open(tenant_id)
    second = fleet.replica()
    kill(owner)
    contender.leases.on("release", lambda: contender.runtime.sleep(1), times=3)

    assert (contender.open().epoch, fleet.world.now) == (2, 1)
    fleet.sleep(0.1)  # the contender is in the folder, at the first of the others
    assert [second.open(each).epoch for each in (BOB, CAROL)] == [2, 2]
    assert fleet.world.now == 1.1
    fleet.sleep(3)
    assert len(notes(fleet)) == 3


@pytest.mark.spec("DEAD-3")
def test_a_replica_that_starts_releases_them_too_and_otherwise_calls_no_store(fleet, owner):
    assert fleet.replica().methods() == []
    kill(owner)

    assert fleet.replica().methods() == ["identity", "release"]
    assert (fleet.row().owner, notes(fleet)) == (None, [])


@pytest.mark.spec("DEAD-3")
def test_the_ledgers_go_first_and_a_note_stays_until_its_release(fleet, owner, contender):
    (folder_of(owner) / "scratch").mkdir()
    (folder_of(owner) / "scratch" / "export.db").touch()
    kill(owner)
    before = descriptors()
    contender.leases.fail("release", times=2)

    with pytest.raises(LeaseHeldError):
        contender.open()
    fleet.world.settle()

    assert contender.methods().count("acquire") == 1
    assert (fleet.live_ledgers(), len(notes(fleet)), descriptors()) == ([], 1, before)
    assert contender.open().epoch == 2


@pytest.mark.spec("DEAD-3")
def test_a_live_owners_lease_starts_no_background_work(owner, contender, monkeypatch):
    monkeypatch.setattr(contender.runtime, "spawn", pytest.fail)

    with pytest.raises(LeaseHeldError):
        contender.open()
    monkeypatch.undo()


@pytest.mark.spec("DEAD-3")
def test_a_stale_note_frees_no_later_grant(fleet, owner, contender):
    owner.leases.down = True
    successor = fleet.take_over()
    kill(owner)

    with pytest.raises(LeaseHeldError):
        contender.open()
    successor.run(book("1B"))


@pytest.mark.spec("DEAD-3")
def test_a_live_owners_lease_is_not_tried_again_for_anothers_death(fleet, owner, contender):
    other = fleet.replica()
    other.open(BOB)
    kill(other)

    with pytest.raises(LeaseHeldError):
        contender.open()
    fleet.world.settle()
    assert contender.methods() == ["acquire", "identity", "release"]


@pytest.mark.spec("DEAD-2")
@pytest.mark.parametrize(
    "sign", ["silence", "a missing folder", "a copied folder", "a moved folder"]
)
def test_nothing_else_passes_for_death(fleet, owner, contender, sign):
    folder = folder_of(owner)
    elsewhere = folder.with_name(f"{folder.name}-2")
    if sign == "a missing folder":
        shutil.rmtree(folder)
    elif sign == "a copied folder":
        shutil.copytree(folder, elsewhere)
    elif sign == "a moved folder":
        folder.rename(elsewhere)
        owner.open(BOB)  # for which it makes a new folder
    owner.leases.down = True
    fleet.sleep(TTL / 2)

    with pytest.raises(LeaseHeldError):
        contender.open()
    fleet.world.settle()

    assert "release" not in contender.methods()
    assert elsewhere.exists() == (sign == "a moved folder")


@pytest.mark.spec("DEAD-2", "FILE-3")
@pytest.mark.parametrize("fate", [os.rmdir, lambda path: path.rename(path.with_name("moved"))])
def test_a_folder_that_is_gone_keeps_its_lock_and_its_inode_until_the_close(fleet, fate):
    before, replica = descriptors(), fleet.replica()
    replica.open().release()
    fate(folder_of(replica))
    replica.open().release()
    assert descriptors() == before + 2

    replica.close()
    assert descriptors() == before


@pytest.mark.spec("DEAD-2")
@pytest.mark.parametrize(
    "why", ["another boot", "no boot id", "a torn note", "a foreign note", "an unreadable note"]
)
def test_a_note_that_proves_nothing_is_only_removed(fleet, contender, monkeypatch, why):
    if why == "no boot id":
        monkeypatch.setattr(dead_owners, "_boot_id", lambda: None)
    owner = fleet.replica()
    owner.open()
    [note] = notes(fleet)
    if why == "another boot":
        monkeypatch.setattr(dead_owners, "_boot_id", lambda: "another")
    elif why == "an unreadable note":
        note.unlink()
        note.mkdir()
    elif why != "no boot id":
        note.write_text(note.read_text()[:20] if why == "a torn note" else json.dumps([1]))
    kill(owner)

    with pytest.raises(LeaseHeldError):
        contender.open()
    fleet.world.settle()
    assert (notes(fleet), fleet.live_ledgers()) == ([], [])


@pytest.mark.spec("DEAD-3")
def test_another_stores_replica_leaves_the_notes_for_as_long_as_a_lease_can_last(
    fleet, owner, tmp_path
):
    other = Fleet(tmp_path / "other")
    other.workdir = fleet.workdir
    kill(owner)

    for seconds, left in (0, 1), (MAX_TTL_S, 1), (1, 0):
        other.sleep(seconds)
        assert other.replica().methods() == ["identity"]
        assert (len(notes(fleet)), fleet.live_ledgers()) == (left, [])
    other.close()


@pytest.mark.spec("DEAD-1")
def test_an_owner_that_dies_during_its_restore_is_released_too(fleet, owner, contender):
    owner.open().release()
    opener = fleet.replica()
    hold = opener.copies.hold("get", naming="segment")
    fleet.start(opener.open)
    assert hold.reached.is_set
    kill(opener)

    assert contender.open().epoch == 3
    hold.release()


@pytest.mark.spec("DEAD-3")
@pytest.mark.parametrize("step", ["read_bytes", "utime", "stat", "glob"])
def test_another_replica_may_clear_the_folder_at_any_step(
    fleet, owner, contender, monkeypatch, step
):
    def clear_first(path, *args, **kwargs):
        if folder in Path(path).parents and (step == "glob" or Path(path) == note):
            monkeypatch.undo()
            shutil.rmtree(folder)
            raise FileNotFoundError
        return usual(path, *args, **kwargs)

    folder, [note] = folder_of(owner), notes(fleet)
    kill(owner)
    holder = os if step == "utime" else Path
    usual = getattr(holder, step)
    monkeypatch.setattr(holder, step, clear_first)

    assert not replica_of(contender).services.workdir.remove_dead_folders(lambda note: False)
    assert not folder.exists()


@pytest.mark.spec("DEAD-3")
def test_a_note_goes_as_soon_as_its_lease_is_released(fleet, owner, contender):
    owner.open(BOB)
    kill(owner)

    workdir = replica_of(contender).services.workdir
    assert workdir.remove_dead_folders(lambda note: note.name.endswith(BOB))

    assert [BOB in str(note) for note in notes(fleet)] == [False]


@pytest.mark.spec("DEAD-1", "FILE-3")
def test_an_open_that_outlives_its_workdir_fails_with_a_tenure_error(contender):
    contender.copies.on("list", replica_of(contender).services.workdir.close)

    with pytest.raises(TenureError):
        contender.open()
