"""What copies cost, and what happens when room runs out."""

import errno
import os
import resource
import sqlite3
import tracemalloc
from contextlib import closing, contextmanager
from pathlib import Path

import pytest

import tenure
from models.defaults import ACME, ALICE, BOB
from tenure import LimitError, StoreUnavailableError
from tenure.copies.objects import TenantObjects
from tenure.copies.store import MAX_OBJECT_BYTES
from tenure.ids import TenantKey
from tests.copies.support import PAGE, SNAPSHOT, exported, sent, serve, stored, write
from tests.fleet import seats

MIB = 1 << 20


def fill(rows, row_bytes=1000):
    def work(db):
        db.execute("create table filler (data blob)")
        db.executemany(
            "insert into filler values (?)", ([os.urandom(row_bytes)] for _ in range(rows))
        )

    return work


@contextmanager
def files_limited_to(size_bytes):
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size_bytes, usual[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)


@pytest.mark.spec("COPY-19")
def test_a_commit_costs_the_same_in_a_ledger_ten_times_the_size(replica):
    costs = []
    for tenant_id, rows in (ALICE, 100), (BOB, 1000):
        tenant = replica.open(tenant_id)
        tenant.run(fill(rows))
        write(tenant, "1A")
        replica.calls.clear()
        write(tenant, "1B")
        costs.append(len(replica.calls[0].args[1]))
        assert replica.methods() == ["put_if_absent", "read"]

    assert costs[1] < costs[0] * 1.1 < PAGE


@pytest.mark.spec("COPY-19")
@pytest.mark.skipif(not Path("/proc/self/io").exists(), reason="needs Linux's I/O counters")
def test_a_commit_reads_and_writes_no_more_of_a_ledger_ten_times_the_size(replica):
    def moved():
        counters = dict(line.split(": ") for line in Path("/proc/self/io").read_text().splitlines())
        return int(counters["rchar"]) + int(counters["wchar"])

    costs = []
    for tenant_id, rows in (ALICE, 100), (BOB, 1000):
        tenant = replica.open(tenant_id)
        tenant.run(fill(rows))
        costs.append([])
        for seat in "ABCDE":
            before = moved()
            write(tenant, seat)
            costs[-1].append(moved() - before)

    assert min(costs[1]) < min(costs[0]) * 1.5


@pytest.mark.spec("COPY-19")
def test_an_idle_tenant_makes_no_copy_store_request(fleet):
    replica = fleet.replica(idle_timeout=1000, snapshot_interval=60)
    write(replica.open(), "1A", SNAPSHOT)
    sent(replica)

    fleet.sleep(600)

    assert set(sent(replica)) == {"renew"}


@pytest.mark.spec("COPY-19")
def test_no_worker_outlives_its_replica(fleet):
    serve(fleet, "1A", "1B")
    serve(fleet)
    fleet.world.settle()

    assert not fleet.world.tasks


@pytest.mark.spec("COPY-2")
def test_a_commit_and_a_snapshot_past_the_largest_object_go_in_chunks(fleet, tenant):
    tenant.run(fill(9, MIB))
    write(tenant, SNAPSHOT)

    assert {"1/segment-1.8", "1/snapshot-1.8"} <= set(stored(fleet))
    assert max(map(len, fleet.copies.objects.values())) < 2 * MIB


@pytest.mark.spec("COPY-2")
def test_an_object_past_the_bound_is_never_sent(fleet):
    objects = TenantObjects(fleet.copies, TenantKey(ACME, ALICE))
    objects.put("fits", bytes(MAX_OBJECT_BYTES))

    with pytest.raises(LimitError):
        objects.put("too-large", bytes(MAX_OBJECT_BYTES + 1))
    assert fleet.objects() == ["fits"]


@pytest.mark.spec("COPY-13", "LEDGER-9")
@pytest.mark.usefixtures("small_parts")
def test_a_copy_store_that_fills_during_a_snapshot_keeps_the_older_copies(fleet, replica, tenant):
    def full():
        raise OSError(errno.ENOSPC, "No space left on device")

    write(tenant, "long" * 3000, SNAPSHOT, "1B")
    before = dict(fleet.copies.objects)
    fleet.heard(replica)
    replica.copies.on("put_if_absent", full, naming=".000002", times=2)

    with pytest.raises(StoreUnavailableError):
        tenant.snapshot()

    assert fleet.heard(replica) == ["snapshot_failed"]
    assert fleet.copies.objects == before
    write(tenant, "1C", SNAPSHOT)
    assert fleet.take_over().run(seats)[1:] == ["1B", "1C"]


@pytest.mark.spec("COPY-13")
@pytest.mark.usefixtures("small_parts")
def test_chunks_that_could_not_be_taken_back_go_in_a_later_prune(fleet):
    def hang_up():
        raise LimitError("the first cause")

    replica = fleet.replica(retain=0)
    tenant = replica.open()
    write(tenant, "1A")
    replica.copies.on("put_if_absent", hang_up, after=True)
    replica.copies.fail("delete")
    with pytest.raises(LimitError, match="the first cause"):
        tenant.snapshot()
    assert "1/snapshot-1.0" in stored(fleet)

    write(tenant, "1B", SNAPSHOT, SNAPSHOT)
    assert "1/snapshot-1.0" not in stored(fleet)


@pytest.mark.spec("COPY-12", "COPY-17", "LEDGER-9")
@pytest.mark.parametrize("steps", [(), (SNAPSHOT,)], ids=["segments", "snapshot"])
def test_a_disk_that_fills_during_a_restore_leaves_no_file(fleet, replica, tmp_path, steps):
    serve(fleet, "long" * 20_000, *steps)
    before = dict(fleet.copies.objects)

    with files_limited_to(10 * PAGE):
        with pytest.raises(LimitError):
            replica.open()
        with pytest.raises(LimitError):
            exported(replica, tmp_path)

    assert [path for path in tmp_path.rglob("*") if path.is_file()] == []
    assert fleet.copies.objects == before
    assert replica.open().run(seats) == ["long" * 20_000]


@pytest.mark.slow
@pytest.mark.realtime
@pytest.mark.spec("COPY-19")
def test_memory_stays_flat_at_ten_times_the_size(tmp_path):
    def peak(call, *args):
        tracemalloc.start()
        try:
            call(*args)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    def peaks(router, tenant_id, size_mib):
        source, target = tmp_path / "source.db", tmp_path / "target.db"
        with closing(sqlite3.connect(source)) as db, db:
            fill(size_mib, MIB)(db)
        found = {
            "import": peak(router.import_ledger, ACME, tenant_id, source),
            "restore": peak(router.open_tenant, ACME, tenant_id),
            "snapshot": peak(router.open_tenant(ACME, tenant_id).snapshot),
            "export": peak(router.export, ACME, tenant_id, target),
        }
        assert target.stat().st_size > size_mib * MIB
        source.unlink()
        target.unlink()
        router.forget(ACME, tenant_id)
        return found

    copies = (tmp_path / "copies").as_uri()
    with tenure.Router(tmp_path / "data", copies=copies) as router:
        # Twice, as Python's own table of interned strings now and then grows by megabytes.
        small, *large = (peaks(router, ALICE, size_mib) for size_mib in (16, 160, 160))

    # How many of a restore's eight fetches are in hand at once depends on the threads.
    for step, slack_mib in {"import": 2, "snapshot": 2, "restore": 16, "export": 16}.items():
        assert min(each[step] for each in large) < small[step] + slack_mib * MIB, step
