"""One tenant's part of the stores, the harm that is done to it, and the errors that harm excuses.

*Harm* is a change from outside tenure: a damaged copy, a deleted copy, or a rewound lease row.
"""

import sqlite3
from contextlib import closing
from pathlib import Path

from models.abstraction import held_by
from models.defaults import ACME
from models.simulation.network import parse
from tenure import CopyStore, LeaseStore, StoreMismatchError, TenureError
from tenure.copies.names import Kind, ObjectName, segment_name
from tenure.lease.rules import LeaseRecord, Position
from tenure.stores.rows import to_row


class Archive:
    """A copy store in memory, with only the port's four methods."""

    def __init__(self) -> None:
        self._objects: dict[str, bytes] = {}

    def put_if_absent(self, name: str, data: bytes) -> bool:
        is_new = name not in self._objects
        self._objects.setdefault(name, data)
        return is_new

    def get(self, name: str) -> bytes | None:
        return self._objects.get(name)

    def list(self, prefix: str) -> list[str]:
        return [name for name in self._objects if name.startswith(prefix)]

    def delete(self, name: str) -> None:
        self._objects.pop(name, None)


class TenantStores:
    """Reads and harms one tenant's row and copies directly, without the simulated network."""

    def __init__(
        self, folder: Path, leases: LeaseStore, copies: CopyStore, archive: Archive, tenant_id: str
    ) -> None:
        self.leases = leases
        self.copies = copies
        self.archive = archive
        self.tenant_id = tenant_id
        self.name = f"{ACME}/{tenant_id}"
        self._folder = folder
        self.damaged: set[ObjectName] = set()
        self.deleted: set[ObjectName] = set()
        self.harms = 0
        self.only_snapshots: set[int] = set()
        """The epochs of imports, whose first snapshot has nothing to fall back to."""
        self.expected: set[type[TenureError]] = set()
        """The errors that are excused because the lease store was rewound."""
        self.was_rolled_back = False
        """If so, an epoch may have been granted twice."""

    def row(self) -> LeaseRecord:
        return self.leases.read(self.name)

    def listing(self) -> list[ObjectName]:
        prefix = f"{self.name}/"
        return sorted(map(parse, [*self.copies.list(prefix), *self.archive.list(prefix)]))

    def get(self, copy: ObjectName) -> bytes | None:
        return self._store_of(copy).get(f"{self.name}/{copy.name}")

    def _store_of(self, copy: ObjectName) -> CopyStore:
        return self.archive if self.archive.get(f"{self.name}/{copy.name}") else self.copies

    def damage(self, copy: ObjectName) -> None:
        store, name = self._store_of(copy), f"{self.name}/{copy.name}"
        data = bytearray(store.get(name))
        data[len(data) // 2] = (data[len(data) // 2] + 1) % 256
        store.delete(name)
        store.put_if_absent(name, bytes(data))
        self.damaged.add(copy)
        self.harms += 1

    def delete(self, copy: ObjectName) -> None:
        self._store_of(copy).delete(f"{self.name}/{copy.name}")
        self.deleted.add(copy)
        self.harms += 1

    def put_row_back(self, row: LeaseRecord) -> None:
        """Overwrite the lease row as a restore from a backup would, without its triggers."""
        self.was_rolled_back = True
        with closing(sqlite3.connect(self._folder / "leases.db")) as db, db:
            found = db.execute("select name, sql from sqlite_master where type = 'trigger'")
            triggers = dict(found)
            for name in triggers:
                db.execute(f"drop trigger {name}")
            db.execute("delete from tenure_lease where name = ?", (self.name,))
            if row.epoch:
                values = to_row(self.name, row)
                db.execute(
                    f"insert into tenure_lease values (?{', ?' * (len(values) - 1)})", values
                )
            for sql in triggers.values():
                db.execute(sql)

    def excuses(self, error: TenureError, floor: int, fell_short: bool) -> bool:
        """Whether harm explains this error. Harm to copies at or below the floor never does."""
        if type(error) in self.expected:
            return True
        harmed = [copy for copy in self.damaged | self.deleted if copy.position.epoch > floor]
        named = [copy for copy in harmed if any(name in str(error) for name in _names_of(copy))]
        if isinstance(error, StoreMismatchError):
            return bool(named)  # a retried put found its own object damaged
        snapshots = {(c.position, c.time_ms) for c in harmed if c.kind is Kind.SNAPSHOT}
        # COPY-9: one bad snapshot is no reason to refuse.
        if len(snapshots) > 1 or any(map(self._has_no_fallback, named)):
            return True
        return fell_short and not self.deleted.isdisjoint(harmed)

    def is_harmed(self) -> bool:
        return bool(self.damaged or self.deleted or self.expected)

    def was_deleted_past(self, end: Position) -> bool:
        """Whether the history of `end`'s epoch would go further but for a deletion (LIMIT-3)."""
        whole = (copy.position for copy in self.deleted if not copy.is_chunk)
        return any(end < position and end.epoch == position.epoch for position in whole)

    def _has_no_fallback(self, copy: ObjectName) -> bool:
        epoch, sequence = copy.position
        if copy.kind is Kind.SNAPSHOT:
            return epoch in self.only_snapshots and not sequence
        return True


def _names_of(copy: ObjectName) -> list[str]:
    """What an error may call this copy. A pack that is gone shows as a missing segment."""
    return [copy.name, *map(segment_name, held_by(copy) if copy.kind is Kind.PACK else ())]


def end_of(listing: list[ObjectName], bridging: bool) -> Position:
    """The last position in the newest epoch that has a base or, if `bridging`, a segment."""
    kinds = (Kind.BASE, Kind.SEGMENT, Kind.PACK) if bridging else (Kind.BASE,)
    epoch = max((copy.position.epoch for copy in listing if copy.kind in kinds), default=0)
    whole = (c.position for c in listing if c.position.epoch == epoch and not c.is_chunk)
    return max(whole, default=Position(0, 0))
