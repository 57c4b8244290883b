"""Real routers on shared stores, each through its own links that a test can cut, hold and watch."""

import os
from contextlib import suppress
from typing import NamedTuple

import tenure
from models.defaults import ACME, ALICE, KEY, TTL
from models.world import VirtualRuntime, World
from tenure.copies import packs
from tenure.copies.store import BatchCopyStore
from tenure.lease.store import BatchLeaseStore
from tenure.stores import open_copy_store, open_lease_store
from tenure.tenant import handle_of

NAME = f"{ACME}/{ALICE}"


def book(seat):
    def work(db):
        db.execute("create table if not exists booking (seat text primary key)")
        db.execute("insert into booking values (?)", (seat,))

    return work


def seats(db):
    if not db.execute("select 1 from sqlite_master where name = 'booking'").fetchall():
        return []
    return [seat for (seat,) in db.execute("select seat from booking order by rowid")]


def pack_early(monkeypatch, segments):
    """Pack every run of this many segments, in the background and at a handoff."""
    monkeypatch.setattr(packs, "PACK_SEGMENTS", segments)
    monkeypatch.setattr(packs, "MIN_SEGMENTS", segments)


def collect(tenant):
    """Wait for the deletions that the tenant's replica has begun in the background."""
    handle_of(tenant).services.storage.collector.wait(TTL)


def descriptors():
    return len(os.listdir("/dev/fd"))


def sleep_in_a_user_function(fleet, seconds):
    """The world forbids tenure to wait with a mutex held. The application's function may."""
    held, fleet.world.locks_held = fleet.world.locks_held, 0
    fleet.store_runtime.sleep(seconds)
    fleet.world.locks_held = held


class SentCall(NamedTuple):
    """One call that a replica has sent to a store."""

    method: str
    args: tuple


class Hold:
    """A hook that makes calls wait until `release`. `reached` is set when the first arrives."""

    def __init__(self, runtime):
        self.reached = runtime.signal()
        self._released = runtime.signal()

    def __call__(self):
        self.reached.set()
        self._released.wait(100_000)

    def release(self):
        self._released.set()


class FleetLink:
    """One replica's connection to a store. It records each call, and can fail or hold it."""

    def __init__(self, store, runtime, calls):
        self._store = store
        self._runtime = runtime
        self._calls = calls
        self._hooks = []
        self.down = False

    def on(self, method, action, *, naming="", after=False, times=1):
        """Run `action` before (or after) the next calls whose arguments hold `naming`."""
        self._hooks.append([method, naming, after, action, times])

    def fail(self, method, **when):
        """With `after=True` the call takes effect, and its reply is lost."""
        self.on(method, _refuse, **when)

    def hold(self, method, **when):
        hold = Hold(self._runtime)
        self.on(method, hold, **when)
        return hold

    def mend(self):
        self.down = False
        self._hooks.clear()

    def __getattr__(self, method):
        target = getattr(self._store, method)

        def call(*args):
            self._calls.append(SentCall(method, args))
            self._run_hooks(method, args, after=False)
            if self.down:
                _refuse()
            result = target(*args)
            self._run_hooks(method, args, after=True)
            return result

        return call

    def _run_hooks(self, method, args, after):
        for hook in list(self._hooks):
            if hook[0] == method and hook[2] == after and hook[4] and hook[1] in str(args[:1]):
                hook[4] -= 1
                hook[3]()


@BatchCopyStore.register
@BatchLeaseStore.register
class BatchLink(FleetLink):
    """A link over which the router flushes together, as it does with its own stores."""


def _refuse():
    raise ConnectionError("the link is down")


class FleetReplica(tenure.Router):
    """A real router with its own runtime and links, which records its store calls and events."""

    def __init__(self, fleet, links=(FleetLink, FleetLink), **settings):
        self.runtime = fleet.new_runtime()
        self.calls = []
        """Every call to either store, in the order sent."""
        self.events = []
        self.leases = links[0](fleet.leases, self.runtime, self.calls)
        self.copies = links[1](fleet.copies, self.runtime, self.calls)
        usual = {"key": KEY, "workdir": fleet.workdir, "on_event": self.events.append}
        super().__init__(self.leases, copies=self.copies, runtime=self.runtime, **usual | settings)

    def open(self, tenant_id=ALICE, **options):
        return self.open_tenant(ACME, tenant_id, **options)

    def methods(self):
        """The names of the calls sent since this was last asked."""
        names = [call.method for call in self.calls]
        self.calls.clear()
        return names


class Fleet:
    """The shared stores and their replicas.

    They run in virtual time, unless given `new_runtime`.
    """

    def __init__(self, folder, new_runtime=None):
        self.world = World()
        self.new_runtime = new_runtime or (lambda: VirtualRuntime(self.world))
        self.store_runtime = self.new_runtime()
        self.workdir = folder / "work"
        self.leases = open_lease_store(folder, runtime=self.store_runtime)
        self.copies = open_copy_store(folder, runtime=self.store_runtime)
        self.replicas = []
        # SQLite opens some files at the first read, and tests count descriptors.
        self.row()
        self.objects()

    def replica(self, **settings):
        self.replicas.append(FleetReplica(self, **settings))
        return self.replicas[-1]

    def sleep(self, seconds):
        self.world.sleep(seconds)

    def start(self, call, *args, **kwargs):
        return self.world.start(call, *args, **kwargs)

    def let_the_store_clock_pass(self, seconds=TTL):
        """Leases run out while every replica's clock and timers stand still."""
        self.store_runtime.skew += seconds

    def take_over(self, tenant_id=ALICE, **settings):
        """A new replica's handle, whether or not the last owner has let go."""
        self.let_the_store_clock_pass(2 * TTL)
        return self.replica(**settings).open(tenant_id)

    def heard(self, replica, *ignored):
        """The kinds of the replica's events since this was last asked."""
        self.world.settle()
        kinds = [event.kind for event in replica.events if event.kind not in ignored]
        replica.events.clear()
        return kinds

    def row(self, tenant_id=ALICE):
        return self.leases.read(f"{ACME}/{tenant_id}")

    def objects(self, tenant_id=ALICE):
        """The tenant's object names, without its prefix."""
        prefix = f"{ACME}/{tenant_id}/"
        return sorted(name.removeprefix(prefix) for name in self.copies.list(prefix))

    def live_ledgers(self):
        return sorted(self.workdir.rglob("*.db"))

    def close(self):
        for replica in self.replicas:
            replica.leases.mend()
            replica.copies.mend()
            with suppress(tenure.TenureError):
                replica.close()
        self.world.settle()
        self.leases.close()
        self.copies.close()
        assert not self.world.crashes, "a background task raised"
