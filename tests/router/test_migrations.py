import logging
import pickle
import sqlite3
import tracemalloc

import pytest

from models.defaults import BOB, FENCE
from tenure import FencedError, MigrationError, OutcomeUnknownError, UsageError
from tests.fleet import NAME, book, seats

pytestmark = pytest.mark.spec("ROUTE-15")

FAMILY = """
    create table parent (id integer primary key);
    create table child (parent references parent on delete cascade);
    insert into parent values (1); insert into child values (1);
"""


def one(sql):
    return lambda db: db.execute(sql).fetchone()[0]


def visit(fleet, migrations, work=seats, **settings):
    with fleet.replica(migrations=migrations, **settings) as replica:
        return replica.open().run(work)


def test_an_open_applies_the_missing_steps_in_order(fleet):
    steps = [book("A"), "insert into booking values ('B'); insert into booking values ('C')"]

    assert visit(fleet, steps[:1]) == ["A"]
    assert visit(fleet, (*steps, book("D"))) == list("ABCD")
    assert visit(fleet, [], one("pragma user_version")) == 3


@pytest.mark.parametrize("known", [1, 2])
def test_a_ledger_that_is_current_or_newer_opens_as_it_is(fleet, known):
    visit(fleet, [book("A"), book("B")])

    assert visit(fleet, [pytest.fail] * known, one("pragma user_version")) == 2
    assert len([name for name in fleet.objects() if "segment" in name]) == 1


def test_an_up_to_date_open_costs_no_store_call(fleet):
    visit(fleet, [book("A")])
    replica = fleet.replica(migrations=[book("A")])

    replica.open()

    assert "read" not in replica.methods()


def test_rebuilding_a_table_keeps_its_childrens_rows(fleet):
    rebuild = """
        create table new (id integer primary key, name); insert into new (id) select id from parent;
        drop table parent; alter table new rename to parent;
    """

    assert visit(fleet, [FAMILY, rebuild], one("select count(*) from child")) == 1
    assert visit(fleet, [FAMILY, rebuild], one("pragma foreign_keys")) == 1


def test_a_step_cannot_turn_foreign_keys_on_for_the_rest(fleet):
    on = "pragma foreign_keys = on;"
    steps = [on, f"{on} drop table parent; create table parent (id integer primary key)"]
    steps.append("insert into parent values (1)")
    visit(fleet, [FAMILY])

    assert visit(fleet, [FAMILY, *steps], one("select count(*) from child")) == 1


NEVER_RAN = "it returned a generator or an awaitable, which would never run"


class Awaitable:
    def __await__(self):
        yield


def raises(db):
    raise KeyError("a row")


def lazy(db):
    yield


def orphan(db):
    db.row_factory = lambda *_: None
    db.execute("delete from parent")


@pytest.mark.parametrize(
    ("step", "number", "told"),
    [
        ("drop table missing", 3, "migration 3 failed: no such table: missing"),
        ("rollback", 3, "migration 3 failed: no such savepoint: not_rolled_back"),
        (lazy, 3, f"migration 3 (lazy) failed: {NEVER_RAN}"),
        (lambda db: Awaitable(), 3, f"migration 3 (<lambda>) failed: {NEVER_RAN}"),
        (raises, 3, "migration 3 (raises) failed: KeyError"),
        (orphan, 4, "migration 4 left a foreign key of table 'child' broken"),
    ],
)
def test_a_failed_step_is_named_changes_nothing_and_gives_the_lease_back(fleet, step, number, told):
    visit(fleet, [FAMILY])
    replica = fleet.replica(migrations=[FAMILY, book("A"), step, book("B")], max_open=1)

    with pytest.raises(MigrationError) as raised:
        replica.open()

    assert str(raised.value) == f"{told}; nothing was changed"
    assert pickle.loads(pickle.dumps(raised.value)).step == number
    assert (fleet.row().owner, fleet.live_ledgers()) == (None, [])
    assert fleet.heard(replica) == ["acquired", "restored", "released"]
    assert visit(fleet, [], lambda db: (seats(db), one("pragma user_version")(db))) == ([], 1)
    with pytest.raises(MigrationError):
        replica.open(BOB)


# Sale 7, one part and one stray are orphans, and `code` is no key of `shop`.
FLAWED = """
    create table shop (id integer primary key, code, tag unique);
    create table basket (shop references shop);
    create table sale (shop references shop, buyer references shop);
    create table label (code references shop (code), tag references shop (tag));
    create table [a "kit"] ([x"] text, y text, primary key (y collate nocase, [x"]));
    create table part (
        id primary key, [y"], x, foreign key ([y"], x) references [a "kit"]
    ) without rowid;
    create table stray (owner references nowhere (id));
    insert into shop values (1, 'a', 'a'), (2, 'b', 'b');
    insert into sale (rowid, shop, buyer) values (5, 1, null), (9, 7, 2);
    insert into label values ('a', 'a');
    insert into [a "kit"] values ('1', 'y');
    insert into part values (1, 'y', '1'), (2, 'lost', '1');
    insert into stray values (3);
"""
REBUILD = "create table new {1}; insert into new select * from {0}; drop table {0};"
REBUILD += "alter table new rename to {0};"
TABLES = one("select group_concat(name) from sqlite_master where name like 'tenure%'")


def careless(db):
    db.execute("create temp table sale (other)")
    db.execute("create temp table shop (other)")
    db.text_factory = bytes


@pytest.mark.spec("ORM-15")
@pytest.mark.parametrize(
    "step",
    [
        "create table unrelated (x)",
        careless,
        "alter table sale rename to deal; alter table shop rename to store",
        "alter table sale rename shop to seller; alter table label rename to sticker",
        "alter table sale rename to archive; create table sale (shop references shop)",
        REBUILD.format("sale", "(shop text references shop, buyer references shop)"),
        REBUILD.format("sale", "(shop primary key references shop, buyer) without rowid"),
        REBUILD.format("part", '(id, y, x, foreign key (y, x) references [a "kit"])'),
        "delete from sale; drop table label; delete from part",
        "insert into sale values ('2', null); insert into label values ('b', 'b')",
        "insert into part values (3, 'Y', 1), (4, 'lost', null), (5, null, 'lost')",
        "create unique index mended on shop (code)",
    ],
)
def test_old_flaws_fail_no_migration(fleet, step):
    visit(fleet, [FLAWED], foreign_keys=False)

    assert visit(fleet, [FLAWED, step], one("pragma user_version")) == 2
    assert visit(fleet, [], TABLES) is None


@pytest.mark.spec("ORM-15")
@pytest.mark.parametrize(
    ("step", "table"),
    [
        ("insert into sale values (8, null)", "sale"),
        ("insert into sale values (7, null)", "sale"),
        ("delete from shop where id = 2", "sale"),
        ("update sale set shop = 8 where shop = 7", "sale"),
        ("update sale set shop = null, buyer = 7 where shop = 7", "sale"),
        ("delete from sale; insert into stray values (7)", "stray"),
        ("alter table sale rename to deal; insert into deal values (7, null)", "deal"),
        ("create table copy (shop references shop); insert into copy values (7)", "copy"),
        ("update part set x = '2' where id = 2", "part"),
        ("delete from part where id = 2; update part set x = '2'", "part"),
        ('drop table [a "kit"]', "part"),
        ("update label set tag = 'z'", "label"),
        ("alter table label add other references shop (code)", "label"),
        ("create table fresh (x references sale)", "fresh"),
        ("update label set code = 'z'; create unique index mended on shop (code)", "label"),
        (REBUILD.format("shop", "(id integer primary key, code unique, tag)"), "label"),
    ],
)
def test_a_new_flaw_fails_it_even_among_old_ones(fleet, step, table):
    visit(fleet, [FLAWED], foreign_keys=False)

    with pytest.raises(MigrationError, match=f"^migration 2 left a foreign key of table '{table}'"):
        visit(fleet, [FLAWED, step])


@pytest.mark.spec("ORM-15")
def test_old_orphans_are_not_held_in_memory(fleet):
    many = """with recursive n(i) as (select 10 union all select i + 1 from n limit 5000)
        insert into child select i from n"""
    visit(fleet, [FAMILY, many], foreign_keys=False)
    held = []

    def measure(_):
        held.append(tracemalloc.take_snapshot().filter_traces([mine]))
        tracemalloc.stop()

    mine = tracemalloc.Filter(True, "*/migrations.py")
    tracemalloc.start()
    try:
        visit(fleet, [FAMILY, many, measure])
    finally:
        tracemalloc.stop()

    assert len(held[0].traces) < 500


@pytest.mark.spec("ORM-15")
def test_a_check_that_cannot_run_is_a_failed_migration(fleet):
    with pytest.raises(MigrationError) as raised:
        visit(fleet, [FAMILY, "create table pragma_foreign_key_list (x)"])

    assert str(raised.value).startswith("migration 2 could not have its foreign keys checked: ")
    assert "pragma_foreign_key_list" in str(raised.value)


@pytest.mark.spec("ORM-16")
@pytest.mark.parametrize(("version", "warned"), [(102, False), (103, True), (10200, True)])
def test_a_ledger_far_past_the_list_opens_with_a_warning(fleet, caplog, version, warned):
    visit(fleet, [], lambda db: db.execute(f"pragma user_version = {version}"))

    assert visit(fleet, [pytest.fail] * 2, one("pragma user_version")) == version

    told = (
        f"{NAME} is not migrated: its user_version is {version}, far past the last step, 2;"
        " if another program set it, set it to the number of steps that the ledger has had"
    )
    assert caplog.record_tuples == [("tenure", logging.WARNING, told)] * warned


def test_without_foreign_keys_they_are_not_checked(fleet):
    assert visit(fleet, [FAMILY, orphan], foreign_keys=False) == []


def test_a_script_cannot_commit_half_of_a_migration(fleet):
    with pytest.raises(MigrationError) as raised:
        visit(fleet, [book("A"), "commit"])

    assert isinstance(raised.value.__cause__, sqlite3.ProgrammingError)
    assert visit(fleet, []) == []


def test_a_negative_version_is_refused(fleet):
    visit(fleet, [], lambda db: db.execute("pragma user_version = -1"))

    with pytest.raises(MigrationError, match="negative"):
        visit(fleet, [book("A")])


def test_tenures_own_errors_stay_themselves(fleet):
    def outlast(db):
        replica.runtime.skew += FENCE
        seats(db)

    replica = fleet.replica(migrations=[outlast])
    with pytest.raises(FencedError):
        replica.open()

    replica = fleet.replica(migrations=[book("A")])
    replica.copies.fail("put_if_absent", naming="segment", times=100)
    with pytest.raises(OutcomeUnknownError):
        replica.open()
    assert (fleet.row().owner, fleet.live_ledgers()) == (None, [])


async def coroutine(db): ...


@pytest.mark.parametrize("migrations", ["select 1", [None], ["", coroutine], {"select 1"}])
def test_what_is_not_a_list_of_steps_is_refused(fleet, migrations):
    with pytest.raises(UsageError, match=r"^migrations must"):
        fleet.replica(migrations=migrations)
