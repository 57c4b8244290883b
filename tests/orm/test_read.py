"""Reads and time limits, through SQLAlchemy."""

import asyncio

import pytest
from sqlalchemy import exc, inspect, select, text, update
from sqlalchemy.orm import Session

import tenure
from tenure.sqlalchemy import create_engine, read, read_async, run, run_async
from tests.orm.shop import Booking, book, seats

ENDLESS = "with recursive c(x) as (select 1 union all select x + 1 from c) select count(*) from c"


def change(session):
    session.get(Booking, 1).seat = "7C"


def delete(session):
    session.delete(session.get(Booking, 1))


def update_all(session):
    session.execute(update(Booking).values(seat="7C"))


def commit_a_change(session):
    change(session)
    session.commit()


@pytest.mark.spec("ORM-17")
def test_a_read_keeps_its_view_while_a_transaction_commits(fleet, shop):
    def work(session):
        before = seats(session)
        run(shop, book("12B"))
        session.commit()
        with session.begin_nested():
            matching = select(Booking.seat).where(Booking.seat.regexp_match("^12"))
            during = session.scalars(matching).all()
        session.rollback()
        return before, during, seats(session)

    run(shop, book("12A"))

    assert read(shop, work) == (["12A"],) * 3
    assert read(shop, seats) == ["12A", "12B"]


@pytest.mark.spec("ORM-17", "ORM-3")
def test_objects_from_a_read_keep_their_columns(shop):
    run(shop, book("12A"))

    assert read(shop, lambda session: session.get(Booking, 1)).seat == "12A"


@pytest.mark.spec("ORM-17")
@pytest.mark.parametrize("write", [book("7C"), change, delete, update_all, commit_a_change])
def test_a_write_in_a_read_fails_and_changes_nothing(shop, write):
    run(shop, book("12A"))

    with pytest.raises(exc.OperationalError) as raised:
        read(shop, write)

    assert raised.value.orig.sqlite_errorname == "SQLITE_READONLY"
    assert read(shop, seats) == run(shop, seats) == ["12A"]


@pytest.mark.spec("ORM-17")
def test_a_strict_read_confirms(replica, shop):
    replica.methods()
    read(shop, seats)
    assert replica.methods() == []
    read(shop, seats, strict=True)
    assert replica.methods() == ["read"]


@pytest.mark.spec("ORM-17")
def test_a_read_only_engine_holds_no_lock_and_refuses_a_write(shop):
    with Session(create_engine(shop, read_only=True)) as session:
        assert seats(session) == []
        run(shop, book("12A"))
        assert seats(session) == []
        session.commit()
        change(session)
        with pytest.raises(exc.OperationalError, match="readonly"):
            session.commit()

    assert run(shop, seats) == ["12A"]


@pytest.mark.spec("ORM-18")
@pytest.mark.parametrize("call", [run, read])
@pytest.mark.parametrize(
    "then",
    [lambda session: None, seats, change, Session.commit, Session.rollback, Session.begin_nested],
)
def test_a_time_limit_arrives_as_itself_and_expires_what_was_loaded(fleet, shop, call, then):
    loaded = []

    def work(session):
        loaded.append(session.get(Booking, 1))
        fleet.sleep(2)
        then(session)

    run(shop, book("12A"))

    with pytest.raises(tenure.TimeLimitError):
        call(shop, work, timeout=1)

    assert inspect(loaded[0]).detached
    assert inspect(loaded[0]).expired
    assert call(shop, seats) == ["12A"]


@pytest.mark.spec("ORM-18")
def test_a_retry_inserts_an_object_whose_first_run_was_too_slow(fleet, shop):
    booking = Booking(seat="12A")

    def slow(session):
        session.add(booking)
        session.flush()
        fleet.sleep(2)

    with pytest.raises(tenure.TimeLimitError):
        run(shop, slow, timeout=1)
    assert inspect(booking).transient
    run(shop, lambda session: session.add(booking))

    assert read(shop, seats) == ["12A"]


@pytest.mark.spec("ORM-18")
@pytest.mark.realtime
@pytest.mark.parametrize("call", [run_async, read_async])
def test_a_time_limit_interrupts_an_async_query(real_shop, call):
    with pytest.raises(tenure.TimeLimitError):
        asyncio.run(call(real_shop, lambda session: session.scalar(text(ENDLESS)), timeout=0.02))

    assert asyncio.run(call(real_shop, seats)) == []


@pytest.mark.spec("ORM-17")
@pytest.mark.realtime
def test_an_async_read_runs_beside_a_transaction_and_refuses_a_write(real_shop):
    async def work(session):
        before = seats(session)
        await run_async(real_shop, book("12A"))
        return before, seats(session)

    assert asyncio.run(read_async(real_shop, work)) == ([], [])
    with pytest.raises(exc.OperationalError, match="readonly"):
        asyncio.run(read_async(real_shop, change))
