"""Dangerous settings of a store, which `tenure check` reports and no conformance check can see."""

from typing import NamedTuple, Protocol, runtime_checkable


class Hazard(NamedTuple):
    """One dangerous setting. `text` names it, says what can follow, and says how to fix it.

    If it `voids` one of tenure's guarantees, `tenure check` fails. Otherwise it is a warning.
    """

    text: str
    voids: bool = True


@runtime_checkable
class Inspectable(Protocol):
    """A store that can look for hazards in its own settings."""

    def hazards(self) -> list[Hazard]: ...
