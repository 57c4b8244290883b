"""Import, export and forget, as far as the router is concerned."""

import os
import sqlite3
from contextlib import closing

import pytest

from models.defaults import ACME, ALICE, BOB
from tenure import (
    BusyError,
    InvalidIdError,
    InvalidSourceError,
    LeaseHeldError,
    LimitError,
    StoreMismatchError,
    StoreUnavailableError,
    TenantClosedError,
    TenantExistsError,
    UnknownTenantError,
    UsageError,
    listing,
)
from tenure.replica import registry, workdir
from tests.fleet import NAME, book, seats


@pytest.fixture
def script(tmp_path):
    path = tmp_path / "in.sql"
    path.write_text("create table booking (seat); insert into booking values ('imported');")
    return path


@pytest.fixture
def out(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out" / "ledger.db"


def exported(path):
    with closing(sqlite3.connect(path)) as db:
        assert db.execute("pragma journal_mode").fetchall() == [("delete",)]
        return seats(db)


@pytest.mark.spec("COPY-18")
def test_an_import_leaves_the_tenant_free_and_no_file_behind(fleet, replica, script):
    heard = []

    replica.import_ledger(ACME, ALICE, str(script), progress=lambda *both: heard.append(both))

    assert (script.stat().st_size,) * 2 in heard
    assert heard[-1] == (8192, 8192)
    assert list(fleet.workdir.glob("*/*")) == []
    fleet.world.settle()
    assert [(event.kind, event.error) for event in replica.events] == [
        ("acquired", None),
        ("released", None),
    ]
    assert fleet.replica().open(create=False).run(seats) == ["imported"]


@pytest.mark.spec("COPY-18")
def test_an_import_replaces_only_when_told_to(replica, tenant, script):
    tenant.run(book("12A"))

    with pytest.raises(TenantExistsError, match=NAME):
        replica.import_ledger(ACME, ALICE, script)
    assert tenant.run(seats) == ["12A"]

    replica.import_ledger(ACME, ALICE, script, replace=True)
    with pytest.raises(TenantClosedError):
        tenant.run(seats)
    assert replica.open().run(seats) == ["imported"]


@pytest.mark.spec("COPY-18")
def test_an_import_looks_again_once_it_has_the_lease(fleet, replica, script):
    replica.leases.on("acquire", lambda: fleet.replica().open().release())

    with pytest.raises(TenantExistsError, match=NAME):
        replica.import_ledger(ACME, ALICE, script)

    fleet.world.settle()
    assert replica.events[-1].error.startswith("TenantExistsError: ")
    assert replica.open().run(seats) == []


@pytest.mark.spec("CLI-2", "LEDGER-9")
@pytest.mark.parametrize(
    ("text", "error"),
    [("nonsense;", InvalidSourceError), ("create table t as select zeroblob(70000)", LimitError)],
)
def test_a_refused_source_leaves_the_handle_serving(fleet, script, text, error):
    replica = fleet.replica(max_ledger_bytes=1 << 16)
    tenant = replica.open()
    script.write_text(text)

    with pytest.raises(error):
        replica.import_ledger(ACME, ALICE, script, replace=True)

    assert tenant.run(seats) == []
    assert len(list(fleet.workdir.glob("*/*"))) == 1


@pytest.mark.spec("ROUTE-14")
def test_a_wrong_wait_is_refused_before_the_source_is_read(replica):
    with pytest.raises(UsageError, match=r"^wait must"):
        replica.import_ledger(ACME, ALICE, "missing.sql", wait=-1)


@pytest.mark.spec("COPY-15", "COPY-18")
def test_import_and_forget_wait_for_another_owner_only_if_told_to(fleet, replica, script):
    for call in (
        lambda **wait: replica.import_ledger(ACME, ALICE, script, replace=True, **wait),
        lambda **wait: replica.forget(ACME, ALICE, **wait),
    ):
        fleet.replica().open().abandon()
        began = fleet.world.now
        with pytest.raises(LeaseHeldError):
            call()
        assert fleet.world.now == began
        call(wait=11)


@pytest.mark.spec("COPY-15")
def test_forget_ends_the_handle_and_erases_the_tenant(fleet, replica, tenant):
    tenant.run(book("12A"))
    dead = fleet.workdir / "tenure-replica-dead"
    dead.mkdir()

    assert replica.forget(ACME, ALICE) is True

    assert (fleet.objects(), fleet.live_ledgers(), dead.exists()) == ([], [], False)
    assert (fleet.row().owner, list(replica.tenants())) == (None, [])
    fleet.world.settle()
    assert [(e.kind, e.tenant_id, e.epoch) for e in replica.events[-2:]] == [
        ("forgotten", ALICE, 2),
        ("released", ALICE, 2),
    ]
    with pytest.raises(TenantClosedError):
        tenant.run(seats)
    assert replica.forget(ACME, ALICE) is False
    assert replica.open().run(seats) == []


@pytest.mark.spec("COPY-15")
def test_forget_is_not_held_up_by_an_open_transaction(replica, tenant):
    db = tenant.connect()
    book("12A")(db)

    assert replica.forget(ACME, ALICE)

    with pytest.raises(TenantClosedError):
        db.commit()


@pytest.mark.spec("COPY-15")
def test_forgetting_a_mistyped_id_leaves_no_row(fleet, replica):
    assert replica.forget(ACME, ALICE) is False
    assert fleet.row().epoch == 0


@pytest.mark.spec("COPY-15", "COPY-11")
def test_forget_does_not_pass_over_copies_that_have_no_row(fleet, replica):
    fleet.copies.put_if_absent(f"{NAME}/e{7:016}/base", b"")

    with pytest.raises(StoreMismatchError):
        replica.forget(ACME, ALICE)

    fleet.world.settle()
    assert fleet.row().owner is None
    assert replica.events[-1].error.startswith("StoreMismatchError: ")


@pytest.mark.spec("COPY-15")
def test_forget_is_the_way_out_when_every_copy_is_gone(fleet, replica, tenant):
    tenant.release()
    fleet.copies.delete(f"{NAME}/{fleet.objects()[0]}")

    assert replica.forget(ACME, ALICE)
    assert replica.open().run(seats) == []


@pytest.mark.spec("COPY-15", "ROUTE-1")
def test_opens_and_forgets_of_one_tenant_take_turns(fleet, replica):
    hold = replica.copies.hold("list")
    first = fleet.start(replica.open)
    forgets = [fleet.start(replica.forget, ACME, ALICE) for _ in range(2)]
    hold.release()
    assert [task.result() for task in forgets] == [True, False]
    assert first.result().epoch == 1

    hold = replica.copies.hold("list")
    forget = fleet.start(replica.forget, ACME, ALICE)
    later = fleet.start(replica.open)
    hold.release()
    assert (forget.result(), later.result().epoch) == (False, 5)


@pytest.mark.spec("ROUTE-1")
def test_forget_gives_up_after_its_tries(fleet, replica, monkeypatch):
    monkeypatch.setattr(registry, "MAX_TRIES", 1)
    replica.copies.on("list", lambda: replica.runtime.sleep(1))
    fleet.start(replica.open)

    with pytest.raises(BusyError):
        replica.forget(ACME, ALICE)


@pytest.mark.spec("COPY-17")
def test_an_export_works_while_another_replica_serves(fleet, tenant, out):
    tenant.run(book("12A"))
    heard = []

    fleet.replica().export(ACME, ALICE, str(out), progress=lambda *both: heard.append(both))

    assert (exported(out), out.stat().st_mode & 0o777) == (["12A"], 0o600)
    assert os.listdir(out.parent) == [out.name]
    assert heard[-1][0] == heard[-1][1] > 0
    tenant.run(book("12B"))


@pytest.mark.spec("COPY-17")
def test_an_export_is_built_beside_its_target_and_is_on_disk_before_it_appears(
    replica, tenant, out, monkeypatch
):
    synced = []
    monkeypatch.setattr(workdir, "sync", lambda path: synced.append((path, out.exists())))

    replica.export(ACME, ALICE, out)

    [(file, had_appeared), folder] = synced
    assert (file.parents[2], had_appeared, folder) == (out.parent, False, (out.parent, True))
    assert file.parents[1].name.startswith(".tenure-export-")


@pytest.mark.spec("COPY-17")
def test_an_export_replaces_a_file_only_when_told_to(replica, tenant, out):
    tenant.run(book("12A"))
    out.write_text("precious")
    replica.methods()

    with pytest.raises(UsageError, match="exists"):
        replica.export(ACME, ALICE, out)
    assert (out.read_text(), replica.methods()) == ("precious", [])

    replica.export(ACME, ALICE, out, replace=True)
    assert exported(out) == ["12A"]


@pytest.mark.spec("COPY-17")
def test_an_export_does_not_replace_a_file_that_appeared_meanwhile(replica, tenant, out):
    replica.copies.on("list", lambda: out.write_text("precious"))

    with pytest.raises(UsageError, match="exists"):
        replica.export(ACME, ALICE, out)

    assert out.read_text() == "precious"


@pytest.mark.spec("COPY-17")
def test_an_export_refuses_a_target_that_cannot_be_a_plain_file(replica, tenant, out):
    stale = out.with_name(f"{out.name}-wal")
    stale.touch()

    for target, cause in (
        (out, "-wal shows a database in use"),
        (out.parent, "not a regular file"),
        (out / "missing" / "x.db", "nothing can be written"),
    ):
        with pytest.raises(UsageError, match=cause):
            replica.export(ACME, ALICE, target, replace=True)


@pytest.mark.spec("COPY-17", "LEDGER-9")
def test_a_failed_export_leaves_no_file(fleet, replica, out, monkeypatch):
    with pytest.raises(UnknownTenantError):
        replica.export(ACME, ALICE, out)
    replica.open().run(book("12A"))
    replica.copies.fail("get", times=2)
    with pytest.raises(StoreUnavailableError):
        replica.export(ACME, ALICE, out)

    def full(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr(workdir, "sync", full)
    with pytest.raises(LimitError, match="No space left"):
        replica.export(ACME, ALICE, out)
    assert os.listdir(out.parent) == []


@pytest.mark.spec("FILE-2")
def test_an_export_removes_what_a_killed_one_left_and_spares_one_under_way(replica, tenant, out):
    tenant.run(book("12A"))
    (out.parent / ".tenure-export-killed").mkdir()
    (out.parent / ".tenure-export-killed" / "ledger.db").touch()

    def export_another(*_):
        replica.export(ACME, ALICE, out.parent / "other.db", replace=True)

    replica.export(ACME, ALICE, out, progress=export_another)

    assert sorted(os.listdir(out.parent)) == ["ledger.db", "other.db"]


@pytest.mark.spec("LEASE-10")
def test_tenants_lists_those_that_exist_a_page_at_a_time(replica, monkeypatch):
    monkeypatch.setattr(listing, "PAGE", 1)
    for organization, tenant_id in (ACME, BOB), (ACME, ALICE), ("acme-2", ALICE), ("b", BOB):
        replica.open_tenant(organization, tenant_id)
    replica.forget("b", BOB)

    assert [(t.organization, t.tenant_id) for t in replica.tenants()] == [
        ("acme-2", ALICE),
        (ACME, ALICE),
        (ACME, BOB),
    ]
    assert [t.record.owner for t in replica.tenants(ACME)] == [replica.owner] * 2
    with pytest.raises(InvalidIdError):
        replica.tenants("")
