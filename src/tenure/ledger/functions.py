"""User functions and collations, each with a way to install it and a way to remove it.

A tenant's guarded connections share one raw connection, so what one of them defines is installed
only during its own transactions (LEDGER-7). A definition that could not be undone is refused.
"""

import sqlite3
from collections.abc import Callable
from contextlib import closing
from functools import lru_cache, partial
from typing import Any, NamedTuple

from tenure.forking import ForkSafeConnection

_MEMORY = ":memory:"
# Each built-in function, and whether a call to it on another connection gives the same result. That
# holds for a scalar ('s') that is deterministic (0x800), except the JSON functions, whose results
# also depend on a hidden subtype of their arguments.
_LIST_FUNCTIONS = """
    SELECT CAST(name AS BLOB), min(type = 's' AND flags & 0x800 AND name NOT LIKE 'json%')
    FROM pragma_function_list GROUP BY name"""
_CALL = 'SELECT "{}"({})'
_COLLATIONS = frozenset({b"binary", b"nocase", b"rtrim"})

ConnectionAction = Callable[[sqlite3.Connection], object]


class Definition(NamedTuple):
    """One user function, aggregate or collation."""

    key: tuple[bytes, int | None]
    """The name and the number of arguments. A later definition with the same key replaces this."""
    install: ConnectionAction
    remove: ConnectionAction = lambda db: None
    """What a router's `setup` defines is never removed."""


def function(name: str, narg: int, call: Callable[..., Any] | None, pure: bool) -> Definition:
    """Define a scalar function, or remove it if `call` is None."""

    def install(db: sqlite3.Connection) -> None:
        db.create_function(name, narg, call, deterministic=pure)

    def restore_built_in(db: sqlite3.Connection) -> None:
        # SQLite cannot bring back a built-in function that was replaced. So to undo that, install a
        # function that calls the built-in one on another connection.
        db.create_function(name, narg, partial(_call_built_in, name), deterministic=True)

    key = folded(name)
    if key not in _built_in():
        remove = _remover(name, narg)
    elif _built_in()[key]:
        remove = restore_built_in
    else:
        raise sqlite3.NotSupportedError(f"SQLite's own {name}() cannot be replaced")
    return _checked(Definition((key, narg), install if call else remove, remove))


def aggregate(
    create: Callable[..., None], name: str, narg: int, factory: Callable[[], Any] | None
) -> Definition:
    """Define an aggregate or window function with `create`, or remove it if `factory` is None."""

    def install(db: sqlite3.Connection) -> None:
        create(db, name, narg, factory)

    key = folded(name)
    if key in _built_in():
        raise sqlite3.NotSupportedError(f"SQLite's own {name}() cannot be replaced")
    remove = _remover(name, narg)
    return _checked(Definition((key, narg), install if factory else remove, remove))


def collation(name: str, compare: Callable[[str, str], int] | None) -> Definition:
    key = folded(name)
    if key in _COLLATIONS:
        raise sqlite3.NotSupportedError(f"SQLite's own collation {name} cannot be replaced")
    return _checked(
        Definition(
            (key, None),
            lambda db: db.create_collation(name, compare),
            lambda db: db.create_collation(name, None),
        )
    )


def folded(name: str) -> bytes:
    """The name in lower case as SQLite compares it, which folds only ASCII letters."""
    return str.encode(name).lower()


def _remover(name: str, narg: int) -> ConnectionAction:
    # This is the only call in `sqlite3` that really deletes a function, and it deletes any kind.
    return lambda db: db.create_window_function(name, narg, None)


def _checked(definition: Definition) -> Definition:
    """Try it on a scratch connection, so that it fails here and not in every later transaction."""
    with closing(ForkSafeConnection(_MEMORY)) as db:
        definition.install(db)
    return definition


@lru_cache(maxsize=1)
def _built_in() -> dict[bytes, int]:
    """SQLite's own functions, and whether each can be replaced."""
    with closing(ForkSafeConnection(_MEMORY)) as db:
        return dict(db.execute(_LIST_FUNCTIONS))


def _call_built_in(name: str, *arguments: object) -> Any:
    with closing(ForkSafeConnection(_MEMORY)) as db:
        [(value,)] = db.execute(_CALL.format(name, ",".join("?" * len(arguments))), arguments)
        return value
