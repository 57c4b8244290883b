"""The names of a tenant's objects, relative to its prefix."""

import re
from enum import IntEnum
from typing import NamedTuple

from tenure.lease.rules import ORIGIN, Position

_NAME = re.compile(
    r"e(?P<epoch>\d{16})/(?:(?P<base>base)"
    r"|(?:segment-(?P<segment>\d{16})|snapshot-(?P<snapshot>\d{16})-(?P<time>\d{16})"
    r"|merge-(?P<merge>\d{16})-\d{16}-(?P<parent_epoch>\d{16})-(?P<parent_sequence>\d{16}))"
    r"(?P<chunk>\.\d{6})?|.*)",
    re.ASCII | re.DOTALL,
)


class Kind(IntEnum):
    """In the order of deletion: whatever is still listed then has what it depends on."""

    BASE = 1
    SNAPSHOT = 2
    MERGE = 3
    SEGMENT = 4
    UNKNOWN = 5


class ObjectName(NamedTuple):
    """What an object's name says of it."""

    kind: Kind
    position: Position
    name: str
    time_ms: int
    is_chunk: bool
    parent: Position = ORIGIN
    """Of a merge, the segment before its first."""


def base_name(epoch: int) -> str:
    return f"e{epoch:016}/base"


def segment_name(position: Position) -> str:
    return f"e{position.epoch:016}/segment-{position.sequence:016}"


def snapshot_name(position: Position, time_ms: int) -> str:
    return f"e{position.epoch:016}/snapshot-{position.sequence:016}-{time_ms:016}"


def merge_name(position: Position, time_ms: int, parent: Position) -> str:
    after = f"{parent.epoch:016}-{parent.sequence:016}"
    return f"e{position.epoch:016}/merge-{position.sequence:016}-{time_ms:016}-{after}"


def chunk_name(manifest: str, number: int) -> str:
    return f"{manifest}.{number:06}"


def parse(name: str) -> ObjectName | None:
    """None if the name lies in no epoch."""
    found = _NAME.fullmatch(name)
    if not found:
        return None
    epoch, base, segment, snapshot, time_ms, merge, *parent, chunk = found.groups()
    if merge:
        position = Position(int(epoch), int(merge))
        return ObjectName(Kind.MERGE, position, name, 0, bool(chunk), Position(*map(int, parent)))
    kinds = (base, Kind.BASE), (segment, Kind.SEGMENT), (snapshot, Kind.SNAPSHOT)
    kind = next((kind for part, kind in kinds if part), Kind.UNKNOWN)
    position = Position(int(epoch), int(segment or snapshot or 0))
    return ObjectName(kind, position, name, int(time_ms or 0), bool(chunk))
