"""`tenure check` on real servers."""

import json
import struct
from contextlib import closing

import pytest
from click.testing import CliRunner

from tenure.cli import main
from tenure.lease.rules import exists
from tests.servers.support import NEEDS_SERVERS, eventually, grant

pytestmark = [*NEEDS_SERVERS, pytest.mark.spec("STORE-17")]


def test_sound_stores_pass_and_keep_nothing_of_the_check(url, leases_at, copies_at):
    leases, copies = leases_at(url), copies_at(url)
    held = grant(leases)
    copies.put_if_absent("acme/a/real", b"x")

    result = CliRunner().invoke(main, ["check", "--store", url])

    assert result.exit_code == 0, result.output
    assert result.stdout.endswith("26 ok, 0 failed, 0 to look at\n")
    assert "hunter2" not in result.output
    rows = dict(leases.list("", "", 1000))
    assert rows.pop("acme/a") == held
    assert not any(row.owner or exists(row) for row in rows.values())
    assert copies.list("") == ["acme/a/real"]


def test_mysql_settings_that_void_a_guarantee_fail_the_check(mysql, tmp_path):
    traps = {"innodb_flush_log_at_trx_commit": 2, "sync_binlog": 0, "max_allowed_packet": 4 << 20}
    mysql.sql(*(f"SET GLOBAL {name} = {value}" for name, value in traps.items()))
    try:
        result = CliRunner().invoke(
            main, ["check", "--json", "--store", mysql.new_url(), "--copies", f"file:{tmp_path}"]
        )
    finally:
        mysql.sql(*(f"SET GLOBAL {name} = DEFAULT" for name in traps))

    found = [e for e in json.loads(result.stdout) if e["status"] in ("failed", "warning")]
    assert result.exit_code == 1
    assert [(entry["status"], entry["detail"].split()[0]) for entry in found] == [
        ("failed", "innodb_flush_log_at_trx_commit"),
        ("failed", "sync_binlog"),
        ("warning", "max_allowed_packet"),
    ]


def test_postgresql_settings_that_void_a_guarantee_are_found(postgresql, copies_at):
    import psycopg

    database = postgresql.new_database()
    url = postgresql.url(database)
    store = copies_at(url)
    postgresql.sql("ALTER TABLE tenure_copy SET UNLOGGED", database=database)
    postgresql.restart("--fsync=off", "--full_page_writes=off")
    try:
        with psycopg.connect(url, replication="true"):  # as a standby connects
            eventually(lambda: len(store.hazards()) == 4)
            found = [(hazard.voids, hazard.text.partition(",")[0]) for hazard in store.hazards()]
    finally:
        postgresql.restart()

    assert found == [
        (True, "fsync is off"),
        (False, "full_page_writes is off"),
        (True, "a table of tenure's is unlogged"),
        (False, "replication is asynchronous"),
    ]


def test_asynchronous_replication_from_mysql_is_a_warning(mysql, copies_at):
    from pymysql.constants.COMMAND import COM_BINLOG_DUMP

    store = copies_at(mysql.new_url())
    with closing(mysql.connect()) as replica:
        replica.cursor().execute("SET @source_binlog_checksum = @@binlog_checksum")
        # As a replica asks: from the first event, with no flags, as server 99.
        replica._execute_command(COM_BINLOG_DUMP, struct.pack("<IHI", 4, 0, 99))
        try:
            eventually(store.hazards)
            found = [(hazard.voids, hazard.text.partition(",")[0]) for hazard in store.hazards()]
        finally:
            mysql.sql(f"KILL {replica.thread_id()}")

    assert found == [(False, "replication is asynchronous")]
    eventually(lambda: not store.hazards())


@pytest.mark.spec("STORE-25")
def test_tables_that_a_public_role_can_reach_are_a_warning(postgresql, copies_at):
    database = postgresql.new_database()
    store = copies_at(postgresql.url(database))
    steps = {
        "CREATE ROLE anon; CREATE ROLE authenticated": False,
        "GRANT SELECT ON tenure_meta TO PUBLIC": True,
        "REVOKE ALL ON tenure_meta FROM PUBLIC": False,
        "GRANT DELETE ON tenure_copy TO anon": True,
        "ALTER TABLE tenure_copy ENABLE ROW LEVEL SECURITY": False,
        "CREATE POLICY ours ON tenure_copy TO admin USING (true)": False,
        "CREATE POLICY everybody ON tenure_copy USING (true)": True,
        "REVOKE ALL ON tenure_copy FROM anon": False,
        "GRANT SELECT (data) ON tenure_copy TO authenticated": True,
    }

    for sql, is_exposed in steps.items():
        postgresql.sql(sql, database=database)
        found = [(hazard.voids, "Supabase" in hazard.text) for hazard in store.hazards()]
        assert found == [(False, True)] * is_exposed, sql
