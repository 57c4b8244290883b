"""A signal handler's exception at each point of a remote call in turn, on real sockets."""

import gc
import itertools
import sys

import pytest

import tenure
from models.defaults import ACME, ALICE, KEY
from tenure.testing import MemoryCopyStore, MemoryLeaseStore
from tests.interrupts import each_point
from tests.router.interrupted import CALLS, SCHEMA, Guest

pytestmark = [pytest.mark.spec("STALL-3", "REMOTE-9"), pytest.mark.realtime]

PATIENCE_S = 3
CASES = [
    pytest.param(call, where, marks=() if (call, where) == ("read", "remote") else pytest.mark.slow)
    for call in ("run", "read", "block", "connection", "autocommit", "run with a timeout")
    for where in ("remote", "local")
]


@pytest.mark.parametrize(("call", "where"), CASES)
@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_an_interrupt_at_any_point_arrives_and_leaves_the_tenant_usable(
    tmp_path, monkeypatch, call, where
):
    dropped = []
    monkeypatch.setattr(sys, "unraisablehook", lambda each: dropped.append(each.exc_value))
    leases, limits = MemoryLeaseStore(), {"busy_timeout": PATIENCE_S, "drain_timeout": PATIENCE_S}
    settings = {"copies": MemoryCopyStore(), "key": KEY, "workdir": tmp_path, **limits}
    with (
        tenure.Router(leases, listen="127.0.0.1", migrations=[SCHEMA], **settings) as owner,
        tenure.Router(leases, listen="127.0.0.1", **settings) as caller,
    ):
        owner.open_tenant(ACME, ALICE)
        ref = (caller if where == "remote" else owner).tenant(ACME, ALICE)
        guest = Guest(lambda: ref, itertools.count(1), set())
        guest.rows()
        for interrupt in each_point(TimeoutError):
            raised = interrupt.run(lambda: CALLS[call](guest, ref))
            if interrupt.where is None:
                assert raised is None
            elif raised is not interrupt.error and interrupt.error not in dropped:
                raise AssertionError(f"at {interrupt.where} it gave {raised!r}") from raised
            del raised
            guest.check(interrupt, hand_off=False)
        gc.collect()
        owner.open_tenant(ACME, ALICE).release()
