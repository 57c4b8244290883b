"""Calling a store, which may be anybody's code, and turning its failures into tenure's errors."""

import inspect
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import pairwise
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


def is_interrupt(error: BaseException) -> bool:
    """STALL-3: whether it must reach the caller as itself, like Ctrl-C, whatever it has cut short.

    That holds for any exception of a signal handler. A handler is known by its argument: it is
    called with the very frame that it interrupts.
    """
    if not isinstance(error, Exception):
        return True
    for (caller, _), (frame, _) in pairwise(traceback.walk_tb(error.__traceback__)):
        arguments = inspect.getargvalues(frame)
        named = [arguments.locals.get(name) for name in arguments.args]
        starred = arguments.locals.get(arguments.varargs or "")
        if any(each is caller for each in [*named, *(starred if type(starred) is tuple else ())]):
            return True
    return False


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
