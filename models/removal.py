"""Taking a guard out of a function's source text, and finding what then goes wrong."""

import ast
import inspect
import textwrap
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import product
from typing import NamedTuple
from unittest import mock

import pytest

from models.proving import Model, parameters
from models.search import find_run, replay
from models.story import Story


class Edit(NamedTuple):
    """A change to one function of a shipped module, or to one method of a model."""

    home: object
    function: str
    old: str
    new: str


@contextmanager
def edited(edit: Edit) -> Iterator[Callable]:
    original = getattr(edit.home, edit.function)
    source = textwrap.dedent(inspect.getsource(original))
    if source.count(edit.old) != 1:
        raise LookupError(f"{edit.old!r} must occur exactly once in {edit.function}")
    tree = ast.parse(source.replace(edit.old, edit.new))
    tree.body[0].decorator_list = []  # under mutmut, one of them would call the original
    made = {}
    exec(
        compile(tree, f"<edited {edit.function}>", "exec"), vars(inspect.getmodule(original)), made
    )
    function = made[edit.function]
    function.role = getattr(original, "role", None)
    with mock.patch.object(edit.home, edit.function, function):
        yield function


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


def counterexample(removal: Removal) -> Story:
    """The solver's run, told by replaying it on plain numbers."""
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
    return Story(removal.guard, removal.requirement, removal.violation, steps)


def cases(removals: list[Removal]) -> list:
    """One pytest case for each, named for its guard and tagged with its requirement."""
    return [pytest.param(r, id=r.guard, marks=pytest.mark.spec(r.requirement)) for r in removals]
