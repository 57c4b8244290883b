"""Real signals, whose handler raises at a random instant of a tenant's calls."""

import itertools
import operator
import random
import signal
import subprocess
import sys
from functools import partial

import pytest

import tenure
from models.defaults import ACME, KEY
from tests.interrupts import KINDS
from tests.router.interrupted import CALLS, SCHEMA, Guest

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


# A thread whose `start` was interrupted may die inside `threading`, before it runs tenure's code.
@pytest.mark.filterwarnings("ignore:Exception ignored in thread started by")
@pytest.mark.timeout(600)
@pytest.mark.parametrize("kind", KINDS)
def test_signals_leave_nothing_stuck_lose_nothing_and_arrive_as_themselves(
    tmp_path, no_finalizers, kind
):
    store, chance = tmp_path / "store", random.Random()
    usual = {"key": KEY, "migrations": [SCHEMA], "busy_timeout": PATIENCE_S, "retain": 0}
    command = sys.executable, "-c", NEIGHBOUR, store
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    numbers, acknowledged = itertools.count(1), set()

    def interrupt(guest, call):
        alarm = Alarm(kind())
        tenant = guest.open()
        raised = alarm.run(lambda: call(guest, tenant), chance.uniform(1e-6, 0.002))
        if raised is not alarm.error:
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

    assert neighbour.returncode == 0


@pytest.mark.spec("LEDGER-12")
@pytest.mark.parametrize("callback", ["authorizer", "collation"])
def test_none_is_lost_while_sqlite_does_little_but_enter_callbacks(
    tmp_path, no_finalizers, callback
):
    columns = itertools.count()

    def work(db):
        if callback == "collation":
            db.create_collation("slow", operator.gt)
            db.execute("select x from t order by cast(x as text) collate slow").fetchall()
        else:  # a new text each time, since a cached statement skips the authorizer
            db.execute(f"select {'x,' * 500} {next(columns)} from t limit 0")

    with tenure.Router(tmp_path, migrations=[SCHEMA]) as router:
        tenant = router.open_tenant(ACME, FIRST)
        tenant.run(lambda db: db.executemany("insert into t values (?)", zip(range(2000))))
        for _ in range(SIGNALS // 4):
            alarm, tenant = Alarm(TimeoutError()), router.open_tenant(ACME, FIRST)
            raised = alarm.run(partial(tenant.read, work), random.uniform(1e-6, 0.002))
            assert raised is alarm.error, alarm.where
