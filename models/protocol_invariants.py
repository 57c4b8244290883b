"""What the protocol promises, and the lemmas that make those promises inductive.

An epoch is a *candidate* while some opener may yet continue it or it may yet serve: it has been
restored, and lies above the floor and not below the watermark. The argument is that every
candidate descends from every epoch that has served since the last forget.
"""

from dataclasses import dataclass

from models.lease_row import NOBODY
from models.protocol import NEW, RESTORED, SERVING, EpochId, ProtocolModel, Sequence, SnapshotId
from models.proving import invariant
from models.symbolic import one_branch
from tenure.copies import plan


@dataclass
class ProtocolInvariants(ProtocolModel):
    """The protocol's model together with the invariants that are proved of it."""

    SEARCH_DOMAIN = range(4)
    TOUR = """acquire restore put_base renew put_segment confirm acknowledge
        put_marker put_pack confirm_pack delete_segment
        take_snapshot put_snapshot take_snapshot put_snapshot take_snapshot put_snapshot
        trim delete_snapshot release acquire restore put_base renew delete_base
        acquire mark_forgotten delete_pack delete_marker"""

    @one_branch
    def is_candidate(self, epoch):
        return (
            self.phase[epoch] != NEW
            and epoch > self.row.floor
            and epoch >= self.row.watermark.epoch
        )

    @one_branch
    def _has_segment(self, epoch, of_epoch, sequence):
        if of_epoch == epoch:
            return self.segment[epoch, sequence]
        return 1 <= sequence <= self.inherited[epoch, of_epoch]

    @one_branch
    def _counts(self, epoch):
        return self.is_candidate(epoch) or self.phase[epoch] == SERVING

    @one_branch
    def _follows(self, epoch, served):
        return self.is_candidate(epoch) and served < epoch and self.phase[served] == SERVING

    def instantiation_hints(self, kind, at_hand):
        epochs = at_hand["EpochId"]
        if kind == "EpochId":
            return self.row.watermark.epoch, self.row.floor
        if kind == "Sequence":
            return tuple(self.confirmed[e] for e in epochs)
        tables = self.older, self.newer, self.oldest_kept, self.next_kept
        return tuple(table[e] for table in tables for e in epochs)

    # The promises.

    @invariant
    def every_later_owner_has_every_acknowledged_write(self, epoch: EpochId, earlier: EpochId):
        """COPY-3, COPY-8: an epoch inherits all that earlier epochs of its life acknowledged."""
        is_later = self._counts(epoch) and self.floor_at_grant[epoch] < earlier < epoch
        return not is_later or self.acknowledged[earlier] <= self.inherited[epoch, earlier]

    @one_branch
    def _needs_segment(self, epoch, of_epoch, sequence):
        """All since the older snapshot, so that a fallback works too."""
        return (
            self.is_candidate(epoch)
            and self._has_segment(epoch, of_epoch, sequence)
            and (of_epoch, sequence) > self.position(self.oldest_kept[epoch])
        )

    @one_branch
    def _can_be_found(self, is_archived, of_epoch):
        return not is_archived or (self.marker[of_epoch] and not self.marker_deleted[of_epoch])

    @invariant
    def needed_segments_are_stored(self, epoch: EpochId, of_epoch: EpochId, sequence: Sequence):
        """COPY-13, COPY-14, COPY-21, COPY-29: by itself, or in a pack that a listing finds."""
        at = of_epoch, sequence
        is_loose = self.segment[at] and not self.segment_deleted[at]
        is_packed = self.pack[at] and not self.pack_deleted[at]
        is_found = is_packed and self._can_be_found(self.pack_archived[at], of_epoch)
        return not self._needs_segment(epoch, *at) or is_loose or is_found

    @one_branch
    def _needs_snapshot(self, epoch, number):
        is_kept = number > 0 and number >= self.oldest_kept[epoch]
        return self.is_candidate(epoch) and self.is_in_timeline(number, epoch) and is_kept

    @invariant
    def needed_snapshots_are_stored(self, epoch: EpochId, number: SnapshotId):
        """COPY-13, COPY-14, COPY-29: nothing deletes or hides one that a restore may start from."""
        is_found = self._can_be_found(self.snapshot_archived[number], self.snapshot_epoch[number])
        is_stored = self.snapshot[number] and not self.snapshot_deleted[number]
        return not self._needs_snapshot(epoch, number) or (is_stored and is_found)

    @invariant
    def needed_bases_are_stored(self, epoch: EpochId):
        """COPY-14: no sweep deletes a base that an open may still continue."""
        return not self.is_candidate(epoch) or not self.base_deleted[epoch]

    @invariant
    def a_forgotten_life_never_returns(self, epoch: EpochId, forgetter: EpochId):
        """COPY-15: not even to a deposed opener. The next invariant says what a life holds."""
        is_later = self.phase[epoch] != NEW and self.forgot[forgetter] and forgetter < epoch
        return not is_later or self.life[epoch] > forgetter

    @invariant
    def a_history_holds_only_its_own_life(self, epoch: EpochId, of_epoch: EpochId):
        def is_own(number):
            return number == 0 or self.life[epoch] <= self.snapshot_epoch[number] < epoch

        has_none = self.inherited[epoch, of_epoch] == 0
        if self.phase[epoch] == NEW:
            return has_none
        return (
            (has_none or self.life[epoch] <= of_epoch < epoch)
            and is_own(self.older[epoch])
            and is_own(self.newer[epoch])
        )

    @invariant
    def sound_copies_are_never_called_damaged(self):
        """COPY-10: with no damage, no opener finds that the copies end before the watermark."""
        return not self.false_alarm

    @invariant
    def sound_stores_are_never_called_mismatched(self, epoch: EpochId, sequence: Sequence):
        """COPY-11: with one lease store, no segment lies in an epoch that the row lacks."""
        return not self.segment[epoch, sequence] or not plan.is_unreported(epoch, self.row)

    # Lemmas: the row.

    @invariant
    def the_row_is_in_range(self):
        row = self.row
        return (
            0 <= row.floor <= row.epoch
            and 0 <= row.watermark.epoch <= row.epoch
            and (row.floor == 0 or self.forgot[row.floor])
            and (row.epoch > 0 or row.owner == NOBODY)
        )

    @invariant
    def the_watermark_is_stored(self):
        epoch, sequence = self.row.watermark
        return 0 <= sequence <= self.confirmed[epoch] and (not epoch or self.base[epoch] == epoch)

    @invariant
    def a_grant_has_the_floor_of_its_time(self, epoch: EpochId):
        is_unchanged = self.row.floor < epoch <= self.row.epoch
        floor = self.floor_at_grant[epoch]
        return floor >= 0 and (not is_unchanged or floor == self.row.floor)

    @invariant
    def later_grants_know_of_a_forget(self, forgetter: EpochId, epoch: EpochId):
        if not self.forgot[forgetter]:
            return True
        is_later = forgetter < epoch <= self.row.epoch
        return forgetter <= self.row.floor and (
            not is_later or self.floor_at_grant[epoch] >= forgetter
        )

    # Lemmas: each epoch by itself.

    @invariant
    def an_epoch_opens_in_order(self, epoch: EpochId):
        phase, base = self.phase[epoch], self.base[epoch]
        if phase == NEW:
            return not base and self.older[epoch] == self.newer[epoch] == 0
        return (
            1 <= self.life[epoch] <= epoch <= self.row.epoch
            and (not base or epoch <= base <= self.row.epoch)
            and (phase == RESTORED or (phase == SERVING and epoch <= self.row.watermark.epoch))
        )

    @invariant
    def only_a_stored_base_is_deleted(self, epoch: EpochId):
        return self.base[epoch] or not self.base_deleted[epoch]

    @invariant
    def only_a_stored_segment_is_deleted(self, epoch: EpochId, sequence: Sequence):
        return self.segment[epoch, sequence] or not self.segment_deleted[epoch, sequence]

    @invariant
    def only_a_stored_snapshot_is_deleted(self, number: SnapshotId):
        return self.snapshot[number] or not self.snapshot_deleted[number]

    @invariant
    def segments_are_stored_in_order(self, epoch: EpochId, sequence: Sequence, before: Sequence):
        stored = self.segment[epoch, sequence]
        return not stored or (
            self.phase[epoch] == SERVING
            and sequence >= 1
            and epoch <= stored <= self.row.epoch
            and (not 1 <= before <= sequence or 0 < self.segment[epoch, before] <= stored)
        )

    @invariant
    def what_is_confirmed_was_stored_before_the_next_grant(self, epoch: EpochId):
        confirmed = self.confirmed[epoch]
        return 0 <= self.acknowledged[epoch] <= confirmed and (
            not confirmed or (epoch > 0 and self.segment[epoch, confirmed] == epoch)
        )

    @invariant
    def a_snapshot_follows_its_segment(self, number: SnapshotId):
        epoch, sequence = self.position(number)
        stored = self.snapshot[number]
        if not 1 <= number <= self.snapshots_taken:
            return self.snapshots_taken >= 0 and epoch == sequence == stored == 0
        return (
            self.phase[epoch] != NEW
            and number > self.newer[epoch]
            and 0 <= sequence <= self.last_cut[epoch]
            and (not sequence or self.segment[epoch, sequence])
            and (not stored or epoch <= stored <= self.row.epoch)
        )

    @invariant
    def snapshots_are_taken_in_order(self, first: SnapshotId, second: SnapshotId):
        is_pair = first < second and self.snapshot_epoch[first] == self.snapshot_epoch[second] > 0
        return not is_pair or self.snapshot_sequence[first] <= self.snapshot_sequence[second]

    @invariant
    def a_base_names_snapshots_in_order(self, epoch: EpochId):
        older, newer = self.older[epoch], self.newer[epoch]
        is_in_order = 0 <= older < newer <= self.snapshots_taken or older == newer == 0
        return is_in_order and self.position(older) <= self.position(newer)

    @invariant
    def the_kept_snapshots_were_stored_before_the_next_grant(self, epoch: EpochId):
        @one_branch
        def is_sure(number):
            is_own = self.snapshot_epoch[number] == epoch == self.snapshot[number]
            return number in (self.older[epoch], self.newer[epoch]) or (epoch > 0 and is_own)

        oldest, following = self.oldest_kept[epoch], self.next_kept[epoch]
        is_in_order = self.older[epoch] <= oldest < following or oldest == following == 0
        return is_in_order and is_sure(oldest) and is_sure(following)

    # Lemmas: packs and the archive.

    @invariant
    def a_needed_segment_goes_only_for_a_pack_that_stays(
        self, epoch: EpochId, of_epoch: EpochId, sequence: Sequence
    ):
        at = of_epoch, sequence
        return not self._needs_segment(epoch, *at) or (
            self.segment[at]
            and (self.spare[at] or not self.segment_deleted[at])
            and not self.pack_deleted[at]
            and not self.marker_deleted[of_epoch]
        )

    @invariant
    def a_spare_segments_pack_was_stored_before_the_next_grant(
        self, epoch: EpochId, sequence: Sequence
    ):
        at = epoch, sequence
        return not self.spare[at] or 0 < self.pack[at] <= self.row.watermark.epoch

    @invariant
    def a_pack_follows_its_segment_and_its_marker(self, epoch: EpochId, sequence: Sequence):
        at = epoch, sequence
        if not self.pack[at]:
            return not self.pack_deleted[at]
        is_marked = not self.pack_archived[at] or 0 < self.marker[epoch] <= self.pack[at]
        return is_marked and 0 < self.segment[at] <= self.pack[at] <= self.row.epoch

    @invariant
    def a_snapshot_follows_its_marker(self, number: SnapshotId):
        marker = self.marker[self.snapshot_epoch[number]]
        return not self.snapshot_archived[number] or 0 < marker <= self.snapshot[number]

    @invariant
    def a_needed_snapshots_marker_stays(self, epoch: EpochId, number: SnapshotId):
        is_deleted = self.marker_deleted[self.snapshot_epoch[number]]
        return not self._needs_snapshot(epoch, number) or not is_deleted

    @invariant
    def a_candidates_own_marker_stays(self, epoch: EpochId):
        marker = self.marker[epoch]
        if not marker:
            return not self.marker_deleted[epoch]
        is_in_order = self.phase[epoch] != NEW and 0 < marker <= self.row.epoch
        return is_in_order and not (self.is_candidate(epoch) and self.marker_deleted[epoch])

    # Lemmas: a candidate descends from all that have served.

    @invariant
    def it_has_what_they_confirmed(self, epoch: EpochId, earlier: EpochId):
        is_later = self._counts(epoch) and self.floor_at_grant[epoch] < earlier < epoch
        return not is_later or self.confirmed[earlier] <= self.inherited[epoch, earlier]

    @invariant
    def it_has_no_segment_that_they_left_out(
        self, epoch: EpochId, served: EpochId, earlier: EpochId
    ):
        inherited = self.inherited[epoch, earlier]
        applies = self._follows(epoch, served) and earlier < served
        return inherited >= 0 and (not applies or inherited <= self.inherited[served, earlier])

    @invariant
    def it_has_no_snapshot_that_they_left_out(self, epoch: EpochId, served: EpochId):
        @one_branch
        def is_theirs_too(number):
            is_earlier = 0 < self.snapshot_epoch[number] < served
            return not is_earlier or number in (self.older[served], self.newer[served])

        if not self._follows(epoch, served):
            return True
        return is_theirs_too(self.older[epoch]) and is_theirs_too(self.newer[epoch])

    @invariant
    def it_needs_nothing_that_they_trimmed(self, epoch: EpochId, served: EpochId):
        if not self._follows(epoch, served) or served <= self.row.floor:
            return True
        theirs, own = self.oldest_kept[served], self.older[epoch]
        return theirs <= own and self.position(theirs) <= self.position(own)
