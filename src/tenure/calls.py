"""Calling a store, which may be anybody's code, and turning its failures into tenure's errors."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import ParamSpec, TypeVar

from tenure.errors import LimitError, OutcomeUnknownError, StoreUnavailableError, TenureError

P = ParamSpec("P")
T = TypeVar("T")


def call_store(method: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """Call a store's method. Whatever goes wrong comes out as a `TenureError`."""
    try:
        return method(*args, **kwargs)
    except TenureError:
        raise
    except Exception as error:
        # Name only the error's type, because a driver's message may quote a password.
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
    """Any error as a `TenureError`. A foreign error's text is left out, as it may quote a row."""
    if isinstance(error, TenureError):
        return error
    if isinstance(error, MemoryError):
        return LimitError("the process has run out of memory")
    return TenureError(f"unexpected {type(error).__name__}")


@contextmanager
def outcome_unknown(advice: str) -> Iterator[None]:
    """COPY-24: raise any error as `OutcomeUnknownError`, as the step may have taken effect."""
    try:
        yield
    except Exception as error:
        raise OutcomeUnknownError(f"{advice}: {as_tenure_error(error)}") from error
