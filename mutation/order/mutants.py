"""Making the mutants of order from the files that hold the protocol.

A *call statement* is a call whose result is not used. Each is deleted in turn.

A *step* is a statement that calls something or sets an attribute. A whole `if`, `for`, `with` or
`try` is one step, and holds others. Each two steps that follow each other in a block are swapped,
unless neither calls anything, or the second would use a name before it is bound.

Constructors are left alone, as nobody can see an object before it is made.
"""

import ast
import copy
import textwrap
from collections import Counter
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from mutation.source import FUNCTIONS, SOURCE, SourceDefinition, definitions_in

PROTOCOL = (
    "lease/holder.py",
    "copies/garbage.py",
    "copies/log.py",
    "copies/objects.py",
    "copies/packs.py",
    "copies/sealed.py",
    "copies/snapshotter.py",
    "ledger/session.py:ConnectionSession",
    "replica/aio.py",
    "replica/commit.py",
    "replica/dropped.py",
    "replica/epoch.py",
    "replica/handle.py",
    "replica/read.py",
    "replica/registry.py",
    "replica/replica.py",
    "replica/snapshots.py",
    "operations/recovery.py",
    "operations/rekeying.py",
    "operations/reverting.py",
)

_NO_STEPS = ast.Return, ast.Raise, *FUNCTIONS


class Mutant(NamedTuple):
    """One function with a call statement deleted, or with two steps swapped."""

    definition: SourceDefinition
    change: str
    """`without a()`, or `b() before a()`."""
    block: int
    """The number of the block that changes. `index` is the first changed statement in it."""
    index: int
    is_swap: bool

    @property
    def name(self) -> str:
        return f"{self.definition.name}: {self.change}"

    @property
    def path(self) -> str:
        return self.definition.file.relative_to(SOURCE).as_posix()

    @property
    def statements(self) -> set[tuple[SourceDefinition, int, int]]:
        """The places of the one or two statements that it deletes or moves."""
        return {(self.definition, self.block, at) for at in (self.index, self.index + self.is_swap)}

    def broken_text(self) -> str:
        return broken_together([self])


def broken_together(mutants: list[Mutant]) -> str:
    """The mutants' common function, with all their changes. No two may share a statement."""
    node = copy.deepcopy(mutants[0].definition.node)
    blocks = _blocks(node)
    for mutant in mutants:
        block, at = blocks[mutant.block], mutant.index
        if mutant.is_swap:
            block[at], block[at + 1] = block[at + 1], block[at]
        elif "super()" in ast.unparse(block[at]):
            # The new code must close over the class, as the old did.
            block[at] = ast.Expr(ast.Name("super"))
        else:
            block[at] = ast.Pass()
    return _text(node)


def all_mutants(patterns: tuple[str, ...] = PROTOCOL) -> list[Mutant]:
    found = []
    for pattern in patterns:
        path, _, only_class = pattern.partition(":")
        made = [
            mutant
            for file in sorted(SOURCE.glob(path))
            for definition in definitions_in(file)
            if definition.name.startswith(only_class)
            for mutant in mutants_of(definition)
        ]
        if not made:
            raise SystemExit(f"{pattern} matches no file with a mutant of order")
        found += made
    return list(_numbered(found))


def mutants_of(definition: SourceDefinition) -> Iterator[Mutant]:
    function = definition.node
    if not isinstance(function, FUNCTIONS) or function.name == "__init__":
        return
    for number, block in enumerate(_blocks(function)):
        for index, statement in enumerate(block):
            if _is_call_statement(statement):
                yield Mutant(definition, f"without {_label(statement)}", number, index, False)
        for index, (first, second) in enumerate(pairwise(block)):
            if _can_swap(first, second, function):
                change = f"{_label(second)} before {_label(first)}"
                yield Mutant(definition, change, number, index, True)


def probed_text(mutants: list[Mutant], probe: str) -> str:
    """The mutants' common function, unbroken, with a call of `probe(name)` where each begins."""
    node = copy.deepcopy(mutants[0].definition.node)
    blocks = _blocks(node)
    for mutant in sorted(mutants, key=lambda mutant: -mutant.index):
        blocks[mutant.block].insert(mutant.index, ast.parse(f"{probe}({mutant.name!r})").body[0])
    return _text(node)


def _numbered(mutants: list[Mutant]) -> Iterator[Mutant]:
    """Make the names unique, by adding a number to each repeat."""
    seen: Counter[str] = Counter()
    for mutant in mutants:
        seen[mutant.name] += 1
        count = seen[mutant.name]
        yield mutant._replace(change=f"{mutant.change} ({count})") if count > 1 else mutant


def _blocks(function: ast.AST) -> list[list[ast.stmt]]:
    """Every list of statements in the function, in the order of the source."""
    parts = (getattr(node, part, None) for node in ast.walk(function) for part in node._fields)
    blocks = (p for p in parts if isinstance(p, list) and p and isinstance(p[0], ast.stmt))
    return sorted(blocks, key=lambda block: block[0].lineno)


def _is_call_statement(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call | ast.Await)


def _can_swap(first: ast.stmt, second: ast.stmt, function: ast.stmt) -> bool:
    earlier = {name for name, line in _bindings(function) if line < first.lineno}
    fresh = {name for name, _ in _bindings(first)} - earlier
    return (
        _is_step(first)
        and _is_step(second)
        and (_calls(first) or _calls(second))
        and not any(isinstance(node, ast.Name) and node.id in fresh for node in ast.walk(second))
    )


def _is_step(statement: ast.stmt) -> bool:
    sets_attribute = any(
        isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
        for node in ast.walk(statement)
    )
    return not isinstance(statement, _NO_STEPS) and (_calls(statement) or sets_attribute)


def _calls(statement: ast.stmt) -> bool:
    return any(isinstance(node, ast.Call) for node in ast.walk(statement))


def _bindings(node: ast.AST) -> Iterator[tuple[str, int]]:
    """Each local name with the line that binds it. A comprehension keeps its own to itself."""
    match node:
        case ast.Name(name, ast.Store()) | ast.arg(name):
            yield name, node.lineno
        case ast.comprehension(ifs=conditions):
            for condition in conditions:
                yield from _bindings(condition)
        case ast.Lambda():
            pass
        case _:
            for child in ast.iter_child_nodes(node):
                yield from _bindings(child)


def _label(statement: ast.stmt) -> str:
    """A short name for a statement. It omits arguments, so editing them renames no mutant."""
    match statement:
        case ast.Expr(ast.Call(func=called) | ast.Await(ast.Call(func=called))):
            return f"{ast.unparse(called)}()"
        case ast.Assign(targets=[target]) | ast.AnnAssign(target) | ast.AugAssign(target):
            return f"{ast.unparse(target)} ="
        case ast.Try(body=[first, *_]):
            return f"try {_label(first)}"
    return ast.unparse(statement).partition("\n")[0].removesuffix(":")


def _text(function: ast.stmt) -> str:
    return textwrap.indent(ast.unparse(function), " " * function.col_offset) + "\n"


def shape(function: str) -> str:
    """Equal for two texts of a function that differ only in layout, comments and `pass`."""
    node = ast.parse(f"if True:\n{function}" if function[0].isspace() else function)
    for block in _blocks(node):
        block[:] = [each for each in block if not isinstance(each, ast.Pass)] or block[:1]
    return ast.dump(node)
