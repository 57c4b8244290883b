"""The manual clock. The fake stores are held to the conformance checks."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tenure.errors import FencedError, LeaseHeldError, UsageError
from tenure.lease.holder import TenantLease
from tenure.testing import ManualRuntime, MemoryLeaseStore

ALICE = "t-" + "a" * 32


def test_both_clocks_move_together_and_only_when_told():
    clock = ManualRuntime()
    start_ms = clock.wall_ms()

    clock.advance(1.5)
    clock.sleep(3600)

    assert (clock.monotonic(), clock.wall_ms() - start_ms) == (3601.5, 3_601_500)


@pytest.mark.parametrize("seconds", [-0.001, float("nan")])
def test_the_clock_never_goes_back(seconds):
    with pytest.raises(UsageError):
        ManualRuntime().advance(seconds)


def test_a_lease_runs_out_when_the_test_says_so():
    clock = ManualRuntime()
    store = MemoryLeaseStore(clock)
    old, new = (TenantLease(store, "acme", ALICE, ttl=10, runtime=clock) for _ in range(2))
    old.acquire()

    clock.advance(9.999)
    with pytest.raises(FencedError):
        old.check()
    with pytest.raises(LeaseHeldError):
        new.acquire()
    clock.advance(0.001)

    assert new.acquire().epoch == 2


@pytest.mark.realtime
def test_a_wait_ends_when_the_clock_reaches_it_or_the_signal_is_set():
    clock = ManualRuntime()
    signal = clock.signal()
    with ThreadPoolExecutor() as pool:
        short, long = pool.submit(signal.wait, 30), pool.submit(signal.wait, 60)
        time.sleep(0.2)

        clock.advance(30)
        assert short.result(5) is False
        assert not long.done()

        signal.set()
        assert long.result(5) is True
    assert signal.wait(60) is True


@pytest.mark.realtime
def test_a_wait_that_nobody_advances_still_ends():
    assert ManualRuntime().signal().wait(0.01) is False
