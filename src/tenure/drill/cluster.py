"""The replica processes and their clients, as the drill's own process sees them.

One thread drives them all. Whenever the drill waits for something, it waits in `Cluster.run_until`,
which keeps the clients sending and records what the replicas report.
"""

import math
import os
import random
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import replace
from itertools import count
from multiprocessing import Pipe
from multiprocessing.connection import wait

from tenure.drill import messages
from tenure.drill.history import (
    Alarm,
    CallKind,
    CallOutcome,
    CallRecord,
    DrillHistory,
    ObservedGrant,
)
from tenure.drill.messages import CallReply, CallRequest, FromReplica
from tenure.drill.workload import TENANTS

_EXIT_WAIT_S = 30
_STDERR_TAIL_BYTES = 4096
_MAX_REPORTS_AT_ONCE = 10_000  # more than a pipe holds

PAUSE_S = 0.08
REMOTE_PAUSE_S = 0.3

_SECOND_CALLS = CallKind.WRITE, CallKind.READ, CallKind.STRICT_READ

REPLICAS = 3

_LONGEST_STEP_S = 0.1


class ReplicaProcess:
    """One child process and its pipes. Every signal of the drill is sent from here (DRILL-9).

    Messages are far smaller than a pipe's atomic write, so a signal never leaves half of one in the
    pipe. Few are unanswered at a time, so sending to a frozen child never blocks.
    """

    def __init__(self, number: int, setup: messages.ReplicaSetup) -> None:
        self.number = number
        self.has_ended = False
        self._unanswered = 0
        self._stderr = tempfile.TemporaryFile()  # noqa: SIM115  # closed in `close`
        # The child inherits the drivers' settings, but not the user's tenure keys.
        env = {name: value for name, value in os.environ.items() if not name.startswith("TENURE_")}
        its_inbox, self._inbox = Pipe(duplex=False)
        self.reports, its_reports = Pipe(duplex=False)
        with its_inbox, its_reports:
            descriptors = its_inbox.fileno(), its_reports.fileno()
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "tenure.drill.replica", *map(str, descriptors)],
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=self._stderr,
                pass_fds=descriptors,
                # In its own group, the child does not get a terminal's Ctrl-C. The drill ends it.
                process_group=0,
            )
        self.send(setup)

    def is_ready(self) -> bool:
        """Return whether the replica has started and has applied the last `Conditions`."""
        return not self._unanswered

    def send(self, message: messages.ToReplica) -> None:
        self._unanswered += not isinstance(message, CallRequest)
        with suppress(OSError):  # the child has ended, which `receive` will notice
            self._inbox.send(message)

    def receive(self) -> list[FromReplica]:
        """Return what the replica has reported since the last call, without waiting."""
        reports: list[FromReplica] = []
        try:
            while len(reports) < _MAX_REPORTS_AT_ONCE and self.reports.poll():
                reports.append(self.reports.recv())
        except EOFError:
            self.has_ended = True
        self._unanswered -= reports.count(messages.Ready())
        return reports

    def describe_exit(self) -> str:
        """Return the exit code of a child that has ended, and the last line of its stderr."""
        with suppress(subprocess.TimeoutExpired):  # its pipe closes a moment before it exits
            self._process.wait(1)
        start = max(0, self._stderr.seek(0, os.SEEK_END) - _STDERR_TAIL_BYTES)
        self._stderr.seek(start)
        lines = self._stderr.read().decode(errors="replace").strip().splitlines()
        # Drop a line whose start was cut off, because `without_urls` would miss half a URL.
        whole = lines[1:] if start else lines
        return ": ".join([f"code {self._process.returncode}", *whole[-1:]])

    # Popen never signals a process that it has reaped, so these cannot hit a reused process id.

    def freeze(self) -> None:
        self._process.send_signal(signal.SIGSTOP)

    def thaw(self) -> None:
        self._process.send_signal(signal.SIGCONT)

    def kill(self) -> None:
        self._process.kill()
        self._process.wait(_EXIT_WAIT_S)

    def close(self) -> None:
        self.kill()
        self._inbox.close()
        self.reports.close()
        self._stderr.close()


class DrillClient:
    """One caller, which works on one tenant through one replica.

    Every replica has a client for every tenant, so a rival is always waiting for each lease.
    """

    is_remote = False

    def __init__(
        self,
        tenant: int,
        replica: int,
        send: Callable[[CallRequest], None],
        numbers: Iterator[int],
        now: Callable[[], float],
    ) -> None:
        self.tenant = tenant
        self.replica = replica
        self.is_open = False
        self.in_flight: dict[int, tuple[CallKind, float]] = {}
        self._send = send
        self._numbers = numbers
        self._now = now
        self._next_call_at = 0.0

    def due_at(self) -> float:
        """Return when to send the next call, which is never while one is unanswered."""
        return math.inf if self.in_flight else self._next_call_at

    def send_next(self) -> None:
        if self.is_open:
            # Two calls go at once, so that commits share segments and reads meet unflushed commits.
            self.request(CallKind.WRITE)
            self.request(random.choice(_SECOND_CALLS))
        else:
            self.request(CallKind.OPEN)

    def request(self, kind: CallKind) -> None:
        number = next(self._numbers)
        self.in_flight[number] = kind, self._now()
        self._send(CallRequest(number, kind, self.tenant, self.is_remote))

    def record_reply(self, reply: CallReply) -> CallRecord:
        kind, sent_at = self.in_flight.pop(reply.number)
        now = self._now()
        has_opened = kind is CallKind.OPEN and reply.outcome is CallOutcome.ACKNOWLEDGED
        self.is_open = has_opened or (self.is_open and not reply.must_reopen)
        # A client pauses between calls, but not after an open that succeeded or has already waited.
        # That pause would count as failover time.
        has_waited = kind is CallKind.OPEN and now - sent_at >= PAUSE_S
        self._next_call_at = now if has_opened or has_waited else now + PAUSE_S
        return CallRecord(
            number=reply.number,
            kind=kind,
            tenant=self.tenant,
            replica=self.replica,
            sent_at=sent_at,
            ended_at=now,
            outcome=reply.outcome,
            epoch=reply.epoch,
            tail=reply.tail,
            is_remote=self.is_remote,
        )

    def abandon_calls(self) -> list[CallRecord]:
        """End the unanswered calls as unknown, because their replica has died (DRILL-4)."""
        replies = [CallReply(number, CallOutcome.UNKNOWN) for number in self.in_flight]
        return [self.record_reply(reply) for reply in replies]


class RemoteClient(DrillClient):
    """A caller that uses a replica's `TenantRef`, while its `rival` waits for the lease."""

    is_remote = True
    rival: DrillClient
    _due_at = 0.0

    def due_at(self) -> float:
        return math.inf if self.rival.is_open else max(super().due_at(), self._due_at)

    def send_next(self) -> None:
        self._due_at = self._now() + REMOTE_PAUSE_S
        self.request(CallKind.WRITE)
        self.request(CallKind.STRICT_READ)


class Cluster:
    """Runs the replicas and their clients, and records their calls in the history."""

    def __init__(
        self,
        setup: messages.ReplicaSetup,
        history: DrillHistory,
        now: Callable[[], float],
        on_step: Callable[[], None],
    ) -> None:
        self.history = history
        self.now = now
        self.children: dict[int, ReplicaProcess] = {}
        self.last_writes: dict[int, CallRecord] = {}
        """For each tenant, the last write acknowledged in the newest epoch that has one."""
        self.last_answers: dict[int, dict[int, str]] = {}
        """For each tenant, what each replica last answered since this was cleared."""
        self._setup = setup
        self._on_step = on_step
        self._clients: dict[int, list[DrillClient]] = {}
        self._newest_grants: dict[int, ObservedGrant] = {}
        self._replica_numbers = count(1)
        self._request_numbers = count(1)

    def start_replicas(self) -> None:
        """Start replicas until there are enough."""
        for _ in range(REPLICAS - len(self.children)):
            number = next(self._replica_numbers)
            # Each stands for a machine, so a killed one's leases must run out (DEAD-2).
            setup = replace(self._setup, workdir=self._setup.workdir / str(number))
            child = self.children[number] = ReplicaProcess(number, setup)
            self._clients[number] = []
            for tenant in TENANTS:
                arguments = tenant, number, child.send, self._request_numbers, self.now
                remote = RemoteClient(*arguments)
                remote.rival = DrillClient(*arguments)
                self._clients[number] += remote.rival, remote

    def kill(self, child: ReplicaProcess) -> None:
        child.kill()
        # What the replica acknowledged just before it died still counts.
        self._receive(child)
        for client in self._clients.pop(child.number):
            self.history.calls += client.abandon_calls()
        self.children.pop(child.number).close()

    def close(self) -> None:
        """Kill every replica, even if an interrupt comes between two of them."""
        with ExitStack() as stack:
            for child in self.children.values():
                stack.callback(child.close)

    def open_clients(self, child: ReplicaProcess) -> list[DrillClient]:
        return [client for client in self._clients.get(child.number, ()) if client.is_open]

    def leases_of(self, child: ReplicaProcess) -> tuple[ObservedGrant, ...]:
        """Return the replica's grants that it has not released and that none has superseded."""
        grants = (grant for grant in self._newest_grants.values() if grant.replica == child.number)
        return tuple(g for g in grants if (g.tenant, g.epoch) not in self.history.released)

    def run_for(self, seconds: float) -> None:
        self.run_until(lambda: False, seconds)

    def run_until(self, condition: Callable[[], bool], limit_s: float) -> bool:
        """Keep the clients working until the condition holds. Return whether it did in time."""
        deadline = self.now() + limit_s
        while not condition():
            if self.now() >= deadline:
                return False
            self._step(min(deadline, self.now() + _LONGEST_STEP_S))
        return True

    def _step(self, until: float) -> None:
        """Send the calls that are due, wait for reports until `until` at most, and record them."""
        children = list(self.children.values())
        for child in filter(ReplicaProcess.is_ready, children):
            for client in self._clients[child.number]:
                if client.due_at() <= self.now():
                    client.send_next()
                until = min(until, client.due_at())
        readable = wait([child.reports for child in children], max(0, until - self.now()))
        for child in children:
            if child.reports in readable:
                self._receive(child)
            if child.has_ended:
                self._alarm(child, None, f"ended by itself, {child.describe_exit()}")
                self.kill(child)
        self._on_step()

    def _receive(self, child: ReplicaProcess) -> None:
        for report in child.receive():
            match report:
                case CallReply(number):
                    [client] = (c for c in self._clients[child.number] if number in c.in_flight)
                    self._record(client.record_reply(report), report.cause)
                case messages.Granted(tenant, epoch):
                    grant = ObservedGrant(tenant, epoch, child.number, self.now())
                    self.history.grants.append(grant)
                    self._newest_grants[tenant] = max(grant, self._newest_grants.get(tenant, grant))
                case messages.Releasing(tenant, epoch):
                    self.history.released.add((tenant, epoch))
                case messages.PackStored(name):
                    self.history.packs_stored.add(name)
                case messages.PackRead(name):
                    self.history.packs_read.add(name)
                case messages.ErrorReport(tenant, text):
                    self._alarm(child, tenant, text)

    def _record(self, call: CallRecord, cause: str | None) -> None:
        self.history.calls.append(call)
        if call.is_remote:
            return
        answer = f"{call.kind} {call.outcome.value}" + (f" ({cause})" if cause else "")
        self.last_answers.setdefault(call.tenant, {})[call.replica] = answer
        is_write = call.kind is CallKind.WRITE and call.outcome is CallOutcome.ACKNOWLEDGED
        if is_write and call.epoch >= self.last_writes.get(call.tenant, call).epoch:
            self.last_writes[call.tenant] = call

    def _alarm(self, child: ReplicaProcess, tenant: int | None, text: str) -> None:
        text = f"replica {child.number} {messages.without_urls(text)}"
        self.history.alarms.append(Alarm(self.now(), tenant, text))
