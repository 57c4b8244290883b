"""The parts that inject faults. A fault that did nothing would let every drill pass."""

import fcntl
import threading
from contextlib import closing, suppress
from itertools import count, islice

import pytest

from tenure import Runtime, StoreUnavailableError
from tenure.drill.cluster import DrillClient
from tenure.drill.faults import STALL_POLLS, StallDetector, lock_files, schedule
from tenure.drill.history import CallKind, CallOutcome, FaultKind
from tenure.drill.messages import CallReply, LinkState
from tenure.drill.replica import AdjustableRuntime, StoreLink
from tenure.stores import open_copy_store, open_lease_store
from tests.cli.calls import failure


class SteppedRuntime(Runtime):
    """Its time passes only when it is told to, or waits."""

    now = 100.0

    def monotonic(self):
        return self.now

    def wall_ms(self):
        return 5000

    def signal(self):
        return self

    def wait(self, timeout):
        self.now += timeout
        return False


@pytest.mark.spec("DRILL-2")
def test_a_seed_fixes_the_order_and_each_round_has_every_fault():
    def first_round(seed):
        return list(islice(schedule(seed), len(FaultKind)))

    assert first_round(1) == first_round(1) != first_round(2)
    assert set(first_round(1)) == set(FaultKind)


@pytest.mark.spec("DRILL-2")
def test_a_stopped_clock_never_makes_up_the_time():
    real = SteppedRuntime()
    clock = AdjustableRuntime(real)

    for rate, reading in (1, 110), (0, 110), (2, 130), (1, 140):
        clock.skew(rate, -7)
        real.now += 10
        assert (clock.monotonic(), clock.wall_ms()) == (reading, 4993)


@pytest.mark.spec("DRILL-2")
@pytest.mark.parametrize("rate", [0.1, 1, 2])
def test_timers_follow_the_skewed_clock(rate):
    real = SteppedRuntime()
    clock = AdjustableRuntime(real)
    clock.skew(rate, 0)

    clock.sleep(1)

    assert real.now == pytest.approx(100 + 1 / rate, abs=0.01)


@pytest.mark.spec("DRILL-2")
@pytest.mark.parametrize(
    ("link", "landed", "answered"),
    [(LinkState.UP, 200, [200]), (LinkState.CUT, 0, [0]), (LinkState.LOSSY, 200, range(1, 200))],
)
def test_a_cut_loses_the_call_and_a_lossy_line_only_the_reply(link, landed, answered):
    store_link, calls, answers = StoreLink(Runtime()), [], []
    store_link.switch(link)

    for _ in range(200):
        with suppress(StoreUnavailableError):
            answers.append(store_link.call(lambda: calls.append("landed")))

    assert len(calls) == landed
    assert len(answers) in answered


@pytest.mark.spec("DRILL-2")
@pytest.mark.realtime
def test_a_delayed_call_lands_when_the_line_is_back():
    store_link, landed = StoreLink(Runtime()), threading.Event()
    store_link.switch(LinkState.DELAYED)
    threading.Thread(target=store_link.call, args=[landed.set], daemon=True).start()

    assert not landed.wait(0.05)
    store_link.switch(LinkState.UP)
    assert landed.wait(10)


@pytest.mark.spec("DRILL-3")
@pytest.mark.parametrize("form", ["{}", "sqlite:{}", "sqlite://{}"])
def test_the_watched_locks_are_those_that_the_stores_make(tmp_path, form):
    store, copies = form.format(tmp_path / "a"), form.format(tmp_path / "b")

    with closing(open_lease_store(store)), closing(open_copy_store(copies)):
        watched = sorted(file.resolve() for file in lock_files(store, copies))

    assert watched == sorted(tmp_path.rglob("*.lock")) != []


@pytest.mark.spec("DRILL-3")
def test_a_stall_is_a_lock_found_taken_many_times_in_a_row(tmp_path):
    detector = StallDetector([tmp_path / "lock"])

    def looks(times, operation):
        fcntl.flock(lock, operation)
        return [detector.is_stalled() for _ in range(times)]

    with open(tmp_path / "lock", "w") as lock:
        assert not any(looks(STALL_POLLS - 1, fcntl.LOCK_EX) + looks(1, fcntl.LOCK_UN))
        assert looks(STALL_POLLS, fcntl.LOCK_EX) == [False] * (STALL_POLLS - 1) + [True]


@pytest.mark.spec("DRILL-4")
def test_what_a_dead_replica_left_unanswered_is_unknown():
    client = DrillClient(1, 1, lambda _: None, count(1), count().__next__)
    client.request(CallKind.WRITE)
    client.request(CallKind.WRITE)

    answered = client.record_reply(CallReply(2, CallOutcome.REFUSED))
    [unanswered] = client.abandon_calls()

    assert (answered.number, answered.sent_at, answered.ended_at) == (2, 1, 2)
    assert (unanswered.number, unanswered.outcome) == (1, CallOutcome.UNKNOWN)


@pytest.mark.spec("DRILL-8", "DRILL-10")
@pytest.mark.parametrize(
    "options",
    [
        ("--seconds", "0"),
        ("--seconds", "nan"),
        ("--ttl", "61"),
        ("--report", "missing/drill.svg"),
        ("--store", ""),
        ("--store", "ftp://user:hunter2@127.0.0.1/db"),
    ],
)
def test_a_wrong_call_is_refused_before_the_drill_starts(options, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    assert "hunter2" not in failure("drill", *options, code=2)
