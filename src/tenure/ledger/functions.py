"""User functions and collations, as things that can be put on a connection and taken off again."""

import sqlite3
from collections.abc import Callable
from contextlib import closing
from functools import lru_cache, partial
from typing import Any, NamedTuple

_MEMORY = ":memory:"
# Another connection can stand in for a scalar whose result depends on its arguments' values alone.
_LIST_FUNCTIONS = """
    SELECT CAST(name AS BLOB), min(type = 's' AND flags & 0x800 AND name NOT LIKE 'json%')
    FROM pragma_function_list GROUP BY name"""
_CALL = 'SELECT "{}"({})'
_COLLATIONS = frozenset({b"binary", b"nocase", b"rtrim"})

Step = Callable[[sqlite3.Connection], object]


class Definition(NamedTuple):
    key: tuple[bytes, int | None]
    """A later definition with the same key replaces it."""
    install: Step
    remove: Step


def function(name: str, narg: int, call: Callable[..., Any] | None, pure: bool) -> Definition:
    def install(db: sqlite3.Connection) -> None:
        db.create_function(name, narg, call, deterministic=pure)

    def stand_in(db: sqlite3.Connection) -> None:
        # SQLite cannot uncover a built-in function again.
        db.create_function(name, narg, partial(_call_built_in, name), deterministic=True)

    key = _folded(name)
    if key not in _built_in():
        remove = _remover(name, narg)
    elif _built_in()[key]:
        remove = stand_in
    else:
        raise sqlite3.NotSupportedError(f"SQLite's own {name}() cannot be replaced")
    return _checked(Definition((key, narg), install if call else remove, remove))


def aggregate(
    create: Callable[..., None], name: str, narg: int, factory: Callable[[], Any] | None
) -> Definition:
    def install(db: sqlite3.Connection) -> None:
        create(db, name, narg, factory)

    key = _folded(name)
    if key in _built_in():
        raise sqlite3.NotSupportedError(f"SQLite's own {name}() cannot be replaced")
    remove = _remover(name, narg)
    return _checked(Definition((key, narg), install if factory else remove, remove))


def collation(name: str, compare: Callable[[str, str], int] | None) -> Definition:
    key = _folded(name)
    if key in _COLLATIONS:
        raise sqlite3.NotSupportedError(f"SQLite's own collation {name} cannot be replaced")
    return _checked(
        Definition(
            (key, None),
            lambda db: db.create_collation(name, compare),
            lambda db: db.create_collation(name, None),
        )
    )


def _folded(name: str) -> bytes:
    """SQLite ignores the case of ASCII letters only."""
    return str.encode(name).lower()


def _remover(name: str, narg: int) -> Step:
    # The only call in sqlite3 that really deletes a function, of any kind.
    return lambda db: db.create_window_function(name, narg, None)


def _checked(definition: Definition) -> Definition:
    """Let `sqlite3` object now, rather than at the start of every later transaction."""
    with closing(sqlite3.connect(_MEMORY)) as db:
        definition.install(db)
    return definition


@lru_cache(maxsize=1)
def _built_in() -> dict[bytes, int]:
    """SQLite's own functions, and whether each can be replaced."""
    with closing(sqlite3.connect(_MEMORY)) as db:
        return dict(db.execute(_LIST_FUNCTIONS))


def _call_built_in(name: str, *arguments: object) -> Any:
    with closing(sqlite3.connect(_MEMORY)) as db:
        [(value,)] = db.execute(_CALL.format(name, ",".join("?" * len(arguments))), arguments)
        return value
