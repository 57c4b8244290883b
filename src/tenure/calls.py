"""Calling a store, which may be anybody's code and may fail in any way."""

from collections.abc import Callable
from typing import ParamSpec, TypeVar

from tenure.errors import LimitError, StoreUnavailableError, TenureError

P = ParamSpec("P")
T = TypeVar("T")


def call_store(method: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """Call a store's method. Whatever goes wrong comes out as a `TenureError`."""
    try:
        return method(*args, **kwargs)
    except TenureError:
        raise
    except Exception as error:
        # Only the type: a driver's message may quote a password.
        raise StoreUnavailableError(
            f"a store failed with {type(error).__name__}; check that it is up, and try again"
        ) from error


def call_store_retrying(method: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """`call_store`, and once more if no answer came. For calls that are safe to repeat."""
    try:
        return call_store(method, *args, **kwargs)
    except StoreUnavailableError:
        return call_store(method, *args, **kwargs)


def as_tenure_error(error: BaseException) -> TenureError:
    """Itself, or one that stands for it and gives only its type: its text could quote a row."""
    if isinstance(error, TenureError):
        return error
    if isinstance(error, MemoryError):
        return LimitError("the process has run out of memory")
    return TenureError(f"unexpected {type(error).__name__}")
