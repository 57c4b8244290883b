"""Wraps the functions that SQLite calls, so that a signal handler's exception is not lost.

Python runs a signal handler when it next runs Python code, which during a statement is one of
tenure's callbacks. `sqlite3` drops whatever a callback raises, so a Ctrl-C would vanish
(LEDGER-12). A `try` in the callback is not enough, because a pending handler runs as the function
is entered, before its first line. So the wrapper is marked as one that CPython enters without
running handlers, and they run inside its `try`.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from opcode import opmap
from types import CodeType
from typing import Any

from tenure.forking import ForkSafeConnection

# How many instructions SQLite's virtual machine runs between two calls of a progress handler.
STEPS_BETWEEN_CHECKS = 200_000

# From a progress handler this interrupts the statement. From the authorizer it is SQLITE_DENY.
_STOP = 1

# The argument of a RESUME instruction says what came before it. At this one CPython runs no signal
# handler, so that an interrupt reaches the innermost of a chain of generators.
_AFTER_YIELD_FROM = 2


class ExceptionCatcher:
    """Keeps an exception raised in a callback, and stops the statement until `raise_caught`."""

    def __init__(self) -> None:
        self.caught: BaseException | None = None

    def wrap(self, function: Callable[..., int]) -> Callable[..., int]:
        """The callback to give to SQLite in place of `function`."""

        def call(*arguments: object) -> int:
            try:
                if self.caught is None:
                    return function(*arguments)
            except BaseException as error:
                self.caught = error
            return _STOP

        call.__code__ = _with_no_handler_at_entry(call.__code__)
        return call

    def raise_caught(self, *, keep: bool = False) -> None:
        """`keep` is for SQL inside a user function, as the statement around it must fail too."""
        caught = self.caught
        if not keep:
            self.caught = None
        if caught is not None:
            raise caught from caught.__cause__  # without SQLite's "interrupted" as its context


def _with_no_handler_at_entry(code: CodeType) -> CodeType:
    """The same code, but for the argument of the RESUME with which every function starts."""
    instructions = bytearray(code.co_code)  # each is an opcode and its argument
    instructions[2 * instructions[::2].index(opmap["RESUME"]) + 1] = _AFTER_YIELD_FROM
    return code.replace(co_code=bytes(instructions))


class CatchingConnection(ForkSafeConnection):
    """A connection with one catcher for all its callbacks, collations included.

    A collation cannot stop its statement, which goes on with wrong answers. Left pending in
    `sqlite3`, its exception would be lost in the next callback.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.catcher = ExceptionCatcher()

    def create_collation(self, name: str, compare: Callable[[str, str], Any] | None, /) -> None:
        super().create_collation(name, None if compare is None else self.catcher.wrap(compare))


@contextmanager
def interruptible(db: CatchingConnection) -> Iterator[None]:
    """Let signal handlers run during the statements of a connection that is not a ledger's own.

    Without a progress handler, Python would run none until a long statement had ended.
    """
    db.set_progress_handler(db.catcher.wrap(lambda: 0), STEPS_BETWEEN_CHECKS)
    try:
        yield
    finally:
        db.catcher.raise_caught()
