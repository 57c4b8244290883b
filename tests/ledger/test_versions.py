"""What differs between versions of SQLite. `.ci/old-sqlite` runs these on the old ones."""

import os
import sqlite3

import pytest

from tests.ledger.helpers import add, one, xs

pytestmark = pytest.mark.spec("LEDGER-10")


def test_the_version_that_was_asked_for_is_loaded(db):
    wanted = os.environ.get("TENURE_TEST_SQLITE", sqlite3.sqlite_version)
    assert one(db, "select sqlite_version()") == wanted


def test_a_temporary_table_takes_no_other_connection_s_insert(fleet, tenant, auto):
    auto.execute("create temp table t (x)")
    for x in 4, 5:
        add(auto, -x)
        tenant.run(lambda db, x=x: add(db, x))
    assert xs(auto) == [-5, -4]
    assert fleet.take_over().run(xs) == [1, 2, 3, 4, 5]


def test_a_pragma_a_rename_and_a_migration_leave_the_tenant_open(fleet):
    tenant = fleet.replica(migrations=["create table old (x); insert into old values (1)"]).open()
    for sql in "pragma foreign_keys = off", "alter table old rename to t":
        tenant.run(lambda db, sql=sql: db.execute(sql))
    assert tenant.run(xs) == [1]


def test_the_schema_is_locked_again_once_it_has_been_reloaded(auto):
    auto.execute("create temp table scratch (x)")
    with pytest.raises(sqlite3.OperationalError, match="may not be modified"):
        auto.execute("delete from sqlite_master")
