"""A named broken guard: one edit to the source, and the check that must object to it."""

import importlib
import pkgutil
from typing import NamedTuple

from mutation import guards
from mutation.source import ROOT, SOURCE, SourceDefinition, find, replaced

__all__ = ["ROOT", "SOURCE", "Guard", "all_guards"]


class Guard(NamedTuple):
    """A safeguard in the code, given as the edit that breaks it: `old` becomes `new`."""

    name: str
    requirement: str
    function: str
    """A function or a constant, such as `Log.flush_all` or `PART_BYTES`, in whichever file it
    is."""
    old: str
    """Must occur once in the function. Any white space in it matches any other."""
    new: str
    check: str
    """A pytest node id, which must pass on the shipped code and fail on the broken."""

    @property
    def definition(self) -> SourceDefinition:
        return find(self.function, self.old)

    @property
    def path(self) -> str:
        """The file that holds the guard, relative to src/tenure, if the guard still applies."""
        try:
            return self.definition.file.relative_to(SOURCE).as_posix()
        except LookupError:
            return "(not found)"

    def broken_text(self) -> str:
        return replaced(self.definition.text, self.old, self.new)

    def broken_source(self) -> str:
        """The text of the whole file, with the guard broken."""
        broken = self.definition.file_with(self.broken_text())
        compile(broken, self.path, "exec")
        return broken


def all_guards() -> list[Guard]:
    modules = sorted(module.name for module in pkgutil.iter_modules(guards.__path__))
    return [
        g for name in modules for g in importlib.import_module(f"{guards.__name__}.{name}").GUARDS
    ]
