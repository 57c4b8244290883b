"""Ends the connections and blocks that their user has dropped while they were open (STALL-5).

The garbage collector may free one inside any lock, so its finalizer only queues the cleanup. That
finalizer runs no Python code either: a signal handler could raise in it, and Python would drop the
exception (STALL-3). This rules out `weakref.finalize`.
"""

from collections.abc import Callable
from functools import partial
from weakref import ref

Cleanup = Callable[[], None]


class DropWatch:
    """One tenant's open connections and blocks, each under the call that ends it.

    Those of a `TenantRef` belong to no one handle, so they are in one watch that all handles share.
    """

    def __init__(self, shared: "DropWatch | None" = None) -> None:
        self._shared = shared
        self.watched: dict[Cleanup, ref[object]] = {}
        self.queued: dict[Cleanup, ref[object]] = {}

    def watch(self, user: object, cleanup: Cleanup) -> None:
        """Queue `cleanup` once `user` is freed. It must be safe to repeat, and not hold `user`."""
        self.watched[cleanup] = ref(user, partial(self.queued.setdefault, cleanup))

    def unwatch(self, cleanup: Cleanup) -> None:
        self.watched.pop(cleanup, None)

    def discard(self) -> None:
        """Run what is queued. Each is taken off only when done, so that an interrupt loses none."""
        if self._shared:
            self._shared.discard()
        for cleanup in self.queued.copy():
            cleanup()
            self.unwatch(cleanup)
            self.queued.pop(cleanup, None)
