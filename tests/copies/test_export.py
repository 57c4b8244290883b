"""An export holds no lease, so anything may happen while it reads."""

import itertools

import pytest

from models.defaults import ACME, ALICE
from tenure import BusyError, CopyDamagedError, OutcomeUnknownError, UnknownTenantError
from tenure.copies.storage import MAX_READ_TRIES
from tenure.ids import TenantKey
from tenure.lease.rules import Position
from tenure.router import replica_of
from tests.copies.support import (
    PAGE,
    PREFIX,
    SNAPSHOT,
    exported,
    flip,
    ledger_file,
    sent,
    serve,
    whole,
    write,
)
from tests.fleet import book, pack_early

pytestmark = pytest.mark.spec("COPY-17")


@pytest.fixture
def owner(fleet):
    return fleet.replica(retain=0).open()


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out"


def test_an_export_reads_the_row_before_and_after_and_writes_to_no_store(replica, owner, folder):
    write(owner, "1A", SNAPSHOT, "1B")

    assert exported(replica, folder) == ["1A", "1B"]
    fetches = "get 1/base", "get 1/snapshot-1", "get 1/segment-2"
    assert sent(replica) == ["read", "list", "list", *fetches, "read"]


def test_a_tenant_that_was_never_written_exports_empty(replica, owner, folder):
    assert exported(replica, folder) == []


def test_an_unknown_tenant_is_not_created(fleet, replica, folder):
    with pytest.raises(UnknownTenantError):
        exported(replica, folder)
    assert (sent(replica), list(folder.iterdir())) == (["read"], [])


def test_commits_snapshots_and_renewals_meanwhile_do_not_restart_it(fleet, replica, owner, folder):
    write(owner, "1A")
    replica.copies.on("get", lambda: (write(owner, "1B", SNAPSHOT), fleet.sleep(5)))

    assert exported(replica, folder) == ["1A"]


@pytest.mark.parametrize("reached", ["base", "snapshot", "segment"])
def test_a_prune_during_the_read_starts_it_over(replica, owner, folder, reached):
    write(owner, "1A", SNAPSHOT, "1B")
    replica.copies.on("get", lambda: write(owner, "1C", SNAPSHOT, SNAPSHOT), naming=reached)

    assert exported(replica, folder) == ["1A", "1B", "1C"]


def test_a_listing_that_a_prune_overtook_gives_no_empty_ledger(
    fleet, replica, owner, folder, monkeypatch
):
    """It need show only what was there from its start to its end: here, the base."""
    write(owner, "1A", SNAPSHOT, SNAPSHOT)
    listings = iter([[whole(fleet, "1/base")]] * 2)
    truth = fleet.copies.list(PREFIX)
    monkeypatch.setattr(fleet.copies, "list", lambda prefix: next(listings, truth))

    assert exported(replica, folder) == ["1A"]


@pytest.mark.spec("COPY-30")
def test_a_listing_that_missed_both_a_pack_and_its_segments_gets_that_pack(
    fleet, replica, owner, folder, monkeypatch
):
    pack_early(monkeypatch, 2)
    write(owner, "1A", SNAPSHOT, "1B", "1C")
    fleet.sleep(1)
    truth = fleet.copies.list(PREFIX)
    listings = iter([[name for name in truth if "pack" not in name]])
    monkeypatch.setattr(fleet.copies, "list", lambda prefix: next(listings, truth))

    assert exported(replica, folder) == ["1A", "1B", "1C"]
    assert sent(replica).count("list") == 2


@pytest.mark.spec("COPY-30")
@pytest.mark.parametrize("skipped", ["pack-1-1", "pack-3-2"])
def test_a_gap_that_a_pack_has_filled_since_starts_it_over(
    fleet, replica, owner, folder, monkeypatch, skipped
):
    pack_early(monkeypatch, 1)
    for run in "A", "BC", "DEF":
        write(owner, *run)
        fleet.sleep(1)
    truth, name = fleet.copies.list(PREFIX), whole(fleet, f"1/{skipped}")
    listings = iter([[each for each in truth if each != name]] * 2)
    monkeypatch.setattr(fleet.copies, "list", lambda prefix: next(listings, truth))

    assert exported(replica, folder, at="1:5") == list("ABCDE")


@pytest.mark.spec("COPY-30")
def test_a_reading_stands_beside_segments_that_were_packed_before_it(
    fleet, replica, owner, monkeypatch
):
    pack_early(monkeypatch, 2)
    write(owner, "A", "B")
    fleet.sleep(1)

    assert replica_of(replica).view(TenantKey(ACME, ALICE)).is_unchanged()


@pytest.mark.spec("COPY-30")
def test_new_segments_and_chunks_are_no_reason_to_list_again(fleet, replica, owner, folder):
    def go_on():
        write(owner, "1B")
        fleet.copies.objects[f"{PREFIX}e{1:016}/snapshot-{2:016}-{0:016}.000000"] = b""

    write(owner, "1A")
    replica.copies.on("list", go_on, after=True)

    assert exported(replica, folder) == ["1A"]
    assert sent(replica).count("list") == 2


@pytest.mark.spec("COPY-30")
def test_it_gives_up_if_each_listing_shows_something_new(replica, owner, folder):
    replica.copies.on("list", owner.snapshot, times=100)

    with pytest.raises(BusyError, match="under 10 readings"):
        exported(replica, folder)
    assert sent(replica).count("list") == 1 + MAX_READ_TRIES


@pytest.mark.spec("COPY-30")
def test_segments_that_are_packed_meanwhile_are_found_with_no_new_start(
    fleet, replica, owner, folder, monkeypatch
):
    def pack(segments):
        monkeypatch.setattr("tenure.copies.packs.PACK_SEGMENTS", segments)
        fleet.sleep(1)

    pack_early(monkeypatch, 2)
    pack(9)
    write(owner, "1A", "1B", SNAPSHOT, "1C", "1D")
    replica.copies.on("get", lambda: pack(2), naming="snapshot")

    assert exported(replica, folder) == ["1A", "1B", "1C", "1D"]
    calls = sent(replica)
    assert (calls.count("get 1/base"), calls.count("get 1/pack-4-3")) == (1, 1)


@pytest.mark.spec("COPY-30")
def test_a_reader_looks_again_for_as_long_as_it_finds_new_packs(fleet, replica, owner, monkeypatch):
    pack_early(monkeypatch, 1)
    view = replica_of(replica).view(TenantKey(ACME, ALICE))

    for number in 1, 2:
        write(owner, str(number))
        fleet.sleep(1)
        assert view.objects.packed_meanwhile(Position(1, number))


@pytest.mark.spec("COPY-30")
def test_lost_segments_are_looked_for_in_new_packs_only_once(fleet, replica, owner):
    write(owner, "1A", "1B", "1C", "1D")
    view = replica_of(replica).view(TenantKey(ACME, ALICE))
    sent(replica)

    found = [view.objects.packed_meanwhile(Position(1, number)) for number in (1, 2)]

    assert (found, sent(replica)) == ([None, None], ["list"])


@pytest.mark.spec("COPY-30")
def test_damage_is_reported_though_the_owner_goes_on_packing(
    fleet, replica, owner, folder, monkeypatch
):
    pack_early(monkeypatch, 3)
    write(owner, "1A", SNAPSHOT, "1B")
    name, numbers = flip(fleet, "1/base"), itertools.count()

    def pack():
        write(owner, *(str(next(numbers)) for _ in range(3)))
        fleet.sleep(1)

    replica.copies.on("get", pack, naming="base", times=100)

    with pytest.raises(CopyDamagedError, match=name):
        exported(replica, folder)
    assert sent(replica).count("get 1/base") == 1


def test_a_takeover_before_the_listing_is_no_mismatch(fleet, replica, owner, folder):
    write(owner, "1A")
    replica.copies.on("list", lambda: write(fleet.take_over(), "2A"))

    assert exported(replica, folder) == ["1A", "2A"]


def test_an_open_that_completes_before_the_listing_is_no_mismatch(fleet, replica, folder):
    serve(fleet, "1A")
    opener = fleet.replica()
    upload = opener.copies.hold("put_if_absent")
    opening = fleet.start(opener.open)
    replica.copies.on("list", lambda: (upload.release(), write(opening.result(), "2A")))

    assert exported(replica, folder) == ["1A", "2A"]


def test_a_replace_during_the_read_starts_it_over(fleet, replica, folder, tmp_path):
    serve(fleet, "old" * 5000)
    new = ledger_file(tmp_path, "new")
    replica.copies.on("get", lambda: fleet.replica().import_ledger(ACME, ALICE, new, replace=True))

    assert exported(replica, folder) == ["new"]


def test_an_acquire_during_the_read_starts_it_over(fleet, replica, folder):
    serve(fleet, "1A")
    replica.copies.on("get", lambda: fleet.leases.acquire(f"{ACME}/{ALICE}", "other", None, 1000))

    assert exported(replica, folder) == ["1A"]
    assert sent(replica).count("list") == 4


@pytest.mark.spec("COPY-15")
def test_a_forget_during_the_read_leaves_no_file(fleet, replica, folder):
    serve(fleet, "1A")
    eraser = fleet.replica()
    pause = eraser.leases.hold("mark_forgotten")
    forget = fleet.start(eraser.forget, ACME, ALICE)
    replica.copies.on("get", lambda: (pause.release(), forget.result()), naming="seg", after=True)

    with pytest.raises(UnknownTenantError):
        exported(replica, folder)
    assert list(folder.iterdir()) == []


def test_it_gives_up_on_a_tenant_that_never_stands_still(fleet, replica, folder):
    serve(fleet, "1A")
    replica.copies.on("get", lambda: serve(fleet), naming="segment", times=100)

    with pytest.raises(BusyError):
        exported(replica, folder)
    assert (sent(replica).count("list"), list(folder.iterdir())) == (2 * MAX_READ_TRIES, [])


def test_damage_is_reported_though_the_owner_goes_on_committing(fleet, replica, owner, folder):
    write(owner, "1A")
    name = flip(fleet, "1/segment-1")
    numbers = itertools.count()
    replica.copies.on("list", lambda: write(owner, str(next(numbers))), times=100)

    with pytest.raises(CopyDamagedError, match=name):
        exported(replica, folder)
    assert list(folder.iterdir()) == []


@pytest.mark.spec("COPY-9")
@pytest.mark.usefixtures("small_parts")
def test_a_fallback_leaves_nothing_of_the_damaged_snapshot(fleet, replica, owner, folder):
    write(owner, "long" * 3000, SNAPSHOT)
    flip(fleet, "1/snapshot-1.1")

    assert exported(replica, folder) == ["long" * 3000]


@pytest.mark.usefixtures("small_parts")
def test_progress_counts_the_snapshot_and_then_the_segments(replica, owner, folder):
    write(owner, "1A", SNAPSHOT, "1B", "1C")
    owner.run(lambda db: db.execute("pragma user_version = 1").close())
    heard = []

    exported(replica, folder, progress=lambda *told: heard.append(told))

    in_pages = [(2, 3), (3, 3), (2, 6), (4, 6), (5, 5)]
    assert heard == [(done * PAGE, total * PAGE) for done, total in in_pages]
    assert all(type(number) is int for told in heard for number in told)


@pytest.mark.spec("LIMIT-7")
def test_it_may_hold_a_commit_that_was_never_acknowledged(fleet, replica, tenant, folder):
    replica.leases.fail("read", times=2)
    with pytest.raises(OutcomeUnknownError):
        tenant.run(book("1A"))

    assert exported(fleet.replica(), folder) == ["1A"]


@pytest.mark.spec("LIMIT-7")
def test_it_lacks_a_commit_that_is_not_flushed_yet(fleet, replica, folder):
    lazy = fleet.replica(rpo=5)
    tenant = lazy.open()
    upload = lazy.copies.hold("put_if_absent")
    tenant.run(book("1A"))

    assert exported(replica, folder) == []
    upload.release()
