"""The reference model of one tenant's history: what each point holds, and how long it must stay.

A *point* is the position of a segment or a snapshot. Its contents are read from the bytes as they
are sent, by format_reader.py, which shares no code with a restore.

- A point is *safe* once it is stored while the row still has its epoch, because every successor
  then lists it.
- It is *replaced* when a higher point is sent, be that by the next flush or by a rollback.
- A safe point is *owed* until a replica opens or prunes at least `retain` after it was replaced.
"""

import math

from models import format_reader
from models.abstraction import held_by
from models.simulation import workload
from models.simulation.ledger_reference import LedgerState, SpecViolation, demand, extends, show
from models.simulation.network import StoreRequest
from models.simulation.replica import SimulatedReplica
from models.simulation.stores import TenantStores
from models.world import World
from tenure.copies.names import Kind, ObjectName
from tenure.copies.points import position_text
from tenure.lease.rules import LeaseRecord, Position


class RetentionReference:
    """Decodes every upload, and knows which points an export must still be able to give.

    It identifies a point by its position. A lease store that was rewound may grant an epoch twice,
    so after that it checks nothing.
    """

    def __init__(self, world: World, stores: TenantStores) -> None:
        self._world = world
        self._stores = stores
        self._objects: dict[str, bytes] = {}
        """All that was ever sent, as it was sent."""
        self._bases: dict[int, format_reader.DecodedBase] = {}
        self._images: dict[Position, bytes] = {}
        self._granted_at: dict[int, float] = {}
        self._stored: set[Position] = set()
        self._safe: set[Position] = set()
        self._packed: set[Position] = set()
        self._snapshots: set[Position] = set()
        self.has_read_a_difference = False
        self.states: dict[Position, LedgerState] = {}
        self.sent_at: dict[Position, float] = {}
        self.horizon = -math.inf
        """A point that was replaced by this time may have been deleted."""
        self.has_true_dates = True
        """Whether every replica's date has always been right, which `retain` needs (OPS-L1)."""

    def observe(
        self, request: StoreRequest, phase: str, replica: SimulatedReplica, row: LeaseRecord
    ) -> None:
        if self._stores.was_rolled_back:
            return
        if phase == "sent" and request.what in ("put base", "delete"):
            copy = request.copy
            if copy.kind is not Kind.SEGMENT or copy.position not in self._packed:
                self.give_up(replica.retain)
        if phase == "applied" and request.method == "acquire":
            self._granted_at.setdefault(row.epoch, self._world.now)
        elif phase == "sent" and request.method == "put_if_absent":
            self._put_sent(request.copy, *request.args, replica)
        elif phase == "applied" and request.method == "put_if_absent":
            self._put_applied(request.copy, row)

    def give_up(self, retain: float) -> None:
        """Stop owing the points that were replaced `retain` or more ago."""
        self.horizon = max(self.horizon, self._world.now - retain)

    def replaced_at(self, point: Position) -> float:
        return min((at for other, at in self.sent_at.items() if other > point), default=math.inf)

    def owed(self) -> list[Position]:
        if self._stores.was_rolled_back or self._stores.is_harmed():
            return []
        floor = self._stores.row().floor
        alive = (point for point in self._safe if point.epoch > floor and point in self.sent_at)
        if not self.has_true_dates:
            return sorted(point for point in alive if self.replaced_at(point) == math.inf)
        return sorted(point for point in alive if self.replaced_at(point) > self.horizon)

    def held(self, point: Position) -> LedgerState | None:
        """The ledger at a point, or None if that point was never stored or is in doubt."""
        is_known = point in self._stored and not self._stores.was_rolled_back
        return self._state(point) if is_known else None

    def check_within(
        self, point: Position, state: LedgerState, requirement: str, verb: str
    ) -> None:
        if (held := self.held(point)) is not None:
            text = f"epoch {point.epoch} has promised {show(state)}, but {verb} only {show(held)}"
            demand(extends(held, state), requirement, text)

    def check_stored(self, epoch: int, state: LedgerState, requirement: str) -> None:
        """Check that `state` lies within what this epoch has made safe."""
        safe = (point for point in self._safe if point.epoch == epoch)
        self.check_within(max(safe, default=Position(epoch, 0)), state, requirement, "stored")

    def check_export(self, point: Position, state: LedgerState) -> None:
        if point in self._safe and not self._stores.was_rolled_back:
            held = self._state(point)
            text = f"{position_text(point)} held {show(held)}, but is exported as {show(state)}"
            demand(state == held, "OPS-2", text)

    def _put_sent(
        self, copy: ObjectName, name: str, data: bytes, replica: SimulatedReplica
    ) -> None:
        if name in self._objects or copy.kind in (Kind.MARKER, Kind.NOTICE):
            return
        self._objects[name] = data
        point, epoch = copy.position, copy.position.epoch
        if copy.kind is Kind.BASE:
            self._bases[epoch] = format_reader.read_base(self._objects, name, replica.keys[0])
            return
        # A rollback or an import stores its snapshots before its base, and dates them earlier.
        has_begun = epoch in self._bases
        self.sent_at.setdefault(point, self._world.now if has_begun else self._granted_at[epoch])
        if has_begun and not copy.is_chunk:
            self._read(copy, name)

    def _read(self, copy: ObjectName, name: str) -> None:
        """Decode an upload. A snapshot or pack must hold the same as the segments before it."""
        point, (epoch, sequence) = copy.position, copy.position
        follows = Position(epoch, sequence - 1) if copy.kind is Kind.SEGMENT else point
        text = f"{copy.name} is sent before {position_text(follows)} is stored"
        demand(follows in self._stored, "COPY-4", text)
        if copy.kind is Kind.PACK:
            self._read_pack(copy, name)
            return
        try:
            part = format_reader.read_copy(self._objects, name, self._bases[epoch].data_key)
        except KeyError:
            raise SpecViolation("COPY-2", f"{copy.name} is sent before its chunks") from None
        if copy.kind is Kind.SEGMENT:
            self._state(follows)
            self._images[point] = _applied(copy, part, self._images[follows])
            self.has_read_a_difference |= bool(part.differences)
            self.states[point] = workload.read_image(self._images[point])
        else:
            self._snapshots.add(point)
            image = _applied(copy, part, b"")
            state, held = workload.read_image(image), self._state(point)
            text = f"{position_text(point)} held {show(held)}, but its snapshot has {show(state)}"
            demand(state == held, "OPS-2", text)
            # Before an epoch's first segment, SQLite may have changed page 1 (COPY-26).
            is_same = not sequence or image == self._images[point]
            demand(is_same, "COPY-27", f"{copy.name} has other pages than its segments give")

    def _read_pack(self, pack: ObjectName, name: str) -> None:
        data_key = self._bases[pack.position.epoch].data_key
        summary, segments = format_reader.read_pack(self._objects, name, data_key)
        is_same = segments.items() <= self._objects.items()
        demand(is_same, "COPY-21", f"{pack.name} holds other bytes than its segments")
        is_same = _applied(pack, summary, self._images[pack.parent]) == self._images[pack.position]
        demand(is_same, "COPY-21", f"{pack.name} gives other pages than its segments")
        is_cut = any(pack.parent < at < pack.position for at in self._snapshots)
        demand(not is_cut, "COPY-21", f"{pack.name} spans a snapshot")

    def _put_applied(self, copy: ObjectName, row: LeaseRecord) -> None:
        if copy.kind is Kind.PACK:
            self._packed.update(held_by(copy))
        if copy.kind in (Kind.BASE, Kind.SEGMENT) and not copy.is_chunk:
            self._stored.add(copy.position)
            if copy.position.epoch == row.epoch:
                self._safe.add(copy.position)

    def _state(self, point: Position) -> LedgerState:
        if point not in self.states:  # the ledger as its epoch found it
            base, prefix = self._bases[point.epoch], f"{self._stores.name}/"
            image = format_reader.read_ledger(
                self._objects, prefix, base.data_key, base.body["line"]
            )
            self._images[point], self.states[point] = image, workload.read_image(image)
        return self.states[point]


def _applied(copy: ObjectName, content: format_reader.DecodedCopy, parent: bytes) -> bytes:
    demand(content.checksum is not None, "COPY-27", f"{copy.name} has no checksum")
    try:
        return format_reader.applied(content, parent)
    except AssertionError as error:
        raise SpecViolation("COPY-26", f"{copy.name} does not fit its parent: {error}") from None
