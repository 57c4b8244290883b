"""The command's part: arguments, questions, output and exit codes."""

import sqlite3
import tracemalloc
from contextlib import closing, redirect_stdout
from pathlib import Path

import pytest

from tenure import Router
from tenure.cli import main, output
from tenure.copies.encoding import key_id
from tenure.listing import PAGE
from tenure.stores import open_lease_store
from tenure.stores.sqlite import SqliteLeaseStore
from tests.cli.calls import OTHER, TENANT, failure, parse, seats, sql, status, tenure
from tests.cli.conftest import shop, store
from tests.operations.support import damage

__all__ = ["shop", "store"]

IDS = "acme", TENANT


@pytest.fixture
def two(shop):
    """12A at 1:1, and 12B at 2:1."""
    sql("insert into booking values ('12B')")


def as_json(*call, **options):
    return parse(tenure(*call, "--json", **options).stdout)


@pytest.mark.spec("OPS-1", "OPS-3")
def test_history_prints_times_that_name_their_zone_and_can_be_given_back(two):
    span, origin, first, second = as_json("history", *IDS)

    assert [span[key] for key in ("what", "from", "to", "to_time")] == ["span", "0:0", "2:1", None]
    assert [row["what"] for row in (origin, first, second)] == ["snapshot", "epoch", "epoch"]
    assert tenure("history", *IDS).stdout.splitlines()[2].endswith("Z  now")
    read = tenure("sql", *IDS, "select * from booking", "--at", first["to_time"], "--json")
    assert parse(read.stdout) == [{"seat": "12A"}]
    assert read.stderr == f"as of 1:1 ({first['to_time']})\n"
    assert span["from_time"] in failure("export", *IDS, "out.db", "--at", "15m", code=2)
    assert as_json("export", *IDS, "out.db", "--at", "0s")[0]["at"] == "2:1"


@pytest.mark.spec("OPS-4")
@pytest.mark.parametrize(
    "text",
    [
        "delete from booking",
        "pragma query_only = off; delete from booking",
        "attach 'out.db' as other",
        "vacuum into 'out.db'",
    ],
)
def test_read_only_sql_works_beside_an_owner_and_writes_nowhere(shop, store, text):
    with Router(store) as router:
        router.open_tenant(*IDS)

        failure("sql", *IDS, text, "--read-only")
        assert "12A" in sql("select * from booking", "--read-only")

    assert not Path("out.db").exists()
    assert not list(store.glob("work/*"))


@pytest.mark.spec("OPS-6", "OPS-14")
def test_rollback_says_what_it_will_do_and_how_to_undo_it(two):
    asked = tenure("rollback", *IDS, "--to", "1:1", stdin="n\n", code=1).stderr
    assert f"undoes every write to acme/{TENANT} after 1:1 (" in asked
    assert seats() == ["12A", "12B"]

    told = tenure("rollback", *IDS, "--to", "1:1", stdin="y\n").stdout
    assert seats() == ["12A"]

    [done] = as_json(*told.partition("to undo: tenure ")[2].split(), "--yes")
    assert (done["to"], done["undo"]) == ("2:1", "4:0")
    assert seats() == ["12A", "12B"]


@pytest.mark.spec("OPS-14")
@pytest.mark.parametrize("call", [["rollback", "--to", "1:1"], ["compact"]])
def test_a_verb_that_needs_the_lease_names_the_owner(shop, store, call):
    with Router(store) as router:
        router.open_tenant(*IDS)

        assert router.owner in failure(call[0], *IDS, *call[1:], "--yes")


@pytest.mark.spec("OPS-12", "OPS-14")
def test_compact_asks(two):
    assert "deletes all the history" in tenure("compact", *IDS, code=1).stderr
    assert as_json("history", *IDS)[0]["from"] == "0:0"

    [done] = as_json("compact", *IDS, "--yes")

    assert as_json("history", *IDS)[0]["from"] == done["from"] == "3:1"


@pytest.mark.spec("OPS-14")
def test_recover_and_compact_show_how_far_they_are(two, store, monkeypatch):
    monkeypatch.setattr(output, "QUIET_S", 0)
    for file in store.glob("leases.db*"):
        file.unlink()

    assert "catching up epochs: 1 of 2" in tenure("recover", "--yes").stderr
    assert tenure("compact", *IDS, "--yes").stderr.count("compacting: ") == 4


@pytest.mark.spec("OPS-7", "OPS-9", "OPS-14")
def test_damage_is_a_finding_and_yes_alone_accepts_no_loss(two, store):
    tenure("sql", "acme", OTHER, "create table t (a)")
    name = damage(store, f"{TENANT}/e%2/segment")

    bad, good = as_json("verify", "acme", code=1)
    assert (bad["result"], name in bad["detail"], good["result"]) == ("failed", True, "ok")
    assert "through 2:1, would be lost" in tenure("recover", "--dry-run", code=1).stdout
    assert "not accepted" in tenure("recover", "--yes", code=1).stdout
    assert "--accept-loss" in tenure("recover", *IDS, "--yes", code=1).stderr
    assert "Go on?" in tenure("recover", *IDS, "--accept-loss", code=1).stderr

    assert as_json("recover", *IDS, "--accept-loss", "--yes")[0]["result"] == "recovered"
    assert seats() == ["12A"]


@pytest.mark.spec("OPS-17")
def test_recover_asks_for_a_choice_and_yes_makes_none(shop, store, tmp_path):
    (tmp_path / "other.sql").write_text("create table booking as select '9Z' as seat")
    tenure("import", *IDS, "other.sql", "--replace")
    seats()
    damage(store, "/base")

    for answer in ["--yes", "--accept-loss"], ["--yes", "--choice", 3]:
        asked = tenure("recover", *IDS, *answer, code=1).stderr
        assert "(2) from epoch 2, 3, every known flush can be saved, through 2:0" in asked
        assert "pass --choice" in asked
    assert "none was chosen" in tenure("recover", "--yes", code=1).stdout

    tenure("recover", *IDS, "--yes", "--choice", 2)
    assert seats() == ["9Z"]


@pytest.mark.spec("COPY-25")
def test_recover_says_that_a_live_owner_could_save_all(shop, store):
    with Router(store) as router:
        router.open_tenant(*IDS)
        damage(store, "/segment")
        assert "still serves it" in tenure("recover", *IDS, code=1).stderr

    assert "still serves it" not in tenure("recover", *IDS, code=1).stderr


@pytest.mark.spec("OPS-10", "OPS-14")
def test_recover_moves_a_folder_and_can_be_repeated(two, store, monkeypatch):
    monkeypatch.setenv("TENURE_KEY", (store / "key").read_text().strip())
    monkeypatch.setenv("TENURE_STORE", "sqlite:new.db")
    monkeypatch.setenv("TENURE_COPIES", "file:new")
    assert "there are no copies at" in failure("recover", "--from", "typo", "--yes")
    assert "have been stopped" in tenure("recover", "--from", store, code=1).stderr

    results = [as_json("recover", "--from", store, "--yes")[0]["result"] for _ in range(2)]

    assert results == ["recovered", "skipped"]
    assert seats() == ["12A", "12B"]


@pytest.mark.spec("OPS-11", "OPS-14")
def test_rekey_names_what_it_could_not_reach(shop, store, monkeypatch):
    with Router(store) as router:
        router.open_tenant(*IDS)
        monkeypatch.setenv("TENURE_KEY", f"{'ab' * 32},{(store / 'key').read_text().strip()}")

        assert f"{TENANT} failed: the tenant is held by" in tenure("rekey", code=1).stdout

    done = tenure("rekey")
    assert done.stdout == f"acme/{TENANT} rekeyed\n"
    assert f"keep the FIRST key, with id {key_id(bytes([0xAB]) * 32)}" in done.stderr
    assert "no such tenants" in failure("rekey", "acme-2")


@pytest.mark.spec("OPS-14")
@pytest.mark.parametrize(
    "call",
    [
        ["rollback", *IDS, "--to", "yesterday"],
        ["rollback", *IDS],
        ["sql", *IDS, "select 1", "--at", "2031-05-04T09:30"],
        ["recover", "acme", "--accept-loss"],
        ["recover", "--from", "old", "--dry-run"],
        ["recover", "acme", "--choice", "1"],
        ["verify", "Acme"],
        ["rekey", "acme", "alice"],
    ],
)
def test_a_wrong_call_touches_nothing(tmp_path, call):
    failure(*call, code=2)

    assert list(tmp_path.iterdir()) == []


@pytest.mark.spec("OPS-15")
def test_status_dates_the_last_flush_and_goes_on_past_a_tenant_that_it_cannot_read(two, store):
    tenure("sql", "acme", OTHER, "create table t (a)")
    damage(store, f"{OTHER}/e%/base")
    flushed = as_json("history", *IDS)[-1]["to_time"]

    assert [row["last_flush"] for row in status("--last-flush")] == [flushed, None]
    assert flushed in tenure("status", *IDS, "--last-flush").stdout


def fill(store, count):
    open_lease_store(store).close()
    with closing(sqlite3.connect(store / "leases.db")) as db, db:
        rows = ((f"acme/t-{number:032x}",) for number in range(count))
        db.executemany("insert into tenure_lease values (?, 1, null, null, 0, 0, 1, 7)", rows)


@pytest.mark.spec("OPS-15")
def test_status_prints_each_page_before_it_asks_for_the_next(store, monkeypatch, capsys):
    fill(store, PAGE + 1)
    printed, real = [], SqliteLeaseStore.list

    def watched(*arguments):
        printed.append(capsys.readouterr().out.count("acme"))
        return real(*arguments)

    monkeypatch.setattr(SqliteLeaseStore, "list", watched)
    main(["status"], standalone_mode=False)

    assert printed[:2] == [0, PAGE]


@pytest.mark.slow
@pytest.mark.spec("OPS-15")
def test_status_of_100_000_tenants_takes_little_memory(store):
    fill(store, 100_000)

    with open("out.txt", "w") as out, redirect_stdout(out):
        tracemalloc.start()
        try:
            main(["status"], standalone_mode=False)
            _, peak_bytes = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()

    assert Path("out.txt").read_text().count(" 1:7 ") == 100_000
    assert peak_bytes < 4 << 20
