"""Proving a model's invariants for runs of any length: true at the start, and kept by each action.

An invariant holds for all integers, and z3 can get lost in such quantifiers. So it never sees one.
The case to be proved is a set of arbitrary constants, and what is assumed of the state before is
only the invariants' instances at a few chosen values. That assumes less, so it is sound, and the
question is decidable. A poor choice of values can fail a proof, but never pass one.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import z3

from models.proving import (
    Model,
    Transition,
    action,
    invariant,
    is_satisfiable,
    members,
    new_solver,
    rewrite,
    transition,
)
from models.symbolic import kinds, terms, truth, unknown, value

Values = dict[str, tuple[z3.ArithRef, ...]]


class Fact:
    """A formula that is true whatever its variables are. Each variable has a kind."""

    def __init__(self, formula: z3.BoolRef, variables: list[tuple[str, z3.ArithRef]]) -> None:
        self.formula = z3.simplify(formula)
        self.variables = variables
        self._instances: dict[tuple, tuple] = {}

    def instances(self, values: Values) -> z3.BoolRef:
        choices = [values[kind] for kind, _ in self.variables]
        key = tuple(tuple(term.get_id() for term in choice) for choice in choices)
        if key not in self._instances:
            formula = self.formula
            for (_, variable), choice in zip(self.variables, choices, strict=True):
                cases = [z3.substitute(formula, (variable, term)) for term in choice]
                formula = z3.And(cases)
            # The terms are kept so that z3 does not reuse their ids.
            self._instances[key] = formula, choices
        return self._instances[key][0]


class ProofGoal(NamedTuple):
    """An invariant in two forms: `formula` to prove at an arbitrary case, and `fact` to assume."""

    name: str
    case: list[tuple[str, z3.ArithRef]]
    formula: z3.BoolRef
    fact: Fact


def prove_invariants(model: type[Model], *, only: str = "") -> None:
    """Prove that every invariant holds at the start, and is kept by every action.

    `only` limits the proof to one action, for a model that is otherwise the same as a proved one.
    """
    state = unknown(model())
    claims = [_claim(name, method, state) for name, method in members(model, invariant).items()]
    formulas = [claim.formula for claim in claims]

    start = dataclasses.replace(model(), **{n: getattr(state, n) for n in model.SETTINGS})
    for claim, goal in zip(claims, rewrite(formulas, terms(state), terms(start)), strict=True):
        if is_satisfiable(new_solver(z3.Not(goal))):
            raise AssertionError(f"{claim.name} can be false after the start")

    actions = members(model, action)
    for name, method in ({only: actions[only]} if only else actions).items():
        step, facts = _without_quantifiers(transition(method, state))
        facts += [claim.fact for claim in claims]
        arguments = list(zip(kinds(method), step.arguments, strict=True))
        for claim, goal in zip(claims, rewrite(formulas, terms(state), step.after), strict=True):
            if goal.eq(claim.formula):
                continue
            attempts = _hypotheses(claim, facts, state, claim.case + arguments)
            if all(is_satisfiable(new_solver(step.enabled, z3.Not(goal), *h)) for h in attempts):
                raise AssertionError(f"{claim.name} can be false after {name}")


def _claim(name: str, method, state) -> ProofGoal:
    sorts = kinds(method)
    case = [(kind, z3.Int(f"{kind} {sorts[:i].count(kind)}")) for i, kind in enumerate(sorts)]
    formula = truth(method, state, *(constant for _, constant in case))
    variables = [(kind, z3.FreshInt()) for kind in sorts]
    renaming = [(old, new) for (_, old), (_, new) in zip(case, variables, strict=True)]
    return ProofGoal(name, case, formula, Fact(z3.substitute(formula, *renaming), variables))


def _hypotheses(claim: ProofGoal, facts: list[Fact], state, at_hand) -> Iterator[list[z3.BoolRef]]:
    """Yield ever larger sets of instances to assume, since most steps need only a few."""
    yield [claim.formula]
    values: Values = defaultdict(tuple)
    for kind, term in at_hand:
        values[kind] += (term,)
    yield [fact.instances(values) for fact in facts]

    def instantiation_hints(kind):
        def of(world, *symbols):
            return world.instantiation_hints(
                kind, defaultdict(tuple, zip(values, symbols, strict=True))
            )

        return value(of, state, *values.values())

    wanted = {kind for fact in facts for kind, _ in fact.variables}
    more = {kind: values.get(kind, ()) + instantiation_hints(kind) for kind in sorted(wanted)}
    yield [fact.instances(more) for fact in facts]


def _without_quantifiers(step: Transition) -> tuple[Transition, list[Fact]]:
    """The step with a flag for each `for all` in it, and the facts that those flags imply."""
    quantifiers, flags, facts, seen, pending = [], [], [], set(), [step.enabled]
    while pending:
        part = pending.pop()
        if part.get_id() in seen or not z3.is_bool(part):
            continue
        seen.add(part.get_id())
        if not z3.is_quantifier(part):
            pending += part.children()
            continue
        flag = z3.FreshBool()
        variables = [(part.var_name(i).split()[0], z3.FreshInt()) for i in range(part.num_vars())]
        body = z3.substitute_vars(part.body(), *(variable for _, variable in reversed(variables)))
        quantifiers.append(part)
        flags.append(flag)
        facts.append(Fact(z3.Implies(flag, body), variables))
    enabled, *after = rewrite([step.enabled, *step.after], quantifiers, flags)
    return Transition(step.arguments, enabled, after), facts
