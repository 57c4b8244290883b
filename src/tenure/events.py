"""What happens to tenants, told to the log and a listener, which cannot delay the router."""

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
# Or a program that has not set logging up would get each failure on stderr as well.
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
]


@dataclass(frozen=True, slots=True, kw_only=True)
class Event:
    kind: EventKind
    organization: str
    tenant_id: str
    epoch: int
    error: str | None = None
    """The cause, where something failed."""
    skipped: tuple[str, ...] = ()
    """Of `restored`: the damaged snapshots that were passed over."""


class Watcher(Protocol):
    """Measures. It is called where things happen, so it must neither wait nor raise."""

    def happened(self, kind: EventKind, key: TenantKey) -> None: ...

    def flushed(self, committed_at: float, began_at: float) -> None:
        """A segment is stored and confirmed. The times are of its first commit and its flush."""


class Dispatcher:
    """Logs one event at a time and calls the listener with it, in order, on a task of its own."""

    def __init__(self, runtime: Runtime, listener: Callable[[Event], object] | None) -> None:
        self._runtime = runtime
        self._listener = listener
        self._pool = Pool(runtime, 1)
        self._dropping = False
        self._has_told = False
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
        self._has_told = True
        self._pool.submit(partial(_tell, self._listener, event, level))

    def close(self) -> None:
        """Give the listener a moment to hear the last events."""
        if self._has_told:
            heard = self._runtime.signal()
            self._pool.submit(heard.set)
            self._pool.close()
            heard.wait(_CLOSE_WAIT_S)


def _level(kind: EventKind, went_wrong: bool) -> int:
    if went_wrong:
        return logging.WARNING
    return logging.DEBUG if kind == "renewed" else logging.INFO


def _tell(listener: Callable[[Event], object] | None, event: Event, level: int) -> None:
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
