"""Finding a definition in the source by its name, editing its text, and running the result.

A definition is a function, a class or a constant, named as in `confirmed`, `Log.flush_all` or
`Kind.BASE`. A nested function is part of the one around it. No name holds a file, and no text
holds its indentation, so code can move without breaking the edits that refer to it.
"""

import ast
import functools
import gc
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import CodeType, FunctionType
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
SOURCE = ROOT / "src" / "tenure"


class Definition(NamedTuple):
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
def definitions_in(file: Path) -> list[Definition]:
    lines = file.read_text().splitlines(keepends=True)
    found = []
    for name, node in _named(ast.parse("".join(lines)).body):
        start = min(each.lineno for each in [node, *getattr(node, "decorator_list", ())]) - 1
        parts = lines[:start], lines[start : node.end_lineno], lines[node.end_lineno :]
        found.append(Definition(name, file, node, *map("".join, parts)))
    return found


def _named(body: list[ast.stmt], prefix: str = "") -> Iterator[tuple[str, ast.stmt]]:
    for node in body:
        match node:
            case ast.ClassDef(name=name):
                yield prefix + name, node
                yield from _named(node.body, f"{prefix}{name}.")
            case (
                ast.FunctionDef(name=name)
                | ast.AsyncFunctionDef(name=name)
                | ast.Assign(targets=[ast.Name(id=name)])
                | ast.AnnAssign(target=ast.Name(id=name))
            ):
                yield prefix + name, node


@functools.cache
def _shipped() -> list[Definition]:
    return [each for file in sorted(SOURCE.rglob("*.py")) for each in definitions_in(file)]


def find(name: str, text: str, file: Path | None = None) -> Definition:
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
    """The later lines of `new` are indented from the outermost line that `old` touches."""
    start, end = _pattern(old).search(text).span()
    touched = text[text.rfind("\n", 0, start) + 1 : end].splitlines()
    depth = min(len(line) - len(line.lstrip()) for line in touched if line.strip())
    return text[:start] + new.replace("\n", "\n" + " " * depth) + text[end:]


@contextmanager
def running(definition: Definition, text: str) -> Iterator[None]:
    """Give an imported function the body in `text`.

    Its code is replaced, and not its name, so the change also reaches whoever imported the
    function, wrapped it or bound it.
    """
    old = _code(definition, definition.text)
    new = _code(definition, text)
    functions = [
        each
        for each in gc.get_objects()
        if type(each) is FunctionType and _place(each.__code__) == _place(old)
    ]
    if not functions:
        raise LookupError(f"{definition.name} was not imported from {definition.file}")
    originals = [function.__code__ for function in functions]
    try:
        for function in functions:
            function.__code__ = new
        yield
    finally:
        for function, original in zip(functions, originals, strict=True):
            function.__code__ = original


def _place(code: CodeType) -> tuple[int, str, str]:
    return code.co_firstlineno, code.co_qualname, code.co_filename


def _code(definition: Definition, text: str) -> CodeType:
    """Compiled within its file, so that `super()` and line numbers work."""
    place = definition.before.count("\n") + 1, definition.name, str(definition.file)
    module = compile(definition.file_with(text), definition.file, "exec", dont_inherit=True)
    return next(code for code in _within(module) if _place(code) == place)


def _within(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _within(constant)
