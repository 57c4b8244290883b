"""Reads and time limits on an event loop."""

import asyncio
import math
import sqlite3
import threading
from contextlib import contextmanager
from unittest import mock

import pytest

from models.defaults import ACME, ALICE
from tenure import BusyError, FencedError, OutcomeUnknownError, TimeLimitError, UsageError
from tenure.ledger.readers import MAX_READERS
from tests.fleet import BatchLink, FleetLink, book, seats
from tests.router import loops
from tests.router.loops import LIMIT_S, WorkGate, as_async, on_a_loop, spin

pytestmark = pytest.mark.spec("ROUTE-10")

PUT = "put_if_absent"
FOREVER = "with recursive n(i) as (select 1 union all select i + 1 from n) select max(i) from n"
SHORT_S = 0.05

fleet = loops.fleet
either_kind = pytest.mark.parametrize("kind", [lambda work: work, as_async], ids=["plain", "async"])
either_call = pytest.mark.parametrize("call", ["run_async", "read_async"])


@pytest.fixture
def replica(fleet):
    return fleet.replica(ttl=600, busy_timeout=2 * LIMIT_S, drain_timeout=1)


async def occupy(call, count, **options):
    """Start `count` calls that wait inside their work. Returns them, and what lets them go."""
    inside, go = asyncio.Semaphore(0), asyncio.Event()

    async def work(db):
        inside.release()
        await go.wait()
        return seats(db)

    tasks = asyncio.gather(*(call(work, **options) for _ in range(count)), return_exceptions=True)
    for _ in range(count):
        await inside.acquire()
    return tasks, go.set


def width(call):
    return MAX_READERS if call == "read_async" else 1


def test_a_tenant_knows_its_ids(tenant):
    assert (tenant.organization, tenant.tenant_id) == (ACME, ALICE)


@pytest.mark.spec("READ-1", "READ-2")
@either_kind
@on_a_loop
async def test_a_read_runs_inside_its_callers_own_transaction(replica, tenant, kind):
    tenant.run(book("1A"))

    async def work(db):
        book("2A")(db)
        replica.methods()
        assert await tenant.read_async(kind(seats)) == ["1A"]
        assert replica.methods() == []
        assert await tenant.read_async(kind(seats), strict=True) == ["1A"]
        assert replica.methods() == ["read"]

    await tenant.run_async(work)
    assert await tenant.read_async(kind(seats)) == ["1A", "2A"]


@pytest.mark.spec("READ-6")
@on_a_loop
async def test_a_snapshot_does_not_wait_for_its_callers_own_transaction(fleet, tenant):
    tenant.run(book("1A"))

    await tenant.run_async(lambda db: tenant.snapshot_async())

    assert "snapshot" in fleet.objects()[-1]


@pytest.mark.spec("READ-1", "READ-4")
@on_a_loop
async def test_reads_keep_their_view_and_the_next_waits_for_a_reader(tenant):
    reads, let_go = await occupy(tenant.read_async, MAX_READERS)
    await tenant.run_async(book("1A"))
    queued = asyncio.create_task(tenant.read_async(seats))
    await spin()
    assert not queued.done()
    assert not tenant._handle.ledger.readers.permits._waiting

    let_go()

    assert (await reads, await queued) == ([[]] * MAX_READERS, ["1A"])


@pytest.mark.spec("READ-1")
@on_a_loop
async def test_plain_reads_run_side_by_side(tenant):
    meeting = threading.Barrier(MAX_READERS, timeout=LIMIT_S)

    reads = [tenant.read_async(lambda db: meeting.wait()) for _ in range(MAX_READERS)]

    assert sorted(await asyncio.gather(*reads)) == [*range(MAX_READERS)]


@pytest.mark.spec("READ-1", "READ-2")
@either_kind
@on_a_loop
async def test_a_read_cannot_write_and_is_fenced(replica, tenant, kind):
    with pytest.raises(sqlite3.OperationalError, match="readonly"):
        await tenant.read_async(kind(book("1A")))
    with pytest.raises(FencedError):
        await tenant.read_async(kind(lambda db: setattr(replica.runtime, "skew", 600)))
    with pytest.raises(FencedError):
        await tenant.read_async(pytest.fail)


@pytest.mark.spec("READ-3")
@either_kind
@on_a_loop
async def test_a_read_ends_only_once_what_it_saw_is_flushed(replica, tenant, kind):
    gate = WorkGate()
    replica.copies.on(PUT, gate)
    writing = asyncio.create_task(tenant.run_async(book("1A")))
    await gate.reached.wait()

    with pytest.raises(TimeLimitError):
        await tenant.read_async(kind(seats), timeout=SHORT_S)

    reading = asyncio.create_task(tenant.read_async(kind(seats)))
    gate.open()
    assert await asyncio.gather(writing, reading) == [None, ["1A"]]


@either_kind
@on_a_loop
async def test_a_cancelled_read_is_interrupted_and_frees_its_reader(tenant, kind):
    gate = WorkGate()
    gate.open()

    def work(db):
        db.create_function("gate", 0, gate, deterministic=True)
        db.execute(FOREVER.replace("select 1", "select gate()"))

    async def sleeps(db):
        gate()
        await asyncio.Event().wait()

    task = asyncio.create_task(tenant.read_async(sleeps if kind is as_async else work))
    await gate.reached.wait()
    task.cancel()

    await asyncio.wait([task])
    assert task.cancelled()
    assert not tenant._handle.ledger.readers.permits.holders
    tenant.release()


@either_call
@on_a_loop
async def test_generator_work_is_refused(tenant, call):
    def generator(db):
        yield book("1A")(db)

    async def async_generator(db):
        yield book("1A")(db)

    for work in generator, async_generator, as_async(generator):
        with pytest.raises(UsageError, match="generator"):
            await getattr(tenant, call)(work)

    assert tenant.run(seats) == []


@pytest.mark.spec("TIME-1")
@pytest.mark.parametrize("timeout", [0, -1, math.nan, math.inf, 86_401, "1", True])
@on_a_loop
async def test_a_bad_timeout_is_refused_before_any_work(fleet, tenant, timeout):
    for call in tenant.run_async, tenant.read_async:
        with pytest.raises(UsageError, match=r"^timeout must"):
            await call(pytest.fail, timeout=timeout)
    for call in tenant.run, tenant.read:
        with pytest.raises(UsageError, match=r"^timeout must"):
            call(pytest.fail, timeout=timeout)
    for call in tenant.transaction, fleet.replica:
        with pytest.raises(UsageError, match=r"^timeout must"):
            call(timeout=timeout)


@pytest.mark.spec("TIME-1", "TIME-3")
@either_call
@on_a_loop
async def test_the_routers_timeout_ends_a_wait_in_the_queue_unless_a_call_has_its_own(fleet, call):
    tenant = fleet.replica(ttl=600, timeout=SHORT_S).open()
    tasks, let_go = await occupy(getattr(tenant, call), width(call), timeout=LIMIT_S)

    with pytest.raises(TimeLimitError):
        await getattr(tenant, call)(pytest.fail)

    let_go()
    assert await tasks == [[]] * width(call)


@pytest.mark.spec("TIME-1", "TIME-3")
@either_kind
@on_a_loop
async def test_a_timeout_ends_the_wait_for_a_blocking_callers_lock(tenant, kind):
    db = tenant.connect()
    await asyncio.to_thread(seats, db)

    with pytest.raises(TimeLimitError):
        await tenant.run_async(kind(pytest.fail), timeout=SHORT_S)

    db.close()
    tenant.release()


@pytest.mark.spec("TIME-2", "TIME-3")
@either_call
@either_kind
@on_a_loop
async def test_a_statement_is_interrupted_at_the_deadline(tenant, call, kind):
    with pytest.raises(TimeLimitError):
        await getattr(tenant, call)(kind(lambda db: db.execute(FOREVER)), timeout=SHORT_S)

    assert await getattr(tenant, call)(kind(seats), timeout=LIMIT_S) == []


@contextmanager
def clock_stopped(tenant):
    """So that a busy machine cannot use up a call's time before it gets where the test wants it."""
    runtime = tenant._handle.services.runtime
    now = runtime.monotonic()
    with mock.patch.object(runtime, "monotonic", return_value=now):
        yield


@pytest.mark.spec("TIME-2")
@either_call
@on_a_loop
async def test_the_next_caller_goes_on_while_async_work_sleeps_past_its_deadline(tenant, call):
    with clock_stopped(tenant):
        late, let_go = await occupy(getattr(tenant, call), width(call), timeout=4 * SHORT_S)

    assert await getattr(tenant, call)(seats) == []

    assert not late.done()
    let_go()
    assert {*map(type, await late)} == {TimeLimitError}
    assert tenant._queues.popitem()[1]._places._value == width(call)


@pytest.mark.spec("TIME-2", "LIMIT-19")
@on_a_loop
async def test_plain_work_asleep_past_its_deadline_is_rolled_back_and_hears_as_it_returns(tenant):
    gate = WorkGate()
    with clock_stopped(tenant):
        late = asyncio.create_task(
            tenant.run_async(lambda db: (book("late")(db), gate()), timeout=2 * SHORT_S)
        )
        await gate.reached.wait()

    await tenant.run_async(book("1A"))

    assert not late.done()
    gate.open()
    with pytest.raises(TimeLimitError):
        await late
    assert tenant.run(seats) == ["1A"]


@pytest.mark.spec("STALL-1", "LIMIT-19")
@on_a_loop
async def test_once_late_work_has_all_of_a_tenants_threads_its_next_call_is_refused(fleet):
    tenant = fleet.replica(ttl=600, busy_timeout=2 * SHORT_S).open()
    gates, late = [WorkGate() for _ in range(4)], []
    for gate in gates:
        call = tenant.run_async(lambda db, gate=gate: gate(), timeout=SHORT_S)
        with clock_stopped(tenant):
            late.append(asyncio.create_task(call))
            await gate.reached.wait()
        while tenant._handle._in_flight:
            await asyncio.sleep(0.001)

    with pytest.raises(BusyError, match="busy_timeout"):
        await tenant.run_async(pytest.fail)

    assert await tenant.run_async(as_async(seats)) == []
    for gate in gates:
        gate.open()
    assert {*map(type, await asyncio.gather(*late, return_exceptions=True))} == {TimeLimitError}


@pytest.mark.spec("TIME-3")
@pytest.mark.parametrize(("link", "upload"), [(FleetLink, PUT), (BatchLink, "put_all")])
@on_a_loop
async def test_a_deadline_during_the_flush_leaves_the_flush_to_go_on(fleet, link, upload):
    replica = fleet.replica(links=(link, link), ttl=600)
    tenant, gate = replica.open(), WorkGate()
    replica.copies.on(upload, gate)

    for seat in "abc":
        with pytest.raises(OutcomeUnknownError, match="timeout"), clock_stopped(tenant):
            await tenant.run_async(as_async(book(seat)), timeout=SHORT_S)

    gate.open()
    while tenant._handle.log.unflushed_since():
        await asyncio.sleep(0.001)
    fleet.let_the_store_clock_pass(600)
    assert fleet.take_over().run(seats) == [*"abc"]
