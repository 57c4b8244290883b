"""A permit that is released just as another caller joins the queue."""

import pytest

from tenure.waiting import FairLock


@pytest.mark.spec("ROUTE-3")
def test_a_release_cannot_miss_a_caller_who_is_about_to_queue(fleet, monkeypatch):
    lock = FairLock(fleet.store_runtime)
    assert lock.try_acquire("holder")

    def refused_and_then_released(owner):
        permit = FairLock.try_acquire(lock, owner)
        fleet.start(lock.release, "holder")
        return permit

    monkeypatch.setattr(lock, "try_acquire", refused_and_then_released)

    assert (lock.acquire("next", 5), fleet.world.now) == (1, 0)
