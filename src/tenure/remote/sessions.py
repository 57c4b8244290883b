"""What a call through a `TenantRef` carries from one try, transaction or owner to the next."""

import sqlite3
from typing import NamedTuple

from tenure.calls import is_interrupt
from tenure.errors import FencedError, OutcomeUnknownError, TenureError
from tenure.ids import TenantKey
from tenure.ledger.session import ConnectionSession
from tenure.ledger.session_state import SessionState
from tenure.link.link import Link
from tenure.replica.handle import Handle


class RefCall(NamedTuple):
    """One transaction as its caller asked for it."""

    key: TenantKey
    create: bool
    is_read: bool
    strict: bool
    timeout: float | None
    deadline: float


class NotStartedError(FencedError):
    """The owner did not start the transaction, so it may still be tried elsewhere."""


class RefState(SessionState):
    """A session state that may go from owner to owner. Its temporary tables cannot (REMOTE-8)."""

    is_long_lived = False
    home: Handle | Link | None = None
    """Where its temporary tables are. A link is named only while it leads to some."""
    commits = 0
    """How many of its transactions have written."""

    def move_to(self, place: Handle | str | None) -> None:
        """Get ready for a transaction on this handle, or at the owner with this id."""
        home = self.home
        if isinstance(home, Link):
            is_lost = home.owner != place or home.loss is not None
        else:
            is_lost = home is not place and bool(self.temporary)
        if is_lost:
            self.leave_home()
            raise temporary_tables_error()
        if not isinstance(home, Link):
            self.home = place if isinstance(place, Handle) else None

    def leave_home(self) -> None:
        if isinstance(self.home, Link):
            self.home.cut()
        self.home, self.temporary = None, []


def temporary_tables_error() -> sqlite3.OperationalError:
    # Not a FencedError, which callers retry: the retry would meet a real table of the same name.
    return sqlite3.OperationalError(
        "this connection's temporary tables were lost, as the tenant has moved or its owner was"
        " lost; nothing was applied, so create them again"
    )


class RefSession(ConnectionSession):
    """The session of a `TenantRef`'s long-lived connection."""

    state: RefState

    def execute_script(self, script: str) -> None:
        commits = self.state.commits
        try:
            super().execute_script(script)
        except TenureError as error:
            if self.state.commits == commits or is_interrupt(error):
                raise
            raise OutcomeUnknownError(
                f"the script was cut short, after some of it was committed: {error}"
            ) from error
