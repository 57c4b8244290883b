import pytest

from models.defaults import BOB
from tenure import events
from tests.fleet import book, seats

pytestmark = pytest.mark.spec("ROUTE-12")


def test_a_listener_that_raises_breaks_nothing_and_is_not_quoted(fleet, caplog):
    def listener(event):
        raise KeyError("a row")

    fleet.replica(on_event=listener).open().run(book("12A"))
    fleet.world.settle()

    assert caplog.messages == [
        "on_event raised KeyError at the event acquired",
        "on_event raised KeyError at the event restored",
    ]


def test_a_listener_that_blocks_breaks_nothing(fleet, caplog, monkeypatch):
    monkeypatch.setattr(events, "MAX_WAITING_EVENTS", 3)
    replica = fleet.replica(on_event=lambda _: fleet.store_runtime.sleep(1000))
    tenant = replica.open()

    fleet.sleep(30)
    replica.open(BOB)
    assert tenant.run(seats) == []
    replica.close()

    assert fleet.world.now == 32
    assert caplog.messages == ["on_event is too slow, so events are being dropped"]


def test_an_applications_own_error_reaches_no_event(fleet, replica):
    def leak(*_):
        raise KeyError("a secret row")

    replica.runtime.wall_ms = leak
    with pytest.raises(KeyError):
        replica.open()

    fleet.world.settle()
    assert (replica.events[-1].kind, replica.events[-1].error) == ("released", None)


def test_a_stores_own_message_reaches_no_event(fleet, replica, tenant):
    def leak():
        raise OSError("password=hunter2")

    replica.copies.on("put_if_absent", leak, times=2)
    writer = fleet.start(tenant.run, book("a secret row"))

    assert replica.events[-1].kind == "flush_failed"
    told = f"{writer.error} {replica.events}"
    assert "OSError" in told
    assert "hunter2" not in told
    assert "secret" not in told
