"""A named broken guard: one edit to the source, and the check that must object to it."""

import importlib
import pkgutil
from pathlib import Path
from typing import NamedTuple

from mutation import guards

ROOT = Path(__file__).resolve().parent.parent
SOURCE = ROOT / "src" / "tenure"


class Guard(NamedTuple):
    name: str
    requirement: str
    path: str
    """Relative to src/tenure."""
    old: str
    new: str
    check: str
    """A pytest node id, which must pass on the shipped code and fail on the broken."""

    def broken_source(self) -> str:
        source = (SOURCE / self.path).read_text()
        if source.count(self.old) != 1:
            raise LookupError(f"its text occurs {source.count(self.old)} times in {self.path}")
        broken = source.replace(self.old, self.new)
        compile(broken, self.path, "exec")
        return broken


def all_guards() -> list[Guard]:
    modules = sorted(module.name for module in pkgutil.iter_modules(guards.__path__))
    return [
        g for name in modules for g in importlib.import_module(f"{guards.__name__}.{name}").GUARDS
    ]
