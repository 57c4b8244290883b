"""MySQL's semisynchronous replication, when the replica does not answer."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import pytest

import tenure
from tenure.errors import StoreUnavailableError
from tenure.lease.rules import ORIGIN
from tenure.stores.servers.mysql import MAX_STUCK_COMMITS
from tests.servers.support import NEEDS_SERVERS, OWNER, eventually, grant, succeeds
from tests.servers.throwaway import HOST, PASSWORD, Mysql, running

pytestmark = NEEDS_SERVERS

ALICE = "t-" + "a" * 32
FOREVER_MS = 4294967295


def configure(server, **settings):
    server.sql(*(f"SET GLOBAL rpl_semi_sync_source_{n} = {v}" for n, v in settings.items()))


@contextmanager
def semisynchronous(server, wait_point="AFTER_SYNC"):
    """With no replica, every commit then waits until the block ends."""
    server.sql("INSTALL PLUGIN rpl_semi_sync_source SONAME 'semisync_source.so'")
    try:
        configure(server, timeout=FOREVER_MS, wait_point=wait_point, enabled="ON")
        yield
    finally:
        configure(server, enabled="OFF")
        eventually(lambda: not waiters(server))
        server.sql("UNINSTALL PLUGIN rpl_semi_sync_source")


def waiters(server):
    query = """SELECT id FROM information_schema.processlist
        WHERE state LIKE 'Waiting for semi-sync ACK%' OR state = 'waiting for handler commit'"""
    return [session for (session,) in server.sql(query)]


@pytest.mark.spec("STORE-20", "STORE-21")
def test_no_retry_succeeds_on_commits_that_are_shown_before_the_replica_has_them(
    mysql, leases_at, copies_at
):
    """One database for each call, so that none fails only for waiting behind another."""

    def prepare(write):
        url = mysql.new_url() + "?timeout=2"
        leases, copies = leases_at(url), copies_at(url)
        copies.put_if_absent("old", b"x")
        grant(leases)
        return lambda: write(leases, copies)

    writes = {
        "put": lambda _, copies: copies.put_if_absent("new", b"x"),
        "batch": lambda _, copies: copies.put_all([("a", b"x"), ("b", b"x")]),
        "delete": lambda _, copies: copies.delete("old"),
        "list": lambda _, copies: copies.list(""),
        "forget": lambda leases, _: leases.mark_forgotten("acme/a", OWNER),
        "release": lambda leases, _: leases.release("acme/a", OWNER, ORIGIN),
    }
    calls = [prepare(write) for write in writes.values()]

    with semisynchronous(mysql, "AFTER_COMMIT"), ThreadPoolExecutor(len(calls)) as pool:
        for _ in ("the first try", "the retry"):
            outcomes = dict(zip(writes, pool.map(succeeds, calls), strict=True))
            assert outcomes == dict.fromkeys(writes, False)


@pytest.mark.spec("STORE-19")
@pytest.mark.parametrize("ending", ["switch", "shutdown"])
def test_no_write_succeeds_because_the_server_stops_waiting(mysql, leases_at, copies_at, ending):
    url = mysql.new_url() + "?timeout=30"
    leases, copies = leases_at(url), copies_at(url)
    calls = [lambda: copies.put_if_absent("a", b"x"), lambda: grant(leases)]

    with semisynchronous(mysql), ThreadPoolExecutor() as pool:
        outcomes = pool.map(succeeds, calls)
        eventually(lambda: len(waiters(mysql)) == len(calls))
        mysql.restart() if ending == "shutdown" else configure(mysql, enabled="OFF")
        assert list(outcomes) == [False, False]

    assert copies.put_if_absent("b", b"x")


@pytest.mark.spec("STORE-23")
def test_commits_that_wait_for_a_replica_do_not_fill_the_server(mysql, copies_at):
    url = mysql.new_url() + "?timeout=2"
    stores = [copies_at(url) for _ in range(MAX_STUCK_COMMITS)]

    with semisynchronous(mysql), ThreadPoolExecutor(len(stores)) as pool:
        assert not any(pool.map(lambda store: succeeds(lambda: store.delete("a")), stores))
        eventually(lambda: not succeeds(lambda: copies_at(url)))
        with pytest.raises(StoreUnavailableError, match="commits are stuck"):
            stores[0].put_if_absent("a", b"x")
        assert len(waiters(mysql)) == MAX_STUCK_COMMITS

    assert stores[0].put_if_absent("a", b"x")


@pytest.mark.spec("STORE-21")
def test_a_mere_reader_lists_without_the_replica(mysql, copies_at):
    database = mysql.new_database()
    copies_at(mysql.url(database)).put_if_absent("a", b"x")
    user = f"reader_{database}"
    mysql.sql(
        f"CREATE USER {user} IDENTIFIED BY '{PASSWORD}'", f"GRANT SELECT ON {database}.* TO {user}"
    )

    with semisynchronous(mysql):
        assert copies_at(mysql.url(database, user=user)).list("") == ["a"]


@pytest.mark.spec("STORE-17", "STORE-26")
def test_semisynchronous_replication_that_gives_up_is_a_warning(mysql, copies_at):
    store = copies_at(mysql.new_url())

    def warnings(**settings):
        configure(mysql, **settings)
        return [(hazard.voids, "stops waiting" in hazard.text) for hazard in store.hazards()]

    with semisynchronous(mysql):
        assert warnings() == []
        assert warnings(timeout="DEFAULT") == [(False, True)]
        assert warnings(timeout=FOREVER_MS, wait_no_replica="OFF") == [(False, True)]
        assert warnings(enabled="OFF") == []


def follow(replica, source, binary_log, position):
    replica.sql(
        "INSTALL PLUGIN rpl_semi_sync_replica SONAME 'semisync_replica.so'",
        "SET GLOBAL rpl_semi_sync_replica_enabled = ON, GLOBAL server_id = 2",
        f"""CHANGE REPLICATION SOURCE TO SOURCE_HOST = '{HOST}', SOURCE_PORT = {source.port},
            SOURCE_SSL = 1, SOURCE_LOG_FILE = '{binary_log}', SOURCE_LOG_POS = {position}""",
        f"START REPLICA USER = '{source.admin}' PASSWORD = '{PASSWORD}'",
    )


@pytest.mark.spec("STORE-19", "STORE-20", "COPY-3")
def test_a_promoted_replica_has_every_row_that_a_router_acknowledged(mysql):
    def insert(row):
        tenant.run(lambda db: db.execute("insert into t values (?)", [row]))

    with running(Mysql) as replica:
        binary_log, position, _ = mysql.sql("SHOW BINARY LOGS")[-1]
        database = mysql.new_database()
        router = tenure.Router(mysql.url(database) + "?timeout=3", key=bytes(32), ttl=120)
        with router, semisynchronous(mysql, "AFTER_COMMIT"), ThreadPoolExecutor() as pool:
            follow(replica, mysql, binary_log, position)
            tenant = router.open_tenant("acme", ALICE)
            tenant.run(lambda db: db.execute("create table t as select 'before' as x"))
            binary_log, position, _ = mysql.sql("SHOW BINARY LOGS")[-1]
            replica.sql(f"DO SOURCE_POS_WAIT('{binary_log}', {position}, 25)", "STOP REPLICA")

            unknown = pool.submit(insert, "unknown")
            eventually(lambda: waiters(mysql))
            [session] = waiters(mysql)
            mysql.sql(f"KILL QUERY {session}", f"KILL {session}")
            with pytest.raises(tenure.OutcomeUnknownError):
                unknown.result()
            assert session in waiters(mysql)
            tenant.abandon()

        replica.sql(f"UPDATE {database}.tenure_lease SET expires_ms = 0")
        with tenure.Router(replica.url(database), key=bytes(32)) as router:
            tenant = router.open_tenant("acme", ALICE)
            assert tenant.run(lambda db: db.execute("select * from t").fetchall()) == [("before",)]


@pytest.mark.spec("STORE-21")
def test_a_read_only_session_lists_without_the_replica(mysql, copies_at):
    url = mysql.new_url() + "?timeout=2"
    copies_at(url).put_if_absent("a", b"x")

    with semisynchronous(mysql):
        mysql.sql("SET GLOBAL transaction_read_only = ON")
        try:
            assert copies_at(url).list("") == ["a"]
        finally:
            mysql.sql("SET GLOBAL transaction_read_only = OFF")


@pytest.mark.spec("STORE-23")
@pytest.mark.parametrize(
    "literal",
    [f"'{'語' * 50}'".encode(), f"'😀{'語' * 50}'".encode(), b"_binary'\xff\xfe'"],
    ids=["cut", "emoji", "binary"],
)
def test_another_sessions_query_does_not_stop_a_connection(mysql, copies_at, literal):
    url = mysql.new_url()

    with closing(mysql.connect()) as other, ThreadPoolExecutor() as pool:
        lock = f"'busy{other.thread_id()}'"
        pool.submit(other.query, b"DO GET_LOCK(%b, 0), SLEEP(20), %b" % (lock.encode(), literal))
        try:
            eventually(lambda: mysql.sql(f"SELECT IS_FREE_LOCK({lock})") == [(0,)])
            assert copies_at(url).put_if_absent("a", b"x")
        finally:
            mysql.sql(f"KILL QUERY {other.thread_id()}")
