"""Stores in memory, and a clock that a test moves."""

from __future__ import annotations

import builtins
from collections.abc import Callable, Sequence

from tenure.errors import UsageError
from tenure.lease.rules import LeaseRecord
from tenure.lease.store import Decide, RuledLeaseStore
from tenure.runtime import Runtime, Signal
from tenure.stores.rows import new_identity

_START_MS = 1_800_000_000_000


class MemoryLeaseStore(RuledLeaseStore):
    """Leases for the routers of one process, judged on `runtime`'s wall clock."""

    def __init__(self, runtime: Runtime | None = None) -> None:
        self._runtime = runtime or Runtime()
        self._lock = self._runtime.lock()
        self._identity = new_identity()
        self._rows: dict[str, LeaseRecord] = {}

    def identity(self) -> str:
        return self._identity

    def now_ms(self) -> int:
        return self._runtime.wall_ms()

    def read(self, name: str) -> LeaseRecord:
        with self._lock:
            return self._rows.get(name, LeaseRecord())

    def list(self, prefix: str, after: str, limit: int) -> builtins.list[tuple[str, LeaseRecord]]:
        with self._lock:
            names = sorted(name for name in self._rows if name.startswith(prefix) and name > after)
            return [(name, self._rows[name]) for name in names[:limit]]

    def transact(self, names: Sequence[str], decide: Decide) -> None:
        with self._lock:
            rows = {name: self._rows[name] for name in names if name in self._rows}
            self._rows.update(decide(rows, self.now_ms()))


class MemoryCopyStore:
    """Copies in a dictionary, `objects`, which a test may read or damage."""

    def __init__(self) -> None:
        self._lock = Runtime().lock()
        self.objects: dict[str, bytes] = {}

    def put_if_absent(self, name: str, data: bytes) -> bool:
        with self._lock:
            absent = name not in self.objects
            self.objects.setdefault(name, bytes(data))
            return absent

    def get(self, name: str) -> bytes | None:
        with self._lock:
            return self.objects.get(name)

    def list(self, prefix: str) -> builtins.list[str]:
        with self._lock:
            return [name for name in self.objects if name.startswith(prefix)]

    def delete(self, name: str) -> None:
        with self._lock:
            self.objects.pop(name, None)


class ManualRuntime(Runtime):
    """Real threads, and clocks that move only by `advance` or `sleep`.

    A wait times out when these clocks say so, or else after as many real seconds, so a test that
    forgets to advance does not hang. Tasks that `advance` wakes run on their own threads.
    """

    def __init__(self) -> None:
        self._lock = self.lock()
        self._elapsed = 0.0
        self._alarms: dict[Signal, float] = {}

    def advance(self, seconds: float) -> None:
        """Move both clocks in one step, as a process sees it after a pause."""
        if not seconds >= 0:
            raise UsageError("a clock only moves forward")
        with self._lock:
            self._elapsed += seconds
            for alarm, due in self._alarms.items():
                if due <= self._elapsed:
                    alarm.set()

    def monotonic(self) -> float:
        return self._elapsed

    def wall_ms(self) -> int:
        return _START_MS + round(self._elapsed * 1000)

    def sleep(self, seconds: float) -> None:
        self.advance(seconds)

    def signal(self) -> Signal:
        return _ManualSignal(self._wait)

    def _wait(self, alarm: Signal, timeout: float) -> None:
        with self._lock:
            self._alarms[alarm] = self._elapsed + timeout
        try:
            alarm.wait(timeout)
        finally:
            with self._lock:
                del self._alarms[alarm]


class _ManualSignal:
    """A signal whose waits also time out on the manual clock.

    Each waiter blocks on a real signal of its own, an alarm, which either `set` or the clock sets.
    """

    def __init__(self, wait: Callable[[Signal, float], None]) -> None:
        self._wait = wait
        self._is_set = False
        self._alarms: set[Signal] = set()

    def set(self) -> None:
        self._is_set = True
        for alarm in self._alarms.copy():
            alarm.set()

    def wait(self, timeout: float, /) -> bool:
        alarm = Runtime().signal()
        self._alarms.add(alarm)
        try:
            if not self._is_set:
                self._wait(alarm, timeout)
        finally:
            self._alarms.remove(alarm)
        return self._is_set
