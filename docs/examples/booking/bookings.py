"""One theatre's bookings. There is no tenant column: each theatre has a database of its own."""

from sqlalchemy import UniqueConstraint, func, select
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

SEATS = 50_000


class Base(DeclarativeBase):
    pass


class Booking(Base):
    __tablename__ = "booking"
    __table_args__ = (UniqueConstraint("clerk", "idempotency_key", name="once"),)

    show: Mapped[str] = mapped_column(primary_key=True)
    seat: Mapped[int] = mapped_column(primary_key=True)
    clerk: Mapped[str]
    idempotency_key: Mapped[str | None]


def book(session: Session, show: str, clerk: str, key: str) -> Booking | None:
    """The next free seat, or whatever this key booked before. `None` if the show is sold out.

    The key is stored in the booking's own transaction, so the two survive together or not at all.
    """
    if earlier := session.scalar(select(Booking).filter_by(clerk=clerk, idempotency_key=key)):
        return earlier
    # No lock is needed: a tenant runs one transaction at a time.
    taken = session.scalar(select(func.max(Booking.seat)).filter_by(show=show)) or 0
    if taken >= SEATS:
        return None
    booking = Booking(show=show, seat=taken + 1, clerk=clerk, idempotency_key=key)
    session.add(booking)
    return booking


def booked(session: Session, show: str) -> list[Booking]:
    return list(session.scalars(select(Booking).filter_by(show=show).order_by(Booking.seat)))
