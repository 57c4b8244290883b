import sys
from pathlib import Path

from tenure.cli import output
from tenure.cli.output import ProgressMeter
from tenure.runtime import Runtime
from tests.cli.calls import TENANT, tenure

MB = 1_000_000


class ManualClock(Runtime):
    now = 0.0

    def monotonic(self):
        return self.now


def report(steps):
    clock = ManualClock()
    with ProgressMeter("reading", "storing", runtime=clock) as meter:
        for now, done in steps:
            clock.now = now
            meter(done * MB, 8 * MB)


def test_a_log_gets_few_lines_and_quick_work_none(capsys):
    report([(0, 0), (0.9, 1), (1, 2), (5, 8), (5, 0), (6, 4), (7, 8)])

    assert capsys.readouterr().err.splitlines() == [
        "reading: 2.0 MB of 8.0 MB (25%)",
        "storing: 4.0 MB of 8.0 MB (50%)",
    ]


def test_a_terminal_gets_one_line_which_is_wiped_at_the_end(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)

    report([(1, 2), (1.01, 3), (1.2, 4)])

    assert capsys.readouterr().err.split("\r") == [
        "reading: 2.0 MB of 8.0 MB (25%)",
        "reading: 4.0 MB of 8.0 MB (50%)",
        " " * 31,
        "",
    ]


def test_import_and_export_report_their_phases(monkeypatch):
    monkeypatch.setattr(output, "QUIET_S", 0)
    monkeypatch.setattr(output, "_LOG_INTERVAL_S", 0)
    Path("shop.sql").write_text("create table t as select zeroblob(3000000)")

    imported = tenure("import", "acme", TENANT, "shop.sql").stderr
    exported = tenure("export", "acme", TENANT, "out.db").stderr

    assert imported.startswith("reading: ")
    assert "storing: 3.0 MB of 3.0 MB (100%)" in imported
    assert "exporting: 3.0 MB of 3.0 MB (100%)" in exported
