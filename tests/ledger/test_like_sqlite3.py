"""Each scenario runs on `sqlite3` and on the guarded connection, and must come out the same."""

import sqlite3
from contextlib import closing, suppress

import pytest

from tests.ledger.helpers import FOREIGN_KEY, OopsError, add, one, throw, xs

pytestmark = pytest.mark.spec("LEDGER-8")

ALL = "select x from t order by x"


def attempt(call, *args):
    try:
        return call(*args)
    except sqlite3.Error as error:
        return type(error), getattr(error, "sqlite_errorname", None)
    except Exception as error:
        return type(error)


def state(cursor):
    return cursor.description, cursor.rowcount, cursor.arraysize, cursor.row_factory


def a_fresh_cursor(db):
    cursor = db.cursor()
    yield state(cursor), cursor.lastrowid, cursor.connection is db, iter(cursor) is cursor
    yield cursor.fetchone(), cursor.fetchmany(), cursor.fetchall(), list(cursor)
    yield cursor.setinputsizes([1]), cursor.setoutputsize(1), cursor.setoutputsize(1, 0)


def fetching(db):
    cursor = db.execute("select x, 'a' as \"b c\" from t order by x")
    yield state(cursor), cursor.fetchone(), next(cursor), cursor.fetchall(), cursor.fetchone()
    yield attempt(next, cursor), state(cursor)
    for source in ALL, "update t set x = x returning x":
        yield cursor.execute(source) is cursor, cursor.fetchmany(), cursor.fetchmany(1)
        yield cursor.fetchmany(5), cursor.fetchmany(5)
        yield cursor.execute(source).fetchmany(size=3), cursor.fetchall()
    cursor.arraysize = 2
    yield cursor.execute(ALL).fetchmany()


def writing(db):
    cursor = add(db, 10)
    yield state(cursor), cursor.lastrowid
    for sql in "update t set x = x + 100", "delete from t where x = 101", "create table u (y)":
        yield state(cursor.execute(sql)), cursor.fetchall()
    yield cursor.executemany("insert into t values (?)", ((n,) for n in range(3))) is cursor
    yield state(cursor), cursor.lastrowid, xs(db)
    yield state(db.executemany("insert into t values (:x)", [{"x": "a"}]))
    yield state(db.executemany("insert into t values (?)", []))
    yield cursor.execute("delete from t where x < 2 returning x").fetchall(), state(cursor)


def counting_changes(db):
    before = db.total_changes
    add(db, 4)
    yield db.total_changes - before
    db.execute("create table u (y)")
    db.execute("insert or ignore into t values (1)")
    yield db.total_changes - before
    db.executemany("insert into u values (?)", [(1,), (2,)])
    db.rollback()
    yield db.total_changes - before
    add(db, 5)
    yield db.total_changes - before


def parameters(db):
    yield db.execute("select ?, ?, ?, ?, ?", (None, 2**62, 1.5, "é\0", b"\0")).fetchall()
    yield db.execute("select :a, :b", {"a": 1, "b": 2}).fetchall()
    for bad in (), (1, 2), (object(),), (2**64,), 5:
        yield attempt(db.execute, "select ?", bad)
    yield attempt(db.executemany, "insert into t values (?)", 5)


def errors(db):
    for sql in "selec", "select * from u", "select 1; select 2", "insert into t values (1)", None:
        yield attempt(db.execute, sql)
    yield attempt(db.executemany, "select ?", [(1,)])
    yield attempt(db.executemany, b"select ?", []), attempt(db.executescript, b"select 1")
    yield attempt(lambda: db.execute(f"select abs({-(2**63)} + 3 - x) from t").fetchall())
    cursor = db.execute(ALL)
    yield attempt(cursor.execute, "selec"), cursor.fetchall()
    yield xs(db)


def exception_attributes(db):
    names = "Warning Error InterfaceError DatabaseError DataError OperationalError IntegrityError"
    for name in [*names.split(), "InternalError", "ProgrammingError", "NotSupportedError"]:
        yield getattr(db, name)


def nothing_to_run(db):
    for sql in "", " -- a remark", ";", "/* open":
        cursor = db.execute(sql)
        yield state(cursor), cursor.fetchall()


def a_closed_cursor(db):
    cursor = db.execute(ALL)
    cursor.close()
    cursor.close()
    yield attempt(cursor.fetchone), attempt(cursor.execute, ALL), attempt(cursor.executescript, "")
    yield attempt(cursor.executemany, "insert into t values (?)", [])
    yield db.execute("drop table t").rowcount, db.rollback()


def a_half_read_cursor(db):
    cursor = db.execute(ALL)
    yield attempt(db.execute, "drop table t")
    yield cursor.execute("drop table t").rowcount


def a_cursor_inside_its_own_statement(db):
    cursor = db.cursor()
    insert = "insert into t values (? + 10)"
    yield attempt(cursor.executemany, insert, (row for row in cursor.execute(ALL)))
    yield attempt(cursor.executemany, insert, (cursor.close() for _ in "a"))
    yield cursor.execute(ALL).fetchall()


def scripts(db):
    cursor = db.cursor()
    script = """
        create table log (line); -- one; two
        create trigger logs after insert on t begin
            insert into log values ('a;'); insert into log values (new.x);
        end;;
        /* ; */ insert into t values (4) returning x; select * from t; insert into t values (5)"""
    yield cursor.executescript(script) is cursor, cursor.fetchall()
    yield db.execute("select * from log").fetchall()
    yield attempt(db.executescript, "insert into t values (6); selec; insert into t values (7)")
    yield xs(db)


def a_script_reads_its_queries_to_the_end(db):
    seen = []
    db.create_function("see", 1, seen.append)
    db.executescript(
        "with n(i) as (select 1 union select i + 1 from n limit 250) select see(i) from n"
    )
    yield seen


def row_factories(db):
    earlier = db.cursor()
    db.row_factory = lambda cursor, row: (type(cursor) is type(earlier), cursor.description, row)
    yield db.execute(ALL).fetchall(), earlier.execute(ALL).fetchall()
    earlier.row_factory = lambda cursor, row: None
    yield list(earlier.execute(ALL)), earlier.execute(ALL).fetchmany(2)
    earlier.row_factory = slice
    yield earlier.execute(ALL).fetchone().start is earlier


def sqlite3_rows(db):
    class Mine(sqlite3.Row):
        pass

    for db.row_factory in sqlite3.Row, Mine:
        sql = """select x, 1 + 1, 'a' as "q""[r]", 2 as x, 3 as "" from t order by 1"""
        row = db.execute(sql).fetchone()
        yield type(row).__name__, row.keys(), tuple(row), row["X"], row[1:], dict(row)
        yield row == db.execute(sql).fetchone(), add(db, repr(db.row_factory)).fetchall()


def text_factories(db):
    yield db.text_factory, attempt(one, db, "select cast(x'ff' as text)")
    for db.text_factory in bytes, lambda data: data.decode("latin-1"):
        yield one(db, "select 'é'"), one(db, "update t set x = x where x = 1 returning 'é'")
    db.text_factory = bytes
    yield db.text_factory


def functions(db):
    db.create_function("twice", 1, lambda x: 2 * x)
    db.create_function("TWICE", 2, lambda x, y: 2 * (x + y))
    db.create_function("many", -1, lambda *args: len(args), deterministic=True)
    db.create_function("fails", 0, throw(OopsError))
    yield one(db, "select twice(2) + twice(1, 2) + many(1, 2, 3)")
    yield attempt(db.execute, "select fails()"), attempt(db.execute, "select twice()")
    yield attempt(db.execute, "create index i on t (twice(x))")
    yield db.execute("create index i on t (many(x))").rowcount
    db.create_function("Twice", 1, lambda x: x + x + 1)
    yield one(db, "select twice(2)")
    yield attempt(db.create_function, "bad", 1_000_000, len) is None
    yield attempt(db.create_function, 5, 1, len)
    db.create_function("lower", 1, str.lower)
    yield one(db, "select lower('É')")


class Total:
    def __init__(self):
        self.total = 0

    def step(self, x):
        self.total += x

    def inverse(self, x):
        self.total -= x

    def value(self):
        return self.total

    finalize = value


def aggregates(db):
    db.create_aggregate("whole", 1, Total)
    db.create_window_function("moving", 1, Total)
    window = "select {}(x) over (order by x rows 1 preceding) from t"
    yield one(db, "select whole(x) from t"), db.execute(window.format("moving")).fetchall()
    yield attempt(db.execute, window.format("whole"))
    db.create_window_function("moving", 1, None)
    yield attempt(db.execute, window.format("moving"))


def collations(db):
    sql = "select cast(x as text) from t order by 1 collate backwards"
    db.create_collation("backwards", lambda a, b: (a < b) - (a > b))
    yield db.execute(sql).fetchall()
    db.create_collation("backwards", None)
    yield attempt(db.execute, sql), attempt(db.create_collation, "bad", 5)


def with_blocks(db):
    with db as entered:
        add(db, 4)
    with suppress(OopsError), db:
        add(db, 5)
        raise OopsError
    yield entered is db, xs(db)


def savepoints(db):
    add(db, 4)
    db.execute("savepoint a")
    add(db, 5)
    db.execute("rollback transaction to a")
    add(db, 6)
    db.execute("release a")
    yield xs(db), db.in_transaction, attempt(db.execute, "release a")


def extensions(db):
    db.executescript("""
        create virtual table notes using fts5(body);
        insert into notes values ('red fox'), ('lazy dog');
        insert into notes (notes) values ('optimize');
        create virtual table boxes using rtree(id, low, high);
        insert into boxes values (1, 0, 5), (2, 4, 9);
        analyze;
    """)
    yield db.execute(
        "select highlight(notes, 0, '[', ']') from notes('fox') order by rank"
    ).fetchall()
    yield one(db, "select id from boxes where low <= 7 and high >= 7")
    yield one(
        db, "select json_group_array(json_extract(value, '$.a')) from json_each(?)", '[{"a":1}]'
    )
    yield db.execute("select name from pragma_table_info('t')").fetchall()
    yield one(db, "pragma integrity_check")


def commits_and_rollbacks(db):
    yield db.in_transaction, db.isolation_level, db.commit(), db.rollback()
    for end in db.commit, db.rollback, lambda: db.execute("END"), lambda: db.execute("rollback;"):
        add(db, len(xs(db)) + 1)
        yield db.in_transaction
        end()
        yield db.in_transaction, xs(db)
    db.commit()
    db.execute("begin immediate")
    yield db.in_transaction, attempt(db.execute, "begin")[0]


def a_failed_commit(db):
    db.executescript(FOREIGN_KEY)
    db.commit()
    db.execute("insert into child values (1)")
    yield attempt(db.commit), db.in_transaction
    db.execute("insert into parent values (1)")
    yield db.commit(), db.in_transaction
    with pytest.raises(sqlite3.IntegrityError), db:
        db.execute("insert into child values (2)")
    yield db.in_transaction, one(db, "select count(*) from child")


def a_loop_that_commits(db):
    db.execute("create table u (y)")
    db.text_factory = bytes
    for row in db.execute("select x, 'a' from t"):
        db.execute("insert into u values (?)", row[:1])
        db.commit()
        yield row
    yield db.execute("select * from u").fetchall()


def a_read_that_fails_after_a_commit(db):
    cursor = db.execute("select x, cast(iif(x = 2, x'ff', 'a') as text) from t")
    db.execute("create table u (y)")
    yield db.commit(), cursor.fetchone(), attempt(cursor.fetchone)


def a_closed_connection(db):
    cursor = db.execute(ALL)
    yield db.close(), db.close()
    for call in db.cursor, db.commit, db.__enter__, cursor.fetchone, lambda: db.execute(ALL):
        yield attempt(call)
    yield attempt(db.execute, "")


def a_function_on_a_closed_connection(db):
    yield db.close(), attempt(db.create_function, "f", 1, len)


EITHER_WAY = [
    *(a_fresh_cursor, fetching, writing, counting_changes, parameters, errors, nothing_to_run),
    *(exception_attributes, a_closed_cursor, a_half_read_cursor, a_cursor_inside_its_own_statement),
    *(scripts, row_factories, sqlite3_rows, text_factories, functions, aggregates, collations),
    *(with_blocks, savepoints, extensions, a_script_reads_its_queries_to_the_end),
]
OUTSIDE_A_BLOCK = [
    *(commits_and_rollbacks, a_failed_commit, a_loop_that_commits),
    *(a_read_that_fails_after_a_commit, a_closed_connection, a_function_on_a_closed_connection),
]


def on_sqlite3(scenario):
    with closing(sqlite3.connect(":memory:")) as db:
        db.executescript("""
            pragma foreign_keys = on;
            create table t (x unique);
            insert into t values (1), (2), (3);
        """)
        return list(scenario(db))


@pytest.mark.parametrize("scenario", EITHER_WAY)
def test_in_a_block(tenant, scenario):
    assert tenant.run(lambda db: list(scenario(db))) == on_sqlite3(scenario)


@pytest.mark.parametrize("scenario", EITHER_WAY + OUTSIDE_A_BLOCK)
def test_on_a_connection(db, scenario):
    assert list(scenario(db)) == on_sqlite3(scenario)


def test_a_size_below_one_fetches_every_row(db):
    assert len(db.execute(ALL).fetchmany(0)) == len(db.execute(ALL).fetchmany(-1)) == 3


def test_every_public_name_of_sqlite3_is_there(db):
    with closing(sqlite3.connect(":memory:")) as real:
        for ours, theirs in (db, real), (db.cursor(), real.cursor()):
            assert {name for name in dir(theirs) if name[0] != "_"} <= set(dir(ours))
