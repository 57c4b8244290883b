"""Metrics, and events in the log."""

import logging

import pytest
from prometheus_client import CollectorRegistry, generate_latest

from models.defaults import ACME, ALICE, BOB
from tenure import OutcomeUnknownError
from tenure.metrics import RouterCollector
from tests.copies.support import SNAPSHOT, flip, serve
from tests.fleet import NAME, book

pytestmark = pytest.mark.spec("OPS-16")


def watch(replica):
    registry = CollectorRegistry()
    registry.register(RouterCollector(replica))
    return registry, lambda name: registry.get_sample_value(f"tenure_{name}")


def test_times_are_measured_with_no_label_for_a_tenant(fleet):
    replica = fleet.replica(rpo=30)
    registry, value = watch(replica)
    replica.copies.on("list", lambda: replica.runtime.sleep(1.5))
    replica.copies.on("put_if_absent", lambda: replica.runtime.sleep(2), naming="segment", times=2)
    tenant = replica.open()
    replica.open(BOB)

    tenant.run(book("1A"))
    fleet.sleep(1)
    tenant.run(book("2B"))
    assert value("oldest_unflushed_commit_age_seconds") == 1
    fleet.sleep(3)

    assert (value("open_tenants"), value("oldest_unflushed_commit_age_seconds")) == (2, 0)
    for name, total in ("restore", 1.5), ("flush", 2 + 2), ("commit", 2 + 3):
        assert (value(f"{name}_seconds_count"), value(f"{name}_seconds_sum")) == (2, total)
    assert ACME not in generate_latest(registry).decode()


def test_failures_and_lost_leases_are_counted(fleet, replica, tenant):
    _, value = watch(replica)
    replica.leases.fail("renew")
    fleet.sleep(5)
    assert (value("renewal_failures_total"), value("lost_leases_total")) == (1, 0)

    fleet.take_over()
    with pytest.raises(OutcomeUnknownError):
        tenant.run(book("1A"))

    names = "lost_leases_total", "flush_failures_total", "open_tenants"
    assert [value(name) for name in names] == [1, 1, 0]


def test_events_go_to_the_log_with_no_listener(fleet, caplog):
    serve(fleet, "1A", SNAPSHOT)
    damaged = flip(fleet, "1/snapshot-1")
    caplog.set_level(logging.INFO, "tenure.events")

    with fleet.replica(on_event=None) as replica:
        replica.open()
        replica.leases.fail("renew")
        fleet.sleep(5)

    assert [(record.levelname, record.event.kind) for record in caplog.records] == [
        ("INFO", "acquired"),
        ("WARNING", "restored"),
        ("WARNING", "renew_failed"),
        ("INFO", "released"),
    ]
    assert caplog.messages[1] == f"restored {NAME} in epoch 2: passed over {damaged}"


def test_a_handler_that_blocks_and_raises_delays_no_tenant(fleet, replica, caplog, monkeypatch):
    def handle(record):
        fleet.store_runtime.sleep(30)
        raise OSError

    caplog.set_level(logging.DEBUG, "tenure.events")
    monkeypatch.setattr(logging.getLogger("tenure.events"), "handle", handle)

    replica.open_tenant(ACME, ALICE).run(book("1A"))
    assert fleet.world.now == 0
    fleet.sleep(31)

    assert fleet.heard(replica) == ["acquired"]
    assert replica.open().epoch == 1
