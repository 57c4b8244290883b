"""The terms on which a lease is asked for, checked once."""

import math
from typing import NamedTuple

from tenure.errors import UsageError
from tenure.owners import new_owner_id

MIN_TTL_S = 0.1
MAX_TTL_S = 600.0
DEFAULT_TTL_S = 10.0
MIN_MARGIN_S = 0.001  # the store rounds its clock down to this
MAX_OWNER_BYTES = 255
MAX_ADDRESS_BYTES = 1024


class Terms(NamedTuple):
    """Who asks for a lease, for how many seconds, and how much earlier its fence falls."""

    owner: str
    address: str | None
    ttl: float
    margin: float

    def ttl_ms(self) -> int:
        # Rounded up: the store's term must not be shorter than the holder's.
        return math.ceil(self.ttl * 1000)


def make_terms(owner: str | None, address: str | None, ttl: float, margin: float | None) -> Terms:
    """Check the settings. By default the owner id is new, and `margin` is a fifth of `ttl`."""
    check_seconds("ttl", ttl, MIN_TTL_S, MAX_TTL_S)
    if margin is None:
        margin = ttl / 5
    check_seconds("margin", margin, MIN_MARGIN_S, MAX_TTL_S)
    if margin >= ttl:
        raise UsageError("margin must be less than ttl, or nothing could ever be acknowledged")
    if owner is None:
        owner = new_owner_id()
    _check_text("owner", owner, MAX_OWNER_BYTES)
    if address is not None:
        _check_text("address", address, MAX_ADDRESS_BYTES)
    return Terms(owner, address, ttl, margin)


def check_seconds(name: str, value: float, least: float, most: float) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float) or not least <= value <= most:
        raise UsageError(f"{name} must be a number of seconds from {least:g} to {most:g}")


def _check_text(name: str, value: str, most_bytes: int) -> None:
    printable = isinstance(value, str) and value.isprintable()
    if not printable or not 0 < len(value.encode()) <= most_bytes:
        raise UsageError(f"{name} must be printable text of 1 to {most_bytes} bytes")
