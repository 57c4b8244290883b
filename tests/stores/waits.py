"""Holds threads at their waits, so that a test of concurrency has only one possible outcome."""

import queue
import threading
from concurrent.futures import Future

from tenure.runtime import Runtime

LIMIT_S = 5


class WatchedRuntime(Runtime):
    """Reports each wait as it begins. With `patient` off, waits time out at once."""

    def __init__(self):
        self.patient = True
        self._timeouts = queue.SimpleQueue()

    def signal(self):
        runtime = self

        class WatchedSignal(threading.Event):
            """Tells the runtime of each wait before it blocks."""

            def wait(self, timeout):
                limit = LIMIT_S if runtime.patient else 0
                runtime._timeouts.put(timeout)
                return super().wait(limit)

        return WatchedSignal()

    def next_timeout(self):
        """Return once another wait has begun, with the timeout that it asked for."""
        return self._timeouts.get(timeout=LIMIT_S)


class ThreadGate:
    """Holds the threads that `arrive` until the test lets each through."""

    def __init__(self):
        self._arrived, self._allowed = queue.SimpleQueue(), queue.SimpleQueue()

    def arrive(self, value=None):
        self._arrived.put(value)
        if error := self._allowed.get(timeout=LIMIT_S):
            raise error

    def next_arrival(self):
        return self._arrived.get(timeout=LIMIT_S)

    def let_through(self, raising=None):
        self._allowed.put(raising)


def in_thread(call, *args):
    future = Future()

    def run():
        try:
            future.set_result(call(*args))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future
