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
    desk, scope = Desk(router), TenantSelection(organization, tenant_id)
    check_seconds("wait", wait, 0, MAX_WAIT_S)
    if scope.one:
        require_existing(scope.one, desk.row(scope.one))

    def each() -> Iterator[Rekeyed]:
        for key in scope.in_either_store(desk):
            try:
                changed = _rekey(desk, key, wait)
            except TenureError as error:
                if isinstance(error, CopyDamagedError):
                    desk.note_damage(key)
                yield Rekeyed(key.organization, key.tenant_id, False, str(error))
            else:
                if changed is not None:
                    yield Rekeyed(key.organization, key.tenant_id, changed, None)

    return each()


def _rekey(desk: Desk, key: TenantKey, wait: float) -> bool | None:
    """Whether there was anything to do; None if there is no such tenant either."""
    for rounds in range(MAX_ROUNDS):
        sight = CopiesView(desk, key)
        bases = [copy for copy in sight.listing if copy.kind is Kind.BASE]
        stale = [copy for copy in bases if not _is_current(sight, copy)]
        if not stale:
            # With the wrong copy store, all would seem done, and the old key be thrown away.
            if plan.base_to_continue(bases, sight.row.floor) or rules.exists(sight.row):
                sight.survey()
            return bool(rounds) if rounds or rules.exists(sight.row) else None
        if not sight.row.epoch:
            sight.survey()  # refuses it, and leaves no row that could never be deleted
        if spare := _spare(sight, stale):
            sight.shelf.delete(spare)
        else:
            desk.alone(key, wait, lambda: desk.under_lease(key, partial(_reopen, desk)))
    raise BusyError("bases under an older key remain; check every replica's TENURE_KEY, and retry")


def _is_current(sight: CopiesView, copy: ObjectName) -> bool:
    shelf, desk = sight.shelf, sight.desk
    with suppress(CopyDamagedError, StoreMismatchError):
        header = encoding.check_header(
            shelf.get(copy.name), shelf.prefix + copy.name, desk.store_id()
        )
        return header.key_id == key_id(desk.keys[0])
    return False


def _spare(sight: CopiesView, stale: list[ObjectName]) -> list[str]:
    """The bases to delete without the lease, as no open will ever start from them."""
    row = sight.row
    # A free tenant gets two new bases instead, and so keeps a spare.
    is_served = not rules.has_expired(row, call_store_retrying(sight.desk.leases.now_ms))
    is_past = all(plan.is_earlier(copy.position.epoch, row.watermark.epoch) for copy in stale)
    doomed = stale if is_served and is_past else plan.forgotten(stale, row.floor)
    if doomed:
        sight.survey()  # the row is these copies' own, and the newest base verifies
    return [copy.name for copy in doomed]


def _reopen(desk: Desk, grant: Grant) -> None:
    opening = desk.prepare(grant)
    # Forgotten meanwhile, it must not come back as an empty tenant.
    if opening.previous_base:
        desk.begin(opening, opening.start.history)
