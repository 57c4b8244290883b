"""A commit that is retried, and a Ctrl-C or the fence at the worst moments."""

import sqlite3

import pytest

from models.defaults import FENCE
from tenure import FencedError, OutcomeUnknownError, TenantClosedError
from tests.fleet import book, seats

pytestmark = pytest.mark.spec("LEDGER-5")

FOREVER = "with recursive n(i) as (select 1 union all select i + 1 from n) select max(i) from n"


def ctrl_c(*_):
    raise KeyboardInterrupt


@pytest.mark.parametrize("error", [FencedError, OutcomeUnknownError])
@pytest.mark.parametrize("then", ["rollback", "new work"])
def test_a_retried_commit_does_not_pass_for_an_acknowledgement(replica, tenant, error, then):
    db = tenant.connect()
    book("1A")(db)
    replica.runtime.skew, replica.copies.down = FENCE * (error is FencedError), True
    with pytest.raises(error):
        db.commit()
    replica.runtime.skew, replica.copies.down = 0, False

    for _ in range(2):
        with pytest.raises(error):
            db.commit()

    db.rollback() if then == "rollback" else book("2A")(db)
    db.commit()


def test_a_commit_with_nothing_open_or_still_open_may_be_retried(replica, tenant):
    db = tenant.connect()
    replica.runtime.skew = FENCE
    with pytest.raises(FencedError):
        db.commit()
    replica.runtime.skew = 0
    db.commit()

    db.executescript("""create table a (id integer primary key);
        create table b (a references a deferrable initially deferred); insert into b values (1)""")
    with pytest.raises(sqlite3.IntegrityError):
        db.commit()
    db.execute("insert into a values (1)")
    db.commit()


def test_a_ctrl_c_just_after_sqlite_commits_ends_the_handle_and_reaches_the_caller(replica, tenant):
    raw = tenant._handle.ledger.raw
    own = raw.execute_internal
    raw.execute_internal = lambda sql: ctrl_c(own(sql)) if sql == "COMMIT" else own(sql)

    with pytest.raises(KeyboardInterrupt):
        tenant.run(book("12A"))

    with pytest.raises(TenantClosedError):
        tenant.run(seats)
    assert replica.open().run(seats) == []


@pytest.mark.spec("LEDGER-3")
def test_a_script_that_reads_without_end_is_stopped_by_the_fence(replica, tenant):
    rows = []

    def seen(number):
        rows.append(number)
        replica.runtime.skew = FENCE * (number > 5)

    def work(db):
        db.create_function("seen", 1, seen)
        db.executescript(FOREVER.replace("max(i) from n", "seen(i) from n limit 999"))

    with pytest.raises(FencedError):
        tenant.run(work)
    assert len(rows) < 999
