"""`tenure check` and `tenure schema`, as far as they need no server."""

import json

import pytest
from click.testing import CliRunner

from tenure.cli import main
from tenure.stores.directory import DirectoryCopyStore


def tenure(*arguments):
    return CliRunner().invoke(main, [*map(str, arguments)])


@pytest.mark.spec("STORE-17")
@pytest.mark.realtime
def test_check_reports_each_check_and_the_round_trips_and_leaves_no_tenant(tmp_path):
    result = tenure("check", "--store", tmp_path, "--json")

    entries = json.loads(result.stdout)
    times = [entry for entry in entries if entry["status"] == "time"]
    assert result.exit_code == 0
    assert [entry["status"] for entry in entries if entry not in times] == ["ok"] * 24
    assert [entry["name"] for entry in times] == ["read", "renew", "put", "get", "delete"]
    assert all(0 < entry["median_ms"] <= entry["max_ms"] for entry in times)
    assert tenure("status", "--store", tmp_path, "--json").stdout == "[]\n"
    assert not (tmp_path / "key").exists()


@pytest.mark.spec("STORE-17")
@pytest.mark.realtime
def test_check_fails_on_a_store_that_falls_short(tmp_path, monkeypatch):
    whole = DirectoryCopyStore.list
    monkeypatch.setattr(DirectoryCopyStore, "list", lambda *args: whole(*args)[:1000])

    result = tenure("check", "--store", tmp_path, "--copies", f"file:{tmp_path}/copies")

    assert result.exit_code == 1
    assert "failed   copies  long_listing       1050 objects were stored, and 1000" in result.stdout
    assert result.stdout.endswith("23 ok, 1 failed, 0 to look at\n")
    assert [path.name for path in (tmp_path / "copies").rglob("*")] == ["_drafts"]


@pytest.mark.spec("STORE-4")
@pytest.mark.parametrize("server", ["mysql", "postgresql"])
def test_schema_prints_only_what_is_asked_for(server):
    both = tenure("schema", server).stdout
    copies = tenure("schema", server, "--only", "copies", "--grant", "app").stdout

    assert both.count("CREATE TABLE IF NOT EXISTS tenure_meta") == 1
    assert ("tenure_lease" in both, "tenure_copy" in both, "GRANT" in both) == (True, True, False)
    assert ("tenure_lease" in copies, copies.count("GRANT")) == (False, 2)


@pytest.mark.spec("STORE-4")
@pytest.mark.parametrize("user", ["", "a'b", 'a"b', "a b", "a\n", "a" * 64])
def test_schema_refuses_a_user_that_would_need_escaping(user):
    result = tenure("schema", "mysql", "--grant", user)

    assert (result.exit_code, result.stdout) == (2, "")
