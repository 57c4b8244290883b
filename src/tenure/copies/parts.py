"""Segments and snapshots, as a manifest and the chunks before it, before sealing."""

import struct
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from tenure.lease.rules import Position
from tenure.pages import Changes, Image

PART_BYTES = 1 << 20
"""Of pages, in one object. It bounds the memory of a snapshot or a restore."""

_HEADER = struct.Struct(">QQQIII")
_RUN = struct.Struct(">II")


class Header(NamedTuple):
    """The same in every part of one copy."""

    parent: Position
    time_ms: int
    page_size: int
    page_count: int


class Part(NamedTuple):
    header: Header
    number: int
    """Of a manifest, this is also the count of its chunks."""
    runs: list[tuple[int, memoryview]]
    """Each is a first page number and consecutive pages."""


def of_changes(changes: Changes) -> list[bytes]:
    """The bodies of a segment's parts."""
    # A later commit may have cut off pages that an earlier one wrote.
    pages = [item for item in changes.pages.items() if item[0] <= changes.page_count]
    step = PART_BYTES // changes.page_size
    return [
        b"".join(_run(*page) for page in pages[start : start + step])
        for start in range(0, len(pages), step)
    ]


def of_image(image: Image) -> tuple[int, Iterator[bytes]]:
    """How many parts a snapshot has, and their bodies, each read when it is asked for."""
    size = image.page_size * image.page_count
    offsets = range(0, size, PART_BYTES)
    return len(offsets), (
        _run(offset // image.page_size + 1, image.read(min(PART_BYTES, size - offset), offset))
        for offset in offsets
    )


def of_pages(image: Image, numbers: Iterable[int]) -> tuple[int, Iterator[bytes]]:
    """The same for a merge, which holds only these pages."""
    size, step = image.page_size, PART_BYTES // image.page_size
    kept = sorted(number for number in numbers if number <= image.page_count)
    starts = range(0, len(kept), step)
    return len(starts), (
        b"".join(_run(n, image.read(size, (n - 1) * size)) for n in kept[start : start + step])
        for start in starts
    )


def encode(header: Header, number: int, body: bytes) -> bytes:
    return _HEADER.pack(*header.parent, *header[1:], number) + body


def decode(content: bytes) -> Part:
    epoch, sequence, time_ms, page_size, page_count, number = _HEADER.unpack_from(content)
    runs = []
    rest = memoryview(content)[_HEADER.size :]
    while rest:
        first_page, length = _RUN.unpack_from(rest)
        rest = rest[_RUN.size :]
        runs.append((first_page, rest[:length]))
        rest = rest[length:]
    return Part(Header(Position(epoch, sequence), time_ms, page_size, page_count), number, runs)


def _run(first_page: int, pages: bytes) -> bytes:
    return _RUN.pack(first_page, len(pages)) + pages
