"""A holder that is inside its fence is the one that the row names, given ASSUME-3 and ASSUME-8.

The row names one grant, so at most one holder is inside its fence (HOLD-2). The model follows one
arbitrary replica through any number of grants. All other replicas, and this one's calls that land
after it gave up on them, are the `stray_` actions, which send any request at any moment.

Another replica may release this one's lease if it finds its work folder's lock free (DEAD-2).
`_may_find` is ASSUME-8, and `release_for_the_dead` is the test that workdir.py makes. Both are
written by hand, and named guards hold the shipped code to that test.

Every decision is a shipped rule. The order in which `TenantLease` makes them is written by hand
here, so HOLD-1's order of steps and HOLD-6 are premises, and lease_machine.py holds the real one to
them. The replica's clock counts ticks of any size, told as milliseconds, and the rounding of floats
is left out.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from models.lease_row import STORE
from models.proving import Model, action, invariant, require
from models.removal import Edit, Removal
from models.traces import Arrow
from tenure.lease import rules
from tenure.lease.rules import ORIGIN, Holder, LeaseRecord, Position, Refusal

ME = 1
REPLICA = f"replica {ME + 1}"
CONTENDER = "a contender"

IDLE, SENT, GRANTED = range(3)


class FenceGrant(NamedTuple):
    """What a successful acquire or renewal promised, and when on both clocks it was made."""

    epoch: int = 0
    deadline: int = 0
    at: int = 0
    at_ms: int = 0


NO_GRANT = FenceGrant()


@dataclass
class FenceModel(Model):
    """The lease row, the store's clock, and one replica's holder with its own clock."""

    SETTINGS = "ttl", "margin", "ttl_ms"
    TOUR = """send give_up hand_back stray_acquire stray_renew stray_mark_forgotten stray_release
        send grant receive send_release start_again pass_time send grant receive send grant
        die release_for_the_dead"""

    ttl: int = 10_000
    margin: int = 2_000
    ttl_ms: int = 10_000

    row: LeaseRecord = field(default_factory=LeaseRecord)
    now_ms: int = 0

    now: int = 0
    held: FenceGrant = NO_GRANT
    is_over: bool = False
    is_dead: bool = False
    call: int = IDLE
    awaited: FenceGrant = NO_GRANT
    released: int = 0
    """The highest epoch for which this replica has sent a release, which may land at any time."""

    def _apply(self, answer):
        if not isinstance(answer, Refusal):
            self.row = answer

    @action
    def send(self):
        require(self.call == IDLE and not self.is_over)
        self.call = SENT
        self.awaited = FenceGrant(deadline=rules.fence_deadline(self.now, self.ttl, self.margin))
        request = f"renew epoch {self.held.epoch}" if self.held.epoch else "acquire"
        yield Arrow(REPLICA, STORE, f"{request} for {self.ttl_ms} ms")

    @action
    def grant(self):
        require(self.call == SENT and self.ttl_ms > 0)
        if self.held.epoch:
            holder = Holder(ME, self.held.epoch)
            answer = rules.renew(self.row, holder, ORIGIN, self.now_ms, self.ttl_ms)
        else:
            answer = rules.acquire(self.row, ME, None, self.now_ms, self.ttl_ms)
        require(not isinstance(answer, Refusal))
        self.row, self.call = answer, GRANTED
        self.awaited = FenceGrant(answer.epoch, self.awaited.deadline, self.now, self.now_ms)
        yield Arrow(STORE, STORE, f"grants epoch {answer.epoch} until {answer.expires_ms} ms")

    @action
    def receive(self):
        require(self.call == GRANTED)
        self.call, self.held = IDLE, self.awaited
        yield Arrow(STORE, REPLICA, f"done; the fence is at {self.held.deadline} ms")

    @action
    def give_up(self):
        """A refusal, or a request or reply that was lost."""
        require(self.call != IDLE)
        self.call = IDLE
        yield Arrow(REPLICA, REPLICA, "stops waiting for the reply")

    @action
    def send_release(self):
        require(self.call == IDLE and self.held.epoch)
        self.is_over = True
        self.released = max(self.released, self.held.epoch)
        yield Arrow(REPLICA, STORE, f"release epoch {self.released}, which is slow to arrive")

    @action
    def hand_back(self):
        require(self.call == IDLE and not self.held.epoch)
        self.released = self.row.epoch
        yield Arrow(REPLICA, STORE, f"hand back epoch {self.released}, which is slow to arrive")

    @action
    def start_again(self):
        require(self.call == IDLE and not self.is_dead)
        self.held, self.is_over = NO_GRANT, False
        yield Arrow(REPLICA, REPLICA, "makes a new holder")

    @action
    def die(self):
        """Its calls may still land. A process that takes its place has another owner id."""
        self.is_dead = self.is_over = True
        yield Arrow(REPLICA, REPLICA, "dies")

    @action
    def release_for_the_dead(self, epoch, is_its_folder, is_unlocked):
        """The contender has heard nothing of the owner, and looks at a folder that names it."""
        require(0 < epoch <= self.row.epoch and self._may_find(is_its_folder, is_unlocked))
        require(is_unlocked and is_its_folder)
        self.released = max(self.released, epoch)
        yield Arrow(CONTENDER, STORE, f"release epoch {epoch} for the silent {REPLICA}")

    def _may_find(self, is_its_folder, is_unlocked):
        """ASSUME-8: its own folder is locked while it lives. A copy of the folder need not be."""
        return self.is_dead or not (is_its_folder and is_unlocked)

    @action
    def pass_time(self, ticks, now_ms):
        self.now, self.now_ms = self.now + ticks, now_ms
        require(self._clocks_agree(self.held) and self._clocks_agree(self.awaited))
        yield Arrow(REPLICA, REPLICA, f"its clock reads {self.now} ms")
        yield Arrow(STORE, STORE, f"its clock reads {now_ms} ms")

    def _clocks_agree(self, since):
        """ASSUME-3, which is needed only for the time since a grant."""
        if not since.epoch or self.now - since.at > self.ttl - self.margin:
            return True
        return self.now_ms - since.at_ms <= self.ttl_ms - 1

    @action
    def stray_acquire(self, owner, ttl_ms):
        self._apply(rules.acquire(self.row, owner, None, self.now_ms, ttl_ms))
        yield Arrow(f"replica {owner + 1}", STORE, "acquire")
        yield Arrow(STORE, f"replica {owner + 1}", f"the row is in epoch {self.row.epoch}")

    @action
    def stray_renew(self, owner, epoch, stored_epoch, stored, ttl_ms):
        watermark = Position(stored_epoch, stored)
        self._apply(rules.renew(self.row, Holder(owner, epoch), watermark, self.now_ms, ttl_ms))
        yield Arrow(STORE, STORE, f"replica {owner + 1}'s renewal of epoch {epoch} arrives")

    @action
    def stray_release(self, owner, epoch, stored_epoch, stored):
        require(owner != ME or epoch <= self.released)
        self._apply(rules.release(self.row, Holder(owner, epoch), Position(stored_epoch, stored)))
        yield Arrow(STORE, STORE, f"replica {owner + 1}'s release of epoch {epoch} arrives")

    @action
    def stray_mark_forgotten(self, owner, epoch):
        self._apply(rules.mark_forgotten(self.row, Holder(owner, epoch), self.now_ms))
        yield Arrow(STORE, STORE, f"replica {owner + 1} marks epoch {epoch} forgotten")

    def _is_inside(self, grant):
        return grant.epoch and not self.is_over and rules.is_inside_fence(self.now, grant.deadline)

    def _is_kept(self, grant):
        """Why the store cannot end this grant before its deadline."""
        return (
            (self.row.owner, self.row.epoch) == (ME, grant.epoch)
            and grant.epoch > self.released
            and grant.deadline <= grant.at + self.ttl - self.margin
            and self.now_ms < grant.at_ms + self.ttl_ms <= self.row.expires_ms
        )

    @invariant
    def a_holder_inside_its_fence_is_the_owner(self):
        is_owner = (self.row.owner, self.row.epoch) == (ME, self.held.epoch)
        return not self._is_inside(self.held) or is_owner

    @invariant
    def nobody_comes_after_a_holder_inside_its_fence(self):
        return not self._is_inside(self.held) or self.row.epoch == self.held.epoch

    @invariant
    def the_grant_held_is_kept(self):
        return not self._is_inside(self.held) or self._is_kept(self.held)

    @invariant
    def the_grant_on_its_way_is_kept(self):
        is_due = self.call == GRANTED and self._is_inside(self.awaited)
        return not is_due or self._is_kept(self.awaited)

    @invariant
    def a_deadline_counts_from_before_the_request(self):
        return self.call != SENT or self.awaited.deadline <= self.now + self.ttl - self.margin

    @invariant
    def no_epoch_is_named_before_its_grant(self):
        return (
            0 <= self.released <= self.row.epoch
            and 0 <= self.held.epoch <= self.row.epoch
            and 0 <= self.awaited.epoch <= self.row.epoch
        )

    @invariant
    def the_dead_hold_nothing(self):
        return self.is_over or not self.is_dead

    @invariant
    def a_released_grant_is_not_used(self):
        return self.is_over or not self.held.epoch or self.held.epoch > self.released

    @invariant
    def a_released_grant_is_not_on_its_way(self):
        return self.call != GRANTED or self.is_over or self.awaited.epoch > self.released


def _removal(guard: str, requirement: str, edit: Edit) -> Removal:
    broken = "nobody_comes_after_a_holder_inside_its_fence"
    violation = f"The lease has been granted again while {REPLICA} is still inside its fence."
    return Removal(guard, requirement, edit, FenceModel, broken, violation)


REMOVALS = [
    _removal(
        "acquire waits for the lease to end",
        "LEASE-3",
        Edit(rules, "acquire", "not has_expired(lease, now_ms)", "False"),
    ),
    _removal(
        "a request must name the owner",
        "HOLD-8",
        Edit(rules, "is_held_by", "lease.owner == holder.owner and ", ""),
    ),
    _removal(
        "a request must name the epoch",
        "HOLD-8",
        Edit(rules, "is_held_by", " and lease.epoch == holder.epoch", ""),
    ),
    _removal(
        "the fence has a deadline",
        "HOLD-1",
        Edit(rules, "is_inside_fence", "now < deadline", "True"),
    ),
    _removal(
        "the fence has a margin",
        "HOLD-1",
        Edit(rules, "fence_deadline", " - margin", ""),
    ),
    _removal(
        "the fence counts from before the request",
        "HOLD-1",
        Edit(
            FenceModel,
            "receive",
            "IDLE, self.awaited",
            "IDLE, self.awaited._replace(deadline=self.now + self.ttl - self.margin)",
        ),
    ),
    _removal(
        "a holder is over before it sends its release",
        "HOLD-6",
        Edit(FenceModel, "send_release", "self.is_over = True", "pass"),
    ),
    _removal(
        "silence is no proof of death",
        "DEAD-2",
        Edit(FenceModel, "release_for_the_dead", "is_unlocked and is_its_folder", "is_its_folder"),
    ),
    _removal(
        "a copied folder is no proof of death",
        "DEAD-2",
        Edit(FenceModel, "release_for_the_dead", "is_unlocked and is_its_folder", "is_unlocked"),
    ),
]
