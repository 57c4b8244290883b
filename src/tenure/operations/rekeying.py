"""`rekey`: wraps every tenant's data key under the newest wrapping key (OPS-11).

Only a base holds the wrapped data key. So a rekey starts new epochs, each with a new base, until
the sweeps have deleted every base under an older key. No segment or snapshot is rewritten.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from tenure.calls import call_store_retrying
from tenure.copies import encoding, plan
from tenure.copies.encoding import key_id
from tenure.copies.names import Kind, ObjectName
from tenure.copies.storage import CopiesView, require_existing
from tenure.errors import BusyError, CopyDamagedError, StoreMismatchError, TenureError
from tenure.ids import TenantKey
from tenure.lease import rules
from tenure.lease.terms import check_seconds
from tenure.operations.selection import TenantSelection
from tenure.replica.replica import Ask, Replica
from tenure.replica.settings import MAX_WAIT_S
from tenure.router import Router, peers_of, replica_of

MAX_ROUNDS = 4
"""Two rounds write new bases, one makes up for a failed sweep, and one sees that all is done."""


@dataclass(frozen=True, slots=True)
class Rekeyed:
    """What `rekey` did to one tenant."""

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
    request_handoff: bool = False,
) -> Iterator[Rekeyed]:
    """Rekey one tenant, an organization's or all. The work is done as the result is iterated."""
    replica, selection = replica_of(router), TenantSelection(organization, tenant_id)
    peers = peers_of(router)
    check_seconds("wait", wait, 0, MAX_WAIT_S)
    if selection.one:
        require_existing(selection.one, replica.storage.read_row(selection.one))

    def each() -> Iterator[Rekeyed]:
        for key in selection.in_either_store(replica.storage):
            try:
                changed = _rekey(replica, key, wait, peers.asker(key, request_handoff))
            except TenureError as error:
                if isinstance(error, CopyDamagedError):
                    replica.note_damage(key)
                yield Rekeyed(key.organization, key.tenant_id, False, str(error))
            else:
                if changed is not None:
                    yield Rekeyed(key.organization, key.tenant_id, changed, None)

    return each()


def _rekey(replica: Replica, key: TenantKey, wait: float, ask: Ask | None) -> bool | None:
    """Whether there was anything to do; None if there is no such tenant either."""
    for rounds in range(MAX_ROUNDS):
        view = replica.view(key)
        bases = [copy for copy in view.listing if copy.kind is Kind.BASE]
        stale = [copy for copy in bases if not _is_current(view, copy)]
        if not stale:
            # Check the stores too. With the wrong copy store there is no stale base either, and
            # the operator would throw away a key that is still needed.
            if plan.base_to_continue(bases, view.row.floor) or rules.exists(view.row):
                view.find_history()
            return bool(rounds) if rounds or rules.exists(view.row) else None
        if not view.row.epoch:
            # Copies with no row: raise the mismatch now, as acquiring would leave a row for good.
            view.find_history()
        if unused := _deletable(view, stale):
            view.objects.delete(unused)
        else:
            replica.run_alone(key, wait, partial(_write_new_base, replica, key), ask)
    raise BusyError("bases under an older key remain; check every replica's TENURE_KEY, and retry")


def _is_current(view: CopiesView, copy: ObjectName) -> bool:
    objects, storage = view.objects, view.storage
    with suppress(CopyDamagedError, StoreMismatchError):
        data, name = objects.get(copy.name), objects.prefix + copy.name
        header = encoding.check_base_header(data, name, storage.store_id())
        return header.key_id == key_id(storage.keys[0])
    return False


def _deletable(view: CopiesView, stale: list[ObjectName]) -> list[str]:
    """The bases to delete without the lease, as no open will ever start from them."""
    row = view.row
    # Only for a tenant that is being served. A free one gets two new bases, and so keeps a spare.
    is_served = not rules.has_expired(row, call_store_retrying(view.storage.leases.now_ms))
    is_past = all(plan.is_earlier(copy.position.epoch, row.watermark.epoch) for copy in stale)
    doomed = stale if is_served and is_past else plan.forgotten(stale, row.floor)
    if doomed:
        view.find_history()  # raises unless the stores agree and the newest base verifies
    return [copy.name for copy in doomed]


def _write_new_base(replica: Replica, key: TenantKey) -> None:
    with replica.new_epoch(key) as epoch:
        start = epoch.find_history()
        # If the tenant was forgotten meanwhile, it must not come back as an empty one.
        if start.previous_base:
            epoch.write_base_renew_and_sweep(start, start.base.history)
