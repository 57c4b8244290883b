"""The benchmarks still run. Their figures are not judged here."""

from xml.etree import ElementTree

import pytest

from tests.benchmarks.__main__ import line, main
from tests.benchmarks.measure import Figure


@pytest.mark.slow
@pytest.mark.realtime
def test_every_benchmark_runs_at_a_small_scale(tmp_path, capsys):
    main(["--scale", "0.02", "--plot", str(tmp_path / "plot.svg")])

    assert len(capsys.readouterr().out.splitlines()) > 25
    assert len(ElementTree.parse(tmp_path / "plot.svg").findall("{*}rect")) > 5


def test_a_missed_target_is_marked():
    assert "missed" in line(Figure("time", 2.6, "", must=2.5))
    assert "missed" not in line(Figure("speed", 2.6, "", must=2.5, more_is_better=True))
