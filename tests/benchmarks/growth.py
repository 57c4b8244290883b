"""Cost at one size and at ten times that."""

import random
import threading
from contextlib import ExitStack, closing
from functools import partial

import tenure
from models.defaults import ACME
from tenure.lease.rules import LeaseRecord, Position
from tenure.router import replica_of
from tenure.stores import open_copy_store, open_lease_store
from tests.benchmarks.history import sizes
from tests.benchmarks.many_tenants import metered
from tests.benchmarks.measure import (
    Figure,
    alternate,
    fill,
    p50,
    p99,
    show,
    tenant_id,
    time_ratio,
    timed,
)
from tests.benchmarks.transactions import insert, ready

MEGABYTES_AT_ONCE = 10


def filled(router, megabytes):
    tenant = ready(router)
    for done in range(0, megabytes, MEGABYTES_AT_ONCE):
        tenant.run(partial(fill, megabytes=min(MEGABYTES_AT_ONCE, megabytes - done)))
    tenant.snapshot()
    return tenant


def commit_ratio(work, large, small, scale):
    samples = alternate(lambda: large.run(insert), lambda: small.run(insert), scale(20), 100)
    return time_ratio(work, *samples, must=1.2)


def ledger_size(folder, scale):
    with tenure.Router(folder / "large") as one, tenure.Router(folder / "small") as other:
        large, small = filled(one, scale(100)), filled(other, scale(10))
        yield commit_ratio("Commit time, 100 MB against 10 MB", large, small, scale)

        during = []
        for _ in range(3):
            snapshot = threading.Thread(target=large.snapshot)
            snapshot.start()
            while not during or snapshot.is_alive():
                during.append(timed(lambda: large.run(insert)))
        detail = f"p50 {show(p50(during))}, over {len(during):,} commits"
        yield Figure("Commit p99 during a 100 MB snapshot, ms", p99(during) * 1000, detail)


def known_tenants(folder, scale):
    def among(count):
        """Rows and bases as dormant tenants leave them, put in directly to save time."""
        path, names = folder / str(count), [f"{ACME}/{tenant_id(n)}" for n in range(1, count)]
        row = LeaseRecord(epoch=1, watermark=Position(1, 0))
        router = stack.enter_context(tenure.Router(path))  # only an empty store gets a key
        with closing(open_lease_store(path)) as leases, closing(open_copy_store(path)) as copies:
            leases.transact(names, lambda *_: dict.fromkeys(names, row))
            copies.put_all([(f"{name}/e{1:016}/base", bytes(400)) for name in names])
        return ready(router)

    with ExitStack() as stack:
        many, few = among(scale(100_000)), among(scale(10_000))
        yield commit_ratio("Commit time, 100,000 known tenants against 10,000", many, few, scale)


def many_opens(folder, scale):
    """A ledger's log grows and is pruned in a cycle, so each side is sampled along one."""

    def grow(router, opens):
        for _ in range(opens):
            tenant = router.open_tenant(ACME, tenant_id(0))
            tenant.run(lambda db: db.execute("update t set v = random()"))
            tenant.release()

    def sample(router, copies):
        grow(router, 1)
        seconds = timed(lambda: router.open_tenant(ACME, tenant_id(0)))
        replica_of(router).storage.collector.wait(60)
        return seconds, sum(sizes(copies))

    with ExitStack() as stack:
        sides = []
        for count in scale(1000), scale(100):
            router, _, copies = stack.enter_context(metered(folder / str(count), retain=0))
            ready(router)
            grow(router, count)
            sides.append(partial(sample, router, copies))
        old, new = zip(*[[side() for side in sides] for _ in range(scale(32))], strict=True)
    (old_s, old_bytes), (new_s, new_bytes) = zip(*old, strict=True), zip(*new, strict=True)
    against = "after 1,000 opens against 100"
    yield time_ratio(f"Open time {against}", old_s, new_s)
    detail = f"{p50(old_bytes) / 1000:,.0f} KB / {p50(new_bytes) / 1000:,.0f} KB"
    yield Figure(f"Stored bytes {against}", p50(old_bytes) / p50(new_bytes), detail)


def tiny_commits(folder, scale):
    megabytes, chance = scale(100), random.Random(0)

    def touch(db):
        row = chance.randrange(2, megabytes * 1000)
        db.execute("update t set v = hex(randomblob(500)) where id = ?", (row,))

    with metered(folder, retain=0, ttl=60) as (router, _, copies):
        tenant = filled(router, megabytes)
        copies.bytes_put = made = 0
        for total in scale(1000), scale(10_000):
            for _ in range(total - made):
                tenant.run(touch)
            made = total
            tenant.release()
            copies.calls.clear()
            tenant = router.open_tenant(ACME, tenant_id(0))
            after = f"100 MB and {total:,} one-page commits"
            yield Figure(f"Objects fetched to open {after}", copies.calls["get"], "1 MiB at most")
            detail = f"{copies.bytes_put / 1e6:.1f} MB; such pages compress to half"
            changed = total * 4096
            yield Figure(
                f"Bytes uploaded a byte changed, {after}", copies.bytes_put / changed, detail
            )
