"""What goes wrong without each guard, as found by the solver."""

from models import lease_fence, lease_row, protocol_removals
from models.removal import counterexample
from models.traces import Counterexample

REMOVALS = [*lease_row.REMOVALS, *lease_fence.REMOVALS, *protocol_removals.REMOVALS]


def counterexamples() -> list[Counterexample]:
    return [counterexample(removal) for removal in REMOVALS]
