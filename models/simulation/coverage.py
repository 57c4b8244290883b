"""Coverage goals: the rare states that the runs must reach, or their passing would show little.

A goal is a sentence. Whatever part of the simulation notices one adds it to the run's `Coverage`,
and the tests fail if a goal of these lists is never reached.
"""

from models.abstraction import held_by
from models.simulation.network import StoreRequest
from models.simulation.replica import SimulatedReplica
from tenure.copies.names import Kind, ObjectName
from tenure.lease.rules import LeaseRecord, Position

FAULT_GOALS = (
    "a takeover comes between an upload and its confirm",
    "a segment lands after a successor's listing",
    "a base lands after a successor's listing",
    "a prune runs beside a successor's open",
    "a prune runs beside an export",
    "a write lands after the tenant was forgotten",
    "a forget deletes after a successor has begun",
    "a retried put finds its own bytes",
    "an acquire lands after it has failed",
    "a restore falls back to an older snapshot",
    "a segment holds a difference",
    "a restore fetches a pack",
    "a restore fetches from the archive",
    "a pack lands after a successor's listing",
    "a successor deletes the segments of a pack",
    "a marker is deleted",
    "one call deletes several copies",
    "a commit succeeds in the archive's outage",
    "an import replaces a ledger",
    "an unknown outcome survives",
    "an unknown outcome vanishes",
    "a strict read finds its lease lost",
    "a transaction raises after it saw an unflushed write",
    "a write ends between two queries of a read",
    "a vacuum ends between two queries of a read",
    "a snapshot ends between two queries of a read",
    "a read is ended so that the WAL can be emptied",
    "a deadline passes in the queue",
    "a deadline passes while the work sleeps",
    "a deadline passes after the local commit",
    "a tenant is evicted",
    "an open is refused: CopyDamagedError",
    "an open is refused: StoreMismatchError",
    "LIMIT-1: a plain read is stale",
    "LIMIT-2: an acknowledged write is lost within rpo",
    "LIMIT-3: last copies are deleted unnoticed",
)
OPERATOR_GOALS = (
    "a rollback gives up an acknowledged write",
    "a rollback is undone",
    "a recovery loses nothing",
    "a recovery loses what it said it would",
    "a recovery asks which history to go on from",
    "an owner heals its copies",
    "a rekey runs beside an owner",
    "a rekey takes the lease",
    "a compact ends a history",
)
DIAGNOSIS_GOALS = (
    "a recovery refuses a loss that was not accepted",
    "a recovery refuses a diagnosis that has gone stale",
    "a recovery goes by an earlier diagnosis",
)
RACE_GOALS = (
    "a strict read finds its lease lost",
    "a read starts between SQLite's COMMIT and the log's append",
)
BATCH_GOALS = (
    "one upload carries several tenants",
    "one confirm finds some tenants deposed, and others not",
    "one renewal is granted to some tenants, and not to others",
)
RETENTION_GOALS = (
    "a point is exported after a prune of older ones",
    "a point of an abandoned branch is exported",
    "a point is exported by its time",
    "a point is exported from inside a pack",
    "a history outlasts retain, and is deleted",
)


def goals_of_batch(batch: StoreRequest, replica: SimulatedReplica) -> list[str]:
    """The goal that a call for several tenants or copies has reached, if any."""
    if batch.method == "put_all":
        return ["one upload carries several tenants"]
    if batch.method == "delete_many":
        return ["one call deletes several copies"]
    if batch.method == "renew":
        is_mixed = len(set(batch.result)) > 1
        return ["one renewal is granted to some tenants, and not to others"] * is_mixed
    is_mixed = len({row.owner == replica.router.owner for row in batch.result}) > 1
    return ["one confirm finds some tenants deposed, and others not"] * is_mixed


class Coverage(set):
    """The goals that one tenant has reached in a run. `follow` finds those in its store calls."""

    def __init__(self) -> None:
        super().__init__()
        self._unconfirmed: set[str] = set()
        """The replicas that have uploaded a segment and not yet confirmed."""
        self._listed_in = 0
        """The row's epoch when an opener last listed the copies."""
        self._opening: set[str] = set()
        self._exporting: set[str] = set()
        self._pruning: set[str] = set()
        """The replicas whose background deletes are a prune's, and no sweep's or pack's."""
        self._packed_by: dict[Position, str] = {}
        """By segment, who stored the pack that holds it, until that pack is deleted."""

    def follow(self, request: StoreRequest, verb: str, row: LeaseRecord) -> None:
        what, replica = request.what, request.replica
        if what in ("acquire", "put pack"):
            self._pruning.discard(replica)
        if what == "acquire" and request.result == row and self._unconfirmed - {replica}:
            self.add("a takeover comes between an upload and its confirm")
        elif what == "read":
            self._unconfirmed.discard(replica)
        elif what == "list" and verb == "open":
            self._listed_in = row.epoch
            self._opening.add(replica)
        elif what == "list" and verb == "export":
            self._exporting.add(replica)
        elif what == "list" and verb == "snapshot":
            self._pruning.add(replica)
        elif what == "release" and verb == "evict":
            self.add("a tenant is evicted")
        elif what == "get" and verb in ("open", "export"):
            if request.copy.kind is Kind.PACK:
                self.add("a restore fetches a pack")
            if request.store == "archive":
                self.add("a restore fetches from the archive")
        elif what == "delete":
            self._follow_delete(request.copy, replica, verb, row)
        elif what.startswith("put "):
            self._follow_put(request, row)

    def call_ended(self, replica: str, verb: str) -> None:
        if verb == "open":
            self._opening.discard(replica)
        elif verb == "export":
            self._exporting.discard(replica)
        elif verb == "write":
            self._unconfirmed.discard(replica)

    def _follow_delete(self, copy: ObjectName, replica: str, verb: str, row: LeaseRecord) -> None:
        if copy.kind is Kind.MARKER:
            self.add("a marker is deleted")
        elif copy.kind is Kind.PACK:
            for segment in held_by(copy):
                self._packed_by.pop(segment, None)
        elif copy.kind is Kind.SEGMENT and self._packed_by.get(copy.position, replica) != replica:
            self.add("a successor deletes the segments of a pack")
        is_prune = not verb and replica in self._pruning
        if verb == "forget" and row.epoch > row.floor:
            self.add("a forget deletes after a successor has begun")
        if is_prune and self._opening - {replica}:
            self.add("a prune runs beside a successor's open")
        if is_prune and self._exporting:
            self.add("a prune runs beside an export")

    def _follow_put(self, request: StoreRequest, row: LeaseRecord) -> None:
        kind, epoch = request.what.removeprefix("put "), request.copy.position.epoch
        if kind == "pack":
            self._packed_by |= dict.fromkeys(held_by(request.copy), request.replica)
        if not request.result:
            self.add("a retried put finds its own bytes")
        elif kind == "segment" and epoch <= row.floor:
            self.add("a write lands after the tenant was forgotten")
        elif kind in ("segment", "base", "pack") and epoch < self._listed_in:
            self.add(f"a {kind} lands after a successor's listing")
        elif kind == "segment" and epoch == row.epoch:
            self._unconfirmed.add(request.replica)
