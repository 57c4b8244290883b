"""The queue for a store's connections."""

from contextlib import ExitStack

import pytest

from tenure import Runtime, StoreUnavailableError
from tenure.stores.concurrency import Lanes

pytestmark = pytest.mark.spec("STORE-7", "STORE-11")


class Scripted(Runtime):
    """A wait takes no time. `meanwhile` is what others do during it."""

    def __init__(self):
        self.meanwhile = ExitStack()

    def signal(self):
        return ScriptedSignal(self.meanwhile)


class ScriptedSignal:
    def __init__(self, meanwhile):
        self.meanwhile = meanwhile
        self.is_set = False

    def set(self):
        self.is_set = True

    def wait(self, timeout):
        self.meanwhile.close()
        return self.is_set


@pytest.mark.parametrize("freed", range(3))
def test_a_caller_gets_whichever_lane_frees_up(freed):
    runtime = Scripted()
    lanes = Lanes(runtime, 3, 4, "here")
    with ExitStack() as stuck:
        for lane in range(3):
            holder = runtime.meanwhile if lane == freed else stuck
            assert holder.enter_context(lanes.one()) == lane

        with lanes.one() as lane:
            assert lane == freed


def test_a_caller_who_gave_up_takes_no_lane_later():
    lanes = Lanes(Scripted(), 1, 4, "here")
    with lanes.one(), pytest.raises(StoreUnavailableError, match="in 4 s"), lanes.one():
        pass

    with lanes.one() as lane:
        assert lane == 0


def test_closing_waits_for_those_inside_and_refuses_the_rest():
    runtime = Scripted()
    lanes = Lanes(runtime, 2, 4, "here")
    inside = lanes.one()
    inside.__enter__()
    with pytest.raises(StoreUnavailableError, match="have not returned"):
        lanes.close()

    runtime.meanwhile.push(inside)
    lanes.close()

    with pytest.raises(StoreUnavailableError, match="closed"), lanes.one():
        pass
