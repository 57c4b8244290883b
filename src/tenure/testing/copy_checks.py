"""What every copy store must do (COPY-1)."""

import os
from functools import partial
from typing import cast

from tenure.copies.store import MAX_DELETES, MAX_OBJECT_BYTES, BulkDeleting, CopyStore
from tenure.runtime import Runtime
from tenure.testing.checking import RACERS, ROUNDS, CheckRun, OnResult, expect, require, run_checks

_LONG_LISTING = 1050  # S3 answers with 1,000 names a page
_MAX_LOOKS = 200
_BULK_STRIDE = 100
_EVERY_BYTE = bytes(range(256)) + b"\\'\0 "

CopyCheckRun = CheckRun[CopyStore]


def check_copy_store(
    store: CopyStore, *, runtime: Runtime | None = None, on_result: OnResult | None = None
) -> None:
    """Run every check, telling `on_result` of each, and raise `ConformanceError` if any failed.

    It is safe on a store in use: about 1,100 objects, 15 MiB in all, are written under throwaway
    organizations and deleted again. No check can tell whether a put would survive a power cut.
    """
    checks = (*_CHECKS, _BULK_CHECK) if hasattr(type(store), "delete_many") else _CHECKS
    run_checks(store, checks, _clean_up, runtime, on_result)


def _new_name(run: CopyCheckRun) -> str:
    return f"{run.new_name()}/e0000000000000001/base"


def _listing(run: CopyCheckRun, prefix: str) -> list[str]:
    return sorted(run.store.list(prefix))


def _round_trip(run: CopyCheckRun) -> None:
    for data in (b"", _EVERY_BYTE):
        name = _new_name(run)
        expect("an object never stored", run.store.get(name), None)
        expect("the answer to a first put", run.store.put_if_absent(name, data), True)
        expect("the object just stored", run.store.get(name), data)


def _largest_object(run: CopyCheckRun) -> None:
    name, data = _new_name(run), os.urandom(MAX_OBJECT_BYTES)
    run.store.put_if_absent(name, data)
    require(run.store.get(name) == data, "an object of 8 MiB came back changed")


def _conditional_put(run: CopyCheckRun) -> None:
    name = _new_name(run)
    run.store.put_if_absent(name, b"first")
    answer = run.store.put_if_absent(name, b"second")
    require(
        run.store.get(name) == b"first",
        "the store ignores the condition and overwrites; tenure loses no acknowledged write by"
        " that, as it never sends two contents under one name, but the store would not stop"
        " another writer who did",
    )
    expect("the answer to a second put", answer, False)


def _racing_puts(run: CopyCheckRun) -> None:
    def put(name: str, racer: int) -> bool:
        return run.store.put_if_absent(name, b"%d" % racer)

    for _ in range(ROUNDS):
        name = _new_name(run)
        answers = run.race(partial(put, name))
        expect(f"winners among {RACERS} puts", sum(answers), 1)
        expect("the object after the race", run.store.get(name), b"%d" % answers.index(True))


def _whole_puts(run: CopyCheckRun) -> None:
    data = os.urandom(1 << 20)

    def put_or_look(name: str, racer: int) -> None:
        if racer == 0:
            run.store.put_if_absent(name, data)
            return
        for _ in range(_MAX_LOOKS):
            if (found := run.store.get(name)) is not None:
                require(found == data, f"a reader saw {len(found)} of {len(data)} bytes")
                return
            Runtime().sleep(0.001)  # the put takes real time, even if the runtime's clock is manual

    for _ in range(ROUNDS):
        run.race(partial(put_or_look, _new_name(run)), racers=2)


def _listing_by_prefix(run: CopyCheckRun) -> None:
    tenant = run.new_name()
    ends = "/e1/a", "/e1/a.0", "/e1/a-0", "/e10/a", "/e2/a", "0/e1/a"
    names: list[str] = []
    for name in (tenant + end for end in ends):
        run.store.put_if_absent(name, b"x")
        names = sorted([*names, name])
        expect("the listing after a put", _listing(run, run.prefix), names)
    for end in ("", "/", "/e1", "/e1/", "/e1/a", "/e1/a.", "/e3/"):
        wanted = [name for name in names if name.startswith(tenant + end)]
        expect(f"the listing of <tenant>{end}", _listing(run, tenant + end), wanted)


def _long_listing(run: CopyCheckRun) -> None:
    stem = _new_name(run)
    names = [f"{stem}.{number:06d}" for number in range(_LONG_LISTING)]
    run.race(lambda racer: [run.store.put_if_absent(n, b"x") for n in names[racer::RACERS]])
    found = _listing(run, run.prefix)
    if found != names:  # the listing can't be trusted to clean up
        _delete(run, names)
    require(found == names, f"{len(names)} objects were stored, and {len(found)} listed")


def _deletion(run: CopyCheckRun) -> None:
    name = _new_name(run)
    neighbour = f"{name}.000000"
    for each in (name, neighbour):
        run.store.put_if_absent(each, b"old")
        run.store.get(each)  # gives a cache the chance to keep it
    run.store.delete(name)
    run.store.delete(name)
    expect("a deleted object", run.store.get(name), None)
    expect("the listing after a delete", _listing(run, run.prefix), [neighbour])
    expect("a put under a freed name", run.store.put_if_absent(name, b"new"), True)
    expect("the object under a freed name", run.store.get(name), b"new")


def _bulk_deletion(run: CopyCheckRun) -> None:
    stem = _new_name(run)
    names = [f"{stem}.{number:06d}" for number in range(MAX_DELETES)]
    # Most of the names are missing. The first and the last are not.
    stored, neighbours = [*names[::_BULK_STRIDE], names[-1]], [stem, f"{names[0]}0"]
    for name in (*stored, *neighbours):
        run.store.put_if_absent(name, b"old")
        run.store.get(name)  # gives a cache the chance to keep it
    for batch in (names, stored, []):
        cast(BulkDeleting, run.store).delete_many(batch)
        expect("the listing after a delete of many", _listing(run, run.prefix), neighbours)
    for name in stored:
        expect("a deleted object", run.store.get(name), None)


def _clean_up(run: CopyCheckRun) -> None:
    # A store whose listing ignores the prefix must not lose real copies to its check.
    _delete(run, [n for n in run.store.list(run.prefix) if n.startswith(run.prefix)])


def _delete(run: CopyCheckRun, names: list[str]) -> None:
    """Delete on many threads, each of which takes its share of the names."""
    run.race(lambda racer: [*map(run.store.delete, names[racer::RACERS])])


_CHECKS = (
    (_round_trip, "get returns exactly what was put, and None for nothing"),
    (_largest_object, "an object of 8 MiB is kept whole"),
    (_conditional_put, "a put leaves an existing object alone, and says so"),
    (_racing_puts, "of concurrent puts under one name, one wins"),
    (_whole_puts, "a reader sees a put whole or not at all"),
    (_listing_by_prefix, "a listing is current, and holds exactly the names with its prefix"),
    (_long_listing, "a listing goes past 1,000 objects"),
    (_deletion, "a delete removes one object at once, and may be repeated"),
)
_BULK_CHECK = _bulk_deletion, "a delete of 1,000 names removes just those, and may be repeated"
