"""Checks that listed survivors still survive, many at once.

Each would need a run of all its tests. If two hide each other, a mutant stays listed that some test
could catch. No unlisted mutant is tried this way, so none can be missed.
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
) -> list[tuple[M, RunResult]]:
    """`run` the whole group. If a test fails, find the mutants that fail it, and retry the rest."""
    if not group:
        return []
    result = run(group, checks)
    if result.verdict in (RunVerdict.FAILED, RunVerdict.HUNG):
        catcher = [check for check in checks if check.nodeid == result.test]
        alone = [(mutant, run([mutant], catcher)) for mutant in group]
        if caught := [each for each in alone if each[1].verdict != RunVerdict.PASSED]:
            rest = [mutant for mutant, result in alone if result.verdict == RunVerdict.PASSED]
            return caught + try_together(run, checks, rest)
        result = RunResult(
            RunVerdict.ERROR, result.test, "fails only on several survivors together"
        )
    return [(mutant, result) for mutant in group]
