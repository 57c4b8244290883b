"""The families of moves with operators' calls: in general, around a recovery, and over `retain`."""

from models.defaults import TTL
from models.simulation.base_moves import NAMES, OPERATOR_CALLS, Pick
from models.simulation.fault_moves import FAULT_WEIGHTS, FaultMoves
from models.simulation.system import Simulation


class OperatorMoves(FaultMoves):
    """Adds rollback, recover, rekey and compact to the basic moves, and has moves about them."""

    def __init__(self, sim: Simulation, pick: Pick) -> None:
        super().__init__(sim, pick)
        self.focus = pick(list(OPERATOR_CALLS))
        self.verbs += [self.focus, *self.some(*OPERATOR_CALLS)]
        for name in self.some(*NAMES):
            sim.prefer_the_new_key(name)

    def operate(self) -> None:
        """Make an operator's call, and hold none of its store calls."""
        self.work()
        verb = self.pick([self.focus, *OPERATOR_CALLS])
        name = self.owner() if verb == "compact" or self.chance(2) else self.free_operator()
        for _ in range(self.pick([1, 2])):
            self.random_call(name, verb)

    def roll_back_beside_a_prune(self) -> None:
        """A deposed owner deletes the history that a rollback is about to go on from."""
        sim, owner = self.sim, self.serving_owner()
        for _ in range(2):
            sim.write(owner)
            sim.snapshot(owner)
        sim.write(owner)
        sim.hold(owner, self.pick(["after read", "before delete"]), skip=self.pick([0, 1]))
        self.random_call(owner, self.pick(["snapshot", "compact"]))
        sim.jump_store_clock(TTL)
        other = self.other_than(owner)
        sim.hold(other, self.pick(["before put base", "after acquire", "after list"]))
        sim.rollback(other, back=self.pick([2, 1, 3]))
        if self.chance(2):  # between its listing under the lease and its restore
            sim.hold(other, "after list")
            sim.resume(other)
        self.resolve_held_call(owner)
        self.resolve_held_call(other)

    def harm_and_recover(self) -> None:
        """Do some harm, and then run a recovery that may itself be interrupted."""
        self.harms = self.harms or ("damage", "delete", "rewind_lease_store")
        self.harm()
        name = self.free_operator()
        if self.chance(2):
            self.hold_inside(name, "recover")
        self.sim.recover(name)
        if self.chance(3):
            self.depose(name)
        self.resolve_held_call(name)

    def lose_a_base_above_a_late_one(self) -> None:
        """A deposed opener's base lands late, and then its successor's base is harmed."""
        sim = self.sim
        self.work()
        verb = self.pick(["import_ledger", "import_ledger", "rollback", "open"])
        stalled = "base" if verb == "open" else self.pick(["snapshot", "snapshot", "base"])
        late = self.begin_and_hold(verb, f"before put {stalled}")
        sim.jump_store_clock(TTL)
        self.maybe_mend(successor := self.other_than(late))
        sim.open(successor)
        self.random_call(successor, self.pick(["read", "read", "write"]))
        sim.resume(late)
        sim.release(successor)
        self.pick([sim.damage, sim.damage, sim.delete])("base")
        sim.recover(self.free_operator())

    def recover_at_the_owner(self) -> None:
        """The copies are harmed while the live ledger is whole."""
        sim, owner = self.sim, self.serving_owner()
        for _ in range(2):
            sim.write(owner)
        self.pick([sim.damage, sim.delete])(self.pick(["segment", "segment", "base"]))
        if self.chance(3):
            self.hold_inside(owner, "recover")
        sim.recover(owner)
        self.resolve_held_call(owner)

    def free_operator(self) -> str:
        """End the owner's lease, and return another replica, which can then acquire it."""
        owner = self.owner()
        self.end_lease(owner)
        self.maybe_mend(name := self.other_than(owner))
        return name


OPERATOR_WEIGHTS = FAULT_WEIGHTS | {
    OperatorMoves.operate: 8,
    OperatorMoves.roll_back_beside_a_prune: 3,
    OperatorMoves.harm_and_recover: 3,
    OperatorMoves.lose_a_base_above_a_late_one: 2,
    OperatorMoves.recover_at_the_owner: 2,
}


class RecoveryMoves(OperatorMoves):
    """Things happen between a diagnosis and the recovery that accepts it.

    Each move ends with a tenant that opens, so that the next one starts from a known loss.
    """

    def __init__(self, sim: Simulation, pick: Pick) -> None:
        super().__init__(sim, pick)
        self.harms, self.faults = (), self.some("crash", "jump")

    def settings(self) -> dict[str, list[float]]:
        return {"retain": self.pick([[0], [86_400]])}

    def recover_later(self) -> None:
        """After the diagnosis the owner writes on, or more harm comes, or both, or neither."""
        sim, owner = self.sim, self.serving_owner()
        for _ in range(self.pick([3, 4])):
            sim.write(owner)
        sim.wait(2)  # a renewal reports what is stored
        self._harm_a_segment(back=self.pick([0, 1]))
        sim.diagnose(self.other_than(owner))
        meanwhile = self.pick(["harm", "harm", "write", "write", "both", "neither"])
        if meanwhile in ("harm", "both"):
            self._harm_a_segment(back=2)
        if meanwhile in ("write", "both"):
            sim.write(owner)
        name = self.free_operator()
        if self.chance(2):
            sim.recover(name, accept="nothing")
        sim.recover(name, accept="earlier")
        sim.recover(name)

    def overtake_a_recovery(self) -> None:
        """The loss grows after `recover` has made its own diagnosis, before it has the lease."""
        sim, owner = self.sim, self.serving_owner()
        for _ in range(3):
            sim.write(owner)
        self._harm_a_segment(back=1)
        name = self.other_than(owner)
        sim.hold(name, "before acquire")
        sim.recover(name)
        if self.chance(2):
            sim.write(owner)
        else:
            self._harm_a_segment(back=2)
        self.end_lease(owner)
        sim.mend(name)
        sim.recover(name)

    def _harm_a_segment(self, back: int) -> None:
        self.pick([self.sim.damage, self.sim.damage, self.sim.delete])("segment", back=back)


RECOVERY_WEIGHTS = {
    RecoveryMoves.recover_later: 4,
    RecoveryMoves.overtake_a_recovery: 2,
    OperatorMoves.lose_a_base_above_a_late_one: 1,
    OperatorMoves.recover_at_the_owner: 1,
}


class RetentionMoves(FaultMoves):
    """Histories grow older than `retain`, and audits ask for the points that it still promises.

    Every replica's date is right and no copy is harmed, so nothing excuses a missing point.
    """

    def __init__(self, sim: Simulation, pick: Pick) -> None:
        super().__init__(sim, pick)
        self.harms, self.faults = (), self.some("cut", "crash", "jump")

    def settings(self) -> dict[str, list[float]]:
        return {"rpo": self.pick([[0], [0], [2]]), "retain": self.pick([[3], [5], [5], [3, 8]])}

    def grow(self) -> None:
        """Write and take snapshots while time passes."""
        name = self.serving_owner()
        for _ in range(self.pick([2, 3, 4])):
            self.sim.write(name)
            self._let_time_pass()
            if not self.chance(3):
                self.sim.snapshot(name)
        self.sim.audit()

    def branch(self) -> None:
        """Start a branch by a rollback or an import, write to it, and perhaps undo the rollback."""
        sim, name = self.sim, self.serving_owner()
        sim.write(name)
        self._let_time_pass()
        self.random_call(name, self.pick(["rollback", "rollback", "import_ledger"]))
        for _ in range(self.pick([1, 2])):
            self._let_time_pass()
            name = self.serving_owner()
            sim.write(name)
            sim.snapshot(name)
        sim.audit()
        if self.chance(2):
            sim.rollback(name, undo=True)
            sim.audit()
        if self.chance(3):
            self.outlast()

    def share_a_flush(self) -> None:
        """Commits of different times wait behind one upload, and go in one segment."""
        sim, name = self.sim, self.serving_owner()
        sim.hold(name, "before put segment")
        for _ in range(3):
            sim.wait(self.pick([0.25, 0.5]))
            sim.write(name)
        sim.resume(name)
        sim.audit()

    def fill_a_pack(self) -> None:
        """Some flushes of different times come to lie only in a pack."""
        self.pack_early()
        sim, name = self.sim, self.serving_owner()
        for _ in range(3):
            sim.write(name)
            sim.wait(0.25)
        sim.wait(1)
        sim.audit()

    def change_owner(self) -> None:
        """Let another replica take over, which prunes the history by its own `retain`."""
        self._let_time_pass()
        self.depose(self.owner())
        self.sim.audit()

    def outlast(self) -> None:
        """Let all of `retain` pass between two snapshots, so that the older history must go."""
        name = self.serving_owner()
        self.sim.outlast_retain(name)
        self.sim.wait(self.sim.replicas[name].retain + 1)

    def _let_time_pass(self) -> None:
        self.sim.wait(self.pick([0, 0.5, 1, 1, 2, 3]))


RETENTION_WEIGHTS = {
    RetentionMoves.grow: 3,
    RetentionMoves.branch: 5,
    RetentionMoves.share_a_flush: 3,
    RetentionMoves.fill_a_pack: 1,
    RetentionMoves.change_owner: 2,
    RetentionMoves.outlast: 2,
}
