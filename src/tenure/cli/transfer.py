"""The verbs that move a whole ledger: `import` and `export`."""

import os
from pathlib import Path

import click

from tenure import Router
from tenure.cli.failures import Failure
from tenure.cli.formats import json_list
from tenure.cli.options import (
    Stores,
    at_option,
    json_option,
    store_options,
    tenant_arguments,
    wait_option,
)
from tenure.cli.progress import Meter, size
from tenure.cli.terminal import show, tell
from tenure.copies.points import position_text
from tenure.errors import TenantExistsError
from tenure.ids import TenantKey
from tenure.operations import Point, locate

_STDIN = "-"


@click.command("import")
@tenant_arguments
@click.argument("file")
@click.option("--replace", is_flag=True, help="Replace the tenant's ledger if it has one.")
@wait_option
@store_options
def import_(tenant: TenantKey, file: str, replace: bool, wait: float, stores: Stores) -> None:
    """Make a tenant's ledger from a SQLite file or a SQL script.

    It is all or nothing. FILE may be in use, and is not changed; - is standard input.

    \b
    Example:
      tenure import acme "$TENANT" shop.sqlite --store ./data
    """
    source = Path("/dev/stdin" if file == _STDIN else file)
    source.stat()  # a mistyped name should not leave a new store behind
    try:
        with stores.router() as router, Meter("reading", "storing") as meter:
            router.import_ledger(
                tenant.organization,
                tenant.tenant_id,
                source,
                replace=replace,
                wait=wait,
                progress=meter,
            )
    except TenantExistsError:
        raise Failure(f"{tenant.name} has a ledger already; --replace replaces it") from None
    tell(f"imported {source} as {tenant.name}")


@click.command()
@tenant_arguments
@click.argument("file")
@click.option("--replace", is_flag=True, help="Replace FILE if it exists.")
@at_option
@json_option
@store_options
def export(
    tenant: TenantKey, file: str, replace: bool, at: str | None, as_json: bool, stores: Stores
) -> None:
    """Write a tenant's ledger to a plain SQLite file.

    It takes no lease, so it works while a replica serves the tenant.

    \b
    Example:
      tenure export acme "$TENANT" backup.sqlite --store ./data
    """
    if file == _STDIN:
        raise click.UsageError("a ledger cannot go to standard output; name a file")
    stores.require()
    if os.path.lexists(file) and not replace:
        raise Failure(f"{file} exists; --replace replaces it")
    with stores.router() as router, Meter("exporting") as meter:
        point = export_as_of(router, tenant, file, at, replace, meter)
    size_bytes = os.path.getsize(file)
    what = f"{tenant.name} as of {point}" if point else tenant.name
    tell(f"exported {what} to {file} ({size(size_bytes)})")
    if as_json:
        as_of = point and position_text(point.position)
        show(json_list([{"file": file, "bytes": size_bytes, "at": as_of}]))


def export_as_of(
    router: Router, tenant: TenantKey, file: str, at: str | None, replace: bool, meter: Meter
) -> Point | None:
    """Returns the flush that `at` turned out to mean."""
    ids = tenant.organization, tenant.tenant_id
    point = None if at is None else locate(router, *ids, at)
    position = point.position if point else None
    router.export(*ids, file, at=position, replace=replace, progress=meter)
    return point
