"""What spec/ requires, and which checks say that they hold the code to it."""

import contextlib
import io
import re
from collections import defaultdict
from typing import NamedTuple

import pytest

from mutation.guard import ROOT

PROVED, SIMULATED, TESTED = "proved", "simulated", "tested"

_ROW = re.compile(r"^\| ([A-Z]+-\d+) \| (.+?) \|(?: .+ \|)?$", re.MULTILINE)
_PROOFS = re.compile(r"models/test_(lease_(drift|induction|rules)|protocol)\.py")
_MACHINES = re.compile(r"models/test_(lease_machine|simulation\w*)\.py")


class Check(NamedTuple):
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


def checks() -> dict[str, list[Check]]:
    """By id, as pytest collects them, the slow ones included."""
    found = defaultdict(set)

    class Collector:
        def pytest_itemcollected(self, item):
            path = item.path.relative_to(ROOT).as_posix()
            check = Check(_kind(path, item), path, item.originalname)
            for mark in item.iter_markers("spec"):
                for requirement in mark.args:
                    found[requirement].add(check)

    arguments = ["--collect-only", "-q", "-m", "", str(ROOT / "tests"), str(ROOT / "models")]
    with contextlib.redirect_stdout(io.StringIO()) as output:
        code = pytest.main(arguments, plugins=[Collector()])
    if code != pytest.ExitCode.OK:
        raise SystemExit(output.getvalue())
    return {requirement: sorted(each) for requirement, each in found.items()}


def _kind(path: str, item: pytest.Function) -> str:
    # A counterexample shows that a guard is needed, not that the requirement holds.
    if _PROOFS.fullmatch(path) and "removal" not in item.fixturenames:
        return PROVED
    return SIMULATED if _MACHINES.fullmatch(path) else TESTED
