"""A `TenantRef`'s async calls, on an event loop in virtual time."""

import asyncio
import inspect
from concurrent.futures import CancelledError

import pytest

from models.defaults import ACME, ALICE, BOB, TTL
from tenure import BusyError, FencedError, TimeLimitError, UsageError
from tenure.remote.peers import ASYNC_CALLS
from tests.fleet import book, seats
from tests.remote.support import Stopwatch, Wire, cut_off, listening

pytestmark = pytest.mark.spec("REMOTE-9", "ROUTE-10")


def on_the_loop(work, seconds=0):
    async def awaiting(db):
        result = work(db)
        await asyncio.sleep(seconds)
        return result

    return awaiting


KINDS = pytest.mark.parametrize("kind", [lambda work: work, on_the_loop], ids=["plain", "async"])


@pytest.fixture(params=["here", "free", "at the owner"])
def anywhere(request, owner, caller):
    if request.param == "free":
        owner.open().release()
    return (owner if request.param == "here" else caller).tenant(ACME, ALICE)


@KINDS
def test_they_commit_and_read_wherever_the_tenant_is(loop, anywhere, kind):
    loop.call(anywhere.run_async(kind(book("1B"))))

    assert loop.call(anywhere.read_async(kind(seats))) == ["1A", "1B"]
    with pytest.raises(Exception, match="readonly"):
        loop.call(anywhere.read_async(kind(book("1C"))))


@KINDS
def test_an_exception_or_a_generator_rolls_back(loop, anywhere, kind):
    with pytest.raises(UsageError, match="generator"):
        loop.call(anywhere.run_async(kind(lambda db: (book("1B")(db), (x for x in ()))[1])))
    with pytest.raises(KeyError):
        loop.call(anywhere.run_async(kind(lambda db: (book("1B")(db), {}[1]))))

    assert anywhere.run(seats) == ["1A"]


@pytest.mark.parametrize("call", ["run_async", "read_async"])
def test_strict_and_timeout_apply(owner, caller, loop, anywhere, call):
    with pytest.raises(TimeLimitError):
        loop.call(getattr(anywhere, call)(on_the_loop(seats, 2), timeout=1))
    owner.methods(), caller.methods()

    loop.call(getattr(anywhere, call)(seats))
    assert owner.methods() + caller.methods() == []
    loop.call(getattr(anywhere, call)(seats, strict=True))
    assert owner.methods() + caller.methods() == ["read"]


def test_async_work_on_a_local_tenant_starts_on_the_loop(owner, loop):
    ref, owner.runtime.spawn = owner.tenant(ACME, ALICE), pytest.fail

    assert loop.call(ref.read_async(on_the_loop(seats))) == ["1A"]
    del owner.runtime.spawn


@pytest.mark.spec("REMOTE-2")
@KINDS
def test_work_that_has_begun_here_is_not_run_again(owner, loop, kind):
    runs = []

    def work(db):
        runs.append(owner.open().abandon())
        seats(db)

    with pytest.raises(FencedError):
        loop.call(owner.tenant(ACME, ALICE).run_async(kind(work)))
    assert len(runs) == 1


@pytest.mark.spec("REMOTE-5")
def test_a_call_that_loses_its_handle_before_its_work_goes_on_elsewhere(fleet, owner, loop):
    tenant = owner.open()
    fleet.start(tenant.run, lambda db: owner.runtime.sleep(1))
    waiting = fleet.start(loop.call, owner.tenant(ACME, ALICE).run_async(seats))
    tenant.abandon()

    assert (waiting.result(), fleet.row().epoch) == (["1A"], 2)


def test_many_tasks_queue_for_one_remote_tenant_and_reads_pass_them(fleet, loop, ref):
    async def crowd():
        writes = [ref.run_async(on_the_loop(book(f"2{n}"), 1)) for n in range(3 * ASYNC_CALLS)]
        everything = asyncio.gather(*writes)
        await asyncio.sleep(0.5)
        seen = await ref.read_async(seats), watch.seconds
        await everything
        return seen

    watch = Stopwatch(fleet)
    assert loop.call(crowd()) == (["1A"], 0.5)
    assert len(ref.read(seats)) == 1 + 3 * ASYNC_CALLS


@pytest.mark.parametrize(("timeout", "error"), [(None, "busy_timeout"), (1.5, r"of 1\.5 s")])
def test_a_call_that_gets_no_thread_is_refused_in_time(fleet, owner, loop, timeout, error):
    caller = listening(fleet, busy_timeout=2)
    ref, watch = caller.tenant(ACME, ALICE), Stopwatch(fleet)
    for _ in range(ASYNC_CALLS):
        fleet.start(loop.call, ref.read_async(lambda db: caller.runtime.sleep(5)))

    with pytest.raises(BusyError, match=error):
        loop.call(ref.read_async(pytest.fail, timeout=timeout))
    assert watch.seconds == (timeout or 2)
    fleet.sleep(5)


def test_a_task_that_would_wait_for_itself_is_told_at_once(fleet, loop, anywhere):
    async def work(db):
        with pytest.raises(BusyError, match="its own"):
            await anywhere.run_async(pytest.fail)
        return await anywhere.read_async(seats)

    watch = Stopwatch(fleet)
    assert (loop.call(anywhere.run_async(work)), watch.seconds) == (["1A"], 0)


@pytest.mark.parametrize(
    "during",
    ["the search", "the wait for a thread", "the wait for the lock", "plain work", "async work"],
)
def test_a_call_that_is_cancelled_before_its_commit_rolls_back_soon(
    fleet, owner, caller, loop, ref, during
):
    work, earlier = on_the_loop(book("1B"), 5), 0
    if during == "the search":
        cut_off(owner)
    elif during == "plain work":
        work = lambda db: (book("1B")(db), caller.runtime.sleep(1.1))  # noqa: E731
    elif during != "async work":
        fleet.start(owner.open().run, lambda db: owner.runtime.sleep(5))
        earlier = ASYNC_CALLS if during == "the wait for a thread" else 0
    for _ in range(earlier):
        fleet.start(loop.call, ref.run_async(seats))
    call, watch = fleet.start(loop.call, ref.run_async(work)), Stopwatch(fleet)
    fleet.sleep(1)

    loop.cancel(earlier)

    with pytest.raises(CancelledError):
        call.result()
    assert watch.seconds <= (1 if during in ("the search", "async work") else 1.11)
    fleet.sleep(TTL)
    assert ref.run(seats) == ["1A"]


@KINDS
def test_a_call_that_is_cancelled_after_its_commit_waits_for_the_flush(
    fleet, owner, caller, loop, ref, kind
):
    wire, hold = Wire(caller), owner.copies.hold("put_if_absent")
    call = fleet.start(loop.call, ref.run_async(kind(book("1B"))))
    assert wire.kinds()[-1] == "COMMIT"

    loop.cancel(0)
    fleet.sleep(1)
    assert not call.done

    hold.release()
    with pytest.raises(CancelledError):
        call.result()
    assert (ref.read(seats), wire.kinds()[0]) == (["1A", "1B"], "START")


def test_a_call_that_is_cancelled_in_its_wait_for_the_lock_here_ends_at_once(fleet, caller, loop):
    ref = caller.tenant(ACME, ALICE)
    caller.copies.on("list", lambda: caller.runtime.sleep(1))
    fleet.start(ref.run, lambda db: caller.runtime.sleep(5))
    call, watch = fleet.start(loop.call, ref.run_async(pytest.fail)), Stopwatch(fleet)
    fleet.sleep(2)

    loop.cancel(0)

    with pytest.raises(CancelledError):
        call.result()
    assert watch.seconds == 2
    fleet.sleep(5)


def test_work_that_is_cancelled_hears_why_and_its_coroutine_is_closed(fleet, caller, loop, ref):
    def work(db):
        caller.runtime.sleep(1)
        with pytest.raises(FencedError, match=r"^the call was cancelled$"):
            seats(db)
        made.append(asyncio.sleep(1))
        return made[0]

    made = []
    call = fleet.start(loop.call, ref.run_async(work))
    loop.cancel(0)

    with pytest.raises(CancelledError):
        call.result()
    assert inspect.getcoroutinestate(made[0]) == "CORO_CLOSED"


def test_work_may_return_any_awaitable(loop, ref):
    class Failing:
        """An awaitable that is no coroutine."""

        def __await__(self):
            raise LookupError

    with pytest.raises(LookupError):
        loop.call(ref.run_async(lambda db: Failing()))


def test_commits_that_wait_for_a_flush_hold_up_no_other_tenants(fleet, owner, caller, loop, ref):
    async def crowd():
        writes = asyncio.gather(*(ref.run_async(on_the_loop(book(f"2{n}"))) for n in range(9)))
        await asyncio.sleep(1)
        await caller.tenant(ACME, BOB).run_async(on_the_loop(book("1A")))
        hold.release()
        await writes

    hold, watch = owner.copies.hold("put_if_absent"), Stopwatch(fleet)

    loop.call(crowd())
    assert watch.seconds == 1


def test_a_read_looks_for_the_owner_before_its_work_runs_on_the_loop(fleet, owner, loop, ref):
    async def started_at(db):
        return watch.seconds, seats(db)

    ref.read(seats)
    cut_off(owner)
    watch = Stopwatch(fleet)

    assert loop.call(ref.read_async(started_at)) == (pytest.approx(TTL, abs=0.2), ["1A"])
