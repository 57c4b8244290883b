"""Settings of a store that no conformance check can see."""

from typing import NamedTuple, Protocol, runtime_checkable


class Hazard(NamedTuple):
    """A setting, what follows from it and the way out. Unless it `voids` a promise, a warning."""

    text: str
    voids: bool = True


@runtime_checkable
class Inspectable(Protocol):
    def hazards(self) -> list[Hazard]: ...
