"""Real owners, killed and frozen in the middle of writing."""

import fcntl
import os
import signal
import time

import pytest

import tenure
from models.defaults import ACME, ALICE
from tests.fleet import book, seats

pytestmark = [pytest.mark.realtime, pytest.mark.spec("COPY-3")]

TTL = 1
WRITER = f"""
    router = tenure.Router(data, copies=sys.argv[3], ttl={TTL})
    tenant = router.open_tenant(ACME, ALICE, wait=30)
    for number in range(10**6):
        seat = f"{{sys.argv[2]}}-{{number}}"
        try:
            tenant.run(book(seat))
        except (tenure.LeaseLostError, tenure.TenantClosedError):
            break
        except tenure.TenureError:
            time.sleep(0.01)
        else:
            print(seat, flush=True)
"""


@pytest.fixture(params=["embedded", "folder"])
def copies(request, data):
    return str(data) if request.param == "embedded" else f"file:{data}/copies"


def read_lines(child, count):
    lines = [child.stdout.readline().strip() for _ in range(count)]
    assert all(lines), "the writer ended early"
    return lines


def freeze_outside_the_file_locks(child, data):
    """Inside one it would stall everybody: LIMIT-6."""
    for _ in range(2000):
        child.send_signal(signal.SIGSTOP)
        os.waitpid(child.pid, os.WUNTRACED)
        if all(map(is_free, data.glob("*.lock"))):
            return
        child.send_signal(signal.SIGCONT)
        time.sleep(0.001)
    pytest.fail("the writer was always inside a lock")


def is_free(path):
    with path.open() as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
    return True


def test_killed_owners_lose_no_acknowledged_write(spawn, data, copies):
    acknowledged = []
    for life in "AB":
        child = spawn(WRITER, life, copies)
        acknowledged += read_lines(child, 40)
        child.kill()
        acknowledged += child.stdout.read().split()

    with tenure.Router(data, copies=copies, ttl=5) as router:
        found = router.open_tenant(ACME, ALICE, wait=30).run(seats)
        assert len(list((data / "work").iterdir())) == 1, "dead owners' files are swept"

    assert set(acknowledged) <= set(found)


@pytest.mark.spec("HOLD-5")
def test_a_frozen_owner_is_replaced_and_acknowledges_nothing_when_it_wakes(spawn, data, copies):
    with tenure.Router(data, copies=copies, ttl=5) as router:
        child = spawn(WRITER, "A", copies)
        acknowledged = read_lines(child, 40)
        freeze_outside_the_file_locks(child, data)

        tenant = router.open_tenant(ACME, ALICE, wait=30)
        inherited = tenant.run(seats)
        tenant.run(book("new"))
        time.sleep(TTL)
        child.send_signal(signal.SIGCONT)
        acknowledged += child.stdout.read().split()
        assert child.wait() == 0
        tenant.release()

        assert set(acknowledged) <= set(inherited)
        assert router.open_tenant(ACME, ALICE).run(seats) == [*inherited, "new"]


@pytest.mark.spec("COPY-7", "ROUTE-6")
def test_a_process_that_just_exits_flushes_and_hands_off(spawn, data):
    script = "tenure.Router(data, rpo=60).open_tenant(ACME, ALICE).run(book('12A'))"

    assert spawn(script).wait() == 0

    with tenure.Router(data) as router:
        assert router.open_tenant(ACME, ALICE).run(seats) == ["12A"]
