"""Runs collected tests against a mutant in a forked child: passed, failed, hung or error.

A busy machine must not change the verdict, so:

- A test hangs when it has *computed* for too long, or *slept* for too long. Time in which it waits
  for a core counts as neither.
- A failure stands at once if the test had a core from its start to its failure, unless the error
  could come from the system, such as a full disk.
- Any other failure, and every hang, must be confirmed: the test must pass without the mutant, and
  then go wrong with it again.
"""

import json
import os
import resource
import select
import shutil
import signal
import sqlite3
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple, NoReturn

import pytest
from _pytest.runner import runtestprotocol
from _pytest.warnings import catch_warnings_for_item

# A test's limit is these seconds, plus this multiple of what it takes without the mutant.
FIRST_LIMIT = 0.25, 3
SECOND_LIMIT = 1.0, 5
MAX_TEST_S = 900
"""On the clock. A test that takes longer gets no verdict."""
MAX_BYTES = {resource.RLIMIT_DATA: 4 << 30, resource.RLIMIT_FSIZE: 1 << 30}
"""Of memory, with the stacks of threads, and of one file: a mutant may grow without end."""

_MAX_OFF_CORE_S = 0.01
_POLL_S = 0.02
_CRASHES = signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT
_SYSTEM_ERRORS = OSError, MemoryError, sqlite3.OperationalError
_MEMORY = "/dev/shm"
_MIN_FREE_BYTES = 1 << 30  # a container often has only 64 MiB there


class RunVerdict(StrEnum):
    """How a run of tests against a mutant ended. `FAILED` and `HUNG` mean that it was caught."""

    PASSED = "passed"
    FAILED = "failed"
    HUNG = "hung"
    ERROR = "error"
    """The run says nothing about the mutant."""


class RunResult(NamedTuple):
    """A verdict, with the test and the error that led to it."""

    verdict: RunVerdict
    test: str = ""
    """The node id of the test that did not pass."""
    cause: str = ""
    """For a failure, the exception's type or the signal. For an error, what went wrong."""
    message: str = ""
    """The start of the exception's text."""


class _Attempt(NamedTuple):
    """One child's run through the tests."""

    result: RunResult
    passed: int
    """How many tests passed before the one that did not."""
    is_sure: bool
    """Whether the failure stands without being confirmed."""
    seconds: float


def run_mutant(
    tests: Sequence[pytest.Item],
    mutate: Callable[[], object],
    baseline_s: Mapping[str, float],
    virtual: tuple[str, ...] = (),
) -> RunResult:
    """Run `tests` in order, until one does not pass.

    Their session must be open, and this process must hold the shipped code: each child calls
    `mutate` to break its own. `baseline_s` has the tests' usual durations, by node id. One that is
    missing or wrong costs time, but changes no verdict. The tests must be known to pass: judge
    them once with a `mutate` that does nothing. Tests under the paths in `virtual` read no real
    clock, so a wait for a core casts no doubt on their failures.
    """
    while tests:
        limits = [_limit(FIRST_LIMIT, baseline_s.get(test.nodeid, 0)) for test in tests]
        first = _run(tests, mutate, limits, virtual)
        if first.result.verdict in (RunVerdict.PASSED, RunVerdict.ERROR) or first.is_sure:
            return first.result
        second = _confirm(tests[first.passed], mutate, first.result)
        if second.verdict != RunVerdict.PASSED:
            return second
        tests = tests[first.passed + 1 :]
    return RunResult(RunVerdict.PASSED)


def _confirm(test: pytest.Item, mutate: Callable[[], object], first: RunResult) -> RunResult:
    """Run a test that went wrong again: first without the mutant, and then with it."""
    baseline = _run([test], lambda: None, [MAX_TEST_S])
    if baseline.result.verdict != RunVerdict.PASSED:
        return RunResult(
            RunVerdict.ERROR, test.nodeid, "it does not pass without the mutant either"
        )
    limits = [_limit(SECOND_LIMIT, baseline.seconds)]
    second = _run([test], mutate, limits)
    if (
        second.result.verdict in (first.verdict, RunVerdict.PASSED, RunVerdict.ERROR)
        or second.is_sure
    ):
        return second.result
    # It hung once and failed once, so neither has been seen twice.
    return _run([test], mutate, limits).result


def _limit(rule: tuple[float, int], baseline_s: float) -> float:
    base_s, factor = rule
    return base_s + factor * baseline_s


def scratch_folder() -> Path:
    """Make a temporary folder, in memory if there is room, since a mutant needs no real fsyncs."""
    has_room = os.access(_MEMORY, os.W_OK) and shutil.disk_usage(_MEMORY).free > _MIN_FREE_BYTES
    parent = _MEMORY if has_room else None
    return Path(tempfile.mkdtemp(prefix="tenure-mutant-", dir=parent))


def _run(
    tests: Sequence[pytest.Item],
    mutate: Callable[[], object],
    limits: Sequence[float],
    virtual: tuple[str, ...] = (),
) -> _Attempt:
    scratch, began = scratch_folder(), time.monotonic()
    scratch.chmod(0o755)  # a test's server may run as another user
    reader, writer = os.pipe()
    if not (child := os.fork()):
        _ForkedRunner(writer, virtual).run(tests, mutate, limits, scratch)
    os.close(writer)
    try:
        passed, ending = _watch(child, reader, limits)
    finally:
        # A test that goes wrong is not torn down, so end whatever it has started.
        for kill in os.killpg, os.kill:
            with suppress(ProcessLookupError, PermissionError):
                kill(child, signal.SIGKILL)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        os.close(reader)
        shutil.rmtree(scratch, ignore_errors=True)
    verdict, cause, message, is_sure = ending or _report_from_status(status)
    test = tests[passed].nodeid if passed < len(tests) else ""
    result = RunResult(RunVerdict(verdict), test, cause, message)
    return _Attempt(result, passed, is_sure, time.monotonic() - began)


class _ChildReport(NamedTuple):
    """How the child's run ended, as it reports that or as its parent infers it."""

    verdict: RunVerdict
    cause: str = ""
    message: str = ""
    is_sure: bool = False


def _watch(child: int, reader: int, limits: Sequence[float]) -> tuple[int, _ChildReport | None]:
    """Follow the child until it ends or sleeps too long. Returns how many tests passed, and why it
    ended.

    The child writes an empty line for each test that passes, and then its report. The report is
    None here if the child died without one.
    """
    heard, slept_s = b"", 0.0
    while True:
        ending = heard.lstrip(b"\n")
        passed = len(heard) - len(ending)
        if ending.endswith(b"\n"):
            return passed, _ChildReport(*json.loads(ending))
        if passed == len(limits):
            return passed, _ChildReport(RunVerdict.PASSED)
        if slept_s > limits[passed]:
            return passed, _ChildReport(RunVerdict.HUNG)
        if select.select([reader], [], [], _POLL_S)[0]:
            if not (more := os.read(reader, 4096)):
                return passed, None
            heard, slept_s = heard + more, 0.0
        elif _is_asleep(child):
            slept_s += _POLL_S


def _is_asleep(process: int) -> bool:
    """Whether no thread runs or waits for a core or the disk. Without /proc, always true."""
    try:
        stats = [path.read_text() for path in Path(f"/proc/{process}/task").glob("*/stat")]
    except OSError:  # a thread has just ended
        return False
    return all(stat.rpartition(") ")[2][0] in "SZ" for stat in stats)


def _report_from_status(status: int) -> _ChildReport:
    if status == -signal.SIGPROF:
        return _ChildReport(RunVerdict.HUNG)
    if -status in _CRASHES:
        return _ChildReport(RunVerdict.FAILED, signal.Signals(-status).name)
    return _ChildReport(RunVerdict.ERROR, f"its process ended with status {status}")


class _ForkedRunner:
    """Runs the tests in the child. It exits at the first failure, as a teardown could hang."""

    def __init__(self, writer: int, virtual: tuple[str, ...]) -> None:
        self._writer = writer
        self._virtual = virtual

    def run(
        self,
        tests: Sequence[pytest.Item],
        mutate: Callable[[], object],
        limits: Sequence[float],
        scratch: Path,
    ) -> NoReturn:
        try:
            os.setpgid(0, 0)
            for timer in signal.SIGPROF, signal.SIGALRM:
                signal.signal(timer, signal.SIG_DFL)  # which ends the process, even inside C
            signal.alarm(MAX_TEST_S)
            for kind, size in MAX_BYTES.items():
                with suppress(ValueError):  # the limit is lower already, or the system has none
                    resource.setrlimit(kind, (size, size))
            config = tests[0].config
            config._tmp_path_factory._basetemp = scratch.resolve()
            config.pluginmanager.register(self)
            mutate()
            for test, following, limit_s in zip(tests, [*tests[1:], None], limits, strict=True):
                self._run_one(test, following, limit_s)
                os.write(self._writer, b"\n")
        except BaseException as error:
            self._end(_ChildReport(RunVerdict.ERROR, type(error).__name__, str(error)[:200]))
        finally:
            os._exit(0)

    def _run_one(self, test: pytest.Item, following: pytest.Item | None, limit_s: float) -> None:
        signal.alarm(MAX_TEST_S)
        signal.setitimer(signal.ITIMER_PROF, limit_s)
        self._is_virtual = test.nodeid.startswith(self._virtual)
        self._off_core_before_s = _off_core_s()
        try:
            # This leaves out pytest-timeout, which would report a slow test as failed.
            with catch_warnings_for_item(test.config, test.ihook, "runtest", test):
                reports = runtestprotocol(test, log=False, nextitem=following)
        except KeyboardInterrupt as error:  # tests raise one on purpose, and it may escape
            self._fail(error)
        if any(report.failed for report in reports):
            self._fail(AssertionError("it was expected to fail"))

    @pytest.hookimpl(tryfirst=True)  # before pytest spends time on a traceback
    def pytest_runtest_makereport(self, item: pytest.Item, call: pytest.CallInfo[None]) -> None:
        excused = pytest.skip.Exception, pytest.xfail.Exception
        is_wrong = call.excinfo and not call.excinfo.errisinstance(excused)
        if is_wrong and not item.get_closest_marker("xfail"):
            self._fail(call.excinfo.value)

    def _fail(self, error: BaseException) -> NoReturn:
        had_a_core = _off_core_s() - self._off_core_before_s < _MAX_OFF_CORE_S
        is_sure = (had_a_core or self._is_virtual) and not _is_system_error(error)
        message = ""
        with suppress(Exception):  # the mutant may have broken this too
            message = str(error)[:200]
        self._end(_ChildReport(RunVerdict.FAILED, type(error).__name__, message, is_sure))

    def _end(self, ending: _ChildReport) -> NoReturn:
        os.write(self._writer, json.dumps(ending).encode() + b"\n")
        os._exit(0)


def _is_system_error(error: BaseException | None) -> bool:
    """Whether the error, or one that led to it, may come from a lack of memory or disk."""
    chain = []
    while error is not None and error not in chain:
        chain.append(error)
        error = error.__cause__ or error.__context__
    return any(isinstance(each, _SYSTEM_ERRORS) for each in chain)


def _off_core_s() -> float:
    """A clock that runs only while this thread does not."""
    return time.monotonic() - time.thread_time()
