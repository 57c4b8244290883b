"""Simulated scripts, each of which fails without one particular step of the protocol.

No scenario or walk notices when these steps are gone, because another step usually covers for them,
or because they show only in what a caller is told. So beside the simulation's own checks, most
scripts assert what must have happened.
"""

import shutil
import sqlite3
from contextlib import closing, nullcontext
from functools import partial
from unittest.mock import patch

import pytest

from models.defaults import ALICE, FENCE, TTL
from models.simulation.final_checks import finish
from models.simulation.network import IN_TRANSACTION
from models.simulation.system import Simulation
from models.simulation.transactions import READER_APIS
from tenure import (
    BusyError,
    FencedError,
    LeaseLostError,
    LimitError,
    OutcomeUnknownError,
    StoreMismatchError,
    StoreUnavailableError,
    Tenant,
    TenantClosedError,
    TimeLimitError,
    UsageError,
)
from tenure.copies.log import Log
from tenure.copies.names import Kind
from tenure.ledger import file
from tenure.ledger.file import Ledger
from tenure.ledger.transaction import ReadTransaction, WriteTransaction
from tenure.waiting import STORE_WAIT_S, Timers


@pytest.fixture
def sim():
    """Replica a has the tenant open, and has written to it."""
    with Simulation() as sim:
        sim.open("a")
        sim.write("a")
        yield sim
        finish(sim)


@pytest.fixture(params=["run", "block", "connect", "run_async", "coroutine"])
def driver(request, monkeypatch):
    """A `via` for each driver of a commit. For a block, `run` is made to use one."""

    def in_a_block(tenant, work, **options):
        with tenant.transaction(**options) as db:
            return work(db)

    if request.param != "block":
        return request.param
    monkeypatch.setattr(Tenant, "run", in_a_block)
    return "run"


def _depose_and(sim, step, name):
    sim.jump_store_clock(TTL)
    return step(name)


# A commit.


@pytest.mark.spec("COPY-3", "HOLD-1")
def test_a_commit_is_fenced_at_its_arrival_at_the_lock_and_after_its_work(sim):
    tenant, called = sim.replicas["a"].tenants[ALICE].tenant, []
    sim.hold("a", "after renew")
    sim.wait(FENCE - 1)
    sim.hold("a", IN_TRANSACTION)
    working, waiting = sim.write("a"), sim.world.start(tenant.run, called.append)
    sim.wait(1)
    arriving = sim.write("a")
    assert arriving.done
    sim.resume("a", nth=1)

    assert {type(e) for e in (arriving.result(), waiting.error, working.result())} == {FencedError}
    assert not called
    sim.mend("a")
    assert sim.write("a").result() is None
    assert sim.release("a").result() is None


@pytest.mark.spec("COPY-3", "HOLD-1")
def test_a_commit_that_is_fenced_after_its_last_statement_releases_the_lock(sim):
    def work(db):
        db.execute("create table late (x)")
        sim.wait(FENCE)

    sim.hold("a", "after renew")
    with pytest.raises(FencedError):
        sim.replicas["a"].tenants[ALICE].tenant.run(work)
    sim.mend("a")

    assert sim.write("a").result() is None


@pytest.mark.spec("ROUTE-3")
def test_a_caller_that_gives_up_waiting_leaves_the_lock_with_its_owner(sim):
    sim.hold("a", IN_TRANSACTION)
    working, impatient = sim.write("a"), sim.write("a")
    sim.wait(31)
    following = sim.write("a")

    assert type(impatient.result()) is BusyError
    assert not following.done
    sim.resume("a")
    assert (working.result(), following.result()) == (None, None)


@pytest.mark.spec("ROUTE-3", "ROUTE-4")
def test_a_handoff_waits_for_a_queued_caller_and_not_for_one_that_gave_up(sim, driver):
    sim.hold("a", IN_TRANSACTION)
    sim.write("a")
    impatient = sim.write("a", via=driver)
    sim.wait(31)
    queued, release = sim.write("a", via=driver), sim.release("a")
    sim.resume("a")

    assert type(impatient.result()) is BusyError
    assert (queued.result(), release.result()) == (None, None)


@pytest.mark.spec("ROUTE-3")
def test_a_caller_that_would_wait_for_itself_is_refused_at_once(sim):
    tenant, began = sim.replicas["a"].tenants[ALICE].tenant, sim.world.now
    with tenant.transaction(), pytest.raises(BusyError):
        tenant.run(pytest.fail)

    assert sim.world.now == began


@pytest.mark.spec("STALL-5")
def test_a_dropped_connection_keeps_nobody_waiting_for_the_lock(sim):
    sim.replicas["a"].tenants[ALICE].tenant.connect().execute("delete from summary")

    assert sim.write("a").done


@pytest.mark.spec("STALL-5")
def test_a_dropped_block_keeps_nobody_waiting_for_the_lock(sim):
    sim.replicas["a"].tenants[ALICE].tenant.transaction().__enter__().execute("delete from summary")

    assert sim.write("a").done


@pytest.mark.spec("STALL-5")
@pytest.mark.parametrize("is_refused", [False, True])
def test_a_block_that_has_ended_leaves_nothing_to_its_finalizer(sim, is_refused):
    tenant = sim.replicas["a"].tenants[ALICE].tenant
    block = tenant.transaction()
    with pytest.raises(sqlite3.ProgrammingError) if is_refused else nullcontext(), block as db:
        if is_refused:
            db.close()

    assert not tenant._handle.dropped.watched


@pytest.mark.spec("ROUTE-3", "ROUTE-5")
def test_a_caller_that_waits_for_the_lock_hears_that_the_tenant_is_gone(sim):
    sim.hold("a", IN_TRANSACTION)
    sim.write("a")
    waiting = sim.write("a")
    sim.abandon("a")

    assert type(waiting.result()) is TenantClosedError


@pytest.mark.spec("STALL-3")
def test_a_failure_as_the_lock_is_given_up_still_frees_it(sim, driver):
    finish_it, failures = WriteTransaction.finish, [LimitError("no memory")]

    def fail_once(transaction):
        if failures:
            raise failures.pop()
        finish_it(transaction)

    with patch.object(WriteTransaction, "finish", fail_once):
        assert type(sim.write("a", via=driver).result()) is OutcomeUnknownError

    assert sim.write("a", via=driver).result() is None


@pytest.mark.spec("COPY-6")
def test_work_that_would_go_on_after_its_transaction_commits_nothing(sim):
    tenant, kept = sim.replicas["a"].tenants[ALICE].tenant, []

    def work(db):
        kept.append(db)
        return (row for row in db.execute("create table lazy (x)"))

    with pytest.raises(UsageError):
        tenant.run(work)

    assert not kept[0].in_transaction
    assert not tenant.read(lambda db: db.execute("pragma table_info(lazy)").fetchall())


@pytest.mark.spec("COPY-6", "COPY-24")
def test_a_failure_just_after_the_local_commit_is_no_refusal(sim, driver):
    commit = WriteTransaction.commit

    def commit_and_fail(*args):
        commit(*args)
        raise LimitError("no room")

    with patch.object(WriteTransaction, "commit", commit_and_fail):
        assert type(sim.write("a", via=driver).result()) is OutcomeUnknownError


@pytest.mark.spec("COPY-3")
@pytest.mark.parametrize("autocommit", [False, True])
def test_a_connection_commits_at_the_end_of_a_block_or_statement(sim, autocommit):
    tenant = sim.replicas["a"].tenants[ALICE].tenant
    with closing(tenant.connect(autocommit=autocommit)) as db, db:
        db.execute("create table once as select 1")
    sim.crash("a")
    _depose_and(sim, sim.open, "b")

    successor = sim.replicas["b"].tenants[ALICE].tenant
    assert successor.run(lambda db: db.execute("select * from once").fetchall()) == [(1,)]


@pytest.mark.spec("LEDGER-5", "COPY-5")
def test_the_rest_of_a_lost_transaction_is_refused_even_if_its_flush_fails(sim):
    tenant = sim.replicas["a"].tenants[ALICE].tenant
    tenant.run(lambda db: db.execute("create table once (x unique)"))
    with closing(tenant.connect(strict=True)) as db:
        db.execute("insert into once values (1)")
        sim.cut("a", "leases")
        with pytest.raises(StoreUnavailableError):
            db.execute("insert or rollback into once values (1)")
        sim.mend("a")

        with pytest.raises(sqlite3.OperationalError, match="rolled"):
            db.execute("insert into once values (2)")


@pytest.mark.spec("COPY-3", "HOLD-1")
def test_a_commit_is_fenced_after_its_confirm(sim, driver):
    sim.hold("a", "before renew")
    sim.wait(FENCE - 1)
    sim.hold("a", "after read")
    write = sim.write("a", via=driver)
    sim.wait(1)
    sim.resume("a", nth=1)

    assert type(write.result()) is OutcomeUnknownError


@pytest.mark.spec("COPY-7")
def test_a_background_flush_finds_the_commit_that_asked_for_it(sim):
    append = Log.append

    def append_after_all_others(log, changes):
        sim.world.preempt(0)
        append(log, changes)

    sim.configure("b", rpo=60)
    _depose_and(sim, sim.open, "b")
    before = len(sim.stores.listing())
    with patch.object(Log, "append", append_after_all_others):
        sim.write("b")

    assert len(sim.stores.listing()) == before + 1


@pytest.mark.spec("COPY-22")
def test_a_batch_leaves_alone_a_log_whose_own_flush_is_under_way(sim):
    sim.hold("a", "before put segment")
    sim.write("a")
    second = sim.write("a", via="run_async")

    assert not second.done


@pytest.mark.spec("STALL-1")
def test_async_callers_do_not_each_wait_their_turn_behind_a_stuck_flush(sim):
    sim.hold("a", "before put segment")
    sim.write("a")
    queued = [sim.write("a", via="coroutine") for _ in range(5)]
    sim.wait(2 * STORE_WAIT_S + 1)  # one wait for a thread, and one on it

    assert all(write.done for write in queued)
    assert {type(write.result()) for write in queued} == {OutcomeUnknownError}


@pytest.mark.spec("COPY-6")
def test_after_a_failed_flush_no_more_is_applied(sim):
    sim.cut("a", "copies")
    sim.write("a")

    assert type(sim.write("a").result()) is StoreUnavailableError


@pytest.mark.spec("COPY-5", "HOLD-1")
def test_a_strict_read_is_fenced_after_its_confirm(sim):
    sim.hold("a", "before renew")
    sim.wait(FENCE - 1)
    sim.hold("a", "after read")
    read = sim.read("a", strict=True)
    sim.wait(1)
    sim.resume("a", nth=1)

    assert type(read.result()) is FencedError


@pytest.mark.spec("HOLD-6", "ROUTE-5")
def test_nothing_is_acknowledged_after_an_abandon(sim):
    sim.abandon("a")

    assert type(sim.read("a").result()) is TenantClosedError


@pytest.mark.spec("COPY-21")
@pytest.mark.parametrize("failing", ["pin", "flush"])
def test_a_pack_has_the_pages_that_a_failed_snapshot_was_to_take(sim, failing):
    sim.pack_early()
    tenant = sim.replicas["a"].tenants[ALICE].tenant
    tenant.run(lambda db: db.execute("create table once as select 1"))
    with patch.object(Ledger if failing == "pin" else Log, failing, side_effect=LimitError("")):
        sim.snapshot("a")
    for _ in range(3):
        sim.write("a")
    sim.wait(TTL)
    assert any(copy.kind is Kind.PACK for copy in sim.stores.listing())
    _depose_and(sim, sim.open, "b")

    successor = sim.replicas["b"].tenants[ALICE].tenant
    assert successor.run(lambda db: db.execute("select * from once").fetchall()) == [(1,)]


@pytest.mark.spec("COPY-19", "ROUTE-8")
def test_a_ledger_that_stands_still_gets_no_further_snapshot():
    with Simulation() as sim:
        sim.configure("a", snapshot_interval=1)
        sim.open("a")
        sim.write("a")
        sim.wait(2)
        stored = sim.stores.listing()

        sim.wait(3)

        assert Kind.SNAPSHOT in {copy.kind for copy in stored}
        assert sim.stores.listing() == stored


@pytest.mark.spec("COPY-29")
@pytest.mark.parametrize("hangs", [False, True])
def test_commits_go_on_while_the_archive_is_down(hangs):
    with Simulation() as sim:
        sim.pack_early()
        sim.use_an_archive()
        sim.open("a")
        sim.hold("a", "before put pack") if hangs else sim.cut("a", "archive")
        for _ in range(6):
            assert sim.write("a").result() is None
            sim.wait(TTL)
        assert not any(copy.kind is Kind.PACK for copy in sim.stores.listing())
        sim.mend("a")
        sim.wait(TTL)

        kinds = {copy.kind for copy in sim.stores.listing()}
        assert kinds == {Kind.BASE, Kind.NOTICE, Kind.MARKER, Kind.PACK}
        finish(sim)


@pytest.mark.spec("COPY-26")
def test_commits_that_share_a_segment_give_differences_from_its_parent(sim):
    sim.hold("a", "before put segment")
    for _ in range(3):
        sim.write("a")
    sim.resume("a")
    _depose_and(sim, sim.open, "b")
    sim.read("b")

    assert sim.reference.restored[2] == ("w1", "w2", "w3", "w4")
    assert sim.observer.retention.states.keys() == {(1, 0), (1, 1), (1, 2), (1, 3), (2, 0)}


@pytest.mark.spec("COPY-25")
@pytest.mark.parametrize("kind", ["base", "segment"])
def test_a_handoff_heals_first_even_if_the_first_try_fails(sim, kind):
    sim.damage(kind)
    sim.export("a")
    sim.hold("a", "before put snapshot")
    release = sim.release("a")
    sim.cut("a", "copies")
    sim.fail("a")
    assert type(release.result()) is StoreUnavailableError
    sim.mend("a")
    sim.release("a")

    assert sim.open("b").result() is None


@pytest.mark.spec("COPY-25", "COPY-15")
def test_a_forgotten_owner_that_heals_puts_no_sound_base_back(sim):
    sim.damage("segment")
    sim.export("a")
    sim.hold("a", "before get")
    sim.release("a")
    _depose_and(sim, sim.forget, "b")
    sim.resume("a")

    assert not any(copy.kind is Kind.BASE for copy in sim.stores.listing())


# A read.

_each_reader_api = pytest.mark.parametrize("via", READER_APIS.values())


@pytest.mark.spec("READ-1", "READ-2", "READ-6")
@_each_reader_api
def test_a_paused_read_holds_nobody_up_and_keeps_its_view(sim, via):
    sim.hold("a", IN_TRANSACTION)
    read = sim.read("a", via=via)
    for call in sim.write, sim.vacuum, partial(sim.read, via=via), sim.snapshot:
        call("a")
        sim.check_no_call_waits()
    release = sim.release("a")
    assert not release.done
    sim.resume("a")

    assert (read.result(), release.result()) == (None, None)
    assert any(copy.kind is Kind.SNAPSHOT for copy in sim.stores.listing())


@pytest.mark.spec("READ-1", "READ-6")
def test_a_read_and_a_snapshot_beside_an_open_transaction_lack_its_write(sim):
    with sim.replicas["a"].tenants[ALICE].tenant.transaction() as db:
        db.execute("delete from summary")  # the simulation would take that for a torn write
        read = sim.read("a", via="read")
        sim.snapshot("a")
        sim.check_no_call_waits()
        db.rollback()

    assert read.result() is None
    assert any(copy.kind is Kind.SNAPSHOT for copy in sim.stores.listing())


@pytest.mark.spec("READ-3")
@_each_reader_api
def test_a_read_ends_only_once_what_it_saw_is_flushed(sim, via):
    sim.hold("a", "before put segment")
    sim.write("a")
    read = sim.read("a", via=via)
    assert not read.done
    _depose_and(sim, sim.open, "b")
    sim.resume("a")

    assert type(read.result()) is LeaseLostError


@pytest.mark.spec("READ-3")
def test_a_read_waits_for_a_commit_that_came_just_before_its_view_was_fixed(sim):
    start, append = ReadTransaction.start, Log.append
    is_in_sqlite = sim.replicas["a"].process.signal()

    def start_after_the_commit(transaction):
        is_in_sqlite.wait(1)
        start(transaction)

    def append_after_all_others(log, changes):
        is_in_sqlite.set()
        sim.world.preempt(0)
        append(log, changes)

    sim.hold("a", "before put segment")
    with patch.object(ReadTransaction, "start", start_after_the_commit):
        read = sim.read("a", via="read")
    with patch.object(Log, "append", append_after_all_others):
        sim.write("a")

    assert not read.done


@pytest.mark.spec("READ-2", "HOLD-1")
@_each_reader_api
def test_a_read_is_fenced_after_its_wait(sim, via):
    sim.hold("a", "before renew")
    sim.wait(FENCE - 1)
    sim.hold("a", "after read")
    sim.write("a")
    read = sim.read("a", via=via)
    sim.wait(1)
    sim.resume("a", nth=1)

    assert type(read.result()) is FencedError


@pytest.mark.spec("READ-2", "COPY-5")
@_each_reader_api
def test_a_strict_read_on_a_reader_finds_its_lease_lost(sim, via):
    _depose_and(sim, sim.open, "b")

    assert type(sim.read("a", via=via, strict=True).result()) is LeaseLostError


@pytest.mark.spec("READ-5")
def test_a_read_that_never_ends_cannot_grow_the_wal(sim):
    sim.use_a_small_wal()
    sim.hold("a", IN_TRANSACTION)
    read = sim.read("a", via="read")
    [wal] = sim.folder.glob("work/**/*-wal")
    for _ in range(12):
        assert sim.write("a").result() is None
        assert wal.stat().st_size < 2 * file.MAX_WAL_BYTES
    sim.resume("a")

    assert type(read.result()) is LimitError


# A time limit.

_each_timed_api = pytest.mark.parametrize("via", ["run", "run_async", "coroutine"])


@pytest.mark.spec("TIME-1", "TIME-2", "TIME-3")
@_each_timed_api
def test_work_that_sleeps_past_its_deadline_loses_the_lock(sim, via):
    sim.hold("a", IN_TRANSACTION)
    asleep = sim.write("a", via=via, timeout=1)
    impatient, patient = sim.write("a", via=via, timeout=0.5), sim.write("a", via=via)
    sim.wait(1)
    assert (impatient.done, patient.done) == (True, True)
    sim.resume("a")

    assert (type(asleep.result()), type(impatient.result())) == (TimeLimitError, TimeLimitError)
    assert patient.result() is None


@pytest.mark.spec("TIME-2")
def test_a_read_that_sleeps_past_its_deadline_holds_no_handoff_up(sim):
    sim.hold("a", IN_TRANSACTION)
    read, release = sim.read("a", via="read", timeout=1), sim.release("a")
    sim.wait(1)
    assert release.done
    sim.resume("a")

    assert (type(read.result()), release.result()) == (TenantClosedError, None)


@pytest.mark.spec("TIME-1")
def test_work_does_not_begin_if_the_lock_comes_past_its_deadline(sim):
    tenant, called = sim.replicas["a"].tenants[ALICE].tenant, []
    with tenant.transaction():
        late = sim.world.start(tenant.run, called.append, timeout=1)
        sim.pause("a")
    sim.wait(1)
    sim.unpause("a")

    assert (type(late.error), called) == (TimeLimitError, [])


@pytest.mark.spec("TIME-2")
def test_work_past_its_deadline_does_not_commit_even_if_the_timer_is_late(sim):
    sim.hold("a", IN_TRANSACTION)
    with patch.object(Timers, "set"):
        late = sim.write("a", timeout=1)
    sim.wait(2)
    sim.resume("a")

    assert type(late.result()) is TimeLimitError


@pytest.mark.spec("TIME-1", "TIME-3")
@_each_timed_api
def test_a_deadline_during_the_flush_is_an_unknown_outcome(sim, via):
    sim.hold("a", "before put segment")
    write, read = sim.write("a", via=via, timeout=1), sim.read("a", via=READER_APIS[via], timeout=1)
    sim.wait(1)
    assert (type(write.result()), type(read.result())) == (OutcomeUnknownError, TimeLimitError)
    sim.resume("a")
    sim.crash("a")
    _depose_and(sim, sim.open, "b")
    sim.read("b")

    assert sim.reference.restored[2] == ("w1", "w2")


@pytest.mark.spec("TIME-1", "ROUTE-6")
def test_a_call_that_ends_in_time_leaves_no_timer_behind(sim):
    sim.write("a", timeout=100 * TTL)
    sim.close("a")
    sim.wait(TTL)

    assert not sim.world.tasks


# An open.


@pytest.mark.spec("HOLD-1")
def test_the_fence_counts_from_before_the_acquire_left(sim):
    sim.release("a")
    sim.hold("b", "after acquire")
    sim.open("b")
    sim.wait(FENCE)
    sim.resume("b")

    assert sim.observer.rows[-1].epoch == 3


@pytest.mark.spec("COPY-8")
def test_an_opener_whose_renewal_is_refused_does_not_serve(sim):
    sim.release("a")
    sim.hold("b", "before renew")
    opening = sim.open("b")
    _depose_and(sim, sim.open, "c")
    sim.resume("b")

    assert type(opening.result()) is LeaseLostError


@pytest.mark.spec("ROUTE-2")
def test_a_failed_open_frees_the_lease(sim):
    sim.release("a")
    sim.cut("b", "copies")
    sim.open("b")

    assert sim.stores.row().owner is None


@pytest.mark.spec("COPY-14")
def test_an_open_sweeps_all_bases_but_the_one_before_its_own(sim):
    for name in "bc":
        _depose_and(sim, sim.open, name)

    assert [copy.position.epoch for copy in sim.stores.listing() if copy.kind is Kind.BASE] == [
        2,
        3,
    ]


@pytest.mark.spec("COPY-12", "COPY-15")
def test_an_opener_that_skipped_a_snapshot_puts_nothing_back_after_a_forget(sim):
    sim.snapshot("a")
    sim.release("a")
    sim.damage("snapshot")
    sim.hold("b", "after get", skip=2)  # the base, the snapshot and the segment
    sim.open("b")
    _depose_and(sim, sim.forget, "c")
    sim.resume("b")

    assert not sim.stores.listing()


@pytest.mark.spec("COPY-12")
def test_a_deposed_opener_does_not_take_a_forget_for_damage(sim):
    sim.release("a")
    sim.hold("b", "before get", skip=1)
    opening = sim.open("b")
    _depose_and(sim, sim.forget, "c")
    sim.resume("b")

    assert type(opening.result()) is LeaseLostError


@pytest.mark.spec("HOLD-2", "ROUTE-1")
@pytest.mark.parametrize(
    "verb",
    [Simulation.forget, partial(Simulation.import_ledger, replace=True), Simulation.rollback],
    ids=["forget", "import", "rollback"],
)
def test_a_verb_that_waits_for_its_own_routers_open_ends_that_handle(sim, verb):
    sim.release("a")
    sim.hold("a", "before renew")
    sim.open("a")
    verb(sim, "a")
    sim.resume("a")

    assert type(sim.read("a").result()) is TenantClosedError


# A forget.


@pytest.mark.spec("COPY-15")
def test_a_forget_through_a_lease_store_that_is_behind_deletes_nothing(sim):
    _depose_and(sim, sim.open, "b")
    sim.rewind_lease_store(len(sim.observer.rows))
    before = sim.stores.listing()
    sim.forget("c")

    assert sim.stores.listing() == before


@pytest.mark.spec("COPY-15")
def test_a_forget_through_another_lease_store_deletes_nothing(sim, monkeypatch):
    sim.release("a")
    before = sim.stores.listing()
    with monkeypatch.context() as patch:
        patch.setattr(sim.stores.leases, "identity", lambda: "another")
        patch.setattr(sim.stores, "expected", {StoreMismatchError})
        sim.forget("b")

    assert (sim.stores.listing(), sim.stores.row().owner) == (before, None)


@pytest.mark.spec("COPY-15")
def test_a_forget_removes_a_dead_replicas_ledger_and_frees_the_lease(sim):
    sim.read("b")  # which starts it, so that the sweep at its start is over
    [live] = sim.folder.glob("work/*/*/live")
    left = shutil.copytree(live, sim.folder / "work" / "tenure-replica-dead")
    _depose_and(sim, sim.forget, "b")

    assert not left.exists()
    assert sim.stores.row().owner is None


@pytest.mark.spec("COPY-15", "OPS-8")
@pytest.mark.parametrize("verb", ["open", "export", "rollback", "recover", "rekey"])
@pytest.mark.parametrize("kind", ["base", "segment"])
@pytest.mark.parametrize("harm", [Simulation.damage, Simulation.delete])
def test_damage_brings_back_nothing_that_a_forget_could_not_delete(sim, harm, kind, verb):
    forgotten = set(sim.stores.listing())
    with patch.object(sim.stores.copies, "delete", side_effect=ConnectionError):
        sim.forget("a")
        sim.open("b")
        sim.write("b")
        sim.release("b")
    assert forgotten < set(sim.stores.listing())

    harm(sim, kind)
    getattr(sim, verb)("c")


# An operator's verbs.


@pytest.mark.spec("COPY-12", "OPS-8")
def test_a_deposed_recovery_does_not_take_its_successor_for_a_mismatch(sim):
    sim.release("a")
    sim.damage("segment")
    sim.hold("b", "after acquire")
    recovery = sim.recover("b")
    _depose_and(sim, sim.recover, "c")
    sim.resume("b")

    assert type(recovery.result()) is LeaseLostError


@pytest.mark.spec("OPS-11")
def test_a_rekey_keeps_the_older_base_if_the_newest_is_gone(sim):
    sim.release("a")
    sim.prefer_the_new_key("b")
    sim.open("b")
    sim.delete("base")
    before = sim.stores.listing()
    sim.rekey("b")

    assert set(before) <= set(sim.stores.listing())


@pytest.mark.spec("OPS-11")
def test_a_rekey_of_a_free_tenant_replaces_its_base(sim):
    sim.release("a")
    sim.prefer_the_new_key("b")
    sim.rekey("b")

    assert min(copy.position.epoch for copy in sim.stores.listing() if copy.kind is Kind.BASE) > 1
