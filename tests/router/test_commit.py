import pytest

from tenure import OutcomeUnknownError
from tests.fleet import book, seats


@pytest.mark.spec("COPY-3", "LIMIT-1")
def test_a_frozen_owner_acknowledges_nothing_after_a_takeover(fleet, tenant):
    tenant.run(book("1A"))
    fleet.sleep(30)
    new = fleet.take_over()

    with pytest.raises(OutcomeUnknownError):
        tenant.run(book("12A"))

    assert new.run(seats) == ["1A"]
