"""The shipped local stores pass the conformance checks, and each check catches a broken store."""

import itertools
import threading
import time
from contextlib import closing
from dataclasses import replace

import pytest

from tenure.errors import StoreUnavailableError
from tenure.lease.rules import ORIGIN, Holder, LeaseRecord, exists
from tenure.stores import open_copy_store, open_lease_store
from tenure.testing import (
    ConformanceError,
    ManualRuntime,
    MemoryCopyStore,
    MemoryLeaseStore,
    check_copy_store,
    check_lease_store,
)

LEASE_RULES = [f"LEASE-{number}" for number in (1, 2, 3, 4, 5, 6, 7, 9)]


@pytest.mark.spec(*LEASE_RULES)
def test_the_embedded_lease_store_conforms(tmp_path):
    clock = ManualRuntime()
    with closing(open_lease_store(tmp_path, runtime=clock)) as store:
        check_lease_store(store, runtime=clock)


@pytest.mark.spec("COPY-1", "STORE-27")
@pytest.mark.realtime
@pytest.mark.parametrize("scheme", ["sqlite", "file"])
def test_the_local_copy_stores_conform(tmp_path, scheme):
    with closing(open_copy_store(f"{scheme}:{tmp_path}/copies")) as store:
        check_copy_store(store)


@pytest.mark.spec(*LEASE_RULES)
def test_the_lease_checks_pass_the_fake_and_leave_no_tenant_and_no_lease():
    clock = ManualRuntime()
    store = MemoryLeaseStore(clock)
    real = store.acquire("acme/real", "owner", None, 60_000)
    results = []

    check_lease_store(store, runtime=clock, on_result=results.append)

    rows = dict(store.list("", "", 1000))
    assert rows.pop("acme/real") == real
    assert len(rows) == 24
    assert all(name.startswith("tenure-check-") for name in rows)
    assert not any(row.owner or exists(row) for row in rows.values())
    assert [result.name for result in results] == [*BROKEN_LEASE_STORES]


@pytest.mark.spec("COPY-1")
def test_the_copy_checks_pass_the_fake_and_leave_nothing():
    store = MemoryCopyStore()
    store.put_if_absent("acme/real", b"kept")
    results = []

    check_copy_store(store, on_result=results.append)

    assert store.objects == {"acme/real": b"kept"}
    assert [result.name for result in results] == [*BROKEN_COPY_STORES]


class NewIdEachTime(MemoryLeaseStore):
    ids = itertools.count()

    def identity(self):
        return str(next(self.ids))


class CountsMicroseconds(MemoryLeaseStore):
    def now_ms(self):
        return super().now_ms() * 1000


class ListsRowsItOnlyLocked(MemoryLeaseStore):
    def transact(self, names, decide):
        super().transact(names, decide)
        for name in names:
            self._rows.setdefault(name, LeaseRecord())


class GrantsShortTerms(MemoryLeaseStore):
    def acquire(self, name, owner, address, ttl_ms):
        return super().acquire(name, owner, address, ttl_ms - 1)


class LetsTheOwnerAcquireAgain(MemoryLeaseStore):
    def acquire(self, name, owner, address, ttl_ms):
        self.release(name, Holder(owner, self.read(name).epoch), ORIGIN)
        return super().acquire(name, owner, address, ttl_ms)


class RevivesExpiredLeases(MemoryLeaseStore):
    def renew(self, renewals):
        for asked in renewals:
            row = self.read(asked.name)
            if row.owner and row.expires_ms <= self.now_ms():
                self._rows[asked.name] = replace(row, expires_ms=self.now_ms() + 1)
        return super().renew(renewals)


class ShortensLeases(MemoryLeaseStore):
    def renew(self, renewals):
        answers = super().renew(renewals)
        for asked in itertools.compress(renewals, answers):
            row = self.read(asked.name)
            self._rows[asked.name] = replace(row, expires_ms=self.now_ms() + asked.ttl_ms)
        return answers


class AnswersInItsOwnOrder(MemoryLeaseStore):
    def renew(self, renewals):
        return super().renew(sorted(renewals))


class DeletesOnRelease(MemoryLeaseStore):
    def release(self, name, holder, watermark):
        return super().release(name, holder, watermark) and bool(self._rows.pop(name))


class DropsTheFloor(MemoryLeaseStore):
    def acquire(self, name, *terms):
        self._rows[name] = replace(super().acquire(name, *terms), floor=0)
        return self._rows[name]


class ReleasesAnyEpoch(MemoryLeaseStore):
    def release(self, name, holder, watermark):
        return super().release(name, holder._replace(epoch=self.read(name).epoch), watermark)


class IgnoresCase(MemoryLeaseStore):
    def release(self, name, holder, watermark):
        return super().release(name, holder._replace(owner=holder.owner.lower()), watermark)


class RepeatsThePagesLastRow(MemoryLeaseStore):
    def list(self, prefix, after, limit):
        return [row for row in super().list(prefix, "", 1000) if row[0] >= after][:limit]


class ReadsFromALaggingStandby(MemoryLeaseStore):
    def read(self, name):
        if threading.current_thread() is threading.main_thread():
            return super().read(name)
        return self.lagging.get(name, LeaseRecord())

    def transact(self, names, decide):
        self.lagging = dict(self._rows)
        super().transact(names, decide)


class LocksOnlyRowsThatExist(MemoryLeaseStore):
    def transact(self, names, decide):
        if all(name in self._rows for name in names):
            return super().transact(names, decide)
        changed = decide(dict(self._rows), self.now_ms())
        time.sleep(0.005)
        return self._rows.update(changed)


BROKEN_LEASE_STORES = {
    "identity": NewIdEachTime,
    "clock": CountsMicroseconds,
    "absent_row": ListsRowsItOnlyLocked,
    "first_grant": GrantsShortTerms,
    "exclusion": LetsTheOwnerAcquireAgain,
    "expiry": RevivesExpiredLeases,
    "renewal": ShortensLeases,
    "batches": AnswersInItsOwnOrder,
    "release": DeletesOnRelease,
    "forgetting": DropsTheFloor,
    "epochs": ReleasesAnyEpoch,
    "exact_owners": IgnoresCase,
    "listing": RepeatsThePagesLastRow,
    "fresh_reads": ReadsFromALaggingStandby,
    "racing_acquires": LocksOnlyRowsThatExist,
}


class TakesEmptyForAbsent(MemoryCopyStore):
    def get(self, name):
        return super().get(name) or None


class TruncatesAtFourMebibytes(MemoryCopyStore):
    def put_if_absent(self, name, data):
        return super().put_if_absent(name, data[: 4 << 20])


class Overwrites(MemoryCopyStore):
    def put_if_absent(self, name, data):
        self.objects[name] = data
        return True


class LooksThenPuts(MemoryCopyStore):
    def put_if_absent(self, name, data):
        if name in self.objects:
            return False
        time.sleep(0.001)
        self.objects[name] = data
        return True


class WritesInPlace(MemoryCopyStore):
    def put_if_absent(self, name, data):
        if not super().put_if_absent(name, data[:4096]):
            return False
        if len(data) > 4096:
            time.sleep(0.02)
            self.objects[name] = data
        return True


class ListsWholeFolders(MemoryCopyStore):
    def list(self, prefix):
        return super().list(prefix.rstrip("/") + "/")


class ListsOnePage(MemoryCopyStore):
    def list(self, prefix):
        return super().list(prefix)[:1000]


class DeletesByPrefix(MemoryCopyStore):
    def delete(self, name):
        for each in self.list(name):
            super().delete(each)


BROKEN_COPY_STORES = {
    "round_trip": TakesEmptyForAbsent,
    "largest_object": TruncatesAtFourMebibytes,
    "conditional_put": Overwrites,
    "racing_puts": LooksThenPuts,
    "whole_puts": WritesInPlace,
    "listing_by_prefix": ListsWholeFolders,
    "long_listing": ListsOnePage,
    "deletion": DeletesByPrefix,
}


def findings(check, store, **options):
    """The checks that failed by their own judgement, not because the store raised."""
    with pytest.raises(ConformanceError) as caught:
        check(store, **options)
    return [f.name for f in caught.value.failures if "Error" not in f.problem]


@pytest.mark.realtime
@pytest.mark.parametrize("name", BROKEN_LEASE_STORES)
def test_each_lease_check_catches_a_store_broken_in_its_way(name):
    clock = ManualRuntime()
    assert name in findings(check_lease_store, BROKEN_LEASE_STORES[name](clock), runtime=clock)


@pytest.mark.realtime
@pytest.mark.parametrize("name", BROKEN_COPY_STORES)
def test_each_copy_check_catches_a_store_broken_in_its_way(name):
    assert name in findings(check_copy_store, BROKEN_COPY_STORES[name]())


@pytest.mark.spec("STORE-27")
@pytest.mark.parametrize("fault", ["stops early", "deletes by prefix"])
def test_a_faulty_delete_of_many_is_caught(fault, monkeypatch):
    class Faulty(MemoryCopyStore):
        def delete_many(self, names):
            prefixed = self.list(names[0]) if names else []
            for name in names[:999] if fault == "stops early" else [*names, *prefixed]:
                self.delete(name)

    monkeypatch.setattr("tenure.testing.copy_checks._CHECKS", ())

    assert findings(check_copy_store, Faulty()) == ["bulk_deletion"]


def test_a_store_that_lists_everything_loses_nothing_to_its_check():
    class ListsEverything(MemoryCopyStore):
        def list(self, prefix):
            return super().list("")

    store = ListsEverything()
    store.put_if_absent("acme/real", b"kept")

    assert "listing_by_prefix" in findings(check_copy_store, store)
    assert store.objects == {"acme/real": b"kept"}


@pytest.mark.spec("ROUTE-12")
@pytest.mark.parametrize(
    ("error", "report"),
    [
        (OSError("the password is hunter2"), "the store raised OSError"),
        (StoreUnavailableError("it is down"), "StoreUnavailableError: it is down"),
    ],
)
def test_a_store_that_raises_fails_and_only_our_own_errors_are_quoted(error, report):
    class Raises(MemoryCopyStore):
        def delete(self, name):
            raise error

    with pytest.raises(ConformanceError) as caught:
        check_copy_store(Raises())

    assert [failure.problem for failure in caught.value.failures] == [report] * 8
    assert f"an object of 8 MiB is kept whole): {report}" in str(caught.value)
