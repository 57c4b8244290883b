"""The way out of `CopyDamagedError` and `StoreMismatchError`, and into other stores."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

from tenure.calls import call_store
from tenure.copies import plan
from tenure.copies.encoding import Base
from tenure.copies.names import Kind, ObjectName
from tenure.copies.objects import SealedObjects, TenantObjects
from tenure.copies.plan import Branch, HistoryTree
from tenure.copies.restore import restore
from tenure.copies.store import CopyStore
from tenure.copies.vault import Grant, Opening, confirmed, require_existing
from tenure.errors import CopyDamagedError, LimitError, StoreMismatchError
from tenure.ids import TenantKey
from tenure.lease.holder import hand_back
from tenure.lease.rules import Position, exists
from tenure.operations.afresh import start_afresh
from tenure.operations.lineage import Lineage
from tenure.operations.desk import Desk
from tenure.operations.salvage import Salvage, Salvaged
from tenure.operations.selection import TenantSelection
from tenure.operations.sight import CopiesView, read_consistently
from tenure.operations.when import Point, position_text
from tenure.pages import Progress, watching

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
    choices: tuple[Diagnosis, ...] = ()
    """Where a lost base leaves several ledgers possible: one for each, to give as `accept`."""
    epochs: tuple[int, ...] = ()
    """Of a choice: the epochs that it goes through, ending with the one whose base is lost."""

    def __str__(self) -> str:
        if self.choices:
            told = (f"({number}) {choice}" for number, choice in enumerate(self.choices, 1))
            return f"only that base said which history its owner went on from: {'; '.join(told)}"
        if self.epochs:
            return f"from epoch {', '.join(map(str, self.epochs))}, {replace(self, epochs=())}"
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
    replica, key = Desk(router), TenantKey(organization, tenant_id)

    def read(view: CopiesView) -> Diagnosis | None:
        if not (problem := _problem(view, watch)):
            return None
        with replica.scratch(key) as path:
            salvage = Salvage(replica, view.objects, view.listing, view.row, path, watch)
            return _diagnosis(problem, salvage.outcomes())

    with watching(progress) as watch:
        return read_consistently(replica, key, read, bool)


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
    So it does if the diagnosis has `choices`, unless `accept` is one of them.
    Replicas that use another lease store on these copies must have been stopped.
    """
    replica, key = Desk(router), TenantKey(organization, tenant_id)

    def attempt(problem: str) -> Diagnosis:
        def work(grant: Grant) -> Diagnosis:
            return confirmed(grant, lambda: _mend(replica, grant, problem, accept, watch))

        _catch_up(replica, key, watch_epochs)
        return replica.under_lease(key, work)

    with watching(progress) as watch, watching(epoch_progress) as watch_epochs:
        problem = read_consistently(replica, key, lambda view: _problem(view, watch), bool)
        return replica.alone(key, wait, partial(attempt, problem)) if problem else None


def stored_tenants(
    router: Router, organization: str | None = None, *, source: CopyStore | None = None
) -> list[tuple[str, str]]:
    """The ids of all that have copies, here or in `source`, whatever the lease store knows."""
    replica, scope = Desk(router), TenantSelection(organization, None)
    keys = scope.in_copies(replica.copies if source is None else source)
    return sorted((key.organization, key.tenant_id) for key in keys)


def copy_in(router: Router, organization: str, tenant_id: str, source: CopyStore) -> bool:
    """OPS-10: fetch the tenant's copies for `recover`. False if it has lived here already."""
    replica, key = Desk(router), TenantKey(organization, tenant_id)
    row = replica.row(key)
    if exists(row) or row.floor:
        return False
    theirs, ours = TenantObjects(source, key), replica.objects(key)
    missing = sorted(set(theirs.listing()) - set(ours.listing()), reverse=True)

    def copy(listed: ObjectName) -> None:
        ours.put(listed.name, theirs.get(listed.name))

    # Bases last and newest first: until then, half a history cannot pass for a whole one.
    bases = [listed for listed in missing if listed.kind is Kind.BASE]
    list(replica.pool.map(copy, (listed for listed in missing if listed.kind is not Kind.BASE)))
    for listed in bases:
        copy(listed)
    return True


def _problem(view: CopiesView, progress: Progress) -> str | None:
    """Why the next open with `create=False` would be refused."""
    if exists(view.row) and not view.listing:
        raise CopyDamagedError(
            f"this copy store holds nothing of {view.key.name}; check that it is the right one,"
            " restore it from a backup, or give the tenant up with `tenure forget`"
        )
    try:
        if found := view.find_history():
            sealed = SealedObjects(view.objects, found.base.data_key)
            timeline = found.base.history.timeline
            with view.replica.scratch(view.key) as path:
                restore(sealed, timeline, path, view.replica.pool, progress, view.listing)
    except (CopyDamagedError, StoreMismatchError) as error:
        cause, _, _way_out = str(error).partition(";")
        return cause
    if found and not exists(view.row):
        return f"the lease store has no watermark for the copies under {view.objects.prefix}"
    require_existing(view.key, view.row)
    return None


def _diagnosis(problem: str, outcomes: Sequence[Salvaged]) -> Diagnosis:
    each = [Diagnosis(problem, saved, lost_through) for _, saved, lost_through in outcomes]
    if len(each) == 1:
        return each[0]
    paths = (lineage.epochs if lineage else () for lineage, _, _ in outcomes)
    choices = tuple(replace(one, epochs=path) for one, path in zip(each, paths, strict=True))
    # Until one is chosen, nothing counts as saved.
    ends = (at for one in each for at in (one.lost_through, one.saved and one.saved.position) if at)
    return Diagnosis(problem, None, max(ends), choices)


def _mend(
    replica: Desk, grant: Grant, problem: str, accept: Diagnosis | None, progress: Progress
) -> Diagnosis:
    objects = replica.objects(grant.key)
    listing = objects.listing()
    _require_above(grant, listing)
    with replica.scratch(grant.key) as path:
        salvage = Salvage(replica, objects, listing, grant.record, path, progress)
        outcomes = salvage.outcomes()
        diagnosis, chosen = _diagnosis(problem, outcomes), outcomes[0]
        if diagnosis.choices:
            number = _require_chosen(diagnosis, accept)
            chosen = salvage.restore(outcomes[number].lineage)
            diagnosis = diagnosis.choices[number]
            diagnosis = replace(diagnosis, saved=chosen.saved, lost_through=chosen.lost_through)
        _require_accepted(diagnosis, accept)
        found = chosen.lineage.found if chosen.lineage else None
        start = _keeping(salvage.lineages, replica.start(found))
        sealed = SealedObjects(objects, start.data_key)
        opening = Opening(grant, sealed, listing, start, found.epoch if found else None)
        start_afresh(replica, opening, path, progress)
    return diagnosis


def _keeping(possible: Sequence[Lineage], start: Base) -> Base:
    """The histories not taken become branches, so that a rollback can undo a wrong choice."""
    timeline, branches = start.history
    named = {timeline, *(branch.timeline for branch in branches)}
    same_life = (
        each.history.timeline for each in possible if each.found.base.data_key == start.data_key
    )
    others = (Branch(other, start.time_ms) for other in same_life if other not in named)
    return start._replace(history=HistoryTree(timeline, (*branches, *others)))


def _catch_up(replica: Desk, key: TenantKey, progress: Progress) -> None:
    """OPS-8: an epoch never skips, so take and free each one that the row has missed."""
    stored = max((copy.position.epoch for copy in replica.objects(key).listing()), default=0)
    row, terms = replica.row(key), replica.terms
    if stored - row.epoch > MAX_EPOCH_STEPS:
        raise LimitError(f"the copies are over {MAX_EPOCH_STEPS:,} epochs ahead of the lease store")
    while row.epoch < stored:
        if row.owner == terms.owner:
            hand_back(replica.leases, key.name, terms.owner, row)
        row = call_store(
            replica.leases.acquire, key.name, terms.owner, terms.address, terms.ttl_ms()
        )
        try:
            progress(row.epoch, stored)
        except BaseException:
            hand_back(replica.leases, key.name, terms.owner, row)
            raise


def _require_above(grant: Grant, listing: Sequence[ObjectName]) -> None:
    if not all(plan.is_earlier(copy.position.epoch, grant.lease.epoch) for copy in listing):
        raise StoreMismatchError(
            "a replica on another lease store is still writing these copies; stop it, and try again"
        )


def _require_chosen(found: Diagnosis, accept: Diagnosis | None) -> int:
    """OPS-17: the index of the accepted choice."""
    for index, choice in enumerate(found.choices):
        if accept and accept.epochs == choice.epochs:
            return index
    raise CopyDamagedError(f"{found.problem}: {found}; nothing was changed, as none was chosen")


def _require_accepted(found: Diagnosis, accept: Diagnosis | None) -> None:
    """OPS-9."""
    foretold = accept and (accept.saved, accept.lost_through) == (found.saved, found.lost_through)
    if found.lost_through and not foretold:
        raise CopyDamagedError(
            f"{found.problem}: {found}; nothing was changed, as that loss was not accepted"
        )
