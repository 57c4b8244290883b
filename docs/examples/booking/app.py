"""The service. Any worker takes any request, and the middleware runs it at the theatre's owner."""

import os
from pathlib import Path
from typing import Annotated

import bookings
import logins
from fastapi import Depends, FastAPI, Header, HTTPException, Request
from fastapi.datastructures import Headers
from pydantic import BaseModel

import tenure
from tenure.alembic import load_migrations
from tenure.asgi import TenantMiddleware
from tenure.sqlalchemy import read_async, run_async

ORGANIZATION = "box-office"
TENANT_ID_KEY = logins.derive_key("tenant ids")


def make_router() -> tenure.Router:
    return tenure.Router(
        os.environ.get("TENURE_STORE", "data"),
        ttl=float(os.environ.get("BOOKING_TTL", 10)),
        migrations=load_migrations(Path(__file__).with_name("migrations")),
    )


def resolve(scope) -> tuple[str, str] | None:
    """The theatre names the tenant, not the clerk, so its clerks all share one ledger."""
    login = logins.verify(Headers(scope=scope).get("authorization", ""))
    return login and (ORGANIZATION, tenure.tenant_id(TENANT_ID_KEY, logins.ISSUER, login.theatre))


async def logged_in(authorization: Annotated[str, Header()] = "") -> logins.Login:
    if login := logins.verify(authorization):
        return login
    raise HTTPException(401, "Log in first.", {"WWW-Authenticate": "Bearer"})


class Ticket(BaseModel):
    show: str
    seat: int
    clerk: str


app = FastAPI()
app.add_middleware(TenantMiddleware, router=make_router, resolve=resolve)


@app.post("/shows/{show}/bookings", status_code=201, response_model=Ticket)
async def book(
    request: Request,
    show: str,
    login: Annotated[logins.Login, Depends(logged_in)],
    idempotency_key: Annotated[str, Header(min_length=1, max_length=64)],
):
    booking = await run_async(
        request.state.tenant,
        lambda session: bookings.book(session, show, login.clerk, idempotency_key),
    )
    if booking is None:
        raise HTTPException(409, "The show is sold out.")
    if booking.show != show:
        raise HTTPException(422, "That idempotency key was used for another show.")
    return booking


@app.get("/shows/{show}/bookings", response_model=list[Ticket], dependencies=[Depends(logged_in)])
async def booked(request: Request, show: str):
    return await read_async(request.state.tenant, lambda session: bookings.booked(session, show))
