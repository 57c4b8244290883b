"""The verb that prints a server's tables, triggers and grants."""

import re

import click

from tenure.cli.terminal import show
from tenure.stores.servers.dialects import StorePart as Part
from tenure.stores.servers.opening import DIALECTS

# It goes into SQL that an administrator runs, so nothing in it may need escaping.
_USER = re.compile(r"[A-Za-z0-9_.@-]{1,63}")
_PARTS: tuple[Part, ...] = ("leases", "copies")


def _check_user(_context: click.Context, _option: click.Parameter, user: str | None) -> str | None:
    if user is not None and not _USER.fullmatch(user):
        raise click.BadParameter("a user is 1 to 63 letters, digits and _ . @ -")
    return user


@click.command()
@click.argument("server", type=click.Choice(list(DIALECTS)))
@click.option("--only", type=click.Choice(_PARTS), help="Leave out the other store's tables.")
@click.option("--grant", "user", metavar="USER", callback=_check_user, help="Let USER use them.")
def schema(server: str, only: Part | None, user: str | None) -> None:
    """Print the SQL that sets up a MySQL or PostgreSQL database.

    It is for an administrator, when tenure's own user may not create tables and triggers. It is
    safe to run again, also while replicas run, and then mends a missing or broken trigger. Nothing
    is connected to.

    On MySQL, pipe it to a client that stops at the first error. It waits 1 s at most for a table
    that is in use, as by a backup; if it times out, run it again. Whoever runs it becomes the
    triggers' definer, so that account must stay.

    \b
    Example:
      tenure schema postgresql --grant app | psql tenure
    """
    dialect = DIALECTS[server]
    parts = (only,) if only else _PARTS
    # Both parts start with the same statements, and need the same grant.
    statements = [*dict.fromkeys(sql for part in parts for sql in dialect.schema[part])]
    statements += [sql for part in parts for sql in dialect.repairs[part]]
    if user:
        grants = dict.fromkeys(sql for part in parts for sql in dialect.grants[part])
        statements += [sql.format(user=user) for sql in grants]
    show(dialect.script(statements).splitlines())
