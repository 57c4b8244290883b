"""The network between the replicas and the stores.

Every store call passes two *points*: one before it is applied and one after, such as `before put
segment` and `after read`. At either, it can be delayed, held or failed.
"""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import partial
from types import SimpleNamespace

from greenlet import getcurrent, greenlet

from models.simulation.preemption import PreemptionScheduler
from models.simulation.process import FOREVER, SimulatedProcess
from models.world import VirtualSignal
from tenure import CopyStore, LeaseHeldError, LeaseStore
from tenure.copies import names
from tenure.copies.names import ObjectName
from tenure.copies.store import BatchCopyStore
from tenure.lease.store import BatchLeaseStore

ANYWHERE = "anywhere"
POINTS_IN_WORK = BEFORE_QUERIES, IN_TRANSACTION = "before its queries", "in transaction"
"""Where a client's own code can be held. Only a read on a reader stops at the first."""

_PORTS = {
    "leases": (LeaseStore, BatchLeaseStore),
    "copies": (CopyStore, BatchCopyStore),
    "archive": (CopyStore,),
}
_READS = "identity", "read", "read_all", "list", "get"


@functools.lru_cache(maxsize=4096)
def parse(name: str) -> ObjectName | None:
    """Parse an object's full name, tenant included. Returns None if it names no copy."""
    return names.parse(name.split("/", 2)[-1])


@dataclass(eq=False)
class StoreRequest:
    """One call from a replica to a store, with its result once it has been applied."""

    replica: str
    store: str
    method: str
    args: tuple
    task: greenlet
    sent_at: float
    """The time on its replica's clock."""
    number: int
    """Its place in the order in which all requests were sent."""
    result: object = None

    @property
    def copy(self) -> ObjectName | None:
        return parse(self.args[0]) if self.store != "leases" else None

    @functools.cached_property
    def what(self) -> str:
        """The method, or for a put its kind: `put base`, `put segment`, `put chunk` and so on."""
        if self.method in ("put_all", "read_all", "delete_many"):
            return self.parts()[0].what
        if self.method != "put_if_absent" or not (copy := self.copy):
            return self.method
        return "put chunk" if copy.is_chunk else f"put {copy.kind.name.lower()}"

    @property
    def tenant(self) -> str:
        """`organization/tenant`, or less if it concerns no tenant. A batch must be split first."""
        name = self.args[0][0].name if self.method == "renew" else "".join(self.args[:1])
        return "/".join(name.split("/")[:2])

    def parts(self) -> list["StoreRequest"]:
        """Split a batch into the requests that its tenants would have sent alone."""
        if self.method not in ("put_all", "read_all", "renew", "delete_many"):
            return [self]
        [items] = self.args
        return list(map(self._part, items, self.result or [None] * len(items)))

    def _part(self, item: object, result: object) -> "StoreRequest":
        if self.method == "put_all":
            return replace(self, method="put_if_absent", args=item, result=result)
        if self.method == "read_all":
            return replace(self, method="read", args=(item,), result=result)
        if self.method == "delete_many":
            return replace(self, method="delete", args=(item,))
        return replace(self, args=([item],), result=None if result is None else [result])


class Network:
    """Applies requests to the real stores, and reports each phase to `watch(request, phase)`.

    The phases are `sent`, `applied`, and `returned` or `failed`.
    """

    def __init__(
        self,
        stores: dict[str, object],
        scheduler: PreemptionScheduler,
        watch: Callable[[StoreRequest, str], None],
    ) -> None:
        self._stores = stores
        self._scheduler = scheduler
        self.note = watch
        self.numbers = itertools.count(1)
        self.deletes_in_batches = False
        """Whether the copy store offers `delete_many` to the replicas that start from now on."""
        self.late: list[StoreRequest] = []
        """Writes that their senders saw fail, and that may still be applied."""

    def apply(self, request: StoreRequest) -> None:
        method = getattr(self._stores[request.store], request.method)
        try:
            with self._scheduler.atomically():
                request.result = method(*request.args)
        except LeaseHeldError as refusal:
            request.result = refusal
        self.note(request, "applied")


@BatchCopyStore.register
@BatchLeaseStore.register
class _StoreProxy(SimpleNamespace):
    """A store as a router sees it, which takes batches as the embedded stores do."""


class _BatchDeletingProxy(_StoreProxy):
    """One that also has `delete_many`, which a router looks for in the class."""

    def delete_many(self, names: list[str]) -> None:
        self.send("delete_many", names)


class Resolution(Enum):
    """How a held call ends. With `LAND_LATE` it fails, but a write may still be applied later."""

    GO_ON = auto()
    FAIL = auto()
    LAND_LATE = auto()


@dataclass(eq=False)
class HeldCall:
    """A task that waits at a breakpoint until `freed` is set."""

    point: str
    freed: VirtualSignal
    resolution: Resolution = Resolution.GO_ON


class NetworkLink:
    """One replica's end of the network, with that replica's faults and held calls."""

    def __init__(self, network: Network, replica: str, process: SimulatedProcess) -> None:
        self._network = network
        self._replica = replica
        self._process = process
        self._breakpoint: tuple[str, int] | None = None
        self.held: list[HeldCall] = []
        self.down: set[str] = set()
        """The stores that the replica cannot reach."""
        self.lag = 0.0
        self.severed = False

    def port(self, store: str) -> _StoreProxy:
        """The object to give a router as its `leases`, `copies` or `archive` store."""
        methods = (name for port in _PORTS[store] for name in vars(port) if name[0] != "_")
        calls = {name: partial(self._call, store, name) for name in methods}
        if store == "copies" and self._network.deletes_in_batches:
            return _BatchDeletingProxy(**calls, send=partial(self._call, store))
        return _StoreProxy(**calls)

    def set_breakpoint(self, point: str, skip: int) -> None:
        """Hold the next task that reaches this point, after letting `skip` arrivals pass."""
        self._breakpoint = point, skip

    def has_breakpoint(self, point: str) -> bool:
        return self._breakpoint is not None and self._breakpoint[0] == point

    def free(self, index: int, resolution: Resolution) -> None:
        if index < len(self.held):
            held = self.held.pop(index)
            held.resolution = resolution
            held.freed.set()

    def mend(self, resolution: Resolution = Resolution.GO_ON) -> None:
        """End the link's faults, and free every held call."""
        self._breakpoint, self.lag = None, 0.0
        self.down.clear()
        while self.held:
            self.free(0, resolution)

    def sever(self) -> None:
        """Cut the link as a crash does: nothing more is sent, but a held write may still land."""
        self.severed = True
        self.mend(Resolution.LAND_LATE)

    def pass_point(self, point: str) -> Resolution:
        """Let other tasks run, and wait here if the breakpoint is set for this point."""
        self._process.scheduler.at_a_store_call(point)
        self._process.sleep(self.lag)
        if not self._breakpoint or self._breakpoint[0] not in (point, ANYWHERE):
            return Resolution.GO_ON
        wanted, skip = self._breakpoint
        if skip:
            self._breakpoint = wanted, skip - 1
            return Resolution.GO_ON
        self._breakpoint = None
        self.held.append(held := HeldCall(point, self._process.signal()))
        held.freed.wait(FOREVER)
        return held.resolution

    def _call(self, store: str, method: str, *args: object) -> object:
        if self.severed:
            raise ConnectionError
        network = self._network
        sent = self._process.monotonic(), next(network.numbers)
        request = StoreRequest(self._replica, store, method, args, getcurrent(), *sent)
        network.note(request, "sent")
        resolution = self.pass_point(f"before {request.what}")
        if resolution is Resolution.LAND_LATE and method not in _READS:
            network.late.append(request)
        self._check_passed(request, resolution)
        network.apply(request)
        self._check_passed(request, self.pass_point(f"after {request.what}"))
        network.note(request, "returned")
        if isinstance(request.result, LeaseHeldError):
            raise request.result
        return request.result

    def _check_passed(self, request: StoreRequest, resolution: Resolution) -> None:
        if resolution is not Resolution.GO_ON or self.severed or request.store in self.down:
            self._network.note(request, "failed")
            raise ConnectionError
