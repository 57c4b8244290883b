"""The router's and the handle's part in operations. tests/operations has the rest."""

import asyncio
import sqlite3
from contextlib import closing

import pytest

from models.defaults import ACME, ALICE
from tenure import Router, TenantClosedError
from tests.fleet import book, seats


def seats_in(path):
    with closing(sqlite3.connect(path)) as db:
        return seats(db)


def kinds(fleet):
    return [name.split("/")[1].split("-")[0] for name in fleet.objects()]


@pytest.mark.spec("OPS-2")
def test_an_export_at_a_point_tells_its_progress(replica, tenant, tmp_path):
    tenant.run(book("1A"))
    tenant.run(book("2B"))
    heard = []

    replica.export(ACME, ALICE, tmp_path / "then", at="1:1", progress=lambda *told: heard.append(1))

    assert seats_in(tmp_path / "then") == ["1A"]
    assert heard


@pytest.mark.spec("OPS-12")
def test_compact_ends_the_history_that_a_snapshot_keeps_and_leaves_the_tenant_idle(fleet):
    tenant = fleet.replica(idle_timeout=20).open()
    tenant.run(book("1A"))
    tenant.snapshot()
    tenant.snapshot()
    assert kinds(fleet) == ["base", "segment", "snapshot", "snapshot"]

    tenant.compact()

    assert kinds(fleet) == ["base", "snapshot", "snapshot"]
    fleet.sleep(22)
    with pytest.raises(TenantClosedError):
        tenant.compact()


@pytest.mark.spec("OPS-2", "OPS-12")
def test_both_have_async_twins(tmp_path):
    async def main():
        async with Router(tmp_path / "data") as router:
            tenant = await router.open_tenant_async(ACME, ALICE)
            await tenant.run_async(book("1A"))
            await tenant.run_async(book("2B"))
            await router.export_async(ACME, ALICE, tmp_path / "then", at="1:1")
            await tenant.compact_async()
            with pytest.raises(ValueError, match="not in the tenant's history"):
                await router.export_async(ACME, ALICE, tmp_path / "gone", at="1:1")

    asyncio.run(main())

    assert seats_in(tmp_path / "then") == ["1A"]


@pytest.mark.spec("OPS-16")
def test_a_watcher_hears_of_each_flush(replica, tenant):
    class Watcher(list):
        def happened(self, kind, key):
            pass

        def flushed(self, *times):
            self.append(times)

    watchers = Watcher(), Watcher()
    for watcher in watchers:
        replica._replica.add_watcher(watcher)

    tenant.run(book("1A"))

    assert watchers == ([(0, 0)], [(0, 0)])
