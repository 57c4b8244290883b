"""The layout of a lease row, and the format check."""

import re

import pytest

from tenure.errors import StoreMismatchError
from tenure.lease.rules import LeaseRecord, Position
from tenure.stores.rows import COLUMNS, check_format, from_row, name_range, new_identity, to_row


def test_a_row_holds_each_field_under_its_column():
    record = LeaseRecord(7, "me", "here", 1000, 2, Position(5, 9))

    row = to_row("acme/a", record)

    assert dict(zip(COLUMNS.split(", "), row, strict=True)) == {
        "name": "acme/a",
        "epoch": 7,
        "owner": "me",
        "address": "here",
        "expires_ms": 1000,
        "floor": 2,
        "watermark_epoch": 5,
        "watermark_sequence": 9,
    }
    assert from_row(row) == ("acme/a", record)
    assert from_row(row)[1].watermark.sequence == 9


@pytest.mark.parametrize("prefix", ["", "a", "a/", "a%", "a_"])
def test_a_range_holds_exactly_the_names_with_its_prefix(prefix):
    low, high = name_range(prefix)
    names = [start + chr(code) for start in ("", "a", "a/", "a~") for code in range(32, 127)]

    assert [n for n in names if low <= n < high] == [n for n in names if n.startswith(prefix)]
    assert (low, high) == (prefix, prefix + chr(127))


@pytest.mark.spec("LEASE-9")
def test_identities_are_128_random_bits():
    assert re.fullmatch("[0-9a-f]{32}", new_identity())
    assert new_identity() != new_identity()


@pytest.mark.spec("COPY-20")
def test_only_format_1_is_read():
    check_format("1")
    with pytest.raises(StoreMismatchError, match="format '2'"):
        check_format("2")
