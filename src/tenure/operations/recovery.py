"""The way out of `CopyDamagedError` and `StoreMismatchError`, and into other stores."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tenure.calls import ask
from tenure.copies import plan
from tenure.copies.names import Kind, Listed
from tenure.copies.restore import restore
from tenure.copies.shelf import Archive, Shelf
from tenure.copies.store import CopyStore
from tenure.copies.vault import Grant, Opening, confirmed, require_existing
from tenure.errors import CopyDamagedError, LimitError, StoreMismatchError
from tenure.ids import TenantKey
from tenure.lease.holder import hand_back
from tenure.lease.rules import Position, exists
from tenure.operations.afresh import start_afresh
from tenure.operations.desk import Desk
from tenure.operations.salvage import salvage
from tenure.operations.scope import Scope
from tenure.operations.sight import Sight, steadily
from tenure.operations.when import Point, position_text
from tenure.pages import Progress, no_progress

if TYPE_CHECKING:
    from tenure.router import Router

MAX_EPOCH_STEPS = 1_000_000


@dataclass(frozen=True, slots=True)
class Diagnosis:
    """Of a tenant that does not open."""

    problem: str
    saved: Point | None
    """The newest flush that can be restored, if there is one."""
    lost_through: Position | None
    """The newest flush that is known of, if it is past `saved`."""

    def __str__(self) -> str:
        if not self.saved:
            return "nothing can be saved, and the ledger would be empty"
        if not self.lost_through:
            return f"every known flush can be saved, through {self.saved}"
        lost = position_text(self.lost_through)
        return f"{self.saved} can be saved; the flushes after it, through {lost}, would be lost"


def diagnose(
    router: Router, organization: str, tenant_id: str, *, progress: Progress | None = None
) -> Diagnosis | None:
    """What `recover` would do, or None if the tenant opens. It changes nothing."""
    desk, key = Desk(router), TenantKey(organization, tenant_id)
    watch = progress or no_progress

    def read(sight: Sight) -> Diagnosis | None:
        if not (problem := _problem(sight, watch)):
            return None
        with desk.scratch(key) as path:
            _, saved, lost_through = salvage(
                desk, sight.shelf, sight.listing, sight.row, path, watch
            )
        return Diagnosis(problem, saved, lost_through)

    return steadily(desk, key, read, bool)


def recover(
    router: Router,
    organization: str,
    tenant_id: str,
    *,
    accept: Diagnosis | None = None,
    wait: float = 0,
    progress: Progress | None = None,
    epoch_progress: Progress | None = None,
) -> Diagnosis | None:
    """Make the tenant open again, and say what was wrong; None if nothing was.

    If a flush would be lost it raises `CopyDamagedError`, unless `accept` foretold that very loss.
    Replicas that use another lease store on these copies must have been stopped.
    """
    desk, key = Desk(router), TenantKey(organization, tenant_id)
    shelf, watch = desk.shelf(key), progress or no_progress
    problem = steadily(desk, key, lambda sight: _problem(sight, watch), bool)
    if not problem:
        return None

    def work(grant: Grant) -> Diagnosis:
        listing = shelf.listing()
        _require_above(grant, listing)
        with desk.scratch(key) as path:
            found, saved, lost_through = salvage(desk, shelf, listing, grant.record, path, watch)
            diagnosis = Diagnosis(problem, saved, lost_through)
            _require_accepted(diagnosis, accept)
            start = desk.start(found)
            archive = Archive(shelf, start.data_key)
            opening = Opening(grant, archive, listing, start, found.epoch if found else None)
            start_afresh(desk, opening, path, watch)
        return diagnosis

    def attempt() -> Diagnosis:
        _catch_up(desk, key, epoch_progress or no_progress)
        return desk.under_lease(key, lambda grant: confirmed(grant, lambda: work(grant)))

    return desk.alone(key, wait, attempt)


def stored_tenants(
    router: Router, organization: str | None = None, *, source: CopyStore | None = None
) -> list[tuple[str, str]]:
    """The ids of all that have copies, here or in `source`, whatever the lease store knows."""
    desk, scope = Desk(router), Scope(organization, None)
    keys = scope.in_copies(desk.copies if source is None else source)
    return sorted((key.organization, key.tenant_id) for key in keys)


def copy_in(router: Router, organization: str, tenant_id: str, source: CopyStore) -> bool:
    """OPS-10: fetch the tenant's copies for `recover`. False if it has lived here already."""
    desk, key = Desk(router), TenantKey(organization, tenant_id)
    row = desk.row(key)
    if exists(row) or row.floor:
        return False
    theirs, ours = Shelf(source, key), desk.shelf(key)
    missing = sorted(set(theirs.listing()) - set(ours.listing()), reverse=True)

    def copy(listed: Listed) -> None:
        ours.put(listed.name, theirs.get(listed.name))

    # Bases last and newest first: until then, half a history cannot pass for a whole one.
    bases = [listed for listed in missing if listed.kind is Kind.BASE]
    list(desk.pool.map(copy, (listed for listed in missing if listed.kind is not Kind.BASE)))
    for listed in bases:
        copy(listed)
    return True


def _problem(sight: Sight, progress: Progress) -> str | None:
    """Why the next open with `create=False` would be refused."""
    if exists(sight.row) and not sight.listing:
        raise CopyDamagedError(
            f"this copy store holds nothing of {sight.key.name}; check that it is the right one,"
            " restore it from a backup, or give the tenant up with `tenure forget`"
        )
    try:
        if found := sight.survey():
            archive = Archive(sight.shelf, found.base.data_key)
            line = found.base.history.line
            with sight.desk.scratch(sight.key) as path:
                restore(archive, line, path, sight.desk.pool, progress, sight.listing)
    except (CopyDamagedError, StoreMismatchError) as error:
        cause, _, _way_out = str(error).partition(";")
        return cause
    if found and not exists(sight.row):
        return f"the lease store has no watermark for the copies under {sight.shelf.prefix}"
    require_existing(sight.key, sight.row)
    return None


def _catch_up(desk: Desk, key: TenantKey, progress: Progress) -> None:
    """OPS-8: an epoch never skips, so take and free each one that the row has missed."""
    stored = max((copy.position.epoch for copy in desk.shelf(key).listing()), default=0)
    row, terms = desk.row(key), desk.terms
    if stored - row.epoch > MAX_EPOCH_STEPS:
        raise LimitError(f"the copies are over {MAX_EPOCH_STEPS:,} epochs ahead of the lease store")
    while row.epoch < stored:
        if row.owner == terms.owner:
            hand_back(desk.leases, key.name, terms.owner, row)
        row = ask(desk.leases.acquire, key.name, terms.owner, terms.address, terms.ttl_ms())
        progress(row.epoch, stored)


def _require_above(grant: Grant, listing: Sequence[Listed]) -> None:
    if not all(plan.is_earlier(copy.position.epoch, grant.lease.epoch) for copy in listing):
        raise StoreMismatchError(
            "a replica on another lease store is still writing these copies; stop it, and try again"
        )


def _require_accepted(found: Diagnosis, accept: Diagnosis | None) -> None:
    """OPS-9."""
    foretold = accept and (accept.saved, accept.lost_through) == (found.saved, found.lost_through)
    if found.lost_through and not foretold:
        raise CopyDamagedError(
            f"{found.problem}: {found}; nothing was changed, as that loss was not accepted"
        )
