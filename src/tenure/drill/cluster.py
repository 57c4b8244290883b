"""The replicas and their clients, on one thread that keeps them busy whenever it waits."""

from collections.abc import Callable
from contextlib import ExitStack
from itertools import count
from multiprocessing.connection import wait

from tenure.drill.child import Child
from tenure.drill.client import Client
from tenure.drill.history import Alarm, Grant, History, Kind, Operation, Outcome
from tenure.drill.messages import TENANTS, Granted, Releasing, Reply, Setup, Surprise, without_urls

REPLICAS = 3

_LONGEST_TURN_S = 0.1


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
