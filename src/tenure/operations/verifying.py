"""`verify`: checks every retained copy of a tenant, and the ledger that they give (OPS-7)."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass

from tenure.copies import encoding, names, plan, points
from tenure.copies.encoding import Part
from tenure.copies.names import Kind, ObjectName
from tenure.copies.sealed import SealedObjects
from tenure.copies.storage import CopiesView, StoredHistory
from tenure.errors import CopyDamagedError, StoreMismatchError, TenureError, UnknownTenantError
from tenure.importing.integrity import OR_SETUP_DIFFERS, is_sound
from tenure.lease.rules import ORIGIN
from tenure.ledger.callbacks import CatchingConnection
from tenure.operations.selection import TenantSelection
from tenure.pages import Progress, user_progress
from tenure.replica.replica import Replica
from tenure.router import Router, replica_of

_UNSOUND = "the ledger fails integrity_check; export it to see how, or roll it back"


@dataclass(frozen=True, slots=True)
class Verified:
    """What `verify` found of one tenant. With no problems, all that is retained restores."""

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
    replica, selection = replica_of(router), TenantSelection(organization, tenant_id)

    def each() -> Iterator[Verified]:
        with user_progress(progress) as report:
            yield from inspect_all(report)

    def inspect_all(report: Progress) -> Iterator[Verified]:
        for key in selection.in_either_store(replica.storage):
            inspection = _Inspection(replica, report)
            try:
                problems = replica.read_consistently(
                    key, inspection.find_problems, bool, inspection.is_lost
                )
            except UnknownTenantError:
                if selection.one:
                    raise
                continue
            except TenureError as error:
                problems = (str(error),)
            yield Verified(key.organization, key.tenant_id, len(inspection.good), problems)

    return each()


class _Inspection:
    """One tenant's check. It remembers the good objects, so that starting over costs little."""

    def __init__(self, replica: Replica, progress: Progress) -> None:
        self._replica = replica
        self._progress = progress
        self._restores = True
        self.good: set[str] = set()

    def is_lost(self) -> bool:
        """Whether the next open would fail. Only such damage can be healed by new snapshots."""
        return not self._restores

    def find_problems(self, view: CopiesView) -> tuple[str, ...]:
        found = view.existing()
        sealed = SealedObjects(view.objects, found.base.data_key)
        problems = [*self._check_bases(view), *self._check_copies(sealed, view, found)]
        problems += self._check_ledger(view, found)
        return tuple(dict.fromkeys(problems))

    def _check_bases(self, view: CopiesView) -> Iterator[str]:
        objects, store_id = view.objects, self._replica.storage.store_id()
        for name in (copy.name for copy in view.listing if copy.kind is Kind.BASE):
            try:
                # The previous base, kept as a spare, may name an earlier lease store.
                with suppress(StoreMismatchError):
                    encoding.check_base_header(objects.get(name), objects.prefix + name, store_id)
                self.good.add(name)
            except CopyDamagedError as error:
                yield str(error)

    def _check_copies(
        self, sealed: SealedObjects, view: CopiesView, found: StoredHistory
    ) -> Iterator[str]:
        def check(copy: ObjectName) -> str | None:
            try:
                part = _read(sealed, copy)
                if not copy.is_chunk:
                    for chunk in {
                        names.chunk_name(copy.name, n) for n in range(part.number)
                    } - chunks:
                        sealed.get_part(chunk)
            except CopyDamagedError as error:
                return str(error)
            self.good.add(copy.name)
            return None

        chunks = {copy.name for copy in view.listing if copy.is_chunk}
        wanted = {*_retained(view, found), *filter(None, map(names.parse, _needed(view, found)))}
        unchecked = sorted(copy for copy in wanted if copy.name not in self.good)
        return filter(None, self._replica.storage.fetches.map(check, unchecked))

    def _check_ledger(self, view: CopiesView, found: StoredHistory) -> list[str]:
        code = self._replica.connection_setup
        with self._replica.scratch(view.key) as path:
            try:
                view.restore(found, path, self._progress)
            except CopyDamagedError as error:
                self._restores = False
                return [str(error)]
            with closing(CatchingConnection(path)) as db, suppress(sqlite3.DatabaseError):
                code.apply(db)
                if is_sound(db, view.key.name):
                    return []
        # SQLite's own report is left out, as it could quote a row.
        return [_UNSOUND + OR_SETUP_DIFFERS if code.setup else _UNSOUND]


def _read(sealed: SealedObjects, copy: ObjectName) -> Part:
    if copy.kind is Kind.PACK:
        return sealed.get_shortcut(copy)
    if copy.kind is Kind.SEGMENT and not copy.is_chunk:
        return sealed.get_segment(copy.position)
    return sealed.get_part(copy.name)


def _retained(view: CopiesView, found: StoredHistory) -> Iterator[ObjectName]:
    """The listed copies that are not garbage. Garbage may be sealed under a key that is gone."""
    garbage = set(plan.garbage(view.listing, found.base.history, found.epoch, None))
    for copy in view.listing:
        is_sealed = copy.kind not in (Kind.BASE, Kind.NOTICE, Kind.MARKER, Kind.UNKNOWN)
        if is_sealed and copy.position.epoch <= found.epoch and copy not in garbage:
            yield copy


def _needed(view: CopiesView, found: StoredHistory) -> Iterator[str]:
    """The copies that must be there, whether listed or not: no prune can have deleted these."""
    timeline = found.base.history.timeline
    newest = timeline.snapshots[-plan.KEPT_SNAPSHOTS :]
    yield from (names.snapshot_name(*each) for each in newest if each.position != ORIGIN)
    since = plan.positions(plan.spans_after(timeline.spans, newest[0].position))
    yield from (names.segment_name(at) for at in since if not view.objects.packs.holding(at))
    # A prune deletes a snapshot before its segments, so a gap after a listed snapshot is damage.
    for restorable in points.restorable_ranges(found.base.history, view.listing):
        if restorable.hole:
            yield names.segment_name(restorable.hole)
