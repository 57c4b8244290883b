"""The deep run: `python -m models.simulation [--seconds N] [--seed N]`."""

import argparse
import itertools
import resource
import secrets
import sys
import time

from models.simulation.coverage import (
    BATCH_GOALS,
    DIAGNOSIS_GOALS,
    FAULT_GOALS,
    OPERATOR_GOALS,
    RETENTION_GOALS,
)
from models.simulation.runs import FAMILIES, RunStats, walk
from models.simulation.state_machine import run_machine

_MOST_FAILURES = 10
_REPORT_EVERY_S = 60
_BYTES_PER_RSS_UNIT = 1 if sys.platform == "darwin" else 1024


def run_round(seed: int, number: int, machine: RunStats, walks: RunStats) -> None:
    """Run the state machine and ten walks of each family.

    A round keeps nothing from the one before, so memory stays flat however many there are.
    """
    moves = (8, 16, 32)[number % 3]
    run_machine(f"{seed}-{number}", 25, 2 * moves, machine)
    for index, kind in enumerate([*FAMILIES] * 10):
        walk(f"{seed}-{number}-{index}", walks, moves, kind)


def report(seconds: float, machine: RunStats, walks: RunStats) -> None:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * _BYTES_PER_RSS_UNIT
    print(
        f"{seconds:.0f} s ({time.process_time():.0f} s of CPU):"
        f" {machine.runs:,} examples and {walks.runs:,} walks,"
        f" {machine.steps + walks.steps:,} steps,"
        f" {machine.switches + walks.switches:,} preemptions,"
        f" {machine.store_calls + walks.store_calls:,} store calls"
        f" ({machine.abstracted_calls + walks.abstracted_calls:,} checked against the abstraction),"
        f" at most {peak >> 20} MiB",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m models.simulation")
    parser.add_argument("--seconds", type=float, default=1200, help="default: 1200")
    parser.add_argument("--seed", type=int, default=secrets.randbits(32), help="default: random")
    options = parser.parse_args()
    print(f"seed {options.seed}", flush=True)
    machine, walks = RunStats(), RunStats()
    began, reported, failures = time.monotonic(), 0.0, 0
    for number in itertools.count():
        try:
            run_round(options.seed, number, machine, walks)
        except AssertionError as failure:
            failures += 1
            print(f"round {number}: {failure}", flush=True)
        seconds = time.monotonic() - began
        if seconds >= options.seconds or failures == _MOST_FAILURES:
            break
        if seconds - reported >= _REPORT_EVERY_S:
            report(reported := seconds, machine, walks)
    report(seconds, machine, walks)
    for goal in (*FAULT_GOALS, *OPERATOR_GOALS, *DIAGNOSIS_GOALS, *BATCH_GOALS, *RETENTION_GOALS):
        print(f"{machine.coverage[goal] + walks.coverage[goal]:8,}  {goal}")
    sys.exit(f"{failures} rounds failed" if failures else 0)


if __name__ == "__main__":
    main()
