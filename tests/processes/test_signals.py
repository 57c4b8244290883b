"""Real signals, whose handler raises at a random instant of a tenant's calls."""

import gc
import itertools
import random
import signal
import subprocess
import sys
from collections import Counter
from functools import partial

import pytest

import tenure
from models.defaults import ACME, KEY
from tests.interrupts import KINDS
from tests.router.interrupted import CALLS, SCHEMA, Guest, was_dropped_by_sqlite3

pytestmark = [pytest.mark.spec("STALL-3"), pytest.mark.slow, pytest.mark.realtime]

SIGNALS = 2000
PATIENCE_S = 5
FIRST, SECOND, THIRD = (tenure.tenant_id(KEY, "issuer", name) for name in "abc")

# For each line that it reads, it takes both stores' write locks, by an open and a commit.
NEIGHBOUR = f"""
import sys, tenure
with tenure.Router(sys.argv[1], key={KEY!r}, migrations={[SCHEMA]!r}) as router:
    for line in sys.stdin:
        tenant = router.open_tenant({ACME!r}, {THIRD!r})
        tenant.run(lambda db: db.execute("replace into t values (0)"))
        if line == "release\\n":
            tenant.release()
        print("ok", flush=True)
"""


class Alarm:
    """Raises `error` from a real handler. It leaves SIGALRM as it found it, for pytest-timeout."""

    def __init__(self, error):
        self.error = error
        self.where = None

    def run(self, call, after_s):
        """Repeat the call until the signal has come, and return what it raised."""
        before = signal.signal(signal.SIGALRM, self._handle)
        left = signal.setitimer(signal.ITIMER_REAL, 0)
        try:
            signal.setitimer(signal.ITIMER_REAL, after_s)
            while not self.where:
                call()
        except BaseException as error:
            return error
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.signal(signal.SIGALRM, before)
            signal.setitimer(signal.ITIMER_REAL, *left)
        return None

    def _handle(self, number, frame):
        self.where = f"{frame.f_code.co_qualname}:{frame.f_lineno}"
        raise self.error


@pytest.mark.timeout(600)
@pytest.mark.parametrize("kind", KINDS)
def test_signals_leave_nothing_stuck_lose_nothing_and_arrive_as_themselves(
    tmp_path, monkeypatch, request, kind
):
    store, chance, dropped, fates = tmp_path / "store", random.Random(), [], Counter()
    # hypothesis times every collection in a callback, where exceptions would be dropped too.
    request.addfinalizer(partial(gc.callbacks.extend, gc.callbacks.copy()))
    gc.callbacks.clear()
    monkeypatch.setattr(sys, "unraisablehook", lambda each: dropped.append(each.exc_value))
    usual = {"key": KEY, "migrations": [SCHEMA], "busy_timeout": PATIENCE_S, "retain": 0}
    command = sys.executable, "-c", NEIGHBOUR, store
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    numbers, acknowledged = itertools.count(1), set()

    def interrupt(guest, call):
        alarm = Alarm(kind())
        tenant = guest.open()
        raised = alarm.run(lambda: call(guest, tenant), chance.uniform(1e-6, 0.002))
        if raised is alarm.error:
            fates["arrived"] += 1
        elif alarm.error in dropped:
            fates[f"LIMIT-18: in a finalizer, at {alarm.where}"] += 1
        elif was_dropped_by_sqlite3(alarm, raised):
            fates["LIMIT-18: as a callback was entered"] += 1
        else:
            raise AssertionError(f"{alarm.error!r} at {alarm.where} gave {raised!r}") from raised
        return alarm

    with subprocess.Popen(command, **pipes) as neighbour:
        for rpo in 0, 0.05:
            with tenure.Router(store, rpo=rpo, drain_timeout=PATIENCE_S, **usual) as router:
                guest = Guest(lambda: router.open_tenant(ACME, FIRST), numbers, acknowledged)
                other = router.open_tenant(ACME, SECOND)
                assert acknowledged <= guest.rows()
                for trial in range(SIGNALS // 2):
                    alarm = interrupt(guest, chance.choice([*CALLS.values()]))
                    # The others go on even while the exception, and so each frame, is kept.
                    other.run(lambda db: db.execute("replace into t values (0)"), strict=True)
                    print("write" if trial % 10 else "release", file=neighbour.stdin, flush=True)
                    assert neighbour.stdout.readline() == "ok\n", alarm.where
                    guest.check(alarm, hand_off=trial % 10 == 0)
                assert other.epoch == router.open_tenant(ACME, SECOND).epoch
        neighbour.stdin.close()

    print(dict(fates))
    assert neighbour.returncode == 0
    assert fates["arrived"] >= 0.995 * SIGNALS, fates
