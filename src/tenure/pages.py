"""What passes from the ledger to the copies: pages, and nothing of what they mean."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

Progress = Callable[[int, int], None]
"""A callback that takes the bytes done so far and the total bytes."""


class Changes(NamedTuple):
    """The pages, by number from 1, that whole commits wrote, and the ledger's size after them."""

    pages: dict[int, bytes]
    page_size: int
    page_count: int


class Image(NamedTuple):
    """A whole ledger as bytes, which do not change while they are read."""

    read: Callable[[int, int], bytes]
    """Takes a length and an offset, both in bytes and of whole pages, and gives those bytes."""
    page_size: int
    page_count: int


def no_progress(done: int, total: int) -> None:
    """A `Progress` that does nothing."""


class _CallbackFailed(BaseException):
    """Carries a callback's error out through tenure's own code.

    It is not an `Exception`, so no handler on the way mistakes it for a full disk or a damaged
    copy.
    """


@contextmanager
def user_progress(progress: Progress | None) -> Iterator[Progress]:
    """ROUTE-16: wrap a user's callback, so that its error comes out of this block unchanged."""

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
