"""Bounded model checking: the first of the shortest runs that break an invariant.

Among those runs the least is taken, comparing actions and their arguments from the first step on.
So the answer depends on the model alone, and not on the solver's version or its luck.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import z3

from models.proving import (
    Model,
    Transition,
    action,
    is_satisfiable,
    members,
    new_solver,
    parameters,
    rewrite,
    transition,
)
from models.symbolic import keys_within, terms, truth, unknown
from models.traces import Arrow


class ActionCall(NamedTuple):
    """One step of a run: an action's name and its arguments."""

    action: str
    arguments: tuple[int, ...]


def find_run(
    model: type[Model], claim: Callable, opening: Sequence[str] = (), most_steps: int = 8
) -> list[ActionCall] | None:
    """A run from the initial state after which `claim` is false, if the bounds allow one.

    It begins with the actions named in `opening`, and goes on for at most `most_steps` more.
    """
    state = unknown(model())
    cases = parameters(claim, "case")
    actions = members(model, action)
    with keys_within(model.SEARCH_DOMAIN):
        steps = {name: transition(method, state) for name, method in actions.items()}
        holds = truth(claim, state, *cases)
    any_step = _any_of(list(steps.values()), terms(state))

    solver, now, variables, choices = new_solver(), terms(model()), terms(state), []
    for depth in range(len(opening) + most_steps):
        step = steps[opening[depth]] if depth < len(opening) else any_step
        chosen = [z3.FreshInt() for _ in step.arguments]
        enabled, *now = rewrite(
            [step.enabled, *step.after], variables + step.arguments, now + chosen
        )
        solver.add(enabled)
        if depth < len(opening):
            chosen = [z3.IntVal(list(steps).index(opening[depth])), *chosen]
        if model.SEARCH_DOMAIN:
            solver.add(*(argument < model.SEARCH_DOMAIN.stop for argument in chosen[1:]))
        choices.append(chosen)
        if depth + 1 >= len(opening):
            solver.push()
            solver.add(z3.Not(*rewrite([holds], variables, now)))
            if is_satisfiable(solver):
                return _least_run(solver, steps, choices)
            solver.pop()
    return None


def _any_of(steps: list[Transition], before: list[z3.ExprRef]) -> Transition:
    """One transition for all, whose first argument says which it is."""
    which = z3.Int("which")
    after, enabled = list(before), []
    for number, step in enumerate(steps):
        is_chosen = which == number
        enabled.append(z3.And(is_chosen, step.enabled))
        for i, term in enumerate(step.after):
            if not term.eq(before[i]):
                after[i] = z3.If(is_chosen, term, after[i])
    arguments = max((step.arguments for step in steps), key=len)
    return Transition([which, *arguments], z3.Or(enabled), after)


def _least_run(
    solver: z3.Solver, steps: dict[str, Transition], choices: list[list]
) -> list[ActionCall]:
    found = solver.model()

    def pin_least(variable: z3.ArithRef) -> int:
        nonlocal found
        low = 0
        while low < (high := found.eval(variable, model_completion=True).as_long()):
            middle = (low + high) // 2
            if is_satisfiable(solver, variable <= middle):
                found = solver.model()
            else:
                low = middle + 1
        solver.add(variable == low)
        return low

    moves = []
    for which, *arguments in choices:
        name = list(steps)[pin_least(which)]
        moves.append(
            ActionCall(name, tuple(map(pin_least, arguments[: len(steps[name].arguments)])))
        )
    return moves


def replay(world, moves: Sequence[ActionCall]) -> list[Arrow]:
    """Run the actions on plain numbers, and return the arrows that describe them."""
    return [step for name, arguments in moves for step in getattr(world, name)(*arguments)]


def tour(model: type[Model]) -> list[ActionCall]:
    """The run that `model.TOUR` names. It shows that a proof's premises can all be met."""
    names = model.TOUR.split()
    if left_out := set(members(model, action)) - set(names):
        raise AssertionError(f"the tour leaves out {sorted(left_out)}")
    moves = find_run(model, lambda self: False, names, most_steps=0)
    if moves is None:
        raise AssertionError("the model has no such run")
    return moves
