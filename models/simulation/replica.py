"""One real router, from its start to its crash or its close."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from models.defaults import KEY
from models.simulation.network import POINTS_IN_WORK, Network, NetworkLink
from models.simulation.process import SimulatedProcess
from tenure import Event, Router, Tenant
from tenure.replica.settings import DEFAULT_RETAIN_S

NEW_KEY = KEY[::-1]


@dataclass
class ReplicaTenant:
    """One replica's handles and grants for one tenant."""

    tenant: Tenant | None = None
    """The latest handle. Clients go on using it after it has ended."""
    former: Tenant | None = None
    """The handle before that."""
    is_serving: bool = False
    """Only a guess, which helps to choose moves that have an effect."""
    grants: dict[int, int] = field(default_factory=dict)
    """The number of each grant, by its epoch."""


class SimulatedReplica:
    """A real router with its own simulated process and network link."""

    def __init__(
        self,
        name: str,
        process: SimulatedProcess,
        network: Network,
        workdir: Path,
        on_event: Callable[["SimulatedReplica", Event], None],
        settings: dict[str, float],
        prefers_new_key: bool,
        has_archive: bool,
    ) -> None:
        self.name = name
        self.rpo = settings.get("rpo", 0)
        self.retain = settings.get("retain", DEFAULT_RETAIN_S)
        self.keys = [NEW_KEY, KEY] if prefers_new_key else [KEY, NEW_KEY]
        self.process = process
        self.link = NetworkLink(network, name, self.process)
        self.router = Router(
            self.link.port("leases"),
            copies=self.link.port("copies"),
            archive=self.link.port("archive") if has_archive else None,
            key=self.keys,
            workdir=workdir,
            runtime=self.process,
            on_event=lambda event: on_event(self, event),
            **settings,
        )
        self.tenants: dict[str, ReplicaTenant] = defaultdict(ReplicaTenant)
        """By tenant id."""
        self.was_slow = False
        """Whether its clock has ever broken ASSUME-3."""

    @property
    def has_crashed(self) -> bool:
        return self.link.severed

    @property
    def is_impaired(self) -> bool:
        return bool(self.link.held or self.link.down or self.link.lag or self.process.is_paused)

    @property
    def is_stalled(self) -> bool:
        """`is_impaired`, by more than clients that are held in their own work."""
        link = self.link
        is_held = any(held.point not in POINTS_IN_WORK for held in link.held)
        return bool(is_held or link.down or link.lag or self.process.is_paused)

    def mend(self) -> None:
        self.link.mend()
        self.process.set_rate(1)
        self.process.unpause()
