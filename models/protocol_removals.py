"""The protocol's guards, each with the edit that takes it away.

These runs are up to fifteen actions long, too long for a blind search on every commit. So each
names its first actions. The solver finds their arguments, and the steps that follow.
"""

from models.protocol import ProtocolModel
from models.protocol_invariants import ProtocolInvariants
from models.removal import Edit, Removal
from tenure.copies import plan

_OPEN = "acquire restore put_base renew"
_SNAPSHOT = "take_snapshot put_snapshot"
_PACKED = "put_segment put_pack confirm_pack"

_LOST = (
    "every_later_owner_has_every_acknowledged_write",
    "An acknowledged write is not in the next owner's ledger.",
)
_NO_SEGMENT = "needed_segments_are_stored", "A segment that a restore needs is not there."
_NO_SNAPSHOT = "needed_snapshots_are_stored", "A snapshot that a restore needs is gone."
_NO_BASE = "needed_bases_are_stored", "The base that a restore needs is gone."
_REVIVED = "a_forgotten_life_never_returns", "A forgotten ledger and its data key are back."
_DAMAGED = "sound_copies_are_never_called_damaged", "The tenant is refused as damaged."
_MISMATCHED = (
    "sound_stores_are_never_called_mismatched",
    "A segment lies above the watermark, so a successor would refuse the stores as mismatched.",
)
_SERVES_FORGOTTEN = (
    "every_later_owner_has_every_acknowledged_write",
    "An owner serves without an acknowledged write, in an epoch that every later owner ignores.",
)


def _removal(guard: str, requirement: str, edit: Edit, harm: tuple, opening: str) -> Removal:
    return Removal(guard, requirement, edit, ProtocolInvariants, *harm, opening)


def _edit(method: str, old: str, new: str = "True") -> Edit:
    return Edit(ProtocolModel, method, old, new)


REMOVALS = [
    _removal(
        "a confirm comes before the acknowledgement",
        "COPY-3",
        _edit("acknowledge", "sequence <= self.confirmed[epoch]"),
        _LOST,
        f"{_OPEN} {_OPEN}",
    ),
    _removal(
        "the upload comes before the confirm",
        "COPY-3",
        _edit("confirm", "self.segment[epoch, sequence]"),
        _LOST,
        f"{_OPEN} confirm {_OPEN}",
    ),
    _removal(
        "a segment waits for the one before it",
        "COPY-4",
        _edit("put_segment", "not previous or self.segment[epoch, previous]"),
        _NO_SEGMENT,
        f"{_OPEN} put_segment acquire",
    ),
    _removal(
        "a snapshot waits for its segment",
        "COPY-4",
        _edit("take_snapshot", "not sequence or self.segment[epoch, sequence]"),
        _NO_SEGMENT,
        f"{_OPEN} {_SNAPSHOT} acquire",
    ),
    _removal(
        "the acquire comes before the listing",
        "COPY-8",
        _edit("restore", "epoch <= self.row.epoch", "epoch <= self.row.epoch + 1"),
        _LOST,
        f"{_OPEN} restore put_segment confirm acknowledge acquire put_base renew",
    ),
    _removal(
        "an opener continues the highest base",
        "COPY-8",
        _edit("_is_highest_base", "self.base.every(is_not_higher)"),
        _DAMAGED,
        f"{_OPEN} {_OPEN} acquire",
    ),
    _removal(
        "an opener replays up to the highest segment",
        "COPY-8",
        _edit("_is_head", "self.segment.every(is_not_higher)"),
        _LOST,
        f"{_OPEN} put_segment confirm acknowledge {_OPEN}",
    ),
    _removal(
        "an opener starts from the two newest snapshots",
        "COPY-13",
        _edit("_are_newest", "self.snapshot.every(is_not_newer)"),
        _NO_SEGMENT,
        f"{_OPEN} put_segment {_SNAPSHOT} {_SNAPSHOT} trim delete_segment acquire restore",
    ),
    _removal(
        "the watermark names only what is confirmed",
        "COPY-10",
        _edit("_stored", "sequence <= self.confirmed[epoch]"),
        _DAMAGED,
        f"{_OPEN} acquire restore",
    ),
    _removal(
        "the base is stored before its epoch is reported",
        "COPY-8",
        _edit("_stored", "self.base[epoch]"),
        _DAMAGED,
        "acquire restore renew acquire",
    ),
    _removal(
        "the renewal after the base comes before any segment",
        "COPY-8",
        _edit("put_segment", "self.phase[epoch] == SERVING", "self.base[epoch]"),
        _MISMATCHED,
        "acquire restore put_base",
    ),
    _removal(
        "a confirm comes before a prune",
        "COPY-13",
        _edit("trim", "yield from self._confirm(epoch)", "pass"),
        _NO_SEGMENT,
        f"{_OPEN} put_segment confirm {_OPEN} {_SNAPSHOT} {_SNAPSHOT} trim",
    ),
    _removal(
        "a prune keeps the segments that the previous snapshot does not cover",
        "COPY-13",
        Edit(plan, "is_covered", "segment <= snapshot", "segment.epoch <= snapshot.epoch"),
        _NO_SEGMENT,
        f"{_OPEN} {_SNAPSHOT} put_segment confirm {_SNAPSHOT} trim",
    ),
    _removal(
        "a prune keeps the previous snapshot",
        "COPY-13",
        _edit("delete_snapshot", "self.oldest_kept[epoch]", "self.next_kept[epoch]"),
        _NO_SNAPSHOT,
        f"{_OPEN} {_SNAPSHOT} {_SNAPSHOT} trim",
    ),
    _removal(
        "the renewal after the base comes before the sweep",
        "COPY-14",
        _edit("_may_delete", "self.phase[epoch] != SERVING", "not self.base[epoch]"),
        _DAMAGED,
        f"{_OPEN} acquire restore acquire put_base delete_base restore",
    ),
    _removal(
        "a sweep keeps what the base names",
        "COPY-14",
        _edit("_may_delete", "not is_named()"),
        _NO_SEGMENT,
        f"{_OPEN} put_segment {_OPEN}",
    ),
    _removal(
        "a sweep keeps the owner's own base",
        "COPY-14",
        Edit(plan, "is_earlier", "epoch < own_epoch", "epoch <= own_epoch"),
        _NO_BASE,
        _OPEN,
    ),
    _removal(
        "a sweep never touches a higher epoch",
        "COPY-14",
        Edit(plan, "is_earlier", "epoch < own_epoch", "epoch != own_epoch"),
        _NO_BASE,
        f"{_OPEN} {_OPEN}",
    ),
    _removal(
        "a pack is stored before its segments are deleted",
        "COPY-21",
        _edit("confirm_pack", "self.pack[of_epoch, sequence]"),
        _NO_SEGMENT,
        f"{_OPEN} put_segment confirm_pack",
    ),
    _removal(
        "a confirm comes between a pack and the deletion of its segments",
        "COPY-21",
        _edit("confirm_pack", "yield from self._confirm(epoch)", "yield from ()"),
        _LOST,
        f"{_OPEN} put_segment confirm acknowledge acquire put_pack confirm_pack delete_segment",
    ),
    _removal(
        "a pack stays although its segments are still there",
        "COPY-21",
        _edit(
            "delete_pack",
            "self._is_needless(epoch, of_epoch, sequence)",
            "not self.segment_deleted[of_epoch, sequence]",
        ),
        _NO_SEGMENT,
        f"{_OPEN} {_PACKED} delete_pack",
    ),
    _removal(
        "an opener counts the segments in packs",
        "COPY-21",
        _edit("_is_head", "self.pack.every(is_no_pack_higher)"),
        _LOST,
        f"{_OPEN} {_PACKED} confirm acknowledge delete_segment acquire",
    ),
    _removal(
        "the marker is stored before anything in the archive",
        "COPY-29",
        _edit("_store_for", "not to_archive or self.marker[epoch]"),
        _NO_SEGMENT,
        f"{_OPEN} {_PACKED} delete_segment",
    ),
    _removal(
        "a marker stays while the history holds a segment of its epoch",
        "COPY-29",
        _edit("delete_marker", "(last > 0 and not is_covered)", "False"),
        _NO_SEGMENT,
        f"{_OPEN} put_marker {_PACKED} delete_segment {_OPEN}",
    ),
    _removal(
        "a marker stays while the history holds a snapshot of its epoch",
        "COPY-29",
        _edit("delete_marker", "has_snapshot or ", ""),
        _NO_SNAPSHOT,
        f"{_OPEN} put_marker {_SNAPSHOT} {_OPEN}",
    ),
    _removal(
        "an opener ignores what is at or below the floor",
        "COPY-15",
        Edit(plan, "is_forgotten", "epoch <= floor", "False"),
        _REVIVED,
        f"{_OPEN} acquire mark_forgotten acquire",
    ),
    _removal(
        "forget raises the floor before it deletes",
        "COPY-15",
        _edit(
            "_may_delete", "self.forgot[epoch]", "epoch == self.row.epoch and not self.life[epoch]"
        ),
        _DAMAGED,
        f"{_OPEN} acquire delete_base acquire",
    ),
    _removal(
        "a holder that has forgotten never renews",
        "HOLD-6",
        _edit("renew", "not self.forgot[epoch]"),
        _SERVES_FORGOTTEN,
        f"{_OPEN} put_segment confirm acknowledge"
        " acquire mark_forgotten delete_base restore put_base renew",
    ),
    _removal(
        "forget deletes nothing above its floor",
        "COPY-15",
        _edit("_may_delete", "plan.is_forgotten(of_epoch, epoch)"),
        _NO_BASE,
        f"acquire mark_forgotten {_OPEN}",
    ),
]
