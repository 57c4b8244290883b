"""Commits and reads, beside SQLite and PostgreSQL."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from itertools import product

import tenure
from models.defaults import ACME, KEY
from tenure.stores import open_copy_store
from tenure.tenant import handle_of
from tests.benchmarks.measure import (
    CREATE,
    INSERT,
    POINT_READ,
    Figure,
    Metered,
    alternate,
    durable_sqlite,
    p50,
    p99,
    show,
    tenant_id,
    time_ratio,
    timed,
)
from tests.servers.throwaway import Postgresql, running

WRITERS = 32
COUNT_TO = "with n(i) as (select 1 union all select i + 1 from n where i < ?)"


def insert(db):
    db.execute(INSERT)


def ready(router, number=0):
    tenant = router.open_tenant(ACME, tenant_id(number))
    tenant.run(lambda db: db.executescript(f"{CREATE}; {INSERT}"))
    return tenant


def commit(folder, scale):
    with tenure.Router(folder) as router, closing(durable_sqlite(folder / "plain.db")) as plain:
        tenant = ready(router)
        samples = alternate(lambda: tenant.run(insert), lambda: insert(plain), scale(30), 100)
    yield time_ratio("One-row commit, time against SQLite's", *samples, must=2.5, aim=1.25)


def point_read(db):
    return db.execute(POINT_READ).fetchone()


def read(folder, scale):
    with tenure.Router(folder) as router, closing(durable_sqlite(folder / "plain.db")) as plain:
        tenant = ready(router)
        insert(plain)
        for call, must, aim in (tenant.read, 3, 1.5), (tenant.run, 6, 3):
            samples = alternate(
                partial(call, point_read), partial(point_read, plain), scale(50), 1000
            )
            work = f"Point read through `{call.__name__}`, time against SQLite's"
            yield time_ratio(work, *samples, must=must, aim=aim)


def iteration(folder, scale):
    def fill(db):
        db.execute(f"{COUNT_TO} insert into t (v) select v from n, t", (scale(100_000) - 1,))

    def iterate(db):
        for _ in db.execute("select id, v from t"):
            pass

    with tenure.Router(folder) as router, closing(durable_sqlite(folder / "plain.db")) as plain:
        tenant = ready(router)
        tenant.run(fill)
        insert(plain)
        fill(plain)
        for call in tenant.read, tenant.run:
            samples = alternate(partial(call, iterate), partial(iterate, plain), scale(20), 1)
            work = f"Iterating over 100,000 rows in `{call.__name__}`, time against SQLite's"
            yield time_ratio(work, *samples, must=2.5, aim=1.5)


def parallel_reads(folder, scale):
    def fill(db):
        db.execute(f"{COUNT_TO} insert into t (v) select v from n, t", (scale(300_000),))

    def heavy(db):
        return db.execute(
            "select sum(id * id % 7), count(*) from t where v like '%89%x'"
        ).fetchone()

    with tenure.Router(folder) as router:
        tenant = ready(router)
        tenant.run(fill)
        yield throughput(
            "Two threads' heavy reads on one tenant, throughput against one thread's",
            lambda: on_threads([partial(tenant.read, heavy)] * 2, scale(10)),
            lambda: on_threads([partial(tenant.read, heavy)], scale(10)),
            rounds=9,
            must=1.6,
            aim=2,
        )


def throughput(work, ours, theirs, rounds, **targets):
    """Each side does a burst of commits, and returns how long each took."""
    rates, times = ([], []), ([], [])
    for _ in range(rounds):
        for burst, rate, found in zip((ours, theirs), rates, times, strict=True):
            start = time.perf_counter()
            latest = burst()
            rate.append(len(latest) / (time.perf_counter() - start))
            found += latest
    detail = " / ".join(
        f"{p50(rate):,.0f} a second (p50 {show(p50(found))}, p99 {show(p99(found))})"
        for rate, found in zip(rates, times, strict=True)
    )
    tails = p99(times[1]) / p99(times[0])  # of the calls' times, so that more is better here too
    ratio = p50(rates[0]) / p50(rates[1])
    return Figure(work, ratio, detail, tails, more_is_better=True, **targets)


def on_threads(commits, each):
    with ThreadPoolExecutor(len(commits)) as pool:
        bursts = pool.map(lambda commit: [timed(commit) for _ in range(each)], commits)
        return [seconds for burst in bursts for seconds in burst]


async def insert_async(db):
    insert(db)


ASYNC_WORK = {"`async def`": insert_async, "plain": insert}


def on_a_loop(opened, work, each):
    times = []

    async def writer(tenant):
        for _ in range(each):
            start = time.perf_counter()
            await tenant.run_async(work)
            times.append(time.perf_counter() - start)

    async def burst():
        await asyncio.gather(*map(writer, opened))

    asyncio.run(burst())
    return times


def tenants(folder, scale):
    each = scale(100)
    with tenure.Router(folder) as router, ExitStack() as stack:
        opened = [ready(router, number) for number in range(WRITERS)]
        files = [durable_sqlite(folder / f"{number}.db") for number in range(WRITERS)]
        commits = [partial(insert, stack.enter_context(closing(db))) for db in files]
        for kind, work in ASYNC_WORK.items():
            yield throughput(
                f"32 tenants through `run_async`, {kind} work, throughput against 32 files'",
                partial(on_a_loop, opened, work, each),
                lambda: on_threads(commits, each),
                rounds=5,
                must=0.5,
                aim=1,
            )


def shared_flush(folder, scale):
    """One router, whose async callers' flushes are shared in one round and not in the next."""

    def burst(batcher, opened, work):
        services.batcher = batcher
        return on_a_loop(opened, work, scale(1600 // max(len(opened), 4)))

    with tenure.Router(folder) as router:
        opened = [ready(router, number) for number in range(WRITERS)]
        services = handle_of(opened[0]).services
        on, off = partial(burst, services.batcher), partial(burst, None)
        for count, (kind, work) in product((WRITERS, 1), ASYNC_WORK.items()):
            yield throughput(
                f"Shared flush, {count} open, {kind} work, throughput against single flushes",
                partial(on, opened[:count], work),
                partial(off, opened[:count], work),
                rounds=5,
            )


def one_tenant(folder, scale):
    with (
        closing(open_copy_store(folder)) as copies,
        tenure.Router(folder, copies=Metered(copies, delay=0.02)) as router,
    ):
        tenant = ready(router)
        yield throughput(
            "32 writers on one tenant, 20 ms a copy-store call, throughput against one writer's",
            lambda: on_threads([lambda: tenant.run(insert)] * WRITERS, scale(20)),
            lambda: on_threads([lambda: tenant.run(insert)], scale(20)),
            rounds=5,
            must=12,
            aim=25,
        )


def five_reads_and_inserts(db):
    for _ in range(5):
        point_read(db)
        insert(db)


@contextmanager
def with_postgresql():
    """A durable server's URL, and a connection to it with one row in the table."""
    import psycopg

    with running(Postgresql) as server:
        server.restart("-c", "fsync=on", "-c", "synchronous_commit=on")
        url = f"{server.new_url()}?sslmode=disable"
        with psycopg.connect(url) as plain:
            plain.execute("create table t (id bigserial primary key, v text)")
            insert(plain)
            plain.commit()
            yield url, plain


def postgresql(folder, scale):
    def directly():
        five_reads_and_inserts(plain)
        plain.commit()

    with with_postgresql() as (url, plain), tenure.Router(url, key=KEY, workdir=folder) as router:
        run = partial(ready(router).run, five_reads_and_inserts)
        ours, theirs = alternate(run, directly, scale(20), 100)
    yield Figure(
        "Five reads and five inserts on PostgreSQL, speed against PostgreSQL's own",
        p50(theirs) / p50(ours),
        f"{show(p50(ours))} / {show(p50(theirs))}",
        p99(theirs) / p99(ours),
        must=1.75,
        aim=3,
        more_is_better=True,
    )
