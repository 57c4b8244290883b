"""One caller, who works on one tenant through one replica and records what comes of it."""

import math
import random
from collections.abc import Callable, Iterator

from tenure.drill.history import Kind, Operation, Outcome
from tenure.drill.messages import Reply, Request

PAUSE_S = 0.08

_COMPANIONS = Kind.WRITE, Kind.READ, Kind.STRICT_READ


class Client:
    """Every replica has one for every tenant, so there is always a rival waiting for a lease."""

    def __init__(
        self,
        tenant: int,
        replica: int,
        send: Callable[[Request], None],
        numbers: Iterator[int],
        now: Callable[[], float],
    ) -> None:
        self.tenant = tenant
        self.replica = replica
        self.is_open = False
        self.in_flight: dict[int, tuple[Kind, float]] = {}
        self._send = send
        self._numbers = numbers
        self._now = now
        self._rests_until = 0.0

    def due_at(self) -> float:
        return math.inf if self.in_flight else self._rests_until

    def act(self) -> None:
        if self.is_open:
            # Two at once, so that commits share segments and reads meet unflushed commits.
            self.request(Kind.WRITE)
            self.request(random.choice(_COMPANIONS))
        else:
            self.request(Kind.OPEN)

    def request(self, kind: Kind) -> None:
        number = next(self._numbers)
        self.in_flight[number] = kind, self._now()
        self._send(Request(number, kind, self.tenant))

    def hear(self, reply: Reply) -> Operation:
        kind, sent_at = self.in_flight.pop(reply.number)
        now = self._now()
        has_opened = kind is Kind.OPEN and reply.outcome is Outcome.ACKNOWLEDGED
        self.is_open = has_opened or (self.is_open and not reply.must_reopen)
        # A rest on either side of a grant would count as failover time.
        has_waited = kind is Kind.OPEN and now - sent_at >= PAUSE_S
        self._rests_until = now if has_opened or has_waited else now + PAUSE_S
        return Operation(
            number=reply.number,
            kind=kind,
            tenant=self.tenant,
            replica=self.replica,
            sent_at=sent_at,
            ended_at=now,
            outcome=reply.outcome,
            epoch=reply.epoch,
            view=reply.view,
        )

    def give_up(self) -> list[Operation]:
        """DRILL-4: the replica has died."""
        return [self.hear(Reply(number, Outcome.UNKNOWN)) for number in list(self.in_flight)]
