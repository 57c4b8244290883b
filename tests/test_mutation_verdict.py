"""Each verdict on a mutant, from small real tests in a pytest of their own."""

import json
import subprocess
import sys

import pytest

from mutation.guard import ROOT

pytestmark = pytest.mark.realtime

CONFTEST = """
import json, os, pytest
from mutation import verdict

def mutate():
    os.environ["MUTATED"] = "yes"

def pytest_runtest_makereport(item):
    if item.name == "test_breaks_pytest":
        raise RuntimeError("inside pytest")

def pytest_runtestloop(session):
    verdict.FIRST_LIMIT, verdict.SECOND_LIMIT = (0.1, 0), (0.1, 3)
    tests = {item.name.removeprefix("test_"): item for item in session.items}
    results = {
        case: verdict.run_mutant([tests[name] for name in case.split()], mutate, {})
        for case in json.loads(os.environ["CASES"])
    }
    with open("results.json", "w") as file:
        json.dump(results, file)
    return True
"""
TESTS = """
import faulthandler, mmap, os, pathlib, signal, subprocess, threading, warnings, pytest

def is_mutated():
    return "MUTATED" in os.environ

def runs(name):
    "How often this test has met the mutant."
    with open(name, "a") as file:
        file.write("x" * is_mutated())
    return len(pathlib.Path(name).read_text())

def wait(seconds):
    threading.Event().wait(seconds)

def test_passes(tmp_path):
    assert not any(tmp_path.iterdir())

def test_is_skipped():
    pytest.skip()

def test_fails():
    assert not is_mutated()

def test_crashes():
    if is_mutated():
        None.missing

def test_is_interrupted():
    if is_mutated():
        raise KeyboardInterrupt

def test_fails_at_its_end(request):
    request.addfinalizer(test_fails)

@pytest.mark.filterwarnings("error")
def test_warns():
    if is_mutated():
        warnings.warn("of something")

def test_segfaults():
    if is_mutated():
        faulthandler.disable()
        os.kill(os.getpid(), signal.SIGSEGV)

def test_takes_too_much_memory():
    if is_mutated():
        mmap.mmap(-1, 5 << 30, mmap.MAP_PRIVATE)  # never touched, so harmless if it is granted

def test_fills_the_disk(tmp_path):
    if is_mutated():
        with open(tmp_path / "sparse", "w") as file:
            file.truncate(2 << 30)

def test_spins():
    runs("spins")
    while is_mutated():
        pass

def test_sleeps():
    runs("sleeps")
    wait(60 * is_mutated())

def test_hangs_once():
    wait(60 * (is_mutated() and runs("hangs_once") == 1))

def test_is_late_once():
    if is_mutated() and runs("is_late_once") == 1:
        wait(0.02)
        pytest.fail("too late")

def test_finds_the_disk_full_once():
    if is_mutated() and runs("finds_the_disk_full_once") == 1:
        raise OSError("no space left on device")

def test_hides_a_full_disk_once():
    if is_mutated() and runs("hides_a_full_disk_once") == 1:
        raise RuntimeError("the store is unavailable") from OSError("no space left on device")

def test_is_always_late():
    wait(0.02)
    pytest.fail("too late")

@pytest.mark.timeout(0.01)
def test_is_slow():
    wait(0.15)

def test_is_kept_from_its_core():
    if is_mutated():
        subprocess.run("kill -STOP $PPID; sleep 0.3; kill -CONT $PPID", shell=True)

def test_is_killed():
    os.kill(os.getpid(), signal.SIGKILL)

def test_breaks_pytest():
    pass
"""
CASES = {
    "passes is_skipped passes": ("passed", "", ""),
    "passes fails spins": ("failed", "fails", "AssertionError"),
    "crashes": ("failed", "crashes", "AttributeError"),
    "is_interrupted": ("failed", "is_interrupted", "KeyboardInterrupt"),
    "fails_at_its_end passes": ("failed", "fails_at_its_end", "AssertionError"),
    "warns": ("failed", "warns", "UserWarning"),
    "segfaults": ("failed", "segfaults", "SIGSEGV"),
    "fills_the_disk": ("failed", "fills_the_disk", "OSError"),
    "passes spins": ("hung", "spins", ""),
    "sleeps": ("hung", "sleeps", ""),
    "hangs_once fails": ("failed", "fails", "AssertionError"),
    "is_late_once": ("passed", "", ""),
    "finds_the_disk_full_once": ("passed", "", ""),
    "hides_a_full_disk_once": ("passed", "", ""),
    "is_slow": ("passed", "", ""),
    "is_always_late": ("error", "is_always_late", "it does not pass without the mutant either"),
    "is_killed": ("error", "is_killed", "its process ended with status -9"),
    "breaks_pytest": ("error", "breaks_pytest", "RuntimeError"),
}
if sys.platform == "linux":
    CASES["is_kept_from_its_core"] = "passed", "", ""
    CASES["takes_too_much_memory"] = "failed", "takes_too_much_memory", "OSError"


def test_only_the_mutant_makes_a_failure_or_a_hang_and_a_hang_is_seen_twice(tmp_path):
    (tmp_path / "conftest.py").write_text(CONFTEST)
    (tmp_path / "test_small.py").write_text(TESTS)
    environment = {
        "PYTHONPATH": str(ROOT),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "CASES": json.dumps([*CASES]),
    }

    command = [sys.executable, "-m", "pytest", "-p", "pytest_timeout"]
    subprocess.run(command, cwd=tmp_path, env=environment, check=True, timeout=100)

    results = json.loads((tmp_path / "results.json").read_text())
    assert {
        case: (verdict, test.partition("::test_")[2], cause)
        for case, (verdict, test, cause, _) in results.items()
    } == CASES
    assert (tmp_path / "spins").read_text() == (tmp_path / "sleeps").read_text() == "xx"
