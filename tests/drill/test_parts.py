"""The parts that inject faults. A fault that did nothing would let every drill pass."""

import fcntl
import threading
from contextlib import closing, suppress
from itertools import count, islice

import pytest

from tenure import Runtime, StoreUnavailableError
from tenure.copies.names import pack_name, segment_name
from tenure.drill.cluster import DrillClient
from tenure.drill.faults import STALL_POLLS, StallDetector, lock_files, schedule
from tenure.drill.history import CallKind, CallOutcome, FaultKind
from tenure.drill.messages import (
    CallReply,
    Conditions,
    LinkState,
    PackRead,
    PackStored,
    ReplicaSetup,
)
from tenure.drill.replica import AdjustableRuntime, CopyStoreProxy, DrillReplica, StoreLink
from tenure.router import replica_of
from tenure.stores import Position, open_copy_store, open_lease_store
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


@pytest.mark.spec("DRILL-2")
def test_a_cut_from_the_copy_store_is_one_from_the_archive_too(tmp_path):
    stores = {name: str(tmp_path / name) for name in ("store", "copies", "archive")}
    setup = ReplicaSetup(**stores, key=bytes(32), organization="acme", ttl=1, workdir=tmp_path)
    replica = DrillReplica(setup, Runtime(), lambda _: None)

    with replica._router as router:
        archive = replica_of(router).storage.archive
        assert archive.list("") == []
        replica.handle_message(Conditions(copies=LinkState.CUT))
        with pytest.raises(StoreUnavailableError):
            archive.list("")


@pytest.mark.spec("DRILL-14")
def test_only_packs_that_the_store_took_or_returned_are_reported(tmp_path):
    pack, segment = pack_name(Position(1, 2), 1), segment_name(Position(1, 1))
    reports = []

    with closing(open_copy_store(tmp_path)) as store:
        proxy = CopyStoreProxy(store, StoreLink(Runtime()), reports.append)
        for name in pack, segment:
            assert proxy.get(name) is None
            assert [proxy.put_if_absent(name, b"x") for _ in range(2)] == [True, False]
            assert proxy.get(name) == b"x"

    assert [(type(each), each.name) for each in reports] == [(PackStored, pack), (PackRead, pack)]


@pytest.mark.spec("DRILL-3")
@pytest.mark.parametrize("form", ["{}", "sqlite:{}", "sqlite://{}"])
def test_the_watched_locks_are_those_that_the_stores_make(tmp_path, form):
    store, copies, archive = (form.format(tmp_path / name) for name in "abc")

    with (
        closing(open_lease_store(store)),
        closing(open_copy_store(copies)),
        closing(open_copy_store(archive)),
    ):
        watched = sorted(file.resolve() for file in lock_files(store, copies, archive))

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
        ("--archive", "file:archive"),
        ("--store", "ftp://user:hunter2@127.0.0.1/db"),
    ],
)
def test_a_wrong_call_is_refused_before_the_drill_starts(options, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    assert "hunter2" not in failure("drill", *options, code=2)
