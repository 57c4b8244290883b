"""PostgreSQL with a real synchronous standby, which goes down and is then promoted."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import pytest

import tenure
from tenure.errors import StoreUnavailableError
from tenure.lease.rules import ORIGIN, Holder
from tenure.stores import open_lease_store
from tests.servers.support import NEEDS_SERVERS, OWNER, eventually, grant, renew, sessions, succeeds
from tests.servers.throwaway import PASSWORD, Postgresql, PostgresqlStandby, running

pytestmark = NEEDS_SERVERS

ALICE = "t-" + "a" * 32
WAITERS = "FROM pg_stat_activity WHERE wait_event = 'SyncRep'"


@pytest.fixture
def primary():
    with running(Postgresql) as server:
        yield server


@pytest.fixture
def url(primary):
    """Its settings are those that would hide the server's warning."""
    primary.sql("ALTER DATABASE postgres SET client_min_messages = error")
    return primary.url("postgres")


@pytest.fixture
def standby(primary, url):
    with running(PostgresqlStandby, primary) as server:
        primary.restart("--synchronous_standby_names=standby")
        server.restart()  # or it would wait 5 s to connect again
        eventually(lambda: primary.sql("SELECT sync_state FROM pg_stat_replication") == [("sync",)])
        yield server


@contextmanager
def cutting_waits(primary, how="cancel"):
    """As an administrator, or a job that ends slow queries, would."""
    over = threading.Event()

    def cut():
        with closing(primary.connect()) as connection:
            while not over.wait(0.01):
                connection.execute(f"SELECT pg_{how}_backend(pid) {WAITERS}")

    with ThreadPoolExecutor(1) as pool:
        cutter = pool.submit(cut)
        try:
            yield
        finally:
            over.set()
        cutter.result()


@pytest.mark.spec("STORE-19", "STORE-20", "STORE-21")
def test_no_write_and_no_retry_succeeds_until_the_standby_has_it(
    primary, standby, url, leases_at, copies_at
):
    leases, copies = leases_at(url), copies_at(url)
    for how in ("cancel", "terminate"):
        copies.put_if_absent(f"{how}/old", b"x")
        grant(leases, f"{how}/old")
    standby.stop()

    def writes(how):
        return {
            "put": lambda: copies.put_if_absent(f"{how}/small", b"x"),
            "large put": lambda: copies.put_if_absent(f"{how}/large", bytes(300_000)),
            "batch": lambda: copies.put_all([(f"{how}/{n}", b"x") for n in range(2)]),
            "delete": lambda: copies.delete(f"{how}/old"),
            "list": lambda: copies.list(how),
            "renew": lambda: renew(leases, f"{how}/old"),
            "forget": lambda: leases.mark_forgotten(f"{how}/old", OWNER),
            "release": lambda: leases.release(f"{how}/old", OWNER, ORIGIN),
            "acquire": lambda: grant(leases, f"{how}/new", ttl_ms=0),
        }

    for how in ("cancel", "terminate"):
        with cutting_waits(primary, how):
            for name, write in writes(how).items():
                assert not succeeds(write), f"{name} after {how}"
                assert not succeeds(write), f"the retry of {name} after {how}"
        assert copies.get(f"{how}/small") == b"x"  # the primary does show what it alone has
    with cutting_waits(primary), pytest.raises(StoreUnavailableError, match="synchronous standby"):
        copies.delete("absent")

    standby.start()
    assert not copies.put_if_absent("cancel/small", b"x")
    standby.take_over()

    assert sorted(copies.list("")) == [
        f"{how}/{name}" for how in ("cancel", "terminate") for name in ("0", "1", "large", "small")
    ]
    assert leases.read("cancel/old") == tenure.LeaseRecord(epoch=1, floor=1)


def insert(tenant, row):
    tenant.run(lambda db: db.execute("insert into t values (?)", [row]))


def rows_at(*stores, **options):
    with tenure.Router(*stores, **options) as router:
        tenant = router.open_tenant("acme", ALICE, wait=30)
        return tenant.run(lambda db: [row for (row,) in db.execute("select * from t")])


@pytest.mark.spec("STORE-19", "STORE-20", "COPY-3")
def test_a_promoted_standby_has_every_row_that_a_router_acknowledged(primary, standby, url):
    with tenure.Router(url, key=bytes(32), ttl=120) as router:
        tenant = router.open_tenant("acme", ALICE)
        tenant.run(lambda db: db.execute("create table t as select 'before' as x"))
        standby.stop()
        with cutting_waits(primary), pytest.raises(tenure.OutcomeUnknownError):
            insert(tenant, "unknown")
        with cutting_waits(primary, "terminate"), pytest.raises(StoreUnavailableError):
            insert(tenant, "refused")

        standby.take_over()
        insert(tenant, "after")

    assert rows_at(url, key=bytes(32)) == ["before", "unknown", "after"]


class FailsOverBeforeAPut:
    def __init__(self, store, standby):
        self._store, self._standbys = store, [standby]

    def __getattr__(self, name):
        return getattr(self._store, name)

    def put_if_absent(self, name, data):
        self.fail_over()
        return self._store.put_if_absent(name, data)

    def fail_over(self):
        while self._standbys:
            self._standbys.pop().take_over()


@pytest.mark.spec("STORE-21", "COPY-3")
def test_a_successor_builds_on_no_segment_that_the_standby_lacks(
    primary, standby, url, copies_at, tmp_path
):
    """The leases are elsewhere, so the successor's grant says nothing about the copies."""
    options = {"key": bytes(32), "ttl": 120}
    with tenure.Router(tmp_path, copies=url, **options) as first:
        tenant = first.open_tenant("acme", ALICE)
        tenant.run(lambda db: db.execute("create table t as select 'before' as x"))
        standby.stop()
        with cutting_waits(primary), pytest.raises(tenure.OutcomeUnknownError):
            insert(tenant, "unknown")
        tenant.abandon()
    with closing(open_lease_store(tmp_path)) as leases:
        name = f"acme/{ALICE}"
        row = leases.read(name)
        leases.release(name, Holder(row.owner, row.epoch), ORIGIN)

    copies = FailsOverBeforeAPut(copies_at(url + "?timeout=2"), standby)
    with tenure.Router(tmp_path, copies=copies, **options) as second:
        succeeds(lambda: second.open_tenant("acme", ALICE))
        copies.fail_over()
        insert(second.open_tenant("acme", ALICE), "after")

    assert rows_at(tmp_path, copies=url, **options) == ["before", "after"]


@pytest.mark.spec("STORE-21", "STORE-22")
def test_with_the_standby_gone_no_backend_stays_and_a_mere_reader_is_served(
    primary, leases_at, copies_at
):
    database = primary.new_database()
    url = primary.url(database) + "?timeout=2"
    leases, copies = leases_at(url), copies_at(url)
    copies.put_if_absent("a", b"x")
    primary.sql(f"CREATE USER reader PASSWORD '{PASSWORD}' IN ROLE pg_read_all_data")
    primary.restart("--synchronous_standby_names=gone")

    with ThreadPoolExecutor() as pool:
        calls = [lambda: grant(leases), lambda: copies.delete("a"), lambda: copies.list("")]
        assert not any(pool.map(succeeds, [*calls, lambda: copies.put_if_absent("b", b"x")]))
    leases.close()
    copies.close()
    eventually(lambda: not sessions(primary, database))

    read_only = url + "&options=-c%20default_transaction_read_only%3Don"
    for reader in (primary.url(database, user="reader"), read_only):
        copies = copies_at(reader)
        assert copies.list("") == ["b"]
        connected = sessions(primary, database)
        assert copies.list("") == ["b"]
        assert sessions(primary, database) <= connected


@pytest.mark.spec("STORE-20", "STORE-21")
def test_a_writer_who_may_not_delete_is_no_mere_reader(primary, url, copies_at):
    copies_at(url).close()
    primary.sql(
        f"CREATE USER writer PASSWORD '{PASSWORD}' IN ROLE pg_read_all_data",
        "GRANT INSERT ON tenure_copy TO writer",
        database="postgres",
    )
    copies = copies_at(primary.url("postgres", user="writer"))
    assert [copies.put_if_absent("a", b"x") for _ in range(2)] == [True, False]
    assert copies.list("") == ["a"]

    primary.restart("--synchronous_standby_names=gone")
    for call in (lambda: copies.list(""), lambda: copies.put_if_absent("a", b"x")):
        with pytest.raises(StoreUnavailableError, match="a privilege is missing"):
            call()
