"""The options --setup and --extension."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.cli.calls import TENANT, failure, parse, sql, tenure
from tests.extensions import GUESTS, IN_ORDER, guest_file, sqlite_vec_path

pytestmark = pytest.mark.spec("SETUP-1")

SETUP = "--setup", "shop_code:own_code"
REMEDY = "if it is the application's own, pass --setup or --extension"


@pytest.fixture(autouse=True)
def _modules_in_the_current_folder(store, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    Path("shop_code.py").write_text("from tests.extensions import *\ndef bad(db): {}['a key']")
    Path("shop_broken.py").write_text("{}['a key']")
    Path("scripts").mkdir()
    yield
    sys.modules.pop("shop_code", None)


def test_every_verb_that_runs_sql_takes_setup(caplog):
    Path("guests.sql").write_text(GUESTS)
    Path("scripts/1.sql").write_text("insert into guest values ('d')")

    tenure("import", "acme", TENANT, "guests.sql", *SETUP)
    tenure("migrate", "--scripts", "scripts", *SETUP)
    tenure("compact", "acme", TENANT, "--yes", *SETUP)
    tenure("verify", *SETUP)

    for options in [], ["--read-only"]:
        assert sql(IN_ORDER, *SETUP, *options).split()[2:] == ["d", "c", "b", "a"]
    assert caplog.messages == []
    assert "integrity_check" in tenure("verify", "--setup", "shop_code:other_code", code=1).stdout


def test_sql_that_needs_setup_creates_a_tenant():
    assert sql(GUESTS + IN_ORDER, *SETUP).split()[2:] == ["c", "b", "a"]


def test_without_it_each_failure_gives_the_remedy():
    tenure("import", "acme", TENANT, guest_file("guests.db"))
    Path("scripts/1.sql").write_text("insert into guest values ('d')")

    assert REMEDY in failure("sql", "acme", TENANT, IN_ORDER)
    assert REMEDY in tenure("compact", "acme", TENANT, "--yes", code=1).stderr
    assert REMEDY in tenure("migrate", "--scripts", "scripts", code=1).stdout


@pytest.mark.realtime
@pytest.mark.slow
def test_a_partial_check_is_remarked_on_stderr():
    tenure("import", "acme", TENANT, guest_file("guests.db"))

    done = subprocess.run([sys.executable, "-m", "tenure", "verify"], capture_output=True)

    assert done.returncode == 0
    assert b"--setup or --extension" in done.stderr


@pytest.mark.spec("SETUP-2")
@pytest.mark.parametrize(
    ("option", "value", "told"),
    [
        ("--setup", "shop_code", "must be like app.db:setup"),
        ("--setup", "./shop_code.py:own_code", "must be like app.db:setup"),
        ("--setup", "shop_none:setup", "No module named 'shop_none'"),
        ("--setup", "shop_code:none", "has no attribute 'none'"),
        ("--setup", "shop_code:GUESTS", "is not a function"),
        ("--setup", "shop_broken:setup", "cannot be imported: KeyError"),
        ("--setup", "shop_code:bad", "setup failed: KeyError"),
        ("--extension", "missing.so", "extension"),
    ],
)
def test_a_wrong_option_touches_nothing(store, option, value, told):
    line = failure("sql", "acme", TENANT, "create table t (a)", option, value, code=2)

    assert told in line
    assert "a key" not in line
    assert not store.exists()


def test_every_verb_that_runs_sql_takes_extensions(caplog):
    extension = 2 * ("--extension", sqlite_vec_path())
    Path("notes.sql").write_text("create virtual table note using vec0 (embedding float[2])")
    Path("scripts/1.sql").write_text("insert into note values (1, '[0, 1]')")

    tenure("import", "acme", TENANT, "notes.sql", *extension)
    tenure("migrate", "--scripts", "scripts", *extension)
    tenure("compact", "acme", TENANT, "--yes", *extension)
    tenure("verify", *extension)

    for options in [], ["--read-only"]:
        found = sql("select vec_length(embedding) n from note", "--json", *extension, *options)
        assert parse(found) == [{"n": 2}]
    assert caplog.messages == []
