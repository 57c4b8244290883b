"""The bounds of one exploration."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from tenure.copies.names import ObjectName

KEY, OLD_KEY = bytes(range(32)), bytes(32)

_BEYOND_THE_MODEL = "import", "replace", "rollback", "recover", "rekey"


@dataclass(frozen=True)
class Scenario:
    name: str
    scripts: Mapping[str, str]
    """By replica. client.py has the words. The replica named "old" has only the old key."""
    faults: int = 0
    """How many calls may get no answer. A call's immediate retry may then fail too."""
    damage: bool = False
    """Whether any one stored object may be damaged, at any moment."""
    last_runs_alone: bool = False
    """The last replica starts at any moment, and the others then wait until its script ends."""
    rpo: float = 0
    retain: float = 0
    refusals: tuple[type[Exception], ...] = ()
    """Errors that the scripts give cause for, beyond those of a lost lease or a failed call."""
    constants: Mapping[str, int] = field(default_factory=dict)
    """Shipped thresholds that are lowered, so that a short script reaches them."""
    must_store: Callable[[ObjectName], bool] | None = None
    """What those thresholds are lowered for. Some state must have such a copy."""
    checks: tuple[str, ...] = ()
    """The requirements in spec/ that it bears on."""

    def is_within_model(self) -> bool:
        """Whether z3's model must have every step."""
        scripts = " ".join(self.scripts.values())
        return not self.damage and not any(verb in scripts for verb in _BEYOND_THE_MODEL)

    def settings_of(self, replica: str) -> dict:
        keys = [OLD_KEY] if replica == "old" else [KEY, OLD_KEY]
        return {"key": keys, "rpo": self.rpo, "retain": self.retain}
