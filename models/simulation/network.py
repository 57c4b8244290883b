"""The way from the replicas to the stores. Every call is parked before and after it is applied."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import partial
from types import SimpleNamespace

from greenlet import getcurrent, greenlet

from models.simulation.preemption import Scheduler
from models.simulation.process import FOREVER, Process
from models.world import Signal
from tenure import CopyStore, LeaseHeldError, LeaseStore
from tenure.copies import names
from tenure.copies.names import ObjectName
from tenure.copies.store import BatchCopyStore
from tenure.lease.store import BatchLeaseStore

ANYWHERE = "anywhere"

_PORTS = {"leases": (LeaseStore, BatchLeaseStore), "copies": (CopyStore, BatchCopyStore)}
_READS = "identity", "read", "read_all", "list", "get"


@functools.lru_cache(maxsize=4096)
def parse(name: str) -> ObjectName | None:
    """None unless it is the whole name of a copy."""
    return names.parse(name.split("/", 2)[-1])


@dataclass(eq=False)
class Request:
    replica: str
    store: str
    method: str
    args: tuple
    task: greenlet
    sent_at: float
    """On its replica's clock."""
    number: int
    """In the order of sending."""
    result: object = None

    @property
    def copy(self) -> ObjectName | None:
        return parse(self.args[0]) if self.store == "copies" else None

    @functools.cached_property
    def what(self) -> str:
        """The method, or for a put its kind: `put base`, `put segment`, `put chunk` and so on."""
        if self.method in ("put_all", "read_all"):
            return self.parts()[0].what
        if self.method != "put_if_absent" or not (copy := self.copy):
            return self.method
        return "put chunk" if copy.is_chunk else f"put {copy.kind.name.lower()}"

    @property
    def tenant(self) -> str:
        """Of a request that is no batch: `organization/tenant`, or less if it is about none."""
        name = self.args[0][0].name if self.method == "renew" else "".join(self.args[:1])
        return "/".join(name.split("/")[:2])

    def parts(self) -> list["Request"]:
        """A batch as the request that each of its tenants would have sent alone."""
        if self.method not in ("put_all", "read_all", "renew"):
            return [self]
        [items] = self.args
        return list(map(self._part, items, self.result or [None] * len(items)))

    def _part(self, item: object, result: object) -> "Request":
        if self.method == "put_all":
            return replace(self, method="put_if_absent", args=item, result=result)
        if self.method == "read_all":
            return replace(self, method="read", args=(item,), result=result)
        return replace(self, args=([item],), result=None if result is None else [result])


class Network:
    """`watch(request, phase)` hears of every call."""

    def __init__(
        self, stores: dict[str, object], scheduler: Scheduler, watch: Callable[[Request, str], None]
    ) -> None:
        self._stores = stores
        self._scheduler = scheduler
        self.note = watch
        self.numbers = itertools.count(1)
        self.late: list[Request] = []
        """Calls that have failed, and may still land."""

    def apply(self, request: Request) -> None:
        method = getattr(self._stores[request.store], request.method)
        try:
            with self._scheduler.atomically():
                request.result = method(*request.args)
        except LeaseHeldError as refusal:
            request.result = refusal
        self.note(request, "applied")


@BatchCopyStore.register
@BatchLeaseStore.register
class _Port(SimpleNamespace):
    """A store as a router sees it, which takes batches as the embedded stores do."""


class Fate(Enum):
    GO_ON = auto()
    FAIL = auto()
    LAND_LATE = auto()


@dataclass(eq=False)
class Held:
    freed: Signal
    fate: Fate = Fate.GO_ON


class Link:
    """One replica's end of the network."""

    def __init__(self, network: Network, replica: str, process: Process) -> None:
        self._network = network
        self._replica = replica
        self._process = process
        self._trap: tuple[str, int] | None = None
        self.held: list[Held] = []
        self.down: set[str] = set()
        self.lag = 0.0
        self.severed = False

    def port(self, store: str) -> _Port:
        methods = (name for port in _PORTS[store] for name in vars(port) if name[0] != "_")
        return _Port(**{name: partial(self._call, store, name) for name in methods})

    def set_trap(self, point: str, skip: int) -> None:
        self._trap = point, skip

    def free(self, index: int, fate: Fate) -> None:
        if index < len(self.held):
            held = self.held.pop(index)
            held.fate = fate
            held.freed.set()

    def mend(self, fate: Fate = Fate.GO_ON) -> None:
        self._trap, self.lag = None, 0.0
        self.down.clear()
        while self.held:
            self.free(0, fate)

    def sever(self) -> None:
        """As at a crash: nothing more leaves, but what is on its way may still land."""
        self.severed = True
        self.mend(Fate.LAND_LATE)

    def gate(self, point: str) -> Fate:
        """Let other tasks run, and stay here if the trap is set for this point."""
        self._process.scheduler.at_a_store_call(point)
        self._process.sleep(self.lag)
        if not self._trap or self._trap[0] not in (point, ANYWHERE):
            return Fate.GO_ON
        wanted, skip = self._trap
        if skip:
            self._trap = wanted, skip - 1
            return Fate.GO_ON
        self._trap = None
        self.held.append(held := Held(self._process.signal()))
        held.freed.wait(FOREVER)
        return held.fate

    def _call(self, store: str, method: str, *args: object) -> object:
        if self.severed:
            raise ConnectionError
        network = self._network
        sent = self._process.monotonic(), next(network.numbers)
        request = Request(self._replica, store, method, args, getcurrent(), *sent)
        network.note(request, "sent")
        fate = self.gate(f"before {request.what}")
        if fate is Fate.LAND_LATE and method not in _READS:
            network.late.append(request)
        self._check_passed(request, fate)
        network.apply(request)
        self._check_passed(request, self.gate(f"after {request.what}"))
        network.note(request, "returned")
        if isinstance(request.result, LeaseHeldError):
            raise request.result
        return request.result

    def _check_passed(self, request: Request, fate: Fate) -> None:
        if fate is not Fate.GO_ON or self.severed or request.store in self.down:
            self._network.note(request, "failed")
            raise ConnectionError
