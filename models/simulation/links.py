"""Faults at every step of a remote transaction and of a requested handoff (docs/simulation.md).

A *scene* is a short script for real routers. A *point* lies before and after each frame that either
side sends, and before and after each of their store calls. `try_each_point` runs a scene once to
count its points, and then once more for each point and each fault. Afterwards it checks:

- An acknowledged write is in the ledger, and a refused one is not.
- Every write is there whole or not at all, and once at most.
- No work ran twice, and what a call showed its caller has lasted.
- Every call ended, with one of tenure's errors if it failed.
- Within a term of the fault, and a little more, a bystander can write again.
"""

import logging
import tempfile
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from models.defaults import ACME, ALICE, KEY
from models.simulation.ledger_reference import demand
from models.simulation.network import Network, NetworkLink
from models.simulation.preemption import PreemptionScheduler
from models.simulation.process import SimulatedProcess
from models.simulation.system import MEMORY_FOLDER
from models.world import VirtualRuntime, World
from tenure import OutcomeUnknownError, Router, TenureError
from tenure.link.frames import Frame, FrameReader
from tenure.router import replica_of
from tenure.testing import MemoryCopyStore, MemoryLeaseStore

TTL = 1.0
"""Short, as an active link costs the same number of steps for each second."""
SLACK_S = 0.3
"""For the pauses between a caller's tries."""

_KINDS = {number: name for name, number in vars(Frame).items() if name.isupper()}


class LinkedReplica(SimulatedProcess):
    """A real router on a process that can be killed or frozen at any point."""

    def __init__(self, run: "SceneRun", name: str) -> None:
        super().__init__(run.world, run.scheduler)
        self.name = name
        self._run = run
        self._stores = NetworkLink(run.network, name, self)
        self.is_dead = False
        self.router = Router(
            self._stores.port("leases"),
            copies=self._stores.port("copies"),
            key=KEY,
            workdir=run.folder / ("shared" if run.scene.is_one_machine else name),
            listen="10.0.0.1",
            ttl=TTL,
            busy_timeout=2 * TTL,
            drain_timeout=2 * TTL,
            runtime=self,
        )
        self.tenant = self.router.tenant(ACME, ALICE)

    def pass_link_point(self, stream, when, data):
        [(kind, *_)] = FrameReader().feed(data)
        if kind != Frame.HEARTBEAT:
            self._run.pass_point(self, f"{when} sending {_KINDS[kind]}")

    def freeze(self, seconds: float) -> None:
        self.pause()
        self.world.spawn(lambda: (self._run.clock.sleep(seconds), self.is_dead or self.unpause()))

    def kill(self) -> None:
        self.is_dead = True
        self.pause()
        self._stores.severed = True
        self.close_sockets()
        vars(replica_of(self.router).services.workdir)["_descriptor"].close()

    def drop_links(self) -> None:
        for stream in self.streams.copy():
            stream.deliver(b"")
            stream.other.deliver(b"")
            stream.is_stalled = stream.other.is_stalled = True

    def stall_links(self) -> None:
        for stream in self.streams:
            stream.is_stalled = stream.other.is_stalled = True


FAULTS: dict[str, Callable[["SceneRun"], None]] = {
    "the link is dropped": lambda run: run.caller.drop_links(),
    "the link goes silent": lambda run: run.caller.stall_links(),
    "the caller is killed": lambda run: run.caller.kill(),
    "the owner is killed": lambda run: run.owner.kill(),
    "the caller freezes": lambda run: run.caller.freeze(2 * TTL),
    "the owner freezes": lambda run: run.owner.freeze(2 * TTL),
    # Long enough for its links to be given up, and yet it may keep its lease.
    "the owner pauses": lambda run: run.owner.freeze(0.78 * TTL),
}


class Scene(NamedTuple):
    """`play` starts the calls. On one machine, a dead owner's lease is released at once."""

    play: Callable[["SceneRun"], None]
    is_one_machine: bool = False


class SceneRun:
    """One run of a scene, with at most one fault."""

    def __init__(self, scene: Scene, folder: Path, fault: str | None, at: int) -> None:
        self.scene = scene
        self.folder = folder
        self.world = World()
        self.clock = VirtualRuntime(self.world)
        self.scheduler = PreemptionScheduler(self.world)
        stores = {"leases": MemoryLeaseStore(self.clock), "copies": MemoryCopyStore()}
        self.network = Network(stores, self.scheduler, self._on_store_call)
        self._fault, self._at = fault, at
        self._is_playing = False
        self.points: list[str] = []
        self.outcomes: dict[int, str] = {}
        """By the number of each write."""
        self._runs: Counter[int] = Counter()
        self._shown: set[int] = set()
        self._calls: list[tuple[LinkedReplica, object]] = []
        self.replicas = {name: LinkedReplica(self, name) for name in ("owner", "caller", "other")}
        self.owner, self.caller, self.other = self.replicas.values()

    def _on_store_call(self, request, phase: str) -> None:
        if self._is_playing and phase in ("sent", "applied") and request.method != "renew":
            self.pass_point(self.replicas[request.replica], f"{request.what} is {phase}")

    def pass_point(self, replica: LinkedReplica, point: str) -> None:
        if self._is_playing:
            if len(self.points) == self._at and self._fault:
                FAULTS[self._fault](self)
            self.points.append(f"{replica.name}: {point}")
        replica.wait_while_paused()

    # What a scene is made of.

    def start(self, replica: LinkedReplica, call: Callable[[], object], after_s: float = 0) -> None:
        def delayed() -> None:
            replica.sleep(after_s)
            with suppress(TenureError):
                call()

        self._calls.append((replica, self.world.start(delayed)))

    def write(self, replica: LinkedReplica, via: str = "run", seconds: float = 0) -> None:
        """Insert a new number into two tables, after `seconds` of work in between."""
        number = len(self.outcomes) + 1
        self.outcomes[number] = "unknown"

        def work(db) -> list[int]:
            self._runs[number] += 1
            seen = _numbers(db)
            db.execute("insert into entry values (?)", (number,))
            replica.sleep(seconds)
            db.executemany("insert into twin values (?)", [(number,)])
            return seen

        try:
            if via == "run":
                self._shown.update(replica.tenant.run(work))
            else:
                db = replica.tenant.connect(autocommit=via == "autocommit")
                try:
                    if via == "autocommit":
                        db.execute("insert into both_tables values (?)", (number,))
                    else:
                        work(db)
                        db.commit()
                finally:
                    with suppress(TenureError):
                        db.close()
        except OutcomeUnknownError:
            pass
        except TenureError:
            self.outcomes[number] = "refused"
        else:
            self.outcomes[number] = "acknowledged"

    def read(self, replica: LinkedReplica, *, raises: bool = False) -> None:
        """With `raises`, it shows what it saw in an exception out of a transaction."""
        acknowledged = {n for n, outcome in self.outcomes.items() if outcome == "acknowledged"}
        number = -len(self._calls) - len(self._runs)

        def work(db) -> list[int]:
            self._runs[number] += 1
            if raises:
                raise LookupError(_numbers(db))
            return _numbers(db)

        try:
            seen = (replica.tenant.run if raises else replica.tenant.read)(work)
        except LookupError as error:
            [seen] = error.args
        demand(acknowledged <= set(seen), "READ-2", f"a read misses some of {acknowledged}")
        self._shown.update(seen)

    # The run.

    def play_and_check(self) -> None:
        self.owner.tenant.run(lambda db: db.executescript(_SCHEMA))
        self.caller.tenant.read(_numbers)  # so that its next read goes straight to the owner
        self.world.settle()
        self._is_playing = True
        self.scene.play(self)
        while self._fault and len(self.points) <= self._at and self.world.now < TTL:
            self.world.sleep(0.02)
        if not self._fault:
            self.world.sleep(TTL / 2)
        self._is_playing = False
        assert len(self.points) > self._at, "the fault's point was never reached"
        self._check_service_resumes()
        for replica, task in self._calls:
            if not replica.is_dead:
                task.result()
        self.world.sleep(
            0 if all(not r.is_paused or r.is_dead for r in self.replicas.values()) else 2 * TTL
        )
        self._check_ledger()
        for error in self.world.crashes:
            raise error

    def _check_service_resumes(self) -> None:
        """A try may meet the fault itself, and so be refused or unknown."""
        deadline = self.world.now + TTL + SLACK_S
        if self._fault == "the owner is killed" and self.scene.is_one_machine:
            deadline -= TTL
        for _ in range(3):
            with suppress(TenureError):
                self.other.tenant.run(lambda db: db.execute("update entry set number = number"))
                break
        else:
            demand(False, "REMOTE-5", "no write is taken again")
        demand(self.world.now <= deadline, "REMOTE-6", "the tenant is stuck for over a term")

    def _check_ledger(self) -> None:
        # From the stores alone, as after the loss of every replica.
        for replica in self.replicas.values():
            if not replica.is_dead:
                replica.kill()
        self.clock.skew += 2 * TTL
        self.replicas["auditor"] = auditor = LinkedReplica(self, "auditor")
        entries, twins = auditor.tenant.run(lambda db: (_numbers(db), _numbers(db, "twin")))
        demand(sorted(entries) == sorted(twins), "REMOTE-4", "half of a write is in the ledger")
        demand(len(set(entries)) == len(entries), "REMOTE-2", "a write is in the ledger twice")
        demand(max(self._runs.values(), default=0) <= 1, "REMOTE-2", "some work ran twice")
        demand(self._shown <= set(entries), "COPY-5", "a caller was shown a write that is lost")
        for number, outcome in self.outcomes.items():
            is_there = number in entries
            demand(is_there or outcome != "acknowledged", "COPY-3", "an acknowledged write is lost")
            demand(not is_there or outcome != "refused", "REMOTE-4", "a refused write appears")

    def close(self) -> None:
        """The dead are woken only so that they close their files. They reach no store."""
        self._is_playing = False
        outcomes = self.outcomes.copy()
        for replica in self.replicas.values():
            replica.unpause()
            for handle in replica_of(replica.router).handles():
                handle.abandon()
            with suppress(TenureError):
                replica.router.close()
        self.world.settle()
        self.outcomes = outcomes


_SCHEMA = """
    create table entry (number);
    create table twin (number);
    create view both_tables as select 0 as number;
    create trigger fill instead of insert on both_tables begin
        insert into entry values (new.number);
        insert into twin values (new.number);
    end"""


def _numbers(db, table: str = "entry") -> list[int]:
    return [number for (number,) in db.execute(f"select number from {table}")]


def _transaction(via: str) -> Callable[[SceneRun], None]:
    return lambda run: run.start(run.caller, partial(run.write, run.caller, via))


def _beside_a_slow_flush(*, raises: bool) -> Callable[[SceneRun], None]:
    """The caller reads a commit of the owner's that is not durable yet."""

    def play(run: SceneRun) -> None:
        vars(run.owner)["_stores"].lag = TTL / 50
        run.start(run.owner, partial(run.write, run.owner))
        run.start(run.caller, partial(run.read, run.caller, raises=raises), TTL / 100)

    return play


def _write_then_read(run: SceneRun) -> None:
    run.start(run.owner, partial(run.write, run.owner))
    run.start(run.caller, partial(run.read, run.caller))


def _requested_handoff(run: SceneRun) -> None:
    """The owner has a transaction in flight, and more callers come during the handoff."""

    def ask_and_write() -> None:
        run.caller.router.open_tenant(ACME, ALICE, request_handoff=True)
        run.write(run.caller)

    run.start(run.owner, partial(run.write, run.owner, seconds=TTL / 20))
    run.start(run.caller, ask_and_write)
    run.start(run.owner, partial(run.write, run.owner), TTL / 40)


SCENES = {
    "a transaction": Scene(_transaction("run")),
    "a transaction on one machine": Scene(_transaction("run"), is_one_machine=True),
    "a connection": Scene(_transaction("connect")),
    "an autocommit statement": Scene(_transaction("autocommit")),
    "a read": Scene(_write_then_read),
    "a read of an unflushed commit": Scene(_beside_a_slow_flush(raises=False)),
    "a rollback after an unflushed commit": Scene(_beside_a_slow_flush(raises=True)),
    "a requested handoff": Scene(_requested_handoff),
    "a requested handoff on one machine": Scene(_requested_handoff, is_one_machine=True),
}


def run_scene(name: str, fault: str | None = None, at: int = 0) -> SceneRun:
    with ExitStack() as stack:
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.WARNING)
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=MEMORY_FOLDER)))
        run = stack.enter_context(closing(SceneRun(SCENES[name], folder, fault, at)))
        try:
            run.play_and_check()
        except Exception as error:
            where = run.points[at] if fault and at < len(run.points) else "no fault"
            error.add_note(f"run_scene({name!r}, {fault!r}, {at}): {where}")
            raise
    return run


def try_each_point(name: str, fault: str) -> Counter[str]:
    """Returns how often each outcome came up, so that a test can see the fault's effect."""
    outcomes: Counter[str] = Counter()
    for at in range(len(run_scene(name).points)):
        outcomes.update(run_scene(name, fault, at).outcomes.values())
    return outcomes
