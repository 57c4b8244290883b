"""Calls that cross the link, beside PostgreSQL and beside the first release's forwarding."""

import os
import subprocess
import sys
import tarfile
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import pytest

import tenure
from models.defaults import ACME
from tenure.lease.terms import DEFAULT_TTL_S
from tests.benchmarks.measure import Figure, alternate, p50, show, tenant_id, time_ratio, timed
from tests.benchmarks.transactions import (
    five_reads_and_inserts,
    insert,
    point_read,
    ready,
    with_postgresql,
)
from tests.web.deployment import SECRET, Deployment, scale_out

ROOT = Path(__file__).parents[2]
FIRST_RELEASE = "58ffcb4"


@contextmanager
def owner_process(folder):
    command = [sys.executable, "-m", "tests.benchmarks.remote", folder]
    with subprocess.Popen(
        command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as owner:
        assert owner.stdout.readline()
        yield owner


def remote(folder, scale):
    def directly():
        five_reads_and_inserts(plain)
        plain.commit()

    with with_postgresql() as (_, plain), owner_process(folder), tenure.Router(folder) as router:
        tenant = router.tenant(ACME, tenant_id(0))
        samples = alternate(partial(tenant.run, five_reads_and_inserts), directly, scale(20), 100)
        work = "Five reads and five inserts at another process, time against PostgreSQL's"
        yield time_ratio(work, *samples, must=1.5, aim=1)

        plain.autocommit = True  # or it would pay for a BEGIN and a COMMIT
        calls = partial(tenant.read, point_read), partial(point_read, plain)
        work = "Point read at another process, time against PostgreSQL's"
        yield time_ratio(work, *alternate(*calls, scale(30), 1000), must=2, aim=1)
        assert router.owner != next(router.tenants()).record.owner


def forwarding(folder, scale):
    """Each round is a process with a front and an owner, which reports its CPU for one request."""
    archive = folder / "released.tar"
    export = ["git", "archive", "-o", archive, FIRST_RELEASE, "src"]
    if subprocess.run(export, cwd=ROOT, capture_output=True).returncode:
        pytest.skip("the checkout lacks the first release's commit")
    with tarfile.open(archive) as released:
        released.extractall(folder, filter="data")

    def cpu_s(root, number):
        script = Path(__file__).with_name("forwarded_requests.py")
        command = [sys.executable, "-P", script, folder / f"{root.name}{number}", str(scale(3000))]
        return float(
            subprocess.check_output(command, env=os.environ | {"PYTHONPATH": root / "src"})
        )

    rounds = [(cpu_s(ROOT, number), cpu_s(folder, number)) for number in range(scale(5))]
    ours, theirs = map(p50, zip(*rounds, strict=True))
    work = "A forwarded web request, CPU against the first release's unencrypted forwarding"
    yield Figure(work, ours / theirs, f"{show(ours)} / {show(theirs)}", must=1)


def failover(folder, scale):
    times = []
    with tenure.Router(folder) as router:
        tenant = router.tenant(ACME, tenant_id(0))
        for _ in range(scale(20)):
            with owner_process(folder) as owner:
                tenant.run(insert)
                times.append(timed(lambda: (owner.kill(), owner.wait(), tenant.run(insert))))
            router.open_tenant(ACME, tenant_id(0)).release()
    work = "Seconds from `kill -9` of an owner on this machine to the next write"
    yield Figure(work, p50(times), f"the slowest of {len(times)}: {show(max(times))}", must=0.5)


def balance(folder, scale):
    if scale(100) < 100:
        pytest.skip("its small run is a test in tests/web/test_servers.py")
    os.environ["BOOKING_SECRET"] = SECRET
    deployment = Deployment("gunicorn", folder, DEFAULT_TTL_S)
    try:
        deployment.wait_for_workers()
        seconds, counts, requests = scale_out(deployment)
    finally:
        deployment.end()
    work = "Seconds from two workers to four until 40 busy tenants are within a third of even"
    yield Figure(
        work, seconds, f"they stay at {counts}; none of {requests:,} requests failed", must=60
    )


if __name__ == "__main__":
    with tenure.Router(sys.argv[1], listen="127.0.0.1") as owning:
        ready(owning)
        print("ready", flush=True)
        sys.stdin.read()
