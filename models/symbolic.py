"""Runs plain Python on z3 terms, once for each way through its branches.

A comparison of symbols must give a real `bool`, so it picks a side and notes the condition. The
function is run again for every side not yet taken. Arguments and results are numbers, `None`,
`Table`s, and tuples and dataclasses of those.

`is`, `isinstance` and `type()` cannot be intercepted, and are silently wrong on a symbol. That is
why test_symbolic.py compares every function that a proof runs with its concrete results.
"""

import dataclasses
import functools
import inspect
import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import z3

NONE = -1
"""Stands for `None`. Owners and addresses are only compared, so natural numbers stand for them."""

MAX_BRANCHES = 64


class ExecutionPath(NamedTuple):
    """One way through a function: the condition under which it is taken, and its result."""

    condition: z3.BoolRef
    result: Any


class _Decision(NamedTuple):
    """The side that a run took at one branch."""

    condition: z3.BoolRef
    side: bool


class _Execution:
    """One run of a function: it follows `script`, and then takes the true side of each branch."""

    def __init__(self, script: list[_Decision]) -> None:
        self.script = script
        self.untaken: list[list[_Decision]] = []
        self._step = 0
        self._known = {branch.condition.get_id(): branch for branch in script}

    def branch(self, make_condition: Callable[[], z3.BoolRef]) -> bool:
        if self._step == len(self.script):
            self._extend(make_condition())
        self._step += 1
        return self.script[self._step - 1].side

    def _extend(self, condition: z3.BoolRef) -> None:
        if len(self.script) == MAX_BRANCHES:
            raise RecursionError("a loop depends on a symbol, so its paths never end")
        if condition.get_id() not in self._known:
            self._known[condition.get_id()] = _Decision(condition, True)
            self.untaken.append([*self.script, _Decision(condition, False)])
        self.script.append(self._known[condition.get_id()])

    def condition(self) -> z3.BoolRef:
        return z3.And([c if side else z3.Not(c) for c, side in self._known.values()])


_runs: list[_Execution] = []
_domains: list[range] = []


def _compare(relation):
    return lambda left, right: _runs[-1].branch(lambda: relation(left.term, term_of(right)))


def _compute(operation):
    return (
        lambda left, right: Symbol(operation(left.term, term_of(right))),
        lambda right, left: Symbol(operation(term_of(left), right.term)),
    )


class Symbol:
    """A number or flag whose value is unknown. An operation that is not listed here raises."""

    def __init__(self, term: z3.ExprRef) -> None:
        self.term = term

    def __bool__(self) -> bool:
        return _runs[-1].branch(lambda: self.term if z3.is_bool(self.term) else self.term != 0)

    __eq__, __ne__ = _compare(operator.eq), _compare(operator.ne)
    __lt__, __le__ = _compare(operator.lt), _compare(operator.le)
    __gt__, __ge__ = _compare(operator.gt), _compare(operator.ge)
    __add__, __radd__ = _compute(operator.add)
    __sub__, __rsub__ = _compute(operator.sub)
    __mul__, __rmul__ = _compute(operator.mul)


class Table:
    """An integer for every key of `width` integers: 0 until it is set."""

    width = 1

    def __init__(self) -> None:
        self.cells: dict[tuple, int] = {}

    def __getitem__(self, key):
        return self.cells.get(_indices(key), 0)

    def __setitem__(self, key, value) -> None:
        self.cells[_indices(key)] = value

    def every(self, holds: Callable[..., object]) -> bool:
        """Whether `holds(*key)` wherever the table is not 0."""
        return all(holds(*key) for key, value in self.cells.items() if value)


class Grid(Table):
    """A `Table` whose keys are pairs."""

    width = 2

    def copy_row(self, target, source) -> None:
        kept = {key: value for key, value in self.cells.items() if key[0] != target}
        self.cells = kept | {(target, k[1]): v for k, v in self.cells.items() if k[0] == source}


class _SymbolicTable:
    """A `Table` or `Grid` as nested z3 arrays."""

    def __init__(self, term: z3.ArrayRef) -> None:
        self.term = term

    def __getitem__(self, key) -> Symbol:
        cell = self.term
        for index in _indices(key):
            cell = cell[term_of(index)]
        return Symbol(cell)

    def __setitem__(self, key, value) -> None:
        self.term = _store(self.term, [term_of(index) for index in _indices(key)], term_of(value))

    def copy_row(self, target, source) -> None:
        self.term = z3.Store(self.term, term_of(target), self.term[term_of(source)])

    def every(self, holds: Callable[..., object]) -> bool:
        key = [z3.Int(f"{kind} {len(_runs)}.{i}") for i, kind in enumerate(kinds(holds))]

        def where_set(*indices):
            return not self[indices] or holds(*indices)

        return _runs[-1].branch(lambda: _for_all(key, truth(where_set, *key)))


def kinds(function: Callable) -> list[str]:
    """The name of each parameter's annotation, which tells a proof what to try for it."""
    parameters = inspect.signature(function).parameters.values()
    return [p.annotation.__name__ for p in parameters if p.name != "self"]


def _indices(key) -> tuple:
    return key if isinstance(key, tuple) else (key,)


def _store(array, indices, value):
    first, *rest = indices
    return z3.Store(array, first, _store(array[first], rest, value) if rest else value)


@contextmanager
def keys_within(domain: range) -> Iterator[None]:
    """Have `Table.every` spell out its cases, for a search in which no table has other keys."""
    _domains.append(domain)
    try:
        yield
    finally:
        _domains.pop()


def _for_all(variables: list[z3.ArithRef], body: z3.BoolRef) -> z3.BoolRef:
    if not _domains:
        return z3.ForAll(variables, body)
    for variable in variables:
        body = z3.And([z3.substitute(body, (variable, z3.IntVal(i))) for i in _domains[-1]])
    return body


def term_of(leaf) -> z3.ExprRef:
    match leaf:
        case Symbol() | _SymbolicTable():
            return leaf.term
        case z3.ExprRef():
            return leaf
        case None:
            return z3.IntVal(NONE)
        case bool():
            return z3.BoolVal(leaf)
        case int():
            return z3.IntVal(leaf)
        case Table():
            array = z3.IntVal(0)
            for _ in range(leaf.width):
                array = z3.K(z3.IntSort(), array)
            for key, value in leaf.cells.items():
                array = _store(array, key, value)
            return array
    raise TypeError(f"no z3 term stands for {leaf!r}")


def map_leaves(change: Callable, first, *others):
    """A value of the same shape as these, with `change` applied to their leaves side by side."""
    shapes = first, *others
    if dataclasses.is_dataclass(first):
        names = [field.name for field in dataclasses.fields(first)]
        return type(first)(*(map_leaves(change, *(getattr(s, n) for s in shapes)) for n in names))
    if isinstance(first, tuple):
        parts = [map_leaves(change, *part) for part in zip(*shapes, strict=True)]
        return type(first)(*parts) if hasattr(first, "_fields") else tuple(parts)
    return change(*shapes)


def terms(value) -> list[z3.ExprRef]:
    found = []
    map_leaves(lambda leaf: found.append(term_of(leaf)), value)
    return found


def unknown(like):
    """A value of this shape that has a new variable for each leaf."""
    return map_leaves(lambda leaf: z3.FreshConst(term_of(leaf).sort()), like)


def equal(left, right) -> z3.BoolRef:
    return z3.And([a == b for a, b in zip(terms(left), terms(right), strict=True)])


def explore(function: Callable, *args) -> list[ExecutionPath]:
    """Every path through `function(*args)`. For any values, exactly one condition is true."""
    paths, scripts = [], [[]]
    while scripts:
        run = _Execution(scripts.pop())
        _runs.append(run)
        try:
            result = function(*map_leaves(_wrap, args))
        finally:
            _runs.pop()
        paths.append(ExecutionPath(run.condition(), result))
        scripts += run.untaken
    return paths


def _wrap(leaf):
    if isinstance(leaf, z3.ExprRef):
        return _SymbolicTable(leaf) if isinstance(leaf, z3.ArrayRef) else Symbol(leaf)
    return leaf


def merge(paths: list[ExecutionPath], otherwise):
    """The result of whichever path is taken, or `otherwise` if none is."""

    def choose(last, *leaves):
        merged = term_of(last)
        for path, term in zip(paths, map(term_of, leaves), strict=True):
            merged = merged if term.eq(merged) else z3.If(path.condition, term, merged)
        return merged

    return map_leaves(choose, otherwise, *(path.result for path in paths))


def value(function: Callable, *args):
    """`function(*args)`, with a z3 term for each leaf."""
    *paths, last = explore(function, *args)
    return merge(paths, last.result)


def truth(function: Callable, *args) -> z3.BoolRef:
    """The condition under which `function(*args)` is true."""
    paths = explore(lambda *values: bool(function(*values)), *args)
    return z3.And([z3.Not(path.condition) for path in paths if not path.result])


def one_branch(predicate: Callable[..., object]) -> Callable[..., bool]:
    """Have a predicate fork its caller once, however many paths it has. It must change nothing."""

    @functools.wraps(predicate)
    def decide(*args) -> bool:
        if not _runs:
            return bool(predicate(*args))
        return _runs[-1].branch(lambda: truth(lambda: predicate(*args)))

    return decide
