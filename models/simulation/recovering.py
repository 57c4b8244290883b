"""Runs in which time passes between a diagnosis and the recovery that is given it."""

from models.simulation.operating import Operating
from models.simulation.player import Pick
from models.simulation.system import Simulation


class Recovering(Operating):
    """Each move ends with a tenant that opens, so that the next starts from a known loss."""

    def __init__(self, sim: Simulation, pick: Pick) -> None:
        super().__init__(sim, pick)
        self._harms, self._faults = (), self._some("crash", "jump")

    def settings(self) -> dict[str, list[float]]:
        return {"retain": self.pick([[0], [86_400]])}

    def recover_later(self) -> None:
        """Meanwhile the owner writes on, or more harm comes, or both, or neither."""
        sim, owner = self.sim, self._server()
        for _ in range(self.pick([3, 4])):
            sim.write(owner)
        sim.wait(2)  # a renewal reports what is stored
        self._harm_a_segment(back=self.pick([0, 1]))
        sim.diagnose(self._other(owner))
        meanwhile = self.pick(["harm", "harm", "write", "write", "both", "neither"])
        if meanwhile in ("harm", "both"):
            self._harm_a_segment(back=2)
        if meanwhile in ("write", "both"):
            sim.write(owner)
        name = self._operator()
        if self._chance(2):
            sim.recover(name, accept="nothing")
        sim.recover(name, accept="earlier")
        sim.recover(name)

    def overtake_a_recovery(self) -> None:
        """The loss grows after `recover` has looked for itself, and before it has the lease."""
        sim, owner = self.sim, self._server()
        for _ in range(3):
            sim.write(owner)
        self._harm_a_segment(back=1)
        name = self._other(owner)
        sim.hold(name, "before acquire")
        sim.recover(name)
        if self._chance(2):
            sim.write(owner)
        else:
            self._harm_a_segment(back=2)
        self._end_lease(owner)
        sim.mend(name)
        sim.recover(name)

    def _harm_a_segment(self, back: int) -> None:
        self.pick([self.sim.damage, self.sim.damage, self.sim.delete])("segment", back=back)


WEIGHTS = {
    Recovering.recover_later: 4,
    Recovering.overtake_a_recovery: 2,
    Operating.lose_a_base_above_a_stray: 1,
    Operating.recover_at_the_owner: 1,
}
