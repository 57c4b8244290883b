"""Short names for stored objects, and ways to harm and to watch the stores."""

import itertools
import re
import sqlite3
from contextlib import closing, suppress

import pytest

from models import format_reader
from models.defaults import ACME, ALICE, KEY, TTL
from tenure import TenureError
from tenure.testing import MemoryCopyStore, MemoryLeaseStore
from tests.fleet import NAME, book, collect, seats

PREFIX = f"{NAME}/"
PAGE = 4096

_LEASE_CALLS = "identity", "read", "acquire", "renew", "release", "mark_forgotten"
_COPY_CALLS = "put_if_absent", "get", "list", "delete"


class EditableLeases(MemoryLeaseStore):
    """A lease store in memory, whose row a test can overwrite."""

    def read_all(self, names):
        return [self.read(name) for name in names]

    def set_row(self, row):
        """Go around the rules, as restoring a backup does."""
        self.transact([NAME], lambda rows, now_ms: {NAME: row})

    def close(self):
        pass


class UnorderedCopies(MemoryCopyStore):
    """A copy store in memory that lists in reverse, as a store need not list in order."""

    def put_all(self, objects):
        return [self.put_if_absent(*each) for each in objects]

    def list(self, prefix):
        """Newest first, so that nothing comes to rely on the order."""
        return super().list(prefix)[::-1]

    def close(self):
        pass


def short(name):
    """`2/base`, `2/segment-5`, `2/snapshot-5`, and `2/snapshot-5.0` for a chunk."""
    name = re.sub(r"merge-9{16}.*", "notice", name)
    timeless = re.sub(r"(snapshot-\d+)-\d+", r"\1", name.removeprefix(f"{PREFIX}e"))
    return re.sub(r"\b(?<!archive-)0+(?=\d)", "", timeless)


def stored(fleet):
    """All but the notices for older readers, which test_format.py looks at."""
    found = map(short, sorted(fleet.copies.list(PREFIX)))
    return [name for name in found if not name.endswith("notice")]


def whole(fleet, short_name):
    """The newest object that goes by this short name."""
    return max(name for name in fleet.copies.list(PREFIX) if short(name) == short_name)


def sent(replica):
    """The calls since this was last asked, with the object's name where there is one."""
    verbs = {"put_if_absent": "put", "get": "get", "delete": "delete"}
    calls = [
        f"{verbs[method]} {short(args[0])}" if method in verbs else method
        for method, args in replica.calls
        if method != "identity"
    ]
    replica.calls.clear()
    return calls


def flip(fleet, short_name):
    """Damage the object with this short name by flipping one bit. Returns its full name."""
    name = whole(fleet, short_name)
    fleet.copies.objects[name] = flipped(fleet.copies.objects[name], -5)
    return name


def flipped(data, index):
    changed = bytearray(data)
    changed[index] ^= 1
    return bytes(changed)


def base_of(fleet, epoch, key=KEY):
    return format_reader.read_base(fleet.copies.objects, whole(fleet, f"{epoch}/base"), key)


def write(tenant, *steps):
    """Book each seat in a commit of its own. `SNAPSHOT` takes one, and prunes."""
    for step in steps:
        tenant.snapshot() if step is SNAPSHOT else tenant.run(book(step))
        collect(tenant)


SNAPSHOT = object()


def serve(fleet, *steps, **settings):
    """One whole epoch, on a replica of its own. Returns the seats at its end."""
    with fleet.replica(**settings) as replica:
        tenant = replica.open()
        write(tenant, *steps)
        return tenant.run(seats)


def refusal(fleet, kind, **settings):
    """The message of an open that must be refused, change no copy and hand the lease back."""
    before = dict(fleet.copies.objects)
    with fleet.replica(**settings) as replica, pytest.raises(kind) as caught:
        replica.open()
    assert fleet.copies.objects == before
    assert fleet.row().owner is None
    return str(caught.value)


def exported(replica, folder, **options):
    path = folder / "export.db"
    replica.export(ACME, ALICE, path, replace=True, **options)
    return seats_in(path)


def seats_in(path):
    with closing(sqlite3.connect(path)) as db:
        assert db.execute("pragma integrity_check").fetchall() == [("ok",)]
        return seats(db)


def ledger_file(folder, *booked, page_size=PAGE):
    path = folder / f"{'-'.join(booked)}.db"
    with closing(sqlite3.connect(path)) as db, db:
        db.execute(f"pragma page_size = {page_size}")
        for seat in booked:
            book(seat)(db)
    return path


def saved(fleet):
    """A call that puts both stores back as they are now."""
    row, objects = fleet.row(), dict(fleet.copies.objects)

    def put_back():
        fleet.leases.set_row(row)
        fleet.copies.objects = dict(objects)

    return put_back


def deaths(fleet, act, **settings):
    """Run `act(replica)` many times from the same state, cut off at a later moment each time.

    The moments lie before and after each store call, and the cut is for good. After each run, this
    lets the lease run out and yields the error that `act` raised, or None.
    """
    put_back = saved(fleet)
    for moment in range(200):
        put_back()
        replica = fleet.replica(**settings)
        _cut_off_at(replica, moment)
        try:
            act(replica)
        except TenureError as error:
            outcome = error
        else:
            outcome = None
        with suppress(TenureError):
            replica.close()
        fleet.let_the_store_clock_pass(2 * TTL)
        yield outcome
        if not replica.copies.down:
            return
    pytest.fail("the calls never end")


def _cut_off_at(replica, moment):
    moments = itertools.count()

    def step():
        if next(moments) == moment:
            replica.leases.down = replica.copies.down = True
            raise ConnectionError

    for link, methods in (replica.leases, _LEASE_CALLS), (replica.copies, _COPY_CALLS):
        for method, after in itertools.product(methods, (False, True)):
            link.on(method, step, after=after, times=10_000)


def lose_markers(fleet):
    for name in fleet.copies.list(PREFIX):
        if "/archive-" in name:
            fleet.copies.delete(name)
