"""LEDGER-12: functions that SQLite calls, made so that a signal handler's exception is not lost.

Python runs a signal handler when it next runs Python code, which during a statement is one of
our callbacks. `sqlite3` drops whatever a callback raises. A `try` in the function is not enough,
because a waiting handler runs as the function is entered, before its first line. A generator
resumes *inside* its `try`, so each call first passes through one, and the handler runs there.
"""

import sqlite3
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain, repeat
from typing import Any

STEPS_BETWEEN_CHECKS = 200_000

_STOP = 1  # to the authorizer this is SQLITE_DENY


class _CallsItsNextItem(chain[Any]):
    """Calling it takes the next item and calls that. All of this is C, which runs no handler."""

    __call__ = property(next)


class ExceptionCatcher:
    """Keeps what is raised in the callbacks that it wraps, and stops the statement."""

    def __init__(self) -> None:
        self.caught: BaseException | None = None

    def wrap(self, function: Callable[..., int]) -> Any:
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
        try:
            while True:
                yield call
        except GeneratorExit:
            raise
        except BaseException as error:
            self.caught = error


@contextmanager
def interruptible(db: sqlite3.Connection) -> Iterator[ExceptionCatcher]:
    """With no callback, no signal handler would run until a long statement had ended."""
    catcher = ExceptionCatcher()
    db.set_progress_handler(catcher.wrap(lambda: 0), STEPS_BETWEEN_CHECKS)
    try:
        yield catcher
    finally:
        catcher.raise_caught()
