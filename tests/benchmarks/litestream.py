"""Restores and losses, beside Litestream."""

import shutil
import subprocess
import sys
import time
from contextlib import closing, contextmanager
from pathlib import Path

import tenure
from models.defaults import ACME
from tests.benchmarks.measure import Figure, durable_sqlite, fill, tenant_id, time_ratio, timed
from tests.servers.throwaway import find_program, unavailable

SYNC_INTERVAL = "100ms"  # a tenth of its default
COUNT = "select count(*) from t"

WRITER = """
import sys, time, tenure
from tests.benchmarks.measure import *
if sys.argv[1] == "tenure":
    router = tenure.Router(sys.argv[2], workdir=sys.argv[3], ttl=1)
    tenant = router.open_tenant("acme", tenant_id(0))
    tenant.run(lambda db: db.execute(CREATE))
    commit = lambda: tenant.run(lambda db: db.execute(INSERT))
else:
    db = durable_sqlite(sys.argv[2])
    commit = lambda: db.execute(INSERT)
for _ in range(100_000):
    commit()
    print(flush=True)
    time.sleep(0.001)
"""


def litestream(*arguments):
    return [find_program("litestream") or unavailable("litestream is not installed"), *arguments]


def configure(folder, database):
    path = folder / "litestream.yml"
    path.write_text(
        f"dbs:\n- path: {database}\n  monitor-interval: {SYNC_INTERVAL}\n"
        f"  replica: {{path: {folder / 'replica'}, sync-interval: {SYNC_INTERVAL}}}\n"
    )
    return path


def restore(folder):
    target = folder / "restored.db"
    target.unlink(missing_ok=True)
    command = litestream("restore", "-o", target, f"file://{folder / 'replica'}")
    return timed(lambda: subprocess.run(command, check=True, capture_output=True))


def restored_rows(folder):
    with closing(durable_sqlite(folder / "restored.db")) as db:
        return db.execute(COUNT).fetchone()[0]


@contextmanager
def process(command, **options):
    with subprocess.Popen(command, cwd=Path(__file__).parents[2], **options) as child:
        try:
            yield child
        finally:
            child.kill()


def opening(folder, scale):
    source, megabytes = folder / "source.db", scale(100)
    with closing(durable_sqlite(source)) as db:
        db.execute("begin")
        fill(db, megabytes)
        db.execute("commit")
    once = litestream("replicate", "-once", "-force-snapshot", "-config", configure(folder, source))
    subprocess.run(once, check=True, capture_output=True)

    ours, theirs = [], []
    with tenure.Router(folder / "leases", copies=f"file:{folder / 'copies'}") as router:
        router.import_ledger(ACME, tenant_id(0), source)
        for _ in range(scale(9)):
            ours.append(timed(lambda: router.open_tenant(ACME, tenant_id(0))))
            tenant = router.open_tenant(ACME, tenant_id(0))
            rows = tenant.run(lambda db: db.execute(COUNT).fetchone()[0])
            tenant.release()
            theirs.append(restore(folder))
    assert rows == restored_rows(folder) == megabytes * 1000
    work = f"Opening {megabytes} MB from a folder, time against `litestream restore`'s"
    yield time_ratio(work, ours, theirs, must=0.25, aim=0.1)


def acknowledged_until_killed(arguments, seconds, beside=None):
    with process([sys.executable, "-c", WRITER, *arguments], stdout=subprocess.PIPE) as writer:
        first = writer.stdout.readline()
        time.sleep(seconds)
        for child in filter(None, (writer, beside)):
            child.kill()
            child.wait()
        return len(first + writer.stdout.read())


def loss(folder, scale):
    acknowledged, lost = [0, 0], [0, 0]
    for number in range(scale(5)):
        store, disk, seconds = folder / f"store-{number}", folder / "disk", 2 + number * 0.037

        ours = acknowledged_until_killed(["tenure", store, disk], seconds)
        shutil.rmtree(disk)
        with tenure.Router(store) as router:
            tenant = router.open_tenant(ACME, tenant_id(0), wait=10)
            kept = tenant.run(lambda db: db.execute(COUNT).fetchone()[0])

        disk.mkdir()
        durable_sqlite(disk / "app.db").close()
        replicate = litestream("replicate", "-config", configure(store, disk / "app.db"))
        with process(replicate, stdout=subprocess.DEVNULL) as replicator:
            theirs = acknowledged_until_killed(["sqlite", disk / "app.db"], seconds, replicator)
        shutil.rmtree(disk)
        restore(store)

        for side, (count, found) in enumerate([(ours, kept), (theirs, restored_rows(store))]):
            acknowledged[side] += count
            lost[side] += max(0, count - found)
    yield Figure(
        f"Acknowledged rows lost to {scale(5)} kills, each with a lost disk",
        lost[0],
        f"{lost[0]} of {acknowledged[0]:,} / Litestream {lost[1]} of {acknowledged[1]:,}",
        must=0,
        aim=0,
    )
