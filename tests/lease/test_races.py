"""Real processes and real threads, on real clocks."""

import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress

import pytest

from tenure.errors import TenantClosedError
from tenure.lease.holder import TenantLease, renew_together
from tenure.lease.rules import ORIGIN, Holder
from tenure.stores import open_lease_store
from tests.lease.fakes import ACME, ALICE, NAME

pytestmark = pytest.mark.realtime

# The term is long, so that a loser on a busy machine cannot win later and fairly.
CONTENDER = """
import sys
from tenure.errors import LeaseHeldError
from tenure.lease.holder import TenantLease
from tenure.stores import open_lease_store

folder, organization, tenant, owner = sys.argv[1:]
store = open_lease_store(folder)
print("ready", flush=True)
for _ in sys.stdin:
    try:
        row = TenantLease(store, organization, tenant, ttl=600, owner=owner).acquire()
        print("won", row.owner, row.epoch, flush=True)
    except LeaseHeldError as refusal:
        print("lost", refusal.record.owner, refusal.record.epoch, flush=True)
"""


@pytest.fixture
def contenders(tmp_path):
    command = [sys.executable, "-c", CONTENDER, tmp_path, ACME, ALICE]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    with ExitStack() as stack:
        processes = [
            stack.enter_context(subprocess.Popen([*command, f"p{n}"], **pipes)) for n in range(6)
        ]
        assert [process.stdout.readline() for process in processes] == ["ready\n"] * 6
        yield processes


def race(contenders):
    """The one winner, whom every loser must name."""
    for process in contenders:
        process.stdin.write("go\n")
    answers = [process.stdout.readline().split() for process in contenders]
    assert sorted(outcome for outcome, _, _ in answers) == ["lost"] * 5 + ["won"]
    [winner] = {Holder(owner, int(epoch)) for _, owner, epoch in answers}
    return winner


@pytest.mark.spec("LEASE-1", "LEASE-2", "LEASE-3")
def test_of_six_processes_one_wins_a_fresh_lease_and_one_an_expired_lease(contenders, tmp_path):
    first = race(contenders)
    assert first.epoch == 1

    with closing(open_lease_store(tmp_path)) as store:
        assert store.release(NAME, first, ORIGIN)
        dying = store.acquire(NAME, "dying", None, 200)
        while store.now_ms() < dying.expires_ms:
            time.sleep(0.01)

    assert race(contenders).epoch == dying.epoch + 1


class SlowStore:
    """Notes each call as it starts, and how many are under way then."""

    def __init__(self, store):
        self._store = store
        self._lock = threading.Lock()
        self._under_way = 0
        self.calls = []
        self.is_busy = threading.Event()

    def __getattr__(self, method):
        def call(*args):
            with self._lock:
                self._under_way += 1
                self.calls.append((method, self._under_way))
            if len(self.calls) > 10:
                self.is_busy.set()
            time.sleep(0.005)
            answer = getattr(self._store, method)(*args)
            with self._lock:
                self._under_way -= 1
            return answer

        return call


@pytest.mark.spec("HOLD-7")
def test_one_holders_renewals_and_release_never_overlap(store):
    slow = SlowStore(store)
    lease = TenantLease(slow, ACME, ALICE, ttl=600)
    lease.acquire()

    def keep_renewing():
        with suppress(TenantClosedError):
            while True:
                renew_together(slow, [lease])
                lease.renew()

    with ThreadPoolExecutor(4) as pool:
        renewers = [pool.submit(keep_renewing) for _ in range(4)]
        slow.is_busy.wait(30)
        lease.release()
    for renewer in renewers:
        renewer.result()

    assert set(slow.calls[1:-1]) == {("renew", 1)}
    assert slow.calls[-1] == ("release", 1)
