"""The figures and the picture."""

from xml.etree import ElementTree

import pytest

from tenure.drill.checker import check
from tenure.drill.history import Alarm, CallOutcome, DrillHistory, FaultKind
from tenure.drill.report import FailoverTimes, draw, summarize
from tests.drill.histories import HistoryBuilder

SVG = "{http://www.w3.org/2000/svg}"


@pytest.fixture
def history():
    """A kill, a stall, a handoff, a replica that follows itself, and a lost write."""
    builder = HistoryBuilder()
    first = builder.grant(1, 1)
    kept = [builder.write(1, 1, 1), builder.write(1, 1, 2, outcome=CallOutcome.UNKNOWN)]
    builder.write(1, 1, 3, outcome=CallOutcome.UNKNOWN)
    builder.fault(FaultKind.KILL, first)
    builder.grant(4, 2)  # it never serves
    second = builder.grant(2, 3, restore_s=2)
    kept.append(builder.write(2, 3, 3))
    builder.fault(FaultKind.FREEZE, second, stalled=True)
    builder.write(2, 3, 4, outcome=CallOutcome.REFUSED)
    builder.history.released.add((1, 3))
    builder.history.packs_stored |= {"read", "unread"}
    builder.history.packs_read |= {"read", "stored just before a kill"}
    builder.grant(3, 4)
    kept.append(builder.write(3, 4, 4))
    builder.grant(3, 5)
    builder.write(3, 5, 5)
    builder.grant(1, 1, tenant=2)
    builder.ends_with(builder.write(1, 1, 1, tenant=2), tenant=2)
    return builder.ends_with(*kept)


@pytest.mark.spec("DRILL-10")
def test_the_counts(history):
    figures = summarize(history, check(history), ttl=1)

    assert (figures.acknowledged, figures.lost, figures.refused) == (5, 1, 1)
    assert (figures.unknown, figures.unknown_kept) == (2, 1)
    assert (figures.takeovers, figures.handoffs, figures.stalls) == (1, 1, 1)
    assert (figures.packs, figures.packs_read) == (2, 1)
    assert figures.faults == {"freeze": 1, "kill": 1}


@pytest.mark.spec("DRILL-10")
@pytest.mark.parametrize(("ttl", "on_time"), [(3.7, 1), (3.6, 0)])
def test_a_failover_runs_from_the_kill_to_the_next_acknowledged_write(history, ttl, on_time):
    assert summarize(history, [], ttl).failover == FailoverTimes(
        count=1, on_time=on_time, median_s=6, max_s=6, median_restore_s=2, max_without_restore_s=4
    )


def picture(history, ttl=1):
    return ElementTree.fromstring(draw(history, check(history), ttl, "a <title>"))


@pytest.mark.spec("DRILL-11")
def test_the_timeline_names_owners_epochs_faults_and_violations(history):
    history.alarms.append(Alarm(5, None, "<odd> & worse"))

    texts = {element.text for element in picture(history).iter()}

    assert {"a <title>", "tenant 2", "r1 kill", "r2 freeze (stall)", "e4"} <= texts
    assert "replica 2, epoch 3: 1 writes acknowledged" in texts
    assert {violation.text for violation in check(history)} <= texts


@pytest.mark.spec("DRILL-11")
@pytest.mark.parametrize(("ttl", "panels"), [(1, 1), (0.25, 4)])
def test_a_long_timeline_wraps_and_stays_inside_the_picture(history, ttl, panels):
    svg = picture(history, ttl)

    assert [element.text for element in svg].count("tenant 1") == panels
    assert {element.tag.removeprefix(SVG) for element in svg} == {"title", "rect", "text"}
    for box in svg.iter(f"{SVG}rect"):
        for edge, size in ("x", "width"), ("y", "height"):
            assert 0 <= float(box.get(edge)) <= float(svg.get(size)) - float(box.get(size))


@pytest.mark.spec("DRILL-10", "DRILL-11")
def test_a_drill_that_never_got_going_still_has_results():
    history = DrillHistory(alarms=[Alarm(0.5, None, "replica 1 ended by itself")])

    assert summarize(history, check(history), 1).failover is None
    assert "a <title>" in picture(history).itertext()
