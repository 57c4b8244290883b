"""The symbolic executor agrees with Python, and the prover and the search can say no."""

import copy
import inspect
from dataclasses import dataclass
from itertools import product

import pytest
import z3
from hypothesis import given
from hypothesis import strategies as st

from models import proving
from models.counterexamples import REMOVALS
from models.hypothesis_settings import quick
from models.induction import prove_invariants
from models.proving import Model, NotEnabledError, UndecidedError, action, invariant, require
from models.removal import Edit, Removal, counterexample, edited
from models.search import ActionCall, find_run, replay, tour
from models.symbolic import equal, explore, keys_within, kinds, map_leaves, terms, truth, unknown
from models.traces import Arrow
from tenure.copies import plan
from tenure.lease import rules
from tenure.lease.rules import Holder, LeaseRecord, Position, Refusal

# Few values, so that equal ones and boundaries come up all the time.
SMALL = st.integers(0, 2)
OPTIONAL = st.none() | SMALL
POSITIONS = st.builds(Position, SMALL, SMALL)
ARGUMENTS = {
    "lease": st.builds(LeaseRecord, SMALL, OPTIONAL, OPTIONAL, SMALL, SMALL, POSITIONS),
    "holder": st.builds(Holder, SMALL, SMALL),
    **dict.fromkeys(["watermark", "segment", "snapshot", "head"], POSITIONS),
    "address": OPTIONAL,
}
RULES = [
    "has_expired",
    "is_held_by",
    "exists",
    "acquire",
    "renew",
    "release",
    "mark_forgotten",
    "fence_deadline",
    "is_inside_fence",
]
PLANS = ["is_forgotten", "is_covered", "is_earlier", "is_unreported", "ends_before_watermark"]
MODELS = list(dict.fromkeys(removal.model for removal in REMOVALS))


def is_valid(formula):
    simple = z3.simplify(formula)
    return z3.is_true(simple) or not proving.is_satisfiable(proving.new_solver(z3.Not(simple)))


def agrees(function, variables, paths, values):
    """Whether exactly one path is taken for `values`, and it gives what Python gives."""

    def at_values(formulas):
        return proving.rewrite(formulas, terms(variables), terms(values))

    conditions = at_values([path.condition for path in paths])
    [taken] = [p for p, c in zip(paths, conditions, strict=True) if z3.is_true(z3.simplify(c))]
    expected = function(*values)
    if isinstance(expected, Refusal) or isinstance(taken.result, Refusal):
        return taken.result is expected
    return is_valid(*at_values([equal(taken.result, expected)]))


@pytest.mark.parametrize("name", RULES + PLANS)
def test_a_shipped_function_gives_the_same_on_symbols_as_on_numbers(name):
    function = getattr(rules if name in RULES else plan, name)
    names = inspect.signature(function).parameters
    explored = []

    @quick(max_examples=40)
    @given(st.tuples(*(ARGUMENTS.get(name, SMALL) for name in names)))
    def check(values):
        if not explored:
            variables = unknown(values)
            explored.extend([variables, explore(function, *variables)])
        assert agrees(function, *explored, values)

    check()


def test_the_comparison_notices_what_the_executor_cannot_see():
    def is_free(owner):
        return owner is None

    variables = (z3.Int("owner"),)
    assert not agrees(is_free, variables, explore(is_free, *variables), (None,))


@pytest.mark.parametrize("model", MODELS)
def test_a_model_does_the_same_on_symbols_as_on_numbers(model):
    state, actions = unknown(model()), proving.members(model, action)
    with keys_within(model.SEARCH_DOMAIN):
        steps = {name: proving.transition(method, state) for name, method in actions.items()}
    moves = tour(model)

    def after(move, world):
        step = steps[move.action]
        old, new = terms(state) + step.arguments, terms((world, move.arguments))
        enabled, *fields = proving.rewrite([step.enabled, *step.after], old, new)
        world = copy.deepcopy(world)
        try:
            replay(world, [move])
        except NotEnabledError:
            assert is_valid(z3.Not(enabled)), move
        else:
            assert is_valid(z3.And(enabled, equal(tuple(fields), tuple(terms(world))))), move
            return world

    worlds = [model()]
    for move in moves:
        worlds.append(after(move, worlds[-1]))

    for name, holds in proving.members(model, invariant).items():
        for case in product(range(4), repeat=len(kinds(holds))):
            assert all(holds(world, *case) for world in worlds), (name, case)

    @quick(max_examples=60)
    @given(st.integers(0, len(moves)), st.sampled_from(list(actions)), st.tuples(*[SMALL] * 5))
    def check(stop, name, arguments):
        after(ActionCall(name, arguments[: len(steps[name].arguments)]), worlds[stop])

    check()


def test_what_has_no_meaning_on_a_symbol_raises():
    for misuse in (lambda x: {x}, lambda x: range(x), lambda x: x == "text", lambda x: x // 2):
        with pytest.raises(TypeError):
            explore(misuse, z3.Int("x"))


def test_a_loop_on_a_symbol_is_refused():
    def count_down(x):
        while x > 0:
            x -= 1

    with pytest.raises(RecursionError):
        explore(count_down, z3.Int("x"))


def test_shapes_that_differ_are_refused():
    with pytest.raises(ValueError, match="zip"):
        map_leaves(max, (1, 2), (1,))


def test_a_false_claim_and_a_vacuous_one_both_fail():
    x = z3.Int("x")
    proving.prove(truth(lambda x: 1 + x > 1, x), x > 0)
    with pytest.raises(AssertionError, match="false"):
        proving.prove(x > 1, x > 0)
    with pytest.raises(AssertionError, match="contradict"):
        proving.prove(x > 1, x > 0, x < 0)


def test_unknown_is_a_failure():
    x, y, z = z3.Ints("x y z")
    solver = proving.new_solver(x * x * x + y * y * y + z * z * z == 33)
    solver.set(rlimit=1)
    with pytest.raises(UndecidedError):
        proving.is_satisfiable(solver)


@dataclass
class Jar(Model):
    TOUR = "add"

    beans: int = 0

    @action
    def add(self, beans):
        require(beans <= 3)
        require(self.beans + beans <= 6)
        self.beans += beans
        yield Arrow("hand", "jar", f"{beans} beans")

    @invariant
    def never_overflows(self):
        return self.beans <= 6


def overflow(old):
    return Removal("lid", "JAR-1", Edit(Jar, "add", old, "True"), Jar, "never_overflows", "Spilt.")


def test_induction_fails_on_a_step_that_breaks_an_invariant():
    prove_invariants(Jar)
    edit = overflow("self.beans + beans <= 6").edit
    with edited(edit), pytest.raises(AssertionError, match="after add"):
        prove_invariants(Jar)


def test_induction_fails_on_a_start_that_breaks_an_invariant(monkeypatch):
    monkeypatch.setattr(Jar, "SETTINGS", ("beans",))
    with pytest.raises(AssertionError, match="after the start"):
        prove_invariants(Jar)


def test_a_counterexample_is_the_least_of_the_shortest():
    found = counterexample(overflow("self.beans + beans <= 6"))
    assert [step.text for step in found.steps] == ["1 beans", "3 beans", "3 beans"]


def test_a_guard_that_is_not_needed_has_no_counterexample():
    with pytest.raises(AssertionError, match="nothing goes wrong"):
        counterexample(overflow("beans <= 3"))
    assert find_run(Jar, Jar.never_overflows) is None


def test_an_edit_that_no_longer_applies_is_an_error():
    with pytest.raises(LookupError):
        counterexample(overflow("beans <= 4"))
