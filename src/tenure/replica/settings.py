"""A router's settings, checked once when it is made (ROUTE-14)."""

import resource
import sys
from dataclasses import dataclass

from tenure.errors import UsageError
from tenure.lease.terms import check_seconds
from tenure.ledger.file import DESCRIPTORS_PER_LEDGER
from tenure.ledger.readers import DESCRIPTORS_PER_READER
from tenure.ledger.setup import ConnectionSetup
from tenure.replica.migrations import Migration
from tenure.waiting import STORE_WAIT_S

DEFAULT_RETAIN_S = 86_400
MAX_WAIT_S = 86_400
MAX_PERIOD_S = 100 * 365 * 86_400
MIN_PERIOD_S = 0.01
MIN_TIMEOUT_S = 0.001
MIN_LEDGER_BYTES = 1 << 16
USUAL_MAX_OPEN = 1000

_SPARE_DESCRIPTORS = 32


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The arguments of `Router` that every tenant goes by. docs/api.md explains each."""

    rpo: float
    snapshot_interval: float
    retain: float | None
    max_open: int
    idle_timeout: float
    busy_timeout: float
    drain_timeout: float
    max_ledger_bytes: int
    foreign_keys: bool
    migrations: tuple[Migration, ...]
    timeout: float | None
    connection_setup: ConnectionSetup

    def __post_init__(self) -> None:
        check_seconds("rpo", self.rpo, 0, MAX_WAIT_S)
        check_seconds("busy_timeout", self.busy_timeout, 0, MAX_WAIT_S)
        check_seconds("drain_timeout", self.drain_timeout, 0, MAX_WAIT_S)
        check_seconds("snapshot_interval", self.snapshot_interval, MIN_PERIOD_S, MAX_PERIOD_S)
        check_seconds("idle_timeout", self.idle_timeout, MIN_PERIOD_S, MAX_PERIOD_S)
        if self.timeout is not None:
            check_timeout(self.timeout)
        if self.retain is not None:
            check_seconds("retain", self.retain, 0, MAX_PERIOD_S)
        _check_count("max_open", self.max_open, 1)
        _check_count("max_ledger_bytes", self.max_ledger_bytes, MIN_LEDGER_BYTES)
        if not isinstance(self.foreign_keys, bool):
            raise UsageError("foreign_keys must be True or False")

    def handoff_wait(self) -> float:
        """How long one waits for a handoff that somebody else runs."""
        return self.drain_timeout + STORE_WAIT_S


def check_timeout(timeout: float) -> float:
    # 0 is refused, because it means "no limit" to some and "do not wait" to others.
    check_seconds("timeout", timeout, MIN_TIMEOUT_S, MAX_WAIT_S)
    return timeout


def usual_max_open() -> int:
    """The default `max_open`, lowered if need be to use at most 3/4 of the file descriptors."""
    fitting = (_max_descriptors() * 3 // 4 - _SPARE_DESCRIPTORS) // DESCRIPTORS_PER_LEDGER
    return max(1, min(USUAL_MAX_OPEN, fitting))


def spare_readers() -> int:
    """READ-4: how many readers fit in 1/8 of the file descriptors, beside each ledger's first."""
    return _max_descriptors() // 8 // DESCRIPTORS_PER_READER


def _max_descriptors() -> int:
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return sys.maxsize if limit == resource.RLIM_INFINITY else limit


def _check_count(name: str, value: int, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise UsageError(f"{name} must be a whole number, at least {least}")
