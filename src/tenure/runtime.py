"""All access to clocks, threads and waiting. A simulation replaces it and runs the same code."""

import atexit
import logging
import multiprocessing.util
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Protocol

from tenure.calls import is_interrupt, raise_if_interrupt

# The fence must count the time that the machine spends suspended.
_CLOCK = getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC)
_log = logging.getLogger("tenure")


class Signal(Protocol):
    """Like `threading.Event`, but it cannot be cleared once it is set."""

    def set(self) -> None: ...

    def wait(self, timeout: float, /) -> bool:
        """Whether it was set within `timeout` seconds."""


class _Signal:
    """`threading.Event` on a bare lock, which is several times cheaper to make and to wait for."""

    def __init__(self) -> None:
        self._gate = threading.Lock()
        self._gate.acquire()
        self._is_set = False

    def set(self) -> None:
        self._is_set = True
        try:
            self._gate.release()
        except RuntimeError as error:  # it was open already
            if is_interrupt(error):
                raise

    def wait(self, timeout: float, /) -> bool:
        if not self._is_set:
            try:
                self._gate.acquire(timeout=max(timeout, 0))
                self._pass_on()
            except BaseException:
                self._pass_on()
                raise
        return self._is_set

    def _pass_on(self) -> None:
        """Open the gate again for the next waiter."""
        if self._is_set:
            self.set()


def is_main_thread() -> bool:
    """Whether signal handlers run on the caller's thread."""
    return threading.get_ident() == threading.main_thread().ident


def _after_threads(task: Callable[[], object]) -> None:
    """Wait for the program's own threads first, as Python does before it runs `atexit` tasks."""
    threading._shutdown()  # type: ignore[attr-defined]
    task()


class Runtime:
    """Real clocks and threads. Subclass it to inject others."""

    def monotonic(self) -> float:
        """Seconds on a clock that never steps."""
        return time.clock_gettime(_CLOCK)

    def wall_ms(self) -> int:
        """Milliseconds since 1970. It dates copies, and is the embedded lease store's clock."""
        return time.time_ns() // 1_000_000

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    def lock(self) -> AbstractContextManager[object]:
        """A reentrant mutex. Its holder never waits for a store or a signal."""
        return threading.RLock()

    def signal(self) -> Signal:
        return _Signal()

    def spawn(self, task: Callable[[], object]) -> None:
        """Start a background task, which does not keep the process alive."""
        try:
            threading.Thread(target=task, name="tenure", daemon=True).start()
        except Exception as error:
            raise_if_interrupt(error)  # `threading` may fail as it cleans up after one
            raise

    def report_crash(self, error: Exception) -> None:
        """Log an unexpected error in background work. The task that ran the work goes on."""
        # Log only the type and the traceback, because the error's text could quote a row.
        where = "".join(traceback.format_tb(error.__traceback__))
        _log.error("a background task raised %s, and goes on:\n%s", type(error).__name__, where)

    def at_exit(self, task: Callable[[], object]) -> Callable[[], None]:
        """Run `task` when the process exits normally. Returns the call that cancels this."""
        if multiprocessing.parent_process() and multiprocessing.get_start_method() != "spawn":
            # A forked child may end in `os._exit`, which skips `atexit`.
            return multiprocessing.util.Finalize(
                None, _after_threads, [task], exitpriority=0
            ).cancel
        atexit.register(task)
        return lambda: atexit.unregister(task)
