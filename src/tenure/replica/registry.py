"""A replica's open tenants: shared opens, eviction, and handing them all off."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

from tenure.errors import BusyError, TenantClosedError, TenureError
from tenure.ids import TenantKey
from tenure.lease.rules import ORIGIN, Position
from tenure.replica.handle import Handle
from tenure.replica.opener import Opener
from tenure.replica.services import Services
from tenure.tenant import Tenant
from tenure.waiting import Once, survive

T = TypeVar("T")

MAX_TRIES = 100
TEND_S = 1.0

_ROOM_POLL_S = 0.02


class _Task(NamedTuple):
    """Work that has a tenant to itself. Opens with the same `create` share one."""

    job: Once[Any]
    create: bool | None


class _Entry(NamedTuple):
    handle: Handle
    tenant: Tenant


class Registry:
    def __init__(self, services: Services, opener: Opener) -> None:
        self._services = services
        self._runtime = services.runtime
        self._opener = opener
        self._lock = self._runtime.lock()
        self._open: dict[TenantKey, _Entry] = {}
        self._tasks: dict[TenantKey, _Task] = {}
        self._places: set[TenantKey] = set()
        self._draining = False
        self._stop = self._runtime.signal()
        self._runtime.spawn(self._tend)

    def find(self, key: TenantKey) -> Tenant | None:
        """The tenant, if it is open and usable, as one that a drain failed on still is."""
        self._services.fork_guard.check()
        entry = self._open.get(key)
        return entry.tenant if entry and entry.handle.is_usable() else None

    def open(self, key: TenantKey, create: bool) -> Tenant:
        """ROUTE-1."""
        for _ in range(MAX_TRIES):
            if tenant := self.find(key):
                return tenant
            with self._lock:
                entry = self._open.get(key)
                task = None if entry else self._task(key, create, lambda: self._load(key, create))
            if entry:
                entry.handle.settle()
            elif task and task.create is create:
                task.job.run()
                loaded: Tenant = task.job.result()
                return loaded
            elif task:
                task.job.wait()
        raise BusyError("the tenant was handed off each time it was about to be opened; try again")

    def alone(self, key: TenantKey, end: Callable[[Handle], None], work: Callable[[], T]) -> T:
        """Do `work` while this replica neither has the tenant open nor opens it."""

        def run() -> T:
            if entry := self._open.get(key):
                end(entry.handle)
            return work()

        for _ in range(MAX_TRIES):
            with self._lock:
                is_mine = key not in self._tasks
                task = self._task(key, None, run)
            if is_mine:
                task.job.run()
                result: T = task.job.result()
                return result
            task.job.wait()
        raise BusyError("the tenant is busy with other opens, imports or forgets; try again")

    def flushed(self, key: TenantKey) -> Position:
        """How far this replica has stored the tenant, if it has it open."""
        entry = self._open.get(key)
        return Position(entry.handle.lease.epoch, entry.handle.log.flushed) if entry else ORIGIN

    def note_damage(self, key: TenantKey) -> None:
        """COPY-25: if the tenant is open here, have it heal its copies."""
        if entry := self._open.get(key):
            entry.handle.snapshots.note_damage()

    def drain(self, end: Callable[[Handle], None]) -> None:
        """ROUTE-6: take no more, and `end` every tenant, several at a time."""
        with self._lock:
            self._draining = True
            tasks = list(self._tasks.values())
        for task in tasks:
            with suppress(BusyError):
                task.job.wait()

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
        try:
            self.drain(Handle.retire)
        finally:
            self._stop.set()
            for handle in self.handles():
                handle.abandon()

    def _task(self, key: TenantKey, create: bool | None, work: Callable[[], object]) -> _Task:
        """The task that has this tenant, or a new one. Call it with the lock held."""

        def run() -> object:
            try:
                return work()
            finally:
                with self._lock:
                    del self._tasks[key]

        self._check_serving()
        if key not in self._tasks:
            self._tasks[key] = _Task(Once(self._runtime, run), create)
        return self._tasks[key]

    def _load(self, key: TenantKey, create: bool) -> Tenant:
        try:
            handle = self._opener.open(key, create, lambda: self._make_room(key), self._ended)
        except BaseException:
            self._places.discard(key)
            raise
        entry = _Entry(handle, Tenant(handle))
        with self._lock:
            self._open[key] = entry
        self._services.renewer.watch(handle.lease, handle.renewed)
        return entry.tenant

    def _ended(self, handle: Handle) -> None:
        with self._lock:
            entry = self._open.get(handle.key)
            if entry and entry.handle is handle:
                del self._open[handle.key]
                self._places.remove(handle.key)

    def _make_room(self, key: TenantKey) -> None:
        """ROUTE-9."""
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
            self._runtime.sleep(_ROOM_POLL_S)

    def _evict(self) -> bool:
        """Hand off the idle tenant least recently used. Returns whether one went."""
        by_age = sorted(self.handles(), key=lambda handle: handle.door.last_used)
        if handoff := next(filter(None, map(Handle.start_eviction, by_age)), None):
            handoff.run()
            with suppress(TenureError):
                handoff.result()
                return True
        return False

    def _tend(self) -> None:
        settings = self._services.settings
        period = min(TEND_S, settings.snapshot_interval / 4, settings.idle_timeout / 4)
        while not self._stop.wait(period):
            for handle in self.handles():
                survive(self._runtime, handle.tend)
            # Work that is queued because no thread could start must not wait for more to come.
            for pool in self._services.pools:
                survive(self._runtime, pool.revive)

    def handles(self) -> list[Handle]:
        with self._lock:
            return [entry.handle for entry in self._open.values()]

    def _check_serving(self) -> None:
        self._services.fork_guard.check()
        if self._draining:
            raise TenantClosedError("this router is drained or closed; use another replica")
