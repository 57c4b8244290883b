"""What passes from the ledger to the copies: pages, and nothing of what they mean."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

Progress = Callable[[int, int], None]
"""Told the bytes done so far, and the bytes in all."""


class Changes(NamedTuple):
    """The pages, by number from 1, that whole commits wrote, and the ledger's size after them."""

    pages: dict[int, bytes]
    page_size: int
    page_count: int


class Image(NamedTuple):
    """A whole ledger that stands still while it is read."""

    read: Callable[[int, int], bytes]
    """Takes a length and an offset, and gives exactly that many bytes."""
    page_size: int
    page_count: int


def no_progress(done: int, total: int) -> None:
    """For callers that do not watch."""


class _CallbackFailed(BaseException):
    """Not an `Exception`, so that nothing on the way takes it for a full disk or a damaged copy."""


@contextmanager
def user_progress(progress: Progress | None) -> Iterator[Progress]:
    """ROUTE-16: a user's callback, whose error leaves this block as itself."""

    def call(done: int, total: int) -> None:
        try:
            if progress is not None:
                progress(done, total)
        except Exception as error:
            raise _CallbackFailed(error) from None

    try:
        yield call
    except _CallbackFailed as failed:
        [error] = failed.args
        raise error from error.__cause__
