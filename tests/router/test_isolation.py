"""Stuck tenants hold up nobody else. The threads are real, and wait at gates."""

import asyncio
import threading

import pytest

from models.defaults import ACME, ALICE, BOB, CAROL
from tenure import BusyError, OutcomeUnknownError, TimeLimitError, waiting
from tenure.replica import aio
from tests.fleet import BatchLink, Fleet, book, seats
from tests.router.loops import LIMIT_S, ShiftedClockRuntime, on_a_loop, spin

pytestmark = pytest.mark.spec("STALL-1")

PUT = "put_if_absent"
STUCK = "stuck"
"""The organization of the stuck tenants."""
SHORT_S = 0.02

crowds = pytest.mark.parametrize(
    "count", [9, pytest.param(200, marks=[pytest.mark.slow, pytest.mark.realtime])]
)


class CountingRuntime(ShiftedClockRuntime):
    """The real runtime, which knows the threads that it has started."""

    def __init__(self):
        self._started = []
        self.peak = 0

    def spawn(self, task):
        self._started.append(thread := threading.Thread(target=task, daemon=True))
        thread.start()
        self.peak = max(self.peak, self.threads())

    def threads(self):
        return sum(thread.is_alive() for thread in self._started)


class CrowdGate:
    """Stops every thread that comes, and counts them."""

    def __init__(self):
        self.arrivals = []
        self._opened = threading.Event()
        self.open = self._opened.set

    def __call__(self, *_):
        self.arrivals.append(None)
        assert self._opened.wait(LIMIT_S)

    async def holds(self, count):
        await until(lambda: len(self.arrivals) >= count)


@pytest.fixture
def fleet(tmp_path, monkeypatch):
    monkeypatch.setattr(waiting, "_IDLE_S", SHORT_S)
    fleet = Fleet(tmp_path / "fleet", CountingRuntime)
    yield fleet
    fleet.close()


@pytest.fixture
def replica(fleet):
    return fleet.replica(ttl=600, busy_timeout=SHORT_S, max_open=300, on_event=None)


@pytest.fixture
def gate(fleet):
    gate = CrowdGate()
    yield gate
    gate.open()


@pytest.fixture
def ids(count):
    return [(STUCK, f"t-{number:032}") for number in range(count)]


@pytest.fixture
def stuck(replica, ids):
    return [replica.open_tenant(*each) for each in ids]


async def until(is_true):
    while not is_true():
        await asyncio.sleep(0.001)


def start(calls):
    return [*map(asyncio.create_task, calls)]


async def error_types(calls):
    return {*map(type, await asyncio.gather(*calls, return_exceptions=True))}


async def assert_others_are_served(replica, tenant):
    tenant.run(book("1A"))
    await tenant.run_async(book("2A"))
    assert tenant.read(seats) == await tenant.read_async(seats, strict=True) == ["1A", "2A"]
    await tenant.snapshot_async()
    await tenant.release_async()
    assert (await replica.open_tenant_async(ACME, ALICE)).run(seats) == ["1A", "2A"]
    assert replica.open(BOB).run(seats) == []
    assert await replica.forget_async(ACME, BOB)
    assert [each.tenant_id async for each in replica.tenants_async(ACME)] == [ALICE]


async def assert_threads_are_bounded_and_end(replica, gate, tasks, bound):
    """Two threads always remain: one renews, and one starts what has fallen due."""
    await until(lambda: replica.runtime.threads() <= 2 + bound)
    assert not any(task.done() for task in tasks)
    gate.open()
    await asyncio.gather(*tasks)
    await until(lambda: replica.runtime.threads() == 2)
    # A queued call that runs out of time needs a thread for a moment, and so do the other tenants.
    assert replica.runtime.peak <= 2 * bound + 16


@crowds
@on_a_loop
async def test_slow_work(replica, tenant, stuck, gate, count):
    tasks = start(call(gate) for each in stuck for call in (each.run_async, each.read_async))
    await gate.holds(2 * count)

    await assert_others_are_served(replica, tenant)

    assert await error_types(each.run_async(seats) for each in stuck * 3) == {BusyError}
    limited = (each.run_async(seats, timeout=SHORT_S / 2) for each in stuck)
    assert await error_types(limited) == {TimeLimitError}
    with pytest.raises(BusyError):
        stuck[0].run(seats)
    await assert_threads_are_bounded_and_end(replica, gate, tasks, 2 * count)


@crowds
@on_a_loop
async def test_slow_restores(replica, tenant, ids, gate, count, monkeypatch):
    replica.copies.on("list", gate, naming=STUCK, times=count)
    tasks = start(replica.open_tenant_async(*each) for each in ids * 3)
    await gate.holds(count)

    await assert_others_are_served(replica, tenant)

    limited = (asyncio.wait_for(replica.open_tenant_async(*each), SHORT_S) for each in ids)
    assert await error_types(limited) == {TimeoutError}
    monkeypatch.setattr("tenure.replica.registry.STORE_WAIT_S", SHORT_S)
    with pytest.raises(BusyError, match="still under way"):
        replica.open_tenant(*ids[0])
    await assert_threads_are_bounded_and_end(replica, gate, tasks, count)


@crowds
@on_a_loop
async def test_a_stalled_copy_store(replica, tenant, stuck, gate, count):
    replica.copies.on(PUT, gate, naming=STUCK, times=count)
    tasks = start(each.run_async(book("1A")) for each in stuck)
    await gate.holds(count)

    await assert_others_are_served(replica, tenant)

    async def write(db):
        db.execute("insert into booking values (random())")

    writes = (each.run_async(write, timeout=SHORT_S) for each in stuck * 3)
    assert await error_types(writes) <= {OutcomeUnknownError, TimeLimitError}
    reads = (each.read_async(seats, timeout=SHORT_S) for each in stuck)
    assert await error_types(reads) == {TimeLimitError}
    with pytest.raises(OutcomeUnknownError):
        stuck[0].run(book("2A"), timeout=10 * SHORT_S)
    await assert_threads_are_bounded_and_end(replica, gate, tasks, 2 * count)


@on_a_loop
async def test_a_restore_goes_on_while_every_thread_that_fetches_is_stuck(replica, tenant, gate):
    for seat in "abc":
        tenant.run(book(seat))
    tenant.release()
    for _ in range(8):
        replica._replica.storage.fetches.submit(gate)
    await gate.holds(8)

    assert replica.open().run(seats) == [*"abc"]


@pytest.mark.spec("COPY-22")
@on_a_loop
async def test_a_stalled_shared_flush_holds_another_tenant_only_briefly(fleet, gate, monkeypatch):
    monkeypatch.setattr(aio, "SHARED_FLUSH_S", SHORT_S)
    replica = fleet.replica(links=(BatchLink, BatchLink), ttl=600)
    replica.copies.on("put_all", gate, naming=ALICE)
    [stalled] = start([replica.open().run_async(book("1A"))])
    await gate.holds(1)

    await replica.open(BOB).run_async(book("1A"))

    assert not stalled.done()
    gate.open()
    await stalled


@on_a_loop
async def test_past_its_threads_only_a_tenants_own_calls_wait(replica, tenant, gate, tmp_path):
    script = tmp_path / "in.sql"
    script.write_text("create table t (x);")
    replica.copies.on("list", gate, naming=ALICE, times=8)
    tasks = start(replica.export_async(ACME, ALICE, tmp_path / f"{n}.db") for n in range(8))
    await gate.holds(8)

    own = [
        replica.forget_async(ACME, ALICE),
        replica.import_ledger_async(ACME, ALICE, script),
        replica.export_async(ACME, ALICE, tmp_path / "late.db"),
    ]
    assert await error_types(own) == {BusyError}

    await replica.import_ledger_async(ACME, CAROL, script)
    await replica.export_async(ACME, CAROL, tmp_path / "other.db")
    assert len([each async for each in replica.tenants_async()]) == 2
    await replica.drain_async()
    with pytest.raises(BusyError, match="from starting"):
        await replica.open_tenant_async(ACME, ALICE)
    gate.open()
    await asyncio.gather(*tasks)


@on_a_loop
async def test_listings_and_drains_that_are_stuck_hold_up_no_close(replica, tenant, gate):
    replica.leases.on("list", gate, times=8)
    tasks = start(anext(replica.tenants_async()) for _ in range(8))
    await gate.holds(8)
    with pytest.raises(BusyError):
        await anext(replica.tenants_async())
    replica.leases.on("release", gate)
    tasks += start(replica.drain_async() for _ in range(8))
    await gate.holds(9)
    with pytest.raises(BusyError):
        await replica.drain_async()

    tasks += start([replica.close_async()])

    await until(lambda: replica._replica._is_closed)
    gate.open()
    await asyncio.gather(*tasks)


@pytest.mark.spec("ROUTE-17")
@on_a_loop
async def test_a_call_that_gets_no_thread_beside_a_stuck_one_hears_so(
    replica, tenant, gate, monkeypatch
):
    def refuse(task):
        raise RuntimeError("can't start new thread")

    other = replica.open(BOB)
    tasks = start([tenant.run_async(gate)])
    await gate.holds(1)
    monkeypatch.setattr(aio, "THREAD_START_S", SHORT_S)
    monkeypatch.setattr(replica.runtime, "spawn", refuse)

    with pytest.raises(BusyError):
        await other.run_async(book("never"))

    gate.open()
    await asyncio.gather(*tasks)
    assert other.run(seats) == []


@on_a_loop
async def test_a_thread_that_is_slow_to_start_is_no_reason_to_refuse(fleet, monkeypatch):
    replica = fleet.replica(busy_timeout=0)
    tenant, held = replica.open(), []
    with monkeypatch.context() as patch:
        patch.setattr(replica.runtime, "spawn", held.append)
        [task] = start([tenant.run_async(seats)])
        await spin()

    replica.runtime.spawn(held.pop())

    assert await task == []


@pytest.mark.spec("STALL-2")
@pytest.mark.slow
def test_closing_many_idle_tenants_takes_few_threads(fleet):
    replica = fleet.replica(ttl=600, max_open=200, on_event=None)
    counts = []
    for number in range(200):
        replica.open(f"t-{number:032}").run(book("1A"))
    replica.leases.on("release", lambda: counts.append(replica.runtime.threads()), times=200)

    replica.close()

    assert len(counts) == 200
    assert max(counts) <= 2 + 2 * 8  # a pool of eight for each of two kinds of handoff
