"""Models that are written as plain Python, and the calls to z3 that all proofs go through.

A model is a dataclass whose defaults are its initial state. An `@action` takes natural numbers,
changes the state, and yields the arrows that describe it; `require` says when it can happen. An
`@invariant` must hold for all integers that it is given. The same methods run on z3 terms in a
proof, and on numbers in a replay or a check of a trace.
"""

from collections.abc import Callable
from typing import ClassVar, NamedTuple

import z3

from models.symbolic import ExecutionPath, explore, kinds, merge, terms

_TIMEOUT_MS = 60_000


class NotEnabledError(Exception):
    """The model has no such step in this state."""


class UndecidedError(AssertionError):
    """z3 answered `unknown`, which proves nothing either way."""


class Model:
    """The base class of the models, with the settings that guide a proof or a search."""

    SETTINGS: ClassVar[tuple[str, ...]] = ()
    """Fields that a proof lets start with any value."""

    SEARCH_DOMAIN: ClassVar[range] = range(0)
    """If there are tables: the arguments and keys that a search tries. No proof uses it."""

    TOUR: ClassVar[str]
    """The actions of one run that uses them all, which shows that the model is not vacuous."""

    def instantiation_hints(self, kind: str, at_hand: dict[str, tuple]) -> tuple:
        """More values of this kind at which a proof may need to assume the invariants."""
        return ()


def require(condition: object, reason: str = "") -> None:
    if not condition:
        raise NotEnabledError(reason)


def action(method):
    method.role = action
    return method


def invariant(method):
    method.role = invariant
    return method


def members(model: type[Model], role: Callable) -> dict[str, Callable]:
    """A model's actions or its invariants, in the order in which they are written."""
    names = [name for base in reversed(model.__mro__) for name in vars(base)]
    found = {name: getattr(model, name, None) for name in names}
    return {name: member for name, member in found.items() if getattr(member, "role", 0) is role}


def parameters(method: Callable, prefix: str) -> list[z3.ArithRef]:
    return [z3.Int(f"{prefix} {i}") for i in range(len(kinds(method)))]


def new_solver(*facts: z3.BoolRef) -> z3.Solver:
    solver = z3.SimpleSolver()
    solver.set(timeout=_TIMEOUT_MS, relevancy=0)  # that filter only costs time without quantifiers
    solver.add(*facts)
    return solver


def is_satisfiable(solver: z3.Solver, *assumptions: z3.BoolRef) -> bool:
    answer = solver.check(*assumptions)
    if answer == z3.unknown:
        raise UndecidedError(solver.reason_unknown())
    return answer == z3.sat


def prove(claim: z3.BoolRef, *premises: z3.BoolRef) -> None:
    """Fail unless the premises can hold together, and `claim` holds whenever they do."""
    if not is_satisfiable(new_solver(*premises)):
        raise AssertionError("the premises contradict one another")
    solver = new_solver(*premises, z3.Not(claim))
    if is_satisfiable(solver):
        raise AssertionError(f"the claim is false for {solver.model()}")


def rewrite(formulas: list[z3.ExprRef], old: list[z3.ExprRef], new: list[z3.ExprRef]) -> list:
    """Substitute in many formulas at the price of one."""
    bundle = z3.Function("bundle", *(formula.sort() for formula in formulas), z3.BoolSort())
    return z3.substitute(bundle(*formulas), *zip(old, new, strict=True)).children()


class Transition(NamedTuple):
    """An action as formulas over the state before it."""

    arguments: list[z3.ArithRef]
    enabled: z3.BoolRef
    after: list[z3.ExprRef]


def transition(method: Callable, state) -> Transition:
    def run(world, *arguments):
        try:
            list(method(world, *arguments))
        except NotEnabledError:
            return None
        return world

    arguments = parameters(method, "argument")
    paths = [path for path in explore(run, state, *arguments) if path.result is not None]
    enabled = z3.And(z3.Or([path.condition for path in paths]), *(a >= 0 for a in arguments))
    *others, last = paths or [ExecutionPath(enabled, state)]
    return Transition(arguments, enabled, terms(merge(others, last.result)))
