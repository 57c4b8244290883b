"""The results of the mutants of order: the counts, and every mutant that is not accounted for."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import pytest

from mutation.catchers import last_catchers
from mutation.order.excuses import SURVIVES, Excuse, excuses
from mutation.order.mutants import Mutant, all_mutants
from mutation.order.trial import MODELS, TESTS, try_mutants, try_survivors
from mutation.verdict import RunResult, RunVerdict

COLUMNS = BY_MODELS, BY_TESTS, HUNG, LISTED, MISSED = "models", "tests", "hung", "listed", "MISSED"


class OrderReport(NamedTuple):
    """The counts and problems of one run, and the check that caught each mutant."""

    counts: dict[str, Counter[str]]
    """By file, and then by column."""
    problems: list[str]
    catchers: dict[str, str]

    def table(self) -> str:
        rows = {**self.counts, "all": sum(self.counts.values(), Counter())}
        lines = [("mutants of order", *COLUMNS)]
        lines += ((path, *(row[column] for column in COLUMNS)) for path, row in rows.items())
        return "\n".join("{:28} {:>8} {:>8} {:>8} {:>8} {:>8}".format(*line) for line in lines)


def run(mutants: list[Mutant], tests: list[pytest.Item]) -> OrderReport:
    listed = excuses([mutant.name for mutant in all_mutants()])
    names = {name for name, excuse in listed.items() if excuse.kind == SURVIVES}
    survivors = [mutant for mutant in mutants if mutant.name in names]
    others = [mutant for mutant in mutants if mutant.name not in names]
    suites = {mutant.name: TESTS if mutant.name in listed else MODELS for mutant in others}
    results = try_mutants(others, suites, last_catchers(), tests) | try_survivors(survivors, tests)
    return account(mutants, listed, results)


def account(
    mutants: list[Mutant], listed: Mapping[str, Excuse], results: Mapping[str, RunResult]
) -> OrderReport:
    report = OrderReport(defaultdict(Counter), [], {})
    for mutant in mutants:
        result = results[mutant.name]
        if problem := _problem(result, listed.get(mutant.name)):
            column = MISSED
            report.problems.append(f"{mutant.name}\n    {problem}")
        elif result.verdict == RunVerdict.PASSED:
            column = LISTED
        else:
            caught = BY_TESTS if mutant.name in listed else BY_MODELS
            column = HUNG if result.verdict == RunVerdict.HUNG else caught
            report.catchers[mutant.name] = result.test
        report.counts[mutant.path][column] += 1
    return report


def _problem(result: RunResult, excuse: Excuse | None) -> str | None:
    if result.verdict == RunVerdict.ERROR:
        return f"got no verdict: {result.test} {result.cause} {result.message}"
    passed = result.verdict == RunVerdict.PASSED
    if excuse and excuse.kind == SURVIVES:
        return None if passed else f"is listed as a survivor, but {result.test} catches it"
    return f"survived the {BY_TESTS if excuse else BY_MODELS}" if passed else None
