"""A drill from start to end: set up, strike until time is up, kill everybody, read what is left."""

import random
import secrets
import tempfile
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from tenure import Runtime, TenureError
from tenure.drill.audit import Auditor
from tenure.drill.child import Child
from tenure.drill.cluster import REPLICAS, Cluster
from tenure.drill.faults import Saboteur, schedule
from tenure.drill.history import History
from tenure.drill.messages import PATIENCE_S, TENANTS, Setup, without_urls
from tenure.drill.stalls import lock_files
from tenure.keys import KEY_BYTES
from tenure.stores.urls import copies_beside

_HURRIED_S = 5.0


@dataclass(frozen=True, slots=True, kw_only=True)
class Plan:
    store: str | None = field(repr=False)
    copies: str | None = field(repr=False)
    seconds: float
    seed: int
    ttl: float


class Watcher(Protocol):
    def remark(self, text: str) -> None: ...

    def progress(self, elapsed_s: float, history: History) -> None:
        """Called many times a second, from the first fault on."""


def run_drill(plan: Plan, watcher: Watcher) -> History:
    runtime = Runtime()
    with tempfile.TemporaryDirectory(prefix="tenure-drill-") as folder:
        store = str(Path(folder, "store")) if plan.store is None else plan.store
        setup = Setup(
            store=store,
            copies=str(copies_beside(store)) if plan.copies is None else plan.copies,
            key=secrets.token_bytes(KEY_BYTES),
            organization=f"drill-{secrets.token_hex(8)}",
            ttl=plan.ttl,
            workdir=Path(folder, "work"),
        )
        with closing(Auditor(setup, runtime)) as auditor:
            where = "a temporary store" if plan.store is None else "the stores given"
            watcher.remark(f"drilling {setup.organization} on {where}, with seed {plan.seed}")
            forget_within_s = _HURRIED_S
            try:
                history = _Drill(plan, setup, watcher, runtime).run(auditor)
                if len(history.ledgers) == len(TENANTS):  # or else a store is still away
                    forget_within_s = PATIENCE_S
                return history
            finally:
                try:
                    auditor.forget(forget_within_s + plan.ttl)
                except TenureError as error:
                    why = without_urls(str(error))
                    watcher.remark(f"tenants of {setup.organization} are left to forget: {why}")


class _Drill:
    def __init__(self, plan: Plan, setup: Setup, watcher: Watcher, runtime: Runtime) -> None:
        started_at = runtime.monotonic()
        self._plan = plan
        self._watcher = watcher
        self._patience_s = PATIENCE_S + plan.ttl
        self._now: Callable[[], float] = lambda: runtime.monotonic() - started_at
        self._first_fault_at: float | None = None
        self._history = History()
        self._cluster = Cluster(setup, self._history, self._now, self._show_progress)
        self._saboteur = Saboteur(self._cluster, plan.ttl, lock_files(setup.store, setup.copies))

    def run(self, auditor: Auditor) -> History:
        auditor.create()
        with closing(self._cluster) as cluster:
            cluster.fill()
            if self._recover(REPLICAS):
                self._strike_until_time_is_up()
            # No handoff: the ledgers must come back from what was stored as it went.
            for child in list(cluster.children.values()):
                cluster.kill(child)
        auditor.read(self._history, self._now, self._patience_s)
        return self._history

    def _strike_until_time_is_up(self) -> None:
        self._first_fault_at = self._now()
        deadline = self._first_fault_at + self._plan.seconds
        for kind in schedule(self._plan.seed):
            owner = self._cluster.last_writes[random.choice(TENANTS)].replica
            self._saboteur.strike(kind, self._cluster.children[owner])
            # One may still be starting: an owner and a rival are enough.
            if not self._recover(2) or self._now() >= deadline:
                return

    def _recover(self, replicas: int) -> bool:
        """DRILL-6: wait until every tenant takes writes again. Returns whether to go on."""
        cluster, alarms, since = self._cluster, self._history.alarms, self._now()
        cluster.last_answers.clear()

        def stuck() -> list[int]:
            served = {
                write.tenant for write in cluster.last_writes.values() if write.sent_at >= since
            }
            return [tenant for tenant in TENANTS if tenant not in served]

        def ready() -> int:
            return sum(map(Child.is_ready, cluster.children.values()))

        def is_serving() -> bool:
            return not stuck() and ready() >= replicas

        if not cluster.run_until(lambda: bool(alarms) or is_serving(), self._patience_s):
            summary = (
                f"service did not resume in {self._patience_s:g} s, with no fault in force"
                f" and {ready()} of {len(cluster.children)} replicas ready"
            )
            self._history.outage = "; ".join([summary, *map(self._describe, stuck())])
            return False
        return not alarms

    def _describe(self, stuck: int) -> str:
        answers = sorted(self._cluster.last_answers.get(stuck, {}).items())
        told = ", ".join(f"replica {replica}: {answer}" for replica, answer in answers)
        return f"tenant {stuck} is stuck, with {without_urls(told) or 'no answer'}"

    def _show_progress(self) -> None:
        if self._first_fault_at is not None:
            self._watcher.progress(self._now() - self._first_fault_at, self._history)
