"""What the embedded stores keep in their files, beyond conformance."""

import fcntl
import sqlite3
from contextlib import closing

import pytest

from tenure.errors import StoreUnavailableError
from tenure.lease.rules import Holder, LeaseRecord, Position
from tenure.lease.store import Renewal
from tenure.stores.sqlite import SqliteCopyStore, SqliteLeaseStore
from tenure.testing import ManualRuntime
from tests.stores.waits import LIMIT_S, ThreadGate, WatchedRuntime, in_thread


def stored(path, sql):
    with closing(sqlite3.connect(path)) as db:
        return db.execute(sql).fetchall()


@pytest.mark.spec("LEASE-1", "LEASE-9", "COPY-20")
def test_leases_are_rows_that_outlive_the_store_object(tmp_path):
    path, clock = tmp_path / "leases.db", ManualRuntime()
    with closing(SqliteLeaseStore(path, clock)) as store:
        identity = store.identity()
        store.acquire("acme/a", "me", "here", 1000)
        store.renew([Renewal("acme/a", Holder("me", 1), Position(1, 5), 2000)])
    with pytest.raises(StoreUnavailableError, match="closed"):
        store.read("acme/a")

    expiry = clock.wall_ms() + 2000
    assert stored(path, "SELECT * FROM tenure_lease") == [
        ("acme/a", 1, "me", "here", expiry, 0, 1, 5)
    ]
    assert stored(path, "SELECT * FROM tenure_meta") == [("format", "1"), ("id", identity)]
    with closing(SqliteLeaseStore(path, clock)) as store:
        assert store.read("acme/a") == LeaseRecord(1, "me", "here", expiry, 0, Position(1, 5))


@pytest.mark.spec("LEASE-2")
def test_the_clock_is_read_after_the_wait_for_the_lock(tmp_path):
    class Unlocking(ManualRuntime):
        def sleep(self, seconds):
            self.advance(1)
            fcntl.flock(lock, fcntl.LOCK_UN)

    with (
        closing(SqliteLeaseStore(tmp_path / "leases.db", Unlocking())) as store,
        open(tmp_path / "leases.db.lock") as lock,
    ):
        store.acquire("acme/a", "me", None, 1000)
        fcntl.flock(lock, fcntl.LOCK_EX)

        assert store.renew([Renewal("acme/a", Holder("me", 1), Position(0, 0), 1000)]) == [False]


@pytest.mark.spec("COPY-1", "COPY-20")
def test_copies_are_rows_that_outlive_the_store_object(tmp_path):
    path = tmp_path / "copies.db"
    with closing(SqliteCopyStore(path, ManualRuntime())) as store:
        puts = [("a/1", b""), ("a/2", b"\0x"), ("a/2", b"other"), ("a0", b"y"), ("b", b"z")]
        assert [store.put_if_absent(*put) for put in puts] == [True, True, False, True, True]
        store.delete("b")
    with pytest.raises(StoreUnavailableError, match="closed"):
        store.get("a/1")

    assert stored(path, "SELECT * FROM tenure_copy") == [puts[0], puts[1], puts[3]]
    with closing(SqliteCopyStore(path, ManualRuntime())) as store:
        assert [store.get(name) for name in ("a/1", "a/2", "b")] == [b"", b"\0x", None]
        assert sorted(store.list("a/")) == ["a/1", "a/2"]


@pytest.mark.spec("COPY-1")
def test_puts_that_queue_share_a_transaction_and_get_their_own_answers(tmp_path, monkeypatch):
    runtime, gate = WatchedRuntime(), ThreadGate()
    with closing(SqliteCopyStore(tmp_path / "copies.db", runtime)) as store:
        write = store._file._exclusively
        monkeypatch.setattr(store._file, "_exclusively", lambda work: gate.arrive() or write(work))
        calls = [in_thread(store.put_if_absent, "a", b"first")]
        gate.next_arrival()
        for put in [("b", b"first"), ("a", b"second"), ("b", b"second"), ("c", b"first")]:
            calls.append(in_thread(store.put_if_absent, *put))
            runtime.next_timeout()

        gate.let_through()
        gate.let_through()  # and no third transaction

        assert [call.result(LIMIT_S) for call in calls] == [True, True, False, False, True]
        assert [store.get(name) for name in "abc"] == [b"first"] * 3


@pytest.mark.spec("COPY-22")
def test_many_copies_are_put_at_once_and_each_gets_its_own_answer(tmp_path):
    with closing(SqliteCopyStore(tmp_path / "copies.db", ManualRuntime())) as store:
        store.put_if_absent("a", b"first")

        assert store.put_all([("b", b"b"), ("a", b"a")]) == [True, False]
        assert [*map(store.get, "ab")] == [b"first", b"b"]


@pytest.mark.spec("COPY-22")
def test_many_leases_are_read_at_once_in_the_order_asked(tmp_path):
    with closing(SqliteLeaseStore(tmp_path / "leases.db", ManualRuntime())) as store:
        a, b = (store.acquire(name, name, None, 1000) for name in "ab")

        assert store.read_all(["b", "none", "a"]) == [b, LeaseRecord(), a]
