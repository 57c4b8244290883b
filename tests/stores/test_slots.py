"""The queue for a store's connections."""

import pytest

from tenure import StoreUnavailableError
from tenure.stores.concurrency import Slots
from tenure.waiting import STORE_WAIT_S
from tests.stores.waits import LIMIT_S, ThreadGate, WatchedRuntime, in_thread

pytestmark = pytest.mark.spec("STORE-7", "STORE-11")


def occupy(slots):
    """Hold the next slot on another thread, until the gate that this returns is opened."""
    gate = ThreadGate()
    call = in_thread(slots.run, gate.arrive)
    return gate, gate.next_arrival(), call


@pytest.mark.parametrize("freed", range(3))
def test_a_caller_gets_whichever_slot_frees_up(freed):
    runtime = WatchedRuntime()
    slots = Slots(runtime, 3, 4, "here")
    gates, numbers, _ = zip(*[occupy(slots) for _ in range(3)], strict=True)
    waiting = in_thread(slots.run, int)
    assert (numbers, runtime.next_timeout()) == ((1, 2, 3), 4)

    gates[freed].let_through()

    assert waiting.result(LIMIT_S) == numbers[freed]
    for gate in gates:
        gate.let_through()


def test_a_caller_who_gave_up_takes_no_slot_later():
    runtime = WatchedRuntime()
    runtime.patient = False
    slots = Slots(runtime, 1, 4, "here")
    with pytest.raises(StoreUnavailableError, match="calls to here have not returned in 4 s"):
        slots.run(lambda _: slots.run(int))

    assert slots.run(int) == 1


def test_closing_waits_for_those_inside_and_refuses_the_rest():
    runtime = WatchedRuntime()
    slots = Slots(runtime, 1, 4, "here")
    gate, _, inside = occupy(slots)
    waiting = in_thread(slots.run, int)
    runtime.next_timeout()
    runtime.patient = False
    with pytest.raises(StoreUnavailableError, match="have not returned in 120 s"):
        slots.close()
    assert runtime.next_timeout() == STORE_WAIT_S
    assert "at here has been closed" in str(waiting.exception(LIMIT_S))

    gate.let_through()
    inside.result(LIMIT_S)
    slots.close()

    with pytest.raises(StoreUnavailableError, match="closed"):
        slots.run(int)
