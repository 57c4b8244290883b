"""The check that caught each named guard and mutant of order last time, to be tried first.

It saves time and decides nothing: if that check passes, the others are run.
"""

import json
from collections.abc import Mapping
from pathlib import Path

from mutation.guard import all_guards
from mutation.order.mutants import all_mutants

FILE = Path(__file__).with_name("catchers.json")


def last_catchers() -> dict[str, str]:
    return json.loads(FILE.read_text())


def save_catchers(found: Mapping[str, str]) -> None:
    """Keeps the lines of those that were not tried. One whose check is "" is dropped."""
    names = {each.name for each in [*all_guards(), *all_mutants()]}
    merged = {**last_catchers(), **found}
    kept = {name: check for name, check in merged.items() if check and name in names}
    FILE.write_text(json.dumps(kept, indent=0, sort_keys=True) + "\n")
