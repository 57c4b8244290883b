"""LEDGER-7: what one facade has set up, put on the shared connection only for its transactions."""

from collections.abc import Callable
from typing import Any

from tenure.ledger.authorizer import SESSION_PRAGMAS
from tenure.ledger.functions import Definition
from tenure.ledger.raw_connection import RawConnection

_GET = "PRAGMA {}"
_SET = "PRAGMA {} = {:d}"
_READ_TEMPORARY = "SELECT * FROM sqlite_temp_master"
_UNLOCK_SCHEMA = "PRAGMA writable_schema = ON"
# With no WHERE, SQLite 3.37 reports that the database is malformed.
_CLEAR_TEMPORARY = "DELETE FROM sqlite_temp_master WHERE 1"
_ADD_TEMPORARY = "INSERT INTO sqlite_temp_master VALUES (?, ?, ?, ?, ?)"
# LEDGER-10: every SQLite reads the schema anew once a change to it is rolled back. Before 3.37,
# `writable_schema = RESET` does not, and one facade's temporary table would take another's rows.
_RELOAD_SCHEMA = (
    "PRAGMA writable_schema = OFF",
    "BEGIN",
    "PRAGMA temp.schema_version = 0",
    "ROLLBACK",
)
# A change of temp_store throws the temporary database away.
_FREE_TEMPORARY = ("PRAGMA temp_store = FILE", "PRAGMA temp_store = MEMORY")


class SessionState:
    """One facade's own."""

    def __init__(self) -> None:
        self.text_factory: Callable[[bytes], Any] = str
        self.total_changes = 0
        self.definitions: dict[object, Definition] = {}
        self.pragmas: dict[str, int] = {}
        self.temporary: list[Any] = []
        """Its rows of the temporary schema."""
        self.closed = False


class StateSwitcher:
    """Puts one state at a time on the connection, outside any transaction or statement."""

    def __init__(self, raw: RawConnection) -> None:
        self._raw = raw
        self._usual = _read_pragmas(raw)
        self._with_state: set[SessionState] = set()

    def enter(self, state: SessionState) -> None:
        raw = self._raw
        if self._with_state:
            self._free_temporary()
        for definition in state.definitions.values():
            definition.install(raw.db)
        if state.temporary:
            _show_temporary(raw, state.temporary)
        _set_pragmas(raw, state.pragmas)
        raw.has_state = bool(state.temporary or state.pragmas)

    def leave(self, state: SessionState) -> None:
        raw = self._raw
        raw.db.text_factory = str
        for definition in state.definitions.values():
            definition.remove(raw.db)
        if not raw.has_state:
            return
        state.pragmas = dict(_read_pragmas(raw).items() - self._usual.items())
        _set_pragmas(raw, {name: self._usual[name] for name in state.pragmas})
        # Only the schema's rows are taken away. The tables' pages stay, out of anybody's reach,
        # until no state has any. This also expires every statement, so none skips the authorizer.
        state.temporary = raw.execute_internal(_READ_TEMPORARY)
        _show_temporary(raw, [])
        self._with_state.add(state)

    def _free_temporary(self) -> None:
        self._with_state = {each for each in self._with_state if each.temporary and not each.closed}
        if not self._with_state:
            for sql in _FREE_TEMPORARY:
                self._raw.execute_internal(sql)


def _read_pragmas(raw: RawConnection) -> dict[str, int]:
    return {name: raw.execute_internal(_GET.format(name))[0][0] for name in SESSION_PRAGMAS}


def _set_pragmas(raw: RawConnection, values: dict[str, int]) -> None:
    for name, value in values.items():
        raw.execute_internal(_SET.format(name, value))


def _show_temporary(raw: RawConnection, rows: list[Any]) -> None:
    raw.execute_internal(_UNLOCK_SCHEMA)
    raw.execute_internal(_CLEAR_TEMPORARY)
    for row in rows:
        raw.execute_internal(_ADD_TEMPORARY, row)
    for sql in _RELOAD_SCHEMA:
        raw.execute_internal(sql)
