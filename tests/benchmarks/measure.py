"""Times two things in turns, so that a change in the machine's load affects both alike."""

import os
import sqlite3
import statistics
import time
from collections import Counter
from typing import NamedTuple

CREATE = "create table if not exists t (id integer primary key, v)"
INSERT = "insert into t (v) values ('0123456789012345678901234567890123456789')"
POINT_READ = "select v from t where id = 1"


class Figure(NamedTuple):
    """One line of the report. `value` is held against `must`, where there is one."""

    work: str
    value: float
    detail: str
    p99: float | None = None
    must: float | None = None
    aim: float | None = None
    more_is_better: bool = False

    def meets(self, target):
        return self.value >= target if self.more_is_better else self.value <= target


def tenant_id(number):
    return f"t-{number:032x}"


def durable_sqlite(path):
    db = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
    db.execute("pragma journal_mode = wal")
    db.execute("pragma synchronous = full")
    db.execute(CREATE)
    return db


def fill(db, megabytes):
    """Rows of 1 KB, which compress to about half."""
    db.execute(CREATE)
    rows = ((os.urandom(500).hex(),) for _ in range(round(megabytes * 1000)))
    db.executemany("insert into t (v) values (?)", rows)


def timed(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def alternate(first, second, rounds, calls):
    """The time of each call of each, taken `calls` at a time, after one round to warm up."""
    samples = [], []
    for number in range(rounds + 1):
        for call, found in zip((first, second), samples, strict=True):
            times = [timed(call) for _ in range(calls)]
            found += times if number else []
    return samples


def p50(samples):
    return statistics.median(samples)


def p99(samples):
    return sorted(samples)[min(len(samples) - 1, len(samples) * 99 // 100)]


def show(seconds):
    return f"{seconds * 1e6:,.1f} µs" if seconds < 1e-3 else f"{seconds * 1e3:,.1f} ms"


def time_ratio(work, ours, theirs, **targets):
    detail = f"{show(p50(ours))} / {show(p50(theirs))}"
    return Figure(work, p50(ours) / p50(theirs), detail, p99(ours) / p99(theirs), **targets)


class Metered:
    """A store whose calls are counted, and slowed by `delay` seconds."""

    def __init__(self, store, delay=0):
        self._store = store
        self.delay = delay
        self.calls = Counter()
        self.bytes_put = 0

    def __getattr__(self, method):
        target = getattr(self._store, method)

        def call(*args):
            self.calls[method] += 1
            self.bytes_put += len(args[1]) if method == "put_if_absent" else 0
            if self.delay:
                time.sleep(self.delay)
            return target(*args)

        return call
