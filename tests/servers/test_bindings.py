"""Every binding against the checks that all stores share, and under a real router."""

import asyncio
import os
from contextlib import closing, nullcontext
from dataclasses import replace

import pytest
from hypothesis import Phase
from hypothesis.stateful import run_state_machine_as_test

import tenure
from models.hypothesis_settings import quick
from models.lease_machine import STATES_THAT_MATTER, Binding, machine_for
from tenure.errors import LimitError, StoreUnavailableError
from tenure.lease.rules import Holder, LeaseRecord, Position
from tenure.lease.store import Renewal
from tenure.stores.servers.opening import DIALECTS
from tenure.stores.servers.sql_stores import MAX_RENEWALS
from tenure.testing import check_copy_store, check_lease_store
from tests.fleet import book, seats
from tests.servers.support import LONG_MS, NEEDS_SERVERS, OWNER

pytestmark = [*NEEDS_SERVERS, pytest.mark.spec("STORE-1")]

KEY = bytes(range(32))
ALICE = "t-" + "a" * 32


@pytest.mark.spec(*(f"LEASE-{number}" for number in (1, 2, 3, 4, 5, 6, 7, 9)))
def test_the_lease_store_conforms(url, leases_at):
    check_lease_store(leases_at(url))


@pytest.mark.spec("COPY-1", "STORE-15", "STORE-27")
def test_the_copy_store_conforms(copy_server, copies_at):
    check_copy_store(copies_at(copy_server.new_url()))


@pytest.mark.spec(*(f"LEASE-{number}" for number in (2, 3, 4, 5, 6, 9)))
def test_the_lease_store_follows_the_reference(server, database, url, leases_at, monkeypatch):
    server.sql(
        "CREATE TABLE clock (ms bigint)", "INSERT INTO clock VALUES (1000000000)", database=database
    )
    still = replace(DIALECTS[server.scheme], now_ms="(SELECT ms FROM clock)")
    monkeypatch.setitem(DIALECTS, server.scheme, still)
    store = leases_at(url)
    with closing(server.connect(database)) as admin:
        binding = Binding(
            store, lambda ms: admin.cursor().execute(f"UPDATE clock SET ms = ms+{ms}")
        )
        machine = machine_for(lambda: nullcontext(binding))
        settings = quick(max_examples=60, stateful_step_count=40, phases=[Phase.generate])
        run_state_machine_as_test(machine, settings=settings)

    assert set(+machine.seen) == STATES_THAT_MATTER


@pytest.mark.spec("LEASE-4")
def test_a_batch_larger_than_one_transaction_keeps_its_answers_in_order(url, leases_at):
    store = leases_at(url)
    names = [f"acme/{number}" for number in range(2 * MAX_RENEWALS + 1)]
    held = names[:: MAX_RENEWALS // 2]
    for name in held:
        store.acquire(name, OWNER.owner, None, LONG_MS)

    answers = store.renew([Renewal(name, OWNER, Position(1, 5), LONG_MS) for name in names])

    assert answers == [name in held for name in names]
    rows = store.list("acme/", "", len(names))
    assert {name: row.watermark for name, row in rows} == dict.fromkeys(held, (1, 5))


@pytest.mark.spec("LEASE-9")
def test_owners_and_names_that_a_collation_would_confuse_stay_apart(url, leases_at, copies_at):
    leases, copies = leases_at(url), copies_at(url)
    twins = ["acme/a", "acme/A", "acme/a ", "acme-a", "acme/a-b", "acme/ab"]
    for twin in twins:
        assert leases.acquire(twin, twin, None, LONG_MS).epoch == 1
        assert copies.put_if_absent(twin, twin.encode())

    assert [name for name, _ in leases.list("acme", "", 9)] == sorted(twins)
    assert sorted(copies.list("acme/a")) == sorted(t for t in twins if t.startswith("acme/a"))
    for twin in twins[1:]:
        assert not leases.release("acme/a", Holder(twin, 1), Position(0, 0))


@pytest.mark.spec("STORE-6")
def test_a_name_too_long_for_mysql_is_refused_and_not_cut(mysql, leases_at, copies_at):
    url, longest = mysql.new_url(), "a" * 255
    mysql.sql("SET GLOBAL sql_mode = ''")  # under which a plain INSERT cuts too
    try:
        leases, copies = leases_at(url), copies_at(url)
        with pytest.raises(StoreUnavailableError, match="too long"):
            copies.put_if_absent(longest + "b", b"x")
        with pytest.raises(StoreUnavailableError, match="too long"):
            leases.acquire(longest + "b", OWNER.owner, None, LONG_MS)
    finally:
        mysql.sql("SET GLOBAL sql_mode = DEFAULT")

    assert copies.list("") == leases.list("", "", 9) == []
    assert copies.put_if_absent(longest, b"x")


@pytest.mark.spec("COPY-2")
def test_an_object_that_could_break_the_connection_is_refused_unsent(url, copies_at):
    store = copies_at(url)

    with pytest.raises(LimitError):
        store.put_if_absent("acme/a", bytes((8 << 20) + 1))
    assert store.list("") == []


@pytest.mark.parametrize(
    ("leases", "copies"),
    [
        ("mysql", None),
        ("postgresql", None),
        ("mysql", "postgresql"),
        ("postgresql", "s3"),
        ("mysql", "file"),
        ("folder", "mysql"),
    ],
)
def test_a_ledger_passes_between_routers_on_any_pair(request, tmp_path, copies_at, leases, copies):
    def locate(kind):
        local = {"folder": tmp_path / "leases", "file": f"file:{tmp_path}/copies", None: None}
        return local[kind] if kind in local else request.getfixturevalue(kind).new_url()

    store, options = locate(leases), {"copies": locate(copies), "key": KEY}
    blob = os.urandom(9 << 20)  # more than one object holds

    with tenure.Router(store, **options) as first:
        tenant = first.open_tenant("acme", ALICE)
        tenant.run(lambda db: db.execute("create table item (data)"))
        tenant.run(lambda db: db.execute("insert into item values (?)", (blob,)))
        tenant.snapshot()
        tenant.run(lambda db: db.execute("insert into item values ('after')"))
    with tenure.Router(store, **options) as second:
        tenant = second.open_tenant("acme", ALICE, create=False)
        rows = tenant.run(lambda db: db.execute("select data from item").fetchall())
        assert (tenant.epoch, rows == [(blob,), ("after",)]) == (2, True)
        second.forget("acme", ALICE)

    assert copies_at(options["copies"] or store).list("") == []


@pytest.mark.spec("COPY-22")
def test_a_batch_gives_each_its_own_answer_in_the_order_asked(url, leases_at, copies_at):
    leases, copies = leases_at(url), copies_at(url)
    a, b = (leases.acquire(name, name, None, LONG_MS) for name in "ab")
    copies.put_if_absent("a", b"first")

    assert leases.read_all(["b", "none", "a"]) == [b, LeaseRecord(), a]
    assert copies.put_all([("c", b"c"), ("b", b"b"), ("a", b"a")]) == [True, True, False]
    assert [*map(copies.get, "abc")] == [b"first", b"b", b"c"]


@pytest.mark.spec("COPY-22")
def test_async_commits_of_many_tenants_reach_the_next_owner(url, tmp_path, monkeypatch):
    # So that none can flush alone.
    monkeypatch.setattr("tenure.copies.log.SingleCalls.upload", None)
    ids = [f"t-{number:032}" for number in range(8)]

    async def write(tenant):
        for seat in "abc":
            await tenant.run_async(book(seat))

    async def write_all(tenants):
        await asyncio.gather(*map(write, tenants))

    with tenure.Router(url, key=KEY, workdir=tmp_path) as router:
        asyncio.run(write_all([router.open_tenant("acme", each) for each in ids]))
    with tenure.Router(url, key=KEY, workdir=tmp_path) as router:
        assert [router.open_tenant("acme", each).run(seats) for each in ids] == [[*"abc"]] * 8
