"""docs/moving.md, from a folder to real servers."""

import pytest

from tenure import Router
from tests.copies.support import exported
from tests.operations.pages import DOCS, commands, make_shop, run
from tests.servers.support import NEEDS_SERVERS

pytestmark = [*NEEDS_SERVERS, pytest.mark.timeout(600), pytest.mark.spec("OPS-8", "OPS-10")]


@pytest.mark.parametrize(("leases", "copies"), [("postgresql", "s3"), ("mysql", None)])
def test_a_deployment_moves_with_its_history(request, tmp_path, leases, copies):
    store = request.getfixturevalue(leases).new_url()
    copies = request.getfixturevalue(copies).new_url() if copies else store
    make_shop(tmp_path / "data")

    output = run(commands((DOCS / "moving.md").read_text()), tmp_path, LEASES=store, COPIES=copies)

    assert "recovered: to 1:3" in output
    key = bytes.fromhex((tmp_path / "data" / "key").read_text())
    with Router(store, copies=copies, key=key) as router:
        assert exported(router, tmp_path) == ["12A", "12B", "12C"]
        assert exported(router, tmp_path, at="1:2") == ["12A", "12B"]
