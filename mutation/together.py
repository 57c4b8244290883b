"""Checks that listed survivors still survive, many at once.

Each would need a run of all its tests. If two hide each other, a mutant stays listed that some test
could catch. A survivor that is not listed cannot be missed.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import TypeVar

import pytest

from mutation.verdict import RunResult, RunVerdict

M = TypeVar("M")


def disjoint_groups(
    mutants: list[M], places: Callable[[M], Iterable[Hashable]]
) -> Iterator[list[M]]:
    """Split the mutants into groups, within which no two change the same place."""
    while mutants:
        group, rest, taken = [], [], set()
        for mutant in mutants:
            if taken.isdisjoint(places(mutant)):
                group.append(mutant)
                taken.update(places(mutant))
            else:
                rest.append(mutant)
        yield group
        mutants = rest


def try_together(
    run: Callable[[list[M], Sequence[pytest.Item]], RunResult],
    checks: Sequence[pytest.Item],
    group: list[M],
    *,
    must_combine: bool = False,
) -> list[tuple[M, RunResult]]:
    """`run` the whole group. If a test fails, each mutant meets it alone, and the rest go on.

    With `must_combine`, a test that fails only on several mutants together is an error.
    """
    results = []
    while group and checks:
        result = run(group, checks)
        if result.verdict not in (RunVerdict.FAILED, RunVerdict.HUNG):
            return results + [(mutant, result) for mutant in group]
        failed = [check.nodeid for check in checks].index(result.test)
        alone = [(mutant, run([mutant], [checks[failed]])) for mutant in group]
        if must_combine and all(each.verdict == RunVerdict.PASSED for _, each in alone):
            error = RunResult(RunVerdict.ERROR, result.test, "fails only on several together")
            return results + [(mutant, error) for mutant in group]
        results += [each for each in alone if each[1].verdict != RunVerdict.PASSED]
        group = [mutant for mutant, result in alone if result.verdict == RunVerdict.PASSED]
        checks = checks[failed if must_combine else failed + 1 :]
    return results + [(mutant, RunResult(RunVerdict.PASSED)) for mutant in group]
