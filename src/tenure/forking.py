"""Keeping a forked child away from its parent's leases, connections, sockets and files."""

import ctypes
import os
import socket
import sqlite3
import weakref
from collections.abc import Callable
from contextlib import suppress
from operator import attrgetter
from typing import Any, TypeVar

from tenure.errors import UsageError

T = TypeVar("T")


class ForkGuard:
    """Remembers the process that made it, so that its owner can refuse use in a forked child."""

    def __init__(self) -> None:
        self._pid = os.getpid()

    def is_here(self) -> bool:
        return os.getpid() == self._pid

    def check(self) -> None:
        if os.getpid() != self._pid:
            raise UsageError(
                "this belongs to the process that forked this one; make a new Router after the fork"
            )


class ForkSafeConnection(sqlite3.Connection):
    """A connection that a forked child never closes: closing would delete the parent's WAL.

    Any thread may use it, and an interrupt may leave it to the garbage collector.
    """

    # From Python 3.13 the usual finalizer warns, and loses a signal's exception as it does so. This
    # one runs no Python code. It closes the connection, or does nothing if that was never opened.
    __del__ = property(attrgetter("_finalize"))
    _finalize: Callable[[], object] = tuple

    def __init__(self, database: str | os.PathLike[str], **options: Any) -> None:
        try:
            super().__init__(database, check_same_thread=False, **options)
            self._finalize = self.close
        except BaseException:
            with suppress(sqlite3.ProgrammingError):  # if it was not open yet
                self.close()
            raise
        self.is_inherited = False
        """Whether this is a forked child's copy. Asking is far cheaper than `ForkGuard.check`."""
        _connections.add(weakref.ref(self, _connections.discard))


class LockDescriptor:
    """A file descriptor for `flock`, which a forked child closes at once."""

    def __init__(self, path: str | os.PathLike[str], flags: int) -> None:
        self._number = os.open(path, flags, 0o600)
        close_in_forked_children(self)

    def fileno(self) -> int:
        if self._number < 0:  # the old number may belong to another file by now
            raise ValueError("it is closed")
        return self._number

    def is_at(self, path: str | os.PathLike[str]) -> bool:
        """Whether the path still names this file. A lock on one that was removed stops nobody."""
        held = os.fstat(self.fileno())
        try:
            return os.path.samestat(held, os.stat(path))
        except FileNotFoundError:
            return False

    def close(self) -> None:
        number, self._number = self._number, -1
        if number >= 0:
            os.close(number)


# No WeakSets, whose callback is Python code: a signal handler's exception would be lost in it.
_descriptors: set[weakref.ref[LockDescriptor | socket.socket]] = set()
_connections: set[weakref.ref[ForkSafeConnection]] = set()


def close_in_forked_children(descriptor: LockDescriptor | socket.socket) -> None:
    """Or a child would keep it open after the parent has died, and so hide that death."""
    _descriptors.add(weakref.ref(descriptor, _descriptors.discard))


def _alive(references: set[weakref.ref[T]]) -> list[T]:
    return [each for reference in references.copy() if (each := reference()) is not None]


def _leak_connections() -> None:
    """In a forked child, keep every inherited connection from ever being finalized."""
    # Raise the C reference count, as a reference held in Python would be dropped at exit.
    for connection in _alive(_connections):
        connection.is_inherited = True
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(connection))


def _close_descriptors() -> None:
    for descriptor in _alive(_descriptors):
        descriptor.close()


os.register_at_fork(after_in_child=_leak_connections)
os.register_at_fork(after_in_child=_close_descriptors)
