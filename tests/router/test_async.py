"""The asyncio face, on real threads. Tests wait for events, never for time."""

import asyncio
import functools
import inspect
import sqlite3
import threading
from types import SimpleNamespace

import pytest

from models.defaults import ACME, ALICE, BOB
from tenure import (
    BusyError,
    FencedError,
    LeaseHeldError,
    OutcomeUnknownError,
    StoreUnavailableError,
    TenantClosedError,
    TenantExistsError,
    UnknownTenantError,
    UsageError,
    router,
)
from tenure.replica import aio
from tenure.replica.commit import Commit
from tenure.replica.transaction_lock import TransactionLock
from tests.fleet import book, seats
from tests.router import loops
from tests.router.loops import LIMIT_S, WorkGate, as_async, on_a_loop, spin

pytestmark = pytest.mark.spec("ROUTE-10")

PUT = "put_if_absent"
FOREVER = "with recursive n(i) as (select 1 union all select i + 1 from n) select max(i) from n"

fleet = loops.fleet


@pytest.fixture
def replica(fleet):
    return fleet.replica(ttl=600, busy_timeout=LIMIT_S, drain_timeout=1)


def as_plain(work):
    return work


either_kind = pytest.mark.parametrize("kind", [as_plain, as_async])


@either_kind
@on_a_loop
async def test_work_is_acknowledged_and_its_result_returned(fleet, replica, tenant, kind):
    replica.methods()

    await tenant.run_async(kind(book("12A")))
    assert await tenant.run_async(kind(seats)) == ["12A"]
    assert replica.methods() == [PUT, "read"]
    assert await tenant.run_async(kind(seats), strict=True) == ["12A"]

    assert replica.methods() == ["read"]
    await tenant.release_async()
    assert fleet.replica().open().run(seats) == ["12A"]


@on_a_loop
async def test_only_async_work_runs_on_the_loop_and_no_store_call_does(replica, tenant):
    threads = []
    for link, method in (replica.copies, PUT), (replica.leases, "read"):
        link.on(method, lambda: threads.append(threading.current_thread()), times=9)

    def where(db):
        return threading.current_thread()

    assert await tenant.run_async(as_async(where), strict=True) is threading.current_thread()
    assert await tenant.run_async(where) is not threading.current_thread()
    await tenant.run_async(lambda db: as_async(book("12A"))(db))

    assert len(threads) == 3
    assert threading.current_thread() not in threads


@either_kind
@on_a_loop
async def test_an_exception_rolls_back_and_is_not_fenced(replica, tenant, kind):
    def work(db):
        book("12A")(db)
        replica.runtime.skew = 600
        raise KeyError

    with pytest.raises(KeyError):
        await tenant.run_async(kind(work))

    replica.runtime.skew = 0
    assert await tenant.run_async(seats) == []
    tenant.release()


@pytest.mark.spec("LEDGER-3", "COPY-3")
@either_kind
@on_a_loop
async def test_work_that_outlasts_the_fence_is_not_applied(replica, tenant, kind):
    def work(db):
        book("12A")(db)
        replica.runtime.skew = 600

    with pytest.raises(FencedError):
        await tenant.run_async(kind(work))
    with pytest.raises(FencedError):
        await tenant.run_async(pytest.fail)

    replica.runtime.skew = 0
    assert tenant.run(seats) == []


@pytest.mark.spec("COPY-3")
@on_a_loop
async def test_a_flush_that_outlasts_the_fence_is_not_acknowledged(replica, tenant):
    replica.leases.on("read", lambda: setattr(replica.runtime, "skew", 600), after=True)

    with pytest.raises(OutcomeUnknownError):
        await tenant.run_async(book("12A"))


@pytest.mark.spec("COPY-4")
@on_a_loop
async def test_many_writers_share_segments_and_few_threads(replica, tenant):
    gate = WorkGate()
    replica.copies.on(PUT, gate)
    first = asyncio.create_task(tenant.run_async(book("first")))
    await gate.reached.wait()
    replica.methods()
    all_worked = asyncio.Event()

    async def last(db):
        all_worked.set()

    others = [tenant.run_async(as_async(book(str(n)))) for n in range(50)]
    waiting = asyncio.gather(first, *others, tenant.run_async(last))
    await all_worked.wait()
    assert not first.done()
    assert len(replica._replica._services.flushes._workers) <= 2
    gate.open()

    await waiting
    assert replica.methods() == ["read", PUT, "read"]
    assert tenant.run(seats) == ["first", *map(str, range(50))]


@on_a_loop
async def test_calls_that_wait_for_one_tenant_take_no_thread(replica, tenant):
    gate = WorkGate()
    first = asyncio.create_task(tenant.run_async(lambda db: gate()))
    await gate.reached.wait()

    waiting = asyncio.gather(first, *(tenant.run_async(seats) for _ in range(5)))
    await spin()

    assert len(replica._replica._services.async_work._workers) == 1
    gate.open()
    await waiting


@on_a_loop
async def test_plain_work_releases_the_lock_while_the_loop_is_busy(fleet):
    tenant = fleet.replica(ttl=600, busy_timeout=LIMIT_S / 4).open()
    gate, seen = WorkGate(), []
    task = asyncio.create_task(tenant.run_async(lambda db: (book("12A")(db), gate())))
    await gate.reached.wait()
    other = threading.Thread(target=lambda: seen.extend(tenant.run(seats)))

    gate.open()
    other.start()
    other.join()  # the loop stands still meanwhile

    assert seen == ["12A"]
    await task


@on_a_loop
async def test_a_call_that_is_cancelled_at_once_holds_up_no_other(fleet):
    tenant = fleet.replica(ttl=600, busy_timeout=0.01).open()
    task = asyncio.create_task(tenant.run_async(book("12A")))
    await asyncio.sleep(0)

    task.cancel()

    await asyncio.wait([task])
    assert await tenant.run_async(as_async(seats)) == []


@pytest.mark.spec("COPY-5")
@on_a_loop
async def test_an_error_that_tells_of_rows_stands_only_once_they_are_flushed(replica, tenant):
    gate = WorkGate()
    replica.copies.on(PUT, gate)
    writer = asyncio.create_task(tenant.run_async(book("12A")))
    await gate.reached.wait()

    async def collide(db):
        replica.copies.down = True
        gate.open()
        book("12A")(db)

    with pytest.raises(StoreUnavailableError):
        await tenant.run_async(collide)
    with pytest.raises(OutcomeUnknownError):
        await writer


@on_a_loop
async def test_cancelled_async_work_rolls_back(tenant):
    started = asyncio.Event()

    async def work(db):
        book("12A")(db)
        started.set()
        await asyncio.Event().wait()

    task = asyncio.create_task(tenant.run_async(work))
    await started.wait()
    task.cancel()

    with pytest.raises(asyncio.CancelledError):
        await task
    assert tenant.run(seats) == []


@pytest.mark.parametrize("then", ["returns", "queries", "awaits"])
@on_a_loop
async def test_plain_work_cancelled_before_its_commit_rolls_back(tenant, then):
    gate, made = WorkGate(), []

    def work(db):
        book("12A")(db)
        if then == "queries":
            db.create_function("gate", 0, gate, deterministic=True)
            db.execute(FOREVER.replace("select 1", "select gate()"))
        gate()
        if then == "awaits":
            made.append(as_async(seats)(db))
            return made[0]
        return 1

    task = asyncio.create_task(tenant.run_async(work))
    await gate.reached.wait()
    for _ in range(2):
        task.cancel()
        await spin()
    assert not task.done()
    gate.open()

    with pytest.raises(asyncio.CancelledError):
        await task
    assert tenant.run(seats) == []
    assert all(inspect.getcoroutinestate(each) == inspect.CORO_CLOSED for each in made)


@pytest.mark.parametrize("store_is_down", [False, True])
@on_a_loop
async def test_cancelled_after_its_commit_a_call_settles_before_it_raises(
    fleet, replica, tenant, store_is_down
):
    gate, committed = WorkGate(), asyncio.Event()
    replica.copies.on(PUT, gate)

    async def second(db):
        book("2A")(db)
        committed.set()

    tasks = [asyncio.create_task(tenant.run_async(book("1A")))]
    await gate.reached.wait()
    tasks.append(asyncio.create_task(tenant.run_async(second)))
    await committed.wait()
    for task in tasks:
        task.cancel()
    await spin()
    assert not any(task.done() for task in tasks)
    replica.copies.down = store_is_down
    gate.open()

    await asyncio.wait(tasks)
    assert all(task.cancelled() for task in tasks)
    fleet.let_the_store_clock_pass(600)
    assert fleet.take_over().run(seats) == ([] if store_is_down else ["1A", "2A"])


@on_a_loop
async def test_a_wait_for_the_lock_can_be_cancelled(fleet):
    tenant = fleet.replica(busy_timeout=2 * LIMIT_S).open()
    db = tenant.connect()
    await asyncio.to_thread(seats, db)
    task = asyncio.create_task(tenant.run_async(book("12A")))
    while not tenant._handle.transaction_lock._lock._waiting:
        await asyncio.sleep(0)

    task.cancel()

    await asyncio.wait([task])
    assert task.cancelled()
    db.commit()
    assert await tenant.run_async(seats) == []


@pytest.mark.spec("ROUTE-3")
@on_a_loop
async def test_the_wait_for_the_lock_ends_at_busy_timeout(fleet):
    replica = fleet.replica(busy_timeout=0.01, ttl=600)
    tenant = replica.open()
    replica.methods()

    async def hog(db):
        with pytest.raises(BusyError, match="busy_timeout"):
            await asyncio.create_task(tenant.run_async(seats, strict=True))

    await tenant.run_async(hog)
    with tenant.transaction() as db:
        await hog(db)
    assert replica.methods() == []
    tenant.release()


@pytest.mark.spec("ROUTE-3")
@on_a_loop
async def test_waiting_on_oneself_is_an_immediate_error(tenant):
    own = functools.partial(pytest.raises, BusyError, match="own open transaction")

    async def blocks():
        with own():
            tenant.run(seats)
        with own():
            tenant.release()
        with own():
            tenant.compact()

    async def work(db):
        for call in tenant.compact_async, tenant.release_async, lambda: tenant.run_async(seats):
            with own():
                await call()
        await asyncio.create_task(blocks())

    await tenant.run_async(work)
    await tenant.run_async(lambda db: work(db))
    with own():
        await tenant.run_async(lambda db: tenant.run(seats))


@pytest.mark.spec("ROUTE-3", "ROUTE-4")
@on_a_loop
async def test_other_tasks_and_threads_wait_for_async_work(replica, tenant):
    others = []

    async def work(db):
        book("12A")(db)
        others.append(asyncio.create_task(asyncio.to_thread(tenant.run, seats)))
        while not tenant._handle.transaction_lock._lock._waiting and not others[0].done():
            await asyncio.sleep(0)
        others.append(asyncio.create_task(tenant.release_async()))
        while not tenant._handle._handoff and not others[1].done():
            await asyncio.sleep(0)

        async def opens():
            with pytest.raises(BusyError, match="own open transaction"):
                replica.open()

        await asyncio.create_task(opens())

    await tenant.run_async(work)

    assert await asyncio.gather(*others) == [["12A"], None]


@on_a_loop
async def test_async_work_on_a_free_tenant_needs_no_thread_and_still_yields(replica, tenant):
    async def read(db):
        return seats(db)

    ran = []
    asyncio.get_running_loop().call_soon(ran.append, "other work")

    assert await tenant.run_async(read) == []
    assert (ran, replica._replica._services.async_work._workers) == (["other work"], set())


@pytest.mark.spec("COPY-6")
@on_a_loop
async def test_async_work_is_refused_while_a_flush_keeps_failing(replica, tenant):
    replica.copies.down = True
    with pytest.raises(OutcomeUnknownError):
        await tenant.run_async(as_async(book("1A")))

    with pytest.raises(StoreUnavailableError):
        await tenant.run_async(as_async(book("2A")))


def test_a_call_that_outlives_its_loop_does_not_take_its_thread_down(replica):
    loop, go, survived = asyncio.new_event_loop(), threading.Event(), threading.Event()
    services = replica._replica._services
    services.async_calls._size = 1
    threads = []
    call = aio.offload(
        services, lambda: (threads.append(threading.current_thread()), go.wait(5)), None
    )

    async def start():
        call.send(None)

    loop.run_until_complete(start())
    call.close()
    loop.close()
    services.async_calls.submit(lambda: threads.append(threading.current_thread()))
    services.async_calls.submit(survived.set)
    go.set()

    assert survived.wait(LIMIT_S)
    assert threads[0] is threads[1]


def test_a_tenant_serves_one_loop_after_another(tenant):
    async def crowd(name):
        await asyncio.gather(*(tenant.run_async(as_async(book(f"{name}{n}"))) for n in range(2)))

    asyncio.run(crowd("A"))
    asyncio.run(crowd("B"))

    assert tenant.run(seats) == ["A0", "A1", "B0", "B1"]


@on_a_loop
async def test_an_open_tenant_is_found_without_leaving_the_loop(replica):
    with pytest.raises(UnknownTenantError):
        await replica.open_tenant_async(ACME, ALICE, create=False)
    tenant = await replica.open_tenant_async(ACME, ALICE)

    with pytest.raises(StopIteration) as stopped:
        replica.open_tenant_async(ACME, ALICE).send(None)

    assert stopped.value.value is tenant
    with pytest.raises(UsageError, match=r"^wait must"):
        await replica.open_tenant_async(ACME, ALICE, wait=-1)


@pytest.mark.spec("ROUTE-1")
@on_a_loop
async def test_a_crowd_of_opens_shares_one_thread_and_holds_up_nobody_else(replica, caplog):
    gate = WorkGate()
    replica.copies.on("list", gate)
    replica.copies.fail("list", naming=ALICE, times=2)
    crowd = [asyncio.create_task(replica.open_tenant_async(ACME, ALICE)) for _ in range(40)]
    await gate.reached.wait()
    crowd.pop(0).cancel()

    await (await replica.open_tenant_async(ACME, BOB)).run_async(book("12A"))
    gate.open()

    await asyncio.wait(crowd)
    assert {type(task.exception()) for task in crowd} == {StoreUnavailableError}
    assert (await replica.open_tenant_async(ACME, ALICE)).epoch == 2


@pytest.mark.spec("ROUTE-1")
@on_a_loop
async def test_an_open_that_every_caller_has_left_fails_quietly(replica, caplog):
    gate = WorkGate()
    replica.copies.on("list", gate)
    replica.copies.fail("list", times=2)
    caller = asyncio.create_task(replica.open_tenant_async(ACME, ALICE))
    await gate.reached.wait()
    caller.cancel()
    await spin()
    [shared] = replica._replica._async_opens._under_way.values()
    gate.open()

    await asyncio.wait([shared])

    assert not shared._log_traceback
    assert type(shared.exception()) is StoreUnavailableError


@pytest.mark.parametrize("call", ["open_tenant_async", "forget_async", "import_ledger_async"])
@on_a_loop
async def test_a_held_lease_is_waited_for_only_if_asked(fleet, tenant, tmp_path, call):
    replica = fleet.replica(ttl=0.4)
    replica.runtime.monotonic = lambda: 0
    attempt = functools.partial(getattr(replica, call), ACME, ALICE)
    if call == "import_ledger_async":
        (tmp_path / "in.sql").write_text("create table t (x);")
        attempt = functools.partial(attempt, tmp_path / "in.sql", replace=True)

    with pytest.raises(LeaseHeldError):
        await attempt()
    assert replica.methods().count("acquire") == 1

    replica.leases.on("acquire", lambda: replica.leases.on("acquire", tenant.release))
    await attempt(wait=0.5)
    assert fleet.row().epoch == 2


@pytest.mark.spec("ROUTE-1")
@on_a_loop
async def test_an_async_wait_for_a_lease_pauses_between_its_tries(fleet, monkeypatch):
    tenant, pauses = await fleet.replica().open_tenant_async(ACME, ALICE), []

    async def sleep(seconds):
        pauses.append(seconds)
        await tenant.release_async()

    monkeypatch.setattr(asyncio, "sleep", sleep)
    await fleet.replica(ttl=4).open_tenant_async(ACME, ALICE, wait=60)

    assert pauses == [0.1]


@on_a_loop
async def test_every_call_that_waits_has_a_twin(fleet, tmp_path, monkeypatch):
    monkeypatch.setattr(router, "PAGE", 1)
    path, heard = tmp_path / "out.db", []

    async with fleet.replica() as replica:
        tenant = await replica.open_tenant_async(ACME, ALICE)
        await tenant.run_async(book("12A"))
        await tenant.snapshot_async()
        assert "snapshot" in fleet.objects()[-1]
        await replica.export_async(ACME, ALICE, path)
        with pytest.raises(UsageError, match="exists"):
            await replica.export_async(ACME, ALICE, path)
        await replica.export_async(
            ACME, ALICE, path, replace=True, progress=lambda *_: heard.append("export")
        )
        await replica.import_ledger_async("b", BOB, path, progress=lambda *_: heard.append("in"))
        with pytest.raises(TenantExistsError):
            await replica.import_ledger_async("b", BOB, path)
        assert set(heard) == {"export", "in"}
        assert [info.tenant_id async for info in replica.tenants_async()] == [ALICE, BOB]
        replica.methods()
        await anext(replica.tenants_async())
        assert replica.methods() == ["list"]
        assert [info.tenant_id async for info in replica.tenants_async("b")] == [BOB]
        assert await replica.forget_async("b", BOB)
        await replica.drain_async()
        assert fleet.row().owner is None

    with pytest.raises(TenantClosedError):
        replica.tenants()
    with sqlite3.connect(path) as db:
        assert seats(db) == ["12A"]
    db.close()


@pytest.mark.spec("ROUTE-17")
def test_a_call_that_outlives_its_loop_ends_quietly():
    queued, done = [], []
    pool = SimpleNamespace(submit_or_refuse=lambda task, key: queued.append(task))

    async def call():
        await aio.ThreadCall(pool, None, lambda: done.append(True)).result()

    loop = asyncio.new_event_loop()
    task = loop.create_task(call())
    loop.run_until_complete(asyncio.sleep(0))
    loop.close()
    task._log_destroy_pending = False

    queued.pop()()

    assert done == [True]


@on_a_loop
async def test_the_wait_for_the_lock_gets_only_what_is_left_of_busy_timeout(tenant, monkeypatch):
    acquire, timeouts = TransactionLock.acquire, []

    def record(lock, transaction, timeout, wake):
        timeouts.append(timeout)
        return acquire(lock, transaction, timeout, wake)

    monkeypatch.setattr(TransactionLock, "acquire", record)
    monkeypatch.setattr(Commit, "try_lock", lambda commit: 0)
    await tenant.run_async(seats)

    [timeout] = timeouts
    assert 0 < timeout < tenant._handle.services.settings.busy_timeout


@pytest.mark.spec("COPY-5")
@on_a_loop
async def test_a_failed_confirm_does_not_hide_a_refusal(replica, tenant):
    def work(db):
        raise FencedError("refused")

    replica.leases.down = True
    with pytest.raises(FencedError, match="refused"):
        await tenant.run_async(work, strict=True)


@pytest.mark.spec("COPY-24")
@on_a_loop
async def test_an_error_just_after_the_local_commit_is_an_unknown_outcome(tenant, monkeypatch):
    commit_locally = Commit.commit_locally
    monkeypatch.setattr(Commit, "commit_locally", lambda commit: commit_locally(commit) or 1 / 0)

    with pytest.raises(OutcomeUnknownError):
        await tenant.run_async(book("12A"))
