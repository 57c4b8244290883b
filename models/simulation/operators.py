"""The calls that an operator makes on a router, and the checks on their outcomes."""

import itertools
import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from models import format_reader
from models.defaults import ACME
from models.simulation import workload
from models.simulation.ledger_reference import LedgerReference, LedgerState, demand, show
from models.simulation.network import StoreRequest
from models.simulation.observer import ClientCall, TenantObserver
from models.simulation.process import FOREVER
from models.simulation.retention_audit import offered_points
from models.simulation.stores import TenantStores
from tenure import CopyDamagedError, StoreMismatchError, Tenant, TenureError, UsageError, operations
from tenure.copies.encoding import key_id
from tenure.copies.names import Kind, ObjectName
from tenure.copies.points import position_text
from tenure.lease.rules import ORIGIN, LeaseRecord, Position, exists
from tenure.operations.lineage import NO_RECORD
from tenure.router import replica_of


def _check_not_forgotten(point: Position, operation: ClientCall) -> None:
    is_alive = point == ORIGIN or point.epoch > operation.row.floor
    demand(is_alive, "COPY-15", f"a {operation.verb} goes back to a forgotten life")


class Operators:
    """Makes one tenant's operator calls, and tells the reference what may be lost by each.

    Each public method is a call for `Clients.start`.
    """

    def __init__(
        self,
        folder: Path,
        stores: TenantStores,
        reference: LedgerReference,
        observer: TenantObserver,
    ) -> None:
        self._folder = folder
        self._ids = ACME, stores.tenant_id
        self._retention = observer.retention
        self._stores = stores
        self._reference = reference
        self._observer = observer
        self._coverage = observer.coverage
        self._numbers = itertools.count(1)
        self._undo: Position | None = None
        self._earlier: operations.Diagnosis | None = None
        """The result of the last `diagnose`, for a later recovery to accept."""

    def rollback(self, operation: ClientCall, back: int, undo: bool) -> str | None:
        """Roll back to `back` points before the newest on offer, or undo the last rollback."""
        router, reference = operation.replica.router, self._reference
        with self._excusing_harm(operation):
            offered = offered_points(operations.history(router, *self._ids))
            if not offered:
                return None
            target = (undo and self._undo) or offered[max(0, len(offered) - 1 - back)]
            state = self._export(operation, target)

            def base_sent(request: StoreRequest) -> None:
                _check_not_forgotten(target, operation)
                if (stored := self._pinned(operation, request)) is not None:
                    demand(stored == state, "OPS-5", f"{show(state)} is stored as {show(stored)}")
                reference.may_start_afresh(operation.grant, state, inherited=state)

            operation.on_base = base_sent
            with self._demanding(target):
                done = operations.rollback(router, *self._ids, target)
            if operation.replica.has_crashed:
                return None
            if any(len(promise.kept) > len(state) for promise in reference.promises.values()):
                self._coverage.add("a rollback gives up an acknowledged write")
            if target == self._undo:
                self._coverage.add("a rollback is undone")
            reference.started_afresh(operation.grant, state, inherited=state)
            self._undo = done.undo
            self._check_undo(operation, done.undo)
            return show(state)
        return None

    def _check_undo(self, operation: ClientCall, undo: Position | None) -> None:
        """Check that the undo point holds all earlier promises, unless it is pruned (OPS-6)."""
        demand(undo or not operation.replica.retain, "OPS-6", "a rollback offers no undo")
        if undo and not self._stores.deleted:
            with suppress(TenureError):
                self._reference.check_undo(operation.grant, self._export(operation, undo))

    def diagnose(self, operation: ClientCall) -> None:
        with self._excusing_harm(operation):
            self._earlier = self._diagnose(operation)

    def recover(self, operation: ClientCall, accept: str) -> str | None:
        with self._excusing_harm(operation):
            if accept != "fresh":
                return self._recover(operation, {"earlier": self._earlier, "nothing": None}[accept])
            if found := self._diagnose(operation):
                return self._recover(operation, found, knows_of_damage=True)
        return None

    def _recover(
        self, operation: ClientCall, accepted: operations.Diagnosis | None, knows_of_damage=False
    ) -> str | None:
        served = operation.replica_tenant.is_serving and operation.replica_tenant.tenant.epoch
        harms = self._stores.harms

        def base_sent(request: StoreRequest) -> None:
            if not operation.grant:  # its own handle heals before the handoff
                return
            state = self._pinned(operation, request)
            if state is not None and (
                self._was_accepted(accepted, state, operation.row) or self._adds_late_upload(state)
            ):
                self._reference.may_start_afresh(operation.grant, state, inherited=state)

        operation.on_base = base_sent
        try:
            done = operations.recover(operation.replica.router, *self._ids, accept=accepted)
        except CopyDamagedError as error:
            has_changed = operation.grant and operation.changed_copies
            demand(not has_changed, "OPS-9", "a refused recovery changed a copy")
            if "not accepted" in str(error):
                what = "diagnosis that has gone stale" if accepted else "loss that was not accepted"
                self._coverage.add(f"a recovery refuses a {what}")
            raise
        if not done:
            return None
        if done.lost_through:
            told = accepted and (accepted.saved, accepted.lost_through)
            demand(told == (done.saved, done.lost_through), "OPS-9", f"nobody accepted that {done}")
            if accepted is self._earlier:
                self._coverage.add("a recovery goes by an earlier diagnosis")
        loss = "what it said it would" if done.lost_through else "nothing"
        self._coverage.add(f"a recovery loses {loss}")
        is_at_stake = knows_of_damage and accepted.lost_through
        if is_at_stake and self._follows_handoff(operation, served, harms):
            demand(not done.lost_through, "COPY-25", "a whole live ledger is given up")
            self._coverage.add("an owner heals its copies")
        return f"recovered, losing {loss}"

    def _diagnose(self, operation: ClientCall) -> operations.Diagnosis | None:
        """Run a diagnosis, and check that harm explains it and that it gives up no more than
        needed.
        """
        found = operations.diagnose(operation.replica.router, *self._ids)
        if not found:
            return None
        is_unreported = not exists(operation.row) and not found.lost_through
        is_explained = is_unreported or self._stores.is_harmed()
        demand(is_explained, "OPS-4", "diagnose finds a fault, and no harm explains it")
        found = self._choose(found)
        if found.saved:
            _check_not_forgotten(found.saved.position, operation)
        is_needless = found.lost_through and self._only_a_base_is_damaged()
        demand(not is_needless, "OPS-17", "a history is given up, though it is all stored")
        self._check_saves_most(found)
        return found

    def _check_saves_most(self, found: operations.Diagnosis) -> None:
        """If only segments were harmed, the saved history must end just before one (OPS-8)."""
        harmed = self._stores.damaged | self._stores.deleted
        is_plain = not self._stores.was_rolled_back and {c.kind for c in harmed} == {Kind.SEGMENT}
        if is_plain and found.saved and found.lost_through:
            epoch, sequence = found.saved.position
            places = (copy.position for copy in harmed)
            is_next = any(at == (epoch, sequence + 1) or at[0] > epoch for at in places)
            demand(is_next, "OPS-8", f"a whole flush after {found.saved} is given up")

    def _was_accepted(
        self, accepted: operations.Diagnosis | None, state: LedgerState, row: LeaseRecord
    ) -> bool:
        """Whether `state` is the loss that the operator accepted. No other is excused (OPS-9)."""
        if not accepted or not accepted.lost_through:
            return False
        saved = self._retention.held(accepted.saved.position) if accepted.saved else ()
        return saved in (state, None) and not (
            exists(row) and row.watermark > accepted.lost_through
        )

    def _choose(self, found: operations.Diagnosis) -> operations.Diagnosis:
        """Choose among the offered histories, as one who knows which opens succeeded (OPS-17)."""
        if not found.choices:
            return found
        self._coverage.add("a recovery asks which history to go on from")
        lineage = self._observer.lineage(found.choices[0].epochs[-1])
        parents, opens = self._observer.parents, self._observer.opens

        def likeness(choice: operations.Diagnosis) -> tuple:
            first, *later = choice.epochs
            is_true = set(choice.epochs) <= lineage
            # A deposed opener's late base is offered in place of the one that it continued.
            stands_in = (
                first in opens
                and set(later) <= lineage
                and parents[first] in map(parents.get, later[:1])
            )
            return is_true and first != NO_RECORD, stands_in, is_true, choice.epochs

        return max(found.choices, key=likeness)

    def _only_a_base_is_damaged(self) -> bool:
        """Whether only the newest base is damaged, and its parent is stored and not forgotten."""
        stores = self._stores
        kept = (copy for copy in stores.listing() if copy.position.epoch > stores.row().floor)
        bases = {copy.position.epoch: copy for copy in kept if copy.kind is Kind.BASE}
        newest = max(bases, default=0)
        is_only_harm = stores.damaged == {bases.get(newest)} and not stores.deleted
        return is_only_harm and not stores.expected and self._observer.parents.get(newest) in bases

    def _adds_late_upload(self, state: LedgerState) -> bool:
        """Whether `state` is what a read-only owner showed, plus an earlier owner's late upload.

        OPS-L10 allows that once a base is lost.
        """
        reference, stores = self._reference, self._stores
        if not any(copy.kind is Kind.BASE for copy in stores.damaged | stores.deleted):
            return False
        grant, inherited, kept = max(reference.promises.values(), default=(0, None, ()))
        added = state[len(kept) :]
        is_late = all(w.startswith("w") and reference.writes[w].grant < grant for w in added)
        return bool(added) and is_late and inherited == kept == state[: len(kept)]

    def _follows_handoff(self, operation: ClientCall, epoch: int, harms: int) -> bool:
        """Whether the recovery took the lease straight from its own handle, with no new harm."""
        grants = operation.replica_tenant.grants
        is_next = grants.get(epoch) in self._observer.handoffs & {operation.grant - 1}
        return is_next and harms == self._stores.harms and not self._stores.expected

    def rekey(self, operation: ClientCall) -> None:
        replica = operation.replica
        before = self._stores.listing()
        outcomes = list(operations.rekey(replica.router, ACME))
        if replica.has_crashed or any(outcome.problem for outcome in outcomes):
            return
        if any(outcome.changed for outcome in outcomes):
            how = "takes the lease" if operation.grant else "runs beside an owner"
            self._coverage.add(f"a rekey {how}")
        for copy in self._left_of(before):
            if copy.kind is Kind.BASE and copy not in self._stores.damaged:
                data = self._stores.get(copy)
                header = json.loads(data[8:][: int.from_bytes(data[4:8])])
                is_new = header["key"] == key_id(replica.keys[0])
                demand(is_new, "OPS-11", f"rekey leaves {copy.name} under the old key")

    def compact(self, operation: ClientCall, tenant: Tenant) -> None:
        before = self._history_of(tenant)
        tenant.compact()
        if not operation.replica.has_crashed:
            left = [copy.name for copy in self._left_of(before)]
            demand(not left, "OPS-12", f"compact leaves {left}")
            if before:
                self._coverage.add("a compact ends a history")

    def outlast_retain(self, operation: ClientCall, tenant: Tenant) -> None:
        """Take two snapshots over `retain` apart, and check that older copies go (COPY-13)."""
        replica = operation.replica
        before = self._history_of(tenant)
        tenant.snapshot()
        replica.process.sleep(replica.retain + 1)
        failures = self._observer.background_failures
        tenant.snapshot()
        replica_of(replica.router, may_be_closed=True).storage.collector.wait(FOREVER)
        replica.process.sleep(0)  # so that the events arrive
        has_failed = replica.has_crashed or self._observer.background_failures > failures
        if not has_failed and self._retention.has_true_dates:
            left = [copy.name for copy in self._left_of(before)]
            demand(not left, "COPY-13", f"retain is over, and a prune leaves {left}")
            if before and replica.retain:
                self._coverage.add("a history outlasts retain, and is deleted")

    def _history_of(self, tenant: Tenant) -> list[ObjectName]:
        """All that is stored, except for the bases, their notices and this owner's marker."""
        listing, own_marker = self._stores.listing(), (Kind.MARKER, (tenant.epoch, 0))
        history = (copy for copy in listing if copy.kind not in (Kind.BASE, Kind.NOTICE))
        return [copy for copy in history if copy[:2] != own_marker]

    def _left_of(self, before: list[ObjectName]) -> list[ObjectName]:
        """Those of the copies that are still stored, and were never deleted."""
        if self._stores.expected:
            return []  # a lease store that was rolled back hands out epochs twice
        left = set(before).intersection(self._stores.listing())
        # A put that was sent twice may land again.
        return sorted(copy for copy in left if not self._observer.deletions[copy.name])

    def _export(self, operation: ClientCall, at: Position) -> LedgerState:
        path = self._folder / f"past-{next(self._numbers)}.db"
        with self._demanding(at):
            operation.replica.router.export(*self._ids, path, at=at)
        state = workload.read_file(path)
        self._retention.check_export(at, state)
        # Once epochs are handed out twice, a position no longer says whose it is.
        sent = None if self._stores.expected else self._observer.kept_before.get(at)
        self._reference.check_past(state, sent)
        return state

    def _pinned(self, operation: ClientCall, request: StoreRequest) -> LedgerState | None:
        """The ledger that this base starts from, by format_reader.py, or None if that is gone."""
        name, data = request.args
        _, data_key, body = format_reader.read_base({name: data}, name, operation.replica.keys[0])
        whole = set(self._stores.listing()) - self._stores.damaged
        objects = {f"{self._stores.name}/{copy.name}": self._stores.get(copy) for copy in whole}
        for start in 0, 1:
            with suppress(KeyError):
                pages = format_reader.read_ledger(
                    objects, f"{self._stores.name}/", data_key, body["line"], start
                )
                path = self._folder / f"pinned-{next(self._numbers)}.db"
                path.write_bytes(pages)
                return workload.read_file(path)
        return None

    @contextmanager
    def _demanding(self, point: Position) -> Iterator[None]:
        """Let the block refuse this point only if `retain` no longer promises it."""
        try:
            yield
        except UsageError:
            text = f"{position_text(point)} is refused within retain"
            demand(point not in self._retention.owed(), "OPS-6", text)
            raise

    @contextmanager
    def _excusing_harm(self, operation: ClientCall) -> Iterator[None]:
        """Swallow a refusal that any harm explains, since an old point has no fallback."""
        try:
            yield
        except (CopyDamagedError, StoreMismatchError) as error:
            listed = self._stores.listing()
            # A manifest that lands again after a prune has no chunks.
            has_relanded = any(self._observer.deletions[copy.name] for copy in listed)
            excused = self._stores.is_harmed() or has_relanded or operation.replica.has_crashed
            text = f"{operation.verb} raises {type(error).__name__}, and no harm explains it"
            demand(excused, "OPS-4", text)
