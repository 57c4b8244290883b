"""A replica's clocks and timers, which the drill can speed up, slow down, stop and set wrong."""

from tenure.runtime import Runtime, Signal

_SHORTEST_WAIT_S = 0.005


class SkewedRuntime(Runtime):
    def __init__(self, real: Runtime) -> None:
        self.rate = 1.0
        self._real = real
        self._lock = real.lock()
        self._set_at = self._reading = real.monotonic()
        self._wall_offset_ms = 0

    def skew(self, rate: float, wall_offset_ms: int) -> None:
        """The monotonic clock goes on from where it stands: time that it missed stays missed."""
        with self._lock:
            now = self._real.monotonic()
            self._reading += (now - self._set_at) * self.rate
            self._set_at, self.rate, self._wall_offset_ms = now, rate, wall_offset_ms

    def monotonic(self) -> float:
        with self._lock:
            return self._reading + (self._real.monotonic() - self._set_at) * self.rate

    def wall_ms(self) -> int:
        return self._real.wall_ms() + self._wall_offset_ms

    def sleep(self, seconds: float) -> None:
        self.signal().wait(seconds)

    def signal(self) -> Signal:
        return _SkewedSignal(self, self._real.signal())


class _SkewedSignal:
    """Timeouts follow the skewed clock. Real ones would have a thawed replica renew at once, and
    learn of its loss before anything but the confirm stood in its way.
    """

    def __init__(self, runtime: SkewedRuntime, real: Signal) -> None:
        self._runtime = runtime
        self._real = real

    def set(self) -> None:
        self._real.set()

    def wait(self, timeout: float, /) -> bool:
        deadline = self._runtime.monotonic() + timeout
        while (left := deadline - self._runtime.monotonic()) > 0:
            # Never longer than `left`, as a slow clock may be put right meanwhile.
            if self._real.wait(max(left / max(self._runtime.rate, 1), _SHORTEST_WAIT_S)):
                return True
        return self._real.wait(0)
