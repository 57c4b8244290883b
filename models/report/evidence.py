"""What spec/ requires, and which checks say that they hold the code to it."""

import contextlib
import io
import re
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import pytest

from mutation.guard import ROOT

OF_CODE, OF_DESIGN = "proved of the code", "proved of the design"
EXPLORED, SIMULATED, TESTED = "explored in the code", "simulated", "tested"
STRONGEST_FIRST = OF_CODE, OF_DESIGN, EXPLORED, SIMULATED, TESTED
NEEDED = "needed"
"""A counterexample. It shows that a guard is needed, and not that the requirement holds."""

_ROW = re.compile(r"^\| ([A-Z][A-Z\d]*-[A-Z-]*\d+) \| (.+?) \|(?: .+ \|)?$", re.MULTILINE)
_KIND_BY_CALLS = {
    NEEDED: {"counterexample", "find_run"},
    # These hold nothing but shipped functions. Any other proof has a part written by hand.
    OF_CODE: {"prove_contract", "truth", "RowModel"},
    OF_DESIGN: {"prove", "prove_invariants"},
    EXPLORED: {"explore"},
    SIMULATED: {
        "run_state_machine_as_test",
        "run_machine",
        "walk",
        "_walks",
        "_take",
        "try_each_stop",
        "try_each_point",
        "try_batch_order",
    },
}


class TaggedTest(NamedTuple):
    """A test that names a requirement, with the kind of evidence that it gives."""

    kind: str
    path: str
    name: str


def statements() -> dict[str, str]:
    """Every id in spec/ with its text, the core's first."""
    pages = sorted((ROOT / "spec").glob("*.md"), key=lambda p: (p.stem != "requirements", p))
    rows = [row for page in pages for row in _ROW.findall(page.read_text())]
    if len(dict(rows)) != len(rows):
        raise SystemExit("An id stands twice in spec/.")
    return dict(rows)


def checks() -> dict[str, list[TaggedTest]]:
    """By id, as pytest collects them, the slow ones included."""
    found = defaultdict(set)

    class Collector:
        """A pytest plugin that notes each test's `spec` marks."""

        def pytest_itemcollected(self, item):
            path = item.path.relative_to(ROOT).as_posix()
            kind = kind_of(path, item.function)
            for mark in item.iter_markers("spec"):
                name = item.callspec.id if kind == EXPLORED else item.originalname
                for requirement in mark.args:
                    found[requirement].add(TaggedTest(kind, path, name))

    arguments = ["--collect-only", "-q", "-m", "", str(ROOT / "tests"), str(ROOT / "models")]
    with contextlib.redirect_stdout(io.StringIO()) as output:
        code = pytest.main(arguments, plugins=[Collector()])
    if code != pytest.ExitCode.OK:
        raise SystemExit(output.getvalue())
    return {requirement: sorted(each) for requirement, each in found.items()}


def kind_of(path: str, test: Callable) -> str:
    """By what a test in models/ calls, as one file may hold proofs beside examples."""
    calls = set(test.__code__.co_names) if path.startswith("models/") else set()
    return next((kind for kind, names in _KIND_BY_CALLS.items() if calls & names), TESTED)
