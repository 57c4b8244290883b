"""One lease row under any requests at all, on a clock that may step either way.

A request is any owner, epoch, watermark and ttl, at any moment. That covers any number of
replicas, and calls that are late, repeated or out of order. Nothing is abstracted: the effect of
each request is the shipped rule's.
"""

from dataclasses import dataclass, field

from models.proving import Model, action, invariant
from models.removal import Edit, Removal
from models.traces import Arrow
from tenure.lease import rules
from tenure.lease.rules import Holder, LeaseRecord, Position, Refusal

STORE = "lease store"
NOBODY = None


def reply(to: str, answer: LeaseRecord | Refusal) -> Arrow:
    if isinstance(answer, Refusal):
        return Arrow(STORE, to, f"refused: {answer.value}")
    return Arrow(STORE, to, f"done: epoch {answer.epoch}, expiry {answer.expires_ms} ms")


@dataclass
class RowModel(Model):
    """The row and the store's clock, with a record of the last request for the invariants."""

    TOUR = "acquire renew mark_forgotten set_clock release"

    row: LeaseRecord = field(default_factory=LeaseRecord)
    now_ms: int = 0

    # What the invariants look back on.
    before: LeaseRecord = field(default_factory=LeaseRecord)
    asked_ms: int = 0
    caller: Holder = Holder(NOBODY, 0)  # noqa: RUF009 (immutable)
    turned_away: bool = False
    grants: int = 0
    grantee: int | None = NOBODY

    def _answer(self, caller, request, answer):
        self.before, self.asked_ms, self.caller = self.row, self.now_ms, caller
        self.turned_away = answer is Refusal.HELD
        if not isinstance(answer, Refusal):
            self.row = answer
        yield Arrow(f"replica {caller.owner + 1}", STORE, request)
        yield reply(f"replica {caller.owner + 1}", answer)

    @action
    def acquire(self, owner, extra_ms):
        ttl_ms = 100 + extra_ms
        answer = rules.acquire(self.row, owner, owner, self.now_ms, ttl_ms)
        if not isinstance(answer, Refusal):
            self.grants, self.grantee = self.grants + 1, owner
        yield from self._answer(Holder(owner, 0), f"acquire for {ttl_ms} ms", answer)

    @action
    def renew(self, owner, epoch, stored_epoch, stored, extra_ms):
        holder, ttl_ms = Holder(owner, epoch), 100 + extra_ms
        answer = rules.renew(self.row, holder, Position(stored_epoch, stored), self.now_ms, ttl_ms)
        request = f"renew epoch {epoch} for {ttl_ms} ms, watermark ({stored_epoch}, {stored})"
        yield from self._answer(holder, request, answer)

    @action
    def release(self, owner, epoch, stored_epoch, stored):
        holder = Holder(owner, epoch)
        answer = rules.release(self.row, holder, Position(stored_epoch, stored))
        request = f"release epoch {epoch}, watermark ({stored_epoch}, {stored})"
        yield from self._answer(holder, request, answer)

    @action
    def mark_forgotten(self, owner, epoch):
        holder = Holder(owner, epoch)
        answer = rules.mark_forgotten(self.row, holder, self.now_ms)
        yield from self._answer(holder, f"mark epoch {epoch} forgotten", answer)

    @action
    def set_clock(self, now_ms):
        self.now_ms = now_ms
        yield Arrow(STORE, STORE, f"its clock reads {now_ms} ms")

    def _was_changed_in_its_epoch(self):
        return self.row.epoch == self.before.epoch and self.row != self.before

    @invariant
    def numbers_are_in_range(self):
        return 0 <= self.row.floor <= self.row.epoch and self.now_ms >= 0

    @invariant
    def epochs_never_go_back_or_skip(self):
        return self.before.epoch <= self.row.epoch <= self.before.epoch + 1

    @invariant
    def an_epoch_has_one_grant_and_one_owner(self):
        return self.row.epoch == self.grants and self.row.owner in (NOBODY, self.grantee)

    @invariant
    def the_floor_never_falls(self):
        return self.row.floor >= self.before.floor

    @invariant
    def the_watermark_never_falls(self):
        return self.row.watermark >= self.before.watermark

    @invariant
    def a_lease_is_taken_only_when_over(self):
        return self.row.epoch == self.before.epoch or self.before.expires_ms <= self.asked_ms

    @invariant
    def a_lease_that_is_over_can_be_taken(self):
        return not self.turned_away or self.before.expires_ms > self.asked_ms

    @invariant
    def only_its_holder_changes_a_lease(self):
        holder = Holder(self.before.owner, self.before.epoch)
        return not self._was_changed_in_its_epoch() or self.caller == holder

    @invariant
    def a_lease_that_is_over_can_only_be_released(self):
        was_live = self.before.expires_ms > self.asked_ms
        return not self._was_changed_in_its_epoch() or was_live or self.row.owner == NOBODY

    @invariant
    def only_a_release_shortens_a_lease(self):
        is_shorter = self.row.expires_ms < self.before.expires_ms
        return not is_shorter or self.row.owner == NOBODY


_HOLDER_CHECK = "not is_held_by(lease, holder)"
_EXPIRY_CHECK = "has_expired(lease, now_ms)"
_WATERMARK = "max(lease.watermark, watermark)"

REMOVALS = [
    Removal(
        "a lease is over at its expiry, not after it",
        "LEASE-2",
        Edit(rules, "has_expired", "<= now_ms", "< now_ms"),
        RowModel,
        "a_lease_that_is_over_can_be_taken",
        "A lease that is over cannot be taken.",
    ),
    Removal(
        "acquire raises the epoch",
        "LEASE-7",
        Edit(rules, "acquire", "lease.epoch + 1", "1"),
        RowModel,
        "an_epoch_has_one_grant_and_one_owner",
        "One epoch is granted twice.",
    ),
    Removal(
        "renew checks the holder",
        "LEASE-4",
        Edit(rules, "renew", _HOLDER_CHECK, "False"),
        RowModel,
        "only_its_holder_changes_a_lease",
        "A request that does not name the grant changes it.",
    ),
    Removal(
        "renew checks the expiry",
        "LEASE-4",
        Edit(rules, "renew", _EXPIRY_CHECK, "False"),
        RowModel,
        "a_lease_that_is_over_can_only_be_released",
        "A lease that was over is live again.",
    ),
    Removal(
        "renew keeps the later expiry",
        "LEASE-4",
        Edit(rules, "renew", "max(lease.expires_ms, now_ms + ttl_ms)", "now_ms + ttl_ms"),
        RowModel,
        "only_a_release_shortens_a_lease",
        "A renewal shortens a term that was already promised.",
    ),
    Removal(
        "renew keeps the higher watermark",
        "LEASE-7",
        Edit(rules, "renew", _WATERMARK, "watermark"),
        RowModel,
        "the_watermark_never_falls",
        "A late renewal lowers the watermark.",
    ),
    Removal(
        "release checks the holder",
        "LEASE-5",
        Edit(rules, "release", _HOLDER_CHECK, "False"),
        RowModel,
        "only_its_holder_changes_a_lease",
        "A request that does not name the grant changes it.",
    ),
    Removal(
        "release keeps the higher watermark",
        "LEASE-7",
        Edit(rules, "release", _WATERMARK, "watermark"),
        RowModel,
        "the_watermark_never_falls",
        "A release lowers the watermark.",
    ),
    Removal(
        "mark_forgotten checks the holder",
        "LEASE-6",
        Edit(rules, "mark_forgotten", _HOLDER_CHECK, "False"),
        RowModel,
        "only_its_holder_changes_a_lease",
        "A request that does not name the grant forgets the tenant.",
    ),
    Removal(
        "mark_forgotten checks the expiry",
        "LEASE-6",
        Edit(rules, "mark_forgotten", _EXPIRY_CHECK, "False"),
        RowModel,
        "a_lease_that_is_over_can_only_be_released",
        "A holder whose lease is over forgets the tenant.",
    ),
]
