"""Every decision about a lease, as pure functions. The stores call these, and z3 proves them.

The proofs run this very code on symbolic values, so it compares with `==` and `<` only:
`is None`, `isinstance` and `type()` would be silently wrong there.
"""

from dataclasses import dataclass, replace
from enum import Enum
from typing import NamedTuple


class Position(NamedTuple):
    """A point in a tenant's history. Positions are ordered by epoch, then sequence."""

    epoch: int
    sequence: int


ORIGIN = Position(0, 0)


@dataclass(frozen=True, slots=True)
class LeaseRecord:
    """One tenant's row. The defaults stand for a tenant that has none yet."""

    epoch: int = 0
    owner: str | None = None
    address: str | None = None
    expires_ms: int = 0
    floor: int = 0
    watermark: Position = ORIGIN


class Holder(NamedTuple):
    """Who claims a lease, and from which grant."""

    owner: str
    epoch: int


class Refusal(Enum):
    """Why a rule said no: the lease is still live, is not this holder's, or has run out."""

    HELD = "held"
    SUPERSEDED = "superseded"
    EXPIRED = "expired"


def has_expired(lease: LeaseRecord, now_ms: int) -> bool:
    """LEASE-2. A lease that was released, or never granted, expired at time 0."""
    return lease.expires_ms <= now_ms


def is_held_by(lease: LeaseRecord, holder: Holder) -> bool:
    """HOLD-8: the test of a confirm. No clock is involved."""
    return lease.owner == holder.owner and lease.epoch == holder.epoch


def exists(lease: LeaseRecord) -> bool:
    """LEASE-10: whether the tenant exists. A watermark at or below the floor is a forgotten one."""
    return lease.watermark.epoch > lease.floor


def acquire(
    lease: LeaseRecord, owner: str, address: str | None, now_ms: int, ttl_ms: int
) -> LeaseRecord | Refusal:
    """LEASE-3: anyone takes a lease that is over, in the next epoch."""
    if not has_expired(lease, now_ms):
        return Refusal.HELD
    return replace(
        lease, epoch=lease.epoch + 1, owner=owner, address=address, expires_ms=now_ms + ttl_ms
    )


def renew(
    lease: LeaseRecord, holder: Holder, watermark: Position, now_ms: int, ttl_ms: int
) -> LeaseRecord | Refusal:
    """LEASE-4: only the live holder renews, and the epoch stays."""
    if not is_held_by(lease, holder):
        return Refusal.SUPERSEDED
    if has_expired(lease, now_ms):
        return Refusal.EXPIRED
    # A store clock that steps back must not shorten a promise already made.
    expires_ms = max(lease.expires_ms, now_ms + ttl_ms)
    return replace(lease, expires_ms=expires_ms, watermark=max(lease.watermark, watermark))


def release(lease: LeaseRecord, holder: Holder, watermark: Position) -> LeaseRecord | Refusal:
    """LEASE-5: only the holder frees the lease, live or not, and the epoch stays."""
    if not is_held_by(lease, holder):
        return Refusal.SUPERSEDED
    return replace(
        lease, owner=None, address=None, expires_ms=0, watermark=max(lease.watermark, watermark)
    )


def mark_forgotten(lease: LeaseRecord, holder: Holder, now_ms: int) -> LeaseRecord | Refusal:
    """LEASE-6: only the live holder raises the floor, to its own epoch."""
    if not is_held_by(lease, holder):
        return Refusal.SUPERSEDED
    if has_expired(lease, now_ms):
        return Refusal.EXPIRED
    return replace(lease, floor=lease.epoch)


def fence_deadline(sent_at: float, ttl: float, margin: float) -> float:
    """HOLD-1: it counts from when the request was sent, as the store's term starts no earlier."""
    return sent_at + ttl - margin


def is_inside_fence(now: float, deadline: float) -> bool:
    """HOLD-1: both times are on the holder's own clock."""
    return now < deadline
