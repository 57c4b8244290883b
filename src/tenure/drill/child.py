"""DRILL-9: one replica process, from the outside. Every signal of the drill is sent here."""

import os
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from multiprocessing import Pipe

from tenure.drill.messages import Order, Ready, Report, Request, Setup

_EXIT_WAIT_S = 30
_LAST_WORDS_BYTES = 4096
_MAX_REPORTS_AT_ONCE = 10_000  # more than a pipe holds


class Child:
    """Messages are far smaller than a pipe's atomic write, so no signal leaves half of one.

    Few are ever unanswered, so sending to a stopped child never blocks.
    """

    def __init__(self, number: int, setup: Setup) -> None:
        self.number = number
        self.has_ended = False
        self._unanswered = 0
        self._stderr = tempfile.TemporaryFile()  # noqa: SIM115  # `close` does
        its_orders, self._orders = Pipe(duplex=False)
        self.reports, its_reports = Pipe(duplex=False)
        with its_orders, its_reports:
            descriptors = its_orders.fileno(), its_reports.fileno()
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "tenure.drill.replica", *map(str, descriptors)],
                env=_environment(),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=self._stderr,
                pass_fds=descriptors,
                process_group=0,  # a terminal's Ctrl-C is for the drill, which then ends it
            )
        self.send(setup)

    def is_ready(self) -> bool:
        """Whether it has started, and lives under the conditions last sent."""
        return not self._unanswered

    def send(self, order: Order) -> None:
        self._unanswered += not isinstance(order, Request)
        with suppress(OSError):  # it has ended, which `receive` tells
            self._orders.send(order)

    def receive(self) -> list[Report]:
        """What it has reported since the last call. It never waits."""
        reports: list[Report] = []
        try:
            while len(reports) < _MAX_REPORTS_AT_ONCE and self.reports.poll():
                reports.append(self.reports.recv())
        except EOFError:
            self.has_ended = True
        self._unanswered -= reports.count(Ready())
        return reports

    def last_words(self) -> str:
        """Once it has ended: its exit code, and the last line of its stderr."""
        with suppress(subprocess.TimeoutExpired):  # its pipe closes a moment before it exits
            self._process.wait(1)
        start = max(0, self._stderr.seek(0, os.SEEK_END) - _LAST_WORDS_BYTES)
        self._stderr.seek(start)
        lines = self._stderr.read().decode(errors="replace").strip().splitlines()
        whole = lines[1:] if start else lines  # half a URL would not be known for one
        return ": ".join([f"code {self._process.returncode}", *whole[-1:]])

    # Popen signals no process that it has reaped, so a reused id is never hit.

    def freeze(self) -> None:
        self._process.send_signal(signal.SIGSTOP)

    def thaw(self) -> None:
        self._process.send_signal(signal.SIGCONT)

    def kill(self) -> None:
        self._process.kill()
        self._process.wait(_EXIT_WAIT_S)

    def close(self) -> None:
        self.kill()
        self._orders.close()
        self.reports.close()
        self._stderr.close()


def _environment() -> dict[str, str]:
    """The drivers' settings pass. The user's own keys do not."""
    return {name: value for name, value in os.environ.items() if not name.startswith("TENURE_")}
