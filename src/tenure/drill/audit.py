"""The drill's own router, which no fault touches: it makes, reads and forgets the tenants."""

import sqlite3
from collections.abc import Callable
from contextlib import suppress
from functools import partial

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
from tenure.drill.history import Alarm, History, Ledger
from tenure.drill.messages import TENANTS, Setup, id_of, without_urls
from tenure.drill.retrying import REFUSALS, persist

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
