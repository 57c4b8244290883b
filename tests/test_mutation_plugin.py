"""The real `mutmut run`, with this project's plugin, on a project of a few functions."""

import json
import socket
import subprocess
import sys
from pathlib import Path

import psycopg
import pytest

from mutation.guard import ROOT
from mutation.plugin import forbid_connections, likeliest_first
from mutation.results import EXIT_CODES
from mutation.verdict import RunVerdict

pytestmark = pytest.mark.realtime

SETTINGS = """
[tool.mutmut]
source_paths = ["src"]
only_mutate = {}
pytest_add_cli_args = ["-p", "mutation.plugin"]
pytest_add_cli_args_test_selection = ["tests"]
"""
SOURCE = """
import socket

def checked():
    return 1

def unchecked():
    return 1

class Small:
    def method(self):
        return 1

def ends():
    while False:
        pass

def stays_here(address):
    if False:
        socket.create_connection(address).close()
"""
TESTS = """
import subprocess
from tenure import small

def test_all():
    assert b"unchecked__mutmut" not in subprocess.check_output("set", shell=True)
    assert small.checked() == small.Small().method() == 1
    small.unchecked(), small.ends(), small.stays_here({})
"""


@pytest.fixture
def listener():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        yield listener
        with pytest.raises(BlockingIOError):  # nobody came
            listener.accept()


@pytest.fixture
def run_mutmut(tmp_path, listener):
    def run(*patterns):
        files = {
            "pyproject.toml": SETTINGS.format(json.dumps(patterns)),
            "src/tenure/__init__.py": "",
            "src/tenure/small.py": SOURCE,
            "tests/test_small.py": TESTS.format(listener.getsockname()),
        }
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        command = [Path(sys.executable).with_name("mutmut"), "run"]
        environment = {"PYTHONPATH": str(ROOT), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        return subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True
        )

    return run


def test_mutmut_keeps_each_verdict_under_its_own_code(run_mutmut, tmp_path):
    assert run_mutmut("src/tenure/*").returncode == 0

    results = json.loads((tmp_path / "mutants/src/tenure/small.py.meta").read_text())
    assert {
        name: results["exit_code_by_key"][f"tenure.small.{name}__mutmut_1"]
        for name in ("x_checked", "xǁSmallǁmethod", "x_unchecked", "x_ends", "x_stays_here")
    } == {
        "x_checked": EXIT_CODES[RunVerdict.FAILED],
        "xǁSmallǁmethod": EXIT_CODES[RunVerdict.FAILED],
        "x_unchecked": EXIT_CODES[RunVerdict.PASSED],
        "x_ends": EXIT_CODES[RunVerdict.HUNG],
        "x_stays_here": EXIT_CODES[RunVerdict.FAILED],
    }


def test_a_pattern_that_matches_no_file_is_an_error(run_mutmut):
    run = run_mutmut("src/tenure/*", "src/tenure/moved.py")

    assert run.returncode == 1
    assert "no file matches src/tenure/moved.py" in run.stdout


def test_no_driver_gets_as_far_as_a_server(listener, monkeypatch):
    host, port = address = listener.getsockname()
    forbid_connections(monkeypatch)

    with socket.socket() as plain:
        for reach in (
            lambda: plain.connect(address),
            lambda: socket.create_connection(address),
            lambda: socket.gethostbyname(host),
            lambda: psycopg.connect(host=host, port=port, connect_timeout=2),
            lambda: psycopg.Connection.connect(host=host, port=port, connect_timeout=2),
        ):
            with pytest.raises(pytest.fail.Exception, match="no test may"):
                reach()


def test_every_test_is_kept_and_the_killer_of_a_neighbour_goes_first():
    seconds = {"slow": 0.5, "killer": 0.1, "quick": 0.01}
    log = "m.f__mutmut_1\tfailed\tkiller\tKeyError\nm.f__mutmut_2\thung\tslow\t\nm.f__mut"

    assert likeliest_first("m.f__mutmut_3", seconds, "", seconds) == ["quick", "killer", "slow"]
    assert likeliest_first("m.f__mutmut_3", seconds, log, seconds) == ["killer", "quick", "slow"]
