"""Servers that restart, crash, freeze or are demoted, and clients that freeze."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import pytest

import tenure
from tenure.errors import StoreUnavailableError, TenureError
from tenure.lease.rules import ORIGIN, Position
from tests.servers.support import (
    LONG_MS,
    NEEDS_SERVERS,
    OWNER,
    eventually,
    grant,
    renew,
    sessions,
)

pytestmark = NEEDS_SERVERS

ALICE = "t-" + "a" * 32


def seconds_until_unavailable(call):
    started = time.monotonic()
    with pytest.raises(StoreUnavailableError):
        call()
    return time.monotonic() - started


@pytest.mark.spec("STORE-9")
def test_the_first_call_after_a_restart_succeeds(server, url, leases_at, copies_at):
    leases, copies, unlucky = leases_at(url), copies_at(url), leases_at(url)
    grant(leases)
    renew(leases)
    copies.put_if_absent("a", b"1")
    copies.get("a")

    server.stop()
    try:
        assert seconds_until_unavailable(lambda: unlucky.read("acme/a")) < 1
    finally:
        server.start()

    assert renew(leases)
    assert grant(leases, "acme/b") == unlucky.read("acme/b")
    assert copies.put_if_absent("b", b"2")
    assert copies.get("a") == b"1"


@pytest.mark.spec("STORE-9", "COPY-3")
def test_a_router_rides_out_a_crash_of_its_server(copy_server, tmp_path):
    url = copy_server.new_url()
    options = {"copies": url, "key": bytes(32), "ttl": 60}
    store = tmp_path if url.startswith("s3:") else url
    with tenure.Router(store, **options) as router:
        tenant = router.open_tenant("acme", ALICE)
        tenant.run(lambda db: db.executescript("create table t (x); insert into t values (1)"))
        copy_server.kill()
        try:
            with pytest.raises(tenure.OutcomeUnknownError):
                tenant.run(lambda db: db.execute("insert into t values (2)"))
        finally:
            copy_server.start()
        tenant.run(lambda db: db.execute("insert into t values (3)"))

    with tenure.Router(store, **options) as router:
        tenant = router.open_tenant("acme", ALICE)
        assert tenant.run(lambda db: db.execute("select sum(x) from t").fetchone()) == (6,)


@pytest.mark.spec("STORE-9")
def test_a_database_that_comes_back_empty_or_as_another_store_is_refused(
    server, database, url, leases_at
):
    store = leases_at(url)
    server.sql(f"DROP DATABASE {database}", f"CREATE DATABASE {database}")

    for _ in ("empty", "made anew"):
        with pytest.raises(StoreUnavailableError, match="no longer the store that was opened"):
            grant(store)
        leases_at(url)


@pytest.mark.spec("STORE-6")
@pytest.mark.parametrize("write", ["lease", "put", "delete"])
def test_a_crash_loses_nothing_though_commits_are_asynchronous_by_default(
    postgresql, leases_at, copies_at, write
):
    """One kind of write at a time, as a durable one would flush the others too."""
    postgresql.restart("--synchronous_commit=off", "--wal_writer_delay=10s")
    try:
        url = postgresql.new_url()
        leases, copies = leases_at(url), copies_at(url)
        names = [f"acme/{number}" for number in range(5)]
        for name in names * (write == "delete"):
            copies.put_if_absent(name, b"x")
        postgresql.sql("CHECKPOINT")
        for name in names:
            {
                "lease": lambda name: grant(leases, name),
                "put": lambda name: copies.put_if_absent(name, b"x"),
                "delete": copies.delete,
            }[write](name)
    finally:
        postgresql.restart(crash=True)

    assert [name for name, _ in leases.list("", "", 9)] == names * (write == "lease")
    assert sorted(copies.list("")) == names * (write == "put")


@pytest.mark.spec("STORE-6", "LEASE-1")
def test_a_servers_defaults_make_no_read_stale_short_or_failed(
    server, database, url, leases_at, copies_at, request
):
    if server.scheme == "mysql":
        traps = {"autocommit": 0, "sql_select_limit": 1, "sql_mode": "''", "completion_type": 2}
        traps["transaction_isolation"] = "'SERIALIZABLE'"
        server.sql(*(f"SET GLOBAL {name} = {value}" for name, value in traps.items()))
        reset = [f"SET GLOBAL {name} = DEFAULT" for name in traps]
        request.addfinalizer(lambda: server.sql("SET completion_type = 0", *reset))
    else:
        server.sql(f"ALTER DATABASE {database} SET default_transaction_isolation = serializable")
    writer, reader = leases_at(url), leases_at(url)

    assert reader.read("acme/a").epoch == 0
    assert grant(writer) == reader.read("acme/a")
    with ThreadPoolExecutor() as pool:
        renewed = pool.map(lambda store: all(renew(store) for _ in range(30)), [writer, reader])
        assert all(renewed)
    with pytest.raises(StoreUnavailableError, match=r"too long|size|trigger"):
        grant(writer, "acme/" + "".join(f"{n**7:x}" for n in range(3000)))  # never truncated
    for name in "ab":
        copies_at(url).put_if_absent(name, b"x")
    assert sorted(copies_at(url).list("")) == ["a", "b"]


@pytest.mark.spec("STORE-7")
def test_no_call_hangs_on_a_frozen_server_and_a_write_that_timed_out_may_land(
    server, url, leases_at, copies_at
):
    url += "?timeout=2"
    leases, copies = leases_at(url), copies_at(url)
    grant(leases)
    renew(leases)
    copies.put_if_absent("first", b"x")
    copies.get("first")
    calls = [
        lambda: leases.read("acme/a"),
        lambda: renew(leases),
        lambda: leases.release("acme/a", OWNER, ORIGIN),
        lambda: copies.put_if_absent("late", b"x"),
        lambda: copies.put_if_absent("large", bytes(8 << 20)),  # fills the socket's buffers
        lambda: leases_at(url),
    ]

    with ThreadPoolExecutor(len(calls)) as pool, server.frozen():
        waits = list(pool.map(seconds_until_unavailable, calls, timeout=20))

    assert all(1.5 < wait < 4 for wait in waits), waits
    assert renew(leases)
    eventually(lambda: copies.get("late") == b"x")
    assert not copies.put_if_absent("late", b"x")


@pytest.mark.spec("STORE-7")
def test_no_call_hangs_on_frozen_s3(s3, copies_at):
    store = copies_at(s3.new_url() + "?timeout=2")
    store.put_if_absent("first", b"x")
    calls = [lambda: store.get("first"), lambda: store.put_if_absent("late", b"x")]

    with ThreadPoolExecutor() as pool, s3.frozen():
        waits = list(pool.map(seconds_until_unavailable, calls, timeout=30))

    assert all(5 < wait < 12 for wait in waits), waits  # three tries, and up to 3 s of pauses
    assert store.get("first") == b"x"


@pytest.mark.spec("STORE-8")
def test_a_client_that_freezes_holding_a_row_is_evicted(url, leases_at):
    frozen, other = leases_at(url), leases_at(url)
    holding, thaw = threading.Event(), threading.Event()

    def freeze(rows, now_ms):
        holding.set()
        thaw.wait(20)
        return {"acme/a": tenure.LeaseRecord(1, "frozen", None, now_ms + LONG_MS)}

    with ThreadPoolExecutor() as pool:
        late = pool.submit(frozen.transact, ["acme/a"], freeze)
        assert holding.wait(10)
        started = time.monotonic()
        try:
            granted = grant(other)
        finally:
            thaw.set()
        assert 1 < time.monotonic() - started < 4
        with pytest.raises(StoreUnavailableError):
            late.result()

    assert frozen.read("acme/a") == granted


@pytest.mark.spec("STORE-8")
def test_a_connection_that_is_idle_outside_a_transaction_is_kept(server, database, url, leases_at):
    store = leases_at(url + "?timeout=2")
    grant(store)
    eventually(lambda: len(sessions(server, database)) == 2)
    before = sessions(server, database)

    time.sleep(1.5)

    assert sessions(server, database) == before


@pytest.mark.spec("STORE-8")
def test_a_contender_for_a_live_lease_takes_no_lock(server, database, url, leases_at):
    store = leases_at(url)
    grant(store)
    with closing(server.connect(database)) as blocker:
        blocker.cursor().execute("BEGIN")
        blocker.cursor().execute("SELECT * FROM tenure_lease FOR UPDATE")

        with pytest.raises(tenure.LeaseHeldError):
            grant(store)


@contextmanager
def as_standby(server):
    if server.scheme == "mysql":
        server.sql("SET GLOBAL read_only = ON")
    else:
        (server.data / "standby.signal").touch()
        (server.data / "standby.signal").chmod(0o666)
        server.restart()
    try:
        yield
    finally:
        mysql = server.scheme == "mysql"
        server.sql("SET GLOBAL read_only = OFF" if mysql else "SELECT pg_promote()")


@pytest.mark.spec("STORE-10")
def test_a_standby_is_refused_until_it_is_promoted(server, url, leases_at, copies_at):
    leases, copies, empty = leases_at(url), copies_at(url), server.new_url()
    grant(leases)
    renew(leases)
    copies.get("a")
    calls = [
        lambda: leases.read("acme/a"),
        lambda: renew(leases, watermark=Position(1, 1)),
        lambda: copies.get("a"),
        lambda: copies.list(""),
        lambda: leases.list("", "", 1),
        lambda: leases_at(url),
        lambda: copies_at(empty),
    ]

    with as_standby(server):
        for call in calls:
            with pytest.raises(TenureError, match="read-only standby"):
                call()

    assert leases.read("acme/a").watermark == ORIGIN
    assert renew(leases)
