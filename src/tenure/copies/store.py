"""The copy store's port."""

from collections.abc import Iterable
from typing import Protocol

MAX_OBJECT_BYTES = 8 << 20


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
