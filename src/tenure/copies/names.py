"""The names of a tenant's objects, relative to its prefix (spec/format.md).

A name gives the object's kind and position, so a restore or a deletion is planned from a listing.
"""

import re
from enum import IntEnum
from itertools import compress
from typing import NamedTuple

from tenure.lease.rules import ORIGIN, Position

# A reader of format 1 takes this for a merge past every watermark. So it reports no lost segments,
# and goes on to the base, which it refuses by its version.
_NOTICE = "-".join(["merge", "9" * 16, *["0" * 16] * 3])
_NAME = re.compile(
    rf"e(?P<epoch>\d{{16}})/(?:(?P<base>base)|(?P<notice>{_NOTICE})"
    r"|(?P<marker>archive-[0-9a-f]{32})"
    r"|pack-(?P<pack>\d{16})-(?P<first>\d{16})"
    r"|(?:segment-(?P<segment>\d{16})|snapshot-(?P<snapshot>\d{16})-(?P<time>\d{16})"
    r"|merge-(?P<merge>\d{16})-\d{16}-(?P<parent_epoch>\d{16})-(?P<parent_sequence>\d{16}))"
    r"(?P<chunk>\.\d{6})?|.*)",
    re.ASCII | re.DOTALL,
)


class Kind(IntEnum):
    """The kinds of object, in the order in which they are deleted.

    Each goes before what it depends on, so a deletion that stops halfway leaves nothing dangling.
    The bases go first of all, because they hold the data key.
    """

    BASE = 1
    SNAPSHOT = 2
    MERGE = 3
    """Only format 1 has these."""
    PACK = 4
    SEGMENT = 5
    UNKNOWN = 6
    NOTICE = 7
    MARKER = 8


class ObjectName(NamedTuple):
    """A parsed name. These sort by kind and then by position, which is the order of deletion."""

    kind: Kind
    position: Position
    name: str
    time_ms: int
    """A snapshot's time. It is 0 for the other kinds."""
    is_chunk: bool
    parent: Position = ORIGIN
    """For a merge or a pack, the position just before the first segment that it spans."""


def base_name(epoch: int) -> str:
    return f"e{epoch:016}/base"


def segment_name(position: Position) -> str:
    return f"e{position.epoch:016}/segment-{position.sequence:016}"


def snapshot_name(position: Position, time_ms: int) -> str:
    return f"e{position.epoch:016}/snapshot-{position.sequence:016}-{time_ms:016}"


def pack_name(last: Position, first: int) -> str:
    return f"e{last.epoch:016}/pack-{last.sequence:016}-{first:016}"


def notice_name(epoch: int) -> str:
    return f"e{epoch:016}/{_NOTICE}"


def marker_name(epoch: int, archive_id: str) -> str:
    return f"e{epoch:016}/archive-{archive_id}"


def archive_id_in(marker: ObjectName) -> str:
    return marker.name.removeprefix(marker_name(marker.position.epoch, ""))


def manifest_of(name: str) -> str:
    """The name itself, unless it is a chunk's."""
    return name.partition(".")[0]


def chunk_name(manifest: str, number: int) -> str:
    return f"{manifest}.{number:06}"


def parse(name: str) -> ObjectName | None:
    """None for a name under no epoch's prefix. Any other unfamiliar name is `Kind.UNKNOWN`."""
    found = _NAME.fullmatch(name)
    if not found:
        return None
    epoch, base, notice, marker, pack, first, segment, snapshot, time_ms, merge, *parent, chunk = (
        found.groups()
    )
    position = Position(int(epoch), int(segment or pack or snapshot or merge or 0))
    if pack:
        return ObjectName(Kind.PACK, position, name, 0, False, Position(int(epoch), int(first) - 1))
    if merge:
        return ObjectName(Kind.MERGE, position, name, 0, bool(chunk), Position(*map(int, parent)))
    parts = segment, snapshot, base, notice, marker
    kinds = Kind.SEGMENT, Kind.SNAPSHOT, Kind.BASE, Kind.NOTICE, Kind.MARKER
    kind = next(compress(kinds, parts), Kind.UNKNOWN)
    return ObjectName(kind, position, name, int(time_ms or 0), bool(chunk))
