"""Short forms of the operations on the usual tenant."""

import sqlite3
from contextlib import closing

from models.defaults import ACME, ALICE
from models.world import START_MS
from tenure import operations
from tenure.copies.points import position_text, to_time
from tests.copies.support import EditableLeases, flipped

IDS = ACME, ALICE
NEW_KEY = bytes(range(1, 33))


def at(seconds):
    """The time, that long into a test."""
    return to_time(START_MS + round(seconds * 1000))


def spans(replica):
    periods = operations.history(replica, *IDS).periods
    return [(position_text(p.first.position), position_text(p.last.position)) for p in periods]


def problems(replica):
    [verified] = operations.verify(replica, *IDS)
    return verified.problems


def lose_the_lease_store(fleet):
    """Replicas made from now on use a new one."""
    fleet.leases = EditableLeases(fleet.store_runtime)


def damage(folder, pattern):
    """Flip a bit of the last object in an embedded folder whose name holds this LIKE pattern."""
    with closing(sqlite3.connect(folder / "copies.db")) as db, db:
        query = "select name, data from tenure_copy where name like ? order by name desc"
        name, data = db.execute(query, (f"%{pattern}%",)).fetchone()
        db.execute("update tenure_copy set data = ? where name = ?", (flipped(data, -5), name))
    return name


def writes(replica):
    """The store methods that change something, of those called since this was last asked."""
    return set(replica.methods()) - {"identity", "now_ms", "read", "list", "get"}


def noted_damage(replica):
    """The tenants whose handles are told to heal their copies from now on."""
    names = []
    replica._replica.note_damage = lambda key: names.append(key.name)
    return names
