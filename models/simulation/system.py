"""The simulated system, and the steps that a script can take on it.

Each step runs the system until every task waits, and then checks it. Only between `interleave` and
`settle` do steps overlap. A step that does not apply does nothing, so a failing script can be
shrunk by dropping any of its steps.
"""

import functools
import itertools
import logging
import os
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import NamedTuple, Self
from unittest.mock import patch

from models.defaults import ACME, ALICE, BOB, CAROL, FENCE, TTL
from models.simulation.clients import Clients
from models.simulation.coverage import goals_of_batch
from models.simulation.event_loop import VirtualEventLoop
from models.simulation.ledger_reference import LedgerReference, SpecViolation, demand
from models.simulation.network import Network, Resolution, StoreRequest
from models.simulation.observer import TenantObserver
from models.simulation.operators import Operators
from models.simulation.preemption import PreemptionScheduler
from models.simulation.process import SimulatedProcess
from models.simulation.replica import SimulatedReplica
from models.simulation.retention_audit import RetentionAuditor
from models.simulation.retention_reference import RetentionReference
from models.simulation.stores import Archive, TenantStores
from models.simulation.transactions import CallOptions
from models.world import Stuck, VirtualRuntime, VirtualSignal, VirtualTask, World
from tenure import CopyDamagedError, Event, StoreMismatchError
from tenure.copies import encoding, garbage, packs
from tenure.ledger import file
from tenure.stores import open_copy_store, open_lease_store

TENANTS = {"alice": ALICE, "bob": BOB, "carol": CAROL}
"""Steps that name no tenant are about the first."""

# Nothing here outlives the process, and on a disk most of the time would go to fsync.
MEMORY_FOLDER = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None
_SMALL_PART_BYTES = 8192
_SMALL_WAL = {"CHECKPOINT_BYTES": 16 << 10, "MAX_WAL_BYTES": 48 << 10}
_SWITCHES_PER_STEP = 20_000
_TRAFFIC = {"write", "read", "vacuum", "snapshot"}


class ScriptStep(NamedTuple):
    """One step of a script, which prints as the Python that takes it."""

    name: str
    args: tuple
    options: dict[str, object]

    def __str__(self) -> str:
        options = (f"{name}={value!r}" for name, value in self.options.items())
        return f"sim.{self.name}({', '.join([*map(repr, self.args), *options])})".replace("'", '"')


class SimulatedTenant(NamedTuple):
    """One tenant, with its own clients and its own reference models."""

    stores: TenantStores
    reference: LedgerReference
    observer: TenantObserver
    clients: Clients
    operators: Operators


def step(method: Callable[..., object]) -> Callable[..., object]:
    """Make a method a step: record it in the script, let the tasks run, and check the result."""

    @functools.wraps(method)
    def take(self: "Simulation", *args: object, **options: object) -> object:
        defaults = method.__kwdefaults__ or {}
        unusual = {name: value for name, value in options.items() if value != defaults.get(name)}
        self.script.append(ScriptStep(method.__name__, args, unusual))
        self.world.allow(_SWITCHES_PER_STEP)
        try:
            result = method(self, *args, **options)
            if self.scheduler.is_on:
                self.scheduler.between_steps()
            else:
                self.world.settle()
        except Stuck as error:
            raise SpecViolation("ASSUME-7", str(error)) from error
        self.check()
        return result

    return take


class Simulation:
    """Replicas, stores and reference models in one virtual world. Use it as a context manager.

    Steps name a replica by a letter. It starts when it is first named, and starts anew when it is
    named after a crash or a close.
    """

    def __init__(self) -> None:
        self._resources = stack = ExitStack()
        self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=MEMORY_FOLDER)))
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.WARNING)  # one warning for each fault would bury the report
        self.world = World()
        self.scheduler = PreemptionScheduler(self.world)
        self.clock = clock = VirtualRuntime(self.world)
        """The lease store's clock."""
        self._leases = stack.enter_context(closing(open_lease_store(self.folder, runtime=clock)))
        self._copies = stack.enter_context(closing(open_copy_store(self.folder, runtime=clock)))
        self._archive, self._has_archive = Archive(), False
        stores = {"leases": self._leases, "copies": self._copies, "archive": self._archive}
        self.network = Network(stores, self.scheduler, self._observe)
        self._loop = VirtualEventLoop(self.world)
        self._auditor = RetentionAuditor(self.world, self.folder, *stores.values())
        self.replicas: dict[str, SimulatedReplica] = {}
        self._started: dict[str, SimulatedReplica] = {}
        """Every replica that has ever started, under a unique name such as `a2`."""
        self.tenants = {tenant: self._new_tenant(tenant) for tenant in TENANTS}
        self._by_name = {simulated.stores.name: simulated for simulated in self.tenants.values()}
        self.stores, self.reference, self.observer, self.clients, self.operators = self.tenants[
            "alice"
        ]
        self.script: list[ScriptStep] = []
        self.left_model_at: dict[str, int] = {}
        """By tenant, the length of its trace when it left the scope of models/abstraction.py."""
        self._settings: dict[str, dict[str, float]] = {}
        self._rekeyed: set[str] = set()
        stack.callback(self._unwind)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: object) -> None:
        self._resources.__exit__(*failure)

    def check(self) -> None:
        """Raise if a task has crashed, or a reference model has objected."""
        for error in self.world.crashes:
            raise SpecViolation("ROUTE-12", f"{type(error).__name__} escapes") from error
        for simulated in self.tenants.values():
            for violation in simulated.observer.violations:
                raise violation

    # Settings

    @step
    def configure(self, name: str, **settings: float) -> None:
        """Set the router's settings, which apply from the replica's next start."""
        self._settings[name] = settings

    @step
    def use_small_chunks(self) -> None:
        self._resources.enter_context(patch.object(encoding, "PART_BYTES", _SMALL_PART_BYTES))

    @step
    def use_a_small_wal(self) -> None:
        """Checkpoint after almost every write, and end the reads that prevent that for long."""
        self._resources.enter_context(patch.multiple(file, **_SMALL_WAL))
        for simulated in self.tenants.values():
            simulated.clients.may_end_reads = True

    @step
    def pack_early(self) -> None:
        """Pack every two segments, and give each delete a thread of its own."""
        self._resources.enter_context(patch.multiple(packs, PACK_SEGMENTS=2, MIN_SEGMENTS=2))
        self._resources.enter_context(patch.object(garbage, "DELETES_PER_THREAD", 1))

    @step
    def delete_in_batches(self) -> None:
        self.network.deletes_in_batches = True

    @step
    def use_an_archive(self) -> None:
        """Give every replica the archive. None may have started yet."""
        self._has_archive = not self._started

    @step
    def prefer_the_new_key(self, name: str) -> None:
        """Put the new key first, from the replica's next start. Every replica has both keys."""
        self._rekeyed.add(name)

    # Scheduling

    @step
    def interleave(self, seed: int) -> None:
        """Switch tasks as this seed decides. Each step begins while earlier ones are under way."""
        self.scheduler.start(seed)

    @step
    def stop_at(self, site: str) -> None:
        """Stop the next task that comes to this site of preemption.py, until `settle`."""
        self.scheduler.stop_at(site)

    @step
    def wake_first(self) -> None:
        """Let the first task that `stop_at` has stopped go on, while a later one stays stopped."""
        self.scheduler.wake_first()

    @step
    def settle(self) -> None:
        """Let the steps that overlap get as far as they can, and go back to one at a time."""
        self._stop_interleaving()

    # Clients

    @step
    def open(self, name: str, *, tenant="alice", wait: float = 0) -> VirtualTask:
        clients = self.tenants[tenant].clients
        return clients.start(self._replica(name), "open", clients.open, wait)

    @step
    def write(
        self, name: str, *, tenant="alice", strict=False, via="run", raises=False, timeout=None
    ) -> VirtualTask | None:
        """`via` is `run`, `connect`, `run_async`, or `coroutine` for work that runs on the loop."""
        transact, options = self.tenants[tenant].clients.transact, CallOptions(via, raises, timeout)
        return self._on_tenant(name, "write", transact, options, tenant=tenant, strict=strict)

    @step
    def read(
        self, name: str, *, tenant="alice", strict=False, via="run", raises=False, timeout=None
    ) -> VirtualTask | None:
        """`via` is as for a write, or one of `READER_APIS` for a read beside the writer."""
        transact, options = self.tenants[tenant].clients.transact, CallOptions(via, raises, timeout)
        return self._on_tenant(name, "read", transact, options, tenant=tenant, strict=strict)

    @step
    def cancel(self, *, nth: int = 0) -> None:
        """Cancel one of the async calls that are under way."""
        self._loop.cancel(nth)

    @step
    def vacuum(self, name: str) -> None:
        self._on_tenant(name, "vacuum", self.clients.vacuum)

    @step
    def snapshot(self, name: str, *, tenant="alice") -> None:
        self._on_tenant(name, "snapshot", lambda _, handle: handle.snapshot(), tenant=tenant)

    @step
    def release(self, name: str, *, tenant="alice") -> VirtualTask | None:
        release = self.tenants[tenant].clients.release
        return self._on_tenant(name, "release", release, tenant=tenant)

    @step
    def abandon(self, name: str, *, tenant="alice") -> None:
        self._replica(name).tenants[TENANTS[tenant]].is_serving = False
        self._on_tenant(name, "abandon", lambda _, handle: handle.abandon(), tenant=tenant)

    @step
    def end_the_former_handle(self, name: str) -> None:
        """Release and abandon the replica's previous handle again, as a slow caller might."""
        replica = self._replica(name)
        if former := replica.tenants[ALICE].former:
            self.clients.start(replica, "release", lambda _: former.release())
            self.clients.start(replica, "abandon", lambda _: former.abandon())

    @step
    def forget(self, name: str) -> None:
        self.clients.start(self._replica(name), "forget", self.clients.forget)

    @step
    def import_ledger(self, name: str, *, replace: bool = False) -> None:
        self._leave_the_model()
        self.clients.start(self._replica(name), "import", self.clients.import_ledger, replace)

    @step
    def export(self, name: str) -> None:
        self.clients.start(self._replica(name), "export", self.clients.export)

    @step
    def evict(self, name: str) -> None:
        """Open another tenant, which at `max_open=1` evicts this one."""
        self.clients.start(self._replica(name), "evict", self.clients.evict)

    @step
    def close(self, name: str) -> None:
        if replica := self.replicas.pop(name, None):
            self.clients.start(replica, "close", lambda _: replica.router.close())

    # Operators

    @step
    def rollback(self, name: str, *, back: int = 1, undo: bool = False) -> None:
        """Roll the ledger back by `back` points, or undo the last rollback."""
        self._operate(name, self.operators.rollback, back, undo)

    @step
    def diagnose(self, name: str) -> None:
        self._operate(name, self.operators.diagnose)

    @step
    def recover(self, name: str, *, accept="fresh") -> VirtualTask:
        """It accepts a `fresh` diagnosis, the `earlier` one of `diagnose`, or `nothing`."""
        return self._operate(name, self.operators.recover, accept)

    @step
    def rekey(self, name: str) -> None:
        self._operate(name, self.operators.rekey)

    @step
    def compact(self, name: str) -> None:
        self._leave_the_model()
        self.clients.may_end_reads = True
        self._on_tenant(name, "compact", self.operators.compact)

    @step
    def outlast_retain(self, name: str) -> None:
        """Take a snapshot, and another once `retain` has passed."""
        self._on_tenant(name, "snapshot", self.operators.outlast_retain)

    # Checks that take steps of their own

    @step
    def audit(self) -> None:
        """Export every point that `retain` still promises."""
        self._stop_interleaving()
        for simulated in self.tenants.values():
            self._auditor.audit(simulated.stores, simulated.reference, simulated.observer)

    @step
    def check_no_call_waits(self) -> None:
        """With no store call held or task stopped, a call waits only for a client's own work.

        Reads and snapshots wait for none, and a transaction only for one within its time limit.
        """
        calls = self.observer.operations.values()
        # A replica that is closing has left `replicas`, but its calls may still be held.
        replicas = *self.replicas.values(), *(call.replica for call in calls)
        if self.scheduler.is_on or any(replica.is_stalled for replica in replicas):
            return
        is_beside_work = any(call.is_at_work for call in calls)
        if is_beside_work and (self.clients.may_end_reads or {c.verb for c in calls} - _TRAFFIC):
            return  # a handoff or a checkpoint waits for the work, and others wait for that
        for call in calls:
            needs_the_lock = call.verb != "snapshot" and not call.is_on_a_reader
            is_queued = (
                is_beside_work
                and needs_the_lock
                and self.observer.holders.is_locked(call.replica_tenant.tenant.epoch)
            )
            text = f"{call.verb} waits, with nothing in its way"
            demand(call.is_at_work or is_queued, "READ-1" if is_beside_work else "ROUTE-3", text)

    @step
    def check_archive_outage(self, name: str) -> None:
        """An owner that can commit must still do so once it has failed to reach the archive."""
        replica = self._replica(name)

        def commits() -> bool:
            options = CallOptions("run", False, None)
            write = self._on_tenant(name, "write", self.clients.transact, options, strict=True)
            self.world.settle()
            return bool(write and write.done and write.result() is None)

        self._stop_interleaving()
        replica.link.mend()
        is_sound = not (self.stores.is_harmed() or self.stores.was_rolled_back)
        if self._has_archive and is_sound and commits():
            replica.link.down = {"archive"}
            self._on_tenant(name, "snapshot", lambda _, handle: handle.snapshot())
            self.world.settle()
            demand(commits(), "COPY-29", "a commit fails in the archive's outage")
            self.observer.coverage.add("a commit succeeds in the archive's outage")

    @step
    def check_idle_flush(self) -> None:
        """Wait a round of renewals, in which a fault-free owner must flush and report by itself."""
        self._stop_interleaving()
        began = {name: replica.process.monotonic() for name, replica in self.replicas.items()}
        before = [
            (simulated, dict(simulated.reference.shown), dict(simulated.reference.promises))
            for simulated in self.tenants.values()
        ]
        self.world.sleep(TTL / 4)
        for (simulated, shown, promises), name in itertools.product(before, self.replicas):
            observer, replica = simulated.observer, self.replicas[name]
            epoch = observer.rows[-1].epoch
            grant = observer.tenant_of(replica).grants.get(epoch)
            is_free = not replica.is_impaired and not simulated.stores.is_harmed()
            if (
                grant in shown
                and is_free
                and observer.holders.has_renewed(epoch, since=began[name])
            ):
                observer.retention.check_stored(epoch, shown[grant], "COPY-7")
                observer.check_reported(epoch, promises[grant].kept)

    # The network

    @step
    def hold(self, name: str, point: str, *, skip: int = 0) -> None:
        """Stop the replica's next task to reach a point, such as `after put segment`."""
        self._replica(name).link.set_breakpoint(point, skip)

    @step
    def resume(self, name: str, *, nth: int = 0) -> None:
        self._replica(name).link.free(nth, Resolution.GO_ON)

    @step
    def fail(self, name: str, *, nth: int = 0) -> None:
        """Fail a held call. If it was held after it was applied, its reply is lost."""
        self._replica(name).link.free(nth, Resolution.FAIL)

    @step
    def time_out(self, name: str, *, nth: int = 0) -> None:
        """Fail a held call, and keep it for `land`."""
        self._replica(name).link.free(nth, Resolution.LAND_LATE)

    @step
    def land(self, *, nth: int = 0) -> None:
        """Apply a write that its sender has already seen fail."""
        if nth < len(self.network.late):
            request = self.network.late.pop(nth)
            self.network.apply(request)
            if request.method == "acquire" and request.result == self.stores.row():
                self.observer.coverage.add("an acquire lands after it has failed")

    @step
    def cut(self, name: str, *stores: str) -> None:
        """Cut the replica off from `leases`, `copies` or `archive`, and reconnect any other."""
        self._replica(name).link.down = set(stores)

    @step
    def lag(self, name: str, seconds: float) -> None:
        self._replica(name).link.lag = seconds

    # Time and processes

    @step
    def wait(self, seconds: float) -> None:
        # Not `sleep`: if steps overlap, the next one meets the timers that are due at the end.
        VirtualSignal(self.world).wait(seconds)

    @step
    def pause(self, name: str) -> None:
        self._note(name, "is paused")
        self._replica(name).process.pause()

    @step
    def unpause(self, name: str) -> None:
        self._note(name, "runs again")
        self._replica(name).process.unpause()

    @step
    def crash(self, name: str) -> None:
        if replica := self.replicas.pop(name, None):
            self.observer.note(replica.name, "crashes")
            self._crash(replica)

    @step
    def drift(self, name: str, rate: float) -> None:
        """Run the replica's clocks at this rate. 0 freezes them."""
        self._note(name, f"its clock runs at {rate:g} times the store's")
        replica = self._replica(name)
        replica.process.set_rate(rate)
        self._distrust_dates()
        replica.was_slow |= rate <= FENCE / TTL

    @step
    def misdate(self, name: str, seconds: float) -> None:
        """Shift the replica's wall clock, which dates its copies, by this much."""
        self._replica(name).process.date_offset = seconds
        self._distrust_dates()

    @step
    def jump_store_clock(self, seconds: float) -> None:
        self.observer.note("leases", f"its clock jumps by {seconds:g} s")
        self.clock.skew += seconds
        for simulated in self.tenants.values() if seconds > 0 else ():
            simulated.clients.clock_broken_through = simulated.observer.grants

    # Harm

    @step
    def damage(self, kind: str, *, back: int = 0) -> None:
        """Change a byte of the newest copy of a kind, such as `segment`, or of an older one."""
        self._harm(self.stores.damage, "is damaged", kind, back)

    @step
    def delete(self, kind: str, *, back: int = 0) -> None:
        self._harm(self.stores.delete, "is deleted", kind, back)

    @step
    def rewind_lease_store(self, changes: int, *, running: bool = False) -> None:
        """Undo the lease row's last changes. Unless `running`, crash the replicas first."""
        self._leave_the_model()
        if not running:
            self._crash_all()
            self.network.late.clear()
        rows = self.observer.rows
        now, then = rows[-1], rows[max(0, len(rows) - 1 - changes)]
        self.stores.put_row_back(then)
        rows.append(then)
        self.clients.clock_broken_through = self.observer.grants
        if then.epoch < now.epoch or then.watermark.epoch < now.watermark.epoch:
            self.stores.expected.add(StoreMismatchError)
        for grant, epoch in self.observer.forgets.items():
            if then.floor < epoch <= now.floor:  # LIMIT-4
                self.reference.void_through(grant)
                self.stores.expected |= {CopyDamagedError, StoreMismatchError}
        if running and (then.epoch, then.owner) != (now.epoch, now.owner):  # LIMIT-5
            self.reference.binding = False
            self.stores.expected |= {CopyDamagedError, StoreMismatchError}

    # The end of faults

    @step
    def mend(self, name: str) -> None:
        self._replica(name).mend()

    @step
    def stop_faults(self) -> None:
        for replica in self._started.values():
            replica.mend()
        self.world.settle()
        while self.network.late:
            self.network.apply(self.network.late.pop(0))

    def _replica(self, name: str) -> SimulatedReplica:
        if name not in self.replicas:
            started = self._started
            earlier = sum(other.startswith(name) for other in started)
            unique = f"{name}{earlier + 1}" if earlier else name
            settings = self._settings.get(name, {})
            if settings.get("rpo"):
                self._leave_the_model()
            process = SimulatedProcess(self.world, self.scheduler)
            place = process, self.network, self.folder / "work", self._on_event
            replica = SimulatedReplica(
                unique, *place, settings, name in self._rekeyed, self._has_archive
            )
            self.replicas[name] = started[unique] = replica
        return self.replicas[name]

    def _new_tenant(self, tenant: str) -> SimulatedTenant:
        (folder := self.folder / tenant).mkdir()
        stores = TenantStores(
            self.folder, self._leases, self._copies, self._archive, TENANTS[tenant]
        )
        reference = LedgerReference()
        observer = TenantObserver(
            stores, reference, RetentionReference(self.world, stores), self._started
        )
        models = stores, reference, observer
        clients = Clients(self.world, self._loop, folder, *models)
        return SimulatedTenant(*models, clients, Operators(folder, *models))

    def _observe(self, request: StoreRequest, phase: str) -> None:
        requests = request.parts()
        if phase == "applied" and len(requests) > 1:
            self.observer.coverage.update(goals_of_batch(request, self._started[request.replica]))
        for part in requests:
            if simulated := self._by_name.get(part.tenant):
                simulated.observer.observe(part, phase)

    def _on_event(self, replica: SimulatedReplica, event: Event) -> None:
        if event.organization == ACME and not replica.has_crashed:
            self._by_name[f"{ACME}/{event.tenant_id}"].observer.on_event(replica, event)

    def _on_tenant(
        self, name: str, verb: str, call: Callable[..., object], *args, tenant="alice", **how
    ) -> VirtualTask | None:
        replica, clients = self._replica(name), self.tenants[tenant].clients
        handle = replica.tenants[TENANTS[tenant]].tenant
        return handle and clients.start(replica, verb, call, handle, *args, **how)

    def _operate(self, name: str, call: Callable[..., object], *args) -> VirtualTask:
        self._leave_the_model()
        return self.clients.start(self._replica(name), call.__name__, call, *args)

    def _note(self, name: str, text: str) -> None:
        self.observer.note(self._replica(name).name, text)

    def _harm(self, harm: Callable[..., None], text: str, kind: str, back: int) -> None:
        found = [copy for copy in self.stores.listing() if copy.kind.name.lower() == kind]
        if back < len(found):
            self._leave_the_model()
            self.observer.note("copies", text, found[-1 - back])
            harm(found[-1 - back])

    def _leave_the_model(self) -> None:
        """Stop comparing the traces with the proved model, which lacks what comes next."""
        for tenant, simulated in self.tenants.items():
            self.left_model_at.setdefault(tenant, len(simulated.observer.trace))

    def _distrust_dates(self) -> None:
        for simulated in self.tenants.values():
            simulated.observer.retention.has_true_dates = False

    def _stop_interleaving(self) -> None:
        self.scheduler.go_on()
        self.world.settle()
        self.scheduler.stop()

    def _crash(self, replica: SimulatedReplica) -> None:
        """Sever the link before closing the router, so that the close has no visible effect."""
        replica.link.sever()
        replica.mend()
        VirtualTask(self.world, replica.router.close)

    def _crash_all(self) -> None:
        for replica in self._started.values():
            self._crash(replica)
        self.replicas.clear()
        self.world.settle()

    def _unwind(self) -> None:
        """End every task, and raise if one does not end."""
        self.world.allow(_SWITCHES_PER_STEP)
        self.scheduler.go_on()
        self.scheduler.stop()
        with suppress(Stuck):
            self._auditor.close()
            self._crash_all()
            while self.world.tasks:
                self.world.sleep(TTL)
            self._loop.close()
            return
        raise SpecViolation("ROUTE-6", "a task outlives its router")
