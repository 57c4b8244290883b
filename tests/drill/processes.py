"""The drill as a user runs it: a process, with children of its own."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager
from itertools import islice
from textwrap import dedent

from tenure.drill.faults import schedule
from tests.servers.support import eventually

PATIENCE_S = 100


class DrillProcess:
    """A running `tenure drill`, whose output goes to files in `folder`."""

    def __init__(self, process, folder):
        self.process = process
        self.folder = folder

    def remarks(self):
        return (self.folder / "stderr").read_text()

    def wait_for_first_fault(self):
        def has_begun():
            assert self.process.poll() is None, self.remarks()
            return "acknowledged" in self.remarks()

        eventually(has_begun, PATIENCE_S)

    def finish(self, code, seconds=0):
        ended_with = self.process.wait(seconds + PATIENCE_S)
        output = (self.folder / "stdout").read_text()
        assert ended_with == code, output[:3000] + self.remarks()
        return output

    def result(self, code, seconds=0):
        return json.loads(self.finish(code, seconds))

    def children(self):
        return {
            pid: rest for pid, (parent, *rest) in living().items() if parent == self.process.pid
        }


def living():
    """Each process's parent, state and command."""
    table = subprocess.check_output(["ps", "-Aww", "-o", "pid=,ppid=,stat=,args="], text=True)
    rows = (line.split(maxsplit=3) for line in table.splitlines())
    return {
        int(pid): (int(up), state[0], *rest) for pid, up, state, *rest in rows if state[0] != "Z"
    }


@contextmanager
def drilling(folder, *options, patch="", **variables):
    """`patch` runs first in the drill and in each replica: the product itself has no hooks."""
    (folder / "tmp").mkdir()
    (folder / "sitecustomize.py").write_text(dedent(patch))
    path = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    with open(folder / "stdout", "w") as stdout, open(folder / "stderr", "w") as stderr:
        process = subprocess.Popen(
            [sys.executable, "-m", "tenure", "drill", *map(str, options)],
            env=os.environ | {"PYTHONPATH": path, "TMPDIR": str(folder / "tmp")} | variables,
            stdout=stdout,
            stderr=stderr,
            process_group=0,
        )
    try:
        yield DrillProcess(process, folder)
    finally:
        process.kill()
        process.wait(PATIENCE_S)


def seed_that_starts_with(*faults):
    return next(
        seed for seed in range(100_000) if (*islice(schedule(seed), len(faults)),) == faults
    )
