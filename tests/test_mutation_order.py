"""The mutants of order: which are made, which may be excused, and how they are counted."""

import json
import subprocess
import sys

import pytest

from mutation.order import report
from mutation.order.excuses import SURVIVES, TESTED, Excuse, excuses
from mutation.order.mutants import all_mutants, broken_together, mutants_of
from mutation.source import ROOT, definitions_in
from mutation.together import disjoint_groups
from mutation.verdict import RunResult, RunVerdict

SOURCE = """
def f(self, done):
    log = self.open()
    log.put()
    if done:
        self.confirm()
        self.count = 1
        self.other = 2
    return log.close()
"""
TRY = """
import json, sys
from mutation.order.mutants import all_mutants
from mutation.order.trial import try_mutants
from mutation.session import with_tests

catchers, suite = json.loads(sys.argv[1]), ("tests/lease/test_fence.py",)
mutants, suites = [m for m in all_mutants() if m.name in catchers], dict.fromkeys(catchers, suite)
results = with_tests(suite, lambda tests: try_mutants(mutants, suites, catchers, tests))
print(json.dumps({name: result.verdict for name, result in results.items()}))
"""


@pytest.fixture(scope="module")
def names():
    return [mutant.name for mutant in all_mutants()]


def test_each_call_is_deleted_and_each_pair_of_steps_is_swapped(tmp_path):
    (tmp_path / "any.py").write_text(SOURCE)
    [definition] = definitions_in(tmp_path / "any.py")
    made = {mutant.change: mutant.broken_text() for mutant in mutants_of(definition)}

    assert list(made) == [
        "without log.put()",
        "if done before log.put()",
        "without self.confirm()",
        "self.count = before self.confirm()",
    ]
    assert made["without log.put()"] == SOURCE.lstrip().replace("log.put()", "pass")
    assert "self.count = 1\n        self.confirm()\n" in made["self.count = before self.confirm()"]


def test_mutants_that_share_no_statement_are_applied_together(tmp_path):
    (tmp_path / "any.py").write_text("def f():\n    a()\n    b()\n    c()\n    d()\n")
    [definition] = definitions_in(tmp_path / "any.py")
    groups = disjoint_groups([*mutants_of(definition)], lambda mutant: mutant.statements)

    assert [" ".join(broken_together(group).split()[2:]) for group in groups] == [
        "pass pass pass pass",
        "b() a() d() c()",
        "a() c() b() d()",
    ]


def test_a_file_of_the_protocol_that_has_moved_is_an_error():
    with pytest.raises(SystemExit, match="matches no file"):
        all_mutants(("copies/gone.py",))


def test_the_list_fits_the_code(names):
    assert {excuse.kind for excuse in excuses(names).values()} == {TESTED, SURVIVES}


@pytest.mark.parametrize(
    ("kind", "reason", "mutants", "told"),
    [
        (TESTED, "why", ["Log.gone: without f()"], "is no mutant"),
        (TESTED, "", ["Replica._close_at_exit: without self.close()"], "has no reason"),
        ("other", "why", ["Replica._close_at_exit: without self.close()"], "is neither"),
        (TESTED, "why", ["Replica._close_at_exit: without self.close()"] * 2, "listed twice"),
        (TESTED, "why", ["confirmed: without grant.lease.confirm()"], "caught by the models"),
        (
            SURVIVES,
            "why",
            ["Epoch.write_base_renew_and_sweep: without snapshotter.sweep()"],
            "caught by the models",
        ),
    ],
)
def test_a_faulty_excuse_is_refused(tmp_path, names, kind, reason, mutants, told):
    (tmp_path / "list").write_text(f"[[{kind}]]\nreason = {reason!r}\nmutants = {mutants}")

    with pytest.raises(SystemExit, match=told):
        excuses(names, tmp_path / "list")


def test_an_essential_function_cannot_be_renamed_out_of_the_rule(tmp_path, names):
    (tmp_path / "list").touch()

    with pytest.raises(SystemExit, match=r"Snapshotter\.prune has no step"):
        excuses([name.replace(".prune:", ".trim:") for name in names], tmp_path / "list")


@pytest.mark.parametrize(
    ("kind", "verdict", "column"),
    [
        (None, RunVerdict.FAILED, report.BY_MODELS),
        (None, RunVerdict.HUNG, report.HUNG),
        (None, RunVerdict.PASSED, report.MISSED),
        (None, RunVerdict.ERROR, report.MISSED),
        (TESTED, RunVerdict.FAILED, report.BY_TESTS),
        (TESTED, RunVerdict.PASSED, report.MISSED),
        (SURVIVES, RunVerdict.PASSED, report.LISTED),
        (SURVIVES, RunVerdict.FAILED, report.MISSED),
        (SURVIVES, RunVerdict.ERROR, report.MISSED),
    ],
)
def test_each_verdict_is_counted_in_its_column(kind, verdict, column):
    mutant = all_mutants(("copies/log.py",))[0]
    listed = {mutant.name: Excuse(kind, "why")} if kind else {}
    found = report.account([mutant], listed, {mutant.name: RunResult(verdict)})

    assert found.counts == {"copies/log.py": {column: 1}}
    assert bool(found.problems) == (column == report.MISSED)


@pytest.mark.realtime
def test_the_last_catcher_decides_nothing():
    test = "tests/lease/test_fence.py::test_a_refused_renewal_is_a_loss_for_good"
    cases = {
        "_renew: without lease._end()": (test, "failed"),
        "TenantLease.confirm: without self._end()": (test, "failed"),
        "TenantLease.renew: without self._one_at_a_time()": ("gone", "failed"),
        "_renew: renewals = before deadlines =": (test, "passed"),
    }
    catchers = json.dumps({name: catcher for name, (catcher, _) in cases.items()})
    printed = subprocess.check_output([sys.executable, "-c", TRY, catchers], cwd=ROOT, text=True)

    assert json.loads(printed.splitlines()[-1]) == {name: v for name, (_, v) in cases.items()}
