"""The queue for a store's connections."""

from contextlib import ExitStack

import pytest

from tenure import Runtime, StoreUnavailableError
from tenure.stores.concurrency import Slots

pytestmark = pytest.mark.spec("STORE-7", "STORE-11")


class ScriptedRuntime(Runtime):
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
def test_a_caller_gets_whichever_slot_frees_up(freed):
    runtime = ScriptedRuntime()
    slots = Slots(runtime, 3, 4, "here")
    with ExitStack() as stuck:
        for slot in range(3):
            holder = runtime.meanwhile if slot == freed else stuck
            assert holder.enter_context(slots.take()) == slot

        with slots.take() as slot:
            assert slot == freed


def test_a_caller_who_gave_up_takes_no_slot_later():
    slots = Slots(ScriptedRuntime(), 1, 4, "here")
    with slots.take(), pytest.raises(StoreUnavailableError, match="in 4 s"), slots.take():
        pass

    with slots.take() as slot:
        assert slot == 0


def test_closing_waits_for_those_inside_and_refuses_the_rest():
    runtime = ScriptedRuntime()
    slots = Slots(runtime, 2, 4, "here")
    inside = slots.take()
    inside.__enter__()
    with pytest.raises(StoreUnavailableError, match="have not returned"):
        slots.close()

    runtime.meanwhile.push(inside)
    slots.close()

    with pytest.raises(StoreUnavailableError, match="closed"), slots.take():
        pass
