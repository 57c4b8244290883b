"""What the conformance checks of both stores share: throwaway names, races and the report."""

import reprlib
import secrets
from collections.abc import Callable, Sequence
from functools import partial
from typing import Generic, NamedTuple, TypeVar

from tenure.errors import TenureError
from tenure.ids import organization_prefix, tenant_name
from tenure.runtime import Runtime
from tenure.waiting import STORE_WAIT_S, Once

S = TypeVar("S")
T = TypeVar("T")

RACERS = 8
ROUNDS = 5

_BRIEF = reprlib.Repr()
_BRIEF.maxother = _BRIEF.maxstring = 200


class CheckResult(NamedTuple):
    """What one check found. `problem` is None if the store passed."""

    name: str
    promise: str
    problem: str | None
    seconds: float


class ConformanceError(TenureError, AssertionError):
    """A store broke its contract. `failures` holds the checks that showed it."""

    def __init__(self, failures: Sequence[CheckResult]) -> None:
        super().__init__(failures)
        self.failures = failures

    def __str__(self) -> str:
        lines = (f"\n  {f.name} ({f.promise}): {f.problem}" for f in self.failures)
        return "the store does not conform:" + "".join(lines)


class _CheckError(Exception):
    """A check found wrong behaviour, as opposed to an error that the store raised."""


def require(condition: bool, problem: str) -> None:
    if not condition:
        raise _CheckError(problem)


def expect(what: str, found: object, wanted: object) -> None:
    if found != wanted:
        raise _CheckError(f"{what}: expected {_BRIEF.repr(wanted)}, found {_BRIEF.repr(found)}")


class CheckRun(Generic[S]):
    """One run of one check: the store, and a throwaway organization that nobody else uses."""

    def __init__(self, store: S, runtime: Runtime) -> None:
        self.store = store
        self.runtime = runtime
        self._organization = f"tenure-check-{secrets.token_hex(8)}"
        self.prefix = organization_prefix(self._organization)
        self.names: list[str] = []

    def new_name(self) -> str:
        """Return a new tenant's name, which sorts after those before it."""
        self.names.append(tenant_name(self._organization, f"t-{len(self.names):032x}"))
        return self.names[-1]

    def race(self, call: Callable[[int], T], racers: int = RACERS) -> list[T]:
        """Start `call(0)`, `call(1)` and so on together on threads, and return their results."""
        start = self.runtime.signal()

        def racer(number: int) -> T | Exception:
            start.wait(STORE_WAIT_S)
            try:
                return call(number)
            except Exception as error:
                return error  # it is raised below, once all threads have ended

        jobs = [Once(self.runtime, partial(racer, number)) for number in range(racers)]
        for job in jobs:
            self.runtime.spawn(job.run)
        start.set()
        results: list[T] = []
        for outcome in [job.result() for job in jobs]:
            if isinstance(outcome, Exception):
                raise outcome
            results.append(outcome)
        return results


StoreCheck = Callable[[CheckRun[S]], None]
OnResult = Callable[[CheckResult], object]
"""Is called with the result of each check as soon as that has run."""


def run_checks(
    store: S,
    checks: Sequence[tuple[StoreCheck[S], str]],
    clean_up: StoreCheck[S],
    runtime: Runtime | None,
    on_result: OnResult | None,
) -> None:
    """Run and clean up after each check, and raise `ConformanceError` at the end if any failed."""
    runtime = runtime or Runtime()
    failures = []
    for check, promise in checks:
        run = CheckRun(store, runtime)
        started = runtime.monotonic()
        try:
            problem = _problem(check, run)
        finally:
            cleanup = _problem(clean_up, run)
        name = check.__name__.lstrip("_")
        result = CheckResult(name, promise, problem or cleanup, runtime.monotonic() - started)
        if result.problem:
            failures.append(result)
        if on_result:
            on_result(result)
    if failures:
        raise ConformanceError(failures)


def _problem(check: StoreCheck[S], run: CheckRun[S]) -> str | None:
    """Run one check, and return what went wrong, or None if it passed."""
    try:
        check(run)
    except _CheckError as finding:
        return str(finding)
    except TenureError as error:
        return f"{type(error).__name__}: {error}"
    except Exception as error:
        # Report only the type, since a driver's message may quote a password.
        return f"the store raised {type(error).__name__}"
    return None
