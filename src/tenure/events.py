"""Events: what happens to tenants, reported to `logging` and to the user's `on_event` listener.

Both are called from a background task, so a slow listener or log handler delays no tenant.
"""

import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Literal, Protocol

from tenure.ids import TenantKey
from tenure.runtime import Runtime
from tenure.waiting import Pool

MAX_WAITING_EVENTS = 100_000

_CLOSE_WAIT_S = 2.0
_log = logging.getLogger("tenure")
_event_log = logging.getLogger(__name__)
# Without a handler, a program that has not set up logging would get each failure on stderr.
_event_log.addHandler(logging.NullHandler())

EventKind = Literal[
    "acquired",
    "restored",
    "renewed",
    "renew_failed",
    "flush_failed",
    "snapshot",
    "snapshot_failed",
    "lost",
    "drain_timeout",
    "released",
    "release_failed",
    "forgotten",
    "checksum_mismatch",
    "converted",
]


@dataclass(frozen=True, slots=True, kw_only=True)
class Event:
    """One thing that happened to a tenant, as `on_event` receives it."""

    kind: EventKind
    organization: str
    tenant_id: str
    epoch: int
    error: str | None = None
    """The cause, where something failed."""
    skipped: tuple[str, ...] = ()
    """For `restored`, the names of the damaged snapshots that the restore fell back past."""


class Watcher(Protocol):
    """Collects metrics. It runs on the thread that reports, so it must neither wait nor raise."""

    def happened(self, kind: EventKind, key: TenantKey) -> None: ...

    def flushed(self, committed_at: float, began_at: float) -> None:
        """A segment is flushed. The times are of its first commit and of its flush's start."""


class Dispatcher:
    """Logs one event at a time and calls the listener with it, in order, on a task of its own."""

    def __init__(self, runtime: Runtime, listener: Callable[[Event], object] | None) -> None:
        self._runtime = runtime
        self._listener = listener
        self._pool = Pool(runtime, 1)
        self._dropping = False
        self._has_queued = False
        self.watchers: tuple[Watcher, ...] = ()

    def flushed(self, committed_at: float, began_at: float) -> None:
        for watcher in self.watchers:
            watcher.flushed(committed_at, began_at)

    def emit(
        self,
        kind: EventKind,
        key: TenantKey,
        epoch: int,
        error: Exception | None = None,
        skipped: tuple[str, ...] = (),
    ) -> None:
        """Tell the watchers now, and queue the event, or drop it if the queue is full."""
        for watcher in self.watchers:
            watcher.happened(kind, key)
        level = _level(kind, bool(error or skipped))
        if self._listener is None and not _event_log.isEnabledFor(level):
            return
        was_dropping, self._dropping = self._dropping, self._pool.backlog() >= MAX_WAITING_EVENTS
        if self._dropping:
            if not was_dropping:
                _log.warning("on_event is too slow, so events are being dropped")
            return
        event = Event(
            kind=kind,
            organization=key.organization,
            tenant_id=key.tenant_id,
            epoch=epoch,
            error=None if error is None else f"{type(error).__name__}: {error}",
            skipped=skipped,
        )
        self._has_queued = True
        self._pool.submit(partial(_deliver, self._listener, event, level))

    def close(self) -> None:
        """Give the listener a moment to hear the last events."""
        if self._has_queued:
            heard = self._runtime.signal()
            self._pool.submit(heard.set)
            self._pool.close()
            heard.wait(_CLOSE_WAIT_S)


def _level(kind: EventKind, went_wrong: bool) -> int:
    if went_wrong:
        return logging.WARNING
    return logging.DEBUG if kind == "renewed" else logging.INFO


def _deliver(listener: Callable[[Event], object] | None, event: Event, level: int) -> None:
    """Log the event, and then call the listener. A failure of either is contained."""
    detail = event.error or (event.skipped and f"passed over {', '.join(event.skipped)}")
    ids = event.organization, event.tenant_id, event.epoch
    with suppress(Exception):  # a handler's failure must not cost the listener its event
        told = event.kind, *ids, f": {detail}" if detail else ""
        _event_log.log(level, "%s %s/%s in epoch %d%s", *told, extra={"event": event})
    try:
        if listener is not None:
            listener(event)
    except BaseException as error:
        _log.warning("on_event raised %s at the event %s", type(error).__name__, event.kind)
