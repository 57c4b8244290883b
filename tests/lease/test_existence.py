import pytest

from tenure.lease.rules import LeaseRecord, Position, exists


@pytest.mark.spec("LEASE-10")
@pytest.mark.parametrize(("floor", "expected"), [(1, True), (2, False), (3, False)])
def test_a_watermark_at_or_below_the_floor_counts_as_none(floor, expected):
    assert exists(LeaseRecord(epoch=3, floor=floor, watermark=Position(2, 9))) is expected
