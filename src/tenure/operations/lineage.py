"""Which histories a tenant may have had, when its newest base is lost (OPS-17).

An epoch continues the newest base that its opener listed, and only its own base records which one
that was. It need not be the nearest base below, because a deposed opener's base can be stored after
the listing. But an epoch that served had stored its base before any successor listed, so no
successor continued an older one.

`lineages` therefore walks the epochs upwards with a list of candidates. An epoch that is known to
have served replaces the list with its own histories, and any other epoch adds its own to the list.
An epoch whose base is lost may have continued any candidate that its first segment fits.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from tenure.copies import encoding, names, plan, points
from tenure.copies.encoding import Base
from tenure.copies.names import Kind, ObjectName
from tenure.copies.objects import TenantObjects
from tenure.copies.plan import Branch, HistoryTree, Snapshot, Timeline
from tenure.copies.sealed import SealedObjects
from tenure.copies.storage import Storage, StoredHistory
from tenure.errors import CopyDamagedError, StoreMismatchError
from tenure.lease.rules import ORIGIN, LeaseRecord, Position, exists

NO_RECORD = 0
"""Stands for a lineage's first epoch if the tenant was new, or if all that it had is lost."""


class Lineage(NamedTuple):
    """One history that the tenant may have had, and the epochs that lead to it."""

    epochs: tuple[int, ...]
    """First an epoch whose history is known, then the epochs with lost bases that followed it."""
    found: StoredHistory

    @property
    def history(self) -> HistoryTree:
        return self.found.base.history

    def with_history(self, epochs: tuple[int, ...], history: HistoryTree) -> "Lineage":
        epoch, recorded = self.found
        return Lineage(epochs, StoredHistory(epoch, recorded._replace(history=history)))


def _begun_epochs(listing: Sequence[ObjectName], row: LeaseRecord) -> list[int]:
    """The epochs that have or had a base. A snapshot alone may be from an unfinished import."""
    with_base = {copy.position.epoch for copy in listing if copy.kind is Kind.BASE}
    return sorted(with_base | _served_epochs(listing, row))


def lineages(
    storage: Storage, objects: TenantObjects, listing: Sequence[ObjectName], row: LeaseRecord
) -> list[Lineage]:
    """Every history that the newest epoch may have had; none if no base can be read."""
    epochs = _begun_epochs(listing, row)
    # No history can bypass these epochs: those that served, and the newest.
    certain = _served_epochs(listing, row) | set(epochs[-1:])
    bases = _read_bases(storage, objects, listing, certain)
    possible: list[Lineage] = []
    for epoch in epochs:
        if recorded := bases.get(epoch):
            as_recorded = Lineage((epoch,), StoredHistory(epoch, recorded))
            timeline = plan.continued(
                recorded.history.timeline, listing, plan.head_of(listing, epoch)
            )
            own = [as_recorded.with_history((epoch,), recorded.history._replace(timeline=timeline))]
            possible = possible or _replaced_history(as_recorded)
        else:
            own = _lineages_without_base(possible, objects, listing, epoch)
        possible = own if epoch in certain else possible + own
        # Epochs that wrote nothing leave the timeline as it was, so keep only the newest lineage of
        # each timeline.
        possible = list({each.history.timeline: each for each in possible}.values())
    return _with_empty_candidate(*possible) if len(possible) == 1 else possible


def _served_epochs(listing: Sequence[ObjectName], row: LeaseRecord) -> set[int]:
    """The epochs known to have served: those that stored a commit, and the watermark's."""
    wrote = {c.position.epoch for c in listing if c.position.sequence and not c.is_chunk}
    return wrote | {row.watermark.epoch} if exists(row) else wrote


def _read_bases(
    storage: Storage, objects: TenantObjects, listing: Sequence[ObjectName], certain: set[int]
) -> dict[int, Base]:
    """The bases that verify, from the newest back to the first whose epoch is in `certain`."""
    bases = {}
    for epoch in sorted((c.position.epoch for c in listing if c.kind is Kind.BASE), reverse=True):
        with suppress(CopyDamagedError):
            bases[epoch] = _read_base(storage, objects, epoch)
            if epoch in certain:
                break
    return bases


def _read_base(storage: Storage, objects: TenantObjects, epoch: int) -> Base:
    """Read a base, even one that was written under another lease store."""
    name = names.base_name(epoch)
    data, whole_name = objects.get(name), objects.prefix + name
    try:
        return encoding.decode_base(data, whole_name, storage.store_id(), storage.keys)
    except StoreMismatchError:
        written_for, _ = encoding.split_base(data, whole_name)
        return encoding.decode_base(data, whole_name, written_for, storage.keys)


def _replaced_history(oldest: Lineage) -> list[Lineage]:
    """If the oldest readable base is an import's or a rollback's, the history that it replaced.

    That base may have been stored too late for any successor to list it. The successors then
    continued the replaced history, whose own base may be gone, so it is taken from the branch.
    """
    timeline, branches = oldest.history
    if timeline.snapshots[0].position.epoch != oldest.found.epoch or not branches:
        return []
    left = branches[-1].timeline
    return [oldest.with_history((points.end(left).epoch,), HistoryTree(left, branches[:-1]))]


def _with_empty_candidate(only: Lineage) -> list[Lineage]:
    """Add the empty ledger as a candidate, if the only one is an import with no write after it.

    The import's base may have been stored too late, and the later epochs then started empty.
    """
    timeline, (first, *later) = only.history.timeline, only.epochs
    is_bare = timeline.snapshots[0].position == points.end(timeline) == (first, 0)
    if not (later and is_bare):
        return [only]
    empty = HistoryTree(Timeline((Snapshot(ORIGIN, only.found.base.time_ms),)))
    return [only.with_history((NO_RECORD, *later), empty), only]


def _lineages_without_base(
    parents: list[Lineage], objects: TenantObjects, listing: Sequence[ObjectName], epoch: int
) -> list[Lineage]:
    """The histories that an epoch with a lost base may have had, one for each possible parent.

    Parents that the epoch's first segment does not fit are left out, unless it fits none.
    """
    head = plan.head_of(listing, epoch)
    manifests = (c for c in listing if c.kind is Kind.SNAPSHOT and not c.is_chunk)
    own = sorted(Snapshot(c.position, c.time_ms) for c in manifests if c.position.epoch == epoch)
    fitting: list[Lineage] = []
    others: list[Lineage] = []
    for parent in parents:
        (timeline, branches), fits = parent.history, True
        if own and not own[0].position.sequence:
            # A snapshot at sequence 0 may be an import's or a rollback's. A restore must never fall
            # back past one of those (COPY-9), so start a new timeline.
            timeline, branches = Timeline(tuple(own)), (*branches, Branch(timeline, own[0].time_ms))
        else:
            with suppress(CopyDamagedError):
                sealed = SealedObjects(objects, parent.found.base.data_key)
                tip = sealed.get_segment(Position(epoch, 1)).header.parent
                timeline = _without_late_uploads(timeline, tip)
                fits = _tip_of(sealed, timeline) == tip
        history = HistoryTree(plan.continued(timeline, listing, head), branches)
        (fitting if fits else others).append(parent.with_history((*parent.epochs, epoch), history))
    return fitting or others


def _without_late_uploads(timeline: Timeline, tip: Position) -> Timeline:
    """COPY-8: cut off what a deposed owner stored past `tip`, where its successor started."""
    kept = [s for s in timeline.snapshots if s.position <= tip or not s.position.sequence]
    return Timeline(tuple(kept) or timeline.snapshots, points.spans_through(timeline.spans, tip))


def _tip_of(sealed: SealedObjects, timeline: Timeline) -> Position:
    """The position that a segment which follows this timeline would name as its parent."""
    end = points.end(timeline)
    if end.sequence or end == ORIGIN:
        return end
    return sealed.get_part(names.snapshot_name(*timeline.snapshots[-1])).header.parent
