"""Runs each mutant of order against the checks that must catch it.

The check that caught the mutant last time runs first. If that passes, every check that reaches the
mutant's statement is run.
"""

import builtins
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import groupby

import pytest

from mutation.order.mutants import Mutant, broken_together, probed_text
from mutation.session import VIRTUAL_TIME_TESTS, BaselineRun, in_parallel, run_baseline
from mutation.source import apply
from mutation.together import disjoint_groups, try_together
from mutation.verdict import RunResult, RunVerdict, run_mutant

MODELS = (
    "models/test_exploration.py::test_no_interleaving_breaks_a_promise_or_leaves_the_model",
    "models/test_lease_machine.py",
    "models/test_races.py",
    "models/test_simulation.py",
    "models/test_steps.py",
)
"""The checks in models/ that run the shipped router or holder."""
TESTS = (
    "tests/lease",
    "tests/ledger",
    "tests/copies",
    "tests/router",
    "tests/operations",
    "tests/remote",
)

_PROBE = "_reached"
_USUAL_S = 1


def try_mutants(
    mutants: list[Mutant],
    suites: Mapping[str, tuple[str, ...]],
    catchers: Mapping[str, str],
    tests: list[pytest.Item],
) -> dict[str, RunResult]:
    """Return each mutant's result by name. `suites` has the paths of each mutant's checks."""
    by_id = {test.nodeid: test for test in tests if _is_quick(test)}
    known = {
        mutant.name: by_id[catcher]
        for mutant in mutants
        if (catcher := catchers.get(mutant.name)) in by_id
        and catcher.startswith(suites[mutant.name])
    }
    baseline = run_baseline([test for test in tests if test in known.values()])
    hinted = [mutant for mutant in mutants if mutant.name in known]
    first = in_parallel(lambda mutant: try_one(mutant, [known[mutant.name]], baseline), hinted)
    results = {mutant.name: result for mutant, result in zip(hinted, first, strict=True)}

    passed = RunResult(RunVerdict.PASSED)
    if rest := [mutant for mutant in mutants if results.get(mutant.name, passed) == passed]:
        paths = tuple({path for mutant in rest for path in suites[mutant.name]})
        checks = [test for test in by_id.values() if test.nodeid.startswith(paths)]
        search = partial(_search, suites, checks, run_baseline(checks, partial(probe, rest)))
        for found in in_parallel(search, list(by_function(rest))):
            results |= found
    return results


def try_survivors(mutants: list[Mutant], tests: list[pytest.Item]) -> dict[str, RunResult]:
    """Check that the listed survivors still survive, and return each result by name."""
    checks = [test for test in tests if test.nodeid.startswith(TESTS) and _is_quick(test)]
    groups = list(disjoint_groups(mutants, lambda mutant: mutant.statements))
    found = in_parallel(partial(_try_group, checks), groups)
    return {name: result for results in found for name, result in results.items()}


def _try_group(checks: list[pytest.Item], group: list[Mutant]) -> dict[str, RunResult]:
    def run(mutants: list[Mutant], tests: Sequence[pytest.Item]) -> RunResult:
        def mutate() -> None:
            for siblings in by_function(mutants):
                apply(siblings[0].definition, broken_together(siblings))

        return run_mutant(tests, mutate, {test.nodeid: _USUAL_S for test in tests})

    results = try_together(run, checks, group, must_combine=True)
    return {mutant.name: result for mutant, result in results}


def try_one(
    mutant: Mutant, checks: list[pytest.Item], baseline: Mapping[str, BaselineRun]
) -> RunResult:
    mutate = partial(apply, mutant.definition, mutant.broken_text())
    seconds = {check.nodeid: baseline[check.nodeid].seconds for check in checks}
    return run_mutant(checks, mutate, seconds, VIRTUAL_TIME_TESTS)


def by_function(mutants: list[Mutant]) -> Iterator[list[Mutant]]:
    return (list(group) for _, group in groupby(mutants, lambda mutant: mutant.definition))


def probe(mutants: list[Mutant], reached: set[str]) -> None:
    """From now on, add a mutant's name to `reached` whenever the shipped code passes its place."""
    setattr(builtins, _PROBE, reached.add)
    for group in by_function(mutants):
        apply(group[0].definition, probed_text(group, _PROBE))


def _is_quick(test: pytest.Item) -> bool:
    return not (test.get_closest_marker("slow") or test.get_closest_marker("realtime"))


def _search(
    suites: Mapping[str, tuple[str, ...]],
    checks: list[pytest.Item],
    baseline: Mapping[str, BaselineRun],
    siblings: list[Mutant],
) -> dict[str, RunResult]:
    """Try one function's mutants. The checks that caught its others go first, then the quickest."""
    results, catches = {}, Counter()
    for mutant in siblings:
        reaching = [
            check
            for check in checks
            if check.nodeid.startswith(suites[mutant.name])
            and mutant.name in baseline[check.nodeid].seen
        ]
        reaching.sort(key=lambda check: (-catches[check.nodeid], baseline[check.nodeid].seconds))
        results[mutant.name] = result = try_one(mutant, reaching, baseline)
        catches[result.test] += 1
    return results
