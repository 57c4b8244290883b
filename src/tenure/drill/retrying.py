"""Riding out a store that is away for a while, or a lease that has yet to run out."""

from collections.abc import Callable
from typing import TypeVar

from tenure import (
    BusyError,
    FencedError,
    LeaseHeldError,
    OutcomeUnknownError,
    Runtime,
    StoreUnavailableError,
)

T = TypeVar("T")

REFUSALS = FencedError, LeaseHeldError, StoreUnavailableError, BusyError
"""The errors that a fault explains, and that promise that nothing was applied."""

_PAUSE_S = 0.1


def persist(runtime: Runtime, limit_s: float, attempt: Callable[[], T]) -> T:
    deadline = runtime.monotonic() + limit_s
    while True:
        try:
            return attempt()
        except (*REFUSALS, OutcomeUnknownError):
            if runtime.monotonic() >= deadline:
                raise
        runtime.sleep(_PAUSE_S)
