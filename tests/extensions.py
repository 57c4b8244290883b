"""An application's own code for the tests of `setup` and `extensions`, and the real sqlite-vec."""

import os
import sqlite3
from contextlib import closing

import pytest

# Read now, because the tests of the command clear every TENURE_ variable.
_MUST_LOAD = bool(os.environ.get("TENURE_TEST_EXTENSIONS"))

GUESTS = """
    create table guest (name text, mirrored as (mirror(name)));
    create index by_name on guest (name collate backwards);
    insert into guest values ('b'), ('c'), ('a');
"""
IN_ORDER = "select name from guest indexed by by_name order by name collate backwards"


def own_code(db):
    db.create_collation("backwards", lambda a, b: (a < b) - (a > b))
    db.create_function("mirror", 1, lambda text: text[::-1], deterministic=True)


def other_code(db):
    """The same names, but a collation that does not match an index built with `own_code`."""
    own_code(db)
    db.create_collation("backwards", lambda a, b: (a > b) - (a < b))


def guests(db):
    return [name for (name,) in db.execute(IN_ORDER)]


def guest_file(path):
    with closing(sqlite3.connect(path)) as db:
        own_code(db)
        db.executescript(GUESTS)
    return path


def sqlite_vec_path():
    """Skips the test where sqlite-vec cannot load, or with TENURE_TEST_EXTENSIONS fails it."""
    give_up = pytest.fail if _MUST_LOAD else pytest.skip
    if not hasattr(sqlite3.Connection, "enable_load_extension"):
        give_up("this Python cannot load extensions")
    try:
        import sqlite_vec
    except ImportError:
        give_up("sqlite-vec is not installed")
    return sqlite_vec.loadable_path()
