"""Progress on stderr: one line that changes in a terminal, and a few lines in a log."""

import sys
from collections.abc import Callable
from typing import Self

from tenure.cli.terminal import tell
from tenure.runtime import Runtime

QUIET_S = 1.0

_TERMINAL_INTERVAL_S = 0.1
_LOG_INTERVAL_S = 5.0


class Meter:
    """A `progress(done, total)` callback. A count that starts again begins the next phase."""

    def __init__(
        self, *phases: str, runtime: Runtime | None = None, unit: Callable[[int], str] | None = None
    ) -> None:
        self._unit = unit or size
        self._phases = list(phases)
        self._runtime = runtime or Runtime()
        self._in_terminal = sys.stderr.isatty()
        self._due = self._runtime.monotonic() + QUIET_S
        self._done = 0
        self._total: int | None = None
        self._width = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._width:
            tell(" " * self._width, end="\r")

    def __call__(self, done: int, total: int) -> None:
        starts_again = self._total is not None and (total != self._total or done < self._done)
        if starts_again and len(self._phases) > 1:
            del self._phases[0]
        self._done, self._total = done, total
        now = self._runtime.monotonic()
        if now < self._due:
            return
        unit = self._unit
        line = f"{self._phases[0]}: {unit(done)} of {unit(total)} ({done / max(total, 1):.0%})"
        if self._in_terminal:
            self._width = max(self._width, len(line))
            tell(line.ljust(self._width), end="\r")
            self._due = now + _TERMINAL_INTERVAL_S
        else:
            tell(line)
            self._due = now + _LOG_INTERVAL_S


def size(count: int) -> str:
    return f"{count / 1e6:,.1f} MB" if count >= 1e6 else f"{count / 1e3:.0f} kB"
