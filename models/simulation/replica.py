"""One real router, from its start to its crash or its close."""

from collections.abc import Callable
from pathlib import Path

from models.simulation.network import Link, Network
from models.simulation.process import Process
from tenure import Event, Router, Tenant
from tests.fleet import KEY
from tests.world import World

_NEW_KEY = KEY[::-1]


class Replica:
    def __init__(
        self,
        name: str,
        world: World,
        network: Network,
        workdir: Path,
        hear: Callable[["Replica", Event], None],
        settings: dict[str, float],
        prefers_new_key: bool,
    ) -> None:
        self.name = name
        self.rpo = settings.get("rpo", 0)
        self.keys = [_NEW_KEY, KEY] if prefers_new_key else [KEY, _NEW_KEY]
        self.process = Process(world)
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
        self.tenant: Tenant | None = None
        """The latest handle. Clients go on using it after it has ended."""
        self.is_serving = False
        """A guess, for choosing moves that do something."""
        self.grants: dict[int, int] = {}
        """By epoch."""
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
