"""What a router puts on each real connection to a ledger: its `setup` and `extensions`."""

import os
import sqlite3
from collections.abc import Callable, Sequence

from tenure.ledger.functions import Definition

Setup = Callable[[sqlite3.Connection], object]


class ConnectionSetup:
    """A router's `setup` and `extensions`."""

    def __init__(
        self, setup: Setup | None = None, extensions: Sequence[str | os.PathLike[str]] = ()
    ) -> None:
        self.setup = setup
        self.extensions = extensions

    def apply(self, db: sqlite3.Connection) -> dict[object, Definition]:
        """Prepare a new connection. Returns what `setup` defined on it, by `Definition.key`."""
        if self.setup or self.extensions:
            raise NotImplementedError
        return {}


NO_SETUP = ConnectionSetup()
