"""`python -m models.exploration` explores the large scenarios, one to a core."""

import argparse
import gc
import sys
from concurrent.futures import ProcessPoolExecutor

from models.exploration.scenarios import LARGE
from models.exploration.search import SearchCounts, explore

MIN_STATES = 1_000_000

# A search keeps nearly all that it makes, so the collector would walk it again and again in vain.
_RARE_COLLECTIONS = 20_000, 10, 50


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m models.exploration", description=__doc__)
    parser.add_argument("part", nargs="?", default="", help="only those with this in their name")
    part = parser.parse_args().part
    scenarios = [each for each in LARGE if part in each.name]
    if not scenarios:
        parser.error(f"no large scenario has {part!r} in its name")

    print(f"{'Scenario':32}{'States':>11}{'Steps':>11}{'Outside the model':>19}")
    found = []
    with ProcessPoolExecutor(initializer=gc.set_threshold, initargs=_RARE_COLLECTIONS) as pool:
        for scenario, counts in zip(scenarios, pool.map(explore, scenarios), strict=True):
            print(_row(scenario.name, counts), flush=True)
            found.append(counts)
    total = SearchCounts(*map(sum, zip(*found, strict=True)))
    print(_row(f"all {len(found)}", total))
    if not part and total.states < MIN_STATES:
        sys.exit(f"That is under the {MIN_STATES:,} states that the docs claim. Add a scenario.")


def _row(name: str, counts: SearchCounts) -> str:
    outside = 1 - counts.steps_in_model / counts.steps
    return f"{name:32}{counts.states:11,}{counts.steps:11,}{outside:19.1%}"


if __name__ == "__main__":
    main()
