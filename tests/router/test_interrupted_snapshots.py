"""A signal handler's exception in a snapshot."""

import pytest

from tenure.copies import merges
from tenure.copies.log import Log
from tenure.copies.merges import Backlog
from tests.fleet import book, seats
from tests.interrupts import as_handler

pytestmark = pytest.mark.spec("STALL-3", "COPY-21")


@pytest.mark.parametrize(("owner", "step"), [(Log, "cut"), (Backlog, "add_segments")])
def test_a_merge_after_an_interrupted_snapshot_lacks_no_page(fleet, monkeypatch, owner, step):
    monkeypatch.setattr(merges, "MIN_SEGMENTS", 2)
    replica, real = fleet.replica(), getattr(owner, step)
    tenant = replica.open()
    tenant.run(lambda db: db.execute("create table other as select 7 as x"))
    with monkeypatch.context() as patch:
        patch.setattr(owner, step, lambda *all: (real(*all), as_handler(TimeoutError())()))
        with pytest.raises(TimeoutError):
            tenant.snapshot()

    tenant.run(book("A"))
    tenant.run(book("B"))
    tenant.release()

    assert any("merge" in name for name in fleet.objects())
    assert "snapshot_failed" not in fleet.heard(replica)
    with replica.open().transaction() as db:
        assert (seats(db), db.execute("select x from other").fetchall()) == (["A", "B"], [(7,)])
