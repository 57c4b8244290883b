"""A signal handler's exception at each point of a tenant's call in turn."""

import itertools
import sys

import pytest

import tenure
from models.defaults import ACME, ALICE, KEY
from tenure.testing import MemoryCopyStore, MemoryLeaseStore
from tests.interrupts import each_point
from tests.router.interrupted import CALLS, SCHEMA, Guest

# Real locks and threads, as the virtual ones are Python code that an interrupt would break.
pytestmark = [pytest.mark.spec("STALL-3"), pytest.mark.realtime]

PATIENCE_S = 3


@pytest.fixture
def sweep(tmp_path, monkeypatch):
    dropped = []
    monkeypatch.setattr(sys, "unraisablehook", lambda each: dropped.append(each.exc_value))

    def sweep(call, kind, stores, *, rpo=0, hand_off=True):
        leases, copies = stores
        limits = {"busy_timeout": PATIENCE_S, "drain_timeout": PATIENCE_S}
        settings = {"key": KEY, "workdir": tmp_path / "work", "rpo": rpo, "retain": 0, **limits}
        with tenure.Router(leases, copies=copies, migrations=[SCHEMA], **settings) as router:
            guest = Guest(lambda: router.open_tenant(ACME, ALICE), itertools.count(1), set())
            for interrupt in each_point(kind):
                tenant = guest.open()
                raised = interrupt.run(lambda tenant=tenant: CALLS[call](guest, tenant))
                if interrupt.where is None:
                    assert raised is None
                elif raised is not interrupt.error and interrupt.error not in dropped:
                    raise AssertionError(f"at {interrupt.where} it gave {raised!r}") from raised
                del raised
                guest.check(interrupt, hand_off=hand_off)
            guest.check(interrupt, hand_off=True)

    return sweep


@pytest.mark.parametrize("call", ["run", "read"])
def test_an_interrupt_at_any_point_of_a_write_or_a_read_arrives_and_leaves_it_usable(sweep, call):
    sweep(call, TimeoutError, (MemoryLeaseStore(), MemoryCopyStore()), hand_off=False)


@pytest.mark.slow
# A TimeoutError passes every `except` that another Exception does, and those for an OSError too.
@pytest.mark.parametrize(("rpo", "kind"), [(0, TimeoutError), (60, KeyboardInterrupt)])
@pytest.mark.parametrize("call", CALLS)
def test_an_interrupt_at_any_point_of_any_call_leaves_the_tenant_fit_to_hand_off(
    sweep, tmp_path, call, rpo, kind
):
    sweep(call, kind, (tmp_path / "store", None), rpo=rpo)
