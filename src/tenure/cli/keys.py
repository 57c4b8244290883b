"""The verbs that need no store: `keygen` and `id`."""

import os
import secrets

import click

from tenure.cli.terminal import show
from tenure.errors import UsageError
from tenure.ids import MIN_KEY_BYTES, tenant_id

# Not TENURE_KEY: that one rotates, and a tenant's id must never change.
_ORGANIZATION_KEY = "TENURE_ORGANIZATION_KEY"


@click.command()
def keygen() -> None:
    """Print a new random key, in hex.

    It serves as TENURE_KEY, which seals the copies, or as TENURE_ORGANIZATION_KEY, from which
    tenant ids are made. Use one for each, and keep both.

    \b
    Example:
      export TENURE_ORGANIZATION_KEY=$(tenure keygen)
    """
    show([secrets.token_hex(MIN_KEY_BYTES)])


@click.command("id")
@click.argument("issuer")
@click.argument("subject")
def id_(issuer: str, subject: str) -> None:
    """Print the id of the tenant that ISSUER calls SUBJECT.

    The key comes from TENURE_ORGANIZATION_KEY, in hex.

    \b
    Example:
      TENANT=$(tenure id https://login.example.com shop-17)
    """
    try:
        key = bytes.fromhex(os.environ.get(_ORGANIZATION_KEY, ""))
    except ValueError:
        key = b""
    if len(key) < MIN_KEY_BYTES:
        raise UsageError(
            f"set {_ORGANIZATION_KEY} to the organization's key, {2 * MIN_KEY_BYTES} or more hex"
            " digits; `tenure keygen` makes one"
        )
    show([tenant_id(key, issuer, subject)])
