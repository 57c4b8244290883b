"""The booking example in one process, and the retry that the manual shows."""

import inspect
import runpy
import sys
import time

import httpx
import pytest
from fastapi.testclient import TestClient

import tenure
from tenure.stores import open_copy_store
from tests.fleet import FleetLink
from tests.web.deployment import EXAMPLE, ROOT, SECRET, book, logins

pytestmark = [pytest.mark.realtime, pytest.mark.spec("WEB-12")]


@pytest.fixture
def copies(tmp_path, monkeypatch):
    store = open_copy_store(tmp_path / "copies")
    link, make = FleetLink(store, tenure.Runtime(), []), tenure.Router
    monkeypatch.setattr(tenure, "Router", lambda store, **more: make(store, copies=link, **more))
    yield link
    store.close()


@pytest.fixture
def client(tmp_path, monkeypatch, copies):
    monkeypatch.setenv("BOOKING_SECRET", SECRET)
    monkeypatch.setenv("TENURE_STORE", str(tmp_path / "data"))
    monkeypatch.syspath_prepend(EXAMPLE)
    with TestClient(runpy.run_path(str(EXAMPLE / "app.py"))["app"]) as client:
        yield log_in(client, "globe", "ann")
    del sys.modules["bookings"], sys.modules["logins"]


def log_in(client, theatre, clerk):
    client.headers["Authorization"] = f"Bearer {logins['issue'](logins['Login'](theatre, clerk))}"
    return client


def test_clerks_share_their_theatres_ledger_and_nobody_else_does(client):
    tickets = [book(log_in(client, "globe", clerk), "hamlet") for clerk in ("ann", "bob")]

    assert [(ticket["seat"], ticket["clerk"]) for ticket in tickets] == [(1, "ann"), (2, "bob")]
    assert client.get("/shows/hamlet/bookings").json() == tickets
    assert log_in(client, "rose", "ann").get("/shows/hamlet/bookings").json() == []

    client.headers["Authorization"] = client.headers["Authorization"].replace("rose", "globe")
    assert client.get("/shows/hamlet/bookings").status_code == 401


def test_a_key_is_for_one_show_and_a_show_sells_out(client, monkeypatch):
    monkeypatch.setattr(sys.modules["bookings"], "SEATS", 1)

    def status(show, key):
        return client.post(f"/shows/{show}/bookings", headers={"Idempotency-Key": key}).status_code

    asked = ("hamlet", "1"), ("hamlet", "1"), ("lear", "1"), ("hamlet", "2")
    assert [status(*request) for request in asked] == [201, 201, 422, 409]


def test_the_documented_retry_books_once_under_lost_replies(client, copies, monkeypatch):
    assert inspect.getsource(book) in (ROOT / "docs" / "web.md").read_text()
    monkeypatch.setattr(time, "sleep", lambda _: None)
    client.get("/shows/hamlet/bookings")
    statuses = []

    def lose_the_third(response):
        statuses.append(response.status_code)
        if len(statuses) == 2:
            copies.mend()
        if len(statuses) == 3:
            raise httpx.ReadError("the reply was lost")

    # The store takes the booking and its replies are lost. Then so is the service's.
    copies.fail("put_if_absent", after=True, times=100)
    client.event_hooks = {"response": [lose_the_third]}
    ticket = book(client, "hamlet")

    assert statuses == [504, 503, 201, 201]
    assert client.get("/shows/hamlet/bookings").json() == [ticket]
