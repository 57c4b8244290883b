"""From a folder or a URL to a store. Nothing here connects to a server."""

import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from tenure.errors import UsageError
from tenure.stores import open_copy_store, open_lease_store
from tenure.stores.servers.url import parse_sql_url
from tenure.stores.urls import copies_beside, embedded_folder, local_path
from tests.servers.support import everything_in


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))


@pytest.fixture(autouse=True)
def _no_connections(monkeypatch):
    def connect(*_, **__):
        pytest.fail("a bad URL reached its driver")

    for driver in ("pymysql.Connection.connect", "psycopg.Connection.connect", "boto3.Session"):
        monkeypatch.setattr(driver, connect)


@pytest.mark.parametrize(
    ("location", "leases", "copies"),
    [
        ("data", "data/leases.db", "data/copies.db"),
        (Path("a:b"), "a:b/leases.db", "a:b/copies.db"),
        ("./a:b%20", "a:b%20/leases.db", "a:b%20/copies.db"),
        ("~/data", "home/data/leases.db", "home/data/copies.db"),
        ("sqlite:x/my%20store", "x/my store", "x/my store.copies"),
        ("SQLite:{here}/store", "store", "store.copies"),
        ("sqlite://{here}/store", "store", "store.copies"),
    ],
)
def test_local_stores_are_made_where_the_location_says(tmp_path, location, leases, copies):
    if isinstance(location, str):
        location = location.format(here=tmp_path)

    open_lease_store(location).close()
    open_copy_store(copies_beside(location)).close()

    files = (
        p for p in tmp_path.rglob("*") if p.is_file() and p.suffix not in (".lock", ".reserve")
    )
    assert {str(path.relative_to(tmp_path)) for path in files} == {leases, copies}


def test_a_relative_store_stays_put_when_the_process_moves(tmp_path, monkeypatch):
    with closing(open_copy_store("file:copies")) as store:
        monkeypatch.chdir(tmp_path / "copies")
        store.put_if_absent("a/b", b"x")

    assert (tmp_path / "copies/a/b").read_bytes() == b"x"


def test_only_a_folder_is_embedded_and_a_server_keeps_copies_beside_its_leases(tmp_path):
    assert embedded_folder("data") == tmp_path / "data"
    assert embedded_folder("sqlite:data") is embedded_folder("mysql://db/x") is None
    assert copies_beside("mysql://db/x?timeout=5") == "mysql://db/x?timeout=5"


def test_a_local_store_is_found_without_opening_it(tmp_path):
    assert local_path("data", "x.db") == tmp_path / "data/x.db"
    assert local_path("SQLite:my%20store", "x.db") == Path("my store")
    assert local_path("sqlite:~/store", "x.db") == tmp_path / "home/store"
    assert local_path("file:///copies", "x.db") == Path("/copies")
    assert local_path("file:///copies", "x.db", schemes=["sqlite"]) is None
    assert local_path("mysql://db/x", "x.db") is local_path("sqlite:", "x.db") is None
    assert not any(tmp_path.iterdir())


@pytest.mark.spec("ROUTE-14", "STORE-13", "STORE-14")
@pytest.mark.parametrize(
    ("location", "cause"),
    [
        ("", "empty"),
        ("a\0", "NUL"),
        ("sqlite:", "empty"),
        ("sqlite://host/x", "no host"),
        ("file://host/x", "no host"),
        ("sqlite:///:memory:", "on disk"),
        ("sqlite:x?mode=ro", "no options"),
        ("redis://u:hunter2@db/0", "not redis:"),
        ("mysql+pymysql://u:hunter2@db/x", "not mysql"),
        (" mysql://u:hunter2@db/x", "mistyped"),
        ("mysql//u:hunter2@db/x", "mistyped"),
        ("mysql://u:hunter2@db", "scheme://"),
        ("mysql://u:hunter2/x", "scheme://"),
        ("mysql://u:1/hunter2@db/x", "percent-encode"),
        ("mysql://u:1/x?hunter2=@db/x", "percent-encode"),
        ("mysql://u:#hunter2@db/x", "percent-encode"),
        ("postgresql://u:hunter2@db:65536/x", "scheme://"),
        ("postgresql://u:hunter2@db:0/x", "scheme://"),
        ("postgresql://db/x?o=a&o=b=hunter2", "once"),
        ("postgresql://u:hunter2@[db/x", "scheme://"),
        ("postgresql://u:hunter2%ff@db/x", "printable"),
        ("postgresql://u:hunter2%00@db/x", "printable"),
        ("postgresql://u:hunter2@db/x\n", "printable"),
        ("postgresql://db/x?hunter2", "name=value"),
        ("postgresql://db/x?sslmode=require&sslmode=disable", "once"),
        ("postgresql://db/x?sslmode=require;password=hunter2", "& between"),
        ("postgresql://db/x?sslmode=require?password=hunter2", "& between"),
        ("postgresql://db/x?sslmode=require,pwd=hunter2", "& between"),
        ("postgresql://db/x?sslmode=require%26password%3Dhunter2", "& between"),
        ("postgresql://db/x?password=hunter2;sslmode=require", "& between"),
        ("postgresql://db/x&password=hunter2", "scheme://"),
        ("postgresql://db/x%3Fpassword%3Dhunter2", "& between"),
        ("mysql://db/x?socket=absent;password=hunter2", "& between"),
        ("mysql://db/x?ssl-ca=ca.pem?password=hunter2", "& between"),
        ("mysql://db/x;password=hunter2", "scheme://"),
        ("mysql://db;password=hunter2/x", "scheme://"),
        ("mysql://u;password=hunter2@db/x", "scheme://"),
        ("s3://bucket?region=eu;secret=hunter2", "& between"),
        ("postgresql://db/x?hunter2=1", "unknown option"),
        ("postgresql://db/x?connect_timeout=0", "unknown option"),
        ("mysql://db/x?sslmode=require", "knows socket, ssl-ca"),
        ("mysql://db/x?timeout=1", "from 2 to 60"),
        ("mysql://db/x?timeout=61", "from 2 to 60"),
        ("mysql://db/x?timeout=2.5", "whole number"),
        ("mysql://db/x?ssl-mode=yes", "one of"),
        ("mysql://db/x?ssl-mode=required&ssl-ca=ca.pem", "no effect"),
        ("mysql://db/x?ssl-mode=preferred&ssl-cert=me.pem", "no effect"),
        ("mysql://db/x?ssl-key=me.key", "needs ssl-cert"),
        ("mysql://db/x?ssl-ca=absent.pem", "cannot be read"),
        ("s3://key:hunter2@bucket/x", "usual AWS settings"),
        ("s3:///x", "s3://bucket"),
        ("s3://bucket/../x", "s3://bucket"),
        ("s3://bucket?secret=hunter2", "unknown option"),
        ("s3://bucket?endpoint_url=http://u:hunter2%40s3", "no password"),
    ],
)
def test_a_bad_location_is_refused_unquoted_and_makes_nothing(tmp_path, location, cause):
    with pytest.raises(UsageError, match=cause) as caught:
        open_copy_store(location)

    assert "hunter2" not in everything_in(caught.value)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("url", ["file:leases", "s3://bucket"])
def test_leases_need_a_store_with_transactions(url):
    with pytest.raises(UsageError, match="leases go in"):
        open_lease_store(url)


@pytest.mark.spec("STORE-13")
@pytest.mark.parametrize(
    ("text", "shown", "password", "timeout_s", "options"),
    [
        ("MySQL://db/x", "mysql://db/x", "", 4, {}),
        ("mysql://u:hunter2%2F:@+@db:1/x?timeout=60", "mysql://u@db:1/x", "hunter2/:@+", 60, {}),
        ("postgres://u@[::1]:5/x?password=hunter2", "postgres://u@[::1]:5/x", "hunter2", 4, {}),
        ("postgres://u:a=b;@db/x?o=c%3Dd", "postgres://u@db/x", "a=b;", 4, {"o": "c=d"}),
        ("mysql://:password=@db:65535/x?timeout=2", "mysql://db:65535/x", "password=", 2, {}),
        ("postgres:///x?sslpassword=hunter2", "postgres:///x", "", 4, {"sslpassword": "hunter2"}),
    ],
)
def test_a_url_shows_without_its_secrets(text, shown, password, timeout_s, options):
    url = parse_sql_url(text, 4)

    assert (str(url), url.password, url.timeout_s) == (shown, password, timeout_s)
    assert url.options == options
    assert "hunter2" not in repr(url)


@pytest.mark.spec("STORE-13")
@pytest.mark.parametrize(
    ("url", "driver", "extra"),
    [
        ("mysql://db/x", "pymysql", "mysql"),
        ("postgresql://db/x", "psycopg", "postgresql"),
        ("postgres://db/x", "psycopg", "postgresql"),
        ("s3://bucket", "boto3", "s3"),
    ],
)
def test_a_missing_driver_names_the_extra(monkeypatch, url, driver, extra):
    monkeypatch.setitem(sys.modules, driver, None)

    with pytest.raises(UsageError, match=rf"install tenure\[{extra}\]"):
        open_copy_store(url)


@pytest.mark.spec("STORE-14")
def test_a_driver_that_would_fall_back_to_clear_text_is_refused(monkeypatch):
    monkeypatch.setattr("pymysql.VERSION", (1, 1, 2, "final"))

    with pytest.raises(UsageError, match="clear text"):
        open_lease_store("mysql://db/x?ssl-mode=required")


@pytest.mark.realtime
def test_nothing_imports_a_driver_or_pytest_unasked():
    script = (
        "import sys, tenure.cli, tenure.testing;"
        "print({'pymysql', 'psycopg', 'boto3', 'pytest'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
