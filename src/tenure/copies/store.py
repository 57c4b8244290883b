"""The interface that a copy store implements."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Protocol

MAX_OBJECT_BYTES = 8 << 20
MAX_DELETES = 1000


class CopyStore(Protocol):
    """Strongly consistent storage for objects of up to 8 MiB, which never change.

    Names are ASCII paths of `a-z 0-9 - .` and `/`. Methods are called from many threads, and each
    must end in bounded time. One that raises may have taken effect, or may still.
    """

    def put_if_absent(self, name: str, data: bytes) -> bool:
        """Store the object durably and whole. False, and no change, if the name is taken."""

    def get(self, name: str) -> bytes | None:
        """The object, or None if there is none."""

    def list(self, prefix: str) -> Iterable[str]:
        """The whole names of all objects that start with `prefix`, in any order."""

    def delete(self, name: str) -> None:
        """Remove the object, if it is there."""


class BulkDeleting(Protocol):
    """A copy store's optional fifth method (STORE-27).

    Look for it on the store's class. A user's wrapper that forwards unknown attributes would
    otherwise seem to have it, and deletes would bypass the wrapper.
    """

    def delete_many(self, names: Sequence[str]) -> None:
        """Remove up to `MAX_DELETES` objects, in any order and not atomically.

        A name that is missing is no error. It raises if any of the objects may be left.
        """


class BatchCopyStore(ABC):
    """A copy store that can also serve a shared flush (COPY-22).

    A store opts in by inheriting from this class. If it were a protocol, a user's wrapper that
    forwards unknown attributes would seem to match, and shared flushes would bypass the wrapper.
    """

    @abstractmethod
    def put_all(self, objects: Sequence[tuple[str, bytes]]) -> Sequence[bool]:
        """`put_if_absent` of each of a few small objects, in one transaction."""
