"""Run named broken guards: `python -m mutation.named [part of a name]`."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from mutation.guard import ROOT, SOURCE, Guard, all_guards

CAUGHT = "caught"
TIMED_OUT = "CHECK TIMED OUT"

_PYTEST_TIMEOUT = re.compile(r"Failed: Timeout|\+ Timeout \+")


def _pytest(checks: list[str], source: Path) -> subprocess.CompletedProcess[str]:
    command = [sys.executable, "-m", "pytest", "-xq", "-m", "", "-p", "no:cacheprovider", *checks]
    # PYTHONPATH, so that child processes run the broken code too.
    env = {**os.environ, "PYTHONPATH": str(source.parent), "TENURE_MUTATION": "1"}
    return subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, timeout=900)


def _try(guard: Guard) -> str:
    try:
        broken = guard.broken_source()
    except (LookupError, SyntaxError) as error:
        return f"DOES NOT APPLY: {error}"
    with tempfile.TemporaryDirectory() as folder:
        source = shutil.copytree(SOURCE, Path(folder) / "tenure")
        (source / guard.path).write_text(broken)
        try:
            run = _pytest([guard.check], source)
        except subprocess.TimeoutExpired:
            return TIMED_OUT
    if run.returncode == pytest.ExitCode.OK:
        return "SURVIVED"
    # A slow machine fails a check in this way too, whatever the edit.
    if _PYTEST_TIMEOUT.search(run.stdout):
        return TIMED_OUT
    if run.returncode != pytest.ExitCode.TESTS_FAILED or " failed" not in run.stdout:
        return f"CHECK DID NOT RUN: pytest exited with {run.returncode}"
    # Such an edit fails every check, and so shows nothing about this one.
    return "EDIT IS FAULTY: NameError" if "NameError" in run.stdout else CAUGHT


def try_guards(guards: list[Guard]) -> list[str]:
    """Each guard's verdict. Exits if a check fails even on the shipped code."""
    clean = _pytest(sorted({guard.check for guard in guards}), SOURCE)
    if clean.returncode != pytest.ExitCode.OK:
        sys.exit(f"{clean.stdout}{clean.stderr}\nThese checks must pass before a guard is broken.")
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return list(pool.map(_try, guards))


def main(wanted: str = "") -> int:
    guards = [guard for guard in all_guards() if wanted in guard.name or wanted in guard.path]
    if not guards:
        sys.exit(f"No guard's name or path holds {wanted!r}.")
    verdicts = try_guards(guards)
    for guard, verdict in zip(guards, verdicts, strict=True):
        print(f"{guard.requirement:10} {guard.name:64} {verdict}")
    return int(set(verdicts) != {CAUGHT})


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
