"""The embedded store's triggers, against SQL from a connection that knows nothing of the rules."""

import sqlite3
from contextlib import closing

import pytest

from tenure.lease.rules import Holder, Position
from tests.lease.fakes import NAME

pytestmark = pytest.mark.spec("LEASE-8")

UPDATE = "UPDATE tenure_lease SET "
ROW = "INTO tenure_lease VALUES ({!r}, {}, 'you', NULL, 0, 0, 0, 0)"

FORBIDDEN = {
    "epoch-back": (UPDATE + "epoch = 1", "never goes back or skips"),
    "epoch-skips": (UPDATE + "epoch = 4", "never goes back or skips"),
    "second-owner": (UPDATE + "owner = 'you'", "has one owner"),
    "owner-by-case": (UPDATE + "owner = 'ME'", "has one owner"),
    "floor": (UPDATE + "floor = 0", "floor never falls"),
    "floor-with-new-epoch": (UPDATE + "epoch = 3, floor = 0", "floor never falls"),
    "watermark-sequence": (UPDATE + "watermark_sequence = 4", "watermark never falls"),
    "watermark-epoch": (UPDATE + "watermark_epoch = 0, watermark_sequence = 9", "watermark never"),
    "rename": (UPDATE + "name = 'other'", "never renamed"),
    "delete": ("DELETE FROM tenure_lease WHERE epoch = 2", "never deleted"),
    "delete-all": ("DELETE FROM tenure_lease", "never deleted"),
    "replace": ("REPLACE " + ROW.format(NAME, 1), "never replaced"),
    "first-epoch-high": ("INSERT " + ROW.format("other", 2), "starts at epoch 1"),
    "first-epoch-low": ("INSERT " + ROW.format("other", 0), "starts at epoch 1"),
    "ignoring-errors": ("UPDATE OR IGNORE tenure_lease SET epoch = 1", "never goes back"),
}
ALLOWED = [
    UPDATE + "epoch = 3, owner = 'you'",
    UPDATE + "owner = NULL, expires_ms = 0",
    UPDATE + "floor = 2",
    UPDATE + "watermark_epoch = 2, watermark_sequence = 0",
    "INSERT " + ROW.format("other", 1),
]


@pytest.fixture
def db(store, tmp_path):
    """A stranger's connection to a row in epoch 2, with floor 1 and watermark (1, 5)."""
    store.acquire(NAME, "me", None, 1000)
    store.mark_forgotten(NAME, Holder("me", 1))
    store.release(NAME, Holder("me", 1), Position(1, 5))
    store.acquire(NAME, "me", None, 1000)
    with closing(sqlite3.connect(tmp_path / "leases.db", isolation_level=None)) as db:
        yield db


@pytest.mark.parametrize("case", FORBIDDEN)
def test_refused(db, store, case):
    sql, cause = FORBIDDEN[case]
    before = store.list("", "", 10)
    with pytest.raises(sqlite3.IntegrityError, match=cause):
        db.execute(sql)
    assert store.list("", "", 10) == before


@pytest.mark.parametrize("owner", ["me", "you"])
def test_a_released_epoch_gets_no_owner_again(db, owner):
    db.execute(UPDATE + "owner = NULL")
    with pytest.raises(sqlite3.IntegrityError, match="has one owner"):
        db.execute(UPDATE + "owner = ?", (owner,))


@pytest.mark.parametrize("sql", ALLOWED)
def test_what_a_rule_could_do_is_allowed(db, sql):
    assert db.execute(sql).rowcount == 1
