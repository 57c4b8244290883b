"""ROUTE-8: when an open tenant's snapshots are taken, one at a time and beside its commits."""

import math
from collections.abc import Callable
from contextlib import suppress

from tenure.copies.keeper import Keeper
from tenure.copies.log import Log
from tenure.errors import BusyError, TenureError
from tenure.ledger.file import Ledger
from tenure.replica.door import Door
from tenure.replica.services import Chore, Services
from tenure.waiting import PATIENCE_S, Turn

RETRY_S = 5.0


class Snapshots:
    def __init__(
        self,
        services: Services,
        door: Door,
        ledger: Ledger,
        log: Log,
        keeper: Keeper,
        report: Callable[[TenureError | None], None],
    ) -> None:
        self._settings = services.settings
        self._runtime = services.runtime
        self._door = door
        self._ledger = ledger
        self._log = log
        self._keeper = keeper
        self._report = report
        self._turn = Turn(self._runtime)
        self._chore = Chore(self._runtime, services.snapshots, self._take_if_free)
        self._retry_at = -math.inf

    def take(self) -> None:
        """Take one now, after any that is under way."""
        self._door.refuse_own_wait(blocking=True)
        if not self._turn.take(PATIENCE_S):
            raise BusyError("an earlier snapshot of this tenant is still under way; try again")
        try:
            self._take()
        finally:
            self._turn.give()

    def tend(self) -> None:
        if self._is_due():
            self._chore.request()

    def finish(self) -> None:
        """Wait for one under way, take one if it is due, and keep the turn so that none follows."""
        if self._turn.take(PATIENCE_S) and self._is_due():
            with suppress(TenureError):  # the log holds every write without it
                self._take()

    def _take_if_free(self) -> None:
        if self._turn.try_take():
            try:
                if self._is_due():
                    self._take()
            finally:
                self._turn.give()

    def _is_due(self) -> bool:
        if self._ledger.engine.stopped or self._runtime.monotonic() < self._retry_at:
            return False
        interval = self._settings.snapshot_interval
        return self._keeper.is_due(self._log.logged_bytes, self._ledger.size_bytes, interval)

    def _take(self) -> None:
        try:
            self._store()
            self._keeper.prune()
        except TenureError as error:
            pause = min(RETRY_S, self._settings.snapshot_interval)
            self._retry_at = self._runtime.monotonic() + pause
            self._report(error)
            raise
        self._report(None)

    def _store(self) -> None:
        self._door.take_turn(self._settings.busy_timeout)
        try:
            image = self._ledger.pin()
            cut = self._log.cut()
        finally:
            self._door.give_turn()
        try:
            self._log.flush(cut.position.sequence, self._log.failure)
            self._keeper.store(cut, image)
        finally:
            self._ledger.unpin()
