"""The gate: `python -m mutation` fails unless every mutant and named guard is accounted for."""

import sys
from collections import Counter

from mutation import results
from mutation.guard import Guard, all_guards
from mutation.named import ACCOUNTED_FOR, CAUGHT, HUNG, try_guards
from mutation.order import report
from mutation.order.mutants import all_mutants
from mutation.session import with_tests

_ROW = "{:28} {:>8} {:>8} {:>8} {:>8} {:>8} {:>8} {:>8}"


def _try_all(guards: list[Guard]) -> tuple[list[str], report.OrderReport]:
    trials, order = with_tests(
        ["tests", "models"],
        lambda tests: (try_guards(guards, tests), report.run(all_mutants(), tests)),
    )
    return [trial.verdict for trial in trials], order


def main() -> int:
    if stale := results.staleness():
        sys.exit(stale.capitalize())
    outcomes, listed = results.outcomes(), results.listed()
    if not outcomes:
        sys.exit("mutmut made no mutants")
    guards = all_guards()
    each_verdict, order = _try_all(guards)
    verdicts = dict(zip(guards, each_verdict, strict=True))

    rows = {}
    for path in sorted({*outcomes, *(guard.path for guard in guards)}):
        found = outcomes.get(path, results.FileOutcome(0, 0, Counter(), []))
        named = [verdict for guard, verdict in verdicts.items() if guard.path == path]
        excused = (found.survivors & listed).total()
        bad = found.survivors.total() - excused + len(found.untested)
        caught, hung = named.count(CAUGHT), named.count(HUNG)
        missed = len(named) - caught - hung
        rows[path] = found.killed, found.hung, excused, bad, caught, hung, missed
    rows["all"] = tuple(map(sum, zip(*rows.values(), strict=True)))
    print(f"{'':28} {' mutmut ':-^35} {' named guards ':-^26}")
    print(_ROW.format("", "killed", "hung", "listed", "SURVIVED", "caught", "hung", "MISSED"))
    for path, counts in rows.items():
        print(_ROW.format(path, *counts))
    print(f"\n{order.table()}")

    survivors = sum((found.survivors for found in outcomes.values()), Counter())
    problems = [
        *(f"Survived:\n{results.as_toml(change)}" for change in survivors - listed),
        *(f"Listed, but did not survive:\n{results.as_toml(c)}" for c in listed - survivors),
        *(f"Not tested: {name}" for found in outcomes.values() for name in found.untested),
        *(f"{guard.name}: {told}" for guard, told in verdicts.items() if told not in ACCOUNTED_FOR),
        *order.problems,
    ]
    for problem in problems:
        print(f"\n{problem}")
    return int(bool(problems))


if __name__ == "__main__":
    sys.exit(main())
