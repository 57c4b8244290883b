"""Run the mutants of order, and note in catchers.json which check caught each."""

import argparse
import sys

from mutation.catchers import save_catchers
from mutation.order import report
from mutation.order.mutants import all_mutants
from mutation.order.trial import MODELS, TESTS
from mutation.session import with_tests


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m mutation.order", description=__doc__)
    parser.add_argument("parts", nargs="*", default=[""], help="of a mutant's name or path")
    options = parser.parse_args()

    every = all_mutants()
    mutants = [m for m in every if any(part in f"{m.name} {m.path}" for part in options.parts)]
    if not mutants:
        sys.exit(f"No mutant's name or path holds any of {options.parts}.")
    found = with_tests(MODELS + TESTS, lambda tests: report.run(mutants, tests))

    save_catchers({mutant.name: found.catchers.get(mutant.name, "") for mutant in mutants})
    print(found.table(), *found.problems, sep="\n\n")
    return int(bool(found.problems))


if __name__ == "__main__":
    sys.exit(main())
