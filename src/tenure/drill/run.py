"""A drill from start to end: set up, strike until time is up, kill everybody, read what is left."""

import random
import secrets
import sqlite3
import tempfile
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Protocol

from tenure import (
    CopyDamagedError,
    OutcomeUnknownError,
    Router,
    Runtime,
    StoreMismatchError,
    TenureError,
    UnknownTenantError,
    WrongKeyError,
)
from tenure.drill import workload
from tenure.drill.cluster import REPLICAS, Child, Cluster
from tenure.drill.faults import Saboteur, lock_files, schedule
from tenure.drill.history import Alarm, History, Ledger
from tenure.drill.messages import PATIENCE_S, TENANTS, Setup, id_of, without_urls
from tenure.drill.workload import REFUSALS, persist
from tenure.keys import KEY_BYTES
from tenure.stores.urls import copies_beside

_HURRIED_S = 5.0

_RUIN = CopyDamagedError, StoreMismatchError, UnknownTenantError, WrongKeyError, sqlite3.Error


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


class Auditor:
    def __init__(self, setup: Setup, runtime: Runtime) -> None:
        self._organization = setup.organization
        self._runtime = runtime
        self._router = Router(
            setup.store, copies=setup.copies, key=setup.key, workdir=setup.workdir
        )

    def create(self) -> None:
        for tenant in TENANTS:
            opened = self._router.open_tenant(self._organization, id_of(tenant))
            opened.run(workload.create)
            opened.release()

    def read(self, history: History, now: Callable[[], float], limit_s: float) -> None:
        """Restore every ledger from the stores alone. A ruined one has lost everything.

        One that is out of reach is left out, which is an outage: the rest can still be checked.
        """

        def read_one(tenant: int) -> Ledger:
            opened = self._router.open_tenant(self._organization, id_of(tenant), create=False)
            if not opened.run(workload.is_sound):
                history.alarms.append(Alarm(now(), tenant, "the ledger fails integrity_check"))
            return opened.run(workload.read_all, strict=True)

        deadline = now() + limit_s
        unread: dict[int, str] = {}
        for tenant in TENANTS:
            try:
                ledger = persist(self._runtime, deadline - now(), partial(read_one, tenant))
            except _RUIN as error:
                history.alarms.append(Alarm(now(), tenant, f"the ledger is ruined: {error}"))
                ledger = Ledger()
            except (*REFUSALS, OutcomeUnknownError) as error:
                unread[tenant] = without_urls(str(error))
                continue
            history.ledgers[tenant] = ledger
        if unread:
            gap = (
                f"lost writes were not looked for in tenants {', '.join(map(str, unread))},"
                f" whose ledgers could not be read ({unread[min(unread)]})"
            )
            history.outage = f"{history.outage}; {gap}" if history.outage else gap

    def forget(self, limit_s: float) -> None:
        deadline = self._runtime.monotonic() + limit_s
        for tenant in TENANTS:
            forget = partial(self._router.forget, self._organization, id_of(tenant))
            persist(self._runtime, deadline - self._runtime.monotonic(), forget)

    def close(self) -> None:
        with suppress(TenureError):  # only after `forget` has failed, and said so
            self._router.close()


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
