"""The commit protocol: what is acknowledged, what is refused, and what is left unknown."""

import inspect
import sqlite3
from unittest.mock import Mock

import pytest

from models.defaults import FENCE
from tenure import (
    FencedError,
    LeaseLostError,
    LimitError,
    OutcomeUnknownError,
    StoreMismatchError,
    StoreUnavailableError,
    TenantClosedError,
    UsageError,
)
from tenure.replica.commit import Commit
from tests.fleet import NAME, book, seats

PUT = "put_if_absent"


@pytest.mark.spec("COPY-3")
def test_a_commit_is_uploaded_then_confirmed_then_acknowledged(fleet, replica, tenant):
    replica.methods()

    with tenant.transaction() as db:
        book("12A")(db)
        assert replica.methods() == []

    assert replica.methods() == [PUT, "read"]
    assert fleet.take_over().run(seats) == ["12A"]


@pytest.mark.spec("LEDGER-5")
def test_an_exception_rolls_the_block_back_and_is_not_fenced(replica, tenant):
    replica.methods()

    def work(db):
        book("12A")(db)
        replica.runtime.skew = FENCE
        raise KeyError

    with pytest.raises(KeyError):
        tenant.run(work)

    replica.runtime.skew = 0
    assert tenant.run(seats) == []
    assert replica.methods() == []


@pytest.mark.spec("LEDGER-5")
def test_a_commit_that_sqlite_refuses_frees_the_tenant(tenant):
    script = """create table a (id integer primary key);
        create table b (a references a deferrable initially deferred); insert into b values (1)"""
    with pytest.raises(sqlite3.IntegrityError):
        tenant.run(lambda db: db.executescript(script))

    assert tenant.run(lambda db: db.execute("select * from sqlite_master").fetchall()) == []
    tenant.release()


@pytest.mark.spec("LEDGER-5")
def test_the_connection_ends_with_its_block(tenant):
    db = tenant.run(lambda db: db)

    assert not db.in_transaction
    with pytest.raises(sqlite3.ProgrammingError):
        db.cursor()


@pytest.mark.spec("COPY-3", "LIMIT-1")
def test_a_frozen_owner_acknowledges_nothing_after_a_takeover(fleet, replica, tenant):
    tenant.run(book("1A"))
    new = fleet.take_over()
    fleet.heard(replica)

    with pytest.raises(OutcomeUnknownError) as raised:
        tenant.run(book("12A"))

    assert not isinstance(raised.value, FencedError)
    assert new.run(seats) == ["1A"]
    fleet.world.settle()
    assert [(event.kind, event.error.split(":")[0]) for event in replica.events] == [
        ("flush_failed", "LeaseLostError"),
        ("lost", "LeaseLostError"),
    ]
    with pytest.raises(LeaseLostError):
        tenant.run(seats)


@pytest.mark.spec("LIMIT-1", "COPY-5")
def test_with_a_frozen_clock_a_plain_read_is_stale_and_a_strict_one_is_refused(
    fleet, replica, tenant
):
    fleet.take_over().run(book("12A"))
    fleet.heard(replica)

    assert tenant.run(seats) == []
    with pytest.raises(LeaseLostError):
        tenant.run(seats, strict=True)

    fleet.world.settle()
    [event] = replica.events
    assert (event.kind, event.error.split(":")[0]) == ("lost", "LeaseLostError")
    assert len(fleet.live_ledgers()) == 1


@pytest.mark.spec("COPY-5")
def test_only_a_strict_read_asks_the_lease_store(replica, tenant):
    replica.methods()
    with tenant.transaction() as db:
        seats(db)
    with tenant.connect() as db:
        seats(db)
    assert replica.methods() == []

    with tenant.transaction(strict=True) as db:
        seats(db)
    with tenant.connect(strict=True) as db:
        seats(db)
    assert replica.methods() == ["read", "read"]

    tenant.run(book("12A"), strict=True)
    assert replica.methods() == [PUT, "read"]


@pytest.mark.spec("COPY-3", "COPY-6")
def test_work_is_refused_past_the_fence_and_never_called(replica, tenant):
    replica.runtime.skew += FENCE

    with pytest.raises(FencedError):
        tenant.run(pytest.fail)
    with pytest.raises(FencedError):
        tenant.connect()


@pytest.mark.spec("COPY-3", "COPY-6")
def test_the_fence_is_checked_again_when_the_lock_comes(fleet, replica, tenant):
    db = tenant.connect()
    seats(db)
    waiting = fleet.start(tenant.run, lambda db: 1 / 0)
    replica.runtime.skew += FENCE
    db.rollback()

    with pytest.raises(FencedError):
        waiting.result()
    replica.runtime.skew -= FENCE
    assert tenant.run(seats) == []


@pytest.mark.spec("COPY-3", "COPY-6")
def test_work_that_outlasts_the_fence_is_not_applied(replica, tenant):
    def slow(db):
        book("12A")(db)
        replica.runtime.skew += FENCE

    with pytest.raises(FencedError):
        tenant.run(slow)

    replica.runtime.skew -= FENCE
    assert tenant.run(seats) == []


@pytest.mark.spec("COPY-3", "HOLD-1")
def test_a_flush_that_outlasts_the_fence_is_not_acknowledged(fleet, replica, tenant):
    replica.leases.on("read", lambda: setattr(replica.runtime, "skew", FENCE), after=True)

    with pytest.raises(OutcomeUnknownError):
        tenant.run(book("12A"))

    assert fleet.take_over().run(seats) == ["12A"]


@pytest.mark.spec("COPY-4", "ROUTE-3")
def test_commits_that_arrive_during_a_flush_share_the_next_segment(fleet, replica, tenant):
    hold = replica.copies.hold(PUT)
    replica.methods()
    writers = [fleet.start(tenant.run, book(seat)) for seat in "ABCD"]
    assert not any(writer.done for writer in writers)

    hold.release()
    for writer in writers:
        writer.result()

    assert replica.methods() == [PUT, "read", PUT, "read"]
    assert fleet.take_over().run(seats) == list("ABCD")


def _rolled_back(tenant):
    db = tenant.connect()
    seats(db)
    db.rollback()


READERS = {
    "returns": (lambda tenant: tenant.run(seats), type(None)),
    "raises": (lambda tenant: tenant.run(book("12A")), sqlite3.IntegrityError),
    "rolls back": (_rolled_back, type(None)),
}


@pytest.mark.spec("COPY-5")
@pytest.mark.parametrize("how", READERS)
def test_a_transaction_that_saw_a_commit_waits_for_its_flush(fleet, replica, tenant, how):
    read, outcome = READERS[how]
    hold = replica.copies.hold(PUT)
    fleet.start(tenant.run, book("12A"))

    reader = fleet.start(read, tenant)
    assert not reader.done

    hold.release()
    fleet.world.settle()
    assert reader.done
    assert isinstance(reader.error, outcome)


@pytest.mark.spec("COPY-5", "COPY-6")
@pytest.mark.parametrize("how", READERS)
def test_what_was_read_is_withdrawn_if_its_flush_fails(fleet, replica, tenant, how):
    hold = replica.copies.hold(PUT)
    writer = fleet.start(tenant.run, book("12A"))
    reader = fleet.start(READERS[how][0], tenant)
    replica.methods()
    replica.copies.down = True
    hold.release()

    with pytest.raises(OutcomeUnknownError):
        writer.result()
    with pytest.raises(StoreUnavailableError):
        reader.result()
    assert replica.methods() == [PUT], "the reader shares the writer's failure"


@pytest.mark.spec("COPY-5", "LEDGER-3")
@pytest.mark.parametrize(
    ("how", "error"), [("returns", LeaseLostError), ("rolls back", StoreUnavailableError)]
)
def test_a_reader_of_a_deposed_commit_is_told(fleet, replica, tenant, how, error):
    hold = replica.copies.hold(PUT)
    fleet.start(tenant.run, book("12A"))
    reader = fleet.start(READERS[how][0], tenant)
    fleet.take_over()
    hold.release()

    with pytest.raises(error):
        reader.result()


@pytest.mark.spec("COPY-5")
@pytest.mark.parametrize("error", [KeyboardInterrupt, FencedError])
def test_a_failed_flush_does_not_hide_an_interrupt_or_a_refusal(fleet, replica, tenant, error):
    hold = replica.copies.hold(PUT)
    fleet.start(tenant.run, book("12A"))

    def work(db):
        replica.copies.down = True
        hold.release()
        raise error

    with pytest.raises(error):
        tenant.run(work)


@pytest.mark.spec("COPY-5")
def test_a_failed_flush_does_not_hide_a_refused_commit(fleet, replica, tenant):
    hold = replica.copies.hold(PUT)
    fleet.start(tenant.run, book("12A"))

    def work(db):
        replica.copies.down = True
        replica.runtime.skew += FENCE
        hold.release()

    with pytest.raises(FencedError):
        tenant.run(work)


@pytest.mark.spec("COPY-5")
def test_a_commit_that_sqlite_refuses_tells_of_rows_only_once_they_are_flushed(
    fleet, replica, tenant
):
    hold = replica.copies.hold(PUT)
    fleet.start(tenant.run, book("12A"))

    def work(db):
        db.execute("create table meal (seat references booking deferrable initially deferred)")
        db.execute("insert into meal values ('99Z')")
        replica.copies.down = True
        hold.release()

    with pytest.raises(StoreUnavailableError):
        tenant.run(work)


@pytest.mark.spec("COPY-7")
def test_a_strict_commit_does_not_inherit_a_failure_from_before_it(fleet):
    replica = fleet.replica(rpo=60)
    tenant = replica.open()
    replica.copies.fail(PUT, times=2)
    tenant.run(book("1A"))
    fleet.world.settle()

    tenant.run(book("2A"), strict=True)

    assert fleet.take_over().run(seats) == ["1A", "2A"]


@pytest.mark.spec("COPY-6")
def test_unknown_outcomes_do_not_pile_up(fleet, replica, tenant):
    replica.copies.down = True
    with pytest.raises(OutcomeUnknownError):
        tenant.run(book("1A"))
    with pytest.raises(StoreUnavailableError):
        tenant.run(book("2A"))

    replica.copies.mend()
    tenant.run(book("3A"))
    tenant.release()

    assert fleet.take_over().run(seats) == ["1A", "3A"]


@pytest.mark.spec("COPY-6")
def test_a_failed_flush_is_retried_with_nobody_waiting(fleet, replica, tenant):
    replica.copies.down = True
    with pytest.raises(OutcomeUnknownError):
        tenant.run(book("1A"))
    fleet.sleep(2)
    replica.copies.mend()

    fleet.sleep(1)

    assert fleet.take_over().run(seats) == ["1A"]


@pytest.mark.spec("COPY-7")
def test_with_an_rpo_the_flush_runs_in_the_background(fleet):
    replica = fleet.replica(rpo=1)
    tenant = replica.open()
    hold = replica.copies.hold(PUT)
    replica.methods()

    for seat in "ABC":
        tenant.run(book(seat))
        fleet.world.settle()
    assert tenant.run(seats) == list("ABC")
    assert replica.methods() == [PUT]
    hold.release()
    fleet.world.settle()
    assert replica.methods() == ["read", PUT, "read"]
    tenant.run(book("D"))
    fleet.world.settle()

    assert fleet.take_over().run(seats) == list("ABCD")
    assert fleet.world.now == 0


@pytest.mark.spec("COPY-7", "LIMIT-2")
def test_with_rpo_1_and_the_copy_store_down_acknowledgements_stop_after_a_second(fleet):
    replica = fleet.replica(rpo=1)
    tenant = replica.open()
    replica.copies.down = True

    for seat in "ABCD":
        tenant.run(book(seat))
        fleet.sleep(0.25)
    with pytest.raises(StoreUnavailableError):
        tenant.run(book("E"))

    replica.copies.mend()
    assert tenant.run(seats) == list("ABCD")


@pytest.mark.spec("COPY-7")
def test_with_an_rpo_an_overdue_or_strict_commit_waits_for_its_flush(fleet):
    replica = fleet.replica(rpo=1)
    tenant = replica.open()
    hold = replica.copies.hold(PUT)
    strict = fleet.start(tenant.run, book("A"), strict=True)
    fleet.sleep(1)
    late = fleet.start(tenant.run, book("B"))
    assert not strict.done
    assert not late.done

    hold.release()
    strict.result()
    late.result()
    assert fleet.take_over().run(seats) == ["A", "B"]


@pytest.mark.spec("COPY-2", "COPY-11")
def test_another_writer_in_its_epoch_ends_the_handle(fleet, replica, tenant):
    fleet.copies.put_if_absent(f"{NAME}/e{1:016}/segment-{1:016}", b"another's")

    with pytest.raises(OutcomeUnknownError) as raised:
        tenant.run(book("12A"))

    assert isinstance(raised.value.__cause__, StoreMismatchError)
    assert fleet.heard(replica)[-1] == "lost"
    with pytest.raises(TenantClosedError):
        tenant.run(seats)


@pytest.mark.spec("LEDGER-9")
def test_a_ledger_past_its_limit_is_a_named_error_and_an_event(fleet):
    replica = fleet.replica(max_ledger_bytes=1 << 16)
    tenant = replica.open()

    with pytest.raises(LimitError):
        tenant.run(book("x" * (1 << 16)))

    fleet.world.settle()
    assert replica.events[-1].kind == "flush_failed"
    assert replica.events[-1].error.startswith("LimitError: ")
    tenant.run(book("12A"))


@pytest.mark.spec("ROUTE-10")
@pytest.mark.filterwarnings("error")
def test_run_refuses_async_work(tenant):
    async def work(db):
        book("12A")(db)

    made = []
    with pytest.raises(UsageError, match="run_async") as raised:
        tenant.run(lambda db: made.append(work(db)) or made[0])

    assert inspect.getcoroutinestate(made[0]) == inspect.CORO_CLOSED
    assert isinstance(raised.value, TypeError)
    assert tenant.run(seats) == []


@pytest.mark.spec("LEDGER-5")
def test_run_refuses_a_generator_which_would_do_nothing(tenant):
    def work(db):
        yield book("12A")(db)

    with pytest.raises(UsageError, match="generator"):
        tenant.run(work)


@pytest.mark.spec("LEDGER-8")
@pytest.mark.parametrize("autocommit", [True, False])
def test_a_connection_commits_by_itself_only_if_asked(fleet, tenant, autocommit):
    db = tenant.connect(autocommit=True) if autocommit else tenant.connect()
    book("12A")(db)
    db.close()

    assert fleet.take_over().run(seats) == ["12A"] * autocommit


@pytest.mark.spec("COPY-5")
def test_a_commit_that_sqlite_refused_is_known_not_to_be_applied(replica, tenant):
    def work(db):
        db.execute("create table t (id primary key, up references t deferrable initially deferred)")
        db.execute("insert into t values (1, 2)")

    replica.leases.down = True
    with pytest.raises(StoreUnavailableError, match=r"^nothing was applied"):
        tenant.run(work, strict=True)


@pytest.mark.spec("COPY-24")
def test_an_interrupt_during_the_flush_outranks_an_error_after_the_commit(tenant, monkeypatch):
    commit_locally = Commit.commit_locally
    monkeypatch.setattr(Commit, "commit_locally", lambda commit: commit_locally(commit) or 1 / 0)
    monkeypatch.setattr(Commit, "wait_durable", Mock(side_effect=KeyboardInterrupt))

    with pytest.raises(KeyboardInterrupt):
        tenant.run(book("12A"))
