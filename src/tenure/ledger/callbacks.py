"""Wraps the functions that SQLite calls, so that a signal handler's exception is not lost.

Python runs a signal handler when it next runs Python code, which during a statement is one of
tenure's callbacks. `sqlite3` drops whatever a callback raises, so a Ctrl-C would vanish
(LEDGER-12). A `try` in the callback is not enough, because a pending handler runs as the function
is entered, before its first line. A generator resumes *inside* its `try`, so each call first passes
through one, and the handler runs there.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain, repeat
from typing import Any

from tenure.forking import ForkSafeConnection

# How many instructions SQLite's virtual machine runs between two calls of a progress handler.
STEPS_BETWEEN_CHECKS = 200_000

# From a progress handler this interrupts the statement. From the authorizer it is SQLITE_DENY.
_STOP = 1


class _CallsItsNextItem(chain[Any]):
    """An iterator of functions. Calling it takes the next function and calls that.

    Both steps run in C, so no signal handler can run before the generator has resumed.
    """

    __call__ = property(next)


class ExceptionCatcher:
    """Keeps an exception raised in a callback, and stops the statement until `raise_caught`."""

    def __init__(self) -> None:
        self.caught: BaseException | None = None

    def wrap(self, function: Callable[..., int]) -> Any:
        """The callback to give to SQLite in place of `function`."""

        def call(*arguments: object) -> int:
            try:
                if self.caught is None:
                    return function(*arguments)
            except BaseException as error:
                self.caught = error
            return _STOP

        # A generator ends once it has caught something, and a new one takes its place.
        callback = _CallsItsNextItem.from_iterable(map(self._hand_out, repeat(call)))
        next(callback)  # enters the first one's `try`
        return callback

    def raise_caught(self) -> None:
        caught, self.caught = self.caught, None
        if caught is not None:
            raise caught from caught.__cause__  # without SQLite's "interrupted" as its context

    def _hand_out(self, call: Callable[..., int]) -> Iterator[Callable[..., int]]:
        """Yield `call` again and again, and catch what a signal handler raises on each resume."""
        try:
            while True:
                yield call
        except GeneratorExit:
            raise
        except BaseException as error:
            self.caught = error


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
def interruptible(db: CatchingConnection) -> Iterator[ExceptionCatcher]:
    """Let signal handlers run during the statements of a connection that is not a ledger's own.

    Without a progress handler, Python would run none until a long statement had ended.
    """
    db.set_progress_handler(db.catcher.wrap(lambda: 0), STEPS_BETWEEN_CHECKS)
    try:
        yield db.catcher
    finally:
        db.catcher.raise_caught()
