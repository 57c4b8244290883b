"""What the drill and a replica tell each other, over a private pair of pipes."""

import re
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path

from tenure.drill.history import CallKind, CallOutcome, LedgerTail

TENANTS = range(1, 5)
STORE_WAIT_S = 60.0
"""How long a store may be unavailable, as during a restart, before the drill gives up."""


def without_urls(text: str) -> str:
    """Remove URLs from a text, because a store's errors may quote its URL (DRILL-8)."""
    return re.sub(r"\w+://\S*", "(its URL)", text)


def id_of(tenant: int) -> str:
    return f"t-{tenant:032d}"


def tenant_of(lease_name: str) -> int:
    return int(lease_name.rpartition("-")[2])


@dataclass(frozen=True, slots=True, kw_only=True)
class ReplicaSetup:
    """The first message to a replica.

    It holds secrets, so it goes through the pipe and not on the command line (DRILL-8).
    """

    store: str = field(repr=False)
    copies: str = field(repr=False)
    key: bytes = field(repr=False)
    organization: str
    ttl: float
    workdir: Path


class LinkState(Enum):
    """The state of the simulated network between a replica and a store."""

    UP = "up"
    CUT = "cut"
    DELAYED = "delayed"
    LOSSY = "lossy"


@dataclass(frozen=True, slots=True, kw_only=True)
class Conditions:
    """The faults that a replica suffers until the next `Conditions`. The defaults mean none."""

    leases: LinkState = LinkState.UP
    copies: LinkState = LinkState.UP
    clock_rate: float = 1.0
    wall_offset_ms: int = 0


@dataclass(frozen=True, slots=True)
class CallRequest:
    """Asks a replica to make one call on a tenant."""

    number: int
    kind: CallKind
    tenant: int


@dataclass(frozen=True, slots=True)
class CallReply:
    """A replica's answer to the `CallRequest` with the same number."""

    number: int
    outcome: CallOutcome
    epoch: int = 0
    tail: LedgerTail = field(default_factory=LedgerTail)
    must_reopen: bool = False
    cause: str | None = None


@dataclass(frozen=True, slots=True)
class Ready:
    """A replica's answer to `ReplicaSetup` or `Conditions`, once it has applied them."""


@dataclass(frozen=True, slots=True)
class Granted:
    """Reports that the lease store has granted the replica a lease."""

    tenant: int
    epoch: int


@dataclass(frozen=True, slots=True)
class Releasing:
    """Reports that the replica is about to ask the lease store to free a lease."""

    tenant: int
    epoch: int


@dataclass(frozen=True, slots=True)
class ErrorReport:
    """Reports an error that no fault explains. The drill records it as an `Alarm`."""

    tenant: int | None
    text: str


ToReplica = ReplicaSetup | Conditions | CallRequest
FromReplica = CallReply | Ready | Granted | Releasing | ErrorReport
