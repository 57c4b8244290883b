"""The replicas and their clients, on one thread that keeps them busy whenever it waits."""

import math
import os
import random
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from itertools import count
from multiprocessing import Pipe
from multiprocessing.connection import wait

from tenure.drill.history import Alarm, Grant, History, Kind, Operation, Outcome
from tenure.drill.messages import (
    TENANTS,
    Granted,
    Order,
    Ready,
    Releasing,
    Reply,
    Report,
    Request,
    Setup,
    Surprise,
    without_urls,
)

_EXIT_WAIT_S = 30
_LAST_WORDS_BYTES = 4096
_MAX_REPORTS_AT_ONCE = 10_000  # more than a pipe holds

PAUSE_S = 0.08

_COMPANIONS = Kind.WRITE, Kind.READ, Kind.STRICT_READ

REPLICAS = 3

_LONGEST_TURN_S = 0.1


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


class Client:
    """Every replica has one for every tenant, so there is always a rival waiting for a lease."""

    def __init__(
        self,
        tenant: int,
        replica: int,
        send: Callable[[Request], None],
        numbers: Iterator[int],
        now: Callable[[], float],
    ) -> None:
        self.tenant = tenant
        self.replica = replica
        self.is_open = False
        self.in_flight: dict[int, tuple[Kind, float]] = {}
        self._send = send
        self._numbers = numbers
        self._now = now
        self._rests_until = 0.0

    def due_at(self) -> float:
        return math.inf if self.in_flight else self._rests_until

    def act(self) -> None:
        if self.is_open:
            # Two at once, so that commits share segments and reads meet unflushed commits.
            self.request(Kind.WRITE)
            self.request(random.choice(_COMPANIONS))
        else:
            self.request(Kind.OPEN)

    def request(self, kind: Kind) -> None:
        number = next(self._numbers)
        self.in_flight[number] = kind, self._now()
        self._send(Request(number, kind, self.tenant))

    def hear(self, reply: Reply) -> Operation:
        kind, sent_at = self.in_flight.pop(reply.number)
        now = self._now()
        has_opened = kind is Kind.OPEN and reply.outcome is Outcome.ACKNOWLEDGED
        self.is_open = has_opened or (self.is_open and not reply.must_reopen)
        # A rest on either side of a grant would count as failover time.
        has_waited = kind is Kind.OPEN and now - sent_at >= PAUSE_S
        self._rests_until = now if has_opened or has_waited else now + PAUSE_S
        return Operation(
            number=reply.number,
            kind=kind,
            tenant=self.tenant,
            replica=self.replica,
            sent_at=sent_at,
            ended_at=now,
            outcome=reply.outcome,
            epoch=reply.epoch,
            view=reply.view,
        )

    def give_up(self) -> list[Operation]:
        """DRILL-4: the replica has died."""
        return [self.hear(Reply(number, Outcome.UNKNOWN)) for number in list(self.in_flight)]


class Cluster:
    def __init__(
        self, setup: Setup, history: History, now: Callable[[], float], on_turn: Callable[[], None]
    ) -> None:
        self.history = history
        self.now = now
        self.children: dict[int, Child] = {}
        self.last_writes: dict[int, Operation] = {}
        """For each tenant, the last write acknowledged in the newest epoch that has one."""
        self.last_answers: dict[int, dict[int, str]] = {}
        """For each tenant, what each replica last answered since this was cleared."""
        self._setup = setup
        self._on_turn = on_turn
        self._clients: dict[int, list[Client]] = {}
        self._newest_grants: dict[int, Grant] = {}
        self._replica_numbers = count(1)
        self._request_numbers = count(1)

    def fill(self) -> None:
        """Start replicas until there are enough."""
        for _ in range(REPLICAS - len(self.children)):
            number = next(self._replica_numbers)
            child = self.children[number] = Child(number, self._setup)
            self._clients[number] = [
                Client(tenant, number, child.send, self._request_numbers, self.now)
                for tenant in TENANTS
            ]

    def kill(self, child: Child) -> None:
        child.kill()
        self._hear(child)  # what it acknowledged with its last breath counts
        for client in self._clients.pop(child.number):
            self.history.operations += client.give_up()
        self.children.pop(child.number).close()

    def close(self) -> None:
        """Kill every replica, even if an interrupt comes between two of them."""
        with ExitStack() as stack:
            for child in self.children.values():
                stack.callback(child.close)

    def open_clients(self, child: Child) -> list[Client]:
        return [client for client in self._clients.get(child.number, ()) if client.is_open]

    def leases_of(self, child: Child) -> tuple[Grant, ...]:
        grants = (grant for grant in self._newest_grants.values() if grant.replica == child.number)
        return tuple(g for g in grants if (g.tenant, g.epoch) not in self.history.released)

    def run_for(self, seconds: float) -> None:
        self.run_until(lambda: False, seconds)

    def run_until(self, condition: Callable[[], bool], limit_s: float) -> bool:
        """Whether the condition came true in time."""
        deadline = self.now() + limit_s
        while not condition():
            if self.now() >= deadline:
                return False
            self._turn(min(deadline, self.now() + _LONGEST_TURN_S))
        return True

    def _turn(self, until: float) -> None:
        children = list(self.children.values())
        for child in filter(Child.is_ready, children):
            for client in self._clients[child.number]:
                if client.due_at() <= self.now():
                    client.act()
                until = min(until, client.due_at())
        readable = wait([child.reports for child in children], max(0, until - self.now()))
        for child in children:
            if child.reports in readable:
                self._hear(child)
            if child.has_ended:
                self._alarm(child, Surprise(None, f"ended by itself, {child.last_words()}"))
                self.kill(child)
        self._on_turn()

    def _hear(self, child: Child) -> None:
        for report in child.receive():
            match report:
                case Reply(number):
                    [client] = (c for c in self._clients[child.number] if number in c.in_flight)
                    self._record(client.hear(report), report.cause)
                case Granted(tenant, epoch):
                    grant = Grant(tenant, epoch, child.number, self.now())
                    self.history.grants.append(grant)
                    self._newest_grants[tenant] = max(grant, self._newest_grants.get(tenant, grant))
                case Releasing(tenant, epoch):
                    self.history.released.add((tenant, epoch))
                case Surprise():
                    self._alarm(child, report)

    def _record(self, operation: Operation, cause: str | None) -> None:
        answer = f"{operation.kind} {operation.outcome.value}" + (f" ({cause})" if cause else "")
        self.last_answers.setdefault(operation.tenant, {})[operation.replica] = answer
        self.history.operations.append(operation)
        is_write = operation.kind is Kind.WRITE and operation.outcome is Outcome.ACKNOWLEDGED
        if is_write and operation.epoch >= self.last_writes.get(operation.tenant, operation).epoch:
            self.last_writes[operation.tenant] = operation

    def _alarm(self, child: Child, surprise: Surprise) -> None:
        text = f"replica {child.number} {without_urls(surprise.text)}"
        self.history.alarms.append(Alarm(self.now(), surprise.tenant, text))
