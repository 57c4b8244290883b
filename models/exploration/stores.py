"""All stores as one value, and every answer that they may give to a call.

The archive's objects lie among the others, with `ARCHIVE` before their names.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from tenure import LeaseHeldError
from tenure.copies import names
from tenure.copies.names import Kind, ObjectName
from tenure.lease.rules import LeaseRecord
from tenure.lease.store import RuledLeaseStore

TENANT = "acme", "t-" + "a" * 32
PREFIX = "{}/{}/".format(*TENANT)
ARCHIVE = "archive:"

LEASE_METHODS = "now_ms", "read", "acquire", "renew", "release", "mark_forgotten"
COPY_METHODS = "put_if_absent", "get", "list", "delete"
WRITES = "acquire", "renew", "release", "mark_forgotten", "put_if_absent", "delete"


class PortCall(NamedTuple):
    """A call on either store, as a value that can be hashed."""

    method: str
    args: tuple = ()


class LeaseHeld(NamedTuple):
    """The answer to an acquire while the lease is live."""

    record: LeaseRecord


class StoreState(NamedTuple):
    """The lease row and the stored objects. It never changes: a call gives a new state."""

    row: LeaseRecord = LeaseRecord()
    objects: frozenset[tuple[str, bytes]] = frozenset()
    damaged: tuple[str, bytes] | None = None
    """The object that was damaged, even if it has been deleted since."""
    to_erase: frozenset[tuple[int, str]] = frozenset()
    """(replica, name) of each object that a forget, prune, compact or rekey has yet to delete."""

    def outcomes(self, request: PortCall) -> list[tuple["StoreState", object]]:
        """Each state and answer that the call may lead to.

        The first is the usual, successful one.
        """
        if request.method in COPY_METHODS:
            return [getattr(self, f"_{request.method}")(*request.args)]
        # No promise about data rests on a clock, so any call may find the lease live or over.
        expired_first = request.method == "acquire"
        rows = (
            _OneRow(self.row, has_expired) for has_expired in (expired_first, not expired_first)
        )
        answers = dict.fromkeys(row.answer(request) for row in rows)
        return [(self._replace(row=row), answer) for row, answer in answers]

    def excusing(self, failed: PortCall) -> "StoreState":
        """Stop expecting a failed upload to be erased, since it may still land (OPS-L8)."""
        if failed.method != "put_if_absent" or failed.args[0] in dict(self.objects):
            return self
        to_erase = frozenset(each for each in self.to_erase if each[1] != failed.args[0])
        return self._replace(to_erase=to_erase)

    def damages(self) -> Iterator["StoreState"]:
        """For each object, the stores with its last byte changed."""
        for name, data in sorted(self.objects):
            changed = name, data[:-1] + bytes([data[-1] ^ 1])
            yield self._replace(objects=self.objects - {(name, data)} | {changed}, damaged=changed)

    def damaged_kind(self) -> Kind | None:
        return parse(self.damaged[0]).kind if self.damaged else None

    def _get(self, name: str):
        return self, dict(self.objects).get(name)

    def _list(self, prefix: str, start: str = "", end: str = "~"):
        """The names from `start` up to `end`, which makes one page of a listing."""
        found = (name for name, _ in self.objects if name.startswith(prefix))
        return self, tuple(sorted(name for name in found if start <= name < end))

    def _put_if_absent(self, name: str, data: bytes):
        if name in dict(self.objects):
            return self, False
        return self._replace(objects=self.objects | {(name, data)}), True

    def _delete(self, name: str):
        objects = frozenset(each for each in self.objects if each[0] != name)
        to_erase = frozenset(each for each in self.to_erase if each[1] != name)
        return self._replace(objects=objects, to_erase=to_erase), None


@cache
def parse(name: str) -> ObjectName:
    return names.parse(name.removeprefix(ARCHIVE).removeprefix(PREFIX))


class _OneRow(RuledLeaseStore):
    """The shipped lease rules, applied to one row that is either live or expired."""

    def __init__(self, row: LeaseRecord, has_expired: bool) -> None:
        self._row = row
        self._has_expired = has_expired

    def answer(self, request: PortCall) -> tuple[LeaseRecord, object]:
        try:
            answer = getattr(self, request.method)(*request.args)
        except LeaseHeldError as held:
            answer = LeaseHeld(held.record)
        return self._row, tuple(answer) if isinstance(answer, list) else answer

    def now_ms(self) -> int:
        return self._row.expires_ms if self._has_expired else 0

    def read(self, name: str) -> LeaseRecord:
        return self._row

    def transact(self, names, decide) -> None:
        [name] = names
        seen = replace(self._row, expires_ms=0) if self._has_expired else self._row
        self._row = decide({name: seen}, 0).get(name, self._row)
