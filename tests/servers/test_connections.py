"""How many connections there are, who waits for whom, forks, passwords and TLS."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from tenure.errors import StoreUnavailableError, UsageError
from tenure.lease.rules import ORIGIN
from tenure.stores.servers.url import parse_sql_url
from tests.servers.support import (
    NEEDS_SERVERS,
    OWNER,
    eventually,
    everything_in,
    grant,
    lock_waiters,
    renew,
    sessions,
    succeeds,
)
from tests.servers.throwaway import HOST, PASSWORD

pytestmark = NEEDS_SERVERS


@pytest.mark.spec("STORE-11")
def test_a_crowd_shares_ten_connections_and_closing_ends_them(
    server, database, url, leases_at, copies_at
):
    leases, copies = leases_at(url), copies_at(url)

    def work(number):
        name = f"acme/{number}"
        grant(leases, name)
        stored = [copies.put_if_absent(name, b"%d" % number) for _ in range(2)]
        answers = renew(leases, name), renew(leases, name + "-not-held")
        return stored, answers, copies.get(name) == b"%d" % number

    with ThreadPoolExecutor(40) as pool:
        assert list(pool.map(work, range(200))) == [([True, False], (True, False), True)] * 200
    assert 4 < len(sessions(server, database)) <= 10

    leases.close()
    copies.close()
    eventually(lambda: not sessions(server, database))
    with pytest.raises(StoreUnavailableError, match="closed"):
        leases.read("acme/0")


@pytest.mark.spec("STORE-11")
def test_renewals_confirms_and_commits_pass_writes_and_uploads_that_are_stuck(
    server, database, url, leases_at, copies_at
):
    leases, copies = leases_at(url + "?timeout=30"), copies_at(url)
    held = grant(leases)
    grant(leases, "acme/stuck")
    with ThreadPoolExecutor(12) as pool, closing(server.connect(database)) as blocker:
        for sql in (
            "BEGIN",
            "SELECT * FROM tenure_lease WHERE name = 'acme/stuck' FOR UPDATE",
            "INSERT INTO tenure_copy VALUES ('stuck', '')",
        ):
            blocker.cursor().execute(sql)
        stuck = [pool.submit(leases.release, "acme/stuck", OWNER, ORIGIN) for _ in range(6)]
        stuck += [pool.submit(copies.put_if_absent, "stuck", bytes(300_000)) for _ in range(6)]
        eventually(lambda: lock_waiters(server) == 2 + 3)

        assert leases.read("acme/a") == held
        assert renew(leases)
        assert copies.put_if_absent("segment", b"x")

        assert not any(call.done() for call in stuck)
        blocker.cursor().execute("COMMIT")


@pytest.mark.spec("STORE-18")
@pytest.mark.parametrize("pooled", [False, True])
def test_statements_are_prepared_only_on_a_direct_connection(postgresql, monkeypatch, pooled):
    from tenure.stores.servers.postgresql import PostgresqlConnection

    if pooled:
        monkeypatch.setattr("psycopg.ConnectionInfo.backend_pid", 1)  # as a pooler greets
    with closing(PostgresqlConnection(parse_sql_url(postgresql.new_url(), 4))) as connection:
        for number in range(40):
            for _ in range(10):
                assert connection.execute(f"SELECT {number} + %s", [1]).rows == [(number + 1,)]
        [(prepared,)] = connection.execute("SELECT count(*) FROM pg_prepared_statements").rows
        [(lock_timeout,)] = connection.execute("SHOW lock_timeout").rows

    assert (prepared, lock_timeout) == ((0, "0") if pooled else (16, "4s"))


@pytest.mark.spec("STORE-22")
@pytest.mark.parametrize(
    ("server", "trouble"),
    [("mysql", None), ("postgresql", "pooler"), ("postgresql", "no-cancel")],
    indirect=["server"],
)
def test_the_server_ends_calls_that_gave_up_on_a_locked_table(
    server, database, url, trouble, leases_at, copies_at, monkeypatch
):
    if trouble == "pooler":
        monkeypatch.setattr("psycopg.ConnectionInfo.backend_pid", 1)
    elif trouble == "no-cancel":  # as with an old libpq, or a client that is killed
        monkeypatch.setattr("psycopg.Capabilities.has_cancel_safe", lambda *_, **__: False)
    url += "?timeout=2"
    leases, copies = leases_at(url), copies_at(url)
    copies.put_if_absent("a", b"x")
    copies.get("a")
    leases.read("acme/a")
    calls = [
        lambda: copies.put_if_absent("b", b"x"),
        lambda: copies.get("a"),
        lambda: leases.read("acme/a"),
        lambda: renew(leases),  # its new connection waits for tenure_meta
    ]
    locks = {
        "mysql": "LOCK TABLES tenure_meta WRITE, tenure_lease WRITE, tenure_copy WRITE",
        "postgresql": "BEGIN; LOCK tenure_meta, tenure_lease, tenure_copy",
    }

    with closing(server.connect(database)) as blocker, ThreadPoolExecutor(len(calls)) as pool:
        blocker.cursor().execute(locks[server.scheme])
        assert not any(pool.map(succeeds, calls))
        eventually(lambda: len(sessions(server, database)) == 1, timeout=5)


FORK = """
import gc, os, sys
from tenure.errors import UsageError
from tenure.stores import Holder, Position, Renewal, open_copy_store, open_lease_store

copies = open_copy_store(sys.argv[1])
calls = [lambda: copies.put_if_absent("a", b"x"), lambda: copies.get("a")]
closes = [copies.close]
if not sys.argv[1].startswith("s3:"):
    leases = open_lease_store(sys.argv[1])
    holder, mark = Holder("owner", 1), Position(0, 0)
    calls += [
        lambda: leases.read("a"),
        lambda: leases.release("a", holder, mark),
        lambda: leases.renew([Renewal("a", holder, mark, 1000)]),
    ]
    closes.append(leases.close)

def use_and_pause():
    for call in calls:
        call()
    print("paused", flush=True)
    input()

use_and_pause()
if os.fork() == 0:
    for call in calls + closes:
        try:
            call()
        except UsageError as error:
            assert "fork" in str(error)
        else:
            sys.exit("the child was served")
    copies = leases = calls = closes = call = None
    gc.collect()
    sys.exit()
assert os.wait()[1] == 0
use_and_pause()
"""


@pytest.mark.spec("STORE-12", "ROUTE-11")
def test_a_forked_child_is_refused_and_its_parent_keeps_the_same_connections(server, database, url):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", FORK, url], **pipes) as parent:
        seen = []
        for _ in ("before the fork", "after it"):
            assert parent.stdout.readline() == "paused\n"
            seen.append(sessions(server, database))
            print(file=parent.stdin, flush=True)

    assert parent.returncode == 0
    assert len(seen[0]) == 5
    assert seen[0] == seen[1]


@pytest.mark.spec("STORE-12")
def test_a_forked_child_is_refused_by_the_s3_store(s3):
    subprocess.run([sys.executable, "-c", FORK, s3.new_url()], input=b"\n\n", check=True)


@pytest.mark.spec("STORE-13")
def test_no_failure_shows_the_password(server, database, url, leases_at, copies_at, dead_port):
    failing = {
        server.url(database, password="hunter2-\N{KEY}"): "denied|authentication failed",
        server.url("absent"): "absent",
        server.url(database, port=dead_port): "refused",
        server.url(database) + "?password=hunter2": "denied|authentication failed",
    }
    for bad_url, cause in failing.items():
        with pytest.raises(StoreUnavailableError, match=cause) as caught:
            leases_at(bad_url)
        assert f"{server.scheme}://admin@127.0.0.1:" in str(caught.value)
        assert "hunter2" not in everything_in(caught.value)
        assert caught.value.__context__ is None  # the driver's error holds its connection

    for store in (leases_at(url), copies_at(url)):
        assert "hunter2" not in repr(store) + repr(vars(store)) + repr(vars(store._database))


@pytest.mark.spec("STORE-13")
def test_the_password_may_come_from_the_environment(server, database, leases_at, monkeypatch):
    monkeypatch.setenv("MYSQL_PWD" if server.scheme == "mysql" else "PGPASSWORD", PASSWORD)

    assert grant(leases_at(server.url(database, password=""))).epoch == 1


def tls_options(server):
    """Options that require TLS, verify the issuer, and verify the host too."""
    if server.scheme == "mysql":
        return "ssl-mode=required", "ssl-mode=verify_ca&ssl-ca={}", "ssl-ca={}"
    return (
        "sslmode=require",
        "sslmode=verify-ca&sslrootcert={}",
        "sslmode=verify-full&sslrootcert={}",
    )


@pytest.mark.spec("STORE-14")
def test_a_certificate_is_verified_as_far_as_the_url_says(server, database, url, leases_at):
    require, issuer, host = tls_options(server)
    ca, other_ca = server.folder / "ca.pem", server.folder / "other-ca.pem"
    misnamed = {  # the same server, under a name that its certificate lacks
        "mysql": server.url(database, host="127.1") + "?",
        "postgresql": server.url(database, host="other.invalid") + f"?hostaddr={HOST}&",
    }[server.scheme]

    leases_at(f"{misnamed}{require}")
    leases_at(f"{misnamed}{issuer.format(ca)}")
    leases_at(f"{url}?{host.format(ca)}")
    for refused in (f"{url}?{issuer.format(other_ca)}", f"{misnamed}{host.format(ca)}"):
        with pytest.raises(StoreUnavailableError, match="certificate"):
            leases_at(refused)
    with pytest.raises(UsageError, match="unknown option"):
        leases_at(f"{url}?ssl_mode=required")


@pytest.mark.spec("STORE-14")
def test_required_tls_never_falls_back_to_clear_text(server, url, leases_at):
    server.restart("--tls-version=" if server.scheme == "mysql" else "--ssl=off")
    try:
        leases_at(url)
        with pytest.raises(StoreUnavailableError, match="SSL"):
            leases_at(f"{url}?{tls_options(server)[0]}")
    finally:
        server.restart()


@pytest.mark.spec("STORE-14")
@pytest.mark.parametrize("server", ["mysql"], indirect=True)
def test_mysql_takes_a_client_certificate_clear_text_or_a_socket(
    server, database, leases_at, dead_port
):
    leases_at(server.url(database))
    user = f"x509_{database}"
    server.sql(f"CREATE USER {user} REQUIRE X509", f"GRANT SELECT ON {database}.* TO {user}")
    url = server.url(database, user=user, password="")

    leases_at(
        f"{url}?ssl-cert={server.folder}/server.pem&ssl-key={server.folder}/server.key"
        f"&ssl-ca={server.folder}/ca.pem"
    )
    with pytest.raises(StoreUnavailableError, match="denied"):
        leases_at(f"{url}?ssl-mode=required")
    leases_at(server.url(database) + "?ssl-mode=disabled")
    leases_at(server.url(database, port=dead_port) + f"?socket={server.folder}/socket")
