"""Making the most of copies that an open refuses."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from tenure.copies import base, names, plan
from tenure.copies.base import Base
from tenure.copies.names import Kind, Listed
from tenure.copies.plan import Branch, History, Line, Snapshot
from tenure.copies.restore import restore
from tenure.copies.shelf import Archive, Shelf
from tenure.copies.survey import Found
from tenure.errors import CopyDamagedError, StoreMismatchError
from tenure.lease.rules import ORIGIN, LeaseRecord, Position, exists
from tenure.operations import timeline
from tenure.operations.desk import Desk
from tenure.operations.past import Past
from tenure.operations.when import Point
from tenure.pages import Progress


class Salvage(NamedTuple):
    found: Found | None
    """The newest base that can be read, with the history as far as it is known."""
    saved: Point | None
    lost_through: Position | None


def salvage(
    desk: Desk,
    shelf: Shelf,
    listing: Sequence[Listed],
    row: LeaseRecord,
    path: Path,
    progress: Progress,
) -> Salvage:
    """Write the newest ledger that can be restored to `path`; an empty one if there is none."""
    listing = [copy for copy in listing if not plan.is_forgotten(copy.position.epoch, row.floor)]
    epochs = _begun(listing, row)
    head = plan.head_of(listing, epochs[-1]) if epochs else ORIGIN
    known = max(head, row.watermark) if exists(row) else head
    found = _piece_together(desk, shelf, listing, epochs)
    if found:
        past = Past(desk, shelf, found.base, listing)
        whole = found.base.history.line
        build = partial(restore, past.archive, path=path, pool=desk.pool, progress=progress)
        if line := _restore_most(past.archive, whole, partial(build, listing=listing)):
            is_all = line == whole and not plan.falls_short(head, row)
            return Salvage(found, past.end_of(line), None if is_all else known)
    path.write_bytes(b"")
    return Salvage(found, None, max([known, *(copy.position for copy in listing)]))


def _begun(listing: Sequence[Listed], row: LeaseRecord) -> list[int]:
    """The epochs that have or had a base. A snapshot alone may be an import that never was."""
    manifests = [(copy.position.epoch, copy.kind) for copy in listing if not copy.is_chunk]
    proofs = Kind.BASE, Kind.SEGMENT
    return sorted({e for e, kind in manifests if kind in proofs or e == row.watermark.epoch})


def _piece_together(
    desk: Desk, shelf: Shelf, listing: Sequence[Listed], epochs: list[int]
) -> Found | None:
    for epoch in reversed(epochs):
        try:
            anchor = _read_base(desk, shelf, epoch)
        except CopyDamagedError:
            continue
        line = plan.continued(anchor.history.line, listing, plan.head_of(listing, epoch))
        history = anchor.history._replace(line=line)
        for later in epochs[epochs.index(epoch) + 1 :]:
            history = _bridged(history, Archive(shelf, anchor.data_key), listing, later)
        return Found(epoch, anchor._replace(history=history))
    return None


def _read_base(desk: Desk, shelf: Shelf, epoch: int) -> Base:
    """Whichever lease store it names."""
    name = names.base_name(epoch)
    data, whole_name = shelf.get(name), shelf.prefix + name
    try:
        return base.decode(data, whole_name, desk.store_id(), desk.keys)
    except StoreMismatchError:
        written_for, _ = base.split(data, whole_name)
        return base.decode(data, whole_name, written_for, desk.keys)


def _bridged(history: History, archive: Archive, listing: Sequence[Listed], epoch: int) -> History:
    """The history after an epoch whose base is lost, as that epoch's own objects show it."""
    line, branches = history
    head = plan.head_of(listing, epoch)
    manifests = (c for c in listing if c.kind is Kind.SNAPSHOT and not c.is_chunk)
    own = sorted(Snapshot(c.position, c.time_ms) for c in manifests if c.position.epoch == epoch)
    if own and not own[0].position.sequence:
        # It may have replaced the ledger, and a fallback never crosses a replace.
        line, branches = Line(tuple(own)), (*branches, Branch(line, own[0].time_ms))
    else:
        with suppress(CopyDamagedError):
            # COPY-8: what the owner before uploaded late was never part of this history.
            parent = archive.get_part(names.segment_name(Position(epoch, 1))).header.parent
            kept = [s for s in line.snapshots if s.position <= parent or not s.position.sequence]
            line = Line(tuple(kept) or line.snapshots, timeline.spans_through(line.spans, parent))
    return History(plan.continued(line, listing, head), branches)


def _restore_most(archive: Archive, line: Line, build: Callable[[Line], object]) -> Line | None:
    """Restore the line up to its first bad segment, and return as much of it as that was."""
    with suppress(CopyDamagedError):
        build(line)
        return line
    for snapshot in reversed(line.snapshots):
        name = names.snapshot_name(*snapshot)
        tip = ORIGIN if snapshot.position == ORIGIN else _parent_if_whole(archive, name)
        if tip is None:
            continue
        reached = snapshot.position
        for position in plan.positions(plan.spans_after(line.spans, reached)):
            if _parent_if_whole(archive, names.segment_name(position)) != tip:
                break
            reached = tip = position
        most = timeline.cut(line, reached)
        build(most)
        return most
    return None


def _parent_if_whole(archive: Archive, name: str) -> Position | None:
    try:
        manifest = archive.get_part(name)
        for number in range(manifest.number):
            archive.get_part(names.chunk_name(name, number))
    except CopyDamagedError:
        return None
    return manifest.header.parent
