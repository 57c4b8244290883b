"""Opening a tenant: sharing, reuse, waiting, and giving the lease back."""

import pytest

from models.defaults import ACME, ALICE, BOB, FENCE, TTL
from tenure import (
    BusyError,
    CopyDamagedError,
    InvalidIdError,
    LeaseHeldError,
    LimitError,
    StoreUnavailableError,
    TenantClosedError,
    UnknownTenantError,
    UsageError,
    WrongKeyError,
)
from tenure.replica import registry
from tests.fleet import NAME, book, descriptors, seats


@pytest.mark.spec("COPY-8", "ROUTE-12")
def test_an_open_acquires_lists_writes_its_base_and_renews(fleet):
    replica = fleet.replica(address="http://10.0.0.5:8000")

    tenant = replica.open_tenant(ACME, ALICE)

    calls = [method for method in replica.methods() if method != "identity"]
    assert calls == ["acquire", "list", "put_if_absent", "renew"]
    assert (fleet.row().owner, fleet.row().address) == (replica.owner, "http://10.0.0.5:8000")
    assert repr(tenant) == f"<Tenant {NAME} in epoch 1>"
    fleet.world.settle()
    assert [(e.kind, e.organization, e.tenant_id, e.epoch, e.error) for e in replica.events] == [
        ("acquired", ACME, ALICE, 1, None),
        ("restored", ACME, ALICE, 1, None),
    ]


@pytest.mark.spec("ROUTE-1")
def test_an_open_tenant_is_reused_with_no_store_call(replica, tenant):
    replica.methods()

    assert replica.open() is tenant
    assert replica.open(create=False) is tenant
    assert replica.methods() == []


@pytest.mark.spec("ROUTE-1")
def test_concurrent_opens_share_one_acquisition(fleet, replica):
    hold = replica.copies.hold("list")
    opens = [fleet.start(replica.open, create=create) for create in (True, 1, False)]

    hold.release()

    assert len({task.result() for task in opens}) == 1
    assert replica.methods().count("acquire") == 1


@pytest.mark.spec("ROUTE-1")
def test_concurrent_opens_share_a_failure(fleet, replica):
    hold = replica.copies.hold("list")
    opens = [fleet.start(replica.open) for _ in range(3)]
    replica.copies.down = True

    hold.release()
    fleet.world.settle()

    assert [type(task.error) for task in opens] == [StoreUnavailableError] * 3
    assert replica.methods().count("acquire") == 1


@pytest.mark.spec("ROUTE-1")
def test_an_open_that_may_create_does_not_share_the_refusal_of_one_that_may_not(fleet, replica):
    hold = replica.leases.hold("read")
    reader = fleet.start(replica.open, create=False)
    creator = fleet.start(replica.open)

    hold.release()

    assert creator.result().epoch == 1
    assert isinstance(reader.error, UnknownTenantError)


@pytest.mark.spec("ROUTE-1", "LEASE-10")
def test_create_false_touches_nothing(fleet, replica):
    with pytest.raises(UnknownTenantError, match=NAME):
        replica.open(create=False)

    assert replica.methods() == ["read"]


@pytest.mark.spec("ROUTE-1", "LEASE-10")
def test_create_false_looks_again_once_it_has_the_lease(fleet, replica):
    other = fleet.replica()
    other.open().release()
    replica.leases.on("acquire", lambda: other.forget(ACME, ALICE))

    with pytest.raises(UnknownTenantError, match=NAME):
        replica.open(create=False)

    assert (fleet.row().owner, fleet.objects()) == (None, [])


@pytest.mark.spec("ID-4")
@pytest.mark.parametrize("ids", [("../acme", ALICE), (ACME, "alice"), (ACME, ALICE + "\n")])
def test_a_bad_id_is_refused_before_anything_is_touched(replica, tmp_path, ids):
    for call in (
        lambda: replica.open_tenant(*ids),
        lambda: replica.forget(*ids),
        lambda: replica.export(*ids, tmp_path / "out.db"),
        lambda: replica.import_ledger(*ids, tmp_path / "in.db"),
    ):
        with pytest.raises(InvalidIdError):
            call()

    assert replica.methods() == []


@pytest.mark.spec("ROUTE-1")
def test_a_held_tenant_names_its_owner(fleet, replica):
    owner = fleet.replica(address="http://10.0.0.5:8000")
    owner.open()

    with pytest.raises(LeaseHeldError) as raised:
        replica.open()

    assert raised.value.record.owner == owner.owner != replica.owner
    assert raised.value.record.address == "http://10.0.0.5:8000"
    assert (replica.methods(), fleet.world.now) == (["acquire"], 0)


@pytest.mark.spec("ROUTE-1")
@pytest.mark.parametrize("wait", [0.1, 3])
def test_an_open_waits_no_longer_than_it_was_told(fleet, tenant, wait):
    fleet.sleep(1)
    with pytest.raises(LeaseHeldError):
        fleet.replica().open(wait=wait)

    assert fleet.world.now == pytest.approx(1 + wait)


@pytest.mark.spec("ROUTE-1", "ROUTE-5")
def test_a_waiting_open_takes_over_soon_after_the_lease_runs_out(fleet, tenant):
    tenant.run(book("12A"))
    tenant.abandon()
    fleet.sleep(0.1)

    assert fleet.replica().open(wait=60).run(seats) == ["12A"]
    assert TTL <= fleet.world.now < TTL * 1.03


@pytest.mark.spec("ROUTE-14")
@pytest.mark.parametrize("wait", [-1, None, float("nan"), 1e9])
def test_a_wrong_wait_is_refused(replica, wait):
    with pytest.raises(UsageError, match=r"^wait must"):
        replica.open(wait=wait)


@pytest.mark.spec("ROUTE-14")
def test_a_new_address_goes_into_later_leases(fleet, replica, tenant):
    replica.address = "http://10.0.0.5:8000"
    with pytest.raises(UsageError, match="address"):
        replica.address = ""

    replica.open(BOB)

    assert (fleet.row().address, fleet.row(BOB).address) == (None, replica.address)
    assert fleet.row(BOB).owner == fleet.row().owner


@pytest.mark.spec("HOLD-3")
def test_a_replica_hands_back_its_own_stale_grant(fleet, replica, tenant):
    tenant.run(book("12A"))
    tenant.abandon()

    again = replica.open()

    assert (again.epoch, again.run(seats)) == (2, ["12A"])
    tenant.abandon()
    assert replica.open() is again, "the old handle's end must not remove the new one"


@pytest.mark.spec("ROUTE-2")
@pytest.mark.parametrize("step", ["list", "get", "put_if_absent", "renew"])
def test_a_failed_open_gives_the_lease_back_and_leaves_nothing(fleet, step):
    first = fleet.replica().open()
    first.run(book("12A"))
    first.release()
    replica = fleet.replica(max_open=1)
    before = descriptors()
    (replica.leases if step == "renew" else replica.copies).fail(step, times=2)

    with pytest.raises(StoreUnavailableError) as raised:
        replica.open()

    assert raised.value, "while the error is held, no garbage collector tidies up"
    assert (fleet.row().owner, descriptors()) == (None, before)
    assert list(fleet.workdir.glob("*/*")) == []
    fleet.world.settle()
    last = replica.events[-1]
    assert (last.kind, last.tenant_id, last.epoch) == ("released", ALICE, 2)
    assert last.error.startswith("StoreUnavailableError: ")
    replica.leases.mend()
    replica.copies.mend()
    replica.open(BOB).release()
    assert replica.open().run(seats) == ["12A"]


@pytest.mark.spec("ROUTE-2")
def test_the_cause_of_a_failed_open_is_reported_even_if_the_lease_cannot_go_back(fleet, tenant):
    tenant.release()
    replica = fleet.replica(key=bytes(32))
    replica.leases.fail("release", times=2)

    with pytest.raises(WrongKeyError):
        replica.open()

    replica.methods()
    fleet.sleep(TTL)
    assert replica.methods() == []
    assert not replica._replica._services.renewer._watched


@pytest.mark.spec("ROUTE-2", "LEDGER-9")
def test_a_workdir_that_cannot_be_written_is_a_named_error(fleet, replica):
    [folder] = fleet.workdir.iterdir()
    folder.rmdir()
    fleet.workdir.rmdir()
    fleet.workdir.touch()

    with pytest.raises(LimitError, match="Not a directory"):
        replica.open()
    with pytest.raises(LimitError, match="Not a directory"):
        replica.import_ledger(ACME, ALICE, "any.sql")

    assert fleet.row().owner is None


@pytest.mark.spec("ROUTE-7")
def test_the_lease_is_renewed_during_a_long_restore(fleet, replica):
    replica.copies.on("list", lambda: replica.runtime.sleep(3 * TTL))

    assert replica.open().run(seats) == []


@pytest.mark.spec("COPY-9")
def test_a_fallback_is_reported_and_the_ledger_is_checkpointed_again(fleet, tenant):
    tenant.run(book("12A"))
    tenant.snapshot()
    tenant.release()
    snapshot = f"{NAME}/{fleet.objects()[-1]}"
    fleet.copies.delete(snapshot)
    fleet.copies.put_if_absent(snapshot, b"damaged")
    replica = fleet.replica()

    again = replica.open()

    fleet.world.settle()
    assert replica.events[-1].skipped == (snapshot,)
    again.run(book("x" * (3 << 20)))
    [ledger] = fleet.live_ledgers()
    assert ledger.stat().st_size > 3 << 20


@pytest.mark.spec("COPY-10")
def test_an_emptied_copy_store_never_yields_an_empty_tenant(fleet, replica, tenant):
    tenant.release()
    fleet.copies.delete(f"{NAME}/{fleet.objects()[0]}")

    with pytest.raises(CopyDamagedError):
        replica.open()


@pytest.mark.spec("ROUTE-1", "HOLD-4")
def test_opening_a_fenced_tenant_renews_it(replica, tenant):
    replica.runtime.skew += FENCE
    replica.leases.fail("renew")

    with pytest.raises(StoreUnavailableError):
        replica.open()

    assert replica.open() is tenant
    assert tenant.run(seats) == []


@pytest.mark.spec("ROUTE-1", "ROUTE-5")
def test_opening_a_tenant_whose_lease_ran_out_gives_a_new_handle(fleet, replica, tenant):
    replica.runtime.skew += TTL
    fleet.let_the_store_clock_pass()

    assert replica.open().epoch == 2
    fleet.world.settle()
    assert replica.events[2].error.startswith("LeaseLostError: ")
    assert fleet.heard(replica)[2:] == ["lost", "acquired", "restored"]


@pytest.mark.spec("ROUTE-1", "ROUTE-5")
def test_an_open_that_renews_beside_an_abandon_gives_a_new_handle(replica, tenant):
    replica.runtime.skew += FENCE
    replica.leases.on("renew", tenant.abandon)

    assert replica.open().epoch == 2


@pytest.mark.spec("ROUTE-1", "ROUTE-4")
def test_an_open_during_a_handoff_waits_for_it(fleet, replica, tenant):
    db = tenant.connect()
    book("12A")(db)
    handoff = fleet.start(tenant.release)
    opening = fleet.start(replica.open)
    assert not opening.done
    with pytest.raises(BusyError, match="own open transaction"):
        replica.open()

    db.commit()

    handoff.result()
    assert (opening.result().epoch, opening.result().run(seats)) == (2, ["12A"])


@pytest.mark.spec("ROUTE-1")
def test_an_open_gives_up_after_its_tries(fleet, replica, tenant, monkeypatch):
    monkeypatch.setattr(registry, "MAX_TRIES", 1)
    replica.runtime.skew += FENCE

    with pytest.raises(BusyError):
        replica.open()


@pytest.mark.spec("ROUTE-6")
def test_a_closed_router_refuses_every_call(replica, tmp_path):
    replica.close()
    replica.methods()

    for call in (
        replica.open,
        replica.tenants,
        lambda: replica.forget(ACME, ALICE),
        lambda: replica.export(ACME, ALICE, tmp_path / "out.db"),
        lambda: replica.import_ledger(ACME, ALICE, tmp_path / "in.db"),
    ):
        with pytest.raises(TenantClosedError):
            call()
    assert replica.methods() == []
