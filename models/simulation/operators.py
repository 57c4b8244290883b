"""What operators do with a router, and what the reference may rely on after it."""

import itertools
import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from models.simulation import ledger
from models.simulation.audit import offered_points
from models.simulation.network import Request
from models.simulation.reference import Reference, State, demand, show
from models.simulation.stores import Stores
from models.simulation.witness import Operation, Witness
from tenure import CopyDamagedError, StoreMismatchError, Tenant, TenureError, UsageError, operations
from tenure.copies.names import Kind, Listed
from tenure.copies.sealing import key_id
from tenure.lease.rules import ORIGIN, Position, exists
from tenure.operations.when import position_text
from tests.copies import reader
from tests.fleet import ACME

LANDMARKS = (
    "a rollback gives up an acknowledged write",
    "a rollback is undone",
    "a recovery loses nothing",
    "a recovery loses what it said it would",
    "a recovery asks which history to go on from",
    "an owner heals its copies",
    "a rekey runs beside an owner",
    "a rekey takes the lease",
    "a compact ends a history",
)


class Operators:
    def __init__(
        self, folder: Path, stores: Stores, reference: Reference, witness: Witness
    ) -> None:
        self._folder = folder
        self._ids = ACME, stores.tenant_id
        self._past = witness.past
        self._stores = stores
        self._reference = reference
        self._witness = witness
        self._landmarks = witness.landmarks
        self._numbers = itertools.count(1)
        self._undo: Position | None = None

    def rollback(self, operation: Operation, back: int, undo: bool) -> str | None:
        """To the point `back` before the newest that is offered, or to undo the last rollback."""
        router, reference = operation.replica.router, self._reference
        with self._excusing_harm(operation):
            offered = offered_points(operations.history(router, *self._ids))
            if not offered:
                return None
            target = (undo and self._undo) or offered[max(0, len(offered) - 1 - back)]
            state = self._export(operation, target)

            def base_sent(request: Request) -> None:
                is_alive = target == ORIGIN or target.epoch > operation.row.floor
                demand(is_alive, "COPY-15", "a rollback goes back to a forgotten life")
                if (stored := self._pinned(operation, request)) is not None:
                    demand(stored == state, "OPS-5", f"{show(state)} is stored as {show(stored)}")
                reference.may_start_afresh(operation.grant, state, inherited=state)

            operation.on_base = base_sent
            with self._demanding(target):
                done = operations.rollback(router, *self._ids, target)
            if operation.replica.has_crashed:
                return None
            if any(len(promise.kept) > len(state) for promise in reference.promises.values()):
                self._landmarks.add("a rollback gives up an acknowledged write")
            if target == self._undo:
                self._landmarks.add("a rollback is undone")
            reference.started_afresh(operation.grant, state, inherited=state)
            self._undo = done.undo
            self._check_undo(operation, done.undo)
            return show(state)
        return None

    def _check_undo(self, operation: Operation, undo: Position | None) -> None:
        """OPS-6: unless it has been pruned already, it holds all that was promised before."""
        demand(undo or not operation.replica.retain, "OPS-6", "a rollback offers no undo")
        if undo and not self._stores.deleted:
            with suppress(TenureError):
                self._reference.check_undo(operation.grant, self._export(operation, undo))

    def recover(self, operation: Operation) -> str | None:
        router, reference = operation.replica.router, self._reference
        with self._excusing_harm(operation):
            found = operations.diagnose(router, *self._ids)
            if not found:
                return None
            is_unreported = not exists(operation.row) and not found.lost_through
            is_explained = is_unreported or self._stores.is_harmed()
            demand(is_explained, "OPS-4", "diagnose finds a fault, and no harm explains it")
            found = self._choose(found)
            is_needless = found.lost_through and self._only_a_base_is_damaged()
            demand(not is_needless, "OPS-17", "a history is given up, though it is all stored")
            # COPY-25: a replica that still serves now knows of the damage.
            served = operation.holding.is_serving and operation.holding.tenant.epoch
            harms = self._stores.harms

            def base_sent(request: Request) -> None:
                state = self._pinned(operation, request)
                # OPS-9: a recovery that said it would lose nothing earns no excuse.
                if state is not None and (found.lost_through or self._adds_late_upload(state)):
                    reference.may_start_afresh(operation.grant, state, inherited=state)

            operation.on_base = base_sent
            if done := operations.recover(router, *self._ids, accept=found):
                loss = "what it said it would" if done.lost_through else "nothing"
                self._landmarks.add(f"a recovery loses {loss}")
                if found.lost_through and self._follows_handoff(operation, served, harms):
                    demand(not done.lost_through, "COPY-25", "a whole live ledger is given up")
                    self._landmarks.add("an owner heals its copies")
                return f"recovered, losing {loss}"
        return None

    def _choose(self, found: operations.Diagnosis) -> operations.Diagnosis:
        """OPS-17: as an operator who knows which opens succeeded."""
        if not found.choices:
            return found
        self._landmarks.add("a recovery asks which history to go on from")
        lineage = self._witness.lineage(found.choices[0].epochs[-1])
        return max(found.choices, key=lambda c: (set(c.epochs) <= lineage, c.epochs))

    def _only_a_base_is_damaged(self) -> bool:
        """And the base that its epoch really went on from is still stored."""
        stores = self._stores
        bases = {copy.position.epoch: copy for copy in stores.listing() if copy.kind is Kind.BASE}
        newest = max(bases, default=0)
        is_only_harm = stores.damaged == {bases.get(newest)} and not stores.deleted
        return is_only_harm and not stores.expected and self._witness.parents.get(newest) in bases

    def _adds_late_upload(self, state: State) -> bool:
        """OPS-L10: all that a reading owner showed, and then what an earlier one uploaded late."""
        reference, stores = self._reference, self._stores
        if not any(copy.kind is Kind.BASE for copy in stores.damaged | stores.deleted):
            return False
        grant, inherited, kept = max(reference.promises.values(), default=(0, None, ()))
        added = state[len(kept) :]
        is_late = all(w.startswith("w") and reference.writes[w].grant < grant for w in added)
        return bool(added) and is_late and inherited == kept == state[: len(kept)]

    def _follows_handoff(self, operation: Operation, epoch: int, harms: int) -> bool:
        """Whether it took the lease straight from its own handle, with no new harm meanwhile."""
        grants = operation.holding.grants
        is_next = grants.get(epoch) in self._witness.handoffs & {operation.grant - 1}
        return is_next and harms == self._stores.harms and not self._stores.expected

    def rekey(self, operation: Operation) -> None:
        replica = operation.replica
        before = self._stores.listing()
        outcomes = list(operations.rekey(replica.router, ACME))
        if replica.has_crashed or any(outcome.problem for outcome in outcomes):
            return
        if any(outcome.changed for outcome in outcomes):
            how = "takes the lease" if operation.grant else "runs beside an owner"
            self._landmarks.add(f"a rekey {how}")
        for copy in self._left_of(before):
            if copy.kind is Kind.BASE and copy not in self._stores.damaged:
                data = self._stores.copies.get(f"{self._stores.name}/{copy.name}")
                header = json.loads(data[8:][: int.from_bytes(data[4:8])])
                is_new = header["key"] == key_id(replica.keys[0])
                demand(is_new, "OPS-11", f"rekey leaves {copy.name} under the old key")

    def compact(self, operation: Operation, tenant: Tenant) -> None:
        before = [copy for copy in self._stores.listing() if copy.kind is not Kind.BASE]
        tenant.compact()
        if not operation.replica.has_crashed:
            left = [copy.name for copy in self._left_of(before)]
            demand(not left, "OPS-12", f"compact leaves {left}")
            if before:
                self._landmarks.add("a compact ends a history")

    def outlast_retain(self, operation: Operation, tenant: Tenant) -> None:
        """COPY-13: what a snapshot has replaced goes at the first one that is `retain` later."""
        replica = operation.replica
        before = [copy for copy in self._stores.listing() if copy.kind is not Kind.BASE]
        tenant.snapshot()
        replica.process.sleep(replica.retain + 1)
        tenant.snapshot()
        if not replica.has_crashed and self._past.has_true_dates:
            left = [copy.name for copy in self._left_of(before)]
            demand(not left, "COPY-13", f"retain is over, and a prune leaves {left}")
            if before and replica.retain:
                self._landmarks.add("a history outlasts retain, and is deleted")

    def _left_of(self, before: list[Listed]) -> list[Listed]:
        if self._stores.expected:
            return []  # a lease store that was rolled back hands out epochs twice
        left = set(before).intersection(self._stores.listing())
        # A put that was sent twice may land again.
        return sorted(copy for copy in left if not self._witness.deletions[copy.name])

    def _export(self, operation: Operation, at: Position) -> State:
        path = self._folder / f"past-{next(self._numbers)}.db"
        with self._demanding(at):
            operation.replica.router.export(*self._ids, path, at=at)
        state = ledger.read_file(path)
        self._past.check_export(at, state)
        # Once epochs are handed out twice, a position no longer says whose it is.
        sent = None if self._stores.expected else self._witness.kept_before.get(at)
        self._reference.check_past(state, sent)
        return state

    def _pinned(self, operation: Operation, request: Request) -> State | None:
        """The ledger that a base starts from, by the second reader; None if that is gone."""
        name, data = request.args
        _, data_key, body = reader.read_base({name: data}, name, operation.replica.keys[0])
        copies = self._stores.copies
        names = (
            f"{self._stores.name}/{c.name}"
            for c in set(self._stores.listing()) - self._stores.damaged
        )
        objects = {name: copies.get(name) for name in names}
        for start in 0, 1:
            with suppress(KeyError):
                pages = reader.read_ledger(
                    objects, f"{self._stores.name}/", data_key, body["line"], start
                )
                path = self._folder / f"pinned-{next(self._numbers)}.db"
                path.write_bytes(pages)
                return ledger.read_file(path)
        return None

    @contextmanager
    def _demanding(self, point: Position) -> Iterator[None]:
        try:
            yield
        except UsageError:
            text = f"{position_text(point)} is refused within retain"
            demand(point not in self._past.owed(), "OPS-6", text)
            raise

    @contextmanager
    def _excusing_harm(self, operation: Operation) -> Iterator[None]:
        """An old point has no fallback, so here any harm is a reason to refuse."""
        try:
            yield
        except (CopyDamagedError, StoreMismatchError) as error:
            listed = self._stores.listing()
            # A manifest that lands again after a prune has no chunks.
            is_haunted = any(self._witness.deletions[copy.name] for copy in listed)
            excused = self._stores.is_harmed() or is_haunted or operation.replica.has_crashed
            text = f"{operation.verb} raises {type(error).__name__}, and no harm explains it"
            demand(excused, "OPS-4", text)
