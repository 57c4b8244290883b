"""What the drill and a replica tell each other, over a private pair of pipes."""

import re
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path

from tenure.drill.history import CallKind, CallOutcome, LedgerTail

TENANTS = range(1, 5)
STORE_WAIT_S = 60.0
"""How long a store may be away, as for a restart, before the drill gives up."""


def without_urls(text: str) -> str:
    """DRILL-8: a store's errors say where it is."""
    return re.sub(r"\w+://\S*", "(its URL)", text)


def id_of(tenant: int) -> str:
    return f"t-{tenant:032d}"


def tenant_of(lease_name: str) -> int:
    return int(lease_name.rpartition("-")[2])


@dataclass(frozen=True, slots=True, kw_only=True)
class ReplicaSetup:
    """The first message. Its secrets are why it is not a list of arguments (DRILL-8)."""

    store: str = field(repr=False)
    copies: str = field(repr=False)
    key: bytes = field(repr=False)
    organization: str
    ttl: float
    workdir: Path


class LinkState(Enum):
    """The state of the way from a replica to a store."""

    UP = "up"
    CUT = "cut"
    DELAYED = "delayed"
    LOSSY = "lossy"


@dataclass(frozen=True, slots=True, kw_only=True)
class Conditions:
    """What a replica lives under until further notice. The defaults are no fault."""

    leases: LinkState = LinkState.UP
    copies: LinkState = LinkState.UP
    clock_rate: float = 1.0
    wall_offset_ms: int = 0


@dataclass(frozen=True, slots=True)
class CallRequest:
    number: int
    kind: CallKind
    tenant: int


@dataclass(frozen=True, slots=True)
class CallReply:
    number: int
    outcome: CallOutcome
    epoch: int = 0
    tail: LedgerTail = field(default_factory=LedgerTail)
    must_reopen: bool = False
    cause: str | None = None


@dataclass(frozen=True, slots=True)
class Ready:
    """The answer to a `Setup` or to `Conditions`, once they hold."""


@dataclass(frozen=True, slots=True)
class Granted:
    tenant: int
    epoch: int


@dataclass(frozen=True, slots=True)
class Releasing:
    tenant: int
    epoch: int


@dataclass(frozen=True, slots=True)
class ErrorReport:
    tenant: int | None
    text: str


ToReplica = ReplicaSetup | Conditions | CallRequest
FromReplica = CallReply | Ready | Granted | Releasing | ErrorReport
