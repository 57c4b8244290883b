"""What the server tests share."""

import time
import traceback

import pytest

from tenure.errors import StoreUnavailableError
from tenure.lease.rules import ORIGIN, Holder
from tenure.lease.store import Renewal

NEEDS_SERVERS = [pytest.mark.realtime, pytest.mark.slow]
LONG_MS = 60_000
OWNER = Holder("owner", 1)


def grant(store, name="acme/a", ttl_ms=LONG_MS):
    return store.acquire(name, OWNER.owner, None, ttl_ms)


def renew(store, name="acme/a", watermark=ORIGIN):
    [granted] = store.renew([Renewal(name, OWNER, watermark, LONG_MS)])
    return granted


def eventually(condition, timeout=10):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)


def succeeds(call):
    try:
        call()
    except StoreUnavailableError:
        return False
    return True


def everything_in(error):
    """All that a log or a debugger could show of an error, suppressed context included."""
    texts = []
    while error:
        texts += [*traceback.format_exception_only(error), repr(error), repr(vars(error))]
        error = error.__cause__ or error.__context__
    return "\n".join(texts)


def sessions(server, database):
    """The ids of the connections to `database`."""
    query = {
        "mysql": "SELECT id FROM information_schema.processlist WHERE db = '{}'",
        "postgresql": "SELECT pid FROM pg_stat_activity WHERE datname = '{}' AND usename NOTNULL",
    }[server.scheme]
    return {row[0] for row in server.sql(query.format(database))}


def lock_waiters(server):
    query = {
        "mysql": """SELECT count(*) FROM information_schema.processlist
            WHERE info LIKE 'INSERT INTO tenure%'""",
        "postgresql": "SELECT count(*) FROM pg_stat_activity WHERE wait_event_type = 'Lock'",
    }[server.scheme]
    return server.sql(query)[0][0]
