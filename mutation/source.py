"""Finding a definition in the source by its name, editing its text, and running the result.

A definition is a function, a method or a module's constant, named as in `confirmed`,
`Log.flush_all` or `PART_BYTES`. A nested function is part of the one around it. No name holds a
file, and no text its indentation, so code can move without breaking the edits that refer to it.
"""

import ast
import functools
import inspect
import re
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from importlib import import_module
from pathlib import Path
from types import CodeType
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
SOURCE = ROOT / "src" / "tenure"
FUNCTIONS = ast.FunctionDef, ast.AsyncFunctionDef


class SourceDefinition(NamedTuple):
    """A function, method or constant, with its text and its place in its file."""

    name: str
    file: Path
    node: ast.stmt
    before: str
    text: str
    """Whole lines, with the decorators. `before` and `after` are the rest of the file."""
    after: str

    def file_with(self, text: str) -> str:
        return self.before + text + self.after


@functools.cache
def definitions_in(file: Path) -> list[SourceDefinition]:
    lines = file.read_text().splitlines(keepends=True)
    found = []
    for name, node in _named(ast.parse("".join(lines)).body):
        start = min(each.lineno for each in [node, *getattr(node, "decorator_list", ())]) - 1
        parts = lines[:start], lines[start : node.end_lineno], lines[node.end_lineno :]
        found.append(SourceDefinition(name, file, node, *map("".join, parts)))
    return found


def _named(body: list[ast.stmt], prefix: str = "") -> Iterator[tuple[str, ast.stmt]]:
    for node in body:
        match node:
            case ast.ClassDef(name=name):
                yield from _named(node.body, f"{prefix}{name}.")
            case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name):
                yield prefix + name, node
            case ast.Assign([ast.Name(name)]) | ast.AnnAssign(ast.Name(name)) if not prefix:
                yield name, node


@functools.cache
def _shipped() -> list[SourceDefinition]:
    return [each for file in sorted(SOURCE.rglob("*.py")) for each in definitions_in(file)]


def find(name: str, text: str, file: Path | None = None) -> SourceDefinition:
    """The one definition of this name that holds the text, in `file` or else in the package."""
    named = [each for each in (definitions_in(file) if file else _shipped()) if each.name == name]
    if not named:
        raise LookupError(f"nothing is named {name}")
    found = [each for each in named for _ in _pattern(text).finditer(each.text)]
    if len(found) != 1:
        raise LookupError(f"{text!r} must occur exactly once in {name}, not {len(found)} times")
    return found[0]


def _pattern(text: str) -> re.Pattern[str]:
    """Any white space matches any other."""
    return re.compile(r"\s+".join(map(re.escape, re.split(r"\s+", text))))


def replaced(text: str, old: str, new: str) -> str:
    """Replace `old` by `new`, whose later lines are indented like the outermost line of `old`."""
    start, end = _pattern(old).search(text).span()
    touched = text[text.rfind("\n", 0, start) + 1 : end].splitlines()
    depth = min(len(line) - len(line.lstrip()) for line in touched if line.strip())
    return text[:start] + new.replace("\n", "\n" + " " * depth) + text[end:]


def apply(definition: SourceDefinition, text: str) -> ExitStack:
    """Put `text` in the definition's place in this process, until the result is closed.

    A function gets new code, and not a new binding, so the change also reaches whoever has
    imported, wrapped or bound it. A constant is bound anew in each module that has it. Values
    that were computed from either stay as they are, until `recompute`.
    """
    module = import_module(_module_name(definition))
    if not definition.file.samefile(module.__file__):
        raise LookupError(f"{module.__name__} was imported from {module.__file__}")
    found = functools.reduce(inspect.getattr_static, definition.name.split("."), module)
    undo = ExitStack()
    if isinstance(definition.node, FUNCTIONS):
        function = inspect.unwrap(found.fget if isinstance(found, property) else found)
        undo.callback(setattr, function, "__code__", function.__code__)
        function.__code__ = _code(definition, text)
    else:
        made = {}
        exec(text, vars(module), made)
        for user in list(sys.modules.values()):
            if getattr(user, "__dict__", {}).get(definition.name, undo) is found:
                undo.callback(setattr, user, definition.name, found)
                setattr(user, definition.name, made[definition.name])
    return undo


def recompute(changed: SourceDefinition) -> None:
    """Evaluate again each of tenure's constants that depends on this. That cannot be undone."""
    for each in _shipped():
        if each is not changed and not isinstance(each.node, FUNCTIONS):
            names = (node.id for node in ast.walk(each.node.value) if isinstance(node, ast.Name))
            if changed.name in names and _module_name(each) in sys.modules:
                apply(each, each.text)
                recompute(each)


def _module_name(definition: SourceDefinition) -> str:
    root = SOURCE.parent if definition.file.is_relative_to(SOURCE) else ROOT
    return ".".join(definition.file.relative_to(root).with_suffix("").parts)


def _code(definition: SourceDefinition, text: str) -> CodeType:
    """Compile the new text within its whole file, so that `super()` and line numbers work."""
    module = compile(definition.file_with(text), definition.file, "exec", dont_inherit=True)
    return next(code for code in _within(module) if code.co_qualname == definition.name)


def _within(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _within(constant)
