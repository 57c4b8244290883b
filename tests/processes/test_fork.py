import os
import signal

import pytest

import tenure
from models.defaults import ACME, ALICE
from tests.fleet import seats

pytestmark = [pytest.mark.realtime, pytest.mark.spec("ROUTE-11")]


@pytest.mark.parametrize("child_does", ["tenant.run(book('child'))", "router.close()", "pass"])
def test_a_forked_child_is_refused_and_leaves_its_parent_alone(spawn, data, child_does):
    script = f"""
        import glob, warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        router = tenure.Router(data)
        tenant = router.open_tenant(ACME, ALICE)
        tenant.run(book("before"))
        files = set(glob.glob(f"{{data}}/**", recursive=True))
        if not os.fork():
            try:
                {child_does}
            except tenure.UsageError as error:
                print(error)
            sys.exit()  # the interpreter's whole shutdown runs, which would close every connection
        assert os.wait()[1] == 0
        assert set(glob.glob(f"{{data}}/**", recursive=True)) == files
        tenant.run(book("after"))
        assert tenant.epoch == 1
    """
    parent = spawn(script)

    assert ("make a new Router after the fork" in parent.stdout.read()) == (child_does != "pass")
    assert parent.wait() == 0
    with tenure.Router(data) as router:
        assert router.open_tenant(ACME, ALICE).run(seats) == ["before", "after"]


def test_a_child_that_outlives_its_parent_does_not_keep_the_parents_locks(spawn, data):
    script = """
        import warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        router = tenure.Router(data, ttl=1)
        router.open_tenant(ACME, ALICE).run(book("12A"))
        if not os.fork():
            print(os.getpid(), flush=True)
            time.sleep(60)
            os._exit(0)
        # It dies inside the store's lock.
        router._replica.storage.leases.transact([], lambda *_: os._exit(0))
    """
    parent = spawn(script)
    orphan = int(parent.stdout.readline())
    try:
        assert parent.wait() == 0
        with tenure.Router(data) as router:
            assert router.open_tenant(ACME, ALICE, wait=30).run(seats) == ["12A"]
            assert len(list((data / "work").iterdir())) == 1
    finally:
        os.kill(orphan, signal.SIGKILL)


def test_a_child_that_drops_a_ledger_leaves_its_wal(spawn, data):
    script = """
        import gc, pathlib
        from tenure.ledger.file import Ledger
        ledger = Ledger(pathlib.Path(data), tenure.Runtime(), 1 << 20, True)
        if not os.fork():
            del ledger
            gc.collect()
            os._exit(0)
        os.wait()
        print(os.path.exists(f"{data}-wal"))
    """

    assert spawn(script).stdout.read() == "True\n"
