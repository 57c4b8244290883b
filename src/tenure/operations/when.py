"""How a point of a tenant's past is asked for, and how it is told."""

import re
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from tenure.errors import UsageError
from tenure.lease.rules import Position

When = str | tuple[int, int] | datetime | timedelta
"""A position, a time with its zone, an age, or the text of one of these."""

MAX_CHARS = 64

_POSITION = re.compile(r"(\d+):(\d+)", re.ASCII)
_AGE_PART = re.compile(r"(\d+(?:\.\d+)?)([smhd])", re.ASCII)
_AGE = re.compile(f"(?:{_AGE_PART.pattern})+", re.ASCII)
_UNIT_S = {"s": 1, "m": 60, "h": 3600, "d": 86_400}
_1970 = datetime(1970, 1, 1, tzinfo=UTC)
_MILLISECOND = timedelta(milliseconds=1)


@dataclass(frozen=True, slots=True)
class Point:
    """A flush or a snapshot, dated by its owner's clock."""

    position: Position
    time: datetime

    def __str__(self) -> str:
        return f"{position_text(self.position)} ({time_text(self.time)})"


def parse(when: When, now_ms: int) -> Position | int:
    """A position, or a time in milliseconds."""
    match _from_text(when) if isinstance(when, str) else when:
        case (int(epoch), int(sequence)):
            return Position(epoch, sequence)
        case timedelta() as age:
            return now_ms - age // _MILLISECOND
        case datetime() as time if time.utcoffset() is not None:
            return (time - _1970) // _MILLISECOND
        case datetime():
            # A guess would be hours off on a server that is not in the operator's zone.
            raise UsageError("the time needs its zone, such as Z or +02:00 at its end")
    raise UsageError(
        "a point is a position such as 3:17, a time such as 2031-05-04T09:30+02:00,"
        " or an age such as 15m or 1h30m"
    )


def _from_text(text: str) -> When | None:
    if len(text) > MAX_CHARS:
        return None
    if found := _POSITION.fullmatch(text):
        return int(found[1]), int(found[2])
    with suppress(ValueError, OverflowError):
        if _AGE.fullmatch(text):
            parts = _AGE_PART.findall(text)
            return timedelta(seconds=sum(float(count) * _UNIT_S[unit] for count, unit in parts))
        return datetime.fromisoformat(text)
    return None


def to_time(time_ms: int) -> datetime:
    return _1970 + time_ms * _MILLISECOND


def position_text(position: Position) -> str:
    return f"{position.epoch}:{position.sequence}"


def time_text(time: datetime) -> str:
    """In UTC, and exact, so that it can be given back as a point."""
    return time.astimezone(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
