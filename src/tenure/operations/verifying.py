"""OPS-7: checking all that is retained of a tenant, with no lease."""

from __future__ import annotations

import sqlite3
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tenure.copies import encoding, names, plan, points
from tenure.copies.names import Kind
from tenure.copies.objects import SealedObjects
from tenure.copies.plan import Timeline
from tenure.copies.restore import restore
from tenure.copies.storage import StoredHistory
from tenure.errors import CopyDamagedError, StoreMismatchError, TenureError, UnknownTenantError
from tenure.ids import TenantKey
from tenure.importing.integrity import is_sound
from tenure.lease.rules import ORIGIN
from tenure.operations.desk import Desk
from tenure.operations.selection import TenantSelection
from tenure.operations.sight import CopiesView, read_consistently
from tenure.pages import Progress, watching

if TYPE_CHECKING:
    from tenure.router import Router


@dataclass(frozen=True, slots=True)
class Verified:
    organization: str
    tenant_id: str
    objects: int
    """How many were found good."""
    problems: tuple[str, ...]


def verify(
    router: Router,
    organization: str | None = None,
    tenant_id: str | None = None,
    *,
    progress: Progress | None = None,
) -> Iterator[Verified]:
    """Check one tenant, an organization's or all, as the result is iterated."""
    replica, scope = Desk(router), TenantSelection(organization, tenant_id)

    def each() -> Iterator[Verified]:
        with watching(progress) as watch:
            yield from inspect_all(watch)

    def inspect_all(watch: Progress) -> Iterator[Verified]:
        for key in scope.in_either_store(replica):
            inspection = _Inspection(replica, key, watch)
            try:
                problems = read_consistently(
                    replica, key, inspection.find_problems, bool, inspection.is_lost
                )
            except UnknownTenantError:
                if scope.one:
                    raise
                continue
            except TenureError as error:
                problems = (str(error),)
            yield Verified(key.organization, key.tenant_id, len(inspection.good), problems)

    return each()


class _Inspection:
    """It remembers what was good, so that starting over beside a busy owner costs little."""

    def __init__(self, replica: Desk, key: TenantKey, progress: Progress) -> None:
        self._replica = replica
        self._key = key
        self._progress = progress
        self._restores = True
        self.good: set[str] = set()

    def is_lost(self) -> bool:
        """Whether the next open would fail. Snapshots do nothing for damage to old history."""
        return not self._restores

    def find_problems(self, view: CopiesView) -> tuple[str, ...]:
        found = view.existing()
        sealed = SealedObjects(view.objects, found.base.data_key)
        problems = [*self._check_bases(view), *self._check_copies(sealed, view, found)]
        problems += self._check_ledger(sealed, view, found.base.history.timeline)
        return tuple(dict.fromkeys(problems))

    def _check_bases(self, view: CopiesView) -> Iterator[str]:
        objects, store_id = view.objects, self._replica.store_id()
        for name in (copy.name for copy in view.listing if copy.kind is Kind.BASE):
            try:
                # The spare may be from before a change of lease store or key.
                with suppress(StoreMismatchError):
                    encoding.check_header(objects.get(name), objects.prefix + name, store_id)
                self.good.add(name)
            except CopyDamagedError as error:
                yield str(error)

    def _check_copies(
        self, sealed: SealedObjects, view: CopiesView, found: StoredHistory
    ) -> Iterator[str]:
        def check(name: str) -> str | None:
            try:
                part = sealed.get_part(name)
                if name not in chunks:
                    for chunk in {names.chunk_name(name, n) for n in range(part.number)} - chunks:
                        sealed.get_part(chunk)
            except CopyDamagedError as error:
                return str(error)
            self.good.add(name)
            return None

        chunks = {copy.name for copy in view.listing if copy.is_chunk}
        wanted = sorted({*_retained(view, found), *_needed(view, found)} - self.good)
        return filter(None, self._replica.pool.map(check, wanted))

    def _check_ledger(
        self, sealed: SealedObjects, view: CopiesView, timeline: Timeline
    ) -> list[str]:
        with self._replica.scratch(self._key) as path:
            try:
                restore(sealed, timeline, path, self._replica.pool, self._progress, view.listing)
            except CopyDamagedError as error:
                self._restores = False
                return [str(error)]
            with closing(sqlite3.connect(path)) as db, suppress(sqlite3.DatabaseError):
                if is_sound(db):
                    return []
        # SQLite's own words could quote a row.
        return ["the ledger fails integrity_check; export it to see how, or roll it back"]


def _retained(view: CopiesView, found: StoredHistory) -> Iterator[str]:
    """What else is listed waits for a sweep, and may be under a key that was never stored."""
    garbage = set(plan.garbage(view.listing, found.base.history, found.epoch, None))
    for copy in view.listing:
        is_sealed = copy.kind not in (Kind.BASE, Kind.UNKNOWN)
        if is_sealed and copy.position.epoch <= found.epoch and copy not in garbage:
            yield copy.name


def _needed(view: CopiesView, found: StoredHistory) -> Iterator[str]:
    """What no prune explains the lack of: a prune takes a snapshot before its segments."""
    timeline = found.base.history.timeline
    newest = timeline.snapshots[-plan.KEPT_SNAPSHOTS :]
    yield from (names.snapshot_name(*each) for each in newest if each.position != ORIGIN)
    since = plan.positions(plan.spans_after(timeline.spans, newest[0].position))
    yield from map(names.segment_name, since)
    for stretch in points.stretches(found.base.history, view.listing):
        if stretch.hole:
            yield names.segment_name(stretch.hole)
