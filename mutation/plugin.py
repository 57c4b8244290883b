"""A pytest plugin for `mutmut run`. mutmut makes the mutants and keeps the results; this runs them.

mutmut would start pytest anew for each mutant. Here the tests are collected once, and
`verdict.judge` runs them. Each mutant meets its own area's tests and no others: nearly every test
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

from mutation.results import EXIT_CODES, STAMP, fingerprint
from mutation.verdict import RunResult, RunVerdict, run_mutant, scratch_folder

_PROTOCOL_TESTS = "tests/router/", "tests/copies/", "tests/operations/"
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
    "tenure.operations.": "tests/operations/",
    "tenure.stores.": "tests/stores/",
    "tenure.": "tests/router/",
}
HINTS = Path(__file__).with_name("killers.tsv")
"""For each mutant that was slow to kill in an earlier run, the test to try first."""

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
        gc.collect()
        gc.freeze()  # or each child's first collection copies all of this process's memory
        self.pool = ProcessPoolExecutor(count, multiprocessing.get_context("fork"))
        results = [
            *self.pool.map(_run_mutant, [""] * count, [names[n::count] for n in range(count)])
        ]
        print(*results, sep="\n")
        return max(EXIT_CODES[result.verdict] for result in results)

    def run_forced_fail(self) -> int:
        """mutmut checks that a test fails if every function does."""
        result = self.pool.submit(_run_mutant, get_mutant_under_test(), [*_collected()]).result()
        return int(result.verdict == RunVerdict.FAILED)

    def startup(self) -> None:
        self.running: set[Future[MutantResult]] = set()
        # mutmut would write a whole module's results again after each of its mutants.
        self.unsaved: set[SourceFileMutationData] = set()
        self.save = SourceFileMutationData.save
        SourceFileMutationData.save = lambda data: self.unsaved.add(data)

    def has_capacity(self) -> bool:
        return len(self.running) <= self.max_workers  # one more is queued, so no worker idles

    def submit(self, mutant_name: str, *_: object) -> None:
        self.running.add(self.pool.submit(_try, mutant_name))

    def pending_count(self) -> int:
        return len(self.running)

    def wait_for_result(self) -> MutantResult:
        done = wait(self.running, return_when=FIRST_COMPLETED).done.pop()
        self.running.remove(done)
        return done.result()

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


def _run_mutant(mutant: str, names: Iterable[str]) -> RunResult:
    def mutate() -> None:
        set_mutant_under_test(mutant)
        del os.environ["MUTANT_UNDER_TEST"]  # in a program that a test starts, it could connect
        # A mutant may lose its folder, and would then leave files in the system's.
        tempfile.tempdir = str(tests[0].config._tmp_path_factory.getbasetemp())

    tests = [_collected()[name] for name in names]
    with change_cwd(configuration.get_mutants_dir()):
        return run_mutant(tests, mutate, state().duration_by_test)


def _try(mutant: str) -> MutantResult:
    """Run the tests of a mutant's area that reach its function, the likeliest killer first."""
    began = time.monotonic()
    function = mutant.rpartition("__mutmut_")[0]
    tests = state().tests_by_mangled_function_name[function]
    area = next(folder for prefix, folder in AREAS.items() if mutant.startswith(prefix))
    own = [test for test in tests if test.startswith(area)] or tests
    log = configuration.get_mutants_dir() / f"{mutant.rpartition('.')[0]}.log"
    log.touch()
    ordered = likeliest_first(mutant, own, log.read_text(), state().duration_by_test)
    hint = _hints().get(mutant)
    result = _run_mutant(mutant, sorted(ordered, key=lambda test: test != hint))
    seconds = time.monotonic() - began
    _append(log, mutant, *result[:3])
    if result.verdict == RunVerdict.FAILED and (seconds > _SLOW_KILL_S or result.test == hint):
        _append(log.with_name(HINTS.name), mutant, result.test)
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
