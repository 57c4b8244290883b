import pytest

import tenure
from tests.fleet import ACME, ALICE, seats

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
