"""OPS-11: wrapping every tenant's data key under the newest key."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from tenure.calls import call_store_retrying
from tenure.copies import encoding, plan
from tenure.copies.encoding import key_id
from tenure.copies.names import Kind, ObjectName
from tenure.copies.vault import Grant, require_existing
from tenure.errors import BusyError, CopyDamagedError, StoreMismatchError, TenureError
from tenure.ids import TenantKey
from tenure.lease import rules
from tenure.lease.terms import check_seconds
from tenure.operations.desk import Desk
from tenure.operations.selection import TenantSelection
from tenure.operations.sight import CopiesView
from tenure.replica.settings import MAX_WAIT_S

if TYPE_CHECKING:
    from tenure.router import Router

MAX_ROUNDS = 4
"""Two new bases, one for a sweep that failed, and one to see that it is done."""


@dataclass(frozen=True, slots=True)
class Rekeyed:
    organization: str
    tenant_id: str
    changed: bool
    problem: str | None
    """Why the tenant may still need an older key."""


def rekey(
    router: Router,
    organization: str | None = None,
    tenant_id: str | None = None,
    *,
    wait: float = 0,
) -> Iterator[Rekeyed]:
    """Free one tenant, an organization's or all of the older keys, as the result is iterated."""
    replica, scope = Desk(router), TenantSelection(organization, tenant_id)
    check_seconds("wait", wait, 0, MAX_WAIT_S)
    if scope.one:
        require_existing(scope.one, replica.row(scope.one))

    def each() -> Iterator[Rekeyed]:
        for key in scope.in_either_store(replica):
            try:
                changed = _rekey(replica, key, wait)
            except TenureError as error:
                if isinstance(error, CopyDamagedError):
                    replica.note_damage(key)
                yield Rekeyed(key.organization, key.tenant_id, False, str(error))
            else:
                if changed is not None:
                    yield Rekeyed(key.organization, key.tenant_id, changed, None)

    return each()


def _rekey(replica: Desk, key: TenantKey, wait: float) -> bool | None:
    """Whether there was anything to do; None if there is no such tenant either."""
    for rounds in range(MAX_ROUNDS):
        view = CopiesView(replica, key)
        bases = [copy for copy in view.listing if copy.kind is Kind.BASE]
        stale = [copy for copy in bases if not _is_current(view, copy)]
        if not stale:
            # With the wrong copy store, all would seem done, and the old key be thrown away.
            if plan.base_to_continue(bases, view.row.floor) or rules.exists(view.row):
                view.find_history()
            return bool(rounds) if rounds or rules.exists(view.row) else None
        if not view.row.epoch:
            view.find_history()  # refuses it, and leaves no row that could never be deleted
        if spare := _spare(view, stale):
            view.objects.delete(spare)
        else:
            replica.alone(key, wait, lambda: replica.under_lease(key, partial(_reopen, replica)))
    raise BusyError("bases under an older key remain; check every replica's TENURE_KEY, and retry")


def _is_current(view: CopiesView, copy: ObjectName) -> bool:
    objects, replica = view.objects, view.replica
    with suppress(CopyDamagedError, StoreMismatchError):
        header = encoding.check_header(
            objects.get(copy.name), objects.prefix + copy.name, replica.store_id()
        )
        return header.key_id == key_id(replica.keys[0])
    return False


def _spare(view: CopiesView, stale: list[ObjectName]) -> list[str]:
    """The bases to delete without the lease, as no open will ever start from them."""
    row = view.row
    # A free tenant gets two new bases instead, and so keeps a spare.
    is_served = not rules.has_expired(row, call_store_retrying(view.replica.leases.now_ms))
    is_past = all(plan.is_earlier(copy.position.epoch, row.watermark.epoch) for copy in stale)
    doomed = stale if is_served and is_past else plan.forgotten(stale, row.floor)
    if doomed:
        view.find_history()  # the row is these copies' own, and the newest base verifies
    return [copy.name for copy in doomed]


def _reopen(replica: Desk, grant: Grant) -> None:
    opening = replica.prepare(grant)
    # Forgotten meanwhile, it must not come back as an empty tenant.
    if opening.previous_base:
        replica.begin(opening, opening.start.history)
