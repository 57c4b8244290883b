import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.realtime

EXAMPLE = Path(__file__).parents[1] / "docs" / "examples" / "failover.py"


def run(script):
    return subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=60)


@pytest.mark.spec("COPY-3")
def test_the_example_fails_over_and_loses_nothing():
    done = run(EXAMPLE)

    assert (done.returncode, done.stderr) == (0, "")
    assert "took over in epoch 2" in done.stdout
    assert int(re.search(r"Acknowledged: (\d+)\. Found: \d+\. Lost: 0\.", done.stdout)[1]) > 500


@pytest.mark.slow
def test_the_example_notices_a_loss(tmp_path):
    lossy = tmp_path / "lossy.py"
    lossy.write_text(EXAMPLE.read_text().replace("values (?)", "select ?1 where ?1 != 7"))

    done = run(lossy)

    assert done.returncode == 1
    assert "Lost: 1." in done.stdout
