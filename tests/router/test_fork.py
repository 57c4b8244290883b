"""What a forked child may do. tests/processes/test_fork.py does it with a real fork."""

import asyncio
import gc
import os
from unittest.mock import MagicMock

import pytest

from models.defaults import ACME, ALICE
from tenure import UsageError
from tests.fleet import book, seats

pytestmark = pytest.mark.spec("ROUTE-11")


def test_in_another_process_every_call_is_refused_and_touches_nothing(
    fleet, replica, tenant, tmp_path, monkeypatch
):
    db = tenant.connect()
    dropped = tenant.connect()
    block = tenant.transaction()
    book("12A")(block.__enter__())
    replica.methods()

    with monkeypatch.context() as child:
        child.setattr(os, "getpid", lambda: -1)
        for call in (
            lambda: block.__exit__(None, None, None),
            lambda: db.execute("select 1"),
            lambda: tenant.run(seats),
            lambda: asyncio.run(tenant.run_async(seats)),
            lambda: asyncio.run(replica.close_async()),
            lambda: replica.forget(ACME, ALICE),
            lambda: replica.export(ACME, ALICE, tmp_path / "out.db"),
            *(tenant.connect, tenant.snapshot, tenant.release, tenant.abandon),
            *(replica.open, replica.tenants, replica.drain, replica.close),
        ):
            with pytest.raises(UsageError, match="fork"):
                call()
        replica.runtime.exit_tasks[0]()
        del dropped
        gc.collect()

    assert replica.methods() == []
    block.__exit__(None, None, None)
    assert fleet.take_over().run(seats) == ["12A"]


def test_a_child_takes_no_lock_that_may_have_been_held_at_the_fork(replica, monkeypatch):
    lock = MagicMock()
    with monkeypatch.context() as child:
        child.setattr(os, "getpid", lambda: -1)
        child.setattr(replica._replica._registry, "_lock", lock)
        child.setattr(replica._replica, "_closing", lock)
        for call in replica.open, replica.drain, replica.close:
            with pytest.raises(UsageError, match="fork"):
                call()

    assert lock.mock_calls == []


def test_a_child_that_exits_inside_its_parents_block_keeps_its_own_exception(tenant, monkeypatch):
    block = tenant.transaction()
    block.__enter__()
    with monkeypatch.context() as child:
        child.setattr(os, "getpid", lambda: -1)
        assert not block.__exit__(SystemExit, SystemExit(3), None)
    block.__exit__(None, None, None)
