"""What a router puts on each real connection to a ledger: its `extensions`, and then its `setup`.

A ledger's schema may need the application's code: a collation or a function in an index, or the
module of a virtual table. So that code goes on every connection that runs a ledger's SQL, once, and
stays there (SETUP-1). It is tried on a scratch connection first, so that a mistake shows when the
router is made (SETUP-2).

`setup` gets a `SetupConnection`, which only collects definitions. With the real connection it could
write behind the log's back, or leave the loading of extensions switched on (SETUP-3).
"""

import os
import sqlite3
import sys
from collections.abc import AsyncGenerator, Callable, Coroutine, Generator, Sequence
from contextlib import closing
from typing import Any, NoReturn

from tenure.calls import raise_if_interrupt
from tenure.errors import UsageError
from tenure.forking import ForkSafeConnection
from tenure.ledger.functions import ConnectionAction, Definition, folded

_MEMORY = ":memory:"
_LIBRARY_SUFFIX = ".dylib" if sys.platform == "darwin" else ".so"
_ANY_NUMBER = -1
# An extension's version of a built-in function is listed beside that one, and differs in `builtin`.
_LIST_DEFINED = """
    SELECT name, narg, builtin FROM pragma_function_list
    UNION ALL SELECT name, NULL, NULL FROM pragma_collation_list"""
_HAS_PAGES = "SELECT 1 FROM pragma_page_count WHERE page_count"

_LOADERS = "enable_load_extension", "load_extension"
_USE_EXTENSIONS = (
    "setup cannot load an extension; give the router its path instead, as in"
    " extensions=[sqlite_vec.loadable_path()], or the command --extension"
)
_ONLY_DEFINES = (
    "setup's db has no {}, as it only defines functions, aggregates and collations; run SQL in a"
    " migration, and set pragmas and factories on the tenant's connection"
)
_NO_LOADING = (
    "this Python cannot load extensions, as its sqlite3 was built without enable_load_extension;"
    " use one that can, such as Debian's or conda-forge's"
)


class SetupConnection:
    """What a router's `setup` is given. It has these four methods of `sqlite3.Connection`."""

    def __init__(self, define: Callable[[Definition], None]) -> None:
        self._define = define

    def create_function(
        self, name: str, narg: int, func: Callable[..., Any] | None, *, deterministic: bool = False
    ) -> None:
        self._add(
            name, narg, lambda db: db.create_function(name, narg, func, deterministic=deterministic)
        )

    def create_aggregate(self, name: str, n_arg: int, aggregate_class: Callable[[], Any]) -> None:
        self._add(name, n_arg, lambda db: db.create_aggregate(name, n_arg, aggregate_class))

    def create_window_function(
        self, name: str, num_params: int, aggregate_class: Callable[[], Any] | None, /
    ) -> None:
        self._add(
            name,
            num_params,
            lambda db: db.create_window_function(name, num_params, aggregate_class),
        )

    def create_collation(self, name: str, callback: Callable[[str, str], int] | None, /) -> None:
        self._add(name, None, lambda db: db.create_collation(name, callback))

    def _add(self, name: str, narg: int | None, install: ConnectionAction) -> None:
        self._define(Definition((folded(name), narg), install))

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(_USE_EXTENSIONS if name in _LOADERS else _ONLY_DEFINES.format(name))

    def __setattr__(self, name: str, value: object) -> None:
        if not name.startswith("_"):
            raise AttributeError(_ONLY_DEFINES.format(name))
        super().__setattr__(name, value)


Setup = Callable[[SetupConnection], object]


class ConnectionSetup:
    """A router's `setup` and `extensions`. Making one raises `UsageError` unless they work."""

    def __init__(
        self, setup: Setup | None = None, extensions: Sequence[str | os.PathLike[str]] = ()
    ) -> None:
        if setup is not None and not callable(setup):
            raise UsageError("setup must be a plain function of (db)")
        if not isinstance(extensions, list | tuple) or not all(map(_is_path, extensions)):
            raise UsageError("extensions must be a list of paths")
        self.setup = setup
        # The process may change its folder before the next connection is opened.
        self.extensions = tuple(map(os.path.abspath, extensions))
        with closing(ForkSafeConnection(_MEMORY)) as db:
            self._native = {key for path in self.extensions for key in _try_extension(db, path)}
            self._defined = self._run_setup(db).keys()

    def apply(self, db: sqlite3.Connection) -> dict[object, Definition]:
        """Prepare a new connection. Returns what `setup` defined on it, by `Definition.key`."""
        for path in self.extensions:
            _load(db, path)
        return self._run_setup(db)

    def check_replaceable(self, definition: Definition) -> None:
        """Refuse a guarded connection's definition if the router's could not be put back after it.

        Python cannot reinstall native code. And a function that was removed stays in SQLite's table
        as an empty entry, which goes on hiding one that takes any number of arguments.
        """
        name, narg = definition.key
        if definition.key in self._defined:
            return
        hides_variadic = narg is not None and (name, _ANY_NUMBER) in {*self._native, *self._defined}
        if hides_variadic or definition.key in self._native:
            raise sqlite3.NotSupportedError(f"the router's own {name.decode()} cannot be replaced")

    def _run_setup(self, db: sqlite3.Connection) -> dict[object, Definition]:
        if self.setup is None:
            return {}
        try:
            definitions = _collect(self.setup)
            for definition in definitions.values():
                definition.install(db)
        except UsageError:
            raise
        except Exception as error:
            raise_if_interrupt(error)
            raise UsageError(f"setup failed: {cause_of(error)}") from error
        return definitions


def cause_of(error: Exception) -> str:
    """An error of the application's code in words. Most could quote a key, so give only a type."""
    quotes_only_names = isinstance(error, sqlite3.Error | AttributeError | NameError | ImportError)
    return str(error) if quotes_only_names else type(error).__name__


def _is_path(path: object) -> bool:
    return isinstance(path, str | os.PathLike)


def _collect(setup: Setup) -> dict[object, Definition]:
    """Call `setup`, and return what it defined."""
    definitions: dict[object, Definition] = {}
    returned: list[object] = []

    def define(definition: Definition) -> None:
        if returned:
            raise UsageError("setup's db cannot be used once setup has returned")
        definitions[definition.key] = definition

    result = setup(SetupConnection(define))
    returned.append(result)
    if isinstance(result, Coroutine):
        result.close()  # or Python would also warn that it was never awaited
    if isinstance(result, Coroutine | Generator | AsyncGenerator):
        raise UsageError("setup must be a plain function; one that is async or yields never runs")
    return definitions


def _try_extension(db: sqlite3.Connection, path: str) -> set[tuple[bytes, int | None]]:
    """Load an extension on an empty database, and return the keys of what it defined."""
    before = set(db.execute(_LIST_DEFINED))
    _load(db, path)
    # A ledger's connection loads it before commits are captured, so the copies would miss a write.
    if db.execute(_HAS_PAGES).fetchall():
        raise UsageError(f"the extension {path} cannot be used: it writes as it is loaded")
    return {(folded(name), narg) for name, narg, _ in set(db.execute(_LIST_DEFINED)) - before}


def _load(db: sqlite3.Connection, path: str) -> None:
    try:
        db.enable_load_extension(True)
    except AttributeError:
        raise UsageError(_NO_LOADING) from None
    try:
        # SQLite tries the name as it is and then with the suffix, and reports only the second
        # failure. Given the suffix, it would say of any faulty library that x.so.so is missing.
        db.load_extension(path.removesuffix(_LIBRARY_SUFFIX))
    except (sqlite3.Error, ValueError) as error:
        raise UsageError(f"the extension {path} cannot be loaded: {error}") from None
    finally:
        db.enable_load_extension(False)


NO_SETUP = ConnectionSetup()
