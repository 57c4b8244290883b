"""The pool of server connections, on socket pairs."""

import socket

import pytest

from tenure.errors import StoreUnavailableError
from tenure.stores.servers.database import ConnectionPool
from tenure.stores.servers.url import parse_sql_url
from tenure.waiting import STORE_WAIT_S
from tests.stores.waits import LIMIT_S, WatchedRuntime, in_thread

pytestmark = pytest.mark.spec("STORE-9", "STORE-11")


@pytest.fixture
def peers():
    """The server's end of each connection."""
    peers = {}
    yield peers
    for ours, theirs in peers.items():
        ours.close()
        theirs.close()


@pytest.fixture
def runtime():
    return WatchedRuntime()


@pytest.fixture
def pool(peers, runtime):
    def connect():
        ours, peers[ours] = socket.socketpair()
        return ours

    return ConnectionPool(connect, 2, parse_sql_url("mysql://db/x", 4), runtime)


def borrow(pool):
    return pool.run(lambda connection: connection)


def with_both(pool, work):
    return pool.run(lambda first: pool.run(lambda second: work(first, second)))


def is_closed(connection):
    return connection.fileno() == -1


def test_a_connection_is_reused_until_the_server_hangs_up(pool, peers):
    first = borrow(pool)
    assert borrow(pool) is first

    peers[first].close()

    assert borrow(pool) is not first
    assert is_closed(first)


def test_after_a_failure_no_old_connection_is_tried(pool):
    failing, idle = with_both(pool, lambda *both: both)
    with pytest.raises(ZeroDivisionError):
        pool.run(lambda _: 1 / 0)
    assert is_closed(failing)

    assert with_both(pool, lambda *_: is_closed(idle))


def test_a_full_pool_makes_callers_wait_but_not_past_the_timeout(pool, peers, runtime):
    def while_full(*_):
        waiting = in_thread(borrow, pool)
        assert runtime.next_timeout() == 4
        runtime.patient = False
        with pytest.raises(StoreUnavailableError, match="have not returned in 4 s"):
            borrow(pool)
        return waiting

    assert with_both(pool, while_full).result(LIMIT_S) in peers
    assert len(peers) == 2


def test_closing_waits_for_a_call_under_way(pool, runtime):
    def under_way(connection):
        closing = in_thread(pool.close)
        assert runtime.next_timeout() == STORE_WAIT_S
        assert not is_closed(connection)
        return closing, connection

    closing, connection = pool.run(under_way)

    closing.result(LIMIT_S)
    assert is_closed(connection)
    with pytest.raises(StoreUnavailableError, match="closed"):
        borrow(pool)


def test_every_failure_retires_the_connections_that_were_idle(pool):
    for _ in range(2):
        before = with_both(pool, lambda *both: {*both})
        with pytest.raises(KeyError):
            pool.run(lambda connection: {}[0])
        assert not before & with_both(pool, lambda *both: {*both})
