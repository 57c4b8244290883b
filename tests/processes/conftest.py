"""Fixtures for the tests that start real Python processes on one embedded folder."""

import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

PRELUDE = """
import os, sys, time
import tenure
from models.defaults import ACME, ALICE
from tests.fleet import book, seats
data = sys.argv[1]
"""


@pytest.fixture
def data(tmp_path):
    return tmp_path / "data"


@pytest.fixture
def spawn(data):
    """Starts a Python process on a script that finds the embedded folder in `data`."""
    children = []

    def start(script, *arguments):
        command = [sys.executable, "-c", PRELUDE + textwrap.dedent(script), data, *arguments]
        root = Path(__file__).parents[2]
        children.append(subprocess.Popen(command, cwd=root, stdout=subprocess.PIPE, text=True))
        return children[-1]

    yield start
    for child in children:
        child.kill()
        child.wait()
        child.stdout.close()
