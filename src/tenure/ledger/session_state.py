"""LEDGER-7: what one facade has set up, put on the shared connection only for its transactions."""

from collections.abc import Callable
from typing import Any

from tenure.ledger.authorizer import FACADE_PRAGMAS
from tenure.ledger.engine import Engine
from tenure.ledger.functions import Definition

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


class Stage:
    """Puts one state at a time on the connection, outside any transaction or statement."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._usual = _read_pragmas(engine)
        self._with_state: set[SessionState] = set()

    def enter(self, state: SessionState) -> None:
        engine = self._engine
        if self._with_state:
            self._free_temporary()
        for definition in state.definitions.values():
            definition.install(engine.raw)
        if state.temporary:
            _show_temporary(engine, state.temporary)
        _set_pragmas(engine, state.pragmas)
        engine.has_state = bool(state.temporary or state.pragmas)

    def leave(self, state: SessionState) -> None:
        engine = self._engine
        engine.raw.text_factory = str
        for definition in state.definitions.values():
            definition.remove(engine.raw)
        if not engine.has_state:
            return
        state.pragmas = dict(_read_pragmas(engine).items() - self._usual.items())
        _set_pragmas(engine, {name: self._usual[name] for name in state.pragmas})
        # Only the schema's rows are taken away. The tables' pages stay, out of anybody's reach,
        # until no state has any. This also expires every statement, so none skips the authorizer.
        state.temporary = engine.own(_READ_TEMPORARY)
        _show_temporary(engine, [])
        self._with_state.add(state)

    def _free_temporary(self) -> None:
        self._with_state = {each for each in self._with_state if each.temporary and not each.closed}
        if not self._with_state:
            for sql in _FREE_TEMPORARY:
                self._engine.own(sql)


def _read_pragmas(engine: Engine) -> dict[str, int]:
    return {name: engine.own(_GET.format(name))[0][0] for name in FACADE_PRAGMAS}


def _set_pragmas(engine: Engine, values: dict[str, int]) -> None:
    for name, value in values.items():
        engine.own(_SET.format(name, value))


def _show_temporary(engine: Engine, rows: list[Any]) -> None:
    engine.own(_UNLOCK_SCHEMA)
    engine.own(_CLEAR_TEMPORARY)
    for row in rows:
        engine.own(_ADD_TEMPORARY, row)
    for sql in _RELOAD_SCHEMA:
        engine.own(sql)
