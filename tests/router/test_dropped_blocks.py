"""A `with tenant.transaction()` block whose exit never ran."""

import pytest

from tests.fleet import book, seats


@pytest.mark.spec("STALL-5")
def test_a_block_that_is_dropped_inside_a_lock_only_queues(tenant):
    raw, block = tenant._handle.ledger.raw, tenant.transaction()
    book("never")(block.__enter__())

    with raw.lock:
        del block
        assert raw.db.in_transaction

    assert tenant.run(seats) == []
