"""What the drill and a replica tell each other, over a private pair of pipes."""

import re
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path
from typing import NamedTuple

from tenure.drill.history import CallKind, CallOutcome, LedgerTail


def without_urls(text: str) -> str:
    """Remove URLs from a text, because a store's errors may quote its URL (DRILL-8)."""
    return re.sub(r"\w+://\S*", "(its URL)", text)


@dataclass(frozen=True, slots=True, kw_only=True)
class ReplicaSetup:
    """The first message to a replica.

    It holds secrets, so it goes through the pipe and not on the command line (DRILL-8).
    """

    store: str = field(repr=False)
    copies: str = field(repr=False)
    archive: str | None = field(repr=False)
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
    """The link to the copy store, and to the archive."""
    clock_rate: float = 1.0
    wall_offset_ms: int = 0


class CallRequest(NamedTuple):
    """Asks a replica to make one call on a tenant."""

    number: int
    kind: CallKind
    tenant: int
    is_remote: bool = False


class CallReply(NamedTuple):
    """A replica's answer to the `CallRequest` with the same number."""

    number: int
    outcome: CallOutcome
    epoch: int = 0
    tail: LedgerTail = LedgerTail()
    must_reopen: bool = False
    cause: str | None = None


@dataclass(frozen=True, slots=True)
class Ready:
    """A replica's answer to `ReplicaSetup` or `Conditions`, once it has applied them."""


class Granted(NamedTuple):
    """Reports that the lease store has granted the replica a lease."""

    tenant: int
    epoch: int


class Releasing(NamedTuple):
    """Reports that the replica is about to ask the lease store to free a lease."""

    tenant: int
    epoch: int


class PackStored(NamedTuple):
    """Reports that a store has accepted a new pack from the replica."""

    name: str


class PackRead(NamedTuple):
    """Reports that a store has returned a pack to the replica."""

    name: str


class ErrorReport(NamedTuple):
    """Reports an error that no fault explains. The drill records it as an `Alarm`."""

    tenant: int | None
    text: str


ToReplica = ReplicaSetup | Conditions | CallRequest
FromReplica = CallReply | Ready | Granted | Releasing | PackStored | PackRead | ErrorReport
