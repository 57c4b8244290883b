"""Deleting many objects: in which order, how many at once, and who waits."""

import pytest

from models.defaults import ACME, ALICE, BOB, KEY
from tenure import StoreUnavailableError, TenantClosedError
from tenure.copies import garbage, names, plan
from tenure.copies.garbage import Collector
from tenure.copies.objects import TenantObjects
from tenure.copies.sealed import SealedObjects
from tenure.ids import TenantKey
from tenure.lease.rules import Position
from tests.copies.support import PREFIX, SNAPSHOT, UnorderedCopies, serve, short, stored
from tests.fleet import FleetLink, collect

pytestmark = pytest.mark.spec("COPY-28")


class BulkCopies(UnorderedCopies):
    def __init__(self):
        super().__init__()
        self.batches = []

    def delete_many(self, names):
        self.batches.append(list(names))


def segments(count):
    return [names.parse(names.segment_name(Position(1, 2 + n))) for n in range(count)]


def objects_of(store, tenant_id=ALICE):
    return TenantObjects(store, TenantKey(ACME, tenant_id))


@pytest.fixture
def collector(replica):
    collector = Collector(replica.runtime)
    yield collector
    collector.close()


@pytest.fixture
def slow(replica):
    """Each delete takes a second."""
    replica.copies.on("delete", lambda: replica.runtime.sleep(1), times=10_000)
    return objects_of(replica.copies)


def test_each_stage_leaves_nothing_that_looks_like_damage():
    one, two = Position(1, 1), Position(2, 1)
    snapshot = names.snapshot_name(one, 0)
    stages = [
        [names.base_name(1), names.base_name(2)],
        [snapshot, names.snapshot_name(two, 0)],
        [names.chunk_name(snapshot, 0)],
        [f"e{1:016}/merge-{1:016}-{0:016}-{0:016}-{0:016}"],
        [names.pack_name(Position(1, 3), 1), names.segment_name(one)],
        [names.segment_name(two)],
        [names.pack_name(Position(1, 5), 4), names.pack_name(Position(2, 3), 2)],
        [names.segment_name(Position(1, 2)), names.segment_name(Position(2, 2))],
        [names.chunk_name(names.segment_name(one), 0)],
        [names.marker_name(1, "0" * 32)],
    ]
    doomed = [names.parse(name) for stage in reversed(stages) for name in reversed(stage)]

    assert list(plan.in_stages(doomed)) == stages


def test_a_store_that_can_gets_batches(collector):
    store, doomed = BulkCopies(), segments(1001)

    collector.delete(objects_of(store), doomed)

    whole = [PREFIX + copy.name for copy in doomed]
    assert store.batches == [whole[:1000], whole[1000:]]


def test_a_batchs_failure_is_the_stores(collector):
    store = BulkCopies()
    store.batches = None

    with pytest.raises(StoreUnavailableError):
        collector.delete(objects_of(store), segments(1))


def test_a_wrapper_that_forwards_unknown_methods_is_not_bypassed(replica, collector):
    link = FleetLink(BulkCopies(), replica.runtime, replica.calls)

    collector.delete(objects_of(link), segments(2))

    assert replica.methods() == ["delete", "delete"]


@pytest.mark.parametrize(("count", "seconds"), [(16, 16), (128, 16), (129, 17)])
def test_any_other_gets_them_in_parallel(fleet, replica, collector, slow, count, seconds):
    collector.delete(slow, segments(count))

    assert (fleet.world.now, len(set(replica.calls))) == (seconds, count)


def test_one_tenants_deletions_wait_for_each_other_and_for_nobody_else(
    fleet, replica, collector, slow
):
    for objects in slow, slow, objects_of(replica.copies, BOB):
        collector.delete_later(objects, segments(128), pytest.fail, is_all=False)

    fleet.sleep(15.5)
    assert len(replica.calls) == 256
    collector.wait(100)
    assert (fleet.world.now, len(replica.calls), collector._pending) == (32, 384, {})


def test_a_failure_is_reported_and_ends_the_later_stages(replica, collector):
    failures, base = [], names.parse(names.base_name(1))
    replica.copies.fail("delete")

    collector.delete_later(
        objects_of(replica.copies), [*segments(1), base], failures.append, is_all=False
    )
    collector.wait(1)

    assert ([*map(type, failures)], replica.methods()) == ([StoreUnavailableError], ["delete"])


def test_past_the_bound_deletions_are_left(fleet, replica, collector, slow, monkeypatch):
    monkeypatch.setattr(garbage, "MAX_WAITING", 2)
    for _ in range(3):
        collector.delete_later(slow, segments(1), pytest.fail, is_all=False)

    collector.wait(100)

    assert len(replica.calls) == 2


def test_a_close_gives_them_a_second_in_all_and_then_stops_them(fleet, replica, collector, slow):
    failures = []
    fleet.sleep(5)
    for _ in range(3):
        collector.delete_later(slow, segments(2), failures.append, is_all=False)

    collector.close()

    assert fleet.world.now == 6
    fleet.sleep(5)
    assert ([*map(type, failures)], len(replica.calls)) == ([TenantClosedError] * 2, 2)


def test_a_close_ends_its_threads_at_once(fleet, collector, replica):
    fleet.world.settle()
    before = len(fleet.world.tasks)
    collector.delete_later(objects_of(replica.copies), segments(17), pytest.fail, is_all=False)
    fleet.world.settle()

    collector.close()

    fleet.world.settle()
    assert len(fleet.world.tasks) == before


@pytest.mark.spec("COPY-14")
def test_an_open_waits_only_for_the_old_bases(fleet):
    serve(fleet, "1A", SNAPSHOT, SNAPSHOT)
    serve(fleet)
    replica = fleet.replica(retain=0)
    held = replica.copies.hold("delete", naming="segment")

    replica.open()
    assert (fleet.world.now, stored(fleet)[0]) == (0, "1/segment-1")

    held.release()
    fleet.world.settle()
    deleted = [short(call.args[0]) for call in replica.calls if call.method == "delete"]
    assert deleted == ["1/base", "1/segment-1"]


@pytest.mark.spec("COPY-14")
def test_a_sweep_that_cannot_delete_an_old_base_leaves_what_that_names(fleet):
    serve(fleet, "1A", SNAPSHOT, SNAPSHOT)
    serve(fleet)
    replica = fleet.replica(retain=0)
    replica.copies.fail("delete", naming="base")

    replica.open()

    fleet.world.settle()
    assert stored(fleet)[:2] == ["1/base", "1/segment-1"]


@pytest.mark.spec("ROUTE-17")
def test_a_crash_in_a_deletion_is_reported(fleet, replica, collector):
    def crash(_):
        raise ZeroDivisionError

    replica.copies.fail("delete")

    collector.delete_later(objects_of(replica.copies), segments(1), crash, is_all=False)
    collector.wait(1)

    assert (type(fleet.world.crashes.pop()), collector._pending) == (ZeroDivisionError, {})


def test_opens_that_outpace_the_deletes_do_not_multiply_them(fleet):
    for seat in "ABCD":
        serve(fleet, seat)
    serve(fleet, SNAPSHOT, SNAPSHOT)
    replica = fleet.replica(retain=0)
    held = replica.copies.hold("delete", naming="segment")
    for _ in range(5):
        replica.open().release()

    held.release()
    collect(replica.open())

    deleted = [short(call.args[0]) for call in replica.calls if call.method == "delete"]
    assert deleted.count("4/segment-1") <= 3
    assert not [name for name in stored(fleet) if "segment" in name]


@pytest.mark.parametrize("is_sweep", [True, False])
def test_a_sweep_or_a_prune_replaces_only_its_own_tenants_deletions_that_wait(
    fleet, replica, collector, slow, is_sweep
):
    def segment(number):
        return segments(number)[-1:]

    for objects in slow, objects_of(replica.copies, BOB):
        for number in 1, 2:
            collector.delete_later(objects, segment(number), pytest.fail, is_all=False)
    waiter = fleet.start(collector.wait, 100)

    if is_sweep:
        collector.sweep(SealedObjects(slow, KEY), [], segment(3))
    else:
        collector.delete_later(slow, segment(3), pytest.fail, is_all=True)

    waiter.result()
    collector.wait(100)
    deleted = [(ALICE in call.args[0], call.args[0][-1]) for call in replica.calls]
    assert sorted(deleted) == [(False, "2"), (False, "3"), (True, "2"), (True, "4")]
    assert (fleet.world.now, collector._pending) == (2, {})
