"""Creating the tables, the privileges for it, and the triggers."""

import secrets
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from click.testing import CliRunner

from tenure.cli import main
from tenure.errors import LeaseHeldError, StoreMismatchError, StoreUnavailableError
from tenure.lease.rules import ORIGIN, Holder, Position
from tenure.lease.store import Renewal
from tenure.stores import open_copy_store, open_lease_store
from tenure.testing import check_lease_store
from tests.servers.support import LONG_MS, NEEDS_SERVERS, OWNER, grant, renew
from tests.servers.throwaway import PASSWORD, find_program

pytestmark = NEEDS_SERVERS


@pytest.mark.spec("STORE-3", "LEASE-1", "LEASE-9")
def test_replicas_that_start_at_once_make_one_store_and_one_wins_each_lease(server):
    replicas, names = 8, [f"acme/{number}" for number in range(10)]

    def start(url, number, together):
        together.wait(30)
        with (
            closing(open_copy_store(url)) if number % 2 else closing(open_lease_store(url)),
            closing(open_lease_store(url)) as leases,
        ):
            won = []
            for name in names:
                together.wait(30)
                try:
                    won.append((name, leases.acquire(name, f"{number}", None, LONG_MS).epoch))
                except LeaseHeldError:
                    continue
            # Batches in opposite orders, over rows that exist and rows that do not.
            batch = [
                Renewal(f"{n}{end}", OWNER, ORIGIN, LONG_MS) for n in names for end in ("", "x")
            ]
            together.wait(30)
            leases.renew(batch[:: 1 if number % 2 else -1])
            return leases.identity(), won

    identities = set()
    for _ in range(3):
        url, together = server.new_url(), threading.Barrier(replicas)
        with ThreadPoolExecutor(replicas) as pool:
            starts = [pool.submit(start, url, number, together) for number in range(replicas)]
        results = [started.result() for started in starts]
        [identity] = {identity for identity, _ in results}
        identities.add(identity)
        assert sorted(win for _, won in results for win in won) == [(name, 1) for name in names]
    assert len(identities) == 3


@pytest.fixture
def user(server, database):
    """A user who may connect to the database, and nothing else."""
    name = f"app_{secrets.token_hex(4)}"
    if server.scheme == "mysql":
        server.sql(
            f"CREATE USER {name} IDENTIFIED BY '{PASSWORD}'",
            f"GRANT SHOW VIEW ON {database}.* TO {name}",
        )
    else:
        server.sql(
            f"CREATE USER {name} PASSWORD '{PASSWORD}'",
            "REVOKE CREATE ON SCHEMA public FROM PUBLIC",  # the default since version 15
            database=database,
        )
    return name


def mysql_statements(script):
    body = script.removeprefix("DELIMITER //\n").removesuffix(" //\n\nDELIMITER ;\n")
    return body.split(" //\n")


def run_schema(server, database, *options):
    printed = CliRunner().invoke(main, ["schema", server.scheme, *options], catch_exceptions=False)
    if server.scheme == "mysql":  # the server's package has no client
        server.sql(*mysql_statements(printed.stdout), database=database)
    else:
        client = [find_program("psql"), "-qX", "-v", "ON_ERROR_STOP=1", server.url(database)]
        subprocess.run(client, input=printed.stdout, text=True, check=True, timeout=60)


@pytest.mark.spec("STORE-4")
def test_a_user_without_privileges_is_sent_to_tenure_schema_whose_grants_are_enough(
    server, database, user, leases_at, copies_at
):
    url = server.url(database, user=user)
    hint = f"`tenure schema {server.scheme} --grant {user}`"
    for _ in ("with no tables", "with no grants"):
        for open_store in (leases_at, copies_at):
            with pytest.raises(StoreUnavailableError, match=hint):
                open_store(url)
        run_schema(server, database)

    run_schema(server, database, "--grant", user)

    leases, copies = leases_at(url), copies_at(url)
    check_lease_store(leases)
    assert copies.hazards() == []
    assert [(hazard.voids, hazard.text.partition(":")[0]) for hazard in leases.hazards()] == [
        (False, "not checked whether a lease can be deleted")
    ]
    assert [copies.put_if_absent("a", data) for data in (b"1", b"2")] == [True, False]
    assert (copies.get("a"), copies.list("")) == (b"1", ["a"])
    for _ in ("there", "gone"):
        copies.delete("a")


@pytest.mark.spec("STORE-3", "STORE-4")
@pytest.mark.parametrize("server", ["mysql"], indirect=True)
def test_tables_whose_triggers_the_binary_log_forbade_are_never_used(
    server, database, user, leases_at
):
    server.sql(f"GRANT ALL ON {database}.* TO {user}")
    url = server.url(database, user=user)

    for _ in range(2):
        with pytest.raises(StoreUnavailableError, match=r"binary logging.*tenure schema"):
            leases_at(url)
    assert server.sql("SELECT count(*) FROM tenure_lease", database=database) == [(0,)]

    run_schema(server, database, "--only", "leases")
    assert leases_at(url).hazards() == []


@pytest.mark.spec("STORE-5", "STORE-17")
def test_a_missing_trigger_is_reported_and_tenure_schema_puts_it_back(
    server, database, url, leases_at
):
    store = leases_at(url)
    held = grant(store)
    drops = {
        "mysql": [f"DROP TRIGGER tenure_lease_{on}" for on in ("insert", "update", "delete")],
        "postgresql": ["DROP TRIGGER tenure_lease_change ON tenure_lease"],
    }
    server.sql(*drops[server.scheme], database=database)

    assert [hazard.text.partition(":")[0] for hazard in store.hazards()] == [
        "a lease can start in any epoch",
        "a lease can skip an epoch",
        "a lease can be deleted",
    ]
    assert server.sql("SELECT name FROM tenure_lease", database=database) == [("acme/a",)]

    run_schema(server, database)
    assert store.hazards() == []
    assert (leases_at(url).identity(), store.read("acme/a")) == (store.identity(), held)


@pytest.mark.spec("STORE-24")
@pytest.mark.parametrize("server", ["mysql"], indirect=True)
@pytest.mark.parametrize(
    "harm",
    ["DROP USER {maker}", "REVOKE TRIGGER {on} FROM {maker}", "REVOKE SELECT {on} FROM {maker}"],
    ids=["dropped", "no-trigger", "no-select"],
)
def test_a_trigger_whose_definer_is_cut_down_is_named_and_tenure_schema_mends_it(
    server, database, user, leases_at, harm
):
    maker, on = f"maker_{database}", f"ON {database}.*"
    server.sql(
        f"CREATE USER {maker} IDENTIFIED BY '{PASSWORD}'",
        f"GRANT ALL {on} TO {maker}",
        f"GRANT SUPER ON *.* TO {maker}",
    )
    leases_at(server.url(database, user=maker)).close()
    server.sql(f"GRANT SELECT, INSERT, UPDATE {on} TO {user}", harm.format(maker=maker, on=on))
    store = leases_at(server.url(database, user=user))

    for call in (lambda: grant(store), store.hazards):
        with pytest.raises(StoreUnavailableError, match=r"definer, .*`tenure schema mysql`"):
            call()

    run_schema(server, database)
    assert grant(store).epoch == 1


@pytest.mark.spec("STORE-24", "STORE-5")
@pytest.mark.parametrize("server", ["mysql"], indirect=True)
def test_the_triggers_hold_and_leases_work_at_every_step_of_tenure_schema(
    server, database, url, leases_at
):
    store = leases_at(url)
    grant(store)

    for sql in mysql_statements(CliRunner().invoke(main, ["schema", "mysql"]).stdout):
        server.sql(sql, database=database)
        assert (store.hazards(), renew(store)) == ([], True), sql

    assert len(server.sql("SHOW TRIGGERS", database=database)) == 3


@pytest.mark.spec("STORE-24")
@pytest.mark.parametrize("server", ["mysql"], indirect=True)
def test_tenure_schema_gives_way_to_a_long_reader_and_the_next_run_completes(
    server, database, url, leases_at
):
    store = leases_at(url)
    grant(store)
    script = mysql_statements(CliRunner().invoke(main, ["schema", "mysql"]).stdout)
    only_the_spare = script.index("\nDROP TRIGGER IF EXISTS tenure_lease_update") + 1

    with closing(server.connect(database)) as admin, closing(server.connect(database)) as reader:
        for sql in script[:only_the_spare]:
            admin.query(sql)
        assert admin.cursor().execute("SELECT 1 FROM DUAL WHERE @@lock_wait_timeout = 1")
        reader.begin()
        reader.query("SELECT * FROM tenure_lease")
        with pytest.raises(Exception, match="Lock wait timeout"):
            admin.query(script[only_the_spare])
        assert (store.hazards(), renew(store)) == ([], True)

    run_schema(server, database)
    assert (store.hazards(), len(server.sql("SHOW TRIGGERS", database=database))) == ([], 3)


@pytest.mark.spec("LEASE-8", "STORE-5")
def test_even_an_administrators_sql_cannot_break_the_rules(server, database, url, leases_at):
    store = leases_at(url)
    grant(store)
    store.mark_forgotten("acme/a", OWNER)
    store.release("acme/a", OWNER, ORIGIN)
    grant(store)
    store.renew([Renewal("acme/a", Holder("owner", 2), Position(2, 5), LONG_MS)])
    before = store.list("", "", 9)
    update = "UPDATE tenure_lease SET "
    forbidden = {
        update + "epoch = 1": "never goes back or skips",
        update + "epoch = 4": "never goes back or skips",
        update + "owner = 'OWNER'": "has one owner",
        update + "owner = 'owner '": "has one owner",
        update + "floor = 0": "floor never falls",
        update + "watermark_sequence = 4": "watermark never falls",
        update + "watermark_epoch = 1, watermark_sequence = 9": "watermark never falls",
        update + "name = 'acme/b'": "never renamed",
        "INSERT INTO tenure_lease (name, epoch) VALUES ('acme/b', 7)": "starts blank",
        "INSERT INTO tenure_lease (name, owner) VALUES ('acme/b', 'x')": "starts blank",
        "DELETE FROM tenure_lease": "never deleted",
        "TRUNCATE tenure_lease": "never deleted|foreign key",
    }
    if server.scheme == "mysql":
        forbidden["REPLACE INTO tenure_lease (name) VALUES ('acme/a')"] = "never deleted"

    for sql, refusal in forbidden.items():
        with pytest.raises(Exception, match=refusal):
            server.sql(sql, database=database)
    assert store.list("", "", 9) == before

    store.release("acme/a", Holder("owner", 2), ORIGIN)
    with pytest.raises(Exception, match="has one owner"):
        server.sql(update + "owner = 'owner'", database=database)


@pytest.mark.spec("COPY-20")
def test_a_newer_format_is_refused_before_anything_is_made(server, database, url, leases_at):
    leases_at(url)
    server.sql("UPDATE tenure_meta SET value = '2' WHERE name = 'format'", database=database)

    for open_store in (open_lease_store, open_copy_store):
        with pytest.raises(StoreMismatchError, match="format '2'"):
            open_store(url)
    with pytest.raises(Exception, match="exist"):
        server.sql("SELECT * FROM tenure_copy", database=database)
