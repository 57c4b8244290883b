"""The table of a replica's open tenants: shared opens, eviction, and handing them all off."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

from tenure.errors import BusyError, TenantClosedError, TenureError
from tenure.ids import TenantKey
from tenure.lease.rules import ORIGIN, Position
from tenure.replica.handle import Handle
from tenure.replica.services import Services
from tenure.tenant import Tenant
from tenure.waiting import Once, run_and_report

T = TypeVar("T")

MAX_TRIES = 100
MAINTENANCE_S = 1.0

_PLACE_POLL_S = 0.02


class _ExclusiveWork(NamedTuple):
    """An open, an import, a forget or an operation. A tenant has at most one at a time."""

    call: Once[Any]
    create: bool | None
    """Of an open, its argument: opens that agree on it share one call. None for other work."""


class _OpenTenant(NamedTuple):
    """A handle, and the one public object that all callers get for it."""

    handle: Handle
    tenant: Tenant


class Registry:
    """Makes sure that a replica holds each tenant at most once, and at most `max_open` in all."""

    def __init__(self, services: Services) -> None:
        self._services = services
        self._runtime = services.runtime
        self._lock = self._runtime.lock()
        self._open: dict[TenantKey, _OpenTenant] = {}
        self._exclusive: dict[TenantKey, _ExclusiveWork] = {}
        self._places: set[TenantKey] = set()
        """The tenants that count against `max_open`: those open, and those being restored."""
        self._draining = False
        self._stop = self._runtime.signal()
        self._runtime.spawn(self._maintain)

    def find(self, key: TenantKey) -> Tenant | None:
        """The tenant, if it is open and usable, even after a drain that failed to hand it off."""
        self._services.fork_guard.check()
        entry = self._open.get(key)
        return entry.tenant if entry and entry.handle.is_usable() else None

    def handles(self) -> list[Handle]:
        with self._lock:
            return [entry.handle for entry in self._open.values()]

    def flushed(self, key: TenantKey) -> Position:
        """How far this replica has stored the tenant, if it has it open."""
        entry = self._open.get(key)
        return Position(entry.handle.lease.epoch, entry.handle.log.flushed) if entry else ORIGIN

    def note_damage(self, key: TenantKey) -> None:
        """COPY-25: if the tenant is open here, have it heal its copies."""
        if entry := self._open.get(key):
            entry.handle.snapshots.note_damage()

    def find_or_load(self, key: TenantKey, create: bool, load: Callable[[], Handle]) -> Tenant:
        """ROUTE-1: reuse the open tenant, or join an open under way, or else call `load`."""
        for _ in range(MAX_TRIES):
            if tenant := self.find(key):
                return tenant
            with self._lock:
                entry = self._open.get(key)
                work = None if entry else self._claim(key, create, lambda: self._add(key, load))
            if entry:
                entry.handle.wait_until_usable_or_ended()
            elif work and work.create is create:
                work.call.run()
                loaded: Tenant = work.call.result()
                return loaded
            elif work:
                work.call.wait()
        raise BusyError("the tenant was handed off each time it was about to be opened; try again")

    def run_alone(self, key: TenantKey, end: Callable[[Handle], None], do: Callable[[], T]) -> T:
        """`end` the tenant's handle if there is one, and call `do` while no open can start here."""

        def run() -> T:
            if entry := self._open.get(key):
                end(entry.handle)
            return do()

        for _ in range(MAX_TRIES):
            with self._lock:
                is_mine = key not in self._exclusive
                work = self._claim(key, None, run)
            if is_mine:
                work.call.run()
                result: T = work.call.result()
                return result
            work.call.wait()
        raise BusyError("the tenant is busy with other opens, imports or forgets; try again")

    def _claim(self, key: TenantKey, create: bool | None, do: Callable[[], Any]) -> _ExclusiveWork:
        """The work that has this tenant already, or else `do` as new work. Hold the lock."""

        def run() -> object:
            try:
                return do()
            finally:
                with self._lock:
                    del self._exclusive[key]

        self._check_serving()
        if key not in self._exclusive:
            self._exclusive[key] = _ExclusiveWork(Once(self._runtime, run), create)
        return self._exclusive[key]

    def _add(self, key: TenantKey, load: Callable[[], Handle]) -> Tenant:
        try:
            handle = load()
        except BaseException:
            self._places.discard(key)
            raise
        entry = _OpenTenant(handle, Tenant(handle))
        with self._lock:
            self._open[key] = entry
        self._services.renewer.watch(handle.lease, handle.on_renewal)
        return entry.tenant

    def remove(self, handle: Handle) -> None:
        """Drop a handle that has ended, unless the tenant has a newer one by now."""
        with self._lock:
            entry = self._open.get(handle.key)
            if entry and entry.handle is handle:
                del self._open[handle.key]
                self._places.remove(handle.key)

    def reserve_place(self, key: TenantKey) -> None:
        """ROUTE-9: take one of the `max_open` places, evicting an idle tenant if all are taken."""
        settings = self._services.settings
        deadline = self._runtime.monotonic() + settings.busy_timeout
        while True:
            with self._lock:
                self._check_serving()
                if len(self._places) < settings.max_open:
                    self._places.add(key)
                    return
            if self._evict():
                continue
            if self._runtime.monotonic() >= deadline:
                raise BusyError(
                    f"all {settings.max_open} open tenants are in use; try again, or raise max_open"
                )
            self._runtime.sleep(_PLACE_POLL_S)

    def _evict(self) -> bool:
        """Hand off the idle tenant that was least recently used. Returns whether one went."""
        by_age = sorted(self.handles(), key=lambda handle: handle.last_used)
        if handoff := next(filter(None, map(Handle.start_eviction, by_age)), None):
            handoff.run()
            with suppress(TenureError):
                handoff.result()
                return True
        return False

    def _maintain(self) -> None:
        """The one thread that starts the snapshots, retries and evictions that have fallen due."""
        settings = self._services.settings
        period = min(MAINTENANCE_S, settings.snapshot_interval / 4, settings.idle_timeout / 4)
        while not self._stop.wait(period):
            for handle in self.handles():
                run_and_report(self._runtime, handle.start_due_work)
            # If no thread could be started for some queued work, try again now.
            for pool in self._services.pools:
                run_and_report(self._runtime, pool.ensure_worker)

    def drain(self, end: Callable[[Handle], None]) -> None:
        """ROUTE-6: open no more tenants, and `end` every open one, several at a time."""
        with self._lock:
            self._draining = True
            under_way = list(self._exclusive.values())
        # An open that is under way may still add its tenant.
        for work in under_way:
            with suppress(BusyError):
                work.call.wait()

        def attempt(handle: Handle) -> TenureError | None:
            try:
                end(handle)
            except TenureError as error:
                error.add_note(f"while handing off {handle.key.name}")
                return error
            return None

        handles = self.handles()
        wait = self._services.settings.handoff_wait()
        failures = [error for error in self._services.handoffs.map(attempt, handles, wait) if error]
        if failures:
            failures[0].add_note(f"{len(failures)} of {len(handles)} handoffs failed")
            raise failures[0]

    def close(self) -> None:
        """Drain. No handle outlives this, even if the drain is interrupted."""
        try:
            self.drain(Handle.release_or_abandon)
        finally:
            self._stop.set()
            for handle in self.handles():
                handle.abandon()

    def _check_serving(self) -> None:
        self._services.fork_guard.check()
        if self._draining:
            raise TenantClosedError("this router is drained or closed; use another replica")
