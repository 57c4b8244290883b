"""`PRAGMA foreign_keys` takes effect as in SQLite's shell, or what depends on it is refused."""

import sqlite3
from contextlib import closing, suppress

import pytest

from tenure.ledger.authorizer import SESSION_PRAGMAS
from tests.ledger.helpers import FOREIGN_KEY, OopsError, add, one, xs

pytestmark = pytest.mark.spec("LEDGER-11")

OFF, ON = "pragma foreign_keys = off", "pragma foreign_keys = on"
FAMILY = """
    create table show (id integer primary key);
    create table seat (show references show on delete cascade);
    insert into show values (1);
    insert into seat values (1), (1);
"""
REBUILD = f"""
    pragma defer_foreign_keys = on;
    {OFF};
    create table new (id integer primary key, title);
    insert into new (id) select id from show;
    drop table show;
    alter table new rename to show;
    pragma foreign_key_check;
    {ON};
    pragma defer_foreign_keys = off;
    create index titles on show (title);
"""


def keys(db):
    return one(db, "pragma foreign_keys")


def children(db):
    return one(db, "select count(*) from seat")


def too_late():
    return pytest.raises(sqlite3.NotSupportedError, match="foreign_keys came after a write")


@pytest.fixture
def tenant(tenant):
    """`t` is a parent."""
    tenant.run(lambda db: db.execute("create table Kid (x references T (x))"))
    return tenant


@pytest.mark.spec("LEDGER-8")
def test_the_router_sets_the_default(fleet):
    assert fleet.replica(foreign_keys=False).open().run(keys) == 0


def test_a_block_may_turn_them_off_first(tenant):
    with tenant.transaction() as db:
        db.execute(OFF)
        db.executescript(f"{FOREIGN_KEY} insert into child values (1)")
    assert tenant.run(lambda db: db.execute("pragma foreign_key_check").fetchall())


def test_begin_may_follow_the_pragma(db):
    db.executescript(f"{OFF}; begin; commit;")
    assert keys(db) == 0


def test_a_rebuild_in_a_block_keeps_the_children(fleet, tenant):
    tenant.run(lambda db: db.executescript(FAMILY))
    tenant.run(lambda db: db.executescript(REBUILD))
    assert fleet.take_over().run(children) == 2


@pytest.mark.parametrize("autocommit", [False, True])
def test_a_rebuild_on_a_connection_keeps_the_children_and_ends_with_keys_on(tenant, autocommit):
    tenant.run(lambda db: db.executescript(FAMILY))
    with closing(tenant.connect(autocommit=autocommit)) as db:
        db.executescript(REBUILD)
        db.commit()
        assert (children(db), keys(db)) == (2, 1)


def test_migrations_run_with_keys_off_whatever_their_scripts_say(fleet):
    steps = [FAMILY, REBUILD + "insert into show (id) values (2);", REBUILD.replace("titles", "i")]
    assert fleet.replica(migrations=steps).open().run(children) == 2


def test_after_reads_it_takes_effect_and_the_transaction_goes_on(tenant, db):
    cursor = db.execute("select x from t order by x")
    db.executescript(f"pragma user_version; {OFF}")
    assert (keys(db), one(db, "pragma defer_foreign_keys")) == (0, 0)
    db.executescript(f"pragma defer_foreign_keys = on; {ON}")
    assert (keys(db), one(db, "pragma defer_foreign_keys")) == (1, 1)
    assert cursor.fetchall() == [(1,), (2,), (3,)]
    add(db, 4)
    db.rollback()
    assert tenant.run(xs) == [1, 2, 3]


def test_inside_with_it_takes_effect_and_the_savepoints_stand(tenant):
    with tenant.transaction() as db, db:
        with suppress(OopsError), db:
            db.execute(OFF)
            add(db, 4)
            raise OopsError
        add(db, 5)
        assert keys(db) == 0
    assert tenant.run(xs) == [1, 2, 3, 5]


@pytest.mark.parametrize(
    "sql",
    [
        *("insert into t values (5)", "replace into t values (5)", "update t set x = -x"),
        *("/**/ delete from t returning x", "with a as (select 1) delete from t"),
        *("drop table t", "alter table t rename to u", "insert into kid values (1)"),
    ],
)
def test_after_a_write_what_depends_on_it_is_refused(db, sql):
    add(db, 4)
    db.execute(OFF)
    assert keys(db) == 1
    with too_late():
        db.execute(sql)
    assert xs(db) == [1, 2, 3, 4]


def test_a_cached_statement_and_a_new_or_temporary_key_are_refused_too(db):
    add(db, 4)
    db.execute(OFF)
    with too_late():
        add(db, 5)
    for kind in "", "temp":
        db.execute(f"create {kind} table own{kind} (id primary key, up references own{kind})")
        with too_late():
            db.execute(f"delete from own{kind}")


def test_what_no_foreign_key_concerns_goes_through_and_other_refusals_stand(db):
    db.executescript(f"create table log (x); {OFF}")
    db.text_factory = bytes

    rows = db.execute("insert into log select 'a' from t limit 1 returning x").fetchall()

    assert rows == [(b"a",)]
    with pytest.raises(sqlite3.NotSupportedError, match="ATTACH"):
        db.execute("attach '' as other")


def test_the_refusals_end_with_the_transaction(db):
    db.executescript(f"create table log (x); {OFF}; insert into log values (1)")
    db.commit()

    assert db.execute("explain delete from t").fetchall()


def test_executemany_counts_as_a_write_and_is_refused_as_one(db):
    db.executemany("insert into t values (?)", [])
    db.execute(OFF)
    with too_late():
        db.executemany("insert into t values (?)", [(4,)])


@pytest.mark.parametrize("write", ["create table u (y)", "pragma user_version = 7"])
def test_a_write_that_changes_no_row_is_kept(db, write):
    db.executescript(f"{write}; {OFF}")
    assert one(db, "pragma user_version") == 7 or one(db, "select count(*) from u") == 0
    with too_late():
        add(db, 4)


def test_a_select_that_writes_is_kept(db):
    db.execute("create virtual table words using fts4")
    for word in "ab":
        db.execute("insert into words values (?)", (word,))
        db.commit()
    db.executescript(f"select optimize(words) from words limit 1; {OFF}")
    assert one(db, "select count(*) from words_segdir") == 1


@pytest.mark.parametrize("end", ["commit", "rollback"])
def test_after_a_write_it_takes_effect_when_the_transaction_ends(tenant, db, end):
    add(db, 4)
    db.execute(OFF)
    getattr(db, end)()
    assert tenant.run(keys) == 1
    add(db, 5)
    assert keys(db) == 0


def test_a_block_that_starts_over_has_the_new_setting(tenant):
    with tenant.transaction() as db:
        add(db, 4)
        db.execute(OFF)
        db.rollback()
        assert keys(db) == 0
        db.execute(ON)
        db.rollback()
        assert keys(db) == 1


@pytest.mark.parametrize("script", [ON, "pragma foreign_keys('yes')", f"{OFF}; {ON}"])
def test_one_that_changes_nothing_refuses_nothing(db, script):
    add(db, 4)
    db.executescript(script)
    add(db, 5)


@pytest.mark.parametrize("start", ["begin", "savepoint a", "savepoint a; savepoint A; release a"])
def test_inside_the_caller_s_own_transaction_it_does_nothing_as_in_sqlite(db, start):
    db.executescript(f"{start}; {OFF}")
    add(db, 4)
    db.commit()
    assert keys(db) == 1


@pytest.mark.parametrize(
    ("script", "after"),
    [
        ("savepoint a; release a", 0),
        ("savepoint a; savepoint b; RELEASE A /* b */", 0),
        ('savepoint a; savepoint "B B"; release savepoint [b b]', 1),
        ("savepoint a; rollback to a", 1),
        ("savepoint a; savepoint b; rollback to a; release a", 0),
        ("savepoint a; savepoint b; release b", 1),
        ("savepoint a; savepoint b; savepoint a; rollback to b; release a", 0),
    ],
)
def test_the_caller_s_transaction_ends_with_its_outermost_savepoint(db, script, after):
    db.executescript(f"{script}; {OFF}")
    assert keys(db) == after


def test_every_other_setting_takes_effect_after_a_write(db):
    add(db, 4)
    for name in SESSION_PRAGMAS - {"foreign_keys"}:
        before = one(db, f"pragma {name}")
        db.execute(f"pragma {name} = {int(not before)}")
        assert one(db, f"pragma {name}") == int(not before)
        db.execute(f"pragma {name} = {before}")
