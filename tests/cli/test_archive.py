"""--archive, for every verb that opens the stores."""

from contextlib import closing
from pathlib import Path

import pytest

from tenure.cli import main
from tenure.stores import open_copy_store
from tenure.stores.directory import DirectoryCopyStore
from tenure.stores.hazards import Hazard
from tests.cli.calls import TENANT, failure, parse, seats, sql, tenure

pytestmark = pytest.mark.spec("CLI-5", "COPY-29")

IDS = "acme", TENANT
SCRIPT = "create table booking (seat); insert into booking values ('1F');"
CALLS = [
    ["import", *IDS, "scripts/1.sql", "--replace"],
    ["export", *IDS, "out.db"],
    ["sql", *IDS, "select * from booking"],
    ["sql", *IDS, "select * from booking", "--read-only"],
    ["migrate", *IDS, "--scripts", "scripts"],
    ["history", *IDS],
    ["rollback", *IDS, "--to", "1:0", "--yes"],
    ["verify"],
    ["recover", *IDS, "--dry-run"],
    ["recover", *IDS, "--yes", "--accept-loss"],
    ["recover", "--yes"],
    ["rekey"],
    ["compact", *IDS, "--yes"],
    ["forget", *IDS, "--yes"],
]


@pytest.fixture
def archived(monkeypatch):
    """TENANT, whose only snapshot is in the archive that TENURE_ARCHIVE names."""
    monkeypatch.setenv("TENURE_KEY", "ab" * 32)
    monkeypatch.setenv("TENURE_ARCHIVE", "file:archive")
    Path("scripts").mkdir()
    Path("scripts/1.sql").write_text("create table price (amount);")
    Path("shop.sql").write_text(SCRIPT)
    tenure("import", *IDS, "shop.sql")


def names_in(location):
    with closing(open_copy_store(location)) as store:
        return sorted(store.list(""))


def test_every_verb_that_takes_copies_takes_an_archive():
    for command in main.commands.values():
        variables = {each.envvar for each in command.params}
        assert ("TENURE_ARCHIVE" in variables) == ("TENURE_COPIES" in variables), command.name


def test_every_verb_works_with_the_archive_and_forget_empties_it(archived):
    assert any("/snapshot-" in name for name in names_in("file:archive"))
    assert not any("/snapshot-" in name for name in names_in("data"))

    for call in CALLS[1:-1]:
        tenure(*call)

    assert seats() == ["1F"]
    assert parse(tenure("status", "--last-flush", "--json").stdout)[0]["last_flush"]
    tenure(*CALLS[-1])
    claim = f"archive.claim-{Path('archive/archive.id').read_text()}"
    assert (names_in("data"), names_in("file:archive")) == (
        [claim, "archive.in-use"],
        ["archive.id"],
    )


@pytest.mark.parametrize(
    ("options", "advice"),
    [([], "--archive or TENURE_ARCHIVE"), (["--archive=file:other"], "check where it points")],
)
def test_a_missing_or_wrong_archive_is_refused_by_name(archived, monkeypatch, options, advice):
    monkeypatch.delenv("TENURE_ARCHIVE")
    Path("other").mkdir()
    before = names_in("data"), names_in("file:archive")
    archive_id = Path("archive/archive.id").read_text()

    for call in CALLS:
        told = tenure(*call, *options, code=1).output

        assert f"uses the archive {archive_id}" in told, call
        assert advice in told, call
        assert not [word for word in ("damage", "lost", "tenure recover") if word in told], call

    assert (names_in("data"), names_in("file:archive"), names_in("file:other")) == (*before, [])
    assert "1F" in sql("select * from booking", "--archive=file:archive")


@pytest.mark.spec("CLI-3")
@pytest.mark.parametrize("typo", ["typo", "file:typo", "sqlite:typo"])
def test_a_mistyped_archive_is_not_created(archived, typo):
    for call in *CALLS[1:], ["status"], ["recover", "--from=data", "--store=new", "--yes"]:
        line = failure(*call, "--archive", typo)

        assert "typo" in line.partition(" at ")[2], call
        assert "--archive" in line, call

    assert not [*Path().glob("typo*"), *Path().glob("new")]


@pytest.mark.parametrize("url", ["ftp://me:hunter2@127.0.0.1/a", "s3//me:hunter2@127.0.0.1/a"])
def test_a_wrong_url_is_a_wrong_call_and_its_password_is_not_shown(shop, monkeypatch, url):
    monkeypatch.setenv("TENURE_ARCHIVE", url)

    for verb in "verify", "recover", "check":
        assert "hunter2" not in failure(verb, code=2) + tenure(verb, "--help").stdout


@pytest.mark.spec("OPS-10")
def test_a_move_needs_the_archive_and_leaves_its_objects_where_they_are(archived, monkeypatch):
    before = names_in("file:archive")
    monkeypatch.setenv("TENURE_STORE", "new")
    with monkeypatch.context() as patch:
        patch.delenv("TENURE_ARCHIVE")
        assert "uses the archive" in tenure("recover", "--from=data", "--yes", code=1).stdout
    assert names_in("new") == []

    assert "recovered" in tenure("recover", "--from=data", "--yes").stdout

    assert seats() == ["1F"]
    assert {*before} <= {*names_in("file:archive")}
    assert not any("/snapshot-" in name for name in names_in("new"))
    tenure("verify")


def test_check_judges_the_archive_as_it_does_the_copy_store(monkeypatch):
    # A subclass, because `isinstance` would remember a method patched onto the class itself.
    class Forgetful(DirectoryCopyStore):
        def hazards(self):
            return [Hazard(text="it forgets", voids=True)]

    checked = []
    monkeypatch.setattr("tenure.cli.deployment.check_lease_store", lambda *_, **__: None)
    monkeypatch.setattr(
        "tenure.cli.deployment.check_copy_store", lambda store, **_: checked.append(store)
    )
    monkeypatch.setattr("tenure.stores.urls.DirectoryCopyStore", Forgetful)

    found = parse(tenure("check", "--archive=file:archive", "--json", code=1).stdout)

    assert [isinstance(store, DirectoryCopyStore) for store in checked] == [False, True]
    assert [(each["status"], each["name"]) for each in found if each["store"] == "archive"] == [
        ("failed", "settings"),
        *(("time", call) for call in ("put", "get", "delete")),
        ("ok", "claim"),
    ]
    assert names_in("file:archive") == []


def test_check_fails_on_an_archive_that_the_copy_store_may_not_use(archived, monkeypatch):
    def claim(*options, code):
        return parse(tenure("check", "--json", *options, code=code).stdout)[-1]["detail"]

    for check in "check_lease_store", "check_copy_store":
        monkeypatch.setattr(f"tenure.cli.deployment.{check}", lambda *_, **__: None)

    assert Path("archive/archive.id").read_text() in claim(code=0)
    assert "another deployment's" in claim("--store=other", code=1)
    assert "archive.id or none" in claim("--archive=file:empty", code=1)


@pytest.mark.parametrize("organization", ["archive", "archive-id", "archive-in-use"])
def test_no_organization_collides_with_the_archives_own_objects(archived, organization):
    stores = "--store=other", "--copies=file:copies", "--archive=file:second"

    for each in "acme", organization:
        tenure("import", each, TENANT, "scripts/1.sql", *stores)

    assert tenure("verify", *stores).stdout.count(" ok") == 2
