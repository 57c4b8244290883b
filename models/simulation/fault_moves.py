"""What a random run does next. Most moves take several steps, and aim at a race."""

from models.defaults import TTL
from models.simulation.base_moves import NAMES, NEED_THE_LEASE, Player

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


class Moves(Player):
    def work(self) -> None:
        """A few calls by whoever serves."""
        name = self._server()
        for _ in range(self.pick([1, 2, 3])):
            self._call(name, self.pick(["write", "write", "snapshot", "read"]))
        for _ in range(self.pick([1, 2, 4]) if self._merges else 0):
            self.sim.write(name)
            self.sim.write(name)
            if self._chance(4):
                self.sim.hold(name, "before put merge")
            self.sim.wait(1)

    def call(self) -> None:
        """Any call, by a replica that may have no right to it."""
        self._call(self.pick(NAMES), self.pick(self._verbs))

    def interrupt(self) -> None:
        """Stop a call halfway, let something else happen, and then decide its fate."""
        name = self._begin_and_hold(self.pick([self._focus, self.pick(self._verbs)]))
        for _ in range(self.pick([1, 1, 2, 0])):
            self.pick([self._oust, self._oust, self._go_on_beside, self._meanwhile])(name)
        if not self._chance(5):
            self._free(name)

    def overlap(self) -> None:
        """Stop an owner's call and a successor's, and let them go on in either order."""
        first = self._begin_and_hold(self.pick(["write", "snapshot", "snapshot", *self._verbs]))
        second = self._other(first)
        verb = self.pick([verb for verb in self._verbs if verb in (*NEED_THE_LEASE, "export")])
        if verb != "export":
            self._end_lease(first)
        self._hold_in(second, verb)
        self._call(second, verb)
        for name in self.pick([(first, second), (first, second), (second, first)]):
            self._free(name)

    def haunt(self) -> None:
        """An owner that has not noticed its successor carries on."""
        sim, ghost = self.sim, self._server()
        if self._chance(2):
            sim.cut(ghost, "leases")
            sim.drift(ghost, self.pick([1, 0.875, 0]))
            sim.wait(TTL)
        else:
            sim.jump_store_clock(TTL)
        self._succeed(self._other(ghost))
        sim.cut(ghost)
        verb = self.pick(["read", "read", "snapshot", "write", self._focus])
        for _ in range(self.pick([2, 3, 1])):
            self._call(ghost, verb)

    def stall(self) -> None:
        """Clients go on while an upload does not, and then the owner is replaced."""
        name = self._server()
        if self._chance(3):
            self.sim.cut(name, "copies")
        else:
            self.sim.hold(name, "before put segment")
        self.sim.write(name)
        for _ in range(self.pick([1, 2])):
            self.sim.wait(self.pick([0, 0.25, 2, 4]))
            self._call(name, self.pick(["read", "write", "read", "release", "snapshot"]))
        if self._chance(2):
            self._oust(name)
        self._free(name)

    def race_a_prune(self) -> None:
        """An owner prunes what an export, or a successor's open, may be about to fetch."""
        sim, owner = self.sim, self._server()
        other, verb = self._other(owner), self.pick(["open", "export"])
        sim.write(owner)
        sim.snapshot(owner)
        sim.write(owner)
        if verb == "open":  # only a confirm that came first lets it prune
            sim.hold(owner, self.pick(["after read", "before delete"]))
            sim.snapshot(owner)
            sim.jump_store_clock(TTL)
        sim.hold(other, self.pick(["after list", "before get", "before put base"]))
        self._call(other, verb)
        self._free(owner)
        for _ in range(self.pick([2, 1, 0])):
            sim.snapshot(owner)
        self._free(other)

    def race_a_forget(self) -> None:
        """A forget loses its lease halfway, and a successor begins a new life."""
        sim, name = self.sim, self._server()
        sim.write(name)
        sim.hold(name, self.pick(["after mark_forgotten", "before delete", "after delete"]))
        sim.forget(name)
        self._oust(name)
        self._free(name)

    def time_out(self) -> None:
        """A call fails before it is applied, and lands once the lease is over."""
        sim = self.sim
        verb, call = self.pick(_LATE_CALLS)
        name = self._begin_and_hold(verb, f"before {call}")
        if self._chance(2):
            sim.cut(name, "leases", "copies")
        sim.time_out(name)
        sim.cut(name)
        self.pick([self._end_lease, self._oust])(name)
        sim.land()

    def take_over(self) -> None:
        self._oust(self._owner())

    def nudge(self) -> None:
        """Decide the fate of a call that is held, or land one that has failed."""
        if holding := [name for name, replica in self.sim.replicas.items() if replica.link.held]:
            self._free(self.pick(holding))
        elif self.sim.network.late:
            self.sim.land(nth=self.pick(range(len(self.sim.network.late))))

    def wait(self) -> None:
        self.sim.wait(self.pick([0.25, 1, 2, 2, 4, 8, TTL, TTL, 4 * TTL]))

    def fault(self) -> None:
        sim, pick, name = self.sim, self.pick, self.pick([self._owner(), *NAMES])
        match pick([*self._faults, "renewal"]):
            case "cut":
                sim.cut(name, *pick([["leases"], ["copies"], ["leases", "copies"]]))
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

    def calm(self) -> None:
        self.sim.stop_faults()

    def harm(self) -> None:
        sim, pick = self.sim, self.pick
        if not self._harms:
            return
        harm, kind = pick(self._harms), pick(["snapshot", "snapshot", "segment", "segment", "base"])
        if self._merges and self._chance(2):
            kind = "merge"
        self.work()
        owner = self._owner()
        self._call(owner, "snapshot" if kind == "snapshot" else "write")
        sim.wait(pick([0, 0, 2]))  # a renewal reports what is stored
        if harm == "roll_back":
            sim.roll_back(pick([1, 2, 3, 5, 8]), running=self._chance(3))
        else:
            getattr(sim, harm)(kind, back=pick([0, 0, 0, 1, 2]))
        if not self._chance(4):
            self._oust(owner)

    def _meanwhile(self, _: str) -> None:
        self.pick([self.wait, self.fault, self.nudge, self.work, self.call])()


FAULT_WEIGHTS = {
    Moves.work: 3,
    Moves.call: 2,
    Moves.interrupt: 7,
    Moves.overlap: 3,
    Moves.haunt: 2,
    Moves.stall: 2,
    Moves.race_a_prune: 1,
    Moves.race_a_forget: 1,
    Moves.time_out: 2,
    Moves.take_over: 1,
    Moves.nudge: 2,
    Moves.wait: 1,
    Moves.fault: 2,
    Moves.calm: 1,
    Moves.harm: 4,
}
