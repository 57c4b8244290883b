"""Deleting many objects: in batches or in parallel, and as a rule in the background (COPY-28).

Others decide what may go (plan.py, snapshotter.py, packs.py). Such a decision stays right for ever,
so the deletes need no lease, and may go on after a handoff. If they fail or never run, a later
sweep or prune finds the same garbage.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import groupby

from tenure.calls import call_store
from tenure.copies import plan
from tenure.copies.names import Kind, ObjectName
from tenure.copies.objects import TenantObjects, delete_each
from tenure.copies.sealed import SealedObjects
from tenure.copies.store import MAX_DELETES
from tenure.errors import TenantClosedError, TenureError
from tenure.runtime import Runtime
from tenure.waiting import Once, Pool, Task, run_and_report

PARALLEL_DELETES = 8
DELETES_PER_THREAD = 16
"""With no `delete_many`, a thread takes this many at a time."""
MAX_WAITING = 1000
CLOSE_WAIT_S = 1.0


class Collector:
    """Deletes a replica's garbage. One tenant's deletions never wait for another's."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._jobs = Pool(runtime, 1)
        self._calls = Pool(runtime, PARALLEL_DELETES)
        self._pending: dict[Task, Once[None]] = {}
        self._is_closed = False

    def delete(self, objects: TenantObjects, doomed: Sequence[ObjectName]) -> None:
        """Return once they are gone. A failure leaves every later stage alone."""
        for stage in plan.in_stages(doomed):
            list(self._calls.map(self._call, _batches(objects, stage), key=objects.prefix))
        objects.note_deleted(doomed)

    def _call(self, batch: Task) -> None:
        if self._is_closed:
            raise TenantClosedError("the router was closed before its garbage was deleted")
        batch()

    def delete_later(
        self,
        objects: TenantObjects,
        doomed: Sequence[ObjectName],
        on_failure: Callable[[TenureError], None],
        *,
        is_all: bool,
    ) -> None:
        """`is_all` says that `doomed` is all the garbage of a listing, as a prune's is."""

        def job() -> None:
            try:
                self.delete(objects, doomed)
            except TenureError as error:
                on_failure(error)

        if doomed:
            self._submit(objects, job, is_all=is_all)

    def sweep(
        self, sealed: SealedObjects, listing: Sequence[ObjectName], doomed: Sequence[ObjectName]
    ) -> None:
        """COPY-14: delete an open's garbage, and the segments that earlier owners packed and left.

        `listing` must be from before the open's renewal, so that every successor lists its packs.
        A failure only wastes space, and is ignored.
        """
        objects, packs = sealed.objects, plan.PackIndex({*listing} - {*doomed})
        segments = sorted(copy for copy in listing if copy.kind is Kind.SEGMENT)
        by_pack = groupby(segments, lambda segment: packs.holding(segment.position))
        packed = [(pack, list(held)) for pack, held in by_pack if pack]
        rest = [copy for copy in doomed if copy.kind is not Kind.BASE]

        def job() -> None:
            with suppress(TenureError):
                self.delete(objects, rest)
                for pack, held in packed:
                    sealed.get_shortcut(pack)  # COPY-21: raises unless the pack is whole
                    self.delete(objects, held)

        with suppress(TenureError):
            # At once, because a base holds the data key under a key that may be on its way out.
            self.delete(objects, [copy for copy in doomed if copy.kind is Kind.BASE])
            if rest or packed:
                self._submit(objects, job, is_all=True)

    def _submit(self, objects: TenantObjects, job: Task, *, is_all: bool) -> None:
        def run() -> None:
            if job in self._pending:
                run_and_report(self._runtime, job)
                del self._pending[job]

        # A listing also finds the garbage that is queued already. If each one queued it once more,
        # deletes that fell behind would never catch up.
        if is_all:
            self._withdraw_waiting(objects)
        if self._jobs.backlog(objects.prefix) < MAX_WAITING:
            self._pending[job] = once = Once(self._runtime, run)
            self._jobs.submit(once.run, objects.prefix)

    def _withdraw_waiting(self, objects: TenantObjects) -> None:
        for job, once in list(self._pending.items()):
            if self._jobs.withdraw(once.run, objects.prefix):
                del self._pending[job]
                once.run()  # it now does nothing, but ends a `wait`

    def wait(self, seconds: float) -> None:
        """Return once the deletions asked for so far have ended, or after `seconds`."""
        deadline = self._runtime.monotonic() + seconds
        for once in list(self._pending.values()):
            once.ends_within(deadline - self._runtime.monotonic())

    def close(self) -> None:
        """Give the deletions a moment, so that a short-lived process leaves no garbage."""
        self.wait(CLOSE_WAIT_S)
        self._is_closed = True
        self._jobs.close()
        self._calls.close()


def _batches(objects: TenantObjects, stage: Sequence[str]) -> Iterator[Task]:
    """The calls that delete these objects. They may run at the same time."""
    for store, names in objects.by_store(stage):
        # Asked of the class, so that a wrapper which forwards unknown attributes is not bypassed.
        delete_many = getattr(type(store), "delete_many", None)
        size = MAX_DELETES if delete_many else DELETES_PER_THREAD
        for start in range(0, len(names), size):
            yield partial(
                call_store, delete_many or delete_each, store, names[start : start + size]
            )
