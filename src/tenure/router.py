"""`Router`, the public API of one replica. The work is done by `Replica`, in replica/replica.py."""

from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from functools import partial
from inspect import iscoroutinefunction
from itertools import islice
from pathlib import Path
from typing import Self

from tenure.copies.points import When
from tenure.copies.store import CopyStore
from tenure.errors import UsageError
from tenure.events import Event
from tenure.ids import TenantKey
from tenure.lease.store import LeaseStore
from tenure.lease.terms import DEFAULT_TTL_S, check_seconds, make_terms
from tenure.ledger.setup import ConnectionSetup, Setup
from tenure.listing import PAGE, TenantInfo, list_tenants
from tenure.pages import Progress, user_progress
from tenure.replica.migrations import Migration, check_migrations
from tenure.replica.replica import Replica
from tenure.replica.settings import DEFAULT_RETAIN_S, MAX_WAIT_S, Settings, usual_max_open
from tenure.runtime import Runtime
from tenure.stores.urls import Location
from tenure.tenant import Tenant

DEFAULT_MAX_LEDGER_BYTES = 2 << 30

# The keys of the async calls that belong to no tenant, and so queue behind no tenant's work.
_LISTING, _DRAIN, _CLOSE = "listing", "drain", "close"


class Router:
    """One replica, and a context manager. docs/api.md gives the settings; times are in seconds.

    Each `_async` method is its blocking namesake run off the loop. Cancelled, it lets the step
    under way finish before it raises; an open goes on by itself.
    """

    def __init__(
        self,
        store: Location | LeaseStore,
        *,
        copies: Location | CopyStore | None = None,
        archive: Location | CopyStore | None = None,
        key: bytes | Sequence[bytes] | None = None,
        address: str | None = None,
        ttl: float = DEFAULT_TTL_S,
        margin: float | None = None,
        rpo: float = 0,
        snapshot_interval: float = 3600,
        retain: float | None = DEFAULT_RETAIN_S,
        max_open: int | None = None,
        idle_timeout: float = 300,
        busy_timeout: float = 30,
        drain_timeout: float = 30,
        max_ledger_bytes: int = DEFAULT_MAX_LEDGER_BYTES,
        foreign_keys: bool = True,
        workdir: Location | None = None,
        migrations: Sequence[Migration] = (),
        timeout: float | None = None,
        setup: Setup | None = None,
        extensions: Sequence[Location] = (),
        on_event: Callable[[Event], object] | None = None,
        runtime: Runtime | None = None,
    ) -> None:
        runtime = runtime or Runtime()
        terms = make_terms(None, address, ttl, margin)
        settings = Settings(
            rpo=rpo,
            snapshot_interval=snapshot_interval,
            retain=retain,
            max_open=usual_max_open() if max_open is None else max_open,
            idle_timeout=idle_timeout,
            busy_timeout=busy_timeout,
            drain_timeout=drain_timeout,
            max_ledger_bytes=max_ledger_bytes,
            foreign_keys=foreign_keys,
            migrations=check_migrations(migrations),
            timeout=timeout,
            connection_setup=ConnectionSetup(setup, extensions),
        )
        if on_event is not None and (not callable(on_event) or iscoroutinefunction(on_event)):
            raise UsageError("on_event must be a plain function that takes an Event")
        self._replica = Replica(
            store, copies, archive, key, workdir, terms, settings, on_event, runtime
        )

    @property
    def address(self) -> str | None:
        """Where this replica can be reached. A change goes into the leases taken after it."""
        return self._replica.terms.address

    @address.setter
    def address(self, address: str | None) -> None:
        owner, _, ttl, margin = self._replica.terms
        self._replica.terms = make_terms(owner, address, ttl, margin)

    @property
    def owner(self) -> str:
        """This replica's id in the leases that it holds."""
        return self._replica.terms.owner

    def open_tenant(
        self, organization: str, tenant_id: str, *, wait: float = 0, create: bool = True
    ) -> Tenant:
        """Take the tenant's lease and restore its ledger, unless it is open here already.

        Waits up to `wait` for another owner's lease to end, then raises `LeaseHeldError`.
        """
        key = TenantKey(organization, tenant_id)
        return self._replica.retry_while_held(wait, partial(self._replica.open, key, bool(create)))

    def forget(self, organization: str, tenant_id: str, *, wait: float = 0) -> bool:
        """Erase the tenant for good, and return whether it existed. It is safe to repeat."""
        key = TenantKey(organization, tenant_id)
        return self._replica.retry_while_held(wait, partial(self._replica.forget, key))

    def import_ledger(
        self,
        organization: str,
        tenant_id: str,
        path: Location,
        *,
        replace: bool = False,
        wait: float = 0,
        progress: Progress | None = None,
    ) -> None:
        """Make a SQLite file or a SQL script the tenant's ledger, whole or not at all.

        `progress(done, total)` hears of the bytes read, and then of the bytes stored.
        """
        key = TenantKey(organization, tenant_id)
        with user_progress(progress) as report:
            replica_of(self).import_ledger(key, Path(path), replace, wait, report)

    def export(
        self,
        organization: str,
        tenant_id: str,
        path: Location,
        *,
        at: When | None = None,
        replace: bool = False,
        progress: Progress | None = None,
    ) -> None:
        """Write the tenant's copies as a plain SQLite file. It works while any replica serves.

        `at` is an earlier point: a position from the history, a time with its zone, or an age.
        """
        key = TenantKey(organization, tenant_id)
        with user_progress(progress) as report:
            replica_of(self).export(key, Path(path), at, replace, report)

    def tenants(self, organization: str | None = None) -> Iterator[TenantInfo]:
        """Every tenant that exists, on any replica or on none."""
        return list_tenants(replica_of(self).storage.leases, organization)

    def drain(self) -> None:
        """Hand every tenant off, and open no more. If one fails, this raises and it serves on."""
        self._replica.drain()

    def close(self) -> None:
        """Drain and end. Tenants that cannot be handed off are abandoned, and this raises."""
        self._replica.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def open_tenant_async(
        self, organization: str, tenant_id: str, *, wait: float = 0, create: bool = True
    ) -> Tenant:
        check_seconds("wait", wait, 0, MAX_WAIT_S)
        key = TenantKey(organization, tenant_id)
        if tenant := self._replica.find(key):
            return tenant
        attempt = partial(self._replica.open_async, key, bool(create))
        return await self._replica.retry_while_held_async(wait, attempt)

    async def forget_async(self, organization: str, tenant_id: str, *, wait: float = 0) -> bool:
        call = partial(self.forget, organization, tenant_id)
        attempt = partial(self._replica.offload, call, TenantKey(organization, tenant_id))
        return await self._replica.retry_while_held_async(wait, attempt)

    async def import_ledger_async(
        self,
        organization: str,
        tenant_id: str,
        path: Location,
        *,
        replace: bool = False,
        wait: float = 0,
        progress: Progress | None = None,
    ) -> None:
        call = partial(self.import_ledger, organization, tenant_id, path)
        call = partial(call, replace=replace, wait=wait, progress=progress)
        await self._replica.offload(call, TenantKey(organization, tenant_id))

    async def export_async(
        self,
        organization: str,
        tenant_id: str,
        path: Location,
        *,
        at: When | None = None,
        replace: bool = False,
        progress: Progress | None = None,
    ) -> None:
        call = partial(self.export, organization, tenant_id, path, at=at)
        call = partial(call, replace=replace, progress=progress)
        await self._replica.offload(call, TenantKey(organization, tenant_id))

    async def tenants_async(self, organization: str | None = None) -> AsyncIterator[TenantInfo]:
        tenants = self.tenants(organization)
        while page := await self._replica.offload(lambda: list(islice(tenants, PAGE)), _LISTING):
            for tenant in page:
                yield tenant

    async def drain_async(self) -> None:
        await self._replica.offload(self.drain, _DRAIN)

    async def close_async(self) -> None:
        await self._replica.offload(self.close, _CLOSE)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close_async()


def replica_of(router: Router, *, may_be_closed: bool = False) -> Replica:
    """For tenure's own parts: what lies under a router. By default it must still be open."""
    if not may_be_closed:
        router._replica.check_open()
    return router._replica
