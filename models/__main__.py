"""`python -m models` writes docs/evidence.md. With `--check` it fails if that would change."""

import argparse
import sys

from models.counterexamples import counterexamples
from models.report import evidence, page
from models.simulation.counterexamples import simulated_counterexamples
from mutation.guard import ROOT, all_guards

PAGE = ROOT / "docs" / "evidence.md"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m models", description=__doc__)
    parser.add_argument("--check", action="store_true")
    check_only = parser.parse_args().check

    found = evidence.statements(), evidence.checks(), all_guards()
    if problems := page.problems(*found):
        sys.exit("\n".join(problems))
    runs = {
        "The solver's run without each guard": counterexamples(),
        "The simulation's run with each broken guard": simulated_counterexamples(),
    }
    text = page.render(*found, runs)
    if not check_only:
        PAGE.write_text(text)
    elif not PAGE.exists() or PAGE.read_text() != text:
        sys.exit(f"{PAGE.relative_to(ROOT)} is out of date: run `python -m models`")
    print(f"{PAGE.relative_to(ROOT)} is up to date")


if __name__ == "__main__":
    main()
