"""A named guard is found wherever it is, and only a real failure of its check catches it."""

import ast
import json
import subprocess
import sys

import pytest

from mutation import named
from mutation.guard import ROOT, Guard, all_guards
from mutation.guards.simulation import STORIES
from mutation.order.mutants import all_mutants, shape
from mutation.source import SOURCE, definitions_in, find, replaced

TRY = """
import json, sys
from mutation.guard import Guard
from mutation.named import try_guards
from mutation.session import with_tests

guards = [Guard(*fields) for fields in json.loads(sys.argv[1])]
trials = with_tests([guards[0].check], lambda tests: try_guards(guards, tests))
print(json.dumps([trial.verdict for trial in trials]))
"""
CHECK = "tests/copies/test_log.py::test_a_takeover_just_before_the_upload_fails_the_flush"
GUARD = Guard("g", "COPY-3", "SingleCalls.confirm", "segment.lease.confirm()", "pass", CHECK)


@pytest.mark.realtime
def test_a_crash_is_no_catch_even_where_the_package_wraps_it():
    expected = {
        GUARD: "caught",
        GUARD._replace(new="segment.lease.confirm(); 0"): "SURVIVED",
        GUARD._replace(new="segment.lease.missing()"): "ONLY CRASHES",
        GUARD._replace(new="segment.lease.confirm(1)"): "ONLY CRASHES",
        GUARD._replace(new="import missing"): "ONLY CRASHES",
        GUARD._replace(new="missing()"): "ONLY CRASHES",
        GUARD._replace(new="("): "DOES NOT APPLY",
        GUARD._replace(old="gone"): "DOES NOT APPLY",
        GUARD._replace(function="Log.gone"): "DOES NOT APPLY",
        GUARD._replace(check=CHECK[:-1]): "NO SUCH CHECK",
    }
    command = [sys.executable, "-c", TRY, json.dumps(list(expected))]
    printed = subprocess.check_output(command, cwd=ROOT, text=True).splitlines()[-1]

    assert [verdict.partition(":")[0] for verdict in json.loads(printed)] == [*expected.values()]


@pytest.mark.parametrize("stale", [{"function": "Log.gone"}, {"old": "gone"}])
def test_the_command_reports_a_guard_that_no_longer_applies(stale, monkeypatch, capsys):
    monkeypatch.setattr(named, "all_guards", lambda: [GUARD._replace(**stale)])
    monkeypatch.setattr(named, "with_tests", lambda files, work: work([]))
    monkeypatch.setattr(named, "in_parallel", lambda call, cases, **_: map(call, cases))
    monkeypatch.setattr(named, "run_baseline", lambda *_: {})
    monkeypatch.setattr(named, "save_catchers", lambda found: None)

    assert named.main() == 1
    assert "DOES NOT APPLY" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "source"),
    [
        ("f", "def f():\n    {}()\n    {}()\n"),
        ("C.f", "class C:\n  def f():\n    if x:\n      {}()\n      {}()\n"),
    ],
)
def test_an_edit_fits_any_indentation(tmp_path, name, source):
    (tmp_path / "any.py").write_text(source.format("a", "b"))
    definition = find(name, "a()\nb()", tmp_path / "any.py")
    broken = definition.file_with(replaced(definition.text, "a()\nb()", "b()\na()"))

    assert broken == source.format("b", "a")


def test_a_text_that_occurs_twice_names_no_place():
    with pytest.raises(LookupError, match="exactly once"):
        find("Log._flush_next", "self._")


def test_every_named_guard_still_applies_and_has_its_own_name():
    guards = all_guards()
    for guard in guards:
        guard.broken_source()

    assert len({guard.name for guard in guards}) == len(guards) >= 50


def test_no_named_guard_repeats_a_mutant_of_order_unless_a_story_shows_it():
    def edit(each):
        return each.definition, shape(each.broken_text())

    automatic = set(map(edit, all_mutants()))
    guards = [guard for guard in all_guards() if guard.name not in STORIES]

    assert edit(GUARD) in automatic
    assert [guard.name for guard in guards if edit(guard) in automatic] == []


def test_each_confirm_that_is_no_statement_has_a_guard_that_the_models_must_catch():
    def has_one(function):
        nodes = list(ast.walk(function))
        statements = [node.value for node in nodes if isinstance(node, ast.Expr)]
        calls = [node for node in nodes if isinstance(node, ast.Call) and node not in statements]
        return any("confirm" in ast.unparse(call.func) for call in calls)

    shipped = [each for file in SOURCE.rglob("*.py") for each in definitions_in(file)]
    needed = {each.name for each in shipped if "confirm" in each.text and has_one(each.node)}
    guards = [guard for guard in all_guards() if guard.name.endswith("does not confirm")]

    assert "Epoch.find_history" in needed
    assert needed <= {guard.function for guard in guards if guard.check.startswith("models/")}
