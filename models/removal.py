"""Taking a guard out of a function's source text, and finding what then goes wrong."""

import inspect
from contextlib import ExitStack
from itertools import product
from pathlib import Path
from typing import NamedTuple

import pytest

from models.proving import Model, parameters
from models.search import find_run, replay
from models.traces import Counterexample
from mutation.source import apply, find, replaced


class Edit(NamedTuple):
    """A change to one function of a shipped module, or to one method of a model."""

    home: object
    function: str
    old: str
    new: str


def edited(edit: Edit) -> ExitStack:
    """Apply the edit in this process, until the result is closed."""
    function = inspect.unwrap(getattr(edit.home, edit.function))
    definition = find(function.__qualname__, edit.old, Path(inspect.getfile(function)))
    return apply(definition, replaced(definition.text, edit.old, edit.new))


class Removal(NamedTuple):
    """A guard, the edit that takes it away, and the invariant that must then break.

    `opening` names the first actions of a run that is too long for a blind search.
    """

    guard: str
    requirement: str
    edit: Edit
    model: type[Model]
    broken: str
    violation: str
    opening: str = ""


def counterexample(removal: Removal) -> Counterexample:
    """Have the solver find a run that breaks the invariant, and confirm it on plain numbers."""
    model = removal.model
    claim = getattr(model, removal.broken)
    with edited(removal.edit):
        moves = find_run(model, claim, removal.opening.split())
        if moves is None:
            raise AssertionError(f"nothing goes wrong without: {removal.guard}")
        world = model()
        steps = replay(world, moves)
        cases = product(model.SEARCH_DOMAIN, repeat=len(parameters(claim, "case")))
        if all(claim(world, *case) for case in cases):
            raise AssertionError(f"the solver's run is harmless when replayed: {moves}")
    return Counterexample(removal.guard, removal.requirement, removal.violation, steps)


def cases(removals: list[Removal]) -> list:
    """One pytest case for each, named for its guard and tagged with its requirement."""
    return [pytest.param(r, id=r.guard, marks=pytest.mark.spec(r.requirement)) for r in removals]
