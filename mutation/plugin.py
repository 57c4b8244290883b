"""A pytest plugin for `mutmut run`. mutmut makes the mutants and keeps the results; this runs them.

mutmut would start pytest anew for each mutant. Here the tests are collected once, and
`run_mutant` runs them. Each mutant meets its own area's tests and no others: nearly every test
passes through the ledger, and fewer tests can only let more mutants survive.
"""

import fnmatch
import functools
import gc
import multiprocessing
import os
import shutil
import socket
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from pathlib import Path

import psycopg
import pytest
from greenlet import getcurrent, greenlet
from mutmut import configuration
from mutmut.mutation.data import SourceFileMutationData
from mutmut.mutation.trampoline import get_mutant_under_test, set_mutant_under_test
from mutmut.runners.harness import PytestRunner
from mutmut.state import state
from mutmut.utils.file_utils import change_cwd, walk_source_files
from mutmut.workers.isolation import ForkRunner, MutantResult

from mutation.results import EXIT_CODES, STAMP, fingerprint, is_listed
from mutation.together import disjoint_groups, try_together
from mutation.trampolines import function_of, turn_on, unwrap_methods
from mutation.verdict import RunResult, RunVerdict, run_mutant, scratch_folder

Area = str | tuple[str, ...]
"""The paths of the tests that a mutant meets."""

_ROUTER_TESTS = "tests/router/", "tests/remote/"
_PROTOCOL_TESTS = *_ROUTER_TESTS, "tests/copies/", "tests/operations/"
AREAS = {
    "tenure.ids.": "tests/test_ids.py",
    "tenure.lease.renewer.": "tests/router/",
    "tenure.lease.": "tests/lease/",
    "tenure.ledger.": "tests/ledger/",
    "tenure.copies.points.": "tests/operations/",
    "tenure.copies.storage.": _PROTOCOL_TESTS,
    "tenure.copies.": "tests/copies/",
    "tenure.replica.compact.": "tests/operations/",
    "tenure.replica.epoch.": _PROTOCOL_TESTS,
    "tenure.replica.replica.": _PROTOCOL_TESTS,
    "tenure.link.": ("tests/link/", "tests/remote/"),
    "tenure.remote.": "tests/remote/",
    "tenure.operations.": ("tests/operations/", "tests/remote/test_moves.py"),
    "tenure.stores.": "tests/stores/",
    "tenure.": _ROUTER_TESTS,
}
HINTS = Path(__file__).with_name("killers.tsv")
"""For each mutant that was slow to kill or hung in an earlier run, the test to try first."""

_SLOW_KILL_S = 0.15
_FIXTURES_S = 0.005  # mutmut's durations leave out a test's set-up


def pytest_configure(config: pytest.Config) -> None:
    """Take over mutmut's runner. mutmut loads this plugin when it runs pytest in its own process,
    in its folder of mutants, to gather stats.
    """
    project = config.rootpath.parent
    with change_cwd(project):
        check_patterns(configuration.config().only_mutate, walk_source_files())
    if get_mutant_under_test() == "stats" and not Path(STAMP).exists():
        Path(STAMP).write_text(fingerprint(project))
    config.option.basetemp = scratch = scratch_folder()
    config.add_cleanup(lambda: shutil.rmtree(scratch, ignore_errors=True))
    forbid_connections(pytest.MonkeyPatch())
    for name, method in vars(_Runner).items():
        if callable(method):
            setattr(ForkRunner, name, method)


def check_patterns(patterns: Iterable[str], files: Iterable[Path]) -> None:
    """Exit if a pattern matches no file, as mutmut would quietly skip a file that has moved."""
    names = [str(path) for path in files]
    if idle := [pattern for pattern in patterns if not fnmatch.filter(names, pattern)]:
        pytest.exit(f"in only_mutate, no file matches {', '.join(idle)}", returncode=1)


def forbid_connections(patch: pytest.MonkeyPatch) -> None:
    """Fail any test that connects: a mutant may lose its host, and reach for a default one."""

    def refuse(*_: object, **__: object) -> None:
        pytest.fail("no test may open a connection under mutmut")

    for name in "connect", "connect_ex", "sendto", "sendmsg":
        patch.setattr(socket.socket, name, refuse)
    for name in "getaddrinfo", "gethostbyname", "gethostbyname_ex", "gethostbyaddr", "getnameinfo":
        patch.setattr(socket, name, refuse)
    for owner in psycopg, psycopg.Connection, psycopg.AsyncConnection:
        patch.setattr(owner, "connect", refuse)  # libpq makes its own sockets


class _Runner:
    """Methods that are patched onto mutmut's runner, which exists before any plugin is loaded.

    Its workers last for the whole run, as a fork of this large process costs more than most tests.
    """

    max_workers: int

    def run_clean_tests(self, tests: Iterable[str]) -> int:
        names, count = sorted(tests or _collected()), self.max_workers
        _collected()
        unwrap_methods(state().tests_by_mangled_function_name)
        gc.collect()
        gc.freeze()  # or each child's first collection copies all of this process's memory
        self.pool = ProcessPoolExecutor(count, multiprocessing.get_context("fork"))
        results = [*self.pool.map(_run_as, [""] * count, [names[n::count] for n in range(count)])]
        print(*results, sep="\n")
        return max(EXIT_CODES[result.verdict] for result in results)

    def run_forced_fail(self) -> int:
        """mutmut checks that a test fails if every function does."""
        result = self.pool.submit(_run_as, get_mutant_under_test(), [*_collected()]).result()
        return int(result.verdict == RunVerdict.FAILED)

    def startup(self) -> None:
        self.running: set[Future[list[MutantResult]]] = set()
        self.ended: list[MutantResult] = []
        self.listed: dict[Area, list[str]] = {}
        # mutmut would write a whole module's results again after each of its mutants.
        self.unsaved: set[SourceFileMutationData] = set()
        self.save = SourceFileMutationData.save
        SourceFileMutationData.save = lambda data: self.unsaved.add(data)

    def has_capacity(self) -> bool:
        return len(self.running) <= self.max_workers  # one more is queued, so no worker idles

    def submit(self, mutant_name: str, *_: object) -> None:
        if is_listed(mutant_name, configuration.get_mutants_dir()):
            self.listed.setdefault(_area(mutant_name), []).append(mutant_name)
        else:
            self.running.add(self.pool.submit(_try, mutant_name))

    def signal_work_complete(self) -> None:
        for mutants in self.listed.values():
            for group in disjoint_groups(mutants, lambda mutant: [function_of(mutant)]):
                self.running.add(self.pool.submit(_try_listed, group))

    def pending_count(self) -> int:
        return len(self.running) + len(self.ended)

    def wait_for_result(self) -> MutantResult:
        if not self.ended:
            done = wait(self.running, return_when=FIRST_COMPLETED).done.pop()
            self.running.remove(done)
            self.ended = done.result()
        return self.ended.pop()

    def shutdown(self) -> None:
        SourceFileMutationData.save = self.save
        for data in self.unsaved:
            data.save()
        self.pool.shutdown(cancel_futures=True)


@functools.cache
def _collected() -> dict[str, pytest.Item]:
    """Collect the tests once, by node id, in a pytest session that stays open."""

    class PauseBeforeTests:
        """A pytest plugin that hands over the collected tests, and never resumes its session."""

        def pytest_runtestloop(self, session: pytest.Session) -> None:
            shutil.rmtree(session.config.option.basetemp)
            session.paused = getcurrent()  # a greenlet that nothing refers to is ended
            caller.switch(session.items)

    caller = getcurrent()
    arguments = ["-s", "-qq", *configuration.config().pytest_add_cli_args_test_selection]
    run = greenlet(lambda: PytestRunner().execute_pytest(arguments, plugins=[PauseBeforeTests()]))
    with change_cwd(configuration.get_mutants_dir()):
        items = run.switch()
    if run.dead:
        sys.exit("the tests could not be collected")
    return {item.nodeid: item for item in items}


def _run_as(mode: str, names: Iterable[str]) -> RunResult:
    """Run tests with no mutant, in one of mutmut's modes: "" or "fail"."""
    return _run([], [_collected()[name] for name in names], mode)


def _run(mutants: list[str], tests: Sequence[pytest.Item], mode: str = "") -> RunResult:
    def mutate() -> None:
        set_mutant_under_test(mode)
        del os.environ["MUTANT_UNDER_TEST"]  # a program that a test starts runs the original
        for mutant in mutants:
            turn_on(mutant)
        # A mutant may lose its folder, and would then leave files in the system's.
        tempfile.tempdir = str(tests[0].config._tmp_path_factory.getbasetemp())

    with change_cwd(configuration.get_mutants_dir()):
        return run_mutant(tests, mutate, state().duration_by_test)


def _area(mutant: str) -> Area:
    return next(area for prefix, area in AREAS.items() if mutant.startswith(prefix))


def _tests_of(mutant: str) -> set[str]:
    """The tests of its area that reach its function, or else all that reach it."""
    tests, area = state().tests_by_mangled_function_name[function_of(mutant)], _area(mutant)
    return {test for test in tests if test.startswith(area)} or tests


def _try(mutant: str) -> list[MutantResult]:
    """Run a mutant's tests, the likeliest killer first."""
    began, log, hint = time.monotonic(), _log(mutant), _hints().get(mutant)
    log.touch()
    ordered = likeliest_first(mutant, _tests_of(mutant), log.read_text(), state().duration_by_test)
    tests = [_collected()[name] for name in sorted(ordered, key=lambda test: test != hint)]
    result = _run([mutant], tests)
    seconds = time.monotonic() - began
    is_caught = result.verdict in (RunVerdict.FAILED, RunVerdict.HUNG)
    if is_caught and (seconds > _SLOW_KILL_S or result.test == hint):
        _append(log.with_name(HINTS.name), mutant, result.test)
    return [_record(mutant, result, seconds)]


def _try_listed(group: list[str]) -> list[MutantResult]:
    """Run all the tests of several listed survivors, with those mutants on together."""
    began, names = time.monotonic(), set().union(*map(_tests_of, group))
    tests = [test for name, test in _collected().items() if name in names]
    results = try_together(_run, tests, group)
    return [_record(*each, (time.monotonic() - began) / len(group)) for each in results]


def _log(mutant: str) -> Path:
    return configuration.get_mutants_dir() / f"{mutant.rpartition('.')[0]}.log"


def _record(mutant: str, result: RunResult, seconds: float) -> MutantResult:
    _append(_log(mutant), mutant, *result[:3])
    return MutantResult(mutant, EXIT_CODES[result.verdict], seconds)


@functools.cache
def _hints() -> dict[str, str]:
    return dict(line.split("\t") for line in HINTS.read_text().splitlines())


def _append(path: Path, *fields: str) -> None:
    with path.open("a") as file:
        print(*fields, sep="\t", file=file)


def likeliest_first(
    mutant: str, tests: Iterable[str], log: str, seconds: dict[str, float]
) -> Sequence[str]:
    """Sort tests by their chance of killing the mutant, for each second that they take.

    The chance is highest for a test that has killed a nearby mutant of the same function.
    """
    function, _, number = mutant.rpartition("__mutmut_")
    chances = Counter[str]()
    for line in log.split("\n")[:-1]:  # another worker may be writing the last
        other, verdict, test, _ = line.split("\t")
        other_function, _, other_number = other.rpartition("__mutmut_")
        if verdict == RunVerdict.FAILED:
            distance = abs(int(number) - int(other_number))
            chances[test] += 10 + 100 / (1 + distance) if other_function == function else 2
    ranks, cases = {}, Counter[str]()
    for test in sorted(tests):
        # Each further case of one test is less likely to fail where the others passed.
        cases[stem := test.partition("[")[0]] += 1
        ranks[test] = (seconds[test] + _FIXTURES_S) / (cases[stem] ** -0.5 + chances[test])
    return sorted(ranks, key=ranks.__getitem__)
