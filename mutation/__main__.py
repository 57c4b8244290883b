"""The gate: `python -m mutation` fails unless every mutant and named guard is accounted for."""

import sys
from collections import Counter

from mutation import results
from mutation.guard import all_guards
from mutation.named import CAUGHT, try_guards

_ROW = "{:28} {:>8} {:>8} {:>8} {:>8} {:>8} {:>8}"


def main() -> int:
    if stale := results.staleness():
        sys.exit(stale.capitalize())
    outcomes, listed = results.outcomes(), results.listed()
    if not outcomes:
        sys.exit("mutmut made no mutants")
    guards = all_guards()
    verdicts = dict(zip(guards, try_guards(guards), strict=True))

    rows = {}
    for path in sorted({*outcomes, *(guard.path for guard in guards)}):
        found = outcomes.get(path, results.Outcome(0, 0, Counter(), []))
        named = [verdict for guard, verdict in verdicts.items() if guard.path == path]
        excused = (found.survivors & listed).total()
        bad = found.survivors.total() - excused + len(found.untested)
        caught = named.count(CAUGHT)
        rows[path] = found.killed, found.hung, excused, bad, caught, len(named) - caught
    rows["all"] = tuple(map(sum, zip(*rows.values(), strict=True)))
    print(f"{'':28} {' mutmut ':-^35} {' named guards ':-^17}")
    print(_ROW.format("", "killed", "hung", "listed", "SURVIVED", "caught", "MISSED"))
    for path, counts in rows.items():
        print(_ROW.format(path, *counts))

    survivors = sum((found.survivors for found in outcomes.values()), Counter())
    problems = [
        *(f"Survived:\n{results.as_toml(change)}" for change in survivors - listed),
        *(f"Listed, but did not survive:\n{results.as_toml(c)}" for c in listed - survivors),
        *(f"Not tested: {name}" for found in outcomes.values() for name in found.untested),
        *(f"{guard.name}: {verdict}" for guard, verdict in verdicts.items() if verdict != CAUGHT),
    ]
    for problem in problems:
        print(f"\n{problem}")
    return int(bool(problems))


if __name__ == "__main__":
    sys.exit(main())
