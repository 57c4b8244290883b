"""Owner ids, which also tell an operator where the owner runs (CLI-8)."""

import os
import re
import secrets

from tenure.lease.rules import LeaseRecord

LINK_SCHEME = "tenure://"
"""What starts the address of an owner that listens. Any other address is the user's own."""
COMMAND_ADDRESS = "the tenure command"
"""With an address of its own, a command never listens, even where TENURE_LISTEN is set (CLI-7)."""

_RANDOM_BYTES = 16
_OWNER_ID = re.compile(r"(?P<machine>.+)-(?P<process>\d+)-[0-9a-f]{32}")
_MAX_MACHINE_CHARS = 64


def new_owner_id() -> str:
    """Only the random part makes it unique: containers share names and process ids."""
    return f"{this_machine()}-{os.getpid()}-{secrets.token_hex(_RANDOM_BYTES)}"


def this_machine() -> str:
    return re.sub(r"[^A-Za-z0-9.-]", "", os.uname().nodename)[:_MAX_MACHINE_CHARS] or "unnamed"


def machine_of(record: LeaseRecord) -> str | None:
    """None for an owner that chose its own id."""
    found = _OWNER_ID.fullmatch(record.owner or "")
    return found["machine"] if found else None


def describe_owner(record: LeaseRecord) -> str:
    found = _OWNER_ID.fullmatch(record.owner or "")
    return f"process {found['process']} on {found['machine']}" if found else str(record.owner)


def listens(record: LeaseRecord) -> bool:
    """Whether the lease's owner takes other replicas' calls."""
    return (record.address or "").startswith(LINK_SCHEME)
