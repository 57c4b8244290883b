"""What the SQLite and SQL server stores share: the layout of a lease row, and the format check."""

import secrets
from collections.abc import Iterable, Sequence
from typing import Any

from tenure.errors import StoreMismatchError
from tenure.lease.rules import LeaseRecord, Position

FORMAT = "1"
COLUMNS = "name, epoch, owner, address, expires_ms, floor, watermark_epoch, watermark_sequence"

_ID_BYTES = 16


def new_identity() -> str:
    return secrets.token_hex(_ID_BYTES)


def to_row(name: str, lease: LeaseRecord) -> tuple[object, ...]:
    fields = lease.epoch, lease.owner, lease.address, lease.expires_ms, lease.floor
    return name, *fields, *lease.watermark


def from_row(row: Sequence[Any]) -> tuple[str, LeaseRecord]:
    name, epoch, owner, address, expires_ms, floor, *watermark = row
    return name, LeaseRecord(epoch, owner, address, expires_ms, floor, Position(*watermark))


def in_order(names: Sequence[str], rows: Iterable[Sequence[Any]]) -> list[LeaseRecord]:
    """Return the lease of each name. `rows` may be in any order, and a missing row is blank."""
    found = dict(map(from_row, rows))
    return [found.get(name) or LeaseRecord() for name in names]


def name_range(prefix: str) -> tuple[str, str]:
    """Return bounds that hold exactly the ASCII names with this prefix. LIKE would need escapes."""
    return prefix, prefix + "\x7f"


def check_format(found: str) -> None:
    if found != FORMAT:
        raise StoreMismatchError(
            f"the store is in format {found!r}, and this tenure reads {FORMAT}; upgrade tenure"
        )
