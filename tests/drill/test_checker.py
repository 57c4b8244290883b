"""Each invariant goes red on a history that breaks it, and stays green on its nearest neighbour."""

import pytest

from tenure.drill.checker import Breach, check
from tenure.drill.history import Alarm, Grant, Kind, Outcome
from tests.drill.histories import Story

pytestmark = pytest.mark.spec("DRILL-5")

OLD, NEW = (1, 1), (2, 2)  # replica and epoch


@pytest.fixture
def story():
    story = Story()
    story.grant(*OLD)
    return story


def breaches(history):
    return [violation.breach for violation in check(history)]


def test_a_clean_takeover_passes(story):
    first = story.write(*OLD, 1)
    story.grant(*NEW)
    story.call(Kind.STRICT_READ, *NEW, (1, first))
    second = story.write(*NEW, 2)

    assert breaches(story.ends_with(first, second)) == []


def test_an_acknowledged_write_that_is_missing_is_lost(story):
    first, second = story.write(*OLD, 1), story.write(*OLD, 2)

    [violation] = check(story.ends_with(first))

    assert (violation.breach, violation.tenant, violation.at) == (Breach.LOST, 1, story.now)
    assert f"write {second} by replica 1 in epoch 1" in violation.text


def test_acknowledged_writes_keep_their_order(story):
    first, second = story.write(*OLD, 1), story.write(*OLD, 2)

    assert breaches(story.ends_with(second, first)) == [Breach.SHOWN_LOST] * 2


@pytest.mark.parametrize("kind", [Kind.READ, Kind.STRICT_READ])
def test_an_unknown_write_must_survive_once_a_read_has_shown_it(story, kind):
    unknown = story.write(*OLD, 1, outcome=Outcome.UNKNOWN)
    other = story.write(*OLD, 1, outcome=Outcome.UNKNOWN)
    story.call(kind, *OLD, (1, unknown))

    assert breaches(story.ends_with(unknown)) == []
    assert breaches(story.ends_with()) == [Breach.SHOWN_LOST]
    assert breaches(story.ends_with(other)) == [Breach.SHOWN_LOST]


def test_a_refused_write_never_appears(story):
    refused = story.write(*OLD, 1, outcome=Outcome.REFUSED)

    assert breaches(story.ends_with()) == []
    assert breaches(story.ends_with(refused)) == [Breach.REFUSED_APPEARS]


def test_an_unknown_write_is_whole_or_absent(story):
    unknown = story.write(*OLD, 1, outcome=Outcome.UNKNOWN)

    assert breaches(story.ends_with()) == breaches(story.ends_with(unknown)) == []
    assert breaches(story.ends_with(unknown, twins=[])) == [Breach.TORN]
    assert breaches(story.ends_with(twins=[unknown])) == [Breach.TORN]


def test_a_write_appears_once_and_only_where_it_was_sent(story):
    write = story.write(*OLD, 1)

    assert breaches(story.ends_with(write, write)) == [Breach.STRAY]
    assert breaches(story.ends_with(write, 99)) == [Breach.STRAY]
    story.ends_with(write)
    assert breaches(story.ends_with(write, tenant=2)) == [Breach.STRAY]


@pytest.mark.parametrize(("kind", "found"), [(Kind.STRICT_READ, [Breach.STALE]), (Kind.READ, [])])
def test_only_a_plain_read_may_be_stale(story, kind, found):
    story.grant(*NEW)
    write = story.write(*NEW, 1)
    story.call(kind, *OLD)

    assert breaches(story.ends_with(write)) == found


def test_a_strict_read_may_miss_a_write_that_it_overlaps(story):
    write = story.write(*OLD, 1)
    story.call(Kind.STRICT_READ, *OLD, sent_at=story.now - 0.1)

    assert breaches(story.ends_with(write)) == []


def test_a_write_never_goes_before_one_that_had_ended(story):
    earlier, later = story.write(*OLD, 2), story.write(*OLD, 1)

    assert breaches(story.ends_with(later, earlier)) == [Breach.STALE]


def test_a_write_does_not_count_itself_as_found(story):
    first, second = story.write(*OLD, 1), story.write(*OLD, 1)

    assert Breach.STALE in breaches(story.ends_with(first, second))


def test_a_stale_plain_read_excuses_no_later_strict_one(story):
    write = story.write(*OLD, 1)
    story.call(Kind.READ, *OLD)
    story.call(Kind.STRICT_READ, *OLD)

    assert breaches(story.ends_with(write)) == [Breach.STALE]


@pytest.mark.parametrize("replica", [1, 2])
def test_an_epoch_is_granted_once(story, replica):
    story.grant(replica, 1)

    assert breaches(story.ends_with()) == [Breach.TWO_OWNERS]


def test_nobody_serves_in_the_epoch_of_another(story):
    write = story.write(2, 1, 1)

    assert breaches(story.ends_with(write)) == [Breach.TWO_OWNERS]


def test_a_deposed_owner_that_acknowledges_is_a_second_writer_even_if_nothing_is_lost(story):
    story.grant(*NEW)
    write = story.write(*OLD, 1)

    assert breaches(story.ends_with(write)) == [Breach.TWO_WRITERS]


def test_a_write_confirmed_before_a_freeze_may_be_acknowledged_after_it(story):
    sent_at = story.now
    story.grant(*NEW)
    second = story.write(*NEW, 2)
    first = story.write(*OLD, 1, sent_at=sent_at)

    assert breaches(story.ends_with(first, second)) == []


def test_a_grant_that_is_reported_late_hides_no_newer_one(story):
    story.grant(3, 3)
    story.history.grants.append(Grant(1, 2, 2, story.now))
    write = story.write(*NEW, 1)

    assert breaches(story.ends_with(write)) == [Breach.TWO_WRITERS]


def test_tenants_do_not_depose_each_other(story):
    story.grant(*NEW, tenant=2)
    story.ends_with(story.write(*NEW, 1, tenant=2), tenant=2)

    assert breaches(story.ends_with(story.write(*OLD, 1))) == []


@pytest.mark.spec("DRILL-6")
def test_an_alarm_is_a_violation(story):
    story.history.alarms.append(Alarm(3, 1, "replica 1 raised CopyDamagedError"))

    assert breaches(story.ends_with()) == [Breach.ALARM]


@pytest.mark.spec("DRILL-6")
def test_two_writers_are_found_without_a_ledger():
    story = Story()
    story.grant(1, 1)
    story.grant(2, 2)
    story.write(1, 1, 1)
    story.write(2, 2, 2, outcome=Outcome.REFUSED)

    assert [violation.breach for violation in check(story.history)] == [Breach.TWO_WRITERS]
