"""Real holders on a real lease store, over a faulty network, against a reference model.

The reference is written from the specification and shares no code with the rules. Any binding can
be put under it: see `machine_for`.
"""

import secrets
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import astuple
from enum import Enum, auto
from typing import NamedTuple

from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from tenure.errors import (
    FencedError,
    LeaseHeldError,
    LeaseLostError,
    StoreUnavailableError,
    TenantClosedError,
    TenureError,
)
from tenure.lease.holder import TenantLease
from tenure.lease.rules import LeaseRecord
from tenure.lease.store import LeaseStore
from tenure.runtime import Runtime

# Every span is a multiple of a quarter second, which floats hold exactly.
TTL_MS, MARGIN_MS = 2000, 500
OWNERS = "replica", "HolderUnderTest", "replica "


class Binding(NamedTuple):
    """A store whose clock stands still, except when `advance` moves it by some milliseconds."""

    store: LeaseStore
    advance: Callable[[int], None]


class CallFault(Enum):
    """What the network does to one call."""

    ARRIVES = auto()
    IS_SLOW = auto()
    TAKES_THE_WHOLE_FENCE = auto()
    REQUEST_IS_LOST = auto()
    REPLY_IS_LOST = auto()
    LANDS_LATE = auto()


_DELAYS_MS = {CallFault.IS_SLOW: 250, CallFault.TAKES_THE_WHOLE_FENCE: TTL_MS - MARGIN_MS}


class ReferenceRow:
    """The lease row as the specification describes it."""

    def __init__(self, now_ms):
        self.now_ms = now_ms
        self.epoch = self.expiry = self.floor = 0
        self.owner = self.address = None
        self.watermark = (0, 0)

    def read(self):
        return self.epoch, self.owner, self.address, self.expiry, self.floor, self.watermark

    def names(self, holder):
        return (self.owner, self.epoch) == tuple(holder)

    def is_live(self):
        return self.now_ms < self.expiry

    def acquire(self, owner, address, ttl_ms):
        if self.is_live():
            return "held", self.read()
        self.epoch += 1
        self.owner, self.address, self.expiry = owner, address, self.now_ms + ttl_ms
        return self.read()

    def renew(self, holder, watermark, ttl_ms):
        if allowed := self.names(holder) and self.is_live():
            self.expiry = max(self.expiry, self.now_ms + ttl_ms)
            self.watermark = max(self.watermark, tuple(watermark))
        return allowed

    def release(self, holder, watermark):
        if allowed := self.names(holder):
            self.owner, self.address, self.expiry = None, None, 0
            self.watermark = max(self.watermark, tuple(watermark))
        return allowed

    def mark_forgotten(self, holder):
        if allowed := self.names(holder) and self.is_live():
            self.floor = self.epoch
        return allowed


class HolderUnderTest(Runtime):
    """A real `TenantLease`, and what the reference expects of it.

    It also acts as that lease's clock and store, so that it can inject a fault into each call.
    """

    def __init__(self, machine, owner):
        self._machine = machine
        self.now_ms = self.deadline_ms = self.epoch = self.stored = 0
        self.ending = None
        self.was_frozen = False
        self.faults = []
        self.answers = []
        self.lease = TenantLease(
            self,
            *machine.name.split("/"),
            ttl=TTL_MS / 1000,
            margin=MARGIN_MS / 1000,
            owner=owner,
            address=f"http://{owner}",
            runtime=self,
        )

    def monotonic(self):
        return self.now_ms / 1000

    def expected_refusal(self):
        return self.ending or (FencedError if self.now_ms >= self.deadline_ms else None)

    def end(self, ending):
        self.ending = self.ending or ending

    def _send(self, method, *args):
        machine, fault = self._machine, self.faults.pop(0) if self.faults else CallFault.ARRIVES
        if fault is CallFault.LANDS_LATE:
            machine.late.append((method, args))
        if fault in (CallFault.LANDS_LATE, CallFault.REQUEST_IS_LOST):
            raise TimeoutError
        answer = machine.apply(method, args)
        if fault is CallFault.REPLY_IS_LOST:
            raise TimeoutError
        machine.pass_time(_DELAYS_MS.get(fault, 0))
        self.answers.append(answer)
        if isinstance(answer, LeaseHeldError):
            raise answer
        return answer

    def read(self, name):
        return self._send("read", name)

    def acquire(self, name, owner, address, ttl_ms):
        deadline_ms = self.now_ms + TTL_MS - MARGIN_MS
        record = self._send("acquire", name, owner, address, ttl_ms)
        if self.now_ms < deadline_ms:
            self.epoch, self.deadline_ms = record.epoch, deadline_ms
        else:
            self._machine.seen["a grant was used up on its way"] += 1
        return record

    def renew(self, renewals):
        [renewal] = renewals
        reported = (self.epoch, self.stored) if self.stored else (0, 0)
        self._machine.expect("watermark", renewal.watermark, reported)
        deadline_ms = self.now_ms + TTL_MS - MARGIN_MS
        was_fenced = self.expected_refusal()
        if self._send("renew", renewals) == [True]:
            self._machine.seen["a fenced holder resumed"] += bool(was_fenced)
            self.deadline_ms = deadline_ms
            return [True]
        self._machine.seen["a renewal was refused"] += 1
        self.end(LeaseLostError)
        return [False]

    def release(self, name, holder, watermark):
        self._machine.expect("over before sending", bool(refusal_of(self.lease.check)), True)
        return self._send("release", name, holder, watermark)

    def mark_forgotten(self, name, holder):
        self._machine.expect("over before sending", bool(refusal_of(self.lease.check)), True)
        return self._send("mark_forgotten", name, holder)


def refusal_of(call):
    try:
        call()
    except TenureError as error:
        return type(error)
    return None


_OWNERS = st.sampled_from(OWNERS)
_PICKS = st.integers(0, 10)
_CURABLE = [], [CallFault.REPLY_IS_LOST], [CallFault.TAKES_THE_WHOLE_FENCE]
_COMMON = *_CURABLE, [CallFault.LANDS_LATE]
_FAULTS = st.sampled_from(_COMMON) | st.lists(st.sampled_from(CallFault), max_size=3)
_SPANS_MS = st.sampled_from([250, 1250, TTL_MS - MARGIN_MS, 1750, TTL_MS])


class LeaseMachine(RuleBasedStateMachine):
    """The hypothesis state machine. `machine_for` makes a subclass for each store."""

    connect: Callable[[], AbstractContextManager[Binding]]
    seen: Counter[str]

    def __init__(self):
        super().__init__()
        self._resources = ExitStack()
        self.store, self._advance = self._resources.enter_context(type(self).connect())
        self.name = f"model/t-{secrets.token_hex(16)}"
        self.row = ReferenceRow(self.store.now_ms())
        self.replicas = []
        self.late = []
        self.mismatches = []

    def teardown(self):
        self._resources.close()

    def expect(self, what, found, expected):
        """Record a mismatch for an invariant. A holder would take a failed assert for an outage."""
        if found != expected:
            self.mismatches.append(f"{what}: {found!r}, not {expected!r}")

    def apply(self, method, args):
        """Make one call on the store and on the reference, which must answer alike."""
        try:
            answer = getattr(self.store, method)(*args)
            plain = astuple(answer) if isinstance(answer, LeaseRecord) else answer
        except LeaseHeldError as error:
            answer, plain = error, ("held", astuple(error.record))
        if method == "renew":
            self.expect(method, plain, [self.row.renew(*renewal[1:]) for renewal in args[0]])
        else:
            self.expect(method, plain, getattr(self.row, method)(*args[1:]))
        return answer

    def _pick(self, pick, faults):
        """Choose a holder, mostly one that has not ended, and set the faults of its next calls."""
        granted = [replica for replica in self.replicas if replica.epoch]
        choices = 3 * [replica for replica in granted if not replica.ending] + granted[-2:]
        replica = choices[pick % len(choices)]
        replica.faults, replica.answers = list(faults), []
        return replica

    @initialize(owner=_OWNERS)
    def start(self, owner):
        self.acquire(owner, [])

    @rule(ms=_SPANS_MS)
    def pass_time(self, ms):
        self._move_store_clock(ms)
        for replica in self.replicas:
            replica.now_ms += ms

    @rule(ms=_SPANS_MS | st.just(-1000))
    def step_the_store_clock(self, ms):
        """ASSUME-3 no longer holds for those who hold a grant now."""
        self._move_store_clock(ms)
        for replica in self.replicas:
            replica.was_frozen = True

    def _move_store_clock(self, ms):
        self._advance(ms)
        self.row.now_ms += ms

    @rule(owner=_OWNERS, faults=_FAULTS)
    def acquire(self, owner, faults):
        if any(old.lease.owner == owner and not old.ending for old in self.replicas if old.epoch):
            return  # one owner has one holder at a time
        replica = HolderUnderTest(self, owner)
        replica.faults = list(faults)
        self.replicas.append(replica)
        was_free = not self.row.is_live()
        refusal = refusal_of(replica.lease.acquire)
        assert refusal in ([None] if replica.epoch else [LeaseHeldError, StoreUnavailableError])
        if was_free and faults in _CURABLE:
            assert refusal is None, "a grant that cannot be used is handed back, and tried again"

    @rule(owner=_OWNERS, faults=_FAULTS, unseen=st.booleans())
    def take_over(self, owner, faults, unseen):
        (self.step_the_store_clock if unseen else self.pass_time)(TTL_MS)
        self.acquire(owner, faults)

    @rule(faults=_FAULTS)
    def take_over_and_confirm(self, faults):
        self.take_over(f"newcomer {len(self.replicas)}", [], unseen=True)
        self.confirm(0, faults)

    @rule(pick=_PICKS, faults=_FAULTS, stored=st.integers(0, 3))
    def renew(self, pick, faults, stored):
        replica = self._pick(pick, faults)
        if stored:
            replica.lease.report_stored(stored)
            replica.stored = max(replica.stored, stored)
        refusal = refusal_of(replica.lease.renew)
        assert refusal is (replica.ending or (None if replica.answers else StoreUnavailableError))

    @rule(pick=_PICKS, faults=_FAULTS)
    def renew_after_the_fence(self, pick, faults):
        self.pass_time(TTL_MS - MARGIN_MS)
        self.renew(pick, faults, 0)
        if self.late:
            self.land_a_late_call(pick)

    @rule(pick=_PICKS, faults=_FAULTS)
    def confirm(self, pick, faults):
        replica = self._pick(pick, faults)
        refusal = refusal_of(replica.lease.confirm)
        if replica.answers and not self.row.names((replica.lease.owner, replica.epoch)):
            self.seen["a confirm failed"] += 1
            replica.end(LeaseLostError)
        assert refusal is (replica.ending or (None if replica.answers else StoreUnavailableError))

    @rule(
        pick=_PICKS, faults=_FAULTS, how=st.sampled_from(["release", "mark_forgotten", "abandon"])
    )
    def end(self, pick, faults, how):
        replica = self._pick(pick, faults)
        refusal = refusal_of(getattr(replica.lease, how))
        if how == "release":
            assert refusal is (None if replica.answers else StoreUnavailableError)
            assert refusal or not self.row.names((replica.lease.owner, replica.epoch))
        elif how == "mark_forgotten":
            assert (refusal is None) == (replica.answers == [True])
        replica.end(TenantClosedError)

    @precondition(lambda self: self.late)
    @rule(pick=_PICKS)
    def land_a_late_call(self, pick):
        self.seen["a call landed late"] += 1
        self.apply(*self.late.pop(pick % len(self.late)))

    @invariant()
    def the_store_is_the_reference(self):
        assert not self.mismatches
        assert astuple(self.store.read(self.name)) == self.row.read()

    @invariant()
    def each_fence_is_the_reference(self):
        for replica in self.replicas:
            assert replica.lease.epoch == replica.epoch
            assert refusal_of(replica.lease.check) is replica.expected_refusal()

    @invariant()
    def a_holder_inside_its_fence_is_the_owner(self):
        for replica in self.replicas:
            if not replica.was_frozen and not refusal_of(replica.lease.check):
                self.seen["a later epoch was served"] += replica.epoch > 1
                assert self.row.names((replica.lease.owner, replica.epoch))
                assert self.row.is_live()


STATES_THAT_MATTER = {
    "a grant was used up on its way",
    "a fenced holder resumed",
    "a renewal was refused",
    "a confirm failed",
    "a call landed late",
    "a later epoch was served",
}


def machine_for(connect: Callable[[], AbstractContextManager[Binding]]) -> type[LeaseMachine]:
    """A machine over what `connect` gives. Each run takes a new tenant, so a store may be shared.

    Afterwards, its `seen` counts how often the runs reached each of `STATES_THAT_MATTER`.
    """
    return type("LeaseMachine", (LeaseMachine,), {"connect": connect, "seen": Counter()})
