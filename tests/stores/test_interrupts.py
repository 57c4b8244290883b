"""A signal handler's exception at each point of a store's call in turn."""

import fcntl
import itertools
import sqlite3
from contextlib import closing
from functools import partial

import pytest

from tenure import Runtime, StoreUnavailableError
from tenure.stores.concurrency import CallBatcher, Slots
from tenure.stores.directory import DirectoryCopyStore
from tenure.stores.servers.database import Database
from tenure.stores.servers.sql_stores import ServerCopyStore
from tenure.stores.servers.url import parse_sql_url
from tenure.stores.sqlite import SqliteCopyStore, SqliteFile
from tests.interrupts import arrives, as_handler, each_point
from tests.stores.sql_server import DIALECT, FakeSqlServer
from tests.stores.test_batching import BusyBatcher
from tests.stores.waits import LIMIT_S

pytestmark = pytest.mark.spec("STALL-3")


class NoWaits(Runtime):
    """A wait calls `meanwhile`, and never blocks."""

    meanwhile = staticmethod(list)

    def signal(self):
        signal = super().signal()
        is_set = partial(signal.wait, 0)
        signal.wait = lambda _: (self.meanwhile(), is_set())[1]
        return signal


def assert_unlocked(path):
    with closing(sqlite3.connect(path, timeout=0)) as other:
        other.execute("begin immediate")


def test_an_embedded_store_is_left_unlocked_for_every_process(tmp_path):
    path = tmp_path / "store.db"
    with closing(SqliteFile(path, "t", ["create table t (x)"], NoWaits())) as file:
        for point in each_point():
            arrives(point, partial(file.write, lambda db: db.execute("delete from t where x")))
            assert_unlocked(path)
            with open(f"{path}.lock") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        for point in each_point():
            arrives(point, partial(file.read, "select * from t", ()))


@pytest.mark.slow
def test_an_embedded_store_is_left_unlocked_by_a_put_and_a_delete(tmp_path):
    with closing(SqliteCopyStore(tmp_path / "store.db", NoWaits())) as store:
        for call in partial(store.put_if_absent, "a", b"x"), partial(store.delete, "a"):
            for point in each_point():
                arrives(point, call)
                assert_unlocked(tmp_path / "store.db")
                assert store.put_all([("b", b""), ("b", b"")])[1] is False


def test_a_sql_store_is_left_with_no_open_transaction_and_all_its_connections(tmp_path):
    server, runtime = FakeSqlServer(tmp_path / "server.db"), NoWaits()
    url = parse_sql_url("mysql://db/x", 4)
    database = Database(url, server.connect, DIALECT, "copies", runtime)
    # Closing fails unless every connection has come back.
    with closing(ServerCopyStore(database, runtime)) as store:
        for point in each_point():
            store.get("a")
            arrives(point, partial(store.delete, "a"))
            assert_unlocked(server.path)


def test_a_slot_is_given_back():
    slots = Slots(NoWaits(), 1, 4, "here")
    for point in each_point():
        arrives(point, partial(slots.run, int))
        assert slots.run(int) == 1


def test_a_batch_whose_leader_is_interrupted_is_closed():
    for point in each_point():
        runtime, sent = NoWaits(), []
        batcher = CallBatcher(runtime, lambda items, sent=sent: sent.append([*items]) or items)
        assert batcher._running.try_acquire("earlier")
        runtime.meanwhile = partial(batcher._running.release, "earlier")
        arrives(point, partial(batcher.call, "interrupted"))

        batcher._running.release("earlier")
        assert batcher._running.try_acquire("earlier"), point.where
        assert (batcher.call("next"), sent[-1]) == ("next", ["next"]), point.where


def test_a_handlers_exception_is_not_shared_with_the_rest_of_its_batch():
    busy, error = BusyBatcher(), TimeoutError()
    leader, follower = busy.queue(1, 2)
    with pytest.raises(TimeoutError):
        as_handler(error)()
    busy.next_batch()
    busy.gate.let_through(raising=error)

    assert leader.exception(LIMIT_S) is error
    assert type(follower.exception(LIMIT_S)) is StoreUnavailableError


@pytest.mark.parametrize("method", ["mkdir", "read_bytes", "rmdir"])
def test_a_folder_store_takes_no_interrupt_for_a_failing_disk(tmp_path, monkeypatch, method):
    DirectoryCopyStore(tmp_path).put_if_absent("a/b", b"")
    monkeypatch.setattr(type(tmp_path), method, lambda *_, **__: as_handler(TimeoutError())())

    def use():
        store = DirectoryCopyStore(tmp_path)
        store.get("a/b")
        store.delete("a/b")

    with pytest.raises(TimeoutError):
        use()


@pytest.mark.slow
def test_a_folder_store_keeps_each_copy_whole_or_not_at_all(tmp_path):
    store, names = DirectoryCopyStore(tmp_path), (f"a/{n}/b" for n in itertools.count())
    for point, name in zip(each_point(), names, strict=False):
        arrives(point, partial(store.put_if_absent, name, b"whole"))
        store.put_if_absent(name, b"whole")
        assert store.get(name) == b"whole"
