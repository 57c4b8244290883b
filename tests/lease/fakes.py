"""A clock that moves only when told to, and a store whose calls can be made to go wrong."""

from collections import defaultdict
from functools import partial

from tenure.runtime import Runtime

ACME = "acme"
ALICE, BOB = "t-" + "a" * 32, "t-" + "b" * 32
NAME = f"{ACME}/{ALICE}"
START_MS = 1_000_000


class ManualClock(Runtime):
    """A runtime whose time moves only by `advance`. A wait is recorded, and times out at once."""

    def __init__(self):
        self.seconds = 0.0
        self.waits = []

    def advance(self, seconds):
        self.seconds += seconds

    def monotonic(self):
        return self.seconds

    def wall_ms(self):
        return START_MS + round(self.seconds * 1000)

    def signal(self):
        signal = super().signal()
        wait = signal.wait
        signal.wait = lambda timeout: self.waits.append(timeout) or wait(0)
        return signal


class FaultyStore:
    """Passes calls on to a store. `on_next` queues faults for a method's next calls.

    A fault is a function that is given the call, and decides whether to make it.
    """

    def __init__(self, store):
        self._store = store
        self._faults = defaultdict(list)
        self.sent = []
        self.delayed = []

    def on_next(self, method, *faults):
        self._faults[method] += faults

    def delay(self, call):
        self.delayed.append(call)
        raise TimeoutError

    def __getattr__(self, method):
        def send(*args):
            self.sent.append(method)
            call = partial(getattr(self._store, method), *args)
            return self._faults[method].pop(0)(call) if self._faults[method] else call()

        return send


def lose_request(call):
    raise ConnectionError


def lose_reply(call):
    call()
    raise ConnectionError


def then(event):
    """The store answers, and `event` happens before the reply arrives."""

    def fault(call):
        answer = call()
        event()
        return answer

    return fault
