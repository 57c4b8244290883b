import sqlite3
from unittest.mock import Mock

import pytest

from models.defaults import ACME, ALICE, BOB, CAROL
from tenure import operations
from tenure.operations import verifying
from tests.copies.support import (
    PREFIX,
    SNAPSHOT,
    UnorderedCopies,
    flip,
    flipped,
    ledger_file,
    serve,
    short,
    stored,
    whole,
    write,
)
from tests.fleet import NAME, book, pack_early
from tests.operations.support import (
    IDS,
    NEW_KEY,
    lose_the_lease_store,
    noted_damage,
    problems,
    writes,
)

pytestmark = pytest.mark.spec("OPS-7")

UNSOUND = "the ledger fails integrity_check; export it to see how, or roll it back"


def test_one_flipped_bit_in_any_object_is_found_and_named(fleet, replica, small_parts, monkeypatch):
    pack_early(monkeypatch, 2)
    serve(fleet, "1A", SNAPSHOT, "2B", "3C")
    operations.rollback(replica, *IDS, "1:2")
    serve(fleet, "4D", SNAPSHOT, "5E")
    objects = fleet.copies.objects
    assert list(operations.verify(replica)) == [operations.Verified(*IDS, len(objects), ())]
    assert {"2/base", "1/snapshot-1.0", "1/segment-1.0"} <= set(stored(fleet))
    assert any("pack" in name for name in objects)

    for number, (name, data) in enumerate(list(objects.items())):
        objects[name] = flipped(data, number * 37 % len(data))
        [problem] = problems(replica)
        assert f"{name} does not verify" in problem
        objects[name] = data


@pytest.mark.parametrize(
    "missing", ["1/segment-2", "1/segment-4", "1/snapshot-2", "1/snapshot-1.0", "1/segment-1.0"]
)
def test_a_missing_object_that_no_prune_explains_is_named(fleet, replica, small_parts, missing):
    serve(fleet, "1A", SNAPSHOT, "2B", SNAPSHOT, "3C", SNAPSHOT, "4D")
    serve(fleet)
    fleet.copies.delete(name := whole(fleet, missing))

    [problem] = problems(replica)

    assert f"{name} is missing" in problem


def test_copies_short_of_the_watermark_are_found(fleet, replica):
    serve(fleet, "1A", "2B")
    fleet.copies.delete(whole(fleet, "1/segment-2"))

    [problem] = problems(replica)

    assert "end at (1, 1), but (1, 2) was stored" in problem


def test_a_ledger_that_was_corrupt_when_it_was_stored_is_found(replica, tenant):
    def corrupt(db):
        db.create_function("tag", 1, lambda _: "a secret", deterministic=True)
        db.execute("create table t (a)")
        db.execute("insert into t values ('x')")
        db.create_function("lower", 1, lambda _: "a secret", deterministic=True)
        db.execute("create index i on t (lower(a))")

    tenant.run(corrupt)

    [problem] = problems(replica)
    assert problem == UNSOUND


def test_a_ledger_that_sqlite_cannot_read_is_told_in_the_same_words(fleet, replica, monkeypatch):
    serve(fleet, "1A")
    monkeypatch.setattr(verifying, "is_sound", Mock(side_effect=sqlite3.DatabaseError("a secret")))

    assert problems(replica) == (UNSOUND,)


@pytest.mark.spec("OPS-4")
def test_it_changes_nothing_and_a_prune_beside_it_is_no_finding(fleet, replica):
    tenant = fleet.replica(retain=0).open()
    write(tenant, "1A", SNAPSHOT, "2B", SNAPSHOT, "3C")
    replica.copies.on("get", lambda: write(tenant, SNAPSHOT, SNAPSHOT), naming="segment")

    assert problems(replica) == ()
    assert not writes(replica)
    assert len(fleet.live_ledgers()) == 1


def test_what_a_failed_import_left_under_another_data_key_is_no_finding(fleet, tmp_path):
    importer = fleet.replica()
    held = importer.copies.hold("put_if_absent")
    importer.copies.fail("put_if_absent", naming="base", times=2)
    importing = fleet.start(importer.import_ledger, *IDS, ledger_file(tmp_path, "9Z"))
    write(fleet.take_over(), "1A")
    held.release()
    fleet.world.settle()

    assert importing.error
    assert "1/snapshot-0" in map(short, fleet.copies.objects)
    assert problems(fleet.replica()) == ()


def test_one_tenants_trouble_does_not_stop_the_rest(fleet, replica):
    serve(fleet, "1A")
    flip(fleet, "1/segment-1")
    fleet.replica(key=NEW_KEY).open(BOB)
    replica.open(CAROL).run(book("3C"))
    replica.open_tenant("acme-2", ALICE)
    replica.open_tenant("a-gone", ALICE)
    replica.forget("a-gone", ALICE)

    found = {each.tenant_id: each.problems for each in operations.verify(replica, ACME)}

    assert [len(found[each]) for each in (ALICE, BOB, CAROL)] == [1, 1, 0]
    assert "which this replica lacks" in found[BOB][0]
    assert [each.organization for each in operations.verify(replica)] == ["acme-2", *[ACME] * 3]


def test_tenants_that_the_lease_store_lacks_come_in_the_order_of_their_names(fleet, replica):
    for organization in "acme", "acme-2":
        replica.open_tenant(organization, ALICE).release()
    lose_the_lease_store(fleet)

    assert [each.organization for each in operations.verify(fleet.replica())] == ["acme-2", "acme"]


@pytest.mark.spec("COPY-25")
def test_an_owner_finds_a_flush_gone_that_it_has_not_reported_yet(fleet, replica, tenant):
    write(tenant, "1A", "2B")
    fleet.copies.delete(whole(fleet, "1/segment-2"))

    assert "end at (1, 1), but (1, 2) was stored" in problems(replica)[0]


@pytest.mark.spec("COPY-25")
@pytest.mark.parametrize(("victim", "noted"), [("1/segment-1", []), ("1/segment-2", [NAME])])
def test_only_damage_that_would_fail_an_open_is_passed_on(fleet, replica, victim, noted):
    serve(fleet, "1A", SNAPSHOT, "2B")
    flip(fleet, victim)
    found = noted_damage(replica)

    assert (len(problems(replica)), found) == (1, noted)


@pytest.mark.spec("COPY-21", "COPY-29")
@pytest.mark.parametrize("first", [1, 3, 5])
def test_a_missing_pack_is_named_by_its_first_segment(fleet, monkeypatch, first):
    pack_early(monkeypatch, 2)
    archive = UnorderedCopies()
    steps = "A", "B", SNAPSHOT, "C", "D", SNAPSHOT, "E", "F", SNAPSHOT, SNAPSHOT
    serve(fleet, SNAPSHOT, *steps, archive=archive)
    replica = fleet.replica(archive=archive)
    assert list(operations.verify(replica)) == [operations.Verified(*IDS, 1 + 5 + 3, ())]

    archive.delete(f"{PREFIX}e{1:016}/pack-{first + 1:016}-{first:016}")

    [problem] = problems(replica)
    assert f"segment-{first:016} is missing" in problem


@pytest.mark.spec("COPY-30")
def test_segments_that_are_packed_during_the_check_are_no_problem(fleet, replica, monkeypatch):
    tenant = fleet.replica().open()
    write(tenant, "A", "B")
    replica.copies.on("get", lambda: (pack_early(monkeypatch, 2), fleet.sleep(1)), naming="base")

    assert (problems(replica), stored(fleet)) == ((), ["1/base", "1/pack-2-1"])
