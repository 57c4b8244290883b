"""Concurrent calls share a batch, and each gets its own answer."""

import pytest

from tenure.errors import StoreUnavailableError
from tenure.stores.concurrency import MAX_BATCH, CallBatcher
from tenure.waiting import STORE_WAIT_S
from tests.stores.waits import LIMIT_S, ThreadGate, WatchedRuntime, in_thread


class BusyBatcher:
    """A batcher that negates numbers, with the batch [0] under way and held at the gate."""

    def __init__(self):
        self.runtime, self.gate = WatchedRuntime(), ThreadGate()
        self.batcher = CallBatcher(self.runtime, self._run)
        self.first = in_thread(self.batcher.call, 0)
        assert self.gate.next_arrival() == [0]

    def _run(self, items):
        self.gate.arrive(list(items))
        return [-item for item in items]

    def queue(self, *items):
        calls = []
        for item in items:
            calls.append(in_thread(self.batcher.call, item))
            assert self.runtime.next_timeout() == STORE_WAIT_S
        return calls

    def next_batch(self):
        self.gate.let_through()
        return self.gate.next_arrival()


@pytest.fixture
def busy():
    return BusyBatcher()


def test_a_lone_call_runs_at_once_and_alone():
    batches = []
    batcher = CallBatcher(WatchedRuntime(), lambda items: batches.append(list(items)) or ["answer"])

    assert [batcher.call(1), batcher.call(2)] == ["answer"] * 2
    assert batches == [[1], [2]]


def test_calls_join_the_next_batch_never_the_one_under_way_and_get_their_own_answers(busy):
    calls = busy.queue(1, 2, 3)
    assert busy.next_batch() == [1, 2, 3]
    calls += busy.queue(4)
    assert busy.next_batch() == [4]
    busy.gate.let_through()

    assert [call.result(LIMIT_S) for call in (busy.first, *calls)] == [0, -1, -2, -3, -4]


def test_a_full_batch_starts_another_which_stays_open_while_the_full_one_runs(busy):
    calls = busy.queue(*range(MAX_BATCH + 1))
    assert busy.next_batch() == [*range(MAX_BATCH)]
    calls += busy.queue(MAX_BATCH + 1)
    assert busy.next_batch() == [MAX_BATCH, MAX_BATCH + 1]
    busy.gate.let_through()

    assert [-call.result(LIMIT_S) for call in calls] == [*range(MAX_BATCH + 2)]


def test_a_failure_reaches_its_whole_batch_and_no_other(busy):
    failed, error = busy.queue(1, 2), OSError()
    busy.next_batch()
    [later] = busy.queue(3)
    busy.gate.let_through(raising=error)
    busy.gate.let_through()

    assert [call.exception(LIMIT_S) for call in failed] == [error, error]
    assert later.result(LIMIT_S) == -3


def test_an_interrupt_stays_with_its_own_caller(busy):
    leader, follower = busy.queue(1, 2)
    busy.next_batch()
    busy.gate.let_through(raising=KeyboardInterrupt())

    assert type(leader.exception(LIMIT_S)) is KeyboardInterrupt
    assert type(follower.exception(LIMIT_S)) is StoreUnavailableError


def test_a_call_that_gives_up_waiting_is_never_sent(busy):
    busy.runtime.patient = False
    with pytest.raises(StoreUnavailableError):
        busy.batcher.call(1)
    assert busy.runtime.next_timeout() == STORE_WAIT_S

    busy.runtime.patient = True
    [later] = busy.queue(2)
    assert busy.next_batch() == [2]
    busy.gate.let_through()
    assert later.result(LIMIT_S) == -2


def test_a_call_that_gives_up_on_its_leader_has_an_unknown_outcome(busy):
    [leader] = busy.queue(1)
    busy.runtime.patient = False
    with pytest.raises(StoreUnavailableError):
        busy.batcher.call(2)

    assert busy.next_batch() == [1, 2]
    busy.gate.let_through()
    assert leader.result(LIMIT_S) == -1


def test_a_callers_own_batch_takes_its_turn_like_any_other(busy):
    own = in_thread(busy.batcher.call_all, [1, 2])
    assert busy.runtime.next_timeout() == STORE_WAIT_S
    [later] = busy.queue(3)

    assert [busy.next_batch(), busy.next_batch()] == [[1, 2], [3]]
    busy.gate.let_through()
    assert (own.result(LIMIT_S), later.result(LIMIT_S)) == ([-1, -2], -3)


def test_a_callers_own_batch_that_gives_up_waiting_is_never_sent(busy):
    busy.runtime.patient = False
    with pytest.raises(StoreUnavailableError):
        busy.batcher.call_all([1])
    busy.gate.let_through()
