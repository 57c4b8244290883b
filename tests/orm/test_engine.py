from contextlib import closing

import pytest
from sqlalchemy import exc, inspect, select
from sqlalchemy.orm import Session

import tenure
from models.defaults import ACME, ALICE, BOB
from tenure.sqlalchemy import create_engine, run
from tests.orm.shop import Bag, Booking, book, create_tables, seats

pytestmark = pytest.mark.spec("ORM-6")


def test_a_commit_is_acknowledged_and_the_rest_rolled_back(fleet, shop):
    with Session(create_engine(shop)) as session:
        book("12A")(session)
        session.commit()
        book("12B")(session)
        session.flush()

    assert run(fleet.take_over(), seats) == ["12A"]


def test_a_commit_that_is_not_acknowledged_says_so(replica, shop):
    replica.copies.fail("put_if_absent", times=100)

    with Session(create_engine(shop)) as session:
        book("12A")(session)
        with pytest.raises(tenure.OutcomeUnknownError):
            session.commit()


def test_a_refused_commit_releases_the_lock(shop):
    with pytest.raises(exc.IntegrityError), create_engine(shop).begin() as connection:
        connection.execute(Bag.__table__.insert(), {"booking_id": 404})

    assert run(shop, seats) == []


def test_connecting_sends_no_sql_and_a_strict_read_confirms(replica, shop):
    replica.methods()
    with create_engine(shop, strict=True).connect() as connection:
        assert connection.get_isolation_level() == "SERIALIZABLE"
        assert not connection.connection.in_transaction
        assert replica.methods() == []
        seats(connection)

    assert replica.methods() == ["read"]


def test_an_idle_engine_does_not_keep_its_tenant_from_eviction(fleet):
    replica = fleet.replica(max_open=1)
    engine = create_engine(replica.open())
    assert inspect(engine).get_table_names() == []

    replica.open(BOB)

    with pytest.raises(tenure.TenantClosedError):
        engine.connect()


def test_an_engine_that_opens_its_tenant_outlives_a_handoff(replica, shop):
    engine = create_engine(replica.open)
    with Session(engine) as session, session.begin():
        book("12A")(session)

    shop.release()

    with Session(engine) as session:
        assert seats(session) == ["12A"]


def test_a_second_connection_on_one_thread_is_an_error_and_not_a_wait(shop):
    engine = create_engine(shop)
    with engine.connect() as first, engine.connect() as second:
        seats(first)
        with pytest.raises(tenure.BusyError, match="its own"):
            seats(second)


def test_autocommit_is_refused(shop):
    with create_engine(shop).connect() as connection, pytest.raises(exc.ArgumentError):
        connection.execution_options(isolation_level="AUTOCOMMIT")


@pytest.mark.spec("ORM-7")
@pytest.mark.filterwarnings("ignore:pandas only supports")
def test_pandas_reads_and_writes(shop):
    import pandas  # slow to import, and only this test needs it

    engine = create_engine(shop)
    fares = pandas.DataFrame({"seat": ["12A", "12B"], "price": [49.5, 20.0]})
    fares.to_sql("fare", engine, index=False)

    assert pandas.read_sql("fare", engine).equals(fares)
    assert pandas.read_sql("select * from fare", engine).equals(fares)
    for autocommit in False, True:
        with closing(shop.connect(autocommit=autocommit)) as db:
            assert pandas.read_sql("select * from fare where price > ?", db, params=[0]).equals(
                fares
            )


@pytest.mark.spec("REMOTE-7", "REMOTE-8")
def test_through_a_ref_it_follows_the_tenant_and_uses_the_owners_regexp(fleet):
    def setup(db):
        db.create_function("regexp", 2, lambda pattern, text: text.startswith(pattern))

    owner, caller = (fleet.replica(listen="10.0.0.1", setup=setup) for _ in range(2))
    create_tables(owner.open())
    ref = caller.tenant(ACME, ALICE)
    engine, query = create_engine(ref), select(Booking.seat).where(Booking.seat.regexp_match("12"))
    run(ref, book("12A"))

    for seat in "12B", "13A":
        with Session(engine) as session:
            book(seat)(session)
            session.commit()
            assert session.scalars(query).all() == ["12A", "12B"]
        caller.open(request_handoff=True)
