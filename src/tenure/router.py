"""The public face of one replica."""

import asyncio
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from functools import partial
from inspect import iscoroutinefunction
from itertools import islice
from pathlib import Path
from tempfile import gettempdir
from typing import Self, TypeVar

from tenure.copies.store import CopyStore
from tenure.copies.vault import DEFAULT_RETAIN_S, Vault
from tenure.disk import is_writable
from tenure.errors import (
    BusyError,
    CopyDamagedError,
    LeaseHeldError,
    StoreMismatchError,
    TenantClosedError,
    TenureError,
    UnknownTenantError,
    UsageError,
)
from tenure.events import Dispatcher, Event
from tenure.ids import TenantKey
from tenure.importing import build_ledger
from tenure.keys import folder_keys, given_keys
from tenure.lease.renewer import Renewer
from tenure.lease.store import LeaseStore
from tenure.lease.terms import DEFAULT_TTL_S, Terms, check_seconds, make_terms
from tenure.listing import PAGE, TenantInfo, holds_tenants, list_tenants
from tenure.operations.looking import exporter_at
from tenure.operations.when import When
from tenure.pages import Image, Progress, no_progress, watching
from tenure.replica.aio import SingleFlight, offload
from tenure.replica.handle import Handle
from tenure.replica.migrations import Migration, check_migrations
from tenure.replica.opener import Opener
from tenure.replica.registry import Registry
from tenure.replica.services import Services
from tenure.replica.settings import MAX_WAIT_S, Settings, usual_max_open
from tenure.replica.wiring import connect_stores, shared_flush
from tenure.replica.workdir import Workdir, with_image, write_export
from tenure.runtime import Runtime
from tenure.stores.urls import Location, embedded_folder
from tenure.tenant import Tenant
from tenure.waiting import FairLock

T = TypeVar("T")

DEFAULT_MAX_LEDGER_BYTES = 2 << 30

_WORK = "work"
_POLLS_PER_TERM = 40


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
        )
        if on_event is not None and (not callable(on_event) or iscoroutinefunction(on_event)):
            raise UsageError("on_event must be a plain function that takes an Event")
        folder = embedded_folder(store) if isinstance(store, str | os.PathLike) else None
        self._keys = given_keys(key, has_folder=folder is not None)

        with ExitStack() as stack:
            self._leases, copy_store = connect_stores(store, copies, runtime, stack)
            if folder and not self._keys:
                self._keys = folder_keys(folder, partial(holds_tenants, self._leases, copy_store))
            if workdir is None:
                workdir = folder / _WORK if folder and is_writable(folder) else gettempdir()
            self._workdir = stack.enter_context(closing(Workdir(Path(workdir).absolute(), runtime)))
            retain_ms = None if retain is None else round(retain * 1000)
            self._vault = Vault(self._leases, copy_store, self._keys, retain_ms, runtime)
            stack.callback(self._vault.close)
            renewer = Renewer(self._leases, terms, runtime)
            events, flush = Dispatcher(runtime, on_event), shared_flush(self._leases, copy_store)
            self._services = Services(settings, runtime, events, renewer, flush)
            stack.callback(self._services.close)
            self._opener = Opener(self._services, self._leases, terms, self._vault, self._workdir)
            self._registry = Registry(self._services, self._opener)
            stack.callback(self._registry.close)
            stack.callback(runtime.at_exit(self._close_at_exit))
            self._resources = stack.pop_all()
        self._async_opens = SingleFlight(self._services)
        self._closing = FairLock(runtime)
        self._closed = False

    @property
    def _terms(self) -> Terms:
        return self._opener.terms

    @property
    def address(self) -> str | None:
        """Where this replica can be reached. A change goes into the leases taken after it."""
        return self._terms.address

    @address.setter
    def address(self, address: str | None) -> None:
        owner, _, ttl, margin = self._terms
        self._opener.terms = make_terms(owner, address, ttl, margin)

    @property
    def owner(self) -> str:
        """This replica's id in the leases that it holds."""
        return self._terms.owner

    def open_tenant(
        self, organization: str, tenant_id: str, *, wait: float = 0, create: bool = True
    ) -> Tenant:
        """Take the tenant's lease and restore its ledger, unless it is open here already.

        Waits up to `wait` for another owner's lease to end, then raises `LeaseHeldError`.
        """
        key = TenantKey(organization, tenant_id)
        return self._patiently(wait, partial(self._registry.open, key, bool(create)))

    def forget(self, organization: str, tenant_id: str, *, wait: float = 0) -> bool:
        """Erase the tenant for good, and return whether it existed. It is safe to repeat."""
        key = TenantKey(organization, tenant_id)
        forget = partial(self._opener.forget, key)
        return self._patiently(wait, partial(self._registry.alone, key, _end_anyhow, forget))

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
        self._check_open()
        check_seconds("wait", wait, 0, MAX_WAIT_S)
        if not replace:
            self._opener.require_absent(key)

        def store(image: Image) -> None:
            work = partial(self._opener.replace, key, image, replace, watch)
            self._alone(key, wait, work)

        with watching(progress) as watch, self._workdir.scratch(key) as built:
            max_bytes = self._services.settings.max_ledger_bytes
            build_ledger(Path(path), built, max_bytes=max_bytes, progress=watch)
            with_image(built, store)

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
        self._check_open()
        build = self._export_newest if at is None else exporter_at(self, at)
        try:
            with watching(progress) as watch:
                write = partial(write_export, key, Path(path), replace, self._services.runtime)
                write(lambda file: build(key, file, watch))
        except CopyDamagedError:
            self._registry.note_damage(key)
            raise

    def tenants(self, organization: str | None = None) -> Iterator[TenantInfo]:
        """Every tenant that exists, on any replica or on none."""
        self._check_open()
        return list_tenants(self._leases, organization)

    def drain(self) -> None:
        """Hand every tenant off, and open no more. Raises if one fails; it keeps serving."""
        self._services.fork_guard.check()
        self._registry.drain(Handle.release)

    def close(self) -> None:
        """Drain and end. Tenants that cannot be handed off are abandoned, and this raises."""
        self._services.fork_guard.check()
        # A second caller must not go on to exit while the first is still flushing.
        if not self._closing.acquire(self._services.settings.handoff_wait()):
            raise BusyError("another caller is still closing this router")
        try:
            self._closed = True
            self._resources.close()
        finally:
            self._closing.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def open_tenant_async(
        self, organization: str, tenant_id: str, *, wait: float = 0, create: bool = True
    ) -> Tenant:
        check_seconds("wait", wait, 0, MAX_WAIT_S)
        key = TenantKey(organization, tenant_id)
        if tenant := self._registry.find(key):
            return tenant
        call = partial(self._registry.open, key, bool(create))
        return await self._patiently_async(wait, partial(self._async_opens.call, call.args, call))

    async def forget_async(self, organization: str, tenant_id: str, *, wait: float = 0) -> bool:
        call = partial(self.forget, organization, tenant_id)
        return await self._patiently_async(wait, partial(offload, self._services, call))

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
        await offload(self._services, partial(call, replace=replace, wait=wait, progress=progress))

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
        await offload(self._services, partial(call, replace=replace, progress=progress))

    async def tenants_async(self, organization: str | None = None) -> AsyncIterator[TenantInfo]:
        tenants = self.tenants(organization)
        while page := await offload(self._services, lambda: list(islice(tenants, PAGE))):
            for tenant in page:
                yield tenant

    async def drain_async(self) -> None:
        await offload(self._services, self.drain)

    async def close_async(self) -> None:
        await offload(self._services, self.close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close_async()

    def _export_newest(self, key: TenantKey, path: Path, progress: Progress) -> None:
        self._vault.export(key, path, progress, self._registry.flushed(key))

    def _alone(self, key: TenantKey, wait: float, work: Callable[[], T]) -> T:
        """Hand off this router's own handle, and try `work` until no other owner is in its way."""
        return self._patiently(wait, partial(self._registry.alone, key, self._release_whole, work))

    def _release_whole(self, handle: Handle) -> None:
        """COPY-25: what follows would find any damage, but only after the live ledger is gone."""
        try:
            with self._workdir.scratch(handle.key) as path, suppress(UnknownTenantError):
                self._export_newest(handle.key, path, no_progress)
        except (CopyDamagedError, StoreMismatchError):
            handle.snapshots.note_damage()
        handle.release()

    def _patiently(self, wait: float, attempt: Callable[[], T]) -> T:
        pauses = self._pauses(wait)
        while True:
            try:
                return attempt()
            except LeaseHeldError:
                if (pause := pauses()) <= 0:
                    raise
            self._services.runtime.sleep(pause)

    async def _patiently_async(self, wait: float, attempt: Callable[[], Awaitable[T]]) -> T:
        pauses = self._pauses(wait)
        while True:
            try:
                return await attempt()
            except LeaseHeldError:
                if (pause := pauses()) <= 0:
                    raise
            await asyncio.sleep(pause)

    def _pauses(self, wait: float) -> Callable[[], float]:
        """Gives the pause before the next try for a lease; not positive once time is up."""
        check_seconds("wait", wait, 0, MAX_WAIT_S)
        now = self._services.runtime.monotonic
        deadline = now() + wait
        return lambda: min(deadline - now(), self._terms.ttl / _POLLS_PER_TERM)

    def _check_open(self) -> None:
        self._services.fork_guard.check()
        if self._closed:
            raise TenantClosedError("this router is closed; make a new one")

    def _close_at_exit(self) -> None:
        if self._services.fork_guard.is_here():
            self.close()


def _end_anyhow(handle: Handle) -> None:
    """What could not be flushed was about to be erased."""
    with suppress(TenureError):
        handle.retire()
