"""What happens to tenants, told to a listener that can neither break nor delay the router."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal

from tenure.ids import TenantKey
from tenure.runtime import Runtime
from tenure.waiting import Pool

MAX_WAITING_EVENTS = 100_000

_CLOSE_WAIT_S = 2.0
_log = logging.getLogger("tenure")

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


class Dispatcher:
    """Calls the listener with one event at a time, in order, on a task of its own."""

    def __init__(self, runtime: Runtime, listener: Callable[[Event], object] | None) -> None:
        self._runtime = runtime
        self._listener = listener
        self._pool = Pool(runtime, 1)
        self._dropping = False

    def emit(
        self,
        kind: EventKind,
        key: TenantKey,
        epoch: int,
        error: Exception | None = None,
        skipped: tuple[str, ...] = (),
    ) -> None:
        if self._listener is None:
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
        self._pool.submit(partial(_tell, self._listener, event))

    def close(self) -> None:
        """Give the listener a moment to hear the last events."""
        if self._listener is not None:
            heard = self._runtime.signal()
            self._pool.submit(heard.set)
            self._pool.close()
            heard.wait(_CLOSE_WAIT_S)


def _tell(listener: Callable[[Event], object], event: Event) -> None:
    try:
        listener(event)
    except BaseException as error:
        _log.warning("on_event raised %s at the event %s", type(error).__name__, event.kind)
