"""The reference model of one tenant's lease holders: what the store's answers entitle each to."""

import math
from collections import Counter

from models.simulation.network import Request
from models.simulation.reference import demand
from models.simulation.stores import Stores
from tenure import Event
from tenure.lease.rules import ORIGIN, LeaseRecord
from tests.fleet import FENCE


class Holders:
    """It knows a holder by its epoch, so it demands nothing once the store was rolled back."""

    def __init__(self, stores: Stores) -> None:
        self._stores = stores
        self._proved_at: dict[int, float] = {}
        """When its last successful acquire or renewal left, on its own clock."""
        self._refused: set[int] = set()
        self._calls: Counter[int] = Counter()
        self._ends: Counter[int] = Counter()

    def see(self, request: Request, phase: str) -> None:
        match request.method, request.args, request.result:
            case "acquire", _, LeaseRecord(epoch=epoch) if phase == "returned":
                self._proved_at[epoch] = request.sent_at
            case "renew", [[renewal]], answers:
                epoch = renewal.holder.epoch
                self._count_call(epoch, phase)
                if phase == "returned" and all(answers):
                    self._proved_at[epoch] = request.sent_at
                elif phase == "returned":
                    self._refused.add(epoch)
            # One with no watermark may hand back a grant that has no holder (HOLD-3).
            case "release", (_, holder, watermark), _ if watermark != ORIGIN:
                self._count_call(holder.epoch, phase)

    def is_deposed(self, epoch: int, owner: str) -> bool:
        row = self._stores.row()
        return (row.epoch, row.owner) != (epoch, owner) and not self._stores.was_rolled_back

    def has_renewed(self, epoch: int, since: float) -> bool:
        return self._proved_at.get(epoch, -math.inf) > since

    def check_fence(self, epoch: int, clock: float) -> None:
        is_inside = self.has_renewed(epoch, since=clock - FENCE)
        self._demand(is_inside, "HOLD-1", f"epoch {epoch} acknowledges past its fence")

    def ended(self, event: Event, owner: str) -> None:
        epoch = event.epoch
        self._ends[epoch] += 1
        self._demand(self._ends[epoch] == 1, "ROUTE-12", f"epoch {epoch} is said to end twice")
        if event.kind == "lost" and not self._stores.is_harmed():
            is_lost = epoch in self._refused or self.is_deposed(epoch, owner)
            self._demand(is_lost, "HOLD-8", f"epoch {epoch} gives up a lease that it holds")

    def _count_call(self, epoch: int, phase: str) -> None:
        self._calls[epoch] += {"sent": 1, "applied": 0}.get(phase, -1)
        text = f"epoch {epoch} has two renewals or releases under way"
        self._demand(self._calls[epoch] <= 1, "HOLD-7", text)

    def _demand(self, holds: bool, requirement: str, text: str) -> None:
        demand(holds or self._stores.was_rolled_back, requirement, text)
