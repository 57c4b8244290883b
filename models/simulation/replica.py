"""One real router, from its start to its crash or its close."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from models.defaults import KEY
from models.simulation.network import Link, Network
from models.simulation.process import Process
from tenure import Event, Router, Tenant
from tenure.replica.settings import DEFAULT_RETAIN_S

NEW_KEY = KEY[::-1]


@dataclass
class Holding:
    """What one replica has of one tenant."""

    tenant: Tenant | None = None
    """The latest handle. Clients go on using it after it has ended."""
    former: Tenant | None = None
    """The handle before that."""
    is_serving: bool = False
    """A guess, for choosing moves that do something."""
    grants: dict[int, int] = field(default_factory=dict)
    """By epoch."""


class Replica:
    def __init__(
        self,
        name: str,
        process: Process,
        network: Network,
        workdir: Path,
        hear: Callable[["Replica", Event], None],
        settings: dict[str, float],
        prefers_new_key: bool,
    ) -> None:
        self.name = name
        self.rpo = settings.get("rpo", 0)
        self.retain = settings.get("retain", DEFAULT_RETAIN_S)
        self.keys = [NEW_KEY, KEY] if prefers_new_key else [KEY, NEW_KEY]
        self.process = process
        self.link = Link(network, name, self.process)
        self.router = Router(
            self.link.port("leases"),
            copies=self.link.port("copies"),
            key=self.keys,
            workdir=workdir,
            runtime=self.process,
            on_event=lambda event: hear(self, event),
            **settings,
        )
        self.holdings: dict[str, Holding] = defaultdict(Holding)
        """By tenant id."""
        self.was_slow = False
        """Whether its clock has ever broken ASSUME-3."""

    @property
    def has_crashed(self) -> bool:
        return self.link.severed

    @property
    def is_impaired(self) -> bool:
        return bool(self.link.held or self.link.down or self.link.lag or self.process.is_paused)

    def mend(self) -> None:
        self.link.mend()
        self.process.set_rate(1)
        self.process.unpause()
