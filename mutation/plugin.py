"""A pytest plugin for `mutmut run`: each mutant meets its own area's tests, and no others.

Nearly every test passes through the ledger, so without this a run would take hours. Fewer tests
can only let more mutants survive.
"""

import gc
import os
import shutil
import tempfile
from pathlib import Path

import pytest

from mutation.results import STAMP, fingerprint

AREAS = {
    "tenure.ids.": ("tests/test_ids.py",),
    "tenure.lease.renewer.": ("tests/router/",),
    "tenure.lease.": ("tests/lease/",),
    "tenure.ledger.": ("tests/ledger/",),
    "tenure.copies.": ("tests/copies/",),
    "tenure.stores.": ("tests/stores/",),
    "tenure.": ("tests/router/",),
}
_MEMORY = "/dev/shm"
_QUICK_S = 1
_HANG_S = 10  # ten times the slowest test of these areas, on an idle machine


def _killers() -> Path:
    """The tests that failed on this function's other mutants. They go first, to save time."""
    return Path(os.environ["MUTANT_UNDER_TEST"].rpartition("__mutmut_")[0] + ".killers")


def _is_mutated() -> bool:
    return "__mutmut_" in os.environ.get("MUTANT_UNDER_TEST", "")


def pytest_keyboard_interrupt():
    # Tests raise one on purpose, and a mutant may let it escape.
    if _is_mutated():
        _exit_as_killed()


def pytest_runtest_logreport(report):
    if report.failed and _is_mutated():
        if report.duration < _QUICK_S:
            with _killers().open("a") as file:
                print(report.nodeid, file=file)
        _exit_as_killed()


def _exit_as_killed():
    """The verdict is in, and tearing down a broken router can hang."""
    pytest_unconfigure()
    os._exit(pytest.ExitCode.TESTS_FAILED)


def _scratch() -> Path:
    """In memory where that is possible: a mutant has no use for real fsyncs."""
    parent = _MEMORY if os.access(_MEMORY, os.W_OK) else tempfile.gettempdir()
    return Path(parent, f"tenure-mutant-{os.getpid()}")


def pytest_unconfigure():
    if _is_mutated():
        shutil.rmtree(_scratch(), ignore_errors=True)


@pytest.hookimpl(tryfirst=True)  # before other plugins read these options
def pytest_configure(config):
    mutant = os.environ.get("MUTANT_UNDER_TEST", "")
    if mutant == "stats" and not Path(STAMP).exists():
        Path(STAMP).write_text(fingerprint(Path.cwd().parent))
    for prefix, folders in AREAS.items():
        if mutant.startswith(prefix):
            own = [test for test in config.args if test.startswith(folders)] or config.args
            killers = _killers().read_text().splitlines() if _killers().exists() else []
            config.args = sorted(own, key=lambda test: -killers.count(test))
            # This method ends the process, so no tear-down hangs in turn.
            config.option.timeout, config.option.timeout_method = _HANG_S, "thread"
            config.option.basetemp = _scratch()
            gc.freeze()  # or each collection walks all that the parent has imported
            break
