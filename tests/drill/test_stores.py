"""The drill on each kind of store. TENURE_DRILL_SECONDS makes these the long runs.

TENURE_DRILL_TTL chooses the term on the servers.
"""

import os
import re
from contextlib import closing, suppress
from subprocess import TimeoutExpired
from xml.etree import ElementTree

import pytest

from tenure import Router
from tenure.drill.history import FaultKind
from tenure.stores import open_copy_store, open_lease_store
from tests.drill.processes import drilling, seed_that_starts_with
from tests.servers.support import eventually
from tests.servers.throwaway import Minio, Mysql, Postgresql, running

SECONDS = float(os.environ.get("TENURE_DRILL_SECONDS", 15))
SERVER_SECONDS = float(os.environ.get("TENURE_DRILL_SECONDS", 40))
ARCHIVE_SECONDS = float(os.environ.get("TENURE_DRILL_SECONDS", 5))
# On a busy machine, a server's round trips can use up the drill's default.
SERVER_TTL = float(os.environ.get("TENURE_DRILL_TTL", 2))
LEAST_TAKEOVERS = 200 if SECONDS >= 400 else 1
RESTART_S = 30
BYSTANDER = "acme", "t-" + "1".zfill(32)
KEY = bytes(32)

pytestmark = [
    pytest.mark.realtime,
    pytest.mark.slow,
    pytest.mark.timeout(SERVER_SECONDS + 300),
    pytest.mark.spec("DRILL-1", "DRILL-2", "DRILL-4", "DRILL-8", "DRILL-10", "COPY-3", "LEASE-7"),
]


def passes(drill, takeovers):
    result = drill.result(code=0, seconds=SERVER_SECONDS)
    print(result)
    assert (result["lost"], result["violations"]) == (0, [])
    assert result["acknowledged"] > result["takeovers"] >= max(takeovers, LEAST_TAKEOVERS)
    assert list((drill.folder / "tmp").iterdir()) == []
    return result


@pytest.mark.spec("DRILL-11", "DRILL-14")
@pytest.mark.spec("DRILL-15")
def test_embedded(tmp_path):
    report = tmp_path / "drill.svg"

    with drilling(tmp_path, "--seconds", SECONDS, "--json", "--report", report) as drill:
        result = passes(drill, takeovers=SECONDS / 3)

    assert result["packs"] >= result["packs_read"] > 0
    assert result["acknowledged"] > result["remote"] > 0
    title = ElementTree.parse(report).getroot()[0].text
    assert f"{result['takeovers']:,} takeovers" in title


def test_mysql_with_a_crash_of_the_server(tmp_path):
    with running(Mysql) as mysql:
        url = mysql.new_url()
        drill_through_a_restart(tmp_path, url, url, [mysql])


def test_postgresql_and_s3_with_a_crash_of_both_servers(tmp_path, monkeypatch):
    with running(Postgresql) as postgresql, running(Minio) as minio:
        minio.use(monkeypatch)
        urls = postgresql.new_url(), minio.new_url()
        drill_through_a_restart(tmp_path, *urls, [postgresql, minio])


@pytest.mark.spec("DRILL-14", "COPY-21", "COPY-29")
def test_postgresql_with_an_s3_archive(tmp_path, monkeypatch):
    with running(Postgresql) as postgresql, running(Minio) as minio:
        minio.use(monkeypatch)
        store, archive = postgresql.new_url(), minio.new_url()
        options = "--seconds", ARCHIVE_SECONDS, "--ttl", SERVER_TTL, "--store", store, "--json"
        options += "--seed", seed_that_starts_with(FaultKind.CUT_COPIES, FaultKind.KILL)

        with drilling(tmp_path, *options, TENURE_ARCHIVE=archive) as drill:
            result = passes(drill, takeovers=1)

        assert result["packs"] >= LEAST_TAKEOVERS
        assert "://" not in drill.remarks()
        for url in store, archive:
            with closing(open_copy_store(url)) as objects:
                assert [name for name in objects.list("") if not name.startswith("archive.")] == []


def drill_through_a_restart(folder, store, copies, servers):
    with Router(store, copies=copies, key=KEY) as router:
        router.open_tenant(*BYSTANDER).run(lambda db: db.execute("create table kept (x)"))
    before = contents(store, copies)
    options = "--seconds", SERVER_SECONDS, "--seed", seed_that_starts_with(FaultKind.KILL)
    options += "--ttl", SERVER_TTL, "--store", store, "--copies", copies
    options += "--json", "--report", folder / "drill.svg"

    with drilling(folder, *options) as drill:
        drill.wait_for_first_fault()
        with suppress(TimeoutExpired):
            drill.process.wait(SERVER_SECONDS / 2)
        replicas = drill.children()
        for server in servers:
            server.restart(crash=True)
        until_restart = next_count_of_takeovers(drill)
        result = passes(drill, takeovers=(SERVER_SECONDS - RESTART_S) / (3 * SERVER_TTL))

    assert result["takeovers"] > until_restart, "no takeover came after the restart"
    assert replicas, "the restart came after the drill"
    told = str(replicas) + drill.remarks() + (folder / "stdout").read_text()
    assert "hunter2" not in told
    assert "://" not in told
    assert contents(store, copies) == before
    with Router(store, copies=copies, key=KEY) as router:
        assert len(list(router.tenants())) == 1


def next_count_of_takeovers(drill):
    """From a line of progress yet to come: the last one may miss some that have happened."""

    def counts():
        return re.findall(r"([\d,]+) takeovers\n", drill.remarks())

    known = len(counts())
    eventually(lambda: len(counts()) > known, RESTART_S + SERVER_SECONDS / 100)
    return int(counts()[known].replace(",", ""))


def contents(store, copies):
    """Every copy of anybody's, and the bystander's lease."""
    with closing(open_lease_store(store)) as leases, closing(open_copy_store(copies)) as objects:
        return sorted(objects.list("")), leases.read("/".join(BYSTANDER))
