"""Real processes that use each other's tenants through `router.tenant()`."""

import os
import random
import signal
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import pytest

import tenure
from models.defaults import ACME, ALICE
from tenure.lease.rules import ORIGIN, Holder
from tenure.router import replica_of
from tests.fleet import book, seats
from tests.remote.support import COUNT, ids

pytestmark = pytest.mark.realtime

LONG_TTL = 600
"""So long that a test would time out if a lease had to run out."""
OWNER = """
    router = tenure.Router(data, listen="127.0.0.1", ttl=float(sys.argv[2]))
    router.open_tenant(ACME, ALICE).run(book("1A"))
    print(flush=True)
    time.sleep(600)
"""
COUNTER = f"""
    import random
    from tests.remote.support import ids
    router = tenure.Router(data, ttl={LONG_TTL})

    def count(db):
        [(before,)] = db.execute("select n from counter")
        db.execute("update counter set n = ?", (before + 1,))
        db.execute("insert into done values (?, ?)", (before + 1, name))

    for number in range(10**9):
        tenant_id, name = random.choice(ids(3)), f"{{os.getpid()}}-{{number}}"
        tenant = router.tenant(ACME, tenant_id, create=False)
        try:
            if number % 50 == 49:
                router.open_tenant(ACME, tenant_id, request_handoff=True, wait=60)
            tenant.run(count)
            outcome = "acknowledged"
        except tenure.OutcomeUnknownError:
            outcome = "unknown"
        except tenure.FencedError:
            outcome = "refused"
        os.write(1, f"{{name}} {{outcome}}\\n".encode())
"""

needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="LIMIT-58")


def start_owner(spawn, ttl=LONG_TTL):
    owner = spawn(OWNER, str(ttl))
    assert owner.stdout.readline()
    return owner


@needs_linux
@pytest.mark.slow
@pytest.mark.spec("REMOTE-2", "REMOTE-4", "MOVE-1", "DEAD-3")
def test_four_processes_lose_and_double_no_update_while_owners_are_killed_and_handed_off(
    spawn, data
):
    schema = "create table counter as select 0 n; create table done (n, name)"
    with tenure.Router(data) as router:
        for tenant_id in ids(3):
            router.tenant(ACME, tenant_id).run(lambda db: db.executescript(schema))
    lines, running, chance = [], [spawn(COUNTER) for _ in range(4)], random.Random(1)

    def kill(child):
        assert child.poll() is None, "it has ended by itself"
        child.kill()
        lines.extend(child.stdout)
        child.wait()
        # LIMIT-58: an open that was cut short may have left no note. Stand in for the term's end.
        for each in router.tenants():
            lease = each.record
            if f"-{child.pid}-" in str(lease.owner) and lease.watermark.epoch < lease.epoch:
                holder = Holder(lease.owner, lease.epoch)
                replica_of(router).storage.leases.release(
                    f"{ACME}/{each.tenant_id}", holder, ORIGIN
                )

    with tenure.Router(data, address="the test") as router:
        for _ in range(8):
            for child in running:
                lines += [child.stdout.readline() for _ in range(60)]
            owners = {tenant.record.owner for tenant in router.tenants()}
            victims = [each for each in running if any(f"-{each.pid}-" in str(o) for o in owners)]
            kill(victim := chance.choice(victims or running))
            running[running.index(victim)] = spawn(COUNTER)
        for child in running:
            kill(child)

        outcomes, names = dict(map(str.split, lines)), []
        for tenant_id in ids(3):
            with router.tenant(ACME, tenant_id).transaction() as db:
                done = db.execute("select n, name from done order by rowid").fetchall()
                assert [n for n, _ in done] == list(range(1, len(done) + 1))
                assert db.execute("select n from counter").fetchall() == [(len(done),)]
            names += [name for _, name in done]
        epochs = sum(tenant.record.epoch for tenant in router.tenants())

    print(Counter(outcomes.values()), epochs, "epochs")
    assert len(names) == len(set(names))
    assert {name for name, outcome in outcomes.items() if outcome == "acknowledged"} <= set(names)
    assert "refused" not in {outcomes.get(name) for name in names}
    assert (len(names) > 1500, epochs > 30) == (True, True)


@needs_linux
@pytest.mark.spec("DEAD-3", "ROUTE-11")
def test_a_killed_owner_is_replaced_at_once_even_if_its_forked_child_lives_on(spawn, data):
    script = OWNER.replace("print(flush=True)", "os.fork() or print(os.getpid(), flush=True)")
    with tenure.Router(data, timeout=20) as router:
        owner = spawn(script, str(LONG_TTL))
        orphan, shop = int(owner.stdout.readline()), router.tenant(ACME, ALICE)
        try:
            shop.run(book("1B"))
            owner.kill()
            owner.wait()

            assert shop.run(seats) == ["1A", "1B"]
        finally:
            os.kill(orphan, signal.SIGKILL)


@pytest.mark.slow
@pytest.mark.spec("REMOTE-6")
@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP])
@pytest.mark.parametrize(
    "doing", ["time.sleep(600)", f"db.execute({COUNT.format(-1, 'max(i)')!r})"]
)
def test_a_caller_that_dies_or_freezes_loses_its_transaction(spawn, data, fate, doing):
    start_owner(spawn, ttl=2)
    caller = spawn(f"""
        with tenure.Router(data).tenant(ACME, ALICE).transaction() as db:
            book("never")(db)
            print(flush=True)
            {doing}
    """)
    assert caller.stdout.readline()
    time.sleep(0.1)
    caller.send_signal(fate)

    with tenure.Router(data, timeout=10) as router:
        assert router.tenant(ACME, ALICE).run(seats) == ["1A"]
        assert next(router.tenants()).record.epoch == 1


@needs_linux
@pytest.mark.slow
@pytest.mark.spec("REMOTE-7")
def test_a_million_rows_stream_both_ways_in_flat_memory(spawn, data):
    owner = start_owner(spawn)
    script = f"""
        from pathlib import Path
        def peaks_mib():
            status = (Path(f"/proc/{{pid}}/status").read_text() for pid in ("self", {owner.pid}))
            return [int(each.split("VmHWM:")[1].split()[0]) / 1024 for each in status]

        def work(db):
            before = peaks_mib()
            rows = db.execute({COUNT.format(10**6, "i, zeroblob(200)")!r})
            total = sum(number for number, _ in rows)
            values = ((bytes(200),) for _ in range(10**6))
            db.executemany("delete from booking where seat = ?", values)
            print(total, *(round(now - then) for now, then in zip(peaks_mib(), before)))

        tenure.Router(data).tenant(ACME, ALICE).run(work)
    """

    total, *growth_mib = map(int, spawn(script).stdout.read().split())

    print(f"the caller and the owner grew by {growth_mib} MiB")
    assert (total, max(growth_mib) < 16) == (10**6 * (10**6 + 1) // 2, True)


@pytest.mark.spec("ROUTE-11")
@pytest.mark.parametrize("how", ["multiprocessing", "os.fork"])
def test_a_forked_job_that_exits_normally_gives_its_leases_back(spawn, data, how):
    script = f"""
        import multiprocessing, threading
        def job():
            shop = tenure.Router(data, ttl={LONG_TTL}).tenant(ACME, ALICE)
            shop.run(book("1A"))
            threading.Timer(0.2, shop.run, [book("1B")]).start()

        if {how == "multiprocessing"}:
            multiprocessing.get_context("fork").Process(target=job).start()
        elif os.fork():
            os.wait()
        else:
            job()
    """
    assert spawn(script).wait() == 0

    assert list((data / "work").iterdir()) == []  # so there is no dead owner to release for
    with tenure.Router(data) as router:
        assert router.open_tenant(ACME, ALICE).run(seats) == ["1A", "1B"]


@pytest.mark.spec("ROUTE-11")
def test_in_a_spawned_process_the_router_outlasts_later_exit_tasks(spawn, data):
    job = f"""if True:
        import atexit, tenure, tests.fleet
        tenant = tenure.Router({str(data)!r}).open_tenant({ACME!r}, {ALICE!r})
        atexit.register(tenant.run, tests.fleet.book("1A"))
    """
    script = """
        import multiprocessing
        multiprocessing.get_context("spawn").Process(target=exec, args=sys.argv[2:]).start()
    """
    assert spawn(script, job).wait() == 0

    with tenure.Router(data) as router:
        assert router.open_tenant(ACME, ALICE).run(seats) == ["1A"]


@pytest.mark.slow
@pytest.mark.spec("REMOTE-7", "REMOTE-8")
@pytest.mark.parametrize(("owner", "least"), [("virtual", 250), ("process", 150)])
def test_the_guarded_connections_own_tests_pass_through_a_remote_one(owner, least):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "tests/ledger"]
    done = subprocess.run(
        [*command, f"--remote={owner}"],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )

    assert done.returncode == 0, done.stdout
    assert int(done.stdout.splitlines()[-1].split()[0]) > least
