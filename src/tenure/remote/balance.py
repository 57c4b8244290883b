"""Evening out the tenants among replicas, with no list of members (MOVE-4).

Each answer to a forwarded call says how many tenants its owner has open. So a replica hears of just
the owners that it has work for, and about just the tenants that it is being sent.
"""

import math
from contextlib import suppress

from tenure.ids import TenantKey
from tenure.lease.rules import LeaseRecord
from tenure.link.dialer import Dialer
from tenure.link.network import LinkLostError
from tenure.remote.asking import ask_for_handoff
from tenure.remote.giving import is_clearly_fewer
from tenure.replica.replica import Replica
from tenure.waiting import CoalescingTask

ROUNDS_PER_TERM = 10


class Balancer:
    """Asks for one tenant in each round, while `is_on`."""

    def __init__(self, replica: Replica, dialer: Dialer, is_on: bool) -> None:
        self.is_on = is_on
        self._replica = replica
        self._dialer = dialer
        self._now = replica.runtime.monotonic
        self._candidates: dict[TenantKey, tuple[int, LeaseRecord]] = {}
        """The tenants heard of since the last round, with their sizes and leases."""
        self._asked_at: dict[TenantKey, float] = {}
        self._next_round_at = -math.inf
        self._round = CoalescingTask(replica.runtime, replica.services.handoffs, self._ask)

    def note(self, key: TenantKey, lease: LeaseRecord, open_tenants: int, size: int | None) -> None:
        """An owner has taken work for `key`. `size` is None if it would not give the tenant up."""
        if (
            self.is_on
            and size is not None
            and is_clearly_fewer(self._replica.count(), open_tenants)
        ):
            self._candidates[key] = size, lease

    def start_round_if_due(self) -> None:
        if self._candidates and self._now() >= self._next_round_at:
            self._next_round_at = self._now() + self._replica.terms.ttl / ROUNDS_PER_TERM
            self._round.request()

    def _ask(self) -> None:
        replica, now = self._replica, self._now()
        heard, self._candidates = self._candidates.copy(), {}
        # A tenant that its owner has kept is passed over for a term, so that others get a turn.
        asked_at = {key: at for key, at in self._asked_at.items() if now - at < replica.terms.ttl}
        self._asked_at = asked_at
        keys = [key for key in heard if key not in asked_at]
        if keys and self.is_on and replica.count() < replica.services.settings.max_open:
            key = min(keys, key=lambda key: heard[key][0])
            asked_at[key] = now
            with suppress(LinkLostError):
                if ask_for_handoff(replica, self._dialer, key, heard[key][1], for_balance=True):
                    replica.open(key, create=False)
