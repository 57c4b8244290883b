import re

import pytest

from models import test_exploration as exploration
from models import test_lease_drift as drift
from models import test_lease_induction as induction
from models import test_lease_rules as lease_rules
from models import test_simulation as simulation
from models.protocol import ProtocolModel
from models.proving import action, members
from models.report import evidence, page
from models.report.evidence import TaggedTest
from models.traces import Arrow, Counterexample
from mutation.guard import Guard
from mutation.source import ROOT, definitions_in

STATEMENTS = {"A-1": "First.", "A-2": "See [format](format.md).", "ASSUME-1": "Taken on trust."}
PROOF = TaggedTest("proved of the code", "models/test_p.py", "test_it_holds")
TEST = TaggedTest("tested", "tests/test_t.py", "test_it_works")
GUARD = Guard("no check", "A-2", "tenant_id", "hex", "", "tests/test_t.py::test_it_works[1]")


def test_a_requirement_with_no_check_and_a_check_with_no_requirement_are_problems():
    guard = GUARD._replace(requirement="B-2")

    assert page.problems(STATEMENTS, {"A-1": [TEST], "B-1": [TEST]}, [guard]) == [
        "A-2 has no check",
        "B-1 is not in spec/",
        "B-2 is not in spec/",
    ]


def test_a_counterexample_alone_is_no_check():
    checks = {"A-1": [PROOF._replace(kind="needed")], "A-2": [TEST]}

    assert page.problems(STATEMENTS, checks, []) == ["A-1 has no check"]


@pytest.mark.parametrize(
    ("test", "kind"),
    [
        (drift.test_that_margin_is_enough_for_every_ttl_drift_and_step, "proved of the design"),
        (induction.test_at_most_one_holder_is_inside_its_fence, "proved of the design"),
        (lease_rules.test_acquire, "proved of the code"),
        (lease_rules.test_a_lease_is_over_from_its_expiry_on, "proved of the code"),
        (exploration.test_a_script_that_can_never_succeed_fails, "explored in the code"),
        (drift.test_what_the_default_margin_covers, "tested"),
        (induction.test_the_assumption_about_clocks_is_needed_to_the_millisecond, "needed"),
        (induction.test_without_its_guard_a_run_breaks_an_invariant, "needed"),
        (simulation.test_seeded_walks_break_no_promise, "simulated"),
        (simulation.test_a_pinned_story_breaks_no_promise, "tested"),
    ],
)
def test_a_check_is_classed_by_what_it_does(test, kind):
    assert evidence.kind_of("models/test_any.py", test) == kind


def test_a_requirement_is_listed_under_its_strongest_evidence():
    text = page.render(STATEMENTS, {"A-1": [PROOF, TEST], "A-2": [TEST]}, [GUARD], {})

    assert "| proved of the code | [A-1](#a-1) |\n| proved of the design |  |" in text
    assert "| simulated |  |\n| tested | [A-2](#a-2) |" in text
    assert "| ASSUME-1 | Taken on trust. | assumed |" in text
    assert text.endswith(
        "See [format](../spec/format.md).\n\n"
        "- **tested**: [tests/test_t.py](../tests/test_t.py)\n"
        "- broken guard [no check](../src/tenure/ids.py),"
        " caught by [it works](../tests/test_t.py)\n"
    )


def test_a_story_becomes_a_sequence_diagram():
    steps = [Arrow("owner 1", "store", "put; late"), Arrow("store", "store", "x < 1")]

    assert list(page.diagram(Counterexample("the confirm", "A-1", "lost", steps)))[3:] == [
        "    participant p0 as owner 1",
        "    participant p1 as store",
        "    p0->>p1: put#59; late",
        "    Note over p1: x #60; 1",
        "```",
    ]


def test_the_specification_is_read_whole():
    statements = evidence.statements()

    assert next(iter(statements)) == "ID-1"
    assert statements["LEASE-2"].endswith("A lease is over when `expiry <= now`.")
    assert {"OPS-L1", "LIMIT-WEB-2"} <= statements.keys()
    assert statements["ASSUME-5"].endswith("as its file format document says.")


def test_the_design_review_links_each_action_to_a_function_that_exists():
    page = ROOT / "docs" / "design-review.md"
    rows = re.findall(r"^\| (`.+?`) \| .+? \| (.+) \|$", page.read_text(), re.MULTILINE)
    rows = [(names, cell) for names, cell in rows if "../src/" in cell]
    links = [link for _, cell in rows for link in re.findall(r"\[`(.+?)`\]\((.+?)\)", cell)]

    listed = [name.strip("`") for names, _ in rows for name in names.split(", ")]
    assert sorted(listed) == sorted(members(ProtocolModel, action))
    for function, path in links:
        assert function in [each.name for each in definitions_in(page.parent / path)]
