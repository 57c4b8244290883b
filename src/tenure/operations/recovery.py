"""`diagnose` and `recover`: the way out of `CopyDamagedError` and `StoreMismatchError`.

A recovery restores as much as the copies still allow (salvage.py), and starts a new timeline from
that. It never loses a flush, or picks between histories, unless the caller has accepted exactly
that outcome. With `copy_in`, the same steps move a tenant to other stores.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from tenure.calls import call_store
from tenure.copies import plan
from tenure.copies.archive import move_claim, require_no_other
from tenure.copies.encoding import Base
from tenure.copies.names import Kind, ObjectName
from tenure.copies.objects import TenantObjects
from tenure.copies.plan import Branch, HistoryTree
from tenure.copies.points import position_text
from tenure.copies.storage import CopiesView, require_existing
from tenure.copies.store import CopyStore
from tenure.errors import CopyDamagedError, LimitError, StoreMismatchError
from tenure.ids import TenantKey
from tenure.lease.holder import free_unused_grant
from tenure.lease.rules import Position, exists
from tenure.operations.lineage import Lineage
from tenure.operations.salvage import Salvage, Salvaged
from tenure.operations.selection import TenantSelection
from tenure.operations.when import Point
from tenure.pages import Progress, user_progress
from tenure.replica.epoch import Epoch
from tenure.replica.replica import Replica
from tenure.router import Router, peers_of, replica_of

MAX_EPOCH_STEPS = 1_000_000


@dataclass(frozen=True, slots=True)
class Diagnosis:
    """Why a tenant does not open, and what a recovery would save and lose."""

    problem: str
    saved: Point | None
    """The newest flush that can be restored, if there is one."""
    lost_through: Position | None
    """The newest flush that is known of, if it is past `saved`."""
    choices: tuple[Diagnosis, ...] = ()
    """If a lost base leaves several ledgers possible, one for each. Pass one as `accept`."""
    epochs: tuple[int, ...] = ()
    """In a choice: the epochs that it goes through, ending with the one whose base is lost."""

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
    replica, key = replica_of(router), TenantKey(organization, tenant_id)

    def read(view: CopiesView) -> Diagnosis | None:
        if not (problem := _problem(replica, view, report)):
            return None
        view.add_strays()
        with replica.scratch(key) as path:
            salvage = Salvage(replica.storage, view.objects, view.listing, view.row, path, report)
            return _diagnosis(problem, salvage.outcomes())

    with user_progress(progress) as report:
        return replica.read_consistently(key, read, bool)


def recover(
    router: Router,
    organization: str,
    tenant_id: str,
    *,
    accept: Diagnosis | None = None,
    wait: float = 0,
    request_handoff: bool = False,
    progress: Progress | None = None,
    epoch_progress: Progress | None = None,
) -> Diagnosis | None:
    """Make the tenant open again, and say what was wrong; None if nothing was.

    If a flush would be lost it raises `CopyDamagedError`, unless `accept` is a diagnosis that
    names that very loss. It also raises if there are `choices`, unless `accept` is one of them.
    Replicas that use another lease store on these copies must have been stopped.
    """
    replica, key = replica_of(router), TenantKey(organization, tenant_id)
    ask = peers_of(router).asker(key, request_handoff)

    def attempt(problem: str) -> Diagnosis:
        _catch_up(replica, key, report_epochs)
        with replica.new_epoch(key) as epoch, epoch.confirming_before_errors():
            return _restart_from_salvage(replica, epoch, problem, accept, report)

    with user_progress(progress) as report, user_progress(epoch_progress) as report_epochs:
        problem = replica.read_consistently(key, lambda view: _problem(replica, view, report), bool)
        return replica.run_alone(key, wait, partial(attempt, problem), ask) if problem else None


def stored_tenants(
    router: Router, organization: str | None = None, *, source: CopyStore | None = None
) -> list[tuple[str, str]]:
    """The ids of the tenants with copies here or in `source`, whatever the lease store knows."""
    replica, selection = replica_of(router), TenantSelection(organization, None)
    keys = selection.in_copies(replica.storage.copies if source is None else source)
    return sorted((key.organization, key.tenant_id) for key in keys)


def copy_in(router: Router, organization: str, tenant_id: str, source: CopyStore) -> bool:
    """OPS-10: fetch the tenant's copies for `recover`. False if it has existed here before."""
    replica, key = replica_of(router), TenantKey(organization, tenant_id)
    row = replica.storage.read_row(key)
    if exists(row) or row.floor:
        return False
    theirs, ours = TenantObjects(source, key, replica.storage.archive), replica.storage.objects(key)
    # What is in the archive stays there, and the markers that name it come along.
    at_source = theirs.listing()
    absent = set(at_source) - set(ours.listing())
    missing = sorted(
        (each for each in absent if not theirs.is_only_archived(each.name)), reverse=True
    )

    def copy(listed: ObjectName) -> None:
        ours.put(listed.name, theirs.get(listed.name))

    # The claim covers every tenant, so a mistyped id must not move it.
    if at_source and (archive := replica.storage.archive) is not None:
        move_claim(archive, source, replica.storage.copies)
    # The bases go last, newest first, so that an interrupted copy never passes for a whole history.
    bases = [listed for listed in missing if listed.kind is Kind.BASE]
    others = (listed for listed in missing if listed.kind is not Kind.BASE)
    list(replica.storage.fetches.map(copy, others))
    for listed in bases:
        copy(listed)
    return True


def _problem(replica: Replica, view: CopiesView, progress: Progress) -> str | None:
    """Why the next open with `create=False` would be refused, or None if it would not be."""
    if exists(view.row) and not view.listing:
        raise CopyDamagedError(
            f"this copy store holds nothing of {view.key.name}; check that it is the right one,"
            " restore it from a backup, or give the tenant up with `tenure forget`"
        )
    try:
        if found := view.find_history():
            with replica.scratch(view.key) as path:
                view.restore(found, path, progress)
    except (CopyDamagedError, StoreMismatchError) as error:
        # OPS-18: without the archive, a tenant whose markers are lost would seem to have lost more.
        require_no_other(replica.storage.archive, replica.storage.copies)
        # Every message reads "cause; what to do". The advice would be to run this very command.
        return str(error).partition(";")[0]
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


def _restart_from_salvage(
    replica: Replica, epoch: Epoch, problem: str, accept: Diagnosis | None, progress: Progress
) -> Diagnosis:
    """Diagnose again, now under the lease, and go on from the outcome if it was accepted."""
    epoch.objects.lists_strays = True
    listing = epoch.objects.listing()
    _require_newest(epoch, listing)
    with replica.scratch(epoch.key) as path:
        salvage = Salvage(replica.storage, epoch.objects, listing, epoch.row, path, progress)
        outcomes = salvage.outcomes()
        diagnosis, chosen = _diagnosis(problem, outcomes), outcomes[0]
        if diagnosis.choices:
            number = _require_chosen(diagnosis, accept)
            chosen = salvage.restore(outcomes[number].lineage)
            diagnosis = diagnosis.choices[number]
            diagnosis = replace(diagnosis, saved=chosen.saved, lost_through=chosen.lost_through)
        _require_accepted(diagnosis, accept)
        start = epoch.start_from(chosen.lineage.found if chosen.lineage else None, listing)
        base = _with_other_branches(salvage.lineages, start.base)
        epoch.restart_from_file(start._replace(base=base), path, progress)
    return diagnosis


def _with_other_branches(possible: Sequence[Lineage], start: Base) -> Base:
    """The histories not taken become branches, so that a rollback can undo a wrong choice."""
    timeline, branches = start.history
    named = {timeline, *(branch.timeline for branch in branches)}
    same_key = (
        each.history.timeline for each in possible if each.found.base.data_key == start.data_key
    )
    others = (Branch(other, start.time_ms) for other in same_key if other not in named)
    return start._replace(history=HistoryTree(timeline, (*branches, *others)))


def _catch_up(replica: Replica, key: TenantKey, progress: Progress) -> None:
    """OPS-8: raise the row's epoch to the copies'. It only ever rises by one, at each acquire."""
    storage, terms, objects = replica.storage, replica.terms, replica.storage.objects(key)
    objects.lists_strays = True
    stored = max((copy.position.epoch for copy in objects.listing()), default=0)
    row, leases = storage.read_row(key), storage.leases
    if stored - row.epoch > MAX_EPOCH_STEPS:
        raise LimitError(f"the copies are over {MAX_EPOCH_STEPS:,} epochs ahead of the lease store")
    while row.epoch < stored:
        if row.owner == terms.owner:
            free_unused_grant(leases, key.name, terms.owner, row)
        row = call_store(leases.acquire, key.name, terms.owner, terms.address, terms.ttl_ms())
        try:
            progress(row.epoch, stored)
        except BaseException:
            free_unused_grant(leases, key.name, terms.owner, row)
            raise


def _require_newest(epoch: Epoch, listing: Sequence[ObjectName]) -> None:
    if not all(plan.is_earlier(copy.position.epoch, epoch.lease.epoch) for copy in listing):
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
    """OPS-9: refuse to lose a flush, unless the caller has accepted exactly this loss."""
    foretold = accept and (accept.saved, accept.lost_through) == (found.saved, found.lost_through)
    if found.lost_through and not foretold:
        raise CopyDamagedError(
            f"{found.problem}: {found}; nothing was changed, as that loss was not accepted"
        )
