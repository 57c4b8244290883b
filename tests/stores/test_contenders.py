"""What a replica that waits for a live lease may do to the store."""

import fcntl
from contextlib import closing

import pytest

from tenure import LeaseHeldError, LeaseRecord
from tenure.stores import open_lease_store
from tenure.testing import ManualRuntime


@pytest.mark.spec("LEASE-3", "LIMIT-6")
def test_a_live_lease_is_refused_without_the_file_lock(tmp_path):
    clock = ManualRuntime()
    with closing(open_lease_store(tmp_path, runtime=clock)) as store:
        granted = store.acquire("acme/t", "owner", "here", 1000)
        assert granted == LeaseRecord(1, "owner", "here", clock.wall_ms() + 1000)

        with (tmp_path / "leases.db.lock").open() as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            with pytest.raises(LeaseHeldError) as raised:
                store.acquire("acme/t", "contender", None, 1000)

    assert raised.value.record == granted
