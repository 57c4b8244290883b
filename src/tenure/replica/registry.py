"""The table of a replica's open tenants: shared opens, eviction, and handing them all off."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple, TypeVar

from tenure.calls import is_interrupt
from tenure.errors import BusyError, TenantClosedError, TenureError
from tenure.ids import TenantKey
from tenure.lease.rules import ORIGIN, Position
from tenure.replica.handle import ENDED, Handle
from tenure.replica.services import Services
from tenure.runtime import Signal
from tenure.tenant import Tenant
from tenure.waiting import STORE_WAIT_S, Once, Task, run_and_report, with_cleanup

T = TypeVar("T")

MAX_TRIES = 100
MAINTENANCE_S = 1.0

_PLACE_POLL_S = 0.02
_SLOW_EVICTION_S = 1.0
"""How long an open waits for an eviction that needs the copy store, before it starts another."""


class _ExclusiveWork:
    """An open, an import, a forget or an operation. A tenant has at most one at a time."""

    def __init__(self, create: bool | None, ended: Signal) -> None:
        self.create = create
        """Of an open, its argument: opens that agree on it share one. None for other work."""
        self.ended = ended
        self.undo: list[Task] = []
        """What gives back its lease and its files, unless a handle has taken them over."""
        self.tenant: Tenant | None = None
        self.error: Exception | None = None

    def wait(self) -> None:
        if not self.ended.wait(STORE_WAIT_S):
            raise BusyError("another open, import or forget of it is still under way; try again")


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

    def count(self) -> int:
        return len(self._open)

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
        if tenant := self.find(key):
            return tenant
        mine = _ExclusiveWork(create, self._runtime.signal())

        def open_or_join() -> Tenant:
            for _ in range(MAX_TRIES):
                with self._lock:
                    found = self._open.get(key) or self._claim(key, mine)
                if isinstance(found, _OpenTenant):
                    if found.handle.is_usable():
                        return found.tenant
                    found.handle.wait_until_usable_or_ended()
                elif found is mine:
                    return self._load(key, mine, load)
                else:
                    found.wait()
                    if found.tenant:
                        return found.tenant
                    if found.error and found.create is create:
                        raise found.error
            raise BusyError("the tenant was handed off each time it was to be opened; try again")

        return with_cleanup(open_or_join, partial(self._finish, key, mine))

    def run_alone(self, key: TenantKey, end: Callable[[Handle], None], do: Callable[[], T]) -> T:
        """`end` the tenant's handle if there is one, and call `do` while no open can start here."""
        mine = _ExclusiveWork(None, self._runtime.signal())

        def run() -> T:
            for _ in range(MAX_TRIES):
                if (work := self._claim(key, mine)) is mine:
                    if entry := self._open.get(key):
                        end(entry.handle)
                    return do()
                work.wait()
            raise BusyError("the tenant is busy with other opens, imports or forgets; try again")

        return with_cleanup(run, partial(self._finish, key, mine))

    def defer(self, key: TenantKey, undo: Task) -> None:
        """Call `undo` as the caller's work on the tenant ends, unless that has opened it.

        This holds even if a signal handler raises (STALL-3), so `undo` must be safe to repeat.
        """
        self._exclusive[key].undo.append(undo)

    def _claim(self, key: TenantKey, work: _ExclusiveWork) -> _ExclusiveWork:
        """The work that has this tenant already, or else `work`, which has it from now."""
        with self._lock:
            self._check_serving()
            return self._exclusive.setdefault(key, work)

    def _finish(self, key: TenantKey, work: _ExclusiveWork) -> None:
        """Give up all that `work` has. It is safe to repeat, and for work that never began."""
        while work.undo:
            work.undo[-1]()
            work.undo.pop()
        with self._lock:
            if self._exclusive.get(key) is work:
                if key not in self._open:
                    self._places.discard(key)
                del self._exclusive[key]
        work.ended.set()

    def _load(self, key: TenantKey, work: _ExclusiveWork, load: Callable[[], Handle]) -> Tenant:
        """Open the tenant, and leave the outcome in `work` for those who have joined it."""
        try:
            work.tenant = self._add(key, work, load())
        except Exception as error:
            # An interrupt is for this caller alone. The others go on to open for themselves.
            if not is_interrupt(error):
                work.error = error
            raise
        return work.tenant

    def _add(self, key: TenantKey, work: _ExclusiveWork, handle: Handle) -> Tenant:
        entry = _OpenTenant(handle, Tenant(handle))
        self._services.renewer.watch(handle.lease, handle.on_renewal)
        with self._lock:
            # ROUTE-6: a drain that has begun would miss this handle, so the open is undone.
            self._check_serving()
            # No call lies between these two lines, so a signal handler cannot part them.
            self._open[key] = entry
            work.undo = []
        if handle.state is ENDED:
            handle.abandon()  # it ended before it was here to be removed
        return entry.tenant

    def remove(self, handle: Handle) -> None:
        """Drop a handle that has ended, unless the tenant has a newer one by now."""
        with self._lock:
            entry = self._open.get(handle.key)
            if entry and entry.handle is handle:
                self._places.discard(handle.key)
                del self._open[handle.key]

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
            if self._evict(deadline):
                continue
            if self._runtime.monotonic() >= deadline:
                raise BusyError(
                    f"all {settings.max_open} open tenants are in use; try again, or raise max_open"
                )
            self._runtime.sleep(_PLACE_POLL_S)

    def _evict(self, deadline: float) -> bool:
        """Hand off the idle tenant that was least recently used. Returns whether one went.

        STALL-1: one that needs the copy store goes only if no other can, and on another thread.
        """
        by_age = sorted(self.handles(), key=lambda handle: handle.last_used)
        for handle in filter(Handle.is_free_to_go, by_age):
            if handoff := handle.start_eviction():
                with suppress(TenureError):
                    handle.finish_handoff(handoff)
                return handle.state is ENDED
        for handle in by_age:
            if handoff := handle.start_eviction():
                self._services.handoffs.submit_or_refuse(handoff.run, handle)
                handoff.ends_within(min(_SLOW_EVICTION_S, deadline - self._runtime.monotonic()))
                return handle.state is ENDED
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

    def drain(self, end: Callable[[Handle, float], None]) -> None:
        """ROUTE-6, STALL-2: open no more tenants, and `end` every open one by the same deadline."""
        settings = self._services.settings
        deadline = self._runtime.monotonic() + settings.drain_timeout
        with self._lock:
            self._draining = True
            under_way, handles = list(self._exclusive.values()), self.handles()

        def attempt(handle: Handle) -> TenureError | None:
            try:
                end(handle, deadline)
            except TenureError as error:
                error.add_note(f"while handing off {handle.key.name}")
                return error
            return None

        # All refuse new work first, so that none becomes busy while it is queued as idle.
        for handle in handles:
            with suppress(BusyError):  # `end` reports a caller that would wait for itself
                handle.start_release(deadline)
        # If no thread can be started, this one runs them in order, so the idle ones come first.
        handles.sort(key=Handle.is_free_to_go, reverse=True)
        attempts = [Once(self._runtime, partial(attempt, handle)) for handle in handles]
        for handle, each in zip(handles, attempts):  # noqa: B905 (one is made from the other)
            self._services.handoffs.submit(each.run, handle.handoff_key())
        failures = [error for each in attempts if (error := each.collect(settings.handoff_wait()))]
        # An open that outlasts this wait gives its lease back by itself.
        for work in under_way:
            work.ended.wait(deadline - self._runtime.monotonic())
        if failures:
            failures[0].add_note(f"{len(failures)} of {len(handles)} handoffs failed")
            raise failures[0]

    def close(self) -> None:
        """Drain. No handle outlives this, even if the drain is interrupted."""
        with_cleanup(partial(self.drain, Handle.release_or_abandon), self.abandon)

    def abandon(self) -> None:
        """End every handle at once, and open no more. It is safe to repeat."""
        self._draining = True
        self._stop.set()
        for handle in self.handles():
            handle.abandon()

    def _check_serving(self) -> None:
        self._services.fork_guard.check()
        if self._draining:
            raise TenantClosedError("this router is drained or closed; use another replica")
