"""The stores as a replica reaches them: over a line that the drill can spoil."""

from __future__ import annotations

import builtins
import random
from collections.abc import Callable, Sequence
from typing import TypeVar

from tenure import CopyStore, LeaseRecord, LeaseStore, Runtime, StoreUnavailableError
from tenure.drill.messages import PATIENCE_S, Granted, Link, Releasing, Report, tenant_of
from tenure.lease.rules import Holder, Position
from tenure.lease.store import Renewal

T = TypeVar("T")

_LOSS = 0.5


class Line:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._state = Link.UP, runtime.signal()

    def switch(self, link: Link) -> None:
        (_, switched), self._state = self._state, (link, self._runtime.signal())
        switched.set()

    def carry(self, call: Callable[[], T]) -> T:
        link, switched = self._state
        if link is Link.CUT:
            raise StoreUnavailableError("the drill has cut the line")
        if link is Link.DELAYED:
            switched.wait(PATIENCE_S)
        answer = call()
        if link is Link.LOSSY and random.random() < _LOSS:
            raise StoreUnavailableError("the drill has dropped the reply")
        return answer


class LinkedLeases:
    """It reports from the store's end of the line, so also grants that the router never hears."""

    def __init__(self, store: LeaseStore, line: Line, report: Callable[[Report], None]) -> None:
        self._store = store
        self._carry = line.carry
        self._report = report

    def identity(self) -> str:
        return self._carry(self._store.identity)

    def now_ms(self) -> int:
        return self._carry(self._store.now_ms)

    def read(self, name: str) -> LeaseRecord:
        return self._carry(lambda: self._store.read(name))

    def list(self, prefix: str, after: str, limit: int) -> builtins.list[tuple[str, LeaseRecord]]:
        return self._carry(lambda: self._store.list(prefix, after, limit))

    def acquire(self, name: str, owner: str, address: str | None, ttl_ms: int) -> LeaseRecord:
        def call() -> LeaseRecord:
            record = self._store.acquire(name, owner, address, ttl_ms)
            self._report(Granted(tenant_of(name), record.epoch))
            return record

        return self._carry(call)

    def renew(self, renewals: Sequence[Renewal]) -> builtins.list[bool]:
        return self._carry(lambda: self._store.renew(renewals))

    def release(self, name: str, holder: Holder, watermark: Position) -> bool:
        def call() -> bool:
            self._report(Releasing(tenant_of(name), holder.epoch))
            return self._store.release(name, holder, watermark)

        return self._carry(call)

    def mark_forgotten(self, name: str, holder: Holder) -> bool:
        return self._carry(lambda: self._store.mark_forgotten(name, holder))


class LinkedCopies:
    def __init__(self, store: CopyStore, line: Line) -> None:
        self._store = store
        self._carry = line.carry

    def put_if_absent(self, name: str, data: bytes) -> bool:
        return self._carry(lambda: self._store.put_if_absent(name, data))

    def get(self, name: str) -> bytes | None:
        return self._carry(lambda: self._store.get(name))

    def list(self, prefix: str) -> builtins.list[str]:
        return self._carry(lambda: builtins.list(self._store.list(prefix)))

    def delete(self, name: str) -> None:
        self._carry(lambda: self._store.delete(name))
