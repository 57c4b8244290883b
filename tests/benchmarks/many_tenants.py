"""Many open tenants in one process, and what tenants ask of the stores."""

import gc
import resource
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

import tenure
from models.defaults import ACME, KEY
from tenure.ledger.file import DESCRIPTORS_PER_LEDGER
from tenure.router import replica_of
from tenure.stores import open_copy_store, open_lease_store
from tests.benchmarks.measure import Figure, Metered, tenant_id
from tests.benchmarks.transactions import insert, point_read, ready

WRITERS = 8


@contextmanager
def metered(folder, **settings):
    with closing(open_lease_store(folder)) as leases, closing(open_copy_store(folder)) as copies:
        stores = Metered(leases), Metered(copies)
        with tenure.Router(
            stores[0], copies=stores[1], key=KEY, workdir=folder, **settings
        ) as router:
            yield router, *stores


def resident_kb():
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 1000


def open_tenants(folder, scale):
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    count, seconds, heard = (
        min(scale(10_000), (most - 1000) // DESCRIPTORS_PER_LEDGER),
        scale(25),
        Counter(),
    )

    def flat_out(tenant):
        deadline, threads = time.monotonic() + seconds, 0
        while time.monotonic() < deadline:
            tenant.run(insert)
            threads = max(threads, threading.active_count())
        return threads

    with tenure.Router(folder, max_open=count, on_event=lambda e: heard.update([e.kind])) as router:
        before = resident_kb()
        tenants = [ready(router, number) for number in range(count)]
        for tenant in tenants:
            tenant.read(point_read)  # last, so that every tenant's reader is still open
        each_kb = (resident_kb() - before) / count
        with ThreadPoolExecutor(WRITERS) as pool:
            threads = max(pool.map(flat_out, tenants[:WRITERS]))
        for tenant in tenants:
            tenant.run(lambda db: None, strict=True)
        troubles = heard["lost"] + heard["renew_failed"]

    detail = f"{troubles} failed renewals in {seconds} s; {most:,} descriptors allowed"
    kept = 0 if troubles else count
    yield Figure("Open tenants, all kept", kept, detail, must=3000, aim=10_000, more_is_better=True)
    yield Figure(
        "Memory of an open tenant that has been read, KB", each_kb, "resident", must=300, aim=150
    )
    yield Figure("Threads meanwhile", threads, f"the {WRITERS} writers' included", must=64)


def requests(folder, scale):
    def since(*stores):
        calls = sum((store.calls for store in stores), Counter())
        for store in stores:
            store.calls.clear()
        del calls["identity"]  # the bindings answer it from memory
        return calls

    def figure(work, calls, per):
        detail = ", ".join(f"{count / per:.3g} {method}" for method, count in sorted(calls.items()))
        return Figure(work, calls.total() / per, detail)

    with metered(folder / "one", retain=0, ttl=600) as (router, *stores):
        tenant, commits = ready(router), scale(5000)
        since(*stores)
        for _ in range(commits):
            tenant.run(insert)
        yield figure("Store requests a commit, upkeep included", since(*stores), commits)
        tenant.snapshot()
        tenant.release()
        ready(router).release()
        replica_of(router).storage.collector.wait(60)
        since(*stores)
        router.open_tenant(ACME, tenant_id(0)).release()
        yield figure("Store requests an open and its handoff", since(*stores), 1)

    for count in scale(300), scale(3000):
        with metered(folder / str(count), max_open=count) as (router, leases, copies):
            for number in range(count):
                ready(router, number)
            since(leases, copies)
            time.sleep(seconds := scale(10))
            hours = seconds / 3600
            yield figure(f"Lease-store calls an idle hour, {count:,} open", since(leases), hours)
            yield figure(f"Copy-store calls an idle hour, {count:,} open", since(copies), hours)
