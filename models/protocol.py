"""The protocol of the copies at `rpo=0`: open, commit, pack, snapshot, prune, sweep and forget.

There may be any number of epochs, segments and snapshots. Decisions are the shipped scalar
functions of lease/rules.py and copies/plan.py. The rest is abstracted as follows, each time by
allowing more than the code does. abstraction.py checks real traces against these same actions:
every one that models/exploration finds, and those that the simulation draws.

- Clocks: none. Every acquire finds the lease expired, and every renewal finds it live. There is
  no fence, so any owner, however long deposed, may take its next step at any moment.
- Owners: one for each epoch, all with the same id, so that only the epoch tells them apart.
- Late calls: an upload or a delete is the moment at which it lands. A right to make one is never
  taken back, so it may land at any later time, or again. An owner may know at once that it did.
- Listings are not atomic. One must show what was stored before its opener's grant and has never
  been deleted. It may show or miss whatever else was ever stored.
- Contents: a write is the segment that holds it, and a history is how many segments of each epoch
  it has. A chunked copy is its manifest. Snapshots are numbered as they are taken, from the empty
  origin, 0. A pack is a second copy of each of its segments, and these may be stored, listed and
  deleted one by one. Differences and checksums are not there.
- The archive: any pack or snapshot may go there. A listing need show it only if it must also show
  the marker of that very epoch.
- Retention: none. An owner may delete whatever its two newest snapshots do not need, and any
  earlier base.

Left out: damaged copies and a rolled-back lease store, `rpo > 0`, imports and exports. The
functions of plan.py that take lists are described here by what they return, and are not run.
"""

from dataclasses import dataclass, field
from typing import NewType

from models.lease_row import STORE
from models.proving import Model, action, require
from models.symbolic import Grid, Table, one_branch
from models.traces import Arrow
from tenure.copies import plan
from tenure.lease import rules
from tenure.lease.rules import ORIGIN, Holder, LeaseRecord, Position, Refusal

EpochId = NewType("EpochId", int)
Sequence = NewType("Sequence", int)
SnapshotId = NewType("SnapshotId", int)
"""Snapshots are numbered in the order in which they are taken."""

COPIES, ARCHIVE = "copy store", "archive"
NEW, RESTORED, SERVING = range(3)

_OWNER = 0
_TTL_MS = 1


def _owner(epoch) -> str:
    return f"owner {epoch}"


@dataclass
class ProtocolModel(Model):
    """The lease row, the stored objects and each owner's knowledge, with the protocol's actions."""

    row: LeaseRecord = field(default_factory=LeaseRecord)

    # By object: the row's epoch when it was first stored, and whether it was ever deleted.
    base: Table = field(default_factory=Table)
    base_deleted: Table = field(default_factory=Table)
    segment: Grid = field(default_factory=Grid)
    segment_deleted: Grid = field(default_factory=Grid)
    snapshot: Table = field(default_factory=Table)
    snapshot_deleted: Table = field(default_factory=Table)
    pack: Grid = field(default_factory=Grid)
    """By segment: the same, for a pack that holds it."""
    pack_deleted: Grid = field(default_factory=Grid)
    marker: Table = field(default_factory=Table)
    marker_deleted: Table = field(default_factory=Table)

    pack_archived: Grid = field(default_factory=Grid)
    snapshot_archived: Table = field(default_factory=Table)
    spare: Grid = field(default_factory=Grid)
    """By segment: whether an owner has confirmed since it knew of a pack that holds it."""

    snapshots_taken: int = 0
    snapshot_epoch: Table = field(default_factory=Table)
    snapshot_sequence: Table = field(default_factory=Table)

    # By epoch: what its base says.
    life: Table = field(default_factory=Table)
    """The epoch that made the data key."""
    inherited: Grid = field(default_factory=Grid)
    older: Table = field(default_factory=Table)
    newer: Table = field(default_factory=Table)

    # By epoch: what its owner knows.
    phase: Table = field(default_factory=Table)
    floor_at_grant: Table = field(default_factory=Table)
    confirmed: Table = field(default_factory=Table)
    acknowledged: Table = field(default_factory=Table)
    last_cut: Table = field(default_factory=Table)
    oldest_kept: Table = field(default_factory=Table)
    next_kept: Table = field(default_factory=Table)
    forgot: Table = field(default_factory=Table)

    false_alarm: bool = False

    def position(self, snapshot):
        return Position(self.snapshot_epoch[snapshot], self.snapshot_sequence[snapshot])

    @one_branch
    def is_in_timeline(self, snapshot, epoch):
        """Whether that epoch's base names the snapshot, or that epoch has stored it."""
        if snapshot in (self.older[epoch], self.newer[epoch]):
            return True
        return self.snapshot[snapshot] and self.snapshot_epoch[snapshot] == epoch

    def _apply(self, answer):
        require(not isinstance(answer, Refusal), "the lease store refuses this")
        self.row = answer

    def _confirm(self, epoch):
        require(rules.is_held_by(self.row, Holder(_OWNER, epoch)), "the row names another grant")
        yield Arrow(_owner(epoch), STORE, "confirm")

    # Opening.

    @action
    def acquire(self):
        self._apply(rules.acquire(self.row, _OWNER, None, self.row.expires_ms, _TTL_MS))
        self.floor_at_grant[self.row.epoch] = self.row.floor
        yield Arrow(_owner(self.row.epoch), STORE, f"acquire: epoch {self.row.epoch}")

    @action
    def restore(
        self, epoch: EpochId, parent: EpochId, head: Sequence, older: SnapshotId, newer: SnapshotId
    ):
        """Continue `parent`, or nothing if that is 0, up to its segment `head`."""
        require(1 <= epoch <= self.row.epoch, "an opener lists only after its grant")
        require(self.phase[epoch] == NEW, "an epoch is opened once")
        require(self._is_highest_base(parent, epoch), "that is not the highest base")
        require(self._is_head(head, parent, epoch, newer), "that is not the highest segment")
        require(self._are_newest(older, newer, parent, epoch), "those are not the newest snapshots")
        found = f"epoch {parent} up to segment {head}" if parent else "nothing to continue"
        yield Arrow(_owner(epoch), COPIES, f"list: finds {found}")
        if self._reports_damage(epoch, Position(parent, head)):
            self.false_alarm = True
            yield Arrow(
                _owner(epoch), _owner(epoch), "refuses: the copies end before the watermark"
            )
            return
        self.phase[epoch] = RESTORED
        self.life[epoch] = self.life[parent] if parent else epoch
        self.inherited.copy_row(epoch, parent)
        self.inherited[epoch, parent] = head
        self.older[epoch] = self.oldest_kept[epoch] = older
        self.newer[epoch] = self.next_kept[epoch] = newer

    @one_branch
    def _is_highest_base(self, parent, epoch):
        def counts(other):
            return not plan.is_forgotten(other, self.floor_at_grant[epoch])

        def is_not_higher(other: EpochId):
            is_listed = self.base[other] < epoch and not self.base_deleted[other]
            return not is_listed or not counts(other) or other <= parent

        may_be = not parent or (self.base[parent] and counts(parent))
        return may_be and plan.is_earlier(parent, epoch) and self.base.every(is_not_higher)

    @one_branch
    def _is_head(self, head, parent, epoch, newer):
        def is_not_higher(other: EpochId, sequence: Sequence):
            segment = other, sequence
            is_listed = self.segment[segment] < epoch and not self.segment_deleted[segment]
            return other != parent or not is_listed or sequence <= head

        def is_no_pack_higher(other: EpochId, sequence: Sequence):
            at = other, sequence
            is_listed = self.pack[at] < epoch and not self.pack_deleted[at]
            is_known = is_listed and self._is_searched(self.pack_archived[at], other, epoch)
            return other != parent or not is_known or sequence <= head

        least = self.snapshot_sequence[newer] if self.snapshot_epoch[newer] == parent else 0
        may_be = head == least or (head > least and self.segment[parent, head])
        return may_be and self.segment.every(is_not_higher) and self.pack.every(is_no_pack_higher)

    @one_branch
    def _is_searched(self, is_archived, of_epoch, epoch):
        """Whether the opener of `epoch` must list the store in which an object lies."""
        is_marked = 0 < self.marker[of_epoch] < epoch and not self.marker_deleted[of_epoch]
        return not is_archived or is_marked

    @one_branch
    def _are_newest(self, older, newer, parent, epoch):
        def is_not_newer(other: SnapshotId):
            is_listed = self.snapshot[other] < epoch and not self.snapshot_deleted[other]
            is_searched = self._is_searched(self.snapshot_archived[other], parent, epoch)
            is_known = self.snapshot_epoch[other] == parent and is_listed and is_searched
            return not is_known or other <= older or other == newer

        return (
            self.is_in_timeline(older, parent)
            and self.is_in_timeline(newer, parent)
            and (older < newer or older == newer == 0)
            and self.older[parent] <= older
            and (self.newer[parent] <= older or self.newer[parent] == newer)
            and self.snapshot.every(is_not_newer)
        )

    @one_branch
    def _reports_damage(self, epoch, head):
        """A deposed opener's refusal does no harm, so the model lets that one go on."""
        return self.row.floor < epoch == self.row.epoch and plan.ends_before_watermark(
            head, self.row
        )

    @action
    def put_base(self, epoch: EpochId):
        require(self.phase[epoch] != NEW and not self.base[epoch], "a base follows a restore")
        self.base[epoch] = self.row.epoch
        yield Arrow(_owner(epoch), COPIES, "put its base")

    def _stored(self, epoch, sequence):
        require(self.base[epoch], "an epoch is reported only once its base is stored")
        require(sequence <= self.confirmed[epoch], "a segment is reported only once confirmed")
        return Position(epoch, sequence)

    @action
    def renew(self, epoch: EpochId, sequence: Sequence):
        require(not self.forgot[epoch], "a holder that has forgotten is over")
        holder, stored = Holder(_OWNER, epoch), self._stored(epoch, sequence)
        self._apply(rules.renew(self.row, holder, stored, self.row.expires_ms - 1, _TTL_MS))
        self.phase[epoch] = SERVING
        yield Arrow(_owner(epoch), STORE, f"renew, with watermark ({epoch}, {sequence})")

    @action
    def release(self, epoch: EpochId, reports, sequence: Sequence):
        stored = self._stored(epoch, sequence) if reports else ORIGIN
        self._apply(rules.release(self.row, Holder(_OWNER, epoch), stored))
        yield Arrow(_owner(epoch), STORE, "release")

    # Committing.

    @action
    def put_segment(self, epoch: EpochId, previous: Sequence):
        sequence = previous + 1
        require(self.phase[epoch] == SERVING, "a segment follows the renewal of its open")
        require(not self.segment[epoch, sequence])
        require(not previous or self.segment[epoch, previous], "the one before is not stored")
        self.segment[epoch, sequence] = self.row.epoch
        yield Arrow(_owner(epoch), COPIES, f"put segment ({epoch}, {sequence})")

    @action
    def confirm(self, epoch: EpochId, sequence: Sequence):
        require(self.segment[epoch, sequence], "a confirm counts only after its upload")
        yield from self._confirm(epoch)
        self.confirmed[epoch] = max(self.confirmed[epoch], sequence)

    @action
    def acknowledge(self, epoch: EpochId, sequence: Sequence):
        require(self.segment[epoch, sequence], "its segment is not stored")
        require(sequence <= self.confirmed[epoch], "no confirm has followed its upload")
        self.acknowledged[epoch] = max(self.acknowledged[epoch], sequence)
        yield Arrow(_owner(epoch), "client", f"acknowledge segment ({epoch}, {sequence})")

    # Packs and the archive.

    @action
    def put_marker(self, epoch: EpochId):
        require(self.phase[epoch] != NEW and not self.marker[epoch], "a marker follows a restore")
        self.marker[epoch] = self.row.epoch
        yield Arrow(_owner(epoch), COPIES, "put its marker")

    def _store_for(self, epoch, to_archive):
        require(not to_archive or self.marker[epoch], "the marker is not stored")
        return ARCHIVE if to_archive else COPIES

    @action
    def put_pack(self, epoch: EpochId, sequence: Sequence, to_archive):
        require(self.segment[epoch, sequence], "that segment is not stored")
        require(not self.pack[epoch, sequence])
        store = self._store_for(epoch, to_archive)
        self.pack[epoch, sequence] = self.row.epoch
        self.pack_archived[epoch, sequence] = 1 if to_archive else 0
        yield Arrow(_owner(epoch), store, f"put a pack with segment ({epoch}, {sequence})")

    @action
    def confirm_pack(self, epoch: EpochId, of_epoch: EpochId, sequence: Sequence):
        """The confirm after an owner's own pack, or the renewal after an opener has listed one."""
        require(self.phase[epoch] == SERVING, "it has not renewed")
        require(self.pack[of_epoch, sequence], "no pack holds that segment")
        yield from self._confirm(epoch)
        self.spare[of_epoch, sequence] = 1

    # Snapshots, and deleting.

    @action
    def take_snapshot(self, epoch: EpochId, sequence: Sequence):
        """Safety needs only a restore before this, not the renewal: see test_protocol.py."""
        require(self.phase[epoch] == SERVING, "a snapshot follows the renewal of its open")
        require(sequence >= self.last_cut[epoch], "snapshots are taken in order")
        require(not sequence or self.segment[epoch, sequence], "its segment is not stored")
        number = self.snapshots_taken = self.snapshots_taken + 1
        self.snapshot_epoch[number] = epoch
        self.snapshot_sequence[number] = self.last_cut[epoch] = sequence
        yield Arrow(
            _owner(epoch), _owner(epoch), f"takes snapshot {number} at ({epoch}, {sequence})"
        )

    @action
    def put_snapshot(self, epoch: EpochId, number: SnapshotId, to_archive):
        require(self.snapshot_epoch[number] == epoch > 0 and not self.snapshot[number])
        store = self._store_for(epoch, to_archive)
        self.snapshot[number] = self.row.epoch
        self.snapshot_archived[number] = 1 if to_archive else 0
        yield Arrow(_owner(epoch), store, f"put snapshot {number}")

    @action
    def trim(self, epoch: EpochId, older: SnapshotId, newer: SnapshotId):
        """Decide to keep only these two snapshots, and what follows the older."""
        require(self.phase[epoch] == SERVING and self.oldest_kept[epoch] <= older < newer)
        require(self.is_in_timeline(older, epoch) and self.is_in_timeline(newer, epoch))
        yield from self._confirm(epoch)
        self.oldest_kept[epoch], self.next_kept[epoch] = older, newer
        yield Arrow(_owner(epoch), _owner(epoch), f"keeps snapshots {older} and {newer}")

    @one_branch
    def _may_delete(self, epoch, of_epoch, is_named, is_superseded):
        if self.forgot[epoch] and plan.is_forgotten(of_epoch, epoch):
            return True
        if self.phase[epoch] != SERVING:
            return False
        return is_superseded() or (plan.is_earlier(of_epoch, epoch) and not is_named())

    @action
    def delete_base(self, epoch: EpochId, of_epoch: EpochId):
        require(self.base[of_epoch])
        allowed = self._may_delete(epoch, of_epoch, lambda: False, lambda: False)
        require(allowed, "that base is neither earlier nor forgotten")
        self.base_deleted[of_epoch] = 1
        yield Arrow(_owner(epoch), COPIES, f"delete the base of epoch {of_epoch}")

    @one_branch
    def _is_needless(self, epoch, of_epoch, sequence):
        return self._may_delete(
            epoch,
            of_epoch,
            lambda: sequence <= self.inherited[epoch, of_epoch],
            lambda: plan.is_covered(
                Position(of_epoch, sequence), self.position(self.oldest_kept[epoch])
            ),
        )

    @action
    def delete_segment(self, epoch: EpochId, of_epoch: EpochId, sequence: Sequence):
        require(self.segment[of_epoch, sequence])
        allowed = self.spare[of_epoch, sequence] or self._is_needless(epoch, of_epoch, sequence)
        require(allowed, "that segment is still needed")
        self.segment_deleted[of_epoch, sequence] = 1
        yield Arrow(_owner(epoch), COPIES, f"delete segment ({of_epoch}, {sequence})")

    @action
    def delete_pack(self, epoch: EpochId, of_epoch: EpochId, sequence: Sequence):
        require(self.pack[of_epoch, sequence])
        require(self._is_needless(epoch, of_epoch, sequence), "that pack is still needed")
        self.pack_deleted[of_epoch, sequence] = 1
        yield Arrow(_owner(epoch), COPIES, f"delete the pack with ({of_epoch}, {sequence})")

    @action
    def delete_marker(self, epoch: EpochId, of_epoch: EpochId):
        oldest, last = self.oldest_kept[epoch], self.inherited[epoch, of_epoch]

        @one_branch
        def is_kept(number):
            return number >= oldest and self.snapshot_epoch[number] == of_epoch

        @one_branch
        def is_named():
            is_covered = plan.is_covered(Position(of_epoch, last), self.position(oldest))
            has_snapshot = is_kept(self.older[epoch]) or is_kept(self.newer[epoch])
            return has_snapshot or (last > 0 and not is_covered)

        require(self.marker[of_epoch])
        allowed = self._may_delete(epoch, of_epoch, is_named, lambda: False)
        require(allowed, "the history still holds something of that epoch")
        self.marker_deleted[of_epoch] = 1
        yield Arrow(_owner(epoch), COPIES, f"delete the marker of epoch {of_epoch}")

    @action
    def delete_snapshot(self, epoch: EpochId, number: SnapshotId):
        require(self.snapshot[number])
        allowed = self._may_delete(
            epoch,
            self.snapshot_epoch[number],
            lambda: number in (self.older[epoch], self.newer[epoch]),
            lambda: self.snapshot_epoch[number] <= epoch and number < self.oldest_kept[epoch],
        )
        require(allowed, "that snapshot is still needed")
        self.snapshot_deleted[number] = 1
        yield Arrow(_owner(epoch), COPIES, f"delete snapshot {number}")

    @action
    def mark_forgotten(self, epoch: EpochId):
        self._apply(rules.mark_forgotten(self.row, Holder(_OWNER, epoch), self.row.expires_ms - 1))
        self.forgot[epoch] = 1
        yield Arrow(_owner(epoch), STORE, f"raise the floor to {epoch}")
