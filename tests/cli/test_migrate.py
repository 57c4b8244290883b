import os
from pathlib import Path

import pytest

from tenure import Router, StoreUnavailableError
from tests.cli.calls import OTHER, TENANT, failure, parse, sql, status, tenure

PRICE = "alter table booking add column price real;"
MIGRATE = ("migrate", "--scripts", "scripts")


def write(scripts):
    Path("scripts").mkdir(exist_ok=True)
    for name, text in scripts.items():
        Path("scripts", name).write_bytes(text if isinstance(text, bytes) else text.encode())


def migrate(*arguments, code=0):
    return parse(tenure(*MIGRATE, *arguments, "--json", code=code).stdout)


def results(*arguments, code=0):
    return [each["result"] for each in migrate(*arguments, code=code)]


def create(organization, tenant, schema="create table booking (seat)"):
    tenure("sql", organization, tenant, schema)


@pytest.mark.spec("ORM-13", "ORM-14")
def test_scripts_run_once_in_numeric_order(shop):
    names = [f"{number}_step.sql" for number in range(1, 10)] + ["V010__last.SQL"]
    write({name: f"insert into booking values ('{name}')" for name in names})
    write({"README.md": "notes", "._1_step.sql": b"\0", "1_step.sql~": "a backup"})

    [first], [again] = migrate(), migrate()

    ids = {"organization": "acme", "tenant": TENANT, "version": 10, "reason": None}
    assert first == ids | {"result": "migrated", "applied": names}
    assert again == ids | {"result": "current", "applied": []}
    assert sql("select seat from booking order by rowid").split()[3:] == names


@pytest.mark.spec("ORM-13")
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_scripts_are_read_as_windows_saves_them(shop, encoding):
    write({"1.sql": "-- seats\r\nupdate booking\r\nset seat = 'é' -- all".encode(encoding)})
    write({"2.sql": "-- nothing to do"})

    assert results() == ["migrated"]
    assert parse(sql("select seat from booking", "--json")) == [{"seat": "é"}]


@pytest.mark.spec("ORM-13")
@pytest.mark.parametrize(
    ("scripts", "says"),
    [
        ({}, "holds no script"),
        ({"2.sql": PRICE}, "script 1 is missing"),
        ({"1.sql": PRICE, "3.sql": PRICE}, "script 2 is missing before scripts/3.sql"),
        ({"1_a.sql": PRICE, "01_b.sql": PRICE}, "01_b.sql and scripts/1_a.sql have the same"),
        ({"0.sql": PRICE}, "must start with a number, from 1"),
        ({"1.sql": PRICE, "price.sql": PRICE}, "price.sql must start with a number"),
        ({"1.sql": PRICE, "2.sql.txt": PRICE}, "2.sql.txt has a number, but"),
        ({"1.sql": ""}, "1.sql: it is empty"),
        ({"1.sql": "\nselect 'é';".encode("cp1252")}, "1.sql: line 2: unknown encoding"),
        ({"1.sql": f"-- price\r{PRICE}"}, "lone CR"),
        ({"1.sql": f"\nbegin;\n{PRICE}\ncommit;"}, "line 2: all scripts run in one transaction"),
        ({"1.sql": "create table t (id\xa0integer)"}, "U+00A0"),
    ],
)
def test_a_wrong_folder_is_refused_before_the_store_is_looked_for(scripts, says):
    write(scripts)

    assert says in failure(*MIGRATE)


@pytest.mark.spec("ORM-14")
def test_it_takes_one_tenant_one_organization_or_all(shop):
    create("acme", OTHER)
    create("zenith", TENANT)
    write({"1.sql": PRICE})

    assert results("acme", OTHER) == ["migrated"]
    assert results("acme") == ["migrated", "current"]
    assert results() == ["current", "current", "migrated"]
    assert {each["lease"] for each in status()} == {"free"}


@pytest.mark.spec("ORM-14")
def test_it_goes_on_past_held_and_failed_tenants_and_names_them(shop, store):
    create("acme", OTHER, "create table other (x)")
    create("zenith", TENANT)
    write({"1.sql": "create table fare (x)", "2_price.sql": PRICE})

    with Router(store) as service:
        service.open_tenant("acme", TENANT)
        done = tenure(*MIGRATE, code=1)

    held, failed, summary = done.stdout.splitlines()
    assert held.startswith(f"acme/{TENANT} held: the tenant is held by process {os.getpid()} on ")
    assert failed.startswith(
        f"acme/{OTHER} failed: migration 2 (2_price.sql) failed: no such table"
    )
    assert summary == "1 failed, 1 held, 1 migrated"
    assert f"[3/3] zenith/{TENANT} migrated: version 2" in done.stderr
    create("acme", OTHER)
    assert results() == ["migrated", "migrated", "current"]


@pytest.mark.spec("ORM-14")
def test_a_newer_ledger_is_left_as_it_is():
    sql("pragma user_version = 7")
    write({"1.sql": PRICE})

    assert [(each["result"], each["version"]) for each in migrate()] == [("newer", 7)]


@pytest.mark.spec("ORM-16")
def test_a_ledger_far_past_the_scripts_fails_until_its_version_is_set(shop):
    sql("pragma user_version = 10200")
    write({"1.sql": PRICE})

    [outcome] = migrate(code=1)

    assert (outcome["result"], outcome["version"]) == ("failed", 10200)
    assert outcome["reason"].startswith("its user_version is 10200, far past the last step, 1;")
    sql("pragma user_version = 0")
    assert results() == ["migrated"]


@pytest.mark.spec("ORM-14")
def test_foreign_keys_are_checked_unless_it_is_told_not_to(shop):
    write({"1.sql": "create table bag (seat references booking); insert into bag values ('9Z')"})

    assert results(code=1) == ["failed"]
    assert results("--no-foreign-keys") == ["migrated"]


@pytest.mark.spec("ORM-14")
def test_it_creates_no_store_and_no_tenant(store):
    write({"1.sql": "create table fare (x)"})
    assert "there is no store" in failure(*MIGRATE)
    assert not store.exists()
    create("acme", TENANT)

    assert "there is no tenant" in failure(*MIGRATE, "acme", OTHER)
    assert tenure(*MIGRATE, "zenith").stdout == "no tenants\n"
    assert [each["tenant"] for each in status()] == [TENANT]


@pytest.mark.spec("ORM-14")
def test_a_tenant_forgotten_after_the_listing_stays_forgotten(shop, monkeypatch):
    write({"1.sql": "create table fare (x)"})
    open_tenant = Router.open_tenant

    def forget_first(router, *ids, **options):
        router.forget(*ids)
        return open_tenant(router, *ids, **options)

    monkeypatch.setattr(Router, "open_tenant", forget_first)

    assert results() == ["gone"]
    assert status() == []


@pytest.mark.spec("ORM-14")
def test_it_stops_trying_a_store_that_is_down(store, monkeypatch):
    with Router(store) as router:
        for digit in "1234":
            router.open_tenant("acme", f"t-{digit * 32}")
    write({"1.sql": PRICE})

    def fail(*_, **__):
        raise StoreUnavailableError("down")

    monkeypatch.setattr(Router, "open_tenant", fail)

    assert [each["reason"][:9] for each in migrate(code=1)] == ["down"] * 3 + ["not tried"]
