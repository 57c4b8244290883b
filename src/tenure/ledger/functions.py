"""User functions and collations, as things that can be put on a connection and taken off again."""

import sqlite3
from collections.abc import Callable
from contextlib import closing
from functools import lru_cache, partial
from typing import Any, NamedTuple

_MEMORY = ":memory:"
_LIST_FUNCTIONS = "SELECT name, max(type != 's') FROM pragma_function_list GROUP BY name"
_CALL = 'SELECT "{}"({})'
_COLLATIONS = frozenset({"binary", "nocase", "rtrim"})

Step = Callable[[sqlite3.Connection], object]


class Definition(NamedTuple):
    key: tuple[str, int | None]
    """A later definition with the same key replaces it."""
    install: Step
    remove: Step


def function(name: str, narg: int, call: Callable[..., Any] | None, pure: bool) -> Definition:
    def define(call: Callable[..., Any] | None) -> Step:
        return lambda db: db.create_function(name, narg, call, deterministic=pure)

    is_aggregate = _built_in().get(name.lower())
    if is_aggregate:
        raise sqlite3.NotSupportedError(f"SQLite's own {name}() cannot be replaced")
    # SQLite cannot uncover a built-in function again, so another connection stands in for it.
    remove = _remover(name, narg) if is_aggregate is None else define(partial(_call_built_in, name))
    return _checked(Definition((name.lower(), narg), define(call) if call else remove, remove))


def aggregate(name: str, narg: int, factory: Callable[[], Any] | None, window: bool) -> Definition:
    def install(db: sqlite3.Connection) -> None:
        define: Any = db.create_window_function if window else db.create_aggregate
        define(name, narg, factory)

    if name.lower() in _built_in():
        raise sqlite3.NotSupportedError(f"SQLite's own {name}() cannot be replaced")
    remove = _remover(name, narg)
    return _checked(Definition((name.lower(), narg), install if factory else remove, remove))


def collation(name: str, compare: Callable[[str, str], int] | None) -> Definition:
    if name.lower() in _COLLATIONS:
        raise sqlite3.NotSupportedError(f"SQLite's own collation {name} cannot be replaced")
    return _checked(
        Definition(
            (name.lower(), None),
            lambda db: db.create_collation(name, compare),
            lambda db: db.create_collation(name, None),
        )
    )


def _remover(name: str, narg: int) -> Step:
    # The only call in sqlite3 that really deletes a function, of any kind.
    return lambda db: db.create_window_function(name, narg, None)


def _checked(definition: Definition) -> Definition:
    """Let `sqlite3` object now, rather than at the start of every later transaction."""
    with closing(sqlite3.connect(_MEMORY)) as db:
        definition.install(db)
    return definition


@lru_cache(maxsize=1)
def _built_in() -> dict[str, int]:
    """SQLite's own functions, and whether each is an aggregate."""
    with closing(sqlite3.connect(_MEMORY)) as db:
        return dict(db.execute(_LIST_FUNCTIONS))


def _call_built_in(name: str, *arguments: object) -> object:
    with closing(sqlite3.connect(_MEMORY)) as db:
        [(value,)] = db.execute(_CALL.format(name, ",".join("?" * len(arguments))), arguments)
        return value
