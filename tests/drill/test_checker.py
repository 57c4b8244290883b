"""Each invariant goes red on a history that breaks it, and stays green on its nearest neighbour."""

import pytest

from tenure.drill.checker import ViolationKind, check
from tenure.drill.history import Alarm, CallKind, CallOutcome, ObservedGrant
from tests.drill.histories import HistoryBuilder

pytestmark = pytest.mark.spec("DRILL-5")

OLD, NEW = (1, 1), (2, 2)  # replica and epoch


@pytest.fixture
def builder():
    builder = HistoryBuilder()
    builder.grant(*OLD)
    return builder


def breaches(history):
    return [violation.breach for violation in check(history)]


def test_a_clean_takeover_passes(builder):
    first = builder.write(*OLD, 1)
    builder.grant(*NEW)
    builder.call(CallKind.STRICT_READ, *NEW, (1, first))
    second = builder.write(*NEW, 2)

    assert breaches(builder.ends_with(first, second)) == []


def test_an_acknowledged_write_that_is_missing_is_lost(builder):
    first, second = builder.write(*OLD, 1), builder.write(*OLD, 2)

    [violation] = check(builder.ends_with(first))

    assert (violation.breach, violation.tenant, violation.at) == (
        ViolationKind.LOST,
        1,
        builder.now,
    )
    assert f"write {second} by replica 1 in epoch 1" in violation.text


def test_acknowledged_writes_keep_their_order(builder):
    first, second = builder.write(*OLD, 1), builder.write(*OLD, 2)

    assert breaches(builder.ends_with(second, first)) == [ViolationKind.SHOWN_LOST] * 2


@pytest.mark.parametrize("kind", [CallKind.READ, CallKind.STRICT_READ])
def test_an_unknown_write_must_survive_once_a_read_has_shown_it(builder, kind):
    unknown = builder.write(*OLD, 1, outcome=CallOutcome.UNKNOWN)
    other = builder.write(*OLD, 1, outcome=CallOutcome.UNKNOWN)
    builder.call(kind, *OLD, (1, unknown))

    assert breaches(builder.ends_with(unknown)) == []
    assert breaches(builder.ends_with()) == [ViolationKind.SHOWN_LOST]
    assert breaches(builder.ends_with(other)) == [ViolationKind.SHOWN_LOST]


def test_a_refused_write_never_appears(builder):
    refused = builder.write(*OLD, 1, outcome=CallOutcome.REFUSED)

    assert breaches(builder.ends_with()) == []
    assert breaches(builder.ends_with(refused)) == [ViolationKind.REFUSED_APPEARS]


def test_an_unknown_write_is_whole_or_absent(builder):
    unknown = builder.write(*OLD, 1, outcome=CallOutcome.UNKNOWN)

    assert breaches(builder.ends_with()) == breaches(builder.ends_with(unknown)) == []
    assert breaches(builder.ends_with(unknown, twins=[])) == [ViolationKind.TORN]
    assert breaches(builder.ends_with(twins=[unknown])) == [ViolationKind.TORN]


def test_a_write_appears_once_and_only_where_it_was_sent(builder):
    write = builder.write(*OLD, 1)

    assert breaches(builder.ends_with(write, write)) == [ViolationKind.STRAY]
    assert breaches(builder.ends_with(write, 99)) == [ViolationKind.STRAY]
    builder.ends_with(write)
    assert breaches(builder.ends_with(write, tenant=2)) == [ViolationKind.STRAY]


@pytest.mark.parametrize(
    ("kind", "found"), [(CallKind.STRICT_READ, [ViolationKind.STALE]), (CallKind.READ, [])]
)
def test_only_a_plain_read_may_be_stale(builder, kind, found):
    builder.grant(*NEW)
    write = builder.write(*NEW, 1)
    builder.call(kind, *OLD)

    assert breaches(builder.ends_with(write)) == found


def test_a_strict_read_may_miss_a_write_that_it_overlaps(builder):
    write = builder.write(*OLD, 1)
    builder.call(CallKind.STRICT_READ, *OLD, sent_at=builder.now - 0.1)

    assert breaches(builder.ends_with(write)) == []


def test_a_write_never_goes_before_one_that_had_ended(builder):
    earlier, later = builder.write(*OLD, 2), builder.write(*OLD, 1)

    assert breaches(builder.ends_with(later, earlier)) == [ViolationKind.STALE]


def test_a_write_does_not_count_itself_as_found(builder):
    first, second = builder.write(*OLD, 1), builder.write(*OLD, 1)

    assert ViolationKind.STALE in breaches(builder.ends_with(first, second))


def test_a_stale_plain_read_excuses_no_later_strict_one(builder):
    write = builder.write(*OLD, 1)
    builder.call(CallKind.READ, *OLD)
    builder.call(CallKind.STRICT_READ, *OLD)

    assert breaches(builder.ends_with(write)) == [ViolationKind.STALE]


@pytest.mark.parametrize("replica", [1, 2])
def test_an_epoch_is_granted_once(builder, replica):
    builder.grant(replica, 1)

    assert breaches(builder.ends_with()) == [ViolationKind.TWO_OWNERS]


def test_nobody_serves_in_the_epoch_of_another(builder):
    write = builder.write(2, 1, 1)

    assert breaches(builder.ends_with(write)) == [ViolationKind.TWO_OWNERS]


def test_a_deposed_owner_that_acknowledges_is_a_second_writer_even_if_nothing_is_lost(builder):
    builder.grant(*NEW)
    write = builder.write(*OLD, 1)

    assert breaches(builder.ends_with(write)) == [ViolationKind.TWO_WRITERS]


def test_a_write_confirmed_before_a_freeze_may_be_acknowledged_after_it(builder):
    sent_at = builder.now
    builder.grant(*NEW)
    second = builder.write(*NEW, 2)
    first = builder.write(*OLD, 1, sent_at=sent_at)

    assert breaches(builder.ends_with(first, second)) == []


def test_a_grant_that_is_reported_late_hides_no_newer_one(builder):
    builder.grant(3, 3)
    builder.history.grants.append(ObservedGrant(1, 2, 2, builder.now))
    write = builder.write(*NEW, 1)

    assert breaches(builder.ends_with(write)) == [ViolationKind.TWO_WRITERS]


def test_tenants_do_not_depose_each_other(builder):
    builder.grant(*NEW, tenant=2)
    builder.ends_with(builder.write(*NEW, 1, tenant=2), tenant=2)

    assert breaches(builder.ends_with(builder.write(*OLD, 1))) == []


@pytest.mark.spec("DRILL-6")
def test_an_alarm_is_a_violation(builder):
    builder.history.alarms.append(Alarm(3, 1, "replica 1 raised CopyDamagedError"))

    assert breaches(builder.ends_with()) == [ViolationKind.ALARM]


@pytest.mark.spec("DRILL-6")
def test_two_writers_are_found_without_a_ledger():
    builder = HistoryBuilder()
    builder.grant(1, 1)
    builder.grant(2, 2)
    builder.write(1, 1, 1)
    builder.write(2, 2, 2, outcome=CallOutcome.REFUSED)

    assert [violation.breach for violation in check(builder.history)] == [ViolationKind.TWO_WRITERS]
