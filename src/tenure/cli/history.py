"""The verbs that work on a tenant's history: `history`, `rollback` and `compact`."""

from collections.abc import Iterator
from contextlib import closing

import click

from tenure import operations
from tenure.cli import options
from tenure.cli.options import IfHeld, StoreLocations, confirm
from tenure.cli.output import ProgressMeter, json_list, print_error, print_result, table
from tenure.copies.points import position_text, time_text
from tenure.ids import TenantKey
from tenure.ledger.setup import ConnectionSetup
from tenure.operations import History, Point
from tenure.replica import compact as compaction
from tenure.router import replica_of

_COLUMNS = "period", "what", "from", "to", "from_time", "to_time"


@click.command()
@options.tenant_ids
@options.as_json
@options.stores
def history(tenant: TenantKey, as_json: bool, stores: StoreLocations) -> None:
    """Show what can be restored of a tenant: periods, epochs and snapshots.

    A period is an unbroken run of flushes; a rollback or an import begins a new one. It takes no
    lease. Times are in UTC.

    \b
    Example:
      tenure history acme "$TENANT" --store ./data
    """
    stores.require_existing()
    with stores.open_router() as router:
        rows = list(_rows(operations.history(router, tenant.organization, tenant.tenant_id)))
    if as_json:
        print_result(json_list(dict(zip(_COLUMNS, row, strict=True)) for row in rows))
    else:
        print_result(table(_COLUMNS, [(*row[:-1], row[-1] or "now") for row in rows]))


def _rows(found: History) -> Iterator[tuple[object, ...]]:
    """For each period, a row for its whole span, then its epochs and snapshots by position."""
    for number, period in enumerate(found.periods, 1):
        until = period.until and time_text(period.until)
        yield number, "span", *_ends(period.first, period.last)[:-1], until
        parts = [("epoch", *ends) for ends in period.epochs]
        parts += [("snapshot", point, point) for point in period.snapshots]
        for what, first, last in sorted(parts, key=lambda part: part[1].position):
            yield number, what, *_ends(first, last)


def _ends(first: Point, last: Point) -> tuple[str, ...]:
    positions = position_text(first.position), position_text(last.position)
    return *positions, time_text(first.time), time_text(last.time)


@click.command()
@options.tenant_ids
@options.point_in_time("--to", required=True)
@options.yes
@options.as_json
@options.if_held
@options.stores
def rollback(
    tenant: TenantKey, to: str, yes: bool, as_json: bool, if_held: IfHeld, stores: StoreLocations
) -> None:
    """Make a tenant's ledger what it was at an earlier point.

    It asks first, and prints the position that undoes it.

    \b
    Example:
      tenure rollback acme "$TENANT" --to 15m --request-handoff --store ./data
    """
    ids = tenant.organization, tenant.tenant_id
    stores.require_existing()
    with stores.open_router() as router:
        point = operations.locate(router, *ids, to)
        if not yes:
            retain = operations.history(router, *ids).retain
            undo = f"can be undone for {retain:,.0f} s" if retain else "CANNOT be undone"
            confirm(f"This undoes every write to {tenant.name} after {point}, and {undo}.")
        with ProgressMeter("restoring", "storing") as meter:
            done = operations.rollback(router, *ids, point.position, **if_held, progress=meter)
    back = done.undo and position_text(done.undo)
    if as_json:
        fields = {"to": position_text(point.position), "to_time": time_text(point.time)}
        print_result(json_list([fields | {"undo": back}]))
    else:
        how = f"to undo: tenure rollback {' '.join(ids)} --to {back}"
        print_result(
            [f"rolled back to {point}", how if back else "with a retain of 0, that is final"]
        )


@click.command()
@options.tenant_ids
@options.yes
@options.as_json
@options.if_held
@options.application_code
@options.stores
def compact(
    tenant: TenantKey,
    yes: bool,
    as_json: bool,
    if_held: IfHeld,
    code: ConnectionSetup,
    stores: StoreLocations,
) -> None:
    """Erase every trace of a tenant's deleted rows, and all its history.

    It asks first. The rows that the ledger has now are kept.

    \b
    Example:
      tenure compact acme "$TENANT" --request-handoff --store ./data
    """
    ids = tenant.organization, tenant.tenant_id
    stores.require_existing()
    if not yes:
        confirm(f"This deletes all the history of {tenant.name} for good, and keeps its ledger.")
    with stores.open_router(code) as router:
        opened = router.open_tenant(*ids, **if_held, create=False)
        [handle] = replica_of(router).handles()
        with closing(opened.connect(autocommit=True)) as db:
            compaction.compact(handle, db, lambda step: print_error(f"compacting: {step}"))
        start = operations.locate(router, *ids)
    fields = {"from": position_text(start.position), "from_time": time_text(start.time)}
    print_result(
        json_list([fields]) if as_json else [f"the history of {tenant.name} now starts at {start}"]
    )
