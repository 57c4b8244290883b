import pickle
import sqlite3

import pytest

from tenure import FencedError, MigrationError, OutcomeUnknownError, UsageError
from tests.fleet import BOB, FENCE, book, seats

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
