"""The drill's own router, which no fault touches: it makes, reads and forgets the tenants."""

import sqlite3
from collections.abc import Callable
from contextlib import suppress
from functools import partial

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
from tenure.drill.history import Alarm, History, Ledger
from tenure.drill.messages import TENANTS, Setup, id_of
from tenure.drill.retrying import persist

_RUIN = CopyDamagedError, StoreMismatchError, UnknownTenantError, WrongKeyError, sqlite3.Error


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
        """Restore every ledger from the stores alone. One that cannot be has lost everything."""

        def read_one(tenant: int) -> Ledger:
            opened = self._router.open_tenant(self._organization, id_of(tenant), create=False)
            if not opened.run(workload.is_sound):
                history.alarms.append(Alarm(now(), tenant, "the ledger fails integrity_check"))
            return opened.run(workload.read_all, strict=True)

        deadline = now() + limit_s
        for tenant in TENANTS:
            try:
                ledger = persist(self._runtime, deadline - now(), partial(read_one, tenant))
            except _RUIN as error:
                history.alarms.append(Alarm(now(), tenant, f"the ledger is ruined: {error}"))
                ledger = Ledger()
            history.ledgers[tenant] = ledger

    def forget(self, limit_s: float) -> None:
        deadline = self._runtime.monotonic() + limit_s
        for tenant in TENANTS:
            forget = partial(self._router.forget, self._organization, id_of(tenant))
            persist(self._runtime, deadline - self._runtime.monotonic(), forget)

    def close(self) -> None:
        with suppress(TenureError):  # only after `forget` has failed, and said so
            self._router.close()
