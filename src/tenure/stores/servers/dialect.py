"""What differs between SQL servers, as data. It needs no driver."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from tenure.stores.hazards import Hazard

Part = Literal["leases", "copies"]


@dataclass(frozen=True, slots=True)
class Dialect:
    now_ms: str
    """An expression for the clock, in UTC, read no earlier than its statement starts."""
    is_standby: str
    """An expression that is true where reads may be stale."""
    has_standby: str
    """An expression that is true where commits wait for a standby, but not for a known reader."""
    begin: str
    """Starts a durable READ COMMITTED transaction. It is formatted with `url`."""
    commit: Sequence[str]
    lock_leases: str
    """Locks the rows `{values}`, which are names, inserting blank ones where there are none."""
    write_leases: str
    """Overwrites the rows `{values}`, which exist."""
    put_copy: str
    """Changes one row, or none if the name is taken. It is durable outside a transaction too."""
    find_meta: str
    """Gives a row if `tenure_meta` exists."""
    lock_schema: str
    """Keeps other creators out, at least until the commit and at most until the disconnection."""
    schema: Mapping[Part, Sequence[str]]
    """Statements that are safe to repeat. The last records that the part is whole."""
    repairs: Mapping[Part, Sequence[str]]
    """What else an administrator runs, after `schema`, to mend a part that may be in use."""
    grants: Mapping[Part, Sequence[str]]
    """What `{user}` needs once the schema is there."""
    script: Callable[[Sequence[str]], str]
    """Statements as the server's own client reads them."""
    hazards: Mapping[str, Hazard]
    """Conditions, in SQL, and what it means if one is true."""
