"""Checks that a trace of real store calls is a run of the model that z3 proves things about.

Each call that changes a store becomes an action of protocol.py, run on plain numbers, at the moment
it was applied. If the model has no such step there, the code has left what was proved. The shipped
planning functions work out what an opener makes of its listing, and the model judges the result.

The trace must have no damage, no rolled-back store, and no import, rollback or recovery. Contents
are sealed, so a write is taken to lie in the first segment that was sent after it was made. With
`rpo > 0`, a write counts as acknowledged only once it is promised to be durable.
"""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partialmethod
from typing import Self

from models.protocol import SERVING, ProtocolModel
from models.proving import NotEnabledError, require
from models.symbolic import Table
from models.traces import TraceEvent
from tenure.copies import encoding, names, plan
from tenure.copies.names import Kind, ObjectName
from tenure.copies.plan import Snapshot, Timeline
from tenure.lease.rules import ORIGIN, LeaseRecord, Position


class TraceError(AssertionError):
    """The trace is no run of the model."""


def check_trace(calls: Iterable[TraceEvent]) -> ProtocolModel:
    """The model's state after the trace. Raises `TraceError` at the first call it forbids."""
    interpretations = [Interpretation()]
    for call in calls:
        interpretations = follow(interpretations, call)
    return interpretations[0].model


def follow(interpretations: list["Interpretation"], call: TraceEvent) -> list["Interpretation"]:
    """Advance each interpretation by the call, and return those that allow it."""
    survivors, reason = [], None
    for interpretation in interpretations:
        for branch in interpretation.branches(call):
            try:
                branch.follow(call)
                survivors.append(branch)
            except NotEnabledError as error:
                reason = error
    if not survivors:
        subject = [arg for arg in call.args if not isinstance(arg, bytes)]
        raise TraceError(f"the model has no {call.method} {subject} by {call.replica}: {reason}")
    return survivors


class Interpretation:
    """One way to map the trace so far onto the model.

    There are several when it is unclear which of a replica's listings its open used. A method named
    `_<store>_<method>_<phase>` turns that event into actions of the model. Given the wrapping keys,
    it also checks what each base says.
    """

    def __init__(self, keys: Sequence[bytes] = ()) -> None:
        self.model = ProtocolModel()
        self.keys = keys
        self.name = ""
        self.owners: dict[int, str] = {}
        self.listings: dict[int, tuple[frozenset[ObjectName], ...]] = {}
        self.half_listings: dict[int, tuple[frozenset[ObjectName], ...]] = {}
        """By epoch, its listings that show a marker, and so count only with one of the archive."""
        self.unconfirmed: frozenset[Position] = frozenset()
        """The segments that lie in a pack which no confirm has followed yet."""
        self.snapshots = (Snapshot(ORIGIN, 0),)
        self.segments_sent: dict[int, int] = {}
        self.unfinished: frozenset[tuple] = frozenset()
        """The copies of which a chunk has been sent, but not yet the manifest."""
        self.writes: dict[tuple, int] = {}

    def copy(self) -> Self:
        return _copied(self)

    def value(self) -> tuple:
        """A hashable value, equal for two interpretations that will allow the same calls."""
        return _value(self)

    def branches(self, call: TraceEvent) -> list[Self]:
        """Split into one interpretation for each listing that a new base may have been built on.

        While a replica opens, its export or an earlier epoch's prune may list the copies too.
        """
        is_put = (call.method, call.phase) == ("put_if_absent", "sent")
        copy = self._parse(call.args[0]) if is_put else None
        listings = self.listings.get(copy.position.epoch, ()) if copy else ()
        if len(listings) < 2 or copy.kind is not Kind.BASE:
            return [self]
        branches = []
        for listing in dict.fromkeys(listings):
            branches.append(self.copy())
            branches[-1].listings[copy.position.epoch] = (listing,)
        return branches

    @classmethod
    def is_relevant(cls, call: TraceEvent) -> bool:
        return hasattr(cls, _handler(call)) and not isinstance(call.result, BaseException)

    def follow(self, call: TraceEvent) -> None:
        if self.is_relevant(call):
            getattr(self, _handler(call))(call.replica, call.result, *call.args)

    def require_row(self, real: LeaseRecord) -> None:
        row = self.model.row
        if (row.epoch, row.floor, row.watermark) != (real.epoch, real.floor, real.watermark):
            raise TraceError(f"the model's row is {row}, but the store's is {real}")

    def _do(self, action: str, *arguments: int) -> None:
        list(getattr(self.model, action)(*arguments))
        require(not self.model.false_alarm, "the listing ends before the watermark")

    def _parse(self, name: str) -> ObjectName | None:
        return names.parse(name.removeprefix(f"{self.name}/"))

    def _own(self, replica: str, epoch: int) -> int:
        require(self.owners.get(epoch) == replica, f"it was never granted epoch {epoch}")
        return epoch

    def _leases_acquire_applied(self, replica, granted: LeaseRecord, name, *_):
        self._do("acquire")
        require(granted.epoch == self.model.row.epoch, "the lease store skipped or went back")
        self.name, self.owners[granted.epoch] = name, replica

    def _leases_renew_applied(self, replica, answers, renewals):
        for (name, holder, watermark, _), granted in zip(renewals, answers, strict=True):
            if granted and name == self.name and watermark != ORIGIN:
                require(watermark.epoch == holder.epoch, "it reports another's epoch")
                self._do("renew", self._own(replica, holder.epoch), watermark.sequence)
                self._confirm_packs(
                    holder.epoch, {at for at in self.unconfirmed if at[0] < holder.epoch}
                )

    def _confirm_packs(self, epoch: int, packed: set[Position]) -> None:
        for segment in packed:
            self._do("confirm_pack", epoch, *segment)
        self.unconfirmed -= packed

    def _leases_release_applied(self, replica, granted, _, holder, watermark):
        if granted:
            require(watermark.epoch in (0, holder.epoch), "it reports another's epoch")
            self._do("release", self._own(replica, holder.epoch), *watermark)

    def _leases_mark_forgotten_applied(self, replica, granted, _, holder):
        if granted:
            self._do("mark_forgotten", self._own(replica, holder.epoch))

    def _leases_read_applied(self, replica, *_):
        """A trace does not say what a read is for, so take it as every confirm that is possible."""
        model, epoch = self.model, self.model.row.epoch
        if self.owners.get(epoch) != replica:
            return
        sent = self.segments_sent.get(epoch, 0)
        with suppress(NotEnabledError):
            self._do("confirm", epoch, sent if model.segment[epoch, sent] else sent - 1)
        with suppress(NotEnabledError):
            self._confirm_packs(epoch, {at for at in self.unconfirmed if at.epoch == epoch})
        timeline = [
            number for number in range(len(self.snapshots)) if model.is_in_timeline(number, epoch)
        ]
        if len(timeline) > 1:
            with suppress(NotEnabledError):
                self._do("trim", epoch, *timeline[-2:])

    def _copies_list_returned(self, replica, listed, _):
        listing = frozenset(filter(None, map(self._parse, listed)))
        is_half = any(copy.kind is Kind.MARKER for copy in listing)
        listings = self.half_listings if is_half else self.listings
        for epoch, owner in self.owners.items():
            if owner == replica and not self.model.phase[epoch]:
                listings[epoch] = (*listings.get(epoch, ()), listing)

    def _archive_list_returned(self, replica, listed, _):
        archived = frozenset(filter(None, map(self._parse, listed)))
        for epoch, halves in self.half_listings.items():
            if self.owners[epoch] == replica:
                wholes = (half | archived for half in halves)
                self.listings[epoch] = (*self.listings.get(epoch, ()), *wholes)

    def _copies_put_if_absent_sent(self, replica, _, name, data):
        copy = self._parse(name)
        require(copy and copy.kind is not Kind.UNKNOWN, "that is no copy's name")
        epoch, sequence = self._own(replica, copy.position.epoch), copy.position.sequence
        whole = {_whole(copy)}
        self.unfinished = self.unfinished | whole if copy.is_chunk else self.unfinished - whole
        if copy.kind is Kind.SEGMENT:
            self.segments_sent[epoch] = max(self.segments_sent.get(epoch, 0), sequence)
        elif copy.kind is Kind.PACK:
            require(self.model.segment[epoch, sequence], "a pack is sent before its last segment")
            is_cut = any(copy.parent < each.position < copy.position for each in self.snapshots)
            require(not is_cut, "that pack spans a snapshot")
        elif copy.kind is Kind.BASE and not self.model.phase[epoch]:
            require(epoch in self.listings, "it has not listed since its grant")
            self.half_listings.pop(epoch, None)
            self._restore(epoch, list(self.listings.pop(epoch)[0]))
            if self.keys:
                self._require_restored(epoch, name, data)
        elif copy.kind is Kind.SNAPSHOT and _snapshot(copy) not in self.snapshots:
            self._do("take_snapshot", epoch, sequence)
            self.snapshots += (_snapshot(copy),)

    def _archive_put_if_absent_sent(self, replica, _, name, data):
        self._copies_put_if_absent_sent(replica, None, name, data)
        copy = self._parse(name)
        require(copy.kind in (Kind.PACK, Kind.SNAPSHOT), "that belongs in the copy store")
        require(self.model.marker[copy.position.epoch], "the marker is not stored")

    def _restore(self, epoch: int, listing: list[ObjectName]) -> None:
        model = self.model
        parent = plan.base_to_continue(listing, model.floor_at_grant[epoch])
        if parent is None:
            self._do("restore", epoch, 0, 0, 0, 0)
            return
        head = plan.head_of(listing, parent)
        named = Timeline((self.snapshots[model.older[parent]], self.snapshots[model.newer[parent]]))
        timeline = [self._number(s) for s in plan.continued(named, listing, head).snapshots[-2:]]
        self._do("restore", epoch, parent, head.sequence, timeline[0], timeline[-1])

    def _require_restored(self, epoch: int, name: str, data: bytes) -> None:
        """The base names the snapshots and segments that the model's opener took."""
        model, (store_id, _) = self.model, encoding.split_base(data, name)
        snapshots, spans = encoding.decode_base(data, name, store_id, self.keys).history.timeline
        named = [0 if each.position == ORIGIN else self._number(each) for each in snapshots[-2:]]
        taken = model.older[epoch], model.newer[epoch]
        require((named[0], named[-1]) == taken, "its base names other snapshots")
        start = model.position(named[0])
        ends = [(earlier, model.inherited[epoch, earlier]) for earlier in range(epoch)]
        needed = [end for end in ends if end[1] and end > start]
        pinned = [(span.epoch, span.last) for span in spans if (span.epoch, span.last) > start]
        require(pinned == needed, "its base names other segments")

    def _number(self, snapshot: Snapshot) -> int:
        require(snapshot in self.snapshots, "nobody has sent that snapshot")
        return self.snapshots.index(snapshot)

    def _copies_put_if_absent_applied(self, replica, _, name, data, to_archive=False):
        model, copy = self.model, self._parse(name)
        epoch, sequence = copy.position
        if copy.is_chunk:
            return
        if copy.kind is Kind.BASE and not model.base[epoch]:
            self._do("put_base", epoch)
        elif copy.kind is Kind.SEGMENT and not model.segment[epoch, sequence]:
            self._do("put_segment", epoch, sequence - 1)
        elif copy.kind is Kind.SNAPSHOT and not model.snapshot[self._number(_snapshot(copy))]:
            self._do("put_snapshot", epoch, self._number(_snapshot(copy)), to_archive)
        elif copy.kind is Kind.MARKER and not model.marker[epoch]:
            self._do("put_marker", epoch)
        elif copy.kind is Kind.PACK and not model.pack[epoch, sequence]:
            for segment in held_by(copy):
                self._do("put_pack", *segment, to_archive)
                self.unconfirmed |= {segment}

    _archive_put_if_absent_applied = partialmethod(_copies_put_if_absent_applied, to_archive=True)

    def _copies_delete_applied(self, replica, _, name):
        copy = self._parse(name)
        require(copy and copy.kind is not Kind.UNKNOWN, "that is no copy's name")
        if _whole(copy) in self.unfinished or copy.kind is Kind.NOTICE:
            return
        if copy.is_chunk:
            # The model has no chunks. One may go only if its manifest, once stored, could.
            trial, manifest = self.copy(), name.rpartition(".")[0]
            trial._copies_put_if_absent_applied(replica, None, manifest, b"")
            trial._copies_delete_applied(replica, None, manifest)
            return
        if copy.kind is Kind.BASE:
            action, targets = "delete_base", [[copy.position.epoch]]
        elif copy.kind is Kind.MARKER:
            action, targets = "delete_marker", [[copy.position.epoch]]
        elif copy.kind is Kind.SNAPSHOT:
            action, targets = "delete_snapshot", [[self._number(_snapshot(copy))]]
        else:
            action = "delete_pack" if copy.kind is Kind.PACK else "delete_segment"
            targets = held_by(copy)
        # A delete does not say which of its replica's epochs sent it.
        refusal = NotEnabledError("it was never granted an epoch")
        for epoch in (epoch for epoch, owner in self.owners.items() if owner == replica):
            try:
                for target in targets:
                    self._do(action, epoch, *target)
                return
            except NotEnabledError as error:
                refusal = error
        raise refusal

    _archive_delete_applied = _copies_delete_applied

    def _client_serve_returned(self, replica, _, epoch):
        is_serving = self.model.phase[self._own(replica, epoch)] == SERVING
        require(is_serving, "a ledger is shown only after the renewal of its open")

    def _client_acknowledge_sent(self, replica, _, epoch, label):
        self.writes[epoch, label] = self.segments_sent.get(epoch, 0) + 1

    def _client_acknowledge_returned(self, replica, _, epoch, label):
        require((epoch, label) in self.writes, "the trace does not show when it was made")
        self._do("acknowledge", self._own(replica, epoch), self.writes[epoch, label])


def held_by(copy: ObjectName) -> list[Position]:
    """The segments in a pack. For a segment, that one."""
    first = copy.parent.sequence + 1 if copy.kind is Kind.PACK else copy.position.sequence
    return [Position(copy.position.epoch, n) for n in range(first, copy.position.sequence + 1)]


def _handler(call: TraceEvent) -> str:
    return f"_{call.store}_{call.method}_{call.phase}"


def _copied(part):
    """A deep copy. It skips the immutable parts, and so is several times faster than `deepcopy`."""
    if isinstance(part, Interpretation | ProtocolModel | Table):
        twin = object.__new__(type(part))
        twin.__dict__ = {name: _copied(each) for name, each in vars(part).items()}
        return twin
    return dict(part) if isinstance(part, dict) else part


def _value(part):
    if isinstance(part, Table):
        return frozenset(cell for cell in part.cells.items() if cell[1])
    if isinstance(part, Interpretation | ProtocolModel):
        return tuple(map(_value, vars(part).values()))
    return frozenset(part.items()) if isinstance(part, dict) else part


def _whole(copy: ObjectName) -> tuple:
    """The same for a manifest and each of its chunks."""
    return copy.kind, copy.position, copy.time_ms


def _snapshot(copy: ObjectName) -> Snapshot:
    return Snapshot(copy.position, copy.time_ms)
