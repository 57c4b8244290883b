"""Run named broken guards: `python -m mutation.named [part of a name, function or path]...`."""

import os
import re
import shutil
import sys
import tempfile
import threading
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from types import FrameType
from typing import NamedTuple

import pytest

from mutation.catchers import last_catchers, save_catchers
from mutation.guard import Guard, all_guards
from mutation.session import (
    GENEROUS_DURATION_S,
    VIRTUAL_TIME_TESTS,
    child_messages,
    in_parallel,
    run_baseline,
    with_tests,
)
from mutation.source import SOURCE, apply, recompute
from mutation.verdict import RunVerdict, run_mutant

ACCOUNTED_FOR = CAUGHT, HUNG = "caught", "hung"

_MOSTLY_WAIT = "tests/servers/", "tests/web/"
_CRASHES = AttributeError, TypeError, ImportError, NameError
_CRASH_NAME = re.compile(r"\b(Attribute|Type|Import|ModuleNotFound|Name|UnboundLocal)Error\b")


class GuardTrial(NamedTuple):
    """What came of breaking one guard. A verdict in capitals is a problem."""

    verdict: str
    ran: tuple[str, ...] = ()
    """The node ids of the checks that ran, up to the one that caught it. Empty if none did."""
    crashes: frozenset[str] = frozenset()
    """The programming errors, such as `TypeError`, that were raised inside tenure meanwhile."""


def try_guards(guards: list[Guard], tests: list[pytest.Item]) -> list[GuardTrial]:
    """Break each guard and run its check. Exits if such a check fails on the unbroken code too."""
    try_one = partial(_try, tests, last_catchers())
    waiting = [guard for guard in guards if guard.check.startswith(_MOSTLY_WAIT)]
    computing = [guard for guard in guards if guard not in waiting]
    found = dict(zip(computing, in_parallel(try_one, computing), strict=True))
    found |= zip(waiting, in_parallel(try_one, waiting, per_core=2), strict=True)
    trials = [found[guard] for guard in guards]

    # Some checks provoke a crash on purpose. Watching is slow, so only these are watched.
    watched = {check for trial in trials if trial.crashes for check in trial.ran}
    others = {trial.ran[-1] for trial in trials if trial.ran} - watched
    run_baseline([test for test in tests if test.nodeid in others])
    baseline = run_baseline(
        [test for test in tests if test.nodeid in watched],
        lambda seen: _watch_for_crashes(seen.add),
    )

    def judged(trial: GuardTrial) -> GuardTrial:
        new = trial.crashes.difference(
            *(baseline[each].seen for each in trial.ran if each in baseline)
        )
        return GuardTrial(f"ONLY CRASHES: {min(new)}") if new else trial

    return list(map(judged, trials))


def _is_check(guard: Guard, test: pytest.Item) -> bool:
    return f"{test.nodeid}[".startswith((f"{guard.check}[", f"{guard.check}::"))


def _try(tests: list[pytest.Item], catchers: Mapping[str, str], guard: Guard) -> GuardTrial:
    try:
        broken = guard.broken_source()
    except (LookupError, SyntaxError) as error:
        return GuardTrial(f"DOES NOT APPLY: {error}")
    if not (checks := [test for test in tests if _is_check(guard, test)]):
        return GuardTrial(f"NO SUCH CHECK: {guard.check}")
    checks.sort(key=lambda check: check.nodeid != catchers.get(guard.name))
    ids = tuple(check.nodeid for check in checks)

    def mutate() -> None:
        apply(guard.definition, guard.broken_text())
        recompute(guard.definition)
        if any(check.get_closest_marker("realtime") for check in checks):
            # So that the processes which a check starts run the broken code too.
            source = shutil.copytree(SOURCE, Path(folder, "tenure"), dirs_exist_ok=True)
            (source / guard.path).write_text(broken)
            os.environ["PYTHONPATH"] = folder
        _watch_for_crashes(crashes.write)

    with tempfile.TemporaryDirectory() as folder, child_messages() as crashes:
        os.chmod(folder, 0o755)  # a check may run them as another user
        result = run_mutant(
            checks, mutate, dict.fromkeys(ids, GENEROUS_DURATION_S), VIRTUAL_TIME_TESTS
        )
        crashed = frozenset(crashes.read())
    if result.verdict == RunVerdict.PASSED:
        return GuardTrial("SURVIVED")
    if result.verdict == RunVerdict.ERROR:
        return GuardTrial(f"NO VERDICT: {result.test} {result.cause} {result.message}")
    # A crash fails any check that comes by, and so shows nothing about this one.
    if _CRASH_NAME.search(f"{result.cause} {result.message}"):
        return GuardTrial(f"ONLY CRASHES: {result.cause}: {result.message}")
    verdict = HUNG if result.verdict == RunVerdict.HUNG else CAUGHT
    return GuardTrial(verdict, ids[: ids.index(result.test) + 1], crashed)


def _watch_for_crashes(note: Callable[[str], None]) -> None:
    """Report each programming error as it passes through tenure, which may wrap or swallow it."""
    package = str(SOURCE)

    def on_call(frame: FrameType, *_: object) -> Callable | None:
        if not frame.f_code.co_filename.startswith(package):
            return None
        frame.f_trace_lines = False
        return on_event

    def on_event(frame: FrameType, event: str, raised: tuple) -> Callable:
        if event == "exception" and issubclass(raised[0], _CRASHES):
            note(f"{raised[0].__name__} in {frame.f_code.co_qualname}")
        return on_event

    threading.settrace(on_call)
    sys.settrace(on_call)


def main(*wanted: str) -> int:
    guards = [
        guard
        for guard in all_guards()
        if any(part in f"{guard.name} {guard.function} {guard.path}" for part in wanted or [""])
    ]
    if not guards:
        sys.exit(f"No guard's name, function or path holds any of {wanted}.")
    files = sorted({guard.check.partition("::")[0] for guard in guards})
    trials = dict(zip(guards, with_tests(files, partial(try_guards, guards)), strict=True))
    for guard, trial in trials.items():
        print(f"{guard.requirement:10} {guard.name:64} {trial.verdict}")
    # A guard that names a single test needs no line.
    caught = {guard: trial.ran[-1] for guard, trial in trials.items() if trial.ran}
    save_catchers({g.name: "" if test == g.check else test for g, test in caught.items()})
    return int(any(trial.verdict not in ACCOUNTED_FOR for trial in trials.values()))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
