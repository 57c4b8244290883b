"""The `tenure` command: thin verbs over the library. docs/commands.md is its reference."""

import click

from tenure.cli import check, drill, keys, migrate, past, schema, sql, tenants, transfer, upkeep
from tenure.cli.failures import PlainFailures


@click.group(
    "tenure",
    cls=PlainFailures,
    commands=[
        keys.keygen,
        keys.id_,
        transfer.import_,
        transfer.export,
        sql.sql,
        migrate.migrate,
        tenants.status,
        past.history,
        past.rollback,
        upkeep.verify,
        upkeep.recover,
        upkeep.rekey,
        past.compact,
        tenants.forget,
        check.check,
        drill.drill,
        schema.schema,
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="tenure")
def main() -> None:
    """One SQLite database per tenant, one writer at a time, no acknowledged write lost.

    Stores come from --store and --copies after the verb, or from TENURE_STORE and TENURE_COPIES.
    Keys come only from the environment.

    \b
    Example:
      tenure sql acme "$TENANT" "select count(*) from booking" --store ./data
    """
