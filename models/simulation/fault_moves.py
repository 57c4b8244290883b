"""The basic family of moves: client calls that meet faults, harm and takeovers."""

from models.defaults import TTL
from models.simulation.base_moves import NAMES, NEED_THE_LEASE, BaseMoves
from models.simulation.network import IN_TRANSACTION, POINTS_IN_WORK

_LATE_CALLS = [
    ("open", "acquire"),
    ("open", "acquire"),
    ("open", "put base"),
    ("open", "renew"),
    ("write", "put segment"),
    ("snapshot", "put snapshot"),
    ("snapshot", "delete"),
    ("release", "release"),
    ("forget", "mark_forgotten"),
    ("forget", "delete"),
]
"""Pairs of a client call and a write of its own that may time out and land later."""


class FaultMoves(BaseMoves):
    """Each public method is a move. Most take several steps, and aim at one race."""

    def work(self) -> None:
        """Make a few calls on the replica that serves the tenant."""
        name = self.serving_owner()
        for _ in range(self.pick([1, 2, 3])):
            self.random_call(name, self.pick(["write", "write", "snapshot", "read"]))
        for _ in range(self.pick([1, 2, 4]) if self.packs_early else 0):
            self.sim.write(name)
            self.sim.write(name)
            if self.chance(4):
                self.sim.hold(name, "before put pack")
            self.sim.wait(1)

    def call(self) -> None:
        """Make any call on any replica, even one that does not hold the lease."""
        self.random_call(self.pick(NAMES), self.pick(self.verbs))

    def interrupt(self) -> None:
        """Hold a call halfway, let something else happen, and then resume or fail it."""
        name = self.begin_and_hold(self.pick([self.focus, self.pick(self.verbs)]))
        for _ in range(self.pick([1, 1, 2, 0])):
            self.pick([self.depose, self.depose, self.call_beside, self._meanwhile])(name)
        if not self.chance(5):
            self.resolve_held_call(name)

    def overlap(self) -> None:
        """Stop an owner's call and a successor's, and let them go on in either order."""
        first = self.begin_and_hold(self.pick(["write", "snapshot", "snapshot", *self.verbs]))
        second = self.other_than(first)
        verb = self.pick([verb for verb in self.verbs if verb in (*NEED_THE_LEASE, "export")])
        if verb != "export":
            self.end_lease(first)
        self.hold_inside(second, verb)
        self.random_call(second, verb)
        for name in self.pick([(first, second), (first, second), (second, first)]):
            self.resolve_held_call(name)

    def continue_when_deposed(self) -> None:
        """An owner goes on making calls, because it has not noticed its successor."""
        sim, deposed = self.sim, self.serving_owner()
        if self.chance(2):
            sim.cut(deposed, "leases")
            sim.drift(deposed, self.pick([1, 0.875, 0]))
            sim.wait(TTL)
        else:
            sim.jump_store_clock(TTL)
        self.open_as_successor(self.other_than(deposed))
        sim.cut(deposed)
        verb = self.pick(["read", "read", "snapshot", "write", self.focus])
        for _ in range(self.pick([2, 3, 1])):
            self.random_call(deposed, verb)

    def stall(self) -> None:
        """Clients go on while an upload does not, and then the owner is replaced."""
        name = self.serving_owner()
        if self.chance(3):
            self.sim.cut(name, "copies")
        else:
            self.sim.hold(name, "before put segment")
        self.sim.write(name)
        for _ in range(self.pick([1, 2])):
            self.sim.wait(self.pick([0, 0.25, 2, 4]))
            self.random_call(name, self.pick(["read", "write", "read", "release", "snapshot"]))
        if self.chance(2):
            self.depose(name)
        self.resolve_held_call(name)

    def pause_a_read(self) -> None:
        """A read is held before or between its queries, while the tenant goes on or moves."""
        sim, name = self.sim, self.serving_owner()
        sim.hold(name, self.pick([*POINTS_IN_WORK, IN_TRANSACTION]))
        self.read_on_a_reader(name, raises=False)
        for _ in range(self.pick([2, 3])):
            self.random_call(name, self.pick(["write", "write", "vacuum", "snapshot"]))
        endings = ["nothing", "handoff", "takeover"] + ["fill the WAL"] * 3 * self.has_a_small_wal
        match self.pick(endings):
            case "fill the WAL":
                for _ in range(3):
                    sim.write(name)
                sim.wait(1)
            case "handoff":
                sim.release(name)
            case "takeover":
                self.depose(name)
        sim.resume(name)

    def outlast_a_time_limit(self) -> None:
        """Deadlines pass while one call is held in its work or its flush, and others queue."""
        sim, name = self.sim, self.serving_owner()
        sim.hold(name, self.pick([IN_TRANSACTION, "before put segment", "after read"]))
        for verb in "write", self.pick(["write", "read"]):
            self.random_call(name, verb, timeout=self.pick([0.5, 1, 1]))
        sim.wait(self.pick([1, 2]))
        self.random_call(name, self.pick(["write", "read", "release"]))
        self.resolve_held_call(name)

    def race_a_prune(self) -> None:
        """An owner prunes what an export, or a successor's open, may be about to fetch."""
        sim, owner = self.sim, self.serving_owner()
        other, verb = self.other_than(owner), self.pick(["open", "export"])
        sim.write(owner)
        sim.snapshot(owner)
        sim.write(owner)
        if verb == "open":  # a deposed owner prunes only if it confirmed before the takeover
            sim.hold(owner, self.pick(["after read", "before delete"]))
            sim.snapshot(owner)
            sim.jump_store_clock(TTL)
        sim.hold(other, self.pick(["after list", "before get", "before put base"]))
        self.random_call(other, verb)
        self.resolve_held_call(owner)
        for _ in range(self.pick([2, 1, 0])):
            sim.snapshot(owner)
        self.resolve_held_call(other)

    def race_a_pack(self) -> None:
        """An owner is held as it packs, while another replica exports or takes over."""
        self.pack_early()
        sim, owner = self.sim, self.serving_owner()
        sim.write(owner)
        sim.write(owner)
        sim.hold(owner, self.pick(["before put pack", "after put pack", "before delete"]))
        sim.wait(1)
        if self.chance(3):
            other = self.other_than(owner)
            sim.hold(other, self.pick(["after list", "before get"]))
            sim.export(other)
            self.resolve_held_call(owner)
            self.resolve_held_call(other)
        else:
            self.depose(owner)
            self.resolve_held_call(owner)

    def lose_the_archive(self) -> None:
        """The owner goes on working while it cannot reach the archive, if the run has one."""
        if self.has_archive:
            self.sim.check_archive_outage(self.serving_owner())
        self.work()

    def race_a_forget(self) -> None:
        """A forget loses its lease halfway, and a successor starts the tenant anew."""
        sim, name = self.sim, self.serving_owner()
        sim.write(name)
        sim.hold(name, self.pick(["after mark_forgotten", "before delete", "after delete"]))
        sim.forget(name)
        self.depose(name)
        self.resolve_held_call(name)

    def time_out(self) -> None:
        """A call fails before it is applied, and lands once the lease is over."""
        sim = self.sim
        verb, call = self.pick(_LATE_CALLS)
        name = self.begin_and_hold(verb, f"before {call}")
        if self.chance(2):
            sim.cut(name, "leases", "copies", "archive")
        sim.time_out(name)
        sim.cut(name)
        self.pick([self.end_lease, self.depose])(name)
        sim.land()

    def take_over(self) -> None:
        self.depose(self.owner())

    def resolve_pending_call(self) -> None:
        """Resume or fail a held call. If there is none, apply a write that has timed out."""
        if holding := [name for name, replica in self.sim.replicas.items() if replica.link.held]:
            self.resolve_held_call(self.pick(holding))
        elif self.sim.network.late:
            self.sim.land(nth=self.pick(range(len(self.sim.network.late))))

    def wait(self) -> None:
        self.sim.wait(self.pick([0.25, 1, 2, 2, 4, 8, TTL, TTL, 4 * TTL]))

    def fault(self) -> None:
        """Inject one fault of the network, a process or a clock, or stall a renewal."""
        sim, pick, name = self.sim, self.pick, self.pick([self.owner(), *NAMES])
        match pick([*self.faults, "renewal"]):
            case "cut":
                stores = [["leases"], ["copies"], ["leases", "copies"]]
                sim.cut(name, *pick(stores + [["archive"]] * self.has_archive))
            case "lag":
                sim.lag(name, pick([0.125, 0.5, 2]))
            case "pause":
                sim.pause(name)
            case "crash":
                sim.crash(name)
            case "drift":
                sim.drift(name, pick([0, 0.5, 0.875, 0.875, 2]))
            case "misdate":
                sim.misdate(name, pick([-5, 5, -100_000, 100_000]))
            case "jump":
                sim.jump_store_clock(pick([TTL, 3, -3]))
            case "renewal":
                sim.hold(name, pick(["before renew", "after renew"]))
                sim.wait(2)

    def stop_faults(self) -> None:
        self.sim.stop_faults()

    def harm(self) -> None:
        """Damage or delete a copy, or rewind the lease store. A takeover usually follows."""
        sim, pick = self.sim, self.pick
        if not self.harms:
            return
        harm, kind = pick(self.harms), pick(["snapshot", "snapshot", "segment", "segment", "base"])
        if self.packs_early and self.chance(2):
            kind = "pack"
        self.work()
        owner = self.owner()
        self.random_call(owner, "snapshot" if kind == "snapshot" else "write")
        sim.wait(pick([0, 0, 2]))  # a renewal reports what is stored
        if harm == "rewind_lease_store":
            sim.rewind_lease_store(pick([1, 2, 3, 5, 8]), running=self.chance(3))
        else:
            getattr(sim, harm)(kind, back=pick([0, 0, 0, 1, 2]))
        if not self.chance(4):
            self.depose(owner)

    def _meanwhile(self, _: str) -> None:
        self.pick([self.wait, self.fault, self.resolve_pending_call, self.work, self.call])()


FAULT_WEIGHTS = {
    FaultMoves.work: 2,
    FaultMoves.lose_the_archive: 1,
    FaultMoves.call: 2,
    FaultMoves.interrupt: 7,
    FaultMoves.overlap: 3,
    FaultMoves.continue_when_deposed: 2,
    FaultMoves.stall: 2,
    FaultMoves.pause_a_read: 1,
    FaultMoves.outlast_a_time_limit: 1,
    FaultMoves.race_a_prune: 1,
    FaultMoves.race_a_pack: 1,
    FaultMoves.race_a_forget: 1,
    FaultMoves.time_out: 2,
    FaultMoves.take_over: 1,
    FaultMoves.resolve_pending_call: 2,
    FaultMoves.wait: 1,
    FaultMoves.fault: 2,
    FaultMoves.stop_faults: 1,
    FaultMoves.harm: 4,
}
