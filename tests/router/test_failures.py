"""Failures that are not a store's: a callback, memory, threads and malformed replies."""

import logging
import sqlite3
from functools import partial

import pytest

from models.defaults import ACME, ALICE, BOB, TTL
from tenure import (
    CopyDamagedError,
    LimitError,
    OutcomeUnknownError,
    Runtime,
    StoreUnavailableError,
    TenureError,
    operations,
)
from tenure.copies.sealed import SealedObjects
from tenure.ledger.transaction import WriteTransaction
from tenure.replica.handle import Handle
from tenure.waiting import run_and_report
from tests.copies import conftest
from tests.copies.support import flip, ledger_file, serve, stored
from tests.fleet import book, seats

fleet = conftest.fleet
IDS = ACME, ALICE


def fail(error, *_):
    raise error


def no_threads(monkeypatch, replica):
    monkeypatch.setattr(replica.runtime, "spawn", partial(fail, RuntimeError()))


@pytest.mark.spec("ROUTE-16")
@pytest.mark.parametrize("kind", [OSError, sqlite3.OperationalError, CopyDamagedError])
@pytest.mark.parametrize(
    "verb", ["import", "export", "export at", "rollback", "verify", "diagnose", "recover"]
)
def test_a_progress_callbacks_error_is_its_own(fleet, replica, tmp_path, verb, kind):
    serve(fleet, "1A", "2B")
    if verb in ("diagnose", "recover"):
        flip(fleet, "1/segment-2")
    before, own = dict(fleet.copies.objects), kind("its own")
    own.__cause__ = cause = ValueError()
    calls = {
        "import": partial(replica.import_ledger, *IDS, ledger_file(tmp_path, "9Z"), replace=True),
        "export": partial(replica.export, *IDS, tmp_path / "out.db"),
        "export at": partial(replica.export, *IDS, tmp_path / "out.db", at=(1, 1)),
        "rollback": partial(operations.rollback, replica, *IDS, (1, 1)),
        "verify": lambda progress: [*operations.verify(replica, progress=progress)],
        "diagnose": partial(operations.diagnose, replica, *IDS),
        "recover": partial(operations.recover, replica, *IDS),
    }

    with pytest.raises(kind) as raised:
        calls[verb](progress=partial(fail, own))

    assert (raised.value, own.__cause__) == (own, cause)
    assert (fleet.copies.objects, fleet.row().owner) == (before, None)


@pytest.mark.spec("COPY-24")
def test_a_flush_with_no_memory_is_an_unknown_outcome_and_is_retried(fleet, replica, monkeypatch):
    tenant = replica.open()
    with monkeypatch.context() as patch:
        patch.setattr(SealedObjects, "seal_segment", partial(fail, MemoryError()))
        with pytest.raises(OutcomeUnknownError, match="run out of memory"):
            tenant.run(book("1A"))
        with pytest.raises(LimitError, match="run out of memory"):
            tenant.run(seats)

    fleet.sleep(2)
    assert "flush_failed" in fleet.heard(replica)
    assert fleet.take_over().run(seats) == ["1A"]


@pytest.mark.spec("COPY-24", "ROUTE-12")
@pytest.mark.parametrize("step", ["commit", "finish"])
@pytest.mark.parametrize("copies", ["up", "down"])
def test_any_failure_after_the_local_commit_is_unknown(replica, tenant, monkeypatch, step, copies):
    real, own = getattr(WriteTransaction, step), ValueError("a row")
    monkeypatch.setattr(
        WriteTransaction, step, lambda self: (real(self), monkeypatch.undo(), fail(own))
    )
    replica.copies.down = copies == "down"

    with pytest.raises(OutcomeUnknownError) as raised:
        tenant.run(book("1A"))

    told = "a store failed" if (step, copies) == ("commit", "down") else "unexpected ValueError"
    assert f"survives whole or not at all: {told}" in str(raised.value)
    assert "a row" not in str(raised.value)
    assert str(raised.value).count("not acknowledged") == 1


@pytest.mark.spec("COPY-24")
@pytest.mark.parametrize("kind", [SystemExit, OutcomeUnknownError])
def test_an_interrupt_or_an_unknown_outcome_after_the_local_commit_stays_itself(
    tenant, monkeypatch, kind
):
    real, own = WriteTransaction.commit, kind()
    monkeypatch.setattr(WriteTransaction, "commit", lambda self: (real(self), fail(own)))

    with pytest.raises(kind) as raised:
        tenant.run(book("1A"))

    assert raised.value is own


@pytest.mark.spec("ROUTE-17")
def test_a_snapshot_with_no_memory_is_reported_and_tried_again(fleet, monkeypatch):
    replica = fleet.replica(snapshot_interval=4)
    replica.open().run(book("1A"))
    with monkeypatch.context() as patch:
        patch.setattr(SealedObjects, "put_snapshot", partial(fail, MemoryError()))
        fleet.sleep(5)
    fleet.sleep(5)

    assert fleet.heard(replica, "renewed")[2:] == ["snapshot_failed", "snapshot"]


@pytest.mark.spec("ROUTE-17")
@pytest.mark.parametrize("reply", [None, [], [True, True]])
def test_a_malformed_reply_fails_one_round_of_renewals(fleet, replica, tenant, monkeypatch, reply):
    with monkeypatch.context() as patch:
        patch.setattr(fleet.leases, "renew", lambda _: reply)
        fleet.sleep(2)
    fleet.sleep(2 * TTL)

    assert fleet.heard(replica)[2:4] == ["renew_failed", "renewed"]
    tenant.run(book("1A"))


@pytest.mark.spec("ROUTE-17")
@pytest.mark.parametrize("step", ["on_renewal", "start_due_work"])
def test_one_tenants_trouble_stops_no_background_work_for_the_others(fleet, monkeypatch, step):
    real, own = getattr(Handle, step), MemoryError()

    def troubled(handle, *args):
        return fail(own) if handle.key.tenant_id == ALICE else real(handle, *args)

    monkeypatch.setattr(Handle, step, troubled)
    replica = fleet.replica(idle_timeout=2 * TTL)
    replica.open(ALICE), replica.open(BOB)
    fleet.sleep(3 * TTL)

    assert {"renewed", "released"} <= {e.kind for e in replica.events if e.tenant_id == BOB}
    assert set(fleet.world.crashes) == {own}
    replica.close()
    fleet.world.crashes.clear()


@pytest.mark.spec("ROUTE-17")
def test_a_pool_that_cannot_be_revived_stops_no_eviction(fleet, monkeypatch):
    fleet.replica(idle_timeout=4).open()
    with monkeypatch.context() as patch:
        patch.setattr("tenure.waiting.Pool.ensure_worker", partial(fail, MemoryError()))
        fleet.sleep(5)

    assert fleet.row().owner is None
    assert {type(crash) for crash in fleet.world.crashes} == {MemoryError}
    fleet.world.crashes.clear()


@pytest.mark.spec("ROUTE-17")
def test_a_round_of_renewals_that_crashes_is_followed_by_the_next(fleet, tenant, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("tenure.lease.renewer.renew_together", partial(fail, MemoryError()))
        fleet.sleep(2)
    fleet.sleep(2 * TTL)

    tenant.run(book("1A"))
    assert type(fleet.world.crashes.pop()) is MemoryError


@pytest.mark.spec("ROUTE-17", "ROUTE-12")
def test_a_crash_is_logged_with_its_place_and_without_its_text(caplog, crashes):
    run_and_report(Runtime(), partial(fail, ValueError("a row")))
    crashes.pop()

    [record] = caplog.records
    assert (record.name, record.levelno) == ("tenure", logging.ERROR)
    assert "raised ValueError" in caplog.text
    assert "in fail" in caplog.text
    assert "a row" not in caplog.text


@pytest.mark.spec("ROUTE-17", "COPY-7")
def test_a_background_flush_whose_thread_did_not_start_needs_no_more_commits(fleet, monkeypatch):
    replica = fleet.replica(rpo=5)
    tenant = replica.open()
    with monkeypatch.context() as patch:
        no_threads(patch, replica)
        tenant.run(book("1A"))
        fleet.sleep(2)
    assert stored(fleet) == ["1/base"]

    fleet.sleep(2)
    assert stored(fleet) == ["1/base", "1/segment-1"]


@pytest.mark.spec("ROUTE-18")
@pytest.mark.parametrize("verb", ["release", "forget"])
def test_a_release_that_failed_is_not_reported_as_done(fleet, replica, verb):
    tenant = replica.open()
    if verb == "forget":
        tenant.release()
    fleet.heard(replica)
    replica.leases.fail("release", times=2)

    if verb == "forget":
        replica.forget(*IDS)
    else:
        with pytest.raises(StoreUnavailableError):
            tenant.release()

    fleet.world.settle()
    last = replica.events[-1]
    assert (last.kind, last.tenant_id, last.epoch) == ("release_failed", ALICE, fleet.row().epoch)
    assert last.error.startswith("StoreUnavailableError")
    assert "released" not in fleet.heard(replica)


@pytest.mark.spec("ROUTE-12")
def test_an_unforeseen_failure_of_a_snapshot_gives_only_its_type(tenant, monkeypatch):
    monkeypatch.setattr(SealedObjects, "put_snapshot", partial(fail, ValueError("a row")))

    with pytest.raises(TenureError, match=r"^unexpected ValueError$"):
        tenant.snapshot()
