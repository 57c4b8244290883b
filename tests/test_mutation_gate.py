"""The gate must itself be able to fail."""

import json

import pytest

from mutation import __main__ as gate
from mutation import named, results
from mutation.guard import Guard
from mutation.order.report import OrderReport

GUARD = Guard("g", "ID-1", "tenant_id", "[:_ID_BYTES]", "", "tests/test_ids.py")
MUTATED = "def x_f__mutmut_orig():\n    return 1\ndef x_f__mutmut_1():\n    return 2\n"
SPANS = {"x_f__mutmut_orig": [1, 2], "x_f__mutmut_1": [3, 4]}
LISTED = '[[mutant]]\nfunction = "ids.f"\nold = "return 1"\nnew = "return 2"\n'


@pytest.fixture
def run_gate(tmp_path, monkeypatch):
    work = tmp_path / ".mutants"
    monkeypatch.setattr(results, "ROOT", tmp_path)
    monkeypatch.setattr(results, "WORK", work)
    monkeypatch.setattr(gate, "all_guards", lambda: [GUARD])

    def run(code, listed="", verdict=named.CAUGHT, stamp=None, of_order=()):
        files = {
            "pyproject.toml": "",
            "mutation/plugin.py": "",
            "mutation/survivors/ids.toml": listed,
            ".mutants/src/tenure/ids.py": MUTATED,
            ".mutants/src/tenure/ids.py.spans": json.dumps({"spans": SPANS}),
            ".mutants/src/tenure/ids.py.meta": json.dumps(
                {"exit_code_by_key": {"tenure.ids.x_f__mutmut_1": code}}
            ),
        }
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        (work / results.STAMP).write_text(stamp or results.fingerprint(tmp_path))
        monkeypatch.setattr(gate, "_try_all", lambda _: ([verdict], OrderReport({}, of_order, {})))
        return gate.main()

    return run


def test_it_passes_a_killed_mutant_and_a_survivor_with_a_reason(run_gate):
    assert run_gate(1) == 0
    assert run_gate(0, LISTED + 'equivalent = "because"') == 0


@pytest.mark.parametrize(
    ("arguments", "told"),
    [
        ((0,), "Survived"),
        ((33,), "Not tested"),
        ((None,), "Not tested"),
        ((1, LISTED + 'tuning = "because"'), "did not survive"),
        ((1, "", "SURVIVED"), "g: SURVIVED"),
        ((1, "", named.CAUGHT, None, ["f: without g()"]), "f: without g()"),
    ],
)
def test_it_fails_on_whatever_is_not_accounted_for(run_gate, capsys, arguments, told):
    assert run_gate(*arguments) == 1
    assert told in capsys.readouterr().out


def test_it_refuses_missing_or_stale_results_and_a_survivor_with_no_reason(run_gate):
    with pytest.raises(SystemExit, match="no results"):
        gate.main()
    with pytest.raises(SystemExit, match="stale"):
        run_gate(1, stamp="of other code")
    with pytest.raises(SystemExit, match="needs one reason"):
        run_gate(0, LISTED)
