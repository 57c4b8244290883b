"""Real signals, whose handler raises at a random instant of a call to a server."""

import random
import sys
from collections import Counter

import pytest

from tenure.calls import call_store
from tests.fleet import NAME
from tests.interrupts import KINDS
from tests.processes.test_signals import Alarm

pytestmark = [pytest.mark.spec("STALL-3"), pytest.mark.slow, pytest.mark.realtime]

SIGNALS = 150


def interrupt_often(monkeypatch, call, check, share=0.9):
    fates = Counter()
    monkeypatch.setattr(sys, "unraisablehook", id)
    for number in range(SIGNALS):
        alarm = Alarm(KINDS[number % len(KINDS)]())
        raised = alarm.run(lambda: call_store(call), random.uniform(1e-6, 0.004))
        # LIMIT-18: a driver may swallow it. Python 3.11 raises a copy of one that hits a codec.
        assert raised is None or type(raised) is type(alarm.error), alarm.where
        fates[raised is alarm.error or alarm.where] += 1
        check()
    print(dict(fates))
    assert fates[True] >= share * SIGNALS, fates


def test_an_interrupted_lease_call_leaves_no_row_locked(url, leases_at, monkeypatch):
    store, other = leases_at(url), leases_at(url)

    def lock_the_row(store=store):
        store.transact([NAME], lambda rows, now_ms: {})

    def check():
        lock_the_row(other)
        lock_the_row()

    interrupt_often(monkeypatch, lock_the_row, check)


def test_an_interrupted_copy_call_leaves_the_store_usable(copy_server, copies_at, monkeypatch):
    url = copy_server.new_url()
    store, other = copies_at(url), copies_at(url)

    def check():
        other.put_if_absent("a", b"whole")
        assert store.get("a") == b"whole"

    steps = (lambda: store.put_if_absent("a", b"whole")), (lambda: store.list("a"))
    share = 0.98 if url.startswith("s3:") else 0.9  # its SDK never runs on the main thread
    interrupt_often(monkeypatch, lambda: random.choice(steps)(), check, share)
