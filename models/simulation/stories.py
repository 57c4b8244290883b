"""What goes wrong without each guard: its pinned story, replayed against the broken source."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from models.story import Step, Story
from mutation.guard import ROOT, SOURCE, Guard
from mutation.guards.simulation import GUARDS, STORIES


def stories() -> list[Story]:
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return list(pool.map(_story, GUARDS))


def _story(guard: Guard) -> Story:
    with tempfile.TemporaryDirectory() as folder:
        source = shutil.copytree(SOURCE, Path(folder) / "tenure")
        (source / guard.path).write_text(guard.broken_source())
        command = [sys.executable, "-m", "models.simulation.narration", STORIES[guard.name]]
        env = {**os.environ, "PYTHONPATH": folder}
        run = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, timeout=60)
    if run.returncode:
        raise AssertionError(f"{guard.name}: {run.stderr}")
    requirement, violation, steps = json.loads(run.stdout)
    return Story(guard.name, requirement, violation, [Step(*step) for step in steps])
