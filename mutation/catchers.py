"""Remembers which check last caught each named guard and mutant of order, to try that one first.

This only saves time. If the remembered check passes, all the others are still run.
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
    """Update the file. Entries that are not in `found` stay, and a check of "" drops its entry."""
    names = {each.name for each in [*all_guards(), *all_mutants()]}
    merged = {**last_catchers(), **found}
    kept = {name: check for name, check in merged.items() if check and name in names}
    FILE.write_text(json.dumps(kept, indent=0, sort_keys=True) + "\n")
