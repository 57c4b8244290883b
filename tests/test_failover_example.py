import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.realtime

EXAMPLE = Path(__file__).parents[1] / "docs" / "examples" / "failover.py"
SHORT_TERM = "TTL = 10", "TTL = 2"


def run(tmp_path, *edits):
    text = EXAMPLE.read_text()
    for old, new in edits:
        assert old in text
        text = text.replace(old, new)
    (script := tmp_path / "failover.py").write_text(text)
    return subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=60)


@pytest.mark.spec("COPY-3", "DEAD-2", "DEAD-3", "REMOTE-5")
@pytest.mark.parametrize("ttl", [2, pytest.param(10, marks=pytest.mark.slow)])
def test_the_example_fails_over_and_loses_nothing(tmp_path, ttl):
    done = run(tmp_path, ("TTL = 10", f"TTL = {ttl}"))

    assert (done.returncode, done.stderr) == (0, "")
    killed_s, frozen_s = map(float, re.findall(r"came ([\d.]+) s later", done.stdout))
    # A lease has at least three quarters of its term left when its owner stops.
    assert frozen_s > ttl / 2
    assert killed_s < 0.75 * ttl or sys.platform != "linux"
    assert int(re.search(r"Acknowledged: (\d+)\. Found: \d+\. Lost: 0\.", done.stdout)[1]) > 1000


@pytest.mark.slow
def test_the_example_notices_a_loss(tmp_path):
    done = run(tmp_path, SHORT_TERM, ("select * from booking", "select * from booking limit 1, -1"))

    assert done.returncode == 1
    assert "Lost: 1." in done.stdout
