"""What passes from the ledger to the copies: pages, and nothing of what they mean."""

import os
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import reduce
from itertools import chain, count
from operator import xor
from typing import NamedTuple

from xxhash import xxh3_64_intdigest

Progress = Callable[[int, int], None]
"""A callback that takes the bytes done so far and the total bytes."""

_READ_BYTES = 1 << 20


class Changes(NamedTuple):
    """The pages, by number from 1, that whole commits wrote, and the ledger's size after them."""

    pages: dict[int, bytes]
    page_size: int
    page_count: int
    checksum: int
    """Of the whole ledger after them."""
    previous: dict[int, bytes]
    """What some of those pages held before. These are stored as differences (COPY-26)."""


class Image(NamedTuple):
    """A whole ledger as bytes, which do not change while they are read."""

    read: Callable[[int, int], bytes]
    """Takes a length and an offset, both in bytes and of whole pages, and gives those bytes."""
    page_size: int
    page_count: int
    checksum: int
    """What the pages are expected to give."""


page_checksum: Callable[[bytes, int], int] = xxh3_64_intdigest
"""Of a page and its number. A ledger's checksum is the XOR of these, so a commit can take a page
out and put another in (COPY-27)."""


def run_checksum(first_page: int, pages: bytes, page_size: int) -> int:
    """The share of the ledger's checksum that these consecutive pages have."""
    # With no Python code for each page, as every restore and snapshot passes all of them.
    each = chain.from_iterable(struct.iter_unpack(f"{page_size}s", pages))
    return reduce(xor, map(page_checksum, each, count(first_page)), 0)


def file_checksum(descriptor: int, page_size: int, page_count: int) -> int:
    checksum, size = 0, page_size * page_count
    for offset in range(0, size, _READ_BYTES):
        pages = os.pread(descriptor, min(_READ_BYTES, size - offset), offset)
        checksum ^= run_checksum(offset // page_size + 1, pages, page_size)
    return checksum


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
