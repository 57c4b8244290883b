"""The command on a tenant that a listening replica has open."""

import os
import socket
from pathlib import Path

import pytest

from tenure import Router, TenantClosedError
from tenure.owners import COMMAND_ADDRESS, this_machine
from tests.cli.calls import TENANT, failure, seats, sql, status, tenure

pytestmark = [pytest.mark.realtime, pytest.mark.spec("CLI-7")]

IDS = "acme", TENANT
VERBS = {
    "forget": ["forget", *IDS, "--yes"],
    "import": ["import", *IDS, "migrations/1.sql", "--replace"],
    "rollback": ["rollback", *IDS, "--to", "1:1", "--yes"],
    "compact": ["compact", *IDS, "--yes"],
    "migrate": ["migrate", *IDS, "--scripts", "migrations"],
    "rekey": ["rekey", *IDS],
}


@pytest.fixture
def live(shop, store):
    with Router(store, listen="127.0.0.1") as router:
        yield router.open_tenant(*IDS)


@pytest.mark.spec("CLI-8")
def test_sql_runs_at_the_owner_which_status_names(live):
    sql("insert into booking values ('1B'); select cast(x'ff' as text)")
    sql("vacuum")

    assert "no such table" in failure("sql", *IDS, "delete from booking; select * from nowhere")
    assert seats() == ["12A", "1B"]
    assert live.run(lambda db: db.execute("select count(*) from booking").fetchone()) == (2,)
    where = f"process {os.getpid()} on {this_machine()}, which takes calls"
    assert ([row["where"] for row in status()], where in tenure("status").stdout) == ([where], True)


@pytest.mark.parametrize("verb", VERBS)
def test_a_verb_that_needs_the_lease_names_the_flag_and_asks_under_it(
    live, store, monkeypatch, verb
):
    Path("migrations").mkdir()
    Path("migrations/1.sql").write_text("create table fare (x)")
    if verb == "rekey":
        monkeypatch.setenv("TENURE_KEY", f"{'ab' * 32},{(store / 'key').read_text().strip()}")

    assert "--request-handoff" in tenure(*VERBS[verb], code=1).output
    live.run(lambda db: None)

    tenure(*VERBS[verb], "--request-handoff")
    with pytest.raises(TenantClosedError):
        live.run(lambda db: None)


def test_sql_can_ask_for_the_tenant_too(live):
    assert "12A" in sql("select * from booking", "--request-handoff")

    assert [(row["lease"], row["epoch"]) for row in status()] == [("free", live.epoch + 1)]


def test_an_owner_with_another_key_is_a_quick_error_that_names_listen(live, monkeypatch):
    monkeypatch.setenv("TENURE_KEY", "ab" * 32)

    assert "listen=" in failure("sql", *IDS, "select 1")


def test_a_command_that_has_the_lease_is_not_told_to_listen(shop, store):
    with Router(store, address=COMMAND_ADDRESS) as command:
        command.open_tenant(*IDS)

        assert "wait for that command to end" in failure("sql", *IDS, "select 1")


def test_no_command_listens(shop, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        monkeypatch.setenv("TENURE_LISTEN", f"127.0.0.1:{taken.getsockname()[1]}")

        assert seats() == ["12A"]
        sql("create table t (x)", "--store", "new")
