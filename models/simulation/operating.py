"""Runs in which operators are at work too: their verbs join every move, and have their own."""

from models.defaults import TTL
from models.simulation import moves
from models.simulation.moves import Moves
from models.simulation.player import NAMES, OPERATOR_CALLS, Pick
from models.simulation.system import Simulation


class Operating(Moves):
    def __init__(self, sim: Simulation, pick: Pick) -> None:
        super().__init__(sim, pick)
        self._focus = pick(list(OPERATOR_CALLS))
        self._verbs += [self._focus, *self._some(*OPERATOR_CALLS)]
        for name in self._some(*NAMES):
            sim.prefer_the_new_key(name)

    def operate(self) -> None:
        """An operator's call, with nothing in its way."""
        self.work()
        verb = self.pick([self._focus, *OPERATOR_CALLS])
        name = self._owner() if verb == "compact" or self._chance(2) else self._operator()
        for _ in range(self.pick([1, 2])):
            self._call(name, verb)

    def roll_back_beside_a_prune(self) -> None:
        """A deposed owner deletes the history that a rollback is about to go on from."""
        sim, owner = self.sim, self._server()
        for _ in range(2):
            sim.write(owner)
            sim.snapshot(owner)
        sim.write(owner)
        sim.hold(owner, self.pick(["after read", "before delete"]), skip=self.pick([0, 1]))
        self._call(owner, self.pick(["snapshot", "compact"]))
        sim.jump_store_clock(TTL)
        other = self._other(owner)
        sim.hold(other, self.pick(["before put base", "after acquire", "after list"]))
        sim.rollback(other, back=self.pick([2, 1, 3]))
        if self._chance(2):  # between its listing under the lease and its restore
            sim.hold(other, "after list")
            sim.resume(other)
        self._free(owner)
        self._free(other)

    def mend_harm(self) -> None:
        """Harm, and then a recovery that may itself be interrupted."""
        self._harms = self._harms or ("damage", "delete", "roll_back")
        self.harm()
        name = self._operator()
        if self._chance(2):
            self._hold_in(name, "recover")
        self.sim.recover(name)
        if self._chance(3):
            self._oust(name)
        self._free(name)

    def lose_a_base_above_a_stray(self) -> None:
        """A deposed opener's base lands late, and then its successor's base is harmed."""
        sim = self.sim
        self.work()
        verb = self.pick(["import_ledger", "import_ledger", "rollback", "open"])
        stalled = "base" if verb == "open" else self.pick(["snapshot", "snapshot", "base"])
        late = self._begin_and_hold(verb, f"before put {stalled}")
        sim.jump_store_clock(TTL)
        self._revive(successor := self._other(late))
        sim.open(successor)
        self._call(successor, self.pick(["read", "read", "write"]))
        sim.resume(late)
        sim.release(successor)
        self.pick([sim.damage, sim.damage, sim.delete])("base")
        sim.recover(self._operator())

    def recover_at_the_owner(self) -> None:
        """The copies are harmed while the live ledger is whole."""
        sim, owner = self.sim, self._server()
        for _ in range(2):
            sim.write(owner)
        self.pick([sim.damage, sim.delete])(self.pick(["segment", "segment", "base"]))
        if self._chance(3):
            self._hold_in(owner, "recover")
        sim.recover(owner)
        self._free(owner)

    def _operator(self) -> str:
        """A replica that can have the lease."""
        owner = self._owner()
        self._end_lease(owner)
        self._revive(name := self._other(owner))
        return name


WEIGHTS = moves.WEIGHTS | {
    Operating.operate: 8,
    Operating.roll_back_beside_a_prune: 3,
    Operating.mend_harm: 3,
    Operating.lose_a_base_above_a_stray: 2,
    Operating.recover_at_the_owner: 2,
}
