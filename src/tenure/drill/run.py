"""A drill from start to end.

It creates the tenants, starts the replicas, and injects faults until the time is up. Then it kills
every replica, reads the ledgers from the stores, and forgets the tenants.
"""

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
    Router,
    Runtime,
    StoreMismatchError,
    TenureError,
    UnknownTenantError,
    WrongKeyError,
)
from tenure.drill import workload
from tenure.drill.cluster import Cluster, ReplicaProcess
from tenure.drill.faults import FaultInjector, lock_files, schedule
from tenure.drill.history import Alarm, DrillHistory, LedgerRows
from tenure.drill.messages import ReplicaSetup, without_urls
from tenure.drill.workload import RETRYABLE, STORE_OUTAGE_S, TENANTS, id_of, retry_store_errors
from tenure.keys import KEY_BYTES
from tenure.stores.urls import copies_beside

_SHORT_WAIT_S = 5.0
_OWNER_AND_RIVAL = 2

_DAMAGE = CopyDamagedError, StoreMismatchError, UnknownTenantError, WrongKeyError, sqlite3.Error


@dataclass(frozen=True, slots=True, kw_only=True)
class DrillPlan:
    """The user's options. Without a `store`, the drill uses a temporary folder."""

    store: str | None = field(repr=False)
    copies: str | None = field(repr=False)
    archive: str | None = field(repr=False)
    seconds: float
    seed: int
    ttl: float


class DrillObserver(Protocol):
    """Shows the user what a running drill is doing."""

    def note(self, text: str) -> None: ...

    def progress(self, elapsed_s: float, history: DrillHistory) -> None:
        """Called many times a second, from the first fault on."""


def run_drill(plan: DrillPlan, observer: DrillObserver) -> DrillHistory:
    """Run one drill under a throwaway organization and key, and return its history."""
    runtime = Runtime()
    with tempfile.TemporaryDirectory(prefix="tenure-drill-") as folder:
        store = str(Path(folder, "store")) if plan.store is None else plan.store
        setup = ReplicaSetup(
            store=store,
            copies=str(copies_beside(store)) if plan.copies is None else plan.copies,
            archive=plan.archive,
            key=secrets.token_bytes(KEY_BYTES),
            organization=f"drill-{secrets.token_hex(8)}",
            ttl=plan.ttl,
            workdir=Path(folder, "work"),
        )
        with closing(DrillAuditor(setup, runtime)) as auditor:
            where = "a temporary store" if plan.store is None else "the stores given"
            observer.note(f"drilling {setup.organization} on {where}, with seed {plan.seed}")
            forget_within_s = _SHORT_WAIT_S
            try:
                history = _DrillRun(plan, setup, observer, runtime).run(auditor)
                # Wait long for the clean-up only if every ledger was read. Otherwise a store is
                # still unavailable.
                if len(history.ledgers) == len(TENANTS):
                    forget_within_s = STORE_OUTAGE_S
                return history
            finally:
                try:
                    auditor.forget(forget_within_s + plan.ttl)
                except TenureError as error:
                    why = without_urls(str(error))
                    observer.note(f"tenants of {setup.organization} are left to forget: {why}")


class DrillAuditor:
    """Creates, reads and forgets the tenants, through a router that no fault touches."""

    def __init__(self, setup: ReplicaSetup, runtime: Runtime) -> None:
        self._organization = setup.organization
        self._runtime = runtime
        self._router = Router(
            setup.store,
            copies=setup.copies,
            archive=setup.archive,
            key=setup.key,
            address="tenure drill",  # so that it never listens (CLI-7)
            workdir=setup.workdir,
        )

    def create(self) -> None:
        for tenant in TENANTS:
            opened = self._router.open_tenant(self._organization, id_of(tenant))
            opened.run(workload.create)
            opened.release()

    def read(self, history: DrillHistory, now: Callable[[], float], limit_s: float) -> None:
        """Restore every ledger from the stores alone, and put its rows into the history.

        A damaged ledger counts as empty. One that cannot be reached is left out and reported as an
        outage, so that the others can still be checked.
        """

        def read_one(tenant: int) -> LedgerRows:
            opened = self._router.open_tenant(self._organization, id_of(tenant), create=False)
            if not opened.run(workload.passes_integrity_check):
                history.alarms.append(Alarm(now(), tenant, "the ledger fails integrity_check"))
            return opened.run(workload.read_all, strict=True)

        deadline = now() + limit_s
        unread: dict[int, str] = {}
        for tenant in TENANTS:
            read = partial(read_one, tenant)
            try:
                ledger = retry_store_errors(self._runtime, deadline - now(), read)
            except _DAMAGE as error:
                history.alarms.append(Alarm(now(), tenant, f"the ledger is ruined: {error}"))
                ledger = LedgerRows()
            except RETRYABLE as error:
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
            retry_store_errors(self._runtime, deadline - self._runtime.monotonic(), forget)

    def close(self) -> None:
        # Closing fails only if `forget` has failed too, which has been reported.
        with suppress(TenureError):
            self._router.close()


class _DrillRun:
    """The main loop of a drill: inject a fault, wait for service to resume, and repeat."""

    def __init__(
        self, plan: DrillPlan, setup: ReplicaSetup, observer: DrillObserver, runtime: Runtime
    ) -> None:
        started_at = runtime.monotonic()
        self._plan = plan
        self._observer = observer
        self._wait_s = STORE_OUTAGE_S + plan.ttl
        self._now: Callable[[], float] = lambda: runtime.monotonic() - started_at
        self._first_fault_at: float | None = None
        self._history = DrillHistory()
        self._cluster = Cluster(setup, self._history, self._now, self._show_progress)
        locks = lock_files(setup.store, setup.copies, setup.archive)
        self._injector = FaultInjector(self._cluster, plan.ttl, locks)

    def run(self, auditor: DrillAuditor) -> DrillHistory:
        auditor.create()
        with closing(self._cluster) as cluster:
            cluster.start_replicas()
            if self._wait_for_service() and self._wait_for_rival(self._wait_s):
                self._inject_faults()
            # The replicas are killed without a handoff, so the ledgers must be restored from what
            # was stored during the drill.
            for child in list(cluster.children.values()):
                cluster.kill(child)
        auditor.read(self._history, self._now, self._wait_s)
        return self._history

    def _inject_faults(self) -> None:
        self._first_fault_at = self._now()
        deadline = self._first_fault_at + self._plan.seconds
        for kind in schedule(self._plan.seed):
            owner = self._cluster.last_writes[random.choice(TENANTS)].replica
            self._injector.inject(kind, self._cluster.children[owner])
            if not self._wait_for_service() or self._now() >= deadline:
                return
            if not self._wait_for_rival(deadline - self._now()):
                return

    def _wait_for_rival(self, limit_s: float) -> bool:
        """Wait for a second replica, and return whether to go on (DRILL-12).

        A fault that hit the only one would be an outage of the drill's own making.
        """
        alarms = self._history.alarms
        if self._cluster.run_until(
            lambda: bool(alarms) or self._ready() >= _OWNER_AND_RIVAL, limit_s
        ):
            return not alarms
        self._observer.note("no second replica was ready in time, so no more faults were injected")
        self._wait_for_service()  # the tenants may have stopped serving during this wait
        return False

    def _ready(self) -> int:
        return sum(map(ReplicaProcess.is_ready, self._cluster.children.values()))

    def _wait_for_service(self) -> bool:
        """Wait until every tenant takes writes again, and return whether to go on (DRILL-6)."""
        cluster, alarms, since = self._cluster, self._history.alarms, self._now()
        cluster.last_answers.clear()

        def stuck() -> list[int]:
            served = {
                write.tenant for write in cluster.last_writes.values() if write.sent_at >= since
            }
            return [tenant for tenant in TENANTS if tenant not in served]

        if not cluster.run_until(lambda: bool(alarms) or not stuck(), self._wait_s):
            summary = (
                f"service did not resume in {self._wait_s:g} s, with no fault in force"
                f" and {self._ready()} of {len(cluster.children)} replicas ready"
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
            self._observer.progress(self._now() - self._first_fault_at, self._history)
