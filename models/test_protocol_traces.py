"""The model accepts the traces of real routers, and rejects those of broken ones."""

import threading
from contextlib import ExitStack, closing

import pytest

from models.abstraction import TraceError, check_trace
from models.removal import Edit, edited
from models.traces import TraceEvent
from tenure.copies import plan
from tenure.errors import OutcomeUnknownError
from tenure.lease.holder import TenantLease
from tenure.router import Router, replica_of
from tenure.runtime import Runtime
from tenure.stores.sqlite import SqliteCopyStore, SqliteLeaseStore

IDS = "acme", "t-" + "a" * 32
TTL = 600  # no renewal falls due, so a trace holds only what its test does


class StoreClock(Runtime):
    now_ms = 1

    def wall_ms(self):
        return self.now_ms


class Recorded:
    def __init__(self, fleet, replica, kind, store):
        self._fleet, self._caller, self._store = fleet, (replica, kind), store

    def __getattr__(self, method):
        function = getattr(self._store, method)

        def call(*args):
            def note(phase, result=None):
                self._fleet.trace.append(TraceEvent(*self._caller, method, args, result, phase))

            with self._fleet.one_at_a_time:
                note("sent")
                result = function(*args)
                note("applied", result)
                note("returned", result)
            return result

        return call


class Fleet:
    def __init__(self, folder, stack):
        self.trace = []
        self.one_at_a_time = threading.Lock()
        self._folder, self._stack, self._clock = folder, stack, StoreClock()
        self._replicas, self._routers = {}, {}
        self._leases = stack.enter_context(closing(SqliteLeaseStore(folder / "l.db", self._clock)))
        self._copies = stack.enter_context(closing(SqliteCopyStore(folder / "c.db", self._clock)))

    def router(self, replica):
        leases = Recorded(self, replica, "leases", self._leases)
        copies = Recorded(self, replica, "copies", self._copies)
        settings = {"key": bytes(32), "ttl": TTL, "retain": 0, "workdir": self._folder / replica}
        return self._stack.enter_context(Router(leases, copies=copies, **settings))

    def take_over(self, replica):
        """Any earlier owner is none the wiser, as only the store's clock moves."""
        self._clock.now_ms += TTL * 1000
        router = self.router(replica)
        tenant = router.open_tenant(*IDS)
        self._replicas[tenant], self._routers[tenant] = replica, router
        self._stack.callback(tenant.abandon)
        return tenant

    def write(self, tenant):
        args = tenant.epoch, len(self.trace)
        call = TraceEvent(self._replicas[tenant], "client", "acknowledge", args, None, "sent")
        with tenant.transaction() as db:
            db.execute("create table if not exists t (x)")
            db.execute("insert into t values (1)")
            self.trace.append(call)
        self.trace.append(call._replace(phase="returned"))

    def write_and_snapshot(self, tenant, times):
        for _ in range(times):
            self.write(tenant)
            self.snapshot(tenant)

    def snapshot(self, tenant):
        tenant.snapshot()
        replica_of(self._routers[tenant]).storage.collector.wait(60)


@pytest.fixture
def fleet(tmp_path):
    with ExitStack() as stack:
        yield Fleet(tmp_path, stack)


@pytest.mark.spec("COPY-3", "COPY-8", "COPY-13", "COPY-14", "COPY-15")
def test_a_tenants_whole_life_is_a_run_of_the_model(fleet):
    first = fleet.take_over("a")
    fleet.write_and_snapshot(first, 3)
    fleet.write(first)
    second = fleet.take_over("b")
    with pytest.raises(OutcomeUnknownError):
        fleet.write(first)
    fleet.write_and_snapshot(second, 1)
    second.release()
    fleet.write(fleet.take_over("c"))
    fleet.take_over("d").release()
    fleet.router("e").forget(*IDS)
    fleet.write(fleet.take_over("f"))

    model = check_trace(fleet.trace)

    assert [model.acknowledged[epoch] for epoch in range(1, 7)] == [4, 1, 1, 0, 0, 1]
    assert [model.inherited[4, epoch] for epoch in (1, 2, 3)] == [4, 1, 1]
    assert model.segment[1, 5] == 2, "the deposed owner's upload landed in the next epoch"
    assert model.snapshot_deleted[1]
    assert (model.life[4], model.life[6]) == (1, 6)


def test_a_commit_without_its_confirm_is_rejected_even_if_nothing_was_lost(fleet, monkeypatch):
    monkeypatch.setattr(TenantLease, "confirm", lambda lease: None)
    fleet.write(fleet.take_over("a"))
    with pytest.raises(TraceError, match="no confirm has followed its upload"):
        check_trace(fleet.trace)


def test_a_confirm_before_its_upload_is_rejected(fleet):
    tenant = fleet.take_over("a")
    opening = len(fleet.trace)
    fleet.write(tenant)
    check_trace(fleet.trace)
    commit = sorted(fleet.trace[opening:], key=lambda call: call.method != "read")
    with pytest.raises(TraceError, match="no confirm has followed its upload"):
        check_trace(fleet.trace[:opening] + commit)


def test_a_deposed_owners_prune_is_rejected(fleet, monkeypatch):
    old = fleet.take_over("a")
    fleet.write_and_snapshot(old, 1)
    fleet.take_over("b")
    monkeypatch.setattr(TenantLease, "confirm", lambda lease: None)
    fleet.snapshot(old)
    with pytest.raises(TraceError, match="still needed"):
        check_trace(fleet.trace)


def test_a_prune_that_leaves_no_fallback_is_rejected(fleet):
    with edited(Edit(plan, "trimmed", "snapshots[1 : 1 - KEPT_SNAPSHOTS]", "snapshots[1:]")):
        fleet.write_and_snapshot(fleet.take_over("a"), 1)
    with pytest.raises(TraceError, match="still needed"):
        check_trace(fleet.trace)


def test_an_opener_that_stops_short_of_the_highest_segment_is_rejected(fleet, monkeypatch):
    monkeypatch.setattr(plan, "head_of", lambda listing, epoch: plan.Position(epoch, 0))
    fleet.write(fleet.take_over("a"))
    fleet.take_over("b")
    with pytest.raises(TraceError, match="not the highest segment"):
        check_trace(fleet.trace)


def test_of_two_listings_during_an_open_either_may_be_the_openers(fleet):
    fleet.write(fleet.take_over("a"))
    fleet.take_over("b")
    at = max(i for i, c in enumerate(fleet.trace) if (c.method, c.phase) == ("list", "returned"))
    real, empty = fleet.trace[at], fleet.trace[at]._replace(result=[])

    def with_listings(*listings):
        return [*fleet.trace[:at], *listings, *fleet.trace[at + 1 :]]

    assert check_trace(with_listings(empty, real, empty)).inherited[2, 1] == 1
    with pytest.raises(TraceError, match="not the highest base"):
        check_trace(with_listings(empty, empty))
