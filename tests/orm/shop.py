"""A small mapped schema."""

from datetime import datetime

from sqlalchemy import Enum, ForeignKey, func, select, text
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from tenure.sqlalchemy import run


class ShopModel(DeclarativeBase):
    """The declarative base of the mapped tables."""


class Booking(ShopModel):
    """A seat, with columns that the server or an update fills in."""

    __tablename__ = "booking"
    id: Mapped[int] = mapped_column(primary_key=True)
    seat: Mapped[str] = mapped_column(unique=True)
    guest: Mapped[str | None]
    meal: Mapped[str | None] = mapped_column(Enum("fish", "rice", validate_strings=True))
    made: Mapped[datetime] = mapped_column(server_default=func.now())
    edits: Mapped[int] = mapped_column(default=0, onupdate=text("edits + 1"))


class Bag(ShopModel):
    """A row whose foreign key is checked only at commit."""

    __tablename__ = "bag"
    id: Mapped[int] = mapped_column(primary_key=True)
    booking_id: Mapped[int] = mapped_column(
        ForeignKey("booking.id", deferrable=True, initially="DEFERRED")
    )


def create_tables(tenant):
    run(tenant, lambda session: ShopModel.metadata.create_all(session.connection()))
    return tenant


def book(seat, **columns):
    def work(session):
        booking = Booking(seat=seat, **columns)
        session.add(booking)
        return booking

    return work


def seats(session):
    return session.scalars(select(Booking.seat).order_by(Booking.id)).all()
