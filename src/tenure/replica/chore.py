"""Background work of which one run at a time is enough."""

from collections.abc import Callable
from contextlib import suppress

from tenure.errors import TenureError
from tenure.runtime import Runtime
from tenure.waiting import Pool


class CoalescingTask:
    """The work reports its own failures."""

    def __init__(self, runtime: Runtime, pool: Pool, work: Callable[[], None]) -> None:
        self._pool = pool
        self._work = work
        self._lock = runtime.lock()
        self._requests = 0

    def request(self) -> bool:
        """Make sure that a run starts after this call. False if it waits for a thread to start."""
        with self._lock:
            self._requests += 1
            if self._requests == 1:
                self._pool.submit(self._run)
            return self._pool.revive()

    def _run(self) -> None:
        served = self._requests
        try:
            with suppress(TenureError):
                self._work()
        finally:
            with self._lock:
                self._requests -= served
                if self._requests:
                    self._pool.submit(self._run)
