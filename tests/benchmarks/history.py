"""What a history of small commits costs at the default settings, with and without an archive."""

import os
import time
from contextlib import closing
from functools import partial

import tenure
from models.defaults import ACME, KEY
from tenure.router import replica_of
from tenure.stores import open_copy_store
from tenure.testing import MemoryCopyStore, MemoryLeaseStore
from tests.benchmarks.measure import Figure, Metered, alternate, tenant_id, time_ratio, timed
from tests.benchmarks.transactions import insert, ready
from tests.servers.throwaway import Postgresql, running

HOUR_MS = 3_600_000


def add_rows(db, count=1):
    """Rows of 100 bytes, which compress to about half."""
    rows = ((os.urandom(50).hex(),) for _ in range(count))
    db.executemany("insert into t (v) values (?)", rows)


def commit_rows(router, count):
    tenant = router.open_tenant(ACME, tenant_id(0))
    for _ in range(count):
        tenant.run(add_rows)
    return tenant


def sizes(copies, kind=""):
    return [len(copies.get(name)) for name in copies.list("") if kind in name]


def long_history(folder, scale):
    commits, few = scale(100_000), scale(10_000)

    def sample(router):
        """The cost of an open rises and falls with the snapshots, so it is taken along the way."""
        commit_rows(router, scale(1000)).release()
        return timed(lambda: router.open_tenant(ACME, tenant_id(0)))

    with (
        tenure.Router(folder / "old") as old,
        tenure.Router(folder / "young") as young,
        closing(open_copy_store(folder / "old")) as copies,
    ):
        ready(old)
        commit_rows(old, 200)
        each = sizes(copies, "segment")[1:]
        work, detail = "Bytes stored by one commit of a 100-byte row", f"mean of {len(each)}"
        yield Figure(work, sum(each) / len(each), detail, must=300, aim=150)

        commit_rows(old, commits - 200).release()
        replica_of(old).storage.collector.wait(60)
        stored = sizes(copies)
        on_disk = sum(path.stat().st_size for path in folder.glob("old/copies.db*"))
        work, detail = "The store after 100,000 such commits", f"{on_disk / 1e6:.1f} MB on disk"
        yield Figure(f"{work}, MB", sum(stored) / 1e6, detail, must=100, aim=40)
        yield Figure(f"{work}, objects", len(stored), "", must=1000)

        tenant = ready(young)
        tenant.run(partial(add_rows, count=commits - few))
        tenant.snapshot()
        commit_rows(young, few)
        times = zip(*[(sample(old), sample(young)) for _ in range(scale(16))], strict=True)
        work = "An open after 100,000 commits, on a ledger of one size, time against 10,000's"
        yield time_ratio(work, *times, must=1.5, aim=1.1)


class HourRuntime(tenure.Runtime):
    """Only the date on the copies moves."""

    hours = 0

    def wall_ms(self):
        return super().wall_ms() + round(self.hours * HOUR_MS)


def handoff(folder, scale):
    clock, copies = HourRuntime(), Metered(MemoryCopyStore())
    usual = {"copies": copies, "key": KEY, "runtime": clock, "workdir": folder}
    router = partial(tenure.Router, MemoryLeaseStore(), **usual)
    with router() as old, router() as new:
        tenant = ready(old)
        commit_rows(old, scale(1500))
        for _ in range(2):
            clock.hours += 1
            commit_rows(old, 1).snapshot()
        copies.delay, clock.hours = 0.02, clock.hours + 24
        commit_rows(old, 1).snapshot()
        deletes = copies.calls["delete"]
        seconds = timed(lambda: (tenant.release(), commit_rows(new, 1)))
        detail = f"{copies.calls['delete'] - deletes} deletes meanwhile"
    work = "A planned handoff with 1,500 expired commits, at 20 ms a store call, s"
    yield Figure(work, seconds, detail, must=1)


def archive(folder, scale):
    with running(Postgresql) as server:
        server.restart("-c", "fsync=on", "-c", "synchronous_commit=on")
        router = partial(tenure.Router, f"{server.new_url()}?sslmode=disable", key=KEY)
        far = Metered(MemoryCopyStore(), delay=0.03)
        with router(archive=far, workdir=folder) as one, router(workdir=folder) as other:
            ready(one)
            for _ in range(scale(1000)):
                tenant = commit_rows(one, 1)
                time.sleep(0.005)  # faster commits would share fewer, larger packs
            tenant.release()
            detail = ", ".join(f"{count} {method}" for method, count in sorted(far.calls.items()))
            work = "Requests to the archive for 1,000 commits and a handoff"
            yield Figure(work, far.calls.total(), detail, must=20, aim=5)

            commits = (partial(tenant.run, insert) for tenant in (ready(one), ready(other, 1)))
            samples = alternate(*commits, scale(10), 500)
    work = "A commit on PostgreSQL with an archive 30 ms away, time against one with none"
    yield time_ratio(work, *samples, must=1.2, aim=1)


class Bucket(Metered):
    """Like S3, it deletes many objects in one request."""

    def delete_many(self, names):
        self.calls["delete_many"] += 1
        for name in names:
            self._store.delete(name)


def visits(folder, scale):
    """The tenant of the estimate in docs/performance.md: ten commits, every 200 minutes."""
    for has_archive in False, True:
        clock, bucket, count = HourRuntime(), Bucket(MemoryCopyStore()), scale(72)
        near = Bucket(MemoryCopyStore())
        stores = {"copies": near, "archive": bucket} if has_archive else {"copies": bucket}
        usual = {"key": KEY, "runtime": clock, "workdir": folder}
        with tenure.Router(MemoryLeaseStore(), **stores, **usual) as router:
            ready(router).release()
            for _ in range(2):  # the first round fills `retain`
                bucket.calls.clear()
                for _ in range(count):
                    clock.hours += 200 / 60
                    commit_rows(router, 10).release()
                    replica_of(router).storage.collector.wait(60)
        detail = ", ".join(f"{n / count:.1f} {call}" for call, n in sorted(bucket.calls.items()))
        work = (
            f"Requests of a visit to a bucket as the {'archive' if has_archive else 'copy store'}"
        )
        yield Figure(work, bucket.calls.total() / count, detail)
