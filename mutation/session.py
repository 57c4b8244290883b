"""Collecting the tests once, and trying many mutants on them from several processes."""

import gc
import json
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import partial
from itertools import groupby
from typing import NamedTuple, TypeVar

import pytest

from mutation.source import ROOT
from mutation.verdict import RunVerdict, run_mutant

T = TypeVar("T")
R = TypeVar("R")

GENEROUS_DURATION_S = 30
"""Given to `run_mutant` as a test's usual duration, where no hang is expected."""

VIRTUAL_TIME_TESTS = tuple(
    f"models/test_{each}.py" for each in ("exploration", "races", "simulation", "steps")
)
"""These run on one thread and in virtual time, so a busy machine cannot make them fail."""

_OPTIONS = "-qq", "--no-header", "--no-summary", "-m", "", "-n", "0", "-p", "no:cacheprovider"

_work: Callable[[int], object]
"""Set before the workers are forked, since neither a test nor a closure can be pickled."""


def with_tests(paths: Sequence[str], work: Callable[[list[pytest.Item]], R]) -> R:
    """Call `work` inside a pytest session that has collected `paths`, the slow tests included."""
    results = []

    class RunInsteadOfTests:
        """A pytest plugin that calls `work` where pytest would run the tests."""

        def pytest_runtestloop(self, session: pytest.Session) -> bool:
            if session.testsfailed:
                raise SystemExit("The tests cannot be collected: run `pytest --collect-only`.")
            gc.freeze()  # or each child's collector walks, and so copies, all that is imported
            results.append(work(session.items))
            return True

    os.environ["TENURE_MUTATION"] = "1"  # a failure need not be shrunk
    code = pytest.main(
        [*_OPTIONS, *(str(ROOT / path) for path in paths)], plugins=[RunInsteadOfTests()]
    )
    if not results:
        raise SystemExit(f"pytest exited with {code}")
    return results[0]


def in_parallel(function: Callable[[T], R], cases: Sequence[T], per_core: int = 1) -> list[R]:
    """Map the function over the cases in forked workers, on every core or on $TENURE_JOBS."""
    global _work
    _work = lambda index: function(cases[index])  # noqa: E731
    jobs = per_core * (int(os.environ.get("TENURE_JOBS", 0)) or os.cpu_count())
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("fork")) as pool:
        return list(pool.map(_do, range(len(cases))))


def _do(index: int) -> object:
    return _work(index)


class ChildMessages:
    """JSON lines from a forked child to its parent, in a file, so that they survive a kill."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor

    def write(self, note: object) -> None:
        os.write(self._descriptor, json.dumps(note).encode() + b"\n")

    def read(self) -> list:
        text = os.pread(self._descriptor, os.fstat(self._descriptor).st_size, 0)
        return [json.loads(line) for line in text.splitlines()]


@contextmanager
def child_messages() -> Iterator[ChildMessages]:
    with tempfile.TemporaryFile("a+b") as file:
        yield ChildMessages(file.fileno())


class BaselineRun(NamedTuple):
    """One test's run on the unbroken code: how long it took, and what `watch` saw in it."""

    seconds: float
    seen: set[str]


def run_baseline(
    tests: Sequence[pytest.Item], watch: Callable[[set[str]], object] = lambda _: None
) -> dict[str, BaselineRun]:
    """Run the tests on the unbroken code, and return each run by node id.

    Exits unless all pass, as a test that always fails would seem to catch every mutant. `watch` is
    called in the child with a set. Whatever is added to that set during a test becomes its `seen`.
    """
    files = [list(group) for _, group in groupby(tests, lambda test: test.path)]
    found = {}
    for failure, runs in in_parallel(partial(_run_file, watch), files):
        if failure:
            raise SystemExit(f"This must pass before anything is broken: {failure}")
        found |= {test: BaselineRun(seconds, set(seen)) for test, seconds, seen in runs}
    return found


def _run_file(watch: Callable[[set[str]], object], tests: list[pytest.Item]) -> tuple[str, list]:
    seen: set[str] = set()

    class Recorder:
        """A pytest plugin that sends each test's duration and `seen` to the parent."""

        def pytest_runtest_setup(self) -> None:
            self._began = time.monotonic()

        def pytest_runtest_makereport(self, item: pytest.Item, call: pytest.CallInfo) -> None:
            if call.when == "teardown":
                runs.write([item.nodeid, time.monotonic() - self._began, sorted(seen)])
                seen.clear()

    def prepare() -> None:
        tests[0].config.pluginmanager.register(Recorder())
        watch(seen)

    with child_messages() as runs:
        result = run_mutant(tests, prepare, {test.nodeid: GENEROUS_DURATION_S for test in tests})
        return "" if result.verdict == RunVerdict.PASSED else " ".join(result), runs.read()
