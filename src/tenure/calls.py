"""Calling a store, which may be anybody's code, and turning its failures into tenure's errors.

An *interrupt* is no failure. It is an exception that a signal handler raised, or one such as
`KeyboardInterrupt` that is no `Exception`, and it must reach the caller as itself (STALL-3). A
handler may raise any type, even an `OSError` such as `TimeoutError`. So code that catches a broad
type, to wrap it, retry or go on, first calls `is_interrupt` or `raise_if_interrupt`.
"""

import inspect
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import ParamSpec, TypeVar

from tenure.errors import LimitError, OutcomeUnknownError, StoreUnavailableError, TenureError

P = ParamSpec("P")
T = TypeVar("T")

_MAX_WRAPPERS = 16


def call_store(method: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """Call a store's method. Whatever goes wrong comes out as a `TenureError`."""
    try:
        return method(*args, **kwargs)
    except Exception as error:
        raise_if_interrupt(error)
        if isinstance(error, TenureError):
            raise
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
    """STALL-3: whether it must reach the caller as itself, whatever it has cut short."""
    return not isinstance(error, Exception) or _is_from_handler(error)


def raise_if_interrupt(error: BaseException) -> None:
    """Raise the interrupt that a library's `error` is, or that the library has wrapped in it.

    A driver takes a handler's `TimeoutError` for its socket's, and raises an error of its own.
    """
    # Innermost first, because urllib3 gives its wrapper the traceback of what it wraps.
    for each in reversed([*_unwrapped(error)]):
        if isinstance(each, KeyboardInterrupt) or _is_from_handler(each):
            raise each from each.__cause__  # without the wrapper, which may quote a password


def _unwrapped(error: BaseException) -> Iterator[BaseException]:
    """`error`, what it was raised in place of, and so on."""
    # One that a caller further out has caught is not wrapped. That caller is cleaning up after it.
    # This frame is left out: the cycle would keep every caller's locals until a collection.
    further_out = {frame for frame, _ in traceback.walk_stack(sys._getframe(1))} - {*_frames(error)}
    each: BaseException | None = error
    for _ in range(_MAX_WRAPPERS):
        if each is None or further_out.intersection(_frames(each)):
            return
        yield each
        each = each.__context__


def _is_from_handler(error: BaseException) -> bool:
    """A handler is known by its argument: it is called with the very frame that it interrupts."""
    frames = _frames(error)
    # That frame need not be the one just before, as a Cython driver adds made-up frames.
    return any(
        type(argument) is FrameType and argument in frames[:depth]
        for depth in range(1, len(frames))
        for argument in _arguments(frames[depth])
    )


def _arguments(frame: FrameType) -> list[object]:
    found = inspect.getargvalues(frame)
    starred = found.locals.get(found.varargs or "")
    return [*map(found.locals.get, found.args), *(starred if type(starred) is tuple else ())]


def _frames(error: BaseException) -> list[FrameType]:
    """The frames that it has passed, from the one that caught it to the one that raised it."""
    return [frame for frame, _ in traceback.walk_tb(error.__traceback__)]


@contextmanager
def suppress_failure(*kinds: type[Exception]) -> Iterator[None]:
    """`contextlib.suppress` for types that a signal handler may raise too. It keeps those."""
    try:
        yield
    except kinds as error:
        raise_if_interrupt(error)


def as_tenure_error(error: BaseException) -> TenureError:
    """Any error as a `TenureError`. A foreign error's text is left out, as it may quote a row."""
    if isinstance(error, TenureError):
        return error
    if isinstance(error, MemoryError):
        return LimitError("the process has run out of memory")
    return TenureError(f"unexpected {type(error).__name__}")


@contextmanager
def outcome_unknown(advice: str) -> Iterator[None]:
    """COPY-24: raise any failure as `OutcomeUnknownError`, as the step may have taken effect."""
    try:
        yield
    except Exception as error:
        if is_interrupt(error):
            raise
        raise OutcomeUnknownError(f"{advice}: {as_tenure_error(error)}") from error
