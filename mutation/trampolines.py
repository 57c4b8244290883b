"""Turns mutmut's mutants on in this process, and takes its wrappers off the other methods.

mutmut wraps each function in a *trampoline*, which looks up the one active mutant at every call.
That slows the tests down, and cannot turn on several mutants at once.
"""

import inspect
import sys
from collections.abc import Iterable

_wrappers: dict[tuple[type, str], object] = {}


def function_of(mutant: str) -> str:
    """`module.x_name` or `module.xǁClassǁname`, as mutmut names a function."""
    return mutant.rpartition("__mutmut_")[0]


def unwrap_methods(functions: Iterable[str]) -> None:
    """Call this after every import, so that whoever has kept a method has kept its trampoline."""
    for function in functions:
        if place := _method(function):
            wrapper = inspect.getattr_static(*place)
            if inspect.isfunction(wrapper):  # and not a class method or a static one
                _wrappers[place] = wrapper
                setattr(*place, wrapper.__wrapped__)


def turn_on(mutant: str) -> None:
    """From now on, the function's trampoline calls this mutant in place of the original."""
    module, _, name = mutant.rpartition(".")
    variants = getattr(sys.modules[module], f"mutants_{function_of(name)}__mutmut")
    variants["_mutmut_orig"] = variants[name]
    if (place := _method(function_of(mutant))) in _wrappers:
        setattr(*place, _wrappers[place])


def _method(function: str) -> tuple[type, str] | None:
    module, _, name = function.rpartition(".")
    match name.split("ǁ"):
        case [_, owner, method]:
            return getattr(sys.modules[module], owner), method
    return None
