"""What the drill and a replica tell each other, over a private pair of pipes."""

import re
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path

from tenure.drill.history import Kind, Outcome, View

TENANTS = range(1, 5)
PATIENCE_S = 60.0
"""How long a store may be away, as for a restart, before the drill gives up."""


def without_urls(text: str) -> str:
    """DRILL-8: a store's errors say where it is."""
    return re.sub(r"\w+://\S*", "(its URL)", text)


def id_of(tenant: int) -> str:
    return f"t-{tenant:032d}"


def tenant_of(lease_name: str) -> int:
    return int(lease_name.rpartition("-")[2])


@dataclass(frozen=True, slots=True, kw_only=True)
class Setup:
    """The first message. Its secrets are why it is not a list of arguments (DRILL-8)."""

    store: str = field(repr=False)
    copies: str = field(repr=False)
    key: bytes = field(repr=False)
    organization: str
    ttl: float
    workdir: Path


class Link(Enum):
    """The state of the way from a replica to a store."""

    UP = "up"
    CUT = "cut"
    DELAYED = "delayed"
    LOSSY = "lossy"


@dataclass(frozen=True, slots=True, kw_only=True)
class Conditions:
    """What a replica lives under until further notice. The defaults are no fault."""

    leases: Link = Link.UP
    copies: Link = Link.UP
    clock_rate: float = 1.0
    wall_offset_ms: int = 0


@dataclass(frozen=True, slots=True)
class Request:
    number: int
    kind: Kind
    tenant: int


@dataclass(frozen=True, slots=True)
class Reply:
    number: int
    outcome: Outcome
    epoch: int = 0
    view: View = field(default_factory=View)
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
class Surprise:
    tenant: int | None
    text: str


Order = Setup | Conditions | Request
Report = Reply | Ready | Granted | Releasing | Surprise
