"""The families of moves in which one replica's tasks race, on one tenant or in shared flushes."""

from collections.abc import Iterator
from contextlib import contextmanager

from models.defaults import FENCE, TTL
from models.simulation.base_moves import NAMES, Pick
from models.simulation.fault_moves import FaultMoves
from models.simulation.network import IN_TRANSACTION
from models.simulation.preemption import BEFORE_CAPTURE
from models.simulation.system import TENANTS, Simulation

_SEEDS = range(1000)
_ENDINGS = "release", "release", "abandon", "evict", "close", "crash", "forget"
_BESIDE = "export", "export", "compact", "vacuum", "import_ledger", "rollback", "rekey", "forget"
_PLACES = "before put segment", "after put segment", "before read", "after read"


class RaceMoves(FaultMoves):
    """Bursts of concurrent calls, with tasks preempted at random.

    No copy is harmed, so nothing excuses a loss or a refusal.
    """

    def __init__(self, sim: Simulation, pick: Pick) -> None:
        super().__init__(sim, pick)
        self.harms = ()
        self.apis = pick([["run"], ["run", "run", "connect"], ["run", "run_async", "coroutine"]])

    def settings(self) -> dict[str, list[float]]:
        return {
            "rpo": self.pick([[0], [0], [0], [2]]),
            "retain": self.pick([[0], [86_400]]),
            "snapshot_interval": self.pick([[4], [3600]]),
            "idle_timeout": self.pick([[4], [300], [300]]),
            "max_open": [1],
            "busy_timeout": [4],
        }

    def burst(self) -> None:
        """Run writers, readers and snapshots, all at once."""
        name = self.serving_owner()
        with self._interleaved():
            self._traffic(name, self.pick([4, 6, 8]))

    def burst_beside_timers(self) -> None:
        """Run a burst just as renewals, packs, periodic snapshots and evictions fall due."""
        sim, name = self.sim, self.serving_owner()
        sim.write(name)
        sim.write(name)
        with self._interleaved():
            for _ in range(2):
                sim.wait(self.pick([1, 2, 4]) - sim.world.now % 1)
                self._traffic(name, 2)
                if self.chance(3):
                    self.random_call(name, self.pick(["release", "open"]))

    def burst_beside_a_handoff(self) -> None:
        """Run a burst while the tenant is given up, in one way or two, and opened again."""
        name = self.serving_owner()
        with self._interleaved():
            self._traffic(name, self.pick([0, 1, 2]))
            for _ in range(self.pick([1, 2, 2])):
                self.random_call(name, self.pick(_ENDINGS))
                self._traffic(name, self.pick([0, 1, 2]))
            for _ in range(self.pick([0, 2])):
                self.sim.open(name)
            self._traffic(name, self.pick([0, 1]))

    def hand_off_beside_work(self) -> None:
        """The handoff begins while one caller is inside its transaction and others queue."""
        sim, name = self.sim, self.serving_owner()
        sim.hold(name, IN_TRANSACTION)
        sim.write(name)
        with self._interleaved():
            self._traffic(name, self.pick([0, 1, 2]))
            for _ in range(self.pick([1, 2])):
                self.random_call(name, self.pick(["release", "release", "evict"]))
        with self._interleaved():
            if self.chance(2):
                sim.hold(name, "before put segment")
            sim.resume(name)
        sim.mend(name)

    def burst_beside_open_work(self) -> None:
        """One caller stays inside its read or transaction, and holds up only whom it must."""
        sim, name = self.sim, self.serving_owner()
        sim.hold(name, IN_TRANSACTION)
        self.random_call(name, self.pick(["read", "write"]), timeout=self.pick([None, 1]))
        with self._interleaved():
            self._traffic(name, self.pick([2, 4]))
        sim.wait(self.pick([0, 1]))
        sim.check_no_call_waits()
        with self._interleaved():
            sim.resume(name)
            self._traffic(name, self.pick([0, 1]))

    def read_before_a_capture(self) -> None:
        """Reads begin when SQLite has a commit that the log has not heard of."""
        sim, name = self.sim, self.serving_owner()
        sim.hold(name, self.pick(_PLACES))
        sim.stop_at(BEFORE_CAPTURE)
        self.random_call(name, self.pick(["write", "write", "vacuum"]))
        for _ in range(self.pick([1, 2])):
            self.read_on_a_reader(name)
        sim.settle()
        if self.chance(2):
            self.depose(name)
        self.resolve_held_call(name)

    def burst_beside_an_operation(self) -> None:
        """Run a burst while the owner's own router exports, compacts or replaces the ledger."""
        name = self.serving_owner()
        self.sim.write(name)
        with self._interleaved():
            self._traffic(name, self.pick([0, 1, 2]))
            self.random_call(name, self.pick(_BESIDE))
            self._traffic(name, self.pick([1, 2]))
            for _ in range(self.pick([0, 1, 2])):
                self.sim.open(name)

    def burst_beside_a_takeover(self) -> None:
        """Hold one caller's store call, while others call before and after a takeover."""
        sim, name = self.sim, self.serving_owner()
        verb = self.pick(["write", "read"])
        sim.hold(name, self.pick(_PLACES if verb == "write" else ["after read", IN_TRANSACTION]))
        self.random_call(name, verb, strict=True)
        with self._interleaved():
            self._traffic(name, self.pick([0, 1, 2]))
        sim.jump_store_clock(TTL)
        sim.open(self.other_than(name))
        with self._interleaved():
            self.random_call(name, "read", strict=True)
            self._traffic(name, self.pick([0, 1, 2]))
            self.resolve_held_call(name)

    def renew_slowly(self) -> None:
        """Calls come while a renewal is under way, and when the fence has closed."""
        sim, name = self.sim, self.serving_owner()
        sim.hold(name, self.pick(["before renew", "after renew"]))
        sim.wait(self.pick([2, 4, FENCE]))
        with self._interleaved():
            for _ in range(2):
                self.random_call(name, self.pick(["open", "release", "read", "write"]))
            sim.hold(name, "before renew")
            sim.resume(name)
        sim.wait(self.pick([0, 6]))
        sim.read(name)
        sim.mend(name)

    def outlast_the_fence(self) -> None:
        """A flush that began inside the fence ends outside it."""
        sim, name = self.sim, self.serving_owner()
        sim.hold(name, self.pick(_PLACES))
        sim.write(name, strict=True)
        self._traffic(name, self.pick([0, 1]))
        sim.hold(name, "after renew")
        sim.wait(FENCE)
        sim.resume(name)
        # The renewal is answered late, and the fence still counts from when it left.
        sim.hold(name, "before renew")
        sim.resume(name)
        sim.wait(FENCE / 2)
        sim.read(name)
        sim.mend(name)

    def _traffic(self, name: str, calls: int, **given: object) -> None:
        for _ in range(calls):
            verb = self.pick(["write", "write", "write", "write", "read", "read", "snapshot"])
            self.random_call(name, verb, **given)
            if "run_async" in self.apis and self.chance(8):
                self.sim.cancel(nth=self.pick([0, 0, 1]))

    @contextmanager
    def _interleaved(self) -> Iterator[None]:
        """Let the block's steps overlap, with task switches chosen by a random seed."""
        self.sim.interleave(self.pick(_SEEDS))
        yield
        self.sim.settle()
        if self.chance(3):
            self.sim.check_idle_flush()


class RpoMoves(RaceMoves):
    """Every replica has `rpo > 0`, and its flushes fall behind."""

    def settings(self) -> dict[str, list[float]]:
        return super().settings() | {"rpo": self.pick([[0.5], [2]])}

    def stall_twice(self) -> None:
        """Commits pile up behind one flush, and then behind the flush that carries them."""
        sim, name = self.sim, self.serving_owner()
        for _ in range(2):
            sim.hold(name, self.pick(["before put segment", *_PLACES]))
            sim.resume(name)
            sim.write(name)
            for _ in range(self.pick([1, 2, 3])):
                sim.wait(self.pick([0.25, 0.25, 0.5]) * sim.replicas[name].rpo)
                self.random_call(name, self.pick(["write", "write", "read"]), strict=False)
        with self._interleaved():
            self.resolve_held_call(name)
            self._traffic(name, self.pick([0, 0, 2]))
        sim.mend(name)
        sim.check_idle_flush()

    def outage(self) -> None:
        """A background flush fails, and no caller may come to try it again."""
        sim, name = self.sim, self.serving_owner()
        sim.cut(name, self.pick(["copies", "leases"]))
        for _ in range(self.pick([1, 2])):
            sim.write(name)
            if self.chance(2):
                sim.snapshot(name)
            sim.wait(self.pick([0.25, 1, 2]))
        if self.chance(3):
            sim.crash(name)
        sim.mend(name)
        if self.chance(3):
            sim.release(name)
        sim.check_idle_flush()


class BatchMoves(RaceMoves):
    """Async callers on three tenants, which share their flushes and renewals."""

    SMALL_CHUNKS_ONE_IN = 12  # a segment in chunks travels alone

    def __init__(self, sim: Simulation, pick: Pick) -> None:
        super().__init__(sim, pick)
        self.apis = ["run_async", "run_async", "coroutine", *self.some("run")]

    def settings(self) -> dict[str, list[float]]:
        return {"rpo": self.pick([[0], [0], [0], [0], [0], [2]]), "retain": [0, 86_400]}

    def batch(self) -> None:
        name = self._server_of_all()
        busy = self._in_any_order()[: self.pick([1, 2, 3])]
        with self._interleaved():
            for _ in range(self.pick([4, 6])):
                self._traffic(name, 1, tenant=self.pick(busy))

    def depose_part_of_a_batch(self) -> None:
        """Callers queue behind a shared flush, and another replica takes some of their tenants."""
        sim, name = self.sim, self._server_of_all()
        sim.hold(name, "after read")
        sim.write(name, tenant=self.pick(list(TENANTS)), strict=True, via="run_async")
        for tenant in self._in_any_order():
            self.random_call(name, "write", tenant=tenant, strict=True, raises=False)
        if self.chance(3):  # it takes that tenant's segment out of the batch
            sim.write(name, tenant=self.pick(list(TENANTS)))
        sim.hold(name, self.pick([*_PLACES[:3], *_PLACES]))
        sim.resume(name)
        self._take_some(name)
        with self._interleaved():
            self._traffic(name, self.pick([0, 1]), tenant=self.pick(list(TENANTS)))
            self.resolve_held_call(name)

    def depose_part_of_a_renewal(self) -> None:
        """Every lease runs out, and the owner takes some again before its next renewal."""
        sim, name = self.sim, self._server_of_all()
        self._take_some(name)
        for tenant in self._in_any_order()[: self.pick([1, 2])]:
            sim.release(name, tenant=tenant)
            sim.open(name, tenant=tenant)
        with self._interleaved():
            sim.wait(self.pick([2, 2.25]))
            for tenant in self._in_any_order():
                self._traffic(name, 1, tenant=tenant)

    def _server_of_all(self) -> str:
        """Return a replica that has opened all three tenants."""
        sim, name = self.sim, self.pick(NAMES[:2])
        sim.stop_faults()
        sim.wait(2)  # a renewal ends the handles whose leases have run out
        for tenant in self._in_any_order():
            for other in [other for other in sim.replicas if other != name]:
                if sim.replicas[other].tenants[TENANTS[tenant]].is_serving:
                    sim.release(other, tenant=tenant)
            sim.open(name, tenant=tenant)
        return name

    def _take_some(self, name: str) -> None:
        """End this replica's leases, and let another replica open one or two of its tenants."""
        self.sim.jump_store_clock(TTL)
        successor = self.other_than(name)
        for tenant in self._in_any_order()[: self.pick([1, 1, 2])]:
            self.sim.open(successor, tenant=tenant)
            self.random_call(successor, self.pick(["read", "write"]), tenant=tenant)

    def _in_any_order(self) -> list[str]:
        left = list(TENANTS)
        return [left.pop(self.pick(range(len(left)))) for _ in TENANTS]


RACE_WEIGHTS = {
    RaceMoves.burst: 7,
    RaceMoves.burst_beside_open_work: 2,
    RaceMoves.read_before_a_capture: 1,
    RaceMoves.burst_beside_timers: 2,
    RaceMoves.burst_beside_a_handoff: 4,
    RaceMoves.burst_beside_an_operation: 2,
    RaceMoves.burst_beside_a_takeover: 3,
    RaceMoves.hand_off_beside_work: 1,
    RaceMoves.renew_slowly: 1,
    RaceMoves.outlast_the_fence: 1,
}
RPO_WEIGHTS = {
    RpoMoves.stall_twice: 4,
    RpoMoves.outage: 4,
    RaceMoves.hand_off_beside_work: 3,
    RaceMoves.burst: 2,
    RaceMoves.burst_beside_a_handoff: 1,
    RaceMoves.burst_beside_a_takeover: 1,
}
BATCH_WEIGHTS = {
    BatchMoves.batch: 2,
    BatchMoves.depose_part_of_a_batch: 6,
    BatchMoves.depose_part_of_a_renewal: 2,
    FaultMoves.interrupt: 1,
}
