import json

import click
import pytest

from tests.released import surface
from tests.released.pin import RELEASES

pytestmark = pytest.mark.spec("API-1")

PRELUDE = """
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple, Protocol
"""
FUNCTION = "def x(a, b=1, *, c=2): ..."
CLASS = """
class x:
    def __init__(self, a): self.size = a
    def run(self, work): ...
    def __enter__(self): ...
    @property
    def address(self): ...
    @address.setter
    def address(self, value): ...
"""
PLAIN = "class x:\n    pass"
RECORD = "@dataclass(frozen=True, slots=True)\nclass x:\n    a: int\n    b: int"
TUPLE = "class x(NamedTuple):\n    a: int\n    b: int"
ERROR = "class x(ValueError): ..."
PORT = "class x(Protocol):\n    def get(self, name): ..."
HALF = "class x(ABC):\n    @abstractmethod\n    def transact(self): ..."


def described(source):
    names = {"__name__": __name__}
    exec(PRELUDE + source, names)
    return surface.of_object("x", names["x"]) if "x" in names else {}


@pytest.fixture(scope="module")
def today():
    return surface.describe()


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)
def test_nothing_released_is_removed_or_changed(release, today):
    assert surface.breaks(json.loads((release / "surface.json").read_text()), today) == []


@pytest.mark.parametrize(
    "name",
    [
        "tenure.asgi.TenantMiddleware",
        "tenure.MigrationError.step",
        "command tenure sql --store",
        "variable TENURE_KEY",
        "logger tenure.events",
        "event lost",
        "metric tenure_open_tenants",
    ],
)
def test_the_first_release_holds_every_kind_of_thing(name, today):
    released = json.loads((RELEASES[0] / "surface.json").read_text())
    without = {key: facts for key, facts in today.items() if key != name}

    assert surface.breaks(released, without) == [f"{name} is gone"]


@pytest.mark.parametrize(
    ("source", "old", "new", "told"),
    [
        (FUNCTION, "def x", "def y", "x is gone"),
        (FUNCTION, "def", "__name__ = 'elsewhere'\ndef", "x: module"),
        (FUNCTION, "def", "async def", "x: kind"),
        (FUNCTION, "(a,", "(z,", "x: positional"),
        (FUNCTION, "(a,", "(a, /,", "x: positional"),
        (FUNCTION, "b=1", "b=3", "x: positional"),
        (FUNCTION, "b=1", "b", "x: positional"),
        (FUNCTION, "b=1", "z=0, b=1", "x: positional"),
        (FUNCTION, "b=1, *", "*, b=1", "x: positional"),
        (FUNCTION, ", *, c=2", "", "x: keyword"),
        (FUNCTION, "c=2", "c=3", "x: keyword"),
        (FUNCTION, "c=2", "c=2, z", "x: keyword"),
        (CLASS, "self, a)", "self, a, z)", "x: positional"),
        (CLASS, "work", "work, z", "x.run: positional"),
        (CLASS, "def run", "def _run", "x.run is gone"),
        (CLASS, "__enter__", "enter", "x.__enter__ is gone"),
        (CLASS, "self.size", "self._size", "x.size is gone"),
        (CLASS, "address.setter", "property", "x.address: settable"),
        (PLAIN, "pass", "def __init__(self, z): ...", "x: positional"),
        (RECORD, "b: int", "b: int\n    z: int", "x: positional"),
        (RECORD, "a: int\n    b", "b: int\n    a", "x: positional"),
        (TUPLE, "b: int", "b: int\n    z: int", "x: positional"),
        (TUPLE, "class x(NamedTuple)", "@dataclass(slots=True)\nclass x", "x: bases"),
        (ERROR, "ValueError", "Exception", "x: bases"),
        (PORT, "...", "...\n    def size(self): ...", "x: to implement"),
        (PORT, "name", "name, z=0", "x: to implement"),
        (HALF, "...", "...\n    @abstractmethod\n    def size(self): ...", "x: to implement"),
    ],
)
def test_each_kind_of_break_is_found(source, old, new, told):
    [found] = surface.breaks(described(source), described(source.replace(old, new)))

    assert found.startswith(told)


@pytest.mark.parametrize(
    ("source", "old", "new"),
    [
        (FUNCTION, "b=1", "b=1, z=0"),
        (FUNCTION, "c=2", "z=0, c=2, **more"),
        (FUNCTION, "(a,", "(a: int,"),
        (CLASS, "def run", "def walk(self, z): ...\n    def run"),
        (RECORD, "b: int", "b: int\n    z: int = 0"),
        (TUPLE, "b: int", "b: int\n    z: int = 0"),
        (ERROR, "ValueError", "UnicodeError"),
        (HALF, "...", "...\n    def size(self): ..."),
    ],
)
def test_adding_is_no_break(source, old, new):
    assert old in source
    assert surface.breaks(described(source), described(source.replace(old, new))) == []


def command(verb="sql", names=("--format", "-f"), choices="ab", more=(), **settings):
    usual = {"type": click.Choice(list(choices)), "default": "a", "envvar": "FORMAT"}
    parameters = [click.Argument(["tenant"]), click.Option(names, **usual | settings), *more]
    group = click.Group("x", [click.Command(verb, params=parameters)])
    return surface.of_command("x", group)


@pytest.mark.parametrize(
    ("change", "told"),
    [
        ({"verb": "query"}, "x sql is gone"),
        ({"names": ["--format"]}, "x sql -f is gone"),
        ({"choices": "a"}, "x sql --format: choices"),
        ({"default": "b"}, "x sql: keyword"),
        ({"required": True}, "x sql: keyword"),
        ({"envvar": "STYLE"}, "x sql --format: variable"),
        ({"type": int}, "x sql --format: type"),
        ({"more": [click.Argument(["path"])]}, "x sql: positional"),
        ({"more": [click.Option(["--to"], required=True)]}, "x sql: keyword"),
    ],
)
def test_each_kind_of_break_of_the_command_is_found(change, told):
    assert any(line.startswith(told) for line in surface.breaks(command(), command(**change)))


def test_adding_to_the_command_is_no_break():
    more = [click.Argument(["path"], required=False), click.Option(["--yes"], is_flag=True)]

    assert surface.breaks(command(), command(choices="abc", more=more)) == []
