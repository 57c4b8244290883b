"""The interface that a lease store implements, and the part that all databases can share."""

from __future__ import annotations

import builtins
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

from tenure.errors import LeaseHeldError
from tenure.lease import rules
from tenure.lease.rules import Holder, LeaseRecord, Position, Refusal


class Renewal(NamedTuple):
    """One holder's request to keep its lease."""

    name: str
    holder: Holder
    watermark: Position
    ttl_ms: int


class LeaseStore(Protocol):
    """One row per tenant, named `<organization>/<tenant>`, changed only by the lease rules.

    Methods are called from many threads, and each must end in bounded time. One that raises
    may have taken effect, or may still.
    """

    def identity(self) -> str:
        """The store's own random id, which never changes."""

    def now_ms(self) -> int:
        """The clock on which expiry is judged."""

    def read(self, name: str) -> LeaseRecord:
        """The row, never stale; `LeaseRecord()` if there is none."""

    def list(self, prefix: str, after: str, limit: int) -> builtins.list[tuple[str, LeaseRecord]]:
        """The first `limit` rows, by name, whose names start with `prefix` and follow `after`."""

    def acquire(self, name: str, owner: str, address: str | None, ttl_ms: int) -> LeaseRecord:
        """The row as granted. Raises `LeaseHeldError` while a lease is live."""

    def renew(self, renewals: Sequence[Renewal]) -> builtins.list[bool]:
        """For each request, whether it was granted."""

    def release(self, name: str, holder: Holder, watermark: Position) -> bool:
        """Whether the lease was this holder's."""

    def mark_forgotten(self, name: str, holder: Holder) -> bool:
        """Whether this call was allowed to raise the floor."""


class BatchLeaseStore(ABC):
    """A lease store that can also serve a shared flush (COPY-22).

    A store opts in by inheriting from this class. If it were a protocol, a user's wrapper that
    forwards unknown attributes would seem to match, and shared flushes would bypass the wrapper.
    """

    @abstractmethod
    def read_all(self, names: Sequence[str]) -> Sequence[LeaseRecord]:
        """`read` of each of a few names, in one statement."""


Rule = Callable[[LeaseRecord, int], LeaseRecord | Refusal]
"""One of rules.py's functions, given the row and the store's time in milliseconds."""
Decide = Callable[[Mapping[str, LeaseRecord], int], Mapping[str, LeaseRecord]]
"""Takes the locked rows by name and the store's time, and returns the rows to write."""


class RuledLeaseStore(ABC):
    """A lease store's four writes, on top of one locked read-modify-write."""

    @abstractmethod
    def transact(self, names: Sequence[str], decide: Decide) -> None:
        """Lock these rows, *then* read the clock, call `decide(rows, now_ms)` once, and durably
        write the rows it returns. A row that does not exist is locked too, and left out of `rows`.
        """

    def acquire(self, name: str, owner: str, address: str | None, ttl_ms: int) -> LeaseRecord:
        [(granted, record)] = self._apply(
            [(name, lambda row, now_ms: rules.acquire(row, owner, address, now_ms, ttl_ms))]
        )
        if not granted:
            raise LeaseHeldError(record)
        return record

    def renew(self, renewals: Sequence[Renewal]) -> list[bool]:
        def rule(asked: Renewal) -> Rule:
            return lambda row, now_ms: rules.renew(
                row, asked.holder, asked.watermark, now_ms, asked.ttl_ms
            )

        return [granted for granted, _ in self._apply([(r.name, rule(r)) for r in renewals])]

    def release(self, name: str, holder: Holder, watermark: Position) -> bool:
        [(granted, _)] = self._apply([(name, lambda row, _: rules.release(row, holder, watermark))])
        return granted

    def mark_forgotten(self, name: str, holder: Holder) -> bool:
        [(granted, _)] = self._apply(
            [(name, lambda row, now_ms: rules.mark_forgotten(row, holder, now_ms))]
        )
        return granted

    def _apply(self, requests: Sequence[tuple[str, Rule]]) -> list[tuple[bool, LeaseRecord]]:
        """For each request, whether its rule allowed it and the row afterwards."""
        outcomes: list[tuple[bool, LeaseRecord]] = []

        def decide(rows: Mapping[str, LeaseRecord], now_ms: int) -> dict[str, LeaseRecord]:
            changed: dict[str, LeaseRecord] = {}
            for name, rule in requests:
                row = changed.get(name) or rows.get(name) or LeaseRecord()
                answer = rule(row, now_ms)
                if isinstance(answer, Refusal):
                    outcomes.append((False, row))
                else:
                    changed[name] = answer
                    outcomes.append((True, answer))
            return changed

        # Every caller locks its rows in sorted order, so that two batches never deadlock.
        self.transact(sorted({name for name, _ in requests}), decide)
        return outcomes
