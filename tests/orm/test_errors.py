import subprocess
import sys
import traceback

import pytest
from sqlalchemy import exc, select, text

import tenure
from models.defaults import TTL
from tenure.sqlalchemy import create_engine, run
from tests.orm.shop import Booking, book, create_tables, seats

pytestmark = pytest.mark.spec("ORM-4")

SECRET = "passport-4711"


def all_that_shows(error):
    return "".join(traceback.format_exception(error)) + repr(error) + repr(vars(error))


def lose_the_lease(fleet):
    fleet.take_over()
    fleet.sleep(TTL)


@pytest.mark.parametrize("after_a_commit", [False, True])
def test_a_lost_lease_arrives_as_itself(fleet, shop, after_a_commit):
    def work(session):
        if after_a_commit:
            book("12A")(session)
            session.commit()
        lose_the_lease(fleet)
        book(SECRET)(session)

    with pytest.raises(tenure.LeaseLostError) as raised:
        run(shop, work)

    assert SECRET not in all_that_shows(raised.value)


def test_a_lost_lease_arrives_as_itself_through_an_engine(fleet, shop):
    with create_engine(shop).connect() as connection:
        lose_the_lease(fleet)
        with pytest.raises(tenure.LeaseLostError) as raised:
            connection.execute(text("select :secret"), {"secret": SECRET})

    assert SECRET not in all_that_shows(raised.value)
    assert raised.value.__cause__ is not raised.value


def test_an_unknown_outcome_arrives_as_itself(replica, shop):
    replica.copies.fail("put_if_absent", after=True, times=100)

    with pytest.raises(tenure.OutcomeUnknownError):
        run(shop, book("12A"))


def test_a_full_ledger_arrives_as_itself(fleet):
    small = create_tables(fleet.replica(max_ledger_bytes=1 << 20).open())

    with pytest.raises(tenure.LimitError):
        run(small, book("x" * (2 << 20)))


@pytest.mark.parametrize(
    ("work", "kind", "says"),
    [
        (book(SECRET), exc.IntegrityError, "UNIQUE constraint failed: booking.seat"),
        (book("7C", meal=SECRET), exc.StatementError, "LookupError.* refused a value"),
        (book("7C", made=SECRET), exc.StatementError, "only accepts Python datetime"),
        (
            lambda session: session.scalar(select(Booking).where(Booking.meal == SECRET)),
            exc.StatementError,
            "refused a value",
        ),
        (
            lambda session: session.execute(text("select :a, :b"), {"a": SECRET}),
            exc.StatementError,
            "required for bind parameter 'b'",
        ),
    ],
)
def test_sqlalchemy_errors_say_why_and_hold_no_parameter(shop, work, kind, says):
    run(shop, book(SECRET))

    with pytest.raises(kind, match=says) as raised:
        run(shop, work)

    assert SECRET not in all_that_shows(raised.value)
    assert run(shop, seats) == [SECRET]


def test_the_log_holds_no_parameter(shop, caplog):
    with caplog.at_level("INFO", "sqlalchemy.engine"):
        run(shop, book(SECRET))

    assert "INSERT INTO booking" in caplog.text
    assert SECRET not in caplog.text


@pytest.mark.spec("ORM-8")
@pytest.mark.realtime
def test_the_core_needs_neither_library_and_a_missing_one_names_its_extra():
    program = """
import importlib, sys
sys.modules.update(sqlalchemy=None, alembic=None)
import tenure.cli
for name in "sqlalchemy", "alembic":
    try:
        importlib.import_module(f"tenure.{name}")
    except ImportError as error:
        print(str(error).split()[-1])
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)

    assert done.stdout.split() == ["tenure[sqlalchemy]", "tenure[alembic]"], done.stderr
