"""`timeout`: one limit for a whole blocking call, wherever it is at the deadline."""

import math
import time

import pytest

from models.defaults import ACME, ALICE, BOB
from tenure import BusyError, OutcomeUnknownError, Router, TimeLimitError, UsageError
from tenure.ledger.readers import MAX_READERS
from tests.fleet import book, seats, sleep_in_a_user_function

PUT = "put_if_absent"
ENDLESS = "with recursive n(i) as (select 1 union all select i + 1 from n) select count(*) from n"


def in_a_block(tenant, work, **options):
    with tenant.transaction(**options) as db:
        return work(db)


def run(tenant, work, **options):
    return tenant.run(work, **options)


def read(tenant, work, **options):
    return tenant.read(work, **options)


WRITERS = pytest.mark.parametrize("call", [run, in_a_block])
CALLS = pytest.mark.parametrize("call", [run, in_a_block, read])


def asleep(fleet, seconds, first=seats, then=lambda db: None):
    return lambda db: (first(db), fleet.store_runtime.sleep(seconds), then(db))


@pytest.mark.spec("TIME-2", "TIME-3")
@WRITERS
@pytest.mark.parametrize("hears", ["at its next call", "as it returns", "after a rollback"])
def test_work_asleep_past_its_deadline_is_rolled_back_and_loses_the_lock(
    fleet, tenant, call, hears
):
    def then(db):
        if hears == "after a rollback":
            db.rollback()
        if hears != "as it returns":
            with pytest.raises(TimeLimitError):
                book("later")(db)

    sleeper = fleet.start(call, tenant, asleep(fleet, 9, book("never"), then), timeout=2)

    with tenant.transaction() as db:
        assert (fleet.world.now, seats(db)) == (2, [])
        book("1A")(db)
        fleet.sleep(9)

    with pytest.raises(TimeLimitError, match="timeout of 2 s"):
        sleeper.result()
    assert fleet.take_over().run(seats) == ["1A"]


@pytest.mark.spec("TIME-2")
def test_reads_asleep_past_their_deadline_hold_up_no_read_and_no_handoff(fleet, tenant):
    work = asleep(fleet, 9)
    sleepers = [fleet.start(tenant.read, work, timeout=2) for _ in range(MAX_READERS)]

    tenant.read(seats)
    tenant.release()

    assert fleet.world.now == 2
    fleet.sleep(9)
    assert all(sleeper.error for sleeper in sleepers)


@pytest.mark.spec("TIME-2", "STALL-1", "LIMIT-19")
def test_work_stuck_in_a_user_function_keeps_only_its_own_lock(fleet, replica, tenant):
    def stuck(db):
        db.create_function("stuck", 0, lambda: sleep_in_a_user_function(fleet, 5))
        db.execute("select stuck()")

    others = [replica.open(f"t-{number:032x}") for number in range(10)]
    tasks = [fleet.start(each.run, stuck, timeout=1) for each in others]
    fleet.start(tenant.run, asleep(fleet, 3), timeout=2)

    assert (tenant.run(seats), fleet.world.now) == ([], 2)
    assert (others[0].run(seats), fleet.world.now) == ([], 5)
    fleet.world.settle()
    assert {type(task.error) for task in tasks} == {TimeLimitError}


@pytest.mark.spec("TIME-2")
@CALLS
@pytest.mark.parametrize(("took", "is_late"), [(1.75, False), (2, True)])
def test_the_deadline_holds_even_if_the_timer_is_late(replica, tenant, call, took, is_late):
    def work(db):
        replica.runtime.skew += took

    if is_late:
        with pytest.raises(TimeLimitError):
            call(tenant, work, timeout=2)
    else:
        assert call(tenant, work, timeout=2) is None


@pytest.mark.spec("TIME-1")
def test_work_does_not_start_past_its_deadline(fleet, replica, tenant):
    with tenant.transaction():
        queued = fleet.start(tenant.run, pytest.fail, timeout=2)
        replica.runtime.skew += 2

    with pytest.raises(TimeLimitError):
        queued.result()


@pytest.mark.spec("TIME-1", "TIME-3")
@CALLS
@pytest.mark.parametrize(
    ("timeout", "error", "at"), [(2, TimeLimitError, 2), (5, TimeLimitError, 5), (6, BusyError, 5)]
)
def test_a_queued_call_hears_at_the_earlier_of_its_two_limits(fleet, call, timeout, error, at):
    tenant = fleet.replica(busy_timeout=5).open()
    for holder in [tenant.read] * MAX_READERS if call is read else [tenant.run]:
        fleet.start(holder, asleep(fleet, 9))

    with pytest.raises(BusyError) as raised:
        call(tenant, seats, timeout=timeout)

    assert (type(raised.value), fleet.world.now) == (error, at)
    fleet.sleep(9)


@pytest.mark.spec("TIME-1")
def test_the_time_in_the_queue_counts(fleet, tenant):
    fleet.start(tenant.run, asleep(fleet, 1.5))
    fleet.start(tenant.run, asleep(fleet, 9), timeout=2)

    assert (tenant.run(seats), fleet.world.now) == ([], 2)
    fleet.sleep(9)


@pytest.mark.spec("TIME-1")
@CALLS
def test_the_routers_timeout_is_the_default(fleet, call):
    tenant = fleet.replica(timeout=2).open()

    with pytest.raises(TimeLimitError):
        call(tenant, asleep(fleet, 3))
    call(tenant, asleep(fleet, 3), timeout=4)


def test_migrations_and_long_lived_connections_have_no_time_limit(fleet):
    db = fleet.replica(timeout=1, migrations=[asleep(fleet, 2)]).open().connect()
    asleep(fleet, 2, book("1A"))(db)
    db.commit()
    db.close()

    assert fleet.take_over().run(seats) == ["1A"]


def test_a_call_that_ended_in_time_leaves_no_timer(fleet, tenant):
    tenant.run(book("1A"), timeout=60)
    assert not tenant._handle.services.timers._due


@pytest.mark.spec("TIME-3")
@WRITERS
def test_past_the_deadline_a_local_commit_is_unknown_and_its_flush_goes_on(
    fleet, replica, tenant, call
):
    hold = replica.copies.hold(PUT)
    writers = [fleet.start(call, tenant, book(seat), timeout=2) for seat in "ABCD"]

    for writer in writers:
        with pytest.raises(OutcomeUnknownError, match="timeout of 2 s"):
            writer.result()
    assert fleet.world.now == 2
    handle = tenant._handle
    assert handle.services.flushes.backlog(handle) == 1, "only the background flush is queued"

    hold.release()
    fleet.world.settle()
    assert fleet.take_over().run(seats) == list("ABCD")


@pytest.mark.spec("TIME-3", "COPY-5")
@CALLS
@pytest.mark.parametrize("work", [seats, lambda db: {}[seats(db)[0]]], ids=["returns", "raises"])
def test_what_is_not_flushed_by_the_deadline_is_not_shown(fleet, replica, tenant, call, work):
    hold = replica.copies.hold(PUT)
    fleet.start(tenant.run, book("1A"))

    with pytest.raises(TimeLimitError):
        call(tenant, work, timeout=2)

    assert fleet.world.now == 2
    hold.release()


@pytest.mark.spec("TIME-1", "STALL-1")
def test_the_limit_covers_a_confirm_and_the_retry_of_a_failed_flush(fleet, replica, tenant):
    replica.copies.fail(PUT, times=2)
    with pytest.raises(OutcomeUnknownError):
        tenant.run(book("1A"), timeout=2)
    holds = replica.copies.hold(PUT, naming=ALICE), replica.leases.hold("read", naming=BOB)

    with pytest.raises(TimeLimitError):
        tenant.run(pytest.fail, timeout=2)
    with pytest.raises(TimeLimitError):
        replica.open(BOB).read(seats, strict=True, timeout=2)

    assert fleet.world.now == 4
    assert replica.open(BOB).run(book("2A"), timeout=1) is None
    for hold in holds:
        hold.release()


@pytest.mark.spec("TIME-1", "ROUTE-14")
@pytest.mark.parametrize("wrong", [0, -1, 86_401, math.nan, math.inf, "5", True])
def test_a_wrong_timeout_is_refused(fleet, tenant, wrong):
    for call in run, in_a_block, read:
        with pytest.raises(UsageError, match=r"^timeout"):
            call(tenant, pytest.fail, timeout=wrong)
    with pytest.raises(UsageError, match=r"^timeout"):
        fleet.replica(timeout=wrong)


@pytest.mark.realtime
@pytest.mark.spec("TIME-2")
@CALLS
@pytest.mark.parametrize("sql", [ENDLESS, ENDLESS.replace("*", "nap()")], ids=["busy", "slow"])
def test_a_real_timer_interrupts_an_endless_query(tmp_path, call, sql):
    def work(db):
        db.create_function("nap", 0, lambda: time.sleep(0.01))
        db.execute(sql)

    with Router(tmp_path) as router:
        tenant = router.open_tenant(ACME, ALICE)
        with pytest.raises(TimeLimitError):
            call(tenant, work, timeout=0.03)
        assert call(tenant, seats) == []
