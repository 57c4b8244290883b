"""A connection that is dropped without `close`, and a block whose exit never ran."""

import gc
import sqlite3
import subprocess
import sys

import pytest

import tenure
from models.defaults import ACME, ALICE, BOB
from tenure.ledger.transaction import Transaction
from tenure.replica.dropped import DropWatch
from tests.fleet import book, seats
from tests.interrupts import Interrupt

pytestmark = pytest.mark.spec("STALL-5")

LOCKS = {
    "handle": lambda handle: handle._mutex,
    "transaction": lambda handle: handle.transaction_lock._lock.lock,
    "connection": lambda handle: handle.ledger.raw.lock,
    "commit": lambda handle: handle.ledger.commit_lock,
}
AT_EXIT = f"""
import atexit, sys, tenure
router = tenure.Router(sys.argv[1], drain_timeout=600)
{{before}}
db = router.open_tenant({ACME!r}, {ALICE!r}).connect()
db.execute("create table booking (seat)")
db.execute("insert into booking values ('1A')")
db.commit()
db.execute("insert into booking values ('dropped')")
{{after}}
"""


def with_an_open_write(tenant):
    db = tenant.connect()
    book("dropped")(db)
    return db


def with_no_exit(tenant):
    block = tenant.transaction()
    book("dropped")(block.__enter__())
    return block


def test_the_next_transaction_rolls_it_back_at_once(fleet, tenant):
    with_an_open_write(tenant)

    assert (tenant.run(seats), fleet.world.now) == ([], 0)


def test_it_holds_up_no_handoff(fleet, tenant):
    with_an_open_write(tenant)

    tenant.release()

    assert (fleet.replica().open().run(seats), fleet.world.now) == ([], 0)


def test_it_holds_up_no_eviction(fleet):
    replica = fleet.replica(max_open=1, busy_timeout=0)
    with_an_open_write(replica.open())
    replica.open().connect()

    replica.open(BOB)

    assert fleet.row().owner is None


@pytest.mark.parametrize("lock", LOCKS)
def test_collected_inside_a_lock_it_only_queues_and_a_waiter_goes_on_in_a_second(
    fleet, tenant, lock
):
    handle, cycle = tenant._handle, [fleet.start(with_an_open_write, tenant)]
    cycle.append(cycle)
    waiter = fleet.start(tenant.run, seats)

    with LOCKS[lock](handle):
        del cycle
        gc.collect(1)
        if not handle.dropped.queued:
            gc.collect()
        assert len(handle.dropped.queued) == 1
        assert handle.ledger.raw.db.in_transaction

    assert (waiter.result(), fleet.world.now) == ([], 1)
    assert not handle.dropped.queued


def test_dropped_after_its_handle_has_ended_it_is_harmless(tenant):
    db = with_an_open_write(tenant)
    tenant.abandon()

    del db

    tenant.release()
    assert not tenant._handle.dropped.queued


def test_a_block_that_is_dropped_inside_a_lock_only_queues(tenant):
    handle, block = tenant._handle, with_no_exit(tenant)

    with handle.ledger.raw.lock:
        del block
        assert handle.ledger.raw.db.in_transaction

    assert tenant.run(seats) == []
    assert not handle.dropped.watched


def test_a_block_that_has_ended_is_no_longer_watched(tenant):
    committed, refused = tenant.transaction(), tenant.transaction()
    with committed:
        pass
    with pytest.raises(sqlite3.ProgrammingError), refused as db:
        db.close()

    assert not tenant._handle.dropped.watched


def test_two_callers_may_clean_up_after_the_same_one():
    dropped, calls = DropWatch(), []

    def cleanup():
        calls.append(cleanup)
        if len(calls) == 1:
            dropped.discard()

    dropped.watch(set(), cleanup)
    dropped.discard()

    assert (len(calls), dropped.queued, dropped.watched) == (2, {}, {})


@pytest.mark.spec("STALL-3")
@pytest.mark.parametrize("make", [with_an_open_write, with_no_exit])
def test_no_signal_handler_can_run_in_its_finalizer(tenant, make):
    users, interrupt = [make(tenant)], Interrupt(0, TimeoutError())

    interrupt.run(users.clear)

    assert (interrupt.where, len(tenant._handle.dropped.queued)) == (None, 1)


def test_at_exit_an_open_connection_is_rolled_back_and_a_block_is_waited_for(fleet):
    replica = fleet.replica()
    kept = with_an_open_write(replica.open(BOB))
    block = replica.open().transaction()
    book("1A")(fleet.start(block.__enter__).result())

    close, abort = replica.runtime.exit_tasks
    abort()
    with pytest.raises(tenure.TenantClosedError, match=r"^the process is exiting$"):
        kept.commit()
    closing = fleet.start(close)
    block.__exit__(None, None, None)
    closing.result()

    successor = fleet.replica()
    assert (successor.open().run(seats), successor.open(BOB).run(seats)) == (["1A"], [])
    assert (fleet.world.now, replica.runtime.exit_tasks) == (0, [])


def test_at_exit_it_holds_up_no_close_and_an_idle_one_is_left_alone(fleet, replica, tenant):
    kept, idle = with_an_open_write(tenant), tenant.connect()
    tenant._handle.add_user("a web request")

    replica.runtime.exit_tasks[-1]()

    assert seats(idle) == []
    idle.rollback()
    replica.close()
    assert (fleet.row().owner, fleet.world.now, kept.in_transaction) == (None, 0, True)


def test_a_forked_childs_exit_leaves_it_alone(replica, tenant, monkeypatch):
    db = with_an_open_write(tenant)
    with monkeypatch.context() as patch:
        patch.setattr("os.getpid", lambda: 0)
        replica.runtime.exit_tasks[-1]()

    db.commit()

    assert tenant.run(seats) == ["dropped"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("before", "after"), [("", "del db"), ("", ""), ("atexit.register(router.close)", "")]
)
def test_at_exit_it_is_rolled_back_and_the_lease_is_freed(tmp_path, before, after):
    program = AT_EXIT.format(before=before, after=after)
    ended = subprocess.run(
        [sys.executable, "-c", program, tmp_path], capture_output=True, timeout=60, check=True
    )

    assert ended.stderr == b""
    with tenure.Router(tmp_path) as router:
        assert router.open_tenant(ACME, ALICE).run(seats) == ["1A"]


def test_at_exit_it_is_refused_before_it_is_rolled_back(replica, tenant, monkeypatch):
    db, errors = with_an_open_write(tenant), []

    def finish(transaction):
        errors.append(transaction._refusal)
        real(transaction)

    real = Transaction.finish
    monkeypatch.setattr(Transaction, "finish", finish)
    replica.runtime.exit_tasks[-1]()

    assert [type(error) for error in errors] == [tenure.TenantClosedError]
    db.close()
