"""What the stores on a SQL server send to it, and what they make of its answers."""

from contextlib import closing

import pytest

from tenure.copies.store import MAX_OBJECT_BYTES
from tenure.errors import LeaseHeldError, LimitError, StoreMismatchError, StoreUnavailableError
from tenure.lease.rules import ORIGIN, Holder, LeaseRecord, Position
from tenure.lease.store import Renewal
from tenure.runtime import is_main_thread
from tenure.stores import open_copy_store, open_lease_store
from tenure.stores.servers.database import DeniedError, denied
from tenure.stores.servers.opening import DIALECTS
from tenure.stores.servers.sql_stores import MAX_SMALL_BYTES
from tenure.stores.servers.url import parse_sql_url
from tests.stores.sql_server import DIALECT, TRIGGERS, UNSYNCED, FakeSqlServer

URL = "mysql://db/x"
OWNER = Holder("owner", 1)


@pytest.fixture
def server(tmp_path, monkeypatch):
    server = FakeSqlServer(tmp_path / "server.db")
    monkeypatch.setitem(DIALECTS, "mysql", DIALECT)
    monkeypatch.setattr("tenure.stores.servers.mysql.MysqlConnection", server.connect)
    yield server
    assert all(connection.is_closed for connection in server.connections)


@pytest.fixture
def leases(server):
    with closing(open_lease_store(URL, runtime=server.clock)) as store:
        yield store


@pytest.fixture
def copies(server):
    with closing(open_copy_store(URL, runtime=server.clock)) as store:
        yield store


def grant(leases, name="a"):
    return leases.acquire(name, OWNER.owner, "http://here", 1000)


def renewal(name, holder=OWNER):
    return Renewal(name, holder, Position(1, 5), 2000)


def deny():
    raise denied(parse_sql_url(URL, 4), "no")


def unusable(reason):
    return pytest.raises(StoreUnavailableError, match=f"^the store at {URL} .* used: {reason}$")


@pytest.mark.spec("STORE-3")
def test_each_part_is_made_once_under_a_lock_and_with_patience(server):
    open_lease_store(URL).close()
    made = [sql for _, sql, _ in server.sent if not sql.startswith("SELECT is_standby")]
    assert made == [
        "BEGIN -- within 60 s",
        DIALECT.lock_schema,
        *DIALECT.schema["leases"],
        "COMMIT",
    ]
    open_copy_store(URL).close()
    server.sent.clear()

    with closing(open_lease_store(URL)) as leases, closing(open_copy_store(URL)):
        assert [(leases.identity(),)] == server.sql("SELECT value FROM tenure_meta WHERE name='id'")
    assert server.verbs() == "SELECT SELECT SELECT SELECT"
    assert [each.url.timeout_s for each in server.connections] == [4, 60, 15, 60, 4, 15]


@pytest.mark.spec("STORE-3")
def test_a_replica_that_waited_for_the_lock_finds_what_another_made(server):
    server.hooks[DIALECT.lock_schema] = lambda: open_lease_store(URL).close()

    open_lease_store(URL).close()

    assert server.verbs().count("CREATE") == 5


@pytest.mark.spec("STORE-3")
def test_tables_that_go_as_they_are_made_are_not_used(server):
    def drop():
        server.sql("DROP TABLE tenure_meta")

    server.hooks["COMMIT"] = lambda: server.hooks.update({DIALECT.find_meta: drop})

    with unusable("its tables were removed while they were being made"):
        open_copy_store(URL)


def test_a_store_in_another_format_is_refused(server):
    open_lease_store(URL).close()
    server.sql("UPDATE tenure_meta SET value = '2' WHERE name = 'format'")

    with pytest.raises(StoreMismatchError, match="format '2'"):
        open_copy_store(URL)


@pytest.mark.spec("STORE-9")
def test_a_server_that_comes_back_with_another_store_is_refused(server, leases):
    server.sql("UPDATE tenure_meta SET value = 'other' WHERE name = 'id'")

    with unusable("it is no longer the store that was opened; bring that one back"):
        leases.read("a")


@pytest.mark.spec("STORE-10")
def test_a_read_of_nothing_still_finds_that_the_server_was_demoted(server, leases):
    assert leases.read("a") == LeaseRecord()
    server.is_standby = True

    with unusable("it is a read-only standby, whose reads are stale; use the primary"):
        leases.read("a")


@pytest.mark.spec("STORE-2")
def test_a_write_reads_the_clock_after_it_has_its_locks(server, leases):
    server.hooks["INSERT OR IGNORE INTO tenure_lease"] = lambda: server.clock.advance(7)

    lease = grant(leases)

    assert leases.now_ms() == server.clock.wall_ms()
    assert (
        lease == leases.read("a") == LeaseRecord(1, "owner", "http://here", leases.now_ms() + 1000)
    )


@pytest.mark.spec("STORE-2")
def test_rows_are_locked_in_name_order_and_a_blank_one_stands_for_none(server, leases):
    held, seen = grant(leases, "b"), []
    server.sent.clear()

    leases.transact([], None)
    leases.transact(["c", "b", "a"], lambda rows, _: seen.append(rows) or rows)

    assert [parameters for _, _, parameters in server.sent[:2]] == [[], ["a", "b", "c"]]
    assert server.sent[0][1] == "BEGIN -- within 4 s"
    assert seen == [{"b": held}]
    assert leases.list("", "", 9) == [("b", held)]


@pytest.mark.spec("STORE-8")
def test_a_contender_for_a_live_lease_locks_nothing(server, leases):
    held = grant(leases)
    server.sent.clear()

    with pytest.raises(LeaseHeldError) as caught:
        grant(leases)

    assert (str(caught.value), server.verbs()) == (str(LeaseHeldError(held)), "SELECT")
    server.clock.advance(1)
    assert grant(leases).epoch == 2


@pytest.mark.spec("STORE-20")
def test_a_change_of_leases_that_changes_nothing_touches_a_row(server, leases):
    grant(leases)
    assert leases.renew([renewal("a")]) == [True]
    before = leases.read("a"), server.writing_commits
    server.sent.clear()

    assert leases.renew([renewal("a")]) == [True]
    assert server.verbs() == "BEGIN INSERT SELECT UPDATE UPDATE COMMIT"
    assert leases.release("a", Holder("other", 1), ORIGIN) is False
    assert (leases.read("a"), server.writing_commits - 2) == before


def test_leases_are_read_in_the_order_asked_and_listed_by_name(leases):
    rows = {name: grant(leases, name) for name in ("x/c", "x/a", "y/a", "x/d", "x/b")}

    assert leases.read_all(["y/a", "none", "x/a"]) == [rows["y/a"], LeaseRecord(), rows["x/a"]]
    assert leases.list("x/", "x/a", 2) == [(name, rows[name]) for name in ("x/b", "x/c")]


@pytest.mark.spec("LEASE-4")
def test_a_batch_of_renewals_is_split_and_keeps_its_answers_in_order(server, leases, monkeypatch):
    monkeypatch.setattr("tenure.stores.servers.sql_stores.MAX_RENEWALS", 2)
    for name in "ade":
        grant(leases, name)
    server.sent.clear()

    assert leases.renew([*map(renewal, "abcde")]) == [True, False, False, True, True]
    assert server.verbs().count("COMMIT") == 3
    assert [row.watermark for row in leases.read_all("ade")] == [(1, 5)] * 3
    assert leases._renew_all([[renewal("b")], [*map(renewal, "ac")]]) == [[False], [True, False]]


@pytest.mark.spec("STORE-11")
def test_renewals_writes_and_reads_have_their_own_connections(server, leases):
    calls = (grant, leases), (leases.read, "a"), (leases.renew, [renewal("a")])

    used = {server.used_by(*call) for call in calls}

    assert [each.url for each in used] == [parse_sql_url(URL, 4)] * 3


@pytest.mark.spec("STORE-11")
def test_a_second_caller_waits_for_the_one_connection_of_its_kind(server, leases, copies):
    for pool in leases._renewer._writes, copies._small_pool:
        pool._slots._timeout_s = 0
        overdue = pytest.raises(StoreUnavailableError, match=f"calls to {URL} have not returned")
        with overdue:
            pool.run(lambda _, pool=pool: pool.run(id))


@pytest.mark.spec("STORE-17")
@pytest.mark.parametrize("missing", TRIGGERS)
def test_each_trigger_is_tried_and_nothing_stays(server, leases, missing):
    assert leases.hazards() == [UNSYNCED]
    server.sql(f"DROP TRIGGER '{missing}'")

    text = f"a lease can {missing}: a trigger is missing or off; see `tenure schema`"
    assert leases.hazards() == [UNSYNCED, (text, True)]
    assert server.sql("SELECT * FROM tenure_lease") == []
    tried = {name for _, _, parameters in server.sent for name in parameters}
    assert [name[:15] for name in tried] == ["tenure-check/t-"] * 6


@pytest.mark.spec("STORE-17")
def test_a_trigger_that_the_user_may_not_try_is_a_warning(server, leases):
    server.hooks["DELETE"] = deny

    assert leases.hazards()[1:] == [
        (
            "not checked whether a lease can be deleted: this user may not try it; run"
            " `tenure check` as an administrator to test that trigger",
            False,
        )
    ]


@pytest.mark.spec("COPY-1")
@pytest.mark.parametrize("size", [1, MAX_SMALL_BYTES + 1])
def test_a_copy_is_put_once_read_listed_and_deleted(copies, size):
    data = b"x" * size

    assert [copies.put_if_absent(name, data) for name in ("a/1", "b/1")] == [True, True]
    assert copies.put_if_absent("a/1", b"y" * size) is False
    assert (copies.get("a/1"), copies.list("a/"), copies.hazards()) == (data, ["a/1"], [UNSYNCED])
    copies.delete("a/1")
    assert (copies.get("a/1"), copies.list("")) == (None, ["b/1"])


@pytest.mark.spec("STORE-11")
def test_only_small_puts_have_the_connection_that_commits_wait_for(server, copies):
    small, large = (
        server.used_by(copies.put_if_absent, str(size), bytes(size))
        for size in (MAX_SMALL_BYTES, MAX_SMALL_BYTES + 1)
    )

    assert small is not large is server.used_by(copies.get, "a")
    assert small is server.used_by(copies.put_all, [("a", b""), ("b", b"")])


def test_an_object_over_the_limit_is_refused_unsent(server, copies, monkeypatch):
    server.sent.clear()
    with pytest.raises(LimitError):
        copies.put_if_absent("a", bytes(MAX_OBJECT_BYTES + 1))
    assert not server.sent

    monkeypatch.setattr("tenure.stores.servers.sql_stores.MAX_OBJECT_BYTES", 2)
    assert copies.put_if_absent("a", b"ab")


@pytest.mark.spec("COPY-22")
def test_a_batch_is_put_in_name_order_and_answered_in_the_order_asked(server, copies):
    copies.put_if_absent("a", b"first")
    assert server.verbs().endswith("SELECT INSERT")
    server.has_standby = True

    assert copies.put_all([("c", b"1"), ("a", b"2"), ("b", b"3")]) == [True, False, True]

    assert [parameters[0] for _, _, parameters in server.sent if parameters] == ["a", "b", "c"]
    assert server.verbs() == "BEGIN INSERT INSERT INSERT COMMIT"


@pytest.mark.spec("STORE-20", "STORE-21")
@pytest.mark.parametrize("has_standby", [False, True])
def test_what_changes_no_copy_still_waits_for_a_standby(server, copies, has_standby):
    copies.put_all([("a", b"x"), ("b", b"x")])
    server.has_standby, server.writing_commits = has_standby, 0
    server.sent.clear()

    assert copies.put_if_absent("a", b"x") is False
    assert copies.list("a") == ["a"]
    assert server.writing_commits == 2 * has_standby
    copies.delete("c")
    assert server.writing_commits == 2 * has_standby + 1

    assert server.sql("SELECT name FROM tenure_copy") == [("a",), ("b",)]
    puts = [parameters for _, sql, parameters in server.sent if sql == DIALECT.put_copy]
    assert {(name[:13], data) for name, data in puts} == {("a", b"x"), ("tenure-touch-", b"")}


@pytest.mark.spec("STORE-20", "STORE-27")
def test_many_copies_are_deleted_in_a_few_transactions_that_each_write(server, copies, monkeypatch):
    monkeypatch.setattr("tenure.stores.servers.sql_stores.DELETES_PER_TRANSACTION", 2)
    copies.put_all([(name, b"x") for name in "abcd"])
    copies.get("a")
    server.sent.clear()

    copies.delete_many([])
    copies.delete_many(["a", "b", "x", "y", "c"])

    one, touch = "BEGIN DELETE COMMIT", "BEGIN DELETE INSERT DELETE COMMIT"
    assert server.verbs() == f"{one} {touch} {one}"
    assert copies.list("") == ["d"]


@pytest.mark.spec("STORE-20")
def test_a_put_whose_rival_is_undone_by_a_failover_is_stored(server, copies):
    copies.put_if_absent("a", b"rival")
    server.hooks["BEGIN"] = lambda: server.sql("DELETE FROM tenure_copy")

    assert copies.put_if_absent("a", b"mine") is True
    assert copies.get("a") == b"mine"


@pytest.mark.spec("STORE-21")
def test_a_user_who_may_not_put_lists_and_one_who_may_not_delete_is_refused(server, copies):
    copies.put_if_absent("a", b"x")
    server.has_standby = True

    server.hooks["INSERT"] = deny
    assert copies.list("") == ["a"]

    server.hooks["DELETE"] = deny
    with pytest.raises(DeniedError):
        copies.list("")


@pytest.mark.spec("STALL-3")
def test_it_connects_where_no_signal_handler_runs(server, monkeypatch):
    on_main = []

    def connect(url):
        on_main.append(is_main_thread())
        return server.connect(url)

    monkeypatch.setattr("tenure.stores.servers.mysql.MysqlConnection", connect)
    with closing(open_lease_store(URL)) as store:
        grant(store)

    assert on_main == [False] * len(server.connections) != []
