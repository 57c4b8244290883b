"""Running the shell commands of a page in docs/."""

import os
import re
import subprocess
import sys
from pathlib import Path

from models.defaults import ALICE
from tenure import Router
from tests.fleet import book
from tests.operations.support import IDS

DOCS = Path(__file__).parents[2] / "docs"

# Every question is answered with yes.
_PRELUDE = 'tenure() { echo y | "$0" -m tenure "$@"; }\n'


def commands(text):
    return "".join(re.findall(r"^```sh\n(.*?)^```", text, re.DOTALL | re.MULTILINE))


def run(script, folder, **variables):
    """Each command must exit with 0, or with what its comment says. Returns the output."""
    checked = re.sub(r"# exits with (\d)", r"&& exit 9 || [ $? = \1 ]", script)
    done = subprocess.run(
        ["sh", "-ec", _PRELUDE + checked, sys.executable],
        cwd=folder,
        env=os.environ | {"TENANT": ALICE} | variables,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def make_shop(folder):
    """Three flushes, 1:1 to 1:3, and a snapshot after the first."""
    with Router(folder) as router:
        tenant = router.open_tenant(*IDS)
        tenant.run(book("12A"))
        tenant.snapshot()
        tenant.run(book("12B"))
        tenant.run(book("12C"))
