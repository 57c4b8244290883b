"""Runs in which histories grow older than `retain`, and an audit asks for what is still owed."""

from models.simulation.moves import Moves
from models.simulation.player import Pick
from models.simulation.system import Simulation


class Ageing(Moves):
    """Every calendar is right and no copy comes to harm, so nothing is excused."""

    def __init__(self, sim: Simulation, pick: Pick) -> None:
        super().__init__(sim, pick)
        self._harms, self._faults = (), self._some("cut", "crash", "jump")

    def settings(self) -> dict[str, list[float]]:
        return {"rpo": self.pick([[0], [0], [2]]), "retain": self.pick([[3], [5], [5], [3, 8]])}

    def grow(self) -> None:
        name = self._server()
        for _ in range(self.pick([2, 3, 4])):
            self.sim.write(name)
            self._let_time_pass()
            if not self._chance(3):
                self.sim.snapshot(name)
        self.sim.audit()

    def branch(self) -> None:
        """A rollback or an import, a life after it, and perhaps its undoing."""
        sim, name = self.sim, self._server()
        sim.write(name)
        self._let_time_pass()
        self._call(name, self.pick(["rollback", "rollback", "import_ledger"]))
        for _ in range(self.pick([1, 2])):
            self._let_time_pass()
            name = self._server()
            sim.write(name)
            sim.snapshot(name)
        sim.audit()
        if self._chance(2):
            sim.rollback(name, undo=True)
            sim.audit()
        if self._chance(3):
            self.outlast()

    def share_a_flush(self) -> None:
        """Commits of different times wait behind one upload, and go in one segment."""
        sim, name = self.sim, self._server()
        sim.hold(name, "before put segment")
        for _ in range(3):
            sim.wait(self.pick([0.25, 0.5]))
            sim.write(name)
        sim.resume(name)
        sim.audit()

    def move_on(self) -> None:
        """The next owner trims the history too, by its own `retain`."""
        self._let_time_pass()
        self._oust(self._owner())
        self.sim.audit()

    def outlast(self) -> None:
        name = self._server()
        self.sim.outlast_retain(name)
        self.sim.wait(self.sim.replicas[name].retain + 1)

    def _let_time_pass(self) -> None:
        self.sim.wait(self.pick([0, 0.5, 1, 1, 2, 3]))


WEIGHTS = {
    Ageing.grow: 3,
    Ageing.branch: 5,
    Ageing.share_a_flush: 3,
    Ageing.move_on: 2,
    Ageing.outlast: 2,
}
