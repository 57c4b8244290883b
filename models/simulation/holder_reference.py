"""The reference model of one tenant's lease holders: what the store's answers allow each to do."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from models.defaults import FENCE
from models.simulation.ledger_reference import demand
from models.simulation.network import StoreRequest
from models.simulation.replica import SimulatedReplica
from models.simulation.stores import TenantStores
from tenure import Event
from tenure.lease.rules import ORIGIN, LeaseRecord, Position


@dataclass(eq=False)
class OpenWork:
    """A transaction or a read that a client is inside."""

    epoch: int
    is_on_a_reader: bool
    may_be_ended: Callable[[], bool]
    """Whether tenure may have ended it by now, without waiting for the client (TIME-2, READ-5)."""


class HolderReference:
    """Follows each holder's acquires, renewals, uploads and confirms, and checks its conduct.

    It identifies a holder by its epoch. A lease store that was rewound may grant an epoch twice, so
    after that it checks nothing.
    """

    def __init__(self, stores: TenantStores) -> None:
        self._stores = stores
        self._proved_at: dict[int, float] = {}
        """By epoch, when its last successful acquire or renewal was sent, on the holder's clock."""
        self._refused_at: dict[int, float] = {}
        """By epoch, when it first heard that a renewal was refused."""
        self._calls: Counter[int] = Counter()
        """By epoch, how many renewals and releases are under way."""
        self._ends: Counter[int] = Counter()
        """By epoch, how many events have reported its end."""
        self._working: list[OpenWork] = []
        self.newest_call = 0
        """The number of the tenant's newest request so far."""
        self._confirms: Counter[int] = Counter()
        """By epoch, the number of its newest read whose answer named the holder."""
        self._uploads: dict[Position, int] = {}
        """By segment, `newest_call` when its put first returned."""

    def observe(self, request: StoreRequest, phase: str, replica: SimulatedReplica) -> None:
        owner = replica.router.owner
        self.newest_call = max(self.newest_call, request.number)
        match request.method, request.args, request.result:
            case "put_if_absent", _, _ if (phase, request.what) == ("returned", "put segment"):
                self._uploads.setdefault(request.copy.position, self.newest_call)
            case "read", _, LeaseRecord() as row if (phase, row.owner) == ("returned", owner):
                self._confirms[row.epoch] = max(self._confirms[row.epoch], request.number)
            case "acquire", _, LeaseRecord(epoch=epoch) if phase == "returned":
                self._proved_at[epoch] = request.sent_at
            case "renew", [[renewal]], answers:
                epoch = renewal.holder.epoch
                self._count_call(epoch, phase)
                self._check_watermark(renewal.watermark)
                if phase == "returned" and all(answers):
                    self._proved_at[epoch] = request.sent_at
                elif phase == "returned":
                    self._refused_at.setdefault(epoch, replica.process.monotonic())
            # A release with no watermark may hand back a grant that was never used (HOLD-3).
            case "release", (_, holder, watermark), _ if watermark != ORIGIN:
                self._count_call(holder.epoch, phase)
                self._check_watermark(watermark)
                text = f"epoch {holder.epoch} is released with work in flight"
                self._demand(not self._open_work(holder.epoch), "ROUTE-4", text)

    def is_deposed(self, epoch: int, owner: str) -> bool:
        row = self._stores.row()
        return (row.epoch, row.owner) != (epoch, owner) and not self._stores.was_rolled_back

    def has_renewed(self, epoch: int, since: float) -> bool:
        return self._proved_at.get(epoch, -math.inf) > since

    def confirmed(self, epoch: int) -> Position:
        """COPY-3: the newest segment whose put had returned before a successful confirm left."""
        early = (point for point, call in self._uploads.items() if call < self._confirms[epoch])
        return max((point for point in early if point.epoch == epoch), default=Position(epoch, 0))

    def check_confirmed(self, epoch: int, after: int) -> None:
        text = f"epoch {epoch} answers a strict call with no confirm that left after it began"
        self._demand(self._confirms[epoch] > after, "COPY-5", text)

    @contextmanager
    def at_work(self, work: OpenWork) -> Iterator[None]:
        """Count the block as open work. Beside its reads, a holder may run only one transaction."""
        is_alone = work.is_on_a_reader or work.may_be_ended() or not self.is_locked(work.epoch)
        self._demand(is_alone, "ROUTE-3", f"epoch {work.epoch} runs two transactions")
        self._working.append(work)
        try:
            yield
        finally:
            self._working.remove(work)

    def is_locked(self, epoch: int) -> bool:
        """Whether a client is inside a transaction that still has a right to the lock."""
        return any(not work.is_on_a_reader for work in self._open_work(epoch))

    def _open_work(self, epoch: int) -> list[OpenWork]:
        return [work for work in self._working if work.epoch == epoch and not work.may_be_ended()]

    def check_fence(self, epoch: int, clock: float) -> None:
        """Check that the holder may acknowledge when its own clock reads `clock`."""
        is_inside = self.has_renewed(epoch, since=clock - FENCE)
        self._demand(is_inside, "HOLD-1", f"epoch {epoch} acknowledges past its fence")
        # Within the instant of the refusal, its holder may not have got to it yet.
        is_over = self._refused_at.get(epoch, math.inf) < clock
        self._demand(not is_over, "HOLD-5", f"epoch {epoch} acknowledges after a refused renewal")

    def ended(self, event: Event, owner: str) -> None:
        """Check an event that reports a handle's end: it comes once, and a loss is real."""
        epoch = event.epoch
        self._ends[epoch] += 1
        self._demand(self._ends[epoch] == 1, "ROUTE-12", f"epoch {epoch} is said to end twice")
        if event.kind == "lost" and not self._stores.is_harmed():
            is_lost = epoch in self._refused_at or self.is_deposed(epoch, owner)
            self._demand(is_lost, "HOLD-8", f"epoch {epoch} gives up a lease that it holds")

    def _check_watermark(self, watermark: Position) -> None:
        is_stored = not watermark.sequence or watermark in self._uploads
        self._demand(is_stored, "COPY-10", f"epoch {watermark.epoch} reports more than it stored")

    def _count_call(self, epoch: int, phase: str) -> None:
        self._calls[epoch] += {"sent": 1, "applied": 0}.get(phase, -1)
        text = f"epoch {epoch} has two renewals or releases under way"
        self._demand(self._calls[epoch] <= 1, "HOLD-7", text)

    def _demand(self, holds: bool, requirement: str, text: str) -> None:
        demand(holds or self._stores.was_rolled_back, requirement, text)
