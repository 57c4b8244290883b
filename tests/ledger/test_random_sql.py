"""Whatever SQL runs, the restored ledger is the live one, page for page."""

import itertools
import os
import sqlite3
from contextlib import closing
from functools import partial

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from tests.ledger.helpers import files, ledger_of, one, pages
from tests.ledger.oracle import replay

pytestmark = pytest.mark.spec("LEDGER-1", "LEDGER-8")

MUTATING = "MUTANT_UNDER_TEST" in os.environ or "TENURE_MUTATION" in os.environ
SNAPSHOT = "snapshot"
START = "create table a (k integer primary key, v); create table b (k integer primary key, v)"

statements = st.builds(
    str.format,
    st.sampled_from(
        [
            "replace into {t} values ({k}, printf('%.*c', {size}, '{k}'))",
            "insert into {t} (v) select printf('%.*c', {size}, '{k}') from json_each('[1,2,3,4]')",
            "insert or ignore into {t} values ({k}, {size})",
            "update {t} set v = substr(v, 2) || {k} where k % 2 returning k",
            "delete from {t} where k > {k}",
            "create table {t} (k integer primary key, v)",
            "create index {t}{k} on {t} (v)",
            "drop table {t}",
            "pragma user_version = {k}",
            *("begin", "commit", "rollback", "vacuum", SNAPSHOT),
        ]
    ),
    t=st.sampled_from("ab"),
    k=st.integers(1, 6),
    size=st.sampled_from([1, 900, 5000, 30_000]),
)
# Savepoints come as whole shapes, or few scripts would ever roll back to one.
stretches = st.recursive(
    st.lists(statements, min_size=1, max_size=4),
    lambda inner: st.builds(
        lambda before, within, undo, end: [
            *("begin", *before, "savepoint s", *within),
            *("rollback to s",) * undo,
            end,
        ],
        inner,
        inner,
        st.booleans(),
        st.sampled_from(["release s", "commit", "rollback"]),
    ),
    max_leaves=4,
)
scripts = st.lists(stretches, min_size=2, max_size=5).map(itertools.chain.from_iterable).map(list)


def outcome(db, sql):
    if sql.startswith("savepoint") and not db.in_transaction:
        db.execute("begin")
    if sql in {"commit", "rollback"} and not db.in_transaction:
        return None
    try:
        return db.execute(sql).fetchall()
    except sqlite3.Error as error:
        return type(error)


def contents(db):
    tables = db.execute("select name from sqlite_master where type = 'table'").fetchall()
    return {name: db.execute(f"select * from {name} order by k").fetchall() for (name,) in tables}


def check(fleet, open_tenant, script):
    tenant = open_tenant()
    ledger_of(tenant).raw.execute_internal("PRAGMA cache_size = 2")
    with (
        closing(tenant.connect(autocommit=True)) as db,
        closing(sqlite3.connect(":memory:", isolation_level=None)) as model,
    ):
        db.executescript(START)
        model.executescript(START)
        for sql in [*script, "commit"]:
            if sql != SNAPSHOT:
                assert outcome(db, sql) == outcome(model, sql), sql
            elif not db.in_transaction:
                tenant.snapshot()
        expected = contents(model)
    live = pages(tenant)
    assert replay(*(path.read_bytes() for path in files(fleet))) == live
    tenant.abandon()

    restored = open_tenant()
    assert pages(restored) == live
    assert restored.run(contents) == expected
    assert restored.run(lambda db: one(db, "pragma integrity_check")) == "ok"


@pytest.mark.parametrize("examples", [8, pytest.param(400, marks=pytest.mark.slow)])
def test_the_restored_ledger_equals_the_live_one(fleet, replica, examples):
    numbers = itertools.count()

    @settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=[HealthCheck.differing_executors, HealthCheck.too_slow],
        phases=[Phase.generate] if MUTATING else [Phase.generate, Phase.shrink],
    )
    @given(scripts)
    def run(script):
        open_tenant = partial(replica.open, f"t-{next(numbers):032x}")
        try:
            check(fleet, open_tenant, script)
        finally:
            open_tenant().abandon()

    run()
