import time
from datetime import UTC, datetime, timedelta

import pytest

from tenure import UsageError
from tenure.copies.points import parse_when, time_text, to_time
from tenure.lease.rules import Position

pytestmark = pytest.mark.spec("OPS-3")

NOON_MS = int(datetime(2031, 5, 4, 12, tzinfo=UTC).timestamp()) * 1000


@pytest.mark.parametrize(
    "when",
    [
        "2031-05-04T12:00Z",
        "2031-05-04 17:45:00+05:45",
        "2031-05-05T02:00:00.000+14:00",
        "20310504T083000-0330",
        "1h30m",
        "90m",
        "5400s",
        "1.5h",
        "0.0625d",
        timedelta(minutes=90),
        datetime(2031, 5, 4, 12, tzinfo=UTC),
    ],
)
def test_every_zone_and_unit_is_honoured(when):
    assert parse_when(when, NOON_MS + 5_400_000) == NOON_MS


def test_a_position_is_never_taken_for_a_time_of_day():
    assert parse_when("12:30", 0) == parse_when((12, 30), 0) == Position(12, 30)


def test_a_time_that_is_printed_can_be_given_back():
    assert time_text(to_time(NOON_MS + 7)) == "2031-05-04T12:00:00.007Z"
    assert parse_when(time_text(to_time(NOON_MS + 7)), 0) == NOON_MS + 7


@pytest.mark.parametrize("when", ["2031-05-04T12:00", "2031-05-04", datetime(2031, 5, 4)])
def test_a_time_with_no_zone_is_refused(when):
    with pytest.raises(UsageError, match="needs its zone"):
        parse_when(when, 0)


@pytest.mark.parametrize(
    "when", ["", "15", "-5m", "15 m", "3:", "\u0663:1", "1:" + "9" * 63, "9" * 30 + "d", 15, (1,)]
)
def test_anything_else_is_refused_with_examples(when):
    with pytest.raises(UsageError, match="such as 3:17"):
        parse_when(when, 0)


def test_less_than_a_millisecond_is_dropped_and_the_longest_text_is_read():
    assert parse_when(timedelta(microseconds=1500), 9) == 8
    assert parse_when(to_time(7) + timedelta(microseconds=500), 0) == 7
    assert parse_when("1:" + "0" * 62, 0) == Position(1, 0)


def test_a_time_is_printed_in_utc_whatever_the_machines_zone():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", "EAST-5")
        time.tzset()
        text = time_text(to_time(NOON_MS))
    time.tzset()

    assert text == "2031-05-04T12:00:00.000Z"
